"""One checkpoint's files. docs/formats.md describes them; tests/fixtures holds one of each version."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymx.checkpoint import params
from raymx.checkpoint.folder import Folder
from raymx.errors import CheckpointError, RaymxError, gist
from raymx.plan.layout import Tensor
from raymx.state.snapshot import SHARED, Snapshot, Stored
from raymx.tables.array import TableArray
from raymx.tables.scratch import ScratchFile

VERSION = 2  # That a Trainer writes.
SCRIPT_VERSIONS = (3, 4)
MOST_MANIFEST_BYTES = 256 << 20
MANIFEST = "manifest.json"
PREFIX = "model"
BLOBS = "blobs.bin"
RANKS = "ranks.json"
_STATE = "state.params"
_OURS = re.compile(
    rf"({MANIFEST}|{_STATE}|{BLOBS}|{RANKS}|{PREFIX}-(symbol\.json|schema\.json|\d+\.params))(\.partial)?"
)


class Damaged(Exception):
    """A checkpoint is torn or corrupt."""


@dataclass(frozen=True)
class Contents:
    """What stays the same in all of a run's checkpoints."""

    tensors: Sequence[Tensor]
    saved_names: Mapping[str, str]  # The tensors that belong in the model's .params file, and their keys there.
    texts: Mapping[str, str]  # Small files, by name.
    numpy_shapes: bool = False


