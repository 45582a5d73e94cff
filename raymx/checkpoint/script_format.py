"""A script's checkpoint: format versions 3 and 4. docs/formats.md describes it."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from raymx import protocol as m
from raymx.checkpoint import format, redaction
from raymx.checkpoint.folder import Folder
from raymx.errors import CheckpointError
from raymx.state.snapshot import ScriptSnapshot

_ALIGN = 64


def write(folder: Folder, name: str, snapshot: ScriptSnapshot, run: Mapping[str, Any]) -> str:
    """Returns the manifest's checksum."""
    sizes = [blob.nbytes for blob in snapshot.blobs.values()]
    paddings = [bytes(-size % _ALIGN) for size in sizes]
    starts = itertools.accumulate([size + len(padding) for size, padding in zip(sizes, paddings)], initial=0)
    ranks = {
        "loop_seed": snapshot.loop_seed,
        "marks": msgspec.to_builtins(snapshot.marks),
        "next_steps": [each and msgspec.structs.asdict(each) for each in snapshot.next_steps],
        "blobs": dict(zip(snapshot.blobs, zip(starts, sizes))),
    }
    chunks = (chunk for blob, padding in zip(snapshot.blobs.values(), paddings) for chunk in (blob.data, padding))
    files = {
        format.BLOBS: folder.write(chunks, name, format.BLOBS),
        format.RANKS: folder.write([json.dumps(ranks).encode()], name, format.RANKS),
    }
    manifest = {"format": format.SCRIPT_VERSIONS[-1], "step": snapshot.step, "run": run, "files": files}
    return format.write_manifest(folder, name, manifest)


def read(folder: Folder, name: str) -> tuple[dict[str, Any], ScriptSnapshot]:
    """Raises Damaged."""
    manifest = format.read_manifest(folder, name)
    if manifest["format"] not in format.SCRIPT_VERSIONS:
        raise CheckpointError(f"{folder.show(name)} was written by a Trainer, not by a script. Give another folder.")
    files = {file: format.read_checked(folder, name, file, expected) for file, expected in manifest["files"].items()}
    ranks = json.loads(bytes(files[format.RANKS]))
    data = np.frombuffer(files[format.BLOBS], np.uint8)
    return manifest, ScriptSnapshot(
        loop_seed=ranks["loop_seed"],
        marks=msgspec.convert(ranks["marks"], list[list[m.Mark]], str_keys=True),
        blobs={blob: data[start : start + size] for blob, (start, size) in ranks["blobs"].items()},
        next_steps=[each and m.Fingerprint(each["step"], each["value"]) for each in ranks["next_steps"]],
    )


def shown_words(words: Sequence[str], salt: int) -> list[str]:
    """Options and numbers stand as they are. Any other word may be a key, so a few bits of its hash stand for it.

    One that is known to be a key leaves no trace, and so may be another in the next run.
    """
    shown = []
    for option, value in redaction.named_arguments(words):
        if redaction.is_secret(option, value):
            shown.append(redaction.HIDDEN)
        elif re.fullmatch(r"[-+.,:\de]{0,24}|True|False|None", value):
            shown.append(value or option)
        else:
            text = redaction.without_passwords(value).encode(errors="replace")
            shown.append(f"<{hashlib.sha256(b'%d ' % salt + text).hexdigest()[:6]}>")
    return shown
