"""Digests of a script's variables, by which `raymx check` compares two of its runs."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

NUMBER = "="  # How the digest of a number begins. It is the number itself.
_DEEPEST = 4
_MOST_ITEMS = 1000


def write(folder: str, title: str, variables: Mapping[str, Any]) -> None:
    """`title` says whose they are, and when. A later call with the same title replaces them."""
    found: dict[str, str] = {}
    for name, value in list(variables.items()):
        with contextlib.suppress(Exception):  # Such as a Block that has no values yet.
            found |= {} if name.startswith("__") else dict(_digests(name.rstrip("'"), value, 0))
    Path(folder, f"{xxhash.xxh3_64_hexdigest(title.encode())}.digests").write_text(json.dumps([title, found]))


def read(folder: Path) -> dict[str, str]:
    files = sorted(json.loads(path.read_text()) for path in folder.glob("*.digests"))
    return {f"{name} ({title})": digest for title, found in files for name, digest in found.items()}


def _digests(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, int | float | np.number):
        yield name, f"{NUMBER}{value!r}"
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield name, xxhash.xxh3_64_hexdigest(np.ascontiguousarray(value).tobytes())
    elif hasattr(type(value), "asnumpy") and hasattr(type(value), "wait_to_read"):
        yield from _digests(name, value.asnumpy(), depth)
    elif depth < _DEEPEST:
        for key, part in list(_parts_of(value).items())[:_MOST_ITEMS]:
            yield from _digests(name + key, part, depth + 1)


def _parts_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, dict):
        return {f"[{key!r}]": each for key, each in value.items() if isinstance(key, int | str)}
    if isinstance(value, list | tuple):
        return {f"[{at}]": each for at, each in enumerate(value)}
    if type(value).__module__ in ("raymx.model", "raymx.trainer"):
        names = ("arg_params", "aux_params", "model", "history")
        return {f".{name}": getattr(value, name) for name in names if hasattr(value, name)}
    if not (mx := sys.modules.get("mxnet")):
        return {}
    if isinstance(value, mx.gluon.Block):
        return {f".{name}": each.list_data()[0] for name, each in value.collect_params().items()}
    if isinstance(value, mx.mod.BaseModule):
        return {f".{name}": each for group in value.get_params() for name, each in group.items()}
    return {}