def _checksum(manifest: Mapping[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def write(folder: Folder, name: str, contents: Contents, snapshot: Snapshot, run: Mapping[str, Any]) -> str:
    """Returns the manifest's checksum."""
    model_file = f"{PREFIX}-{run['epoch']:04d}.params"
    arrays: dict[str, dict[str, Stored | TableArray]] = {model_file: {}, _STATE: {}}

    def place(stored: Stored | TableArray, file: str, key: str) -> dict[str, Any]:
        arrays[file][key] = stored
        return {"file": file, "key": key, "shape": stored.shape, "dtype": stored.dtype.name}

    def state_of(key: int, label: str) -> dict[str, Any]:
        slots = snapshot.slots(key)
        state = {"state": [place(slots[slot], _STATE, f"state:{label}:{slot}") for slot in sorted(slots) if slot]}
        return state | ({"form": snapshot.forms[key]} if key in snapshot.forms else {})

    tensors = []
    for key, tensor in enumerate(contents.tensors):
        saved = contents.saved_names.get(tensor.name)
        value = place(snapshot.slots(key)[0], model_file if saved else _STATE, saved or f"value:{tensor.name}")
        tensors.append(
            {"name": tensor.name, "updates": snapshot.counts[key], "value": value, **state_of(key, tensor.name)}
        )
    manifest = {
        "format": VERSION,
        "step": snapshot.step,
        "run": run,
        "tensors": tensors,
        "shared": state_of(SHARED, ""),
    }
    files = {file: folder.write([text.encode()], name, file) for file, text in contents.texts.items()}
    files |= {
        file: folder.write(params.encode(stored, numpy_shapes=contents.numpy_shapes), name, file)
        for file, stored in arrays.items()
    }
    return write_manifest(folder, name, manifest | {"files": files})


def write_manifest(folder: Folder, name: str, manifest: dict[str, Any]) -> str:
    """Returns its checksum. It comes last: a checkpoint without one does not exist."""
    manifest = as_stored(manifest)
    checksum = _checksum(manifest)
    text = json.dumps(manifest | {"checksum": checksum}).encode()
    if len(text) > MOST_MANIFEST_BYTES:
        raise CheckpointError(
            f"the state of the callbacks and the metric takes {len(text) >> 20} MiB, and a manifest may have "
            f"{MOST_MANIFEST_BYTES >> 20}. Have the callback save its large arrays itself."
        )
    folder.write([text], name, MANIFEST)
    return checksum


def as_stored(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """As it is when it has been written and read again."""
    return json.loads(json.dumps(manifest, default=_array_as_json))


def _array_as_json(array: Any) -> dict[str, Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a manifest cannot hold a {type(array).__name__}")
    return {"dtype": array.dtype.name, "shape": array.shape, "values": array.ravel().tolist()}


def array_from_json(saved: Mapping[str, Any]) -> np.ndarray:
    return np.array(saved["values"], saved["dtype"]).reshape(saved["shape"])


@contextlib.contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{file} is missing" + ", so it was never finished" * (file == MANIFEST)) from None
    except (Damaged, MemoryError, RaymxError):
        raise
    except Exception as error:  # Storage libraries raise all kinds of things.
        raise Damaged(f"{file} cannot be read ({gist(error)})") from error


def read_manifest(folder: Folder, name: str) -> dict[str, Any]:
    with _reading(MANIFEST):
        if (size := folder.size(name, MANIFEST)) > MOST_MANIFEST_BYTES:
            raise Damaged(f"{MANIFEST} has {size} bytes, which is more than any manifest may")
        manifest = json.loads(bytes(folder.read(name, MANIFEST, size=size)))
        version = manifest["format"]
        is_intact = manifest.get("checksum") == _checksum(manifest)
    # Under a checksum that does not match, the version is as likely to be damaged as anything else.
    if isinstance(version, int) and version > SCRIPT_VERSIONS[-1] and (is_intact or "checksum" not in manifest):
        raise CheckpointError(
            f"{folder.show(name)} has format version {version}, but this raymx knows versions up to "
            f"{SCRIPT_VERSIONS[-1]}. Upgrade raymx."
        )
    if not is_intact:
        raise Damaged("its manifest does not match its checksum")
    return manifest


def read_checked(
    folder: Folder, name: str, file: str, expected: Mapping[str, Any], *, maps: bool = False
) -> memoryview:
    """A file that must have the `bytes` and the `sha256` that are expected. One of another size is not read.

    With `maps`, it is copied to a scratch file, and takes no memory.
    """
    with _reading(file):
        if (size := folder.size(name, file)) != expected["bytes"]:
            raise Damaged(f"{file} has {size} bytes, not {expected['bytes']}")
        if maps and size:
            data, digest = _copy_to_scratch(folder.chunks(name, file, size=size))
        else:
            data = folder.read(name, file, size=size)
            digest = hashlib.sha256(data).hexdigest()
    if digest != expected["sha256"]:
        raise Damaged(f"{file} does not match its checksum")
    return data


def _copy_to_scratch(chunks: Iterator[bytes]) -> tuple[memoryview, str]:
    scratch = ScratchFile()
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        scratch.append(np.frombuffer(chunk, np.uint8))
    return scratch.mapped().data, digest.hexdigest()


def read(folder: Folder, name: str, *, maps: bool = False) -> tuple[dict[str, Any], Snapshot]:
    """The manifest and the state, whose keys are the places in the manifest's `tensors`. Raises Damaged."""
    manifest = read_manifest(folder, name)
    if manifest["format"] in SCRIPT_VERSIONS:
        raise CheckpointError(
            f"{folder.show(name)} holds the variables of the script {manifest['run']['script']['name']}, and no Model. "
            "Have the script save its model, and use those files. Only raymx launch --checkpoint resumes this folder."
        )
    arrays = {}
    for file, expected in manifest["files"].items():
        data = read_checked(folder, name, file, expected, maps=maps)
        arrays[file] = params.decode(data) if file.endswith(".params") else {}
    snapshot = Snapshot(manifest["step"], [tensor["updates"] for tensor in manifest["tensors"]])
    for key, entry in [*enumerate(manifest["tensors"]), (SHARED, manifest["shared"])]:
        for slot, where in enumerate([entry.get("value"), *entry["state"]]):
            if where:
                array = arrays[where["file"]].get(where["key"], np.empty(0))
                snapshot.put(key, slot, array.astype(where["dtype"], copy=False).reshape(where["shape"]))
        if "form" in entry:
            snapshot.forms[key] = entry["form"]
    return manifest, snapshot


def remove(folder: Folder, name: str) -> None:
    """The manifest goes first, and other people's files stay."""
    for file in sorted(filter(_OURS.fullmatch, folder.names(name)), key=lambda file: file != MANIFEST):
        folder.remove(name, file)
    folder.remove_if_empty(name)
