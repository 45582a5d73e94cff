"""How a submitted run's fits and launches, its *stages*, outlive their driver.

A stage hands the cluster the manifest of each snapshot, with the arrays that no server keeps. The next driver runs the
program again, and each stage goes on from its last manifest, or from its checkpoint if that is newer.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import math
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raymx.checkpoint import format, lock
from raymx.checkpoint.archive import Found
from raymx.checkpoint.folder import Folder
from raymx.runtime import submitted
from raymx.runtime.peer_blobs import PeerBlobs
from raymx.settings import Checkpoints
from raymx.state.snapshot import ScriptSnapshot, Snapshot
from raymx.tables.scratch import FileArray, ScratchFile

_SHARE_OF_TIME = 0.05  # At most, for handing snapshots over.
_LEAST_BLOB_BYTES = 1 << 16  # A smaller array is part of the manifest.
_PIECE_BYTES = 32 << 20
_blob_numbers = itertools.count()


class Manifest(NamedTuple):
    """What the cluster keeps of one snapshot."""

    step: int
    pickled: bytes  # The snapshot and the driver's own state, with names in place of large arrays.
    blobs: list[str]  # Those names.
    keepers: dict[str, list[str]]  # By a server's lasting name, the snapshot's blobs that it keeps.
    is_final: bool


class _Uploaded(NamedTuple):
    """An array that the cluster has."""

    name: str
    array: "weakref.ref[np.ndarray | FileArray]"


class Stage:
    """One fit or launch of a submitted run."""

    def __init__(self, run: submitted.Submitted, number: int) -> None:
        self.seed = (run.orders.seed + number) % (1 << 31)
        self.ended_at = run.orders.stages.get(number)  # If it has ended under an earlier driver, at which step.
        self.has_automatic_folder = False
        self._call = run.call
        self._orders = run.orders
        self._number = number
        self._kill_at = run.orders.kill_at[1] if run.orders.kill_at and run.orders.kill_at[0] == number else math.inf
        self._uploaded: dict[int, _Uploaded] = {}  # By the array's id, those of the last manifest.
        self._offered: weakref.ref[Any] | None = None
        self._pinned: list[str] = []  # The servers' blobs that the last manifest, or the one on its way, names.
        self._thread: threading.Thread | None = None
        self._due_at = 0.0
        self._steps: tuple[int, int] | None = None  # Its first and its last.

    def checkpoints(self, own: Checkpoints | None) -> Checkpoints:
        """Where it writes. `raymx check` leaves the script's own folder alone."""
        folder = os.path.join(self._orders.folder, f"stage-{self._number}")
        self.has_automatic_folder = own is None
        settings = own or Checkpoints(folder, keep=1)
        if self._orders.results:
            settings = dataclasses.replace(settings, path=folder, storage_options=None)
        if self._number not in self._orders.stages:
            return settings
        with contextlib.suppress(Exception):  # Opening the folder will say what is wrong with it.
            lock.take_over(Folder(settings.path, settings.storage_options), self._orders.earlier_drivers)
        return dataclasses.replace(settings, resume=True)

    # Going on.

    def newer_than(self, checkpoint: Found | None) -> Found | None:
        """The snapshot that the cluster has kept, if it is newer and can still be had. Otherwise the checkpoint."""
        manifest: Manifest | None = self._call("begin_stage", self._number)
        if not manifest or (checkpoint and checkpoint.snapshot.step >= manifest.step and not manifest.is_final):
            return checkpoint
        if (blobs := self._call("fetch_from_keepers", manifest.keepers)) is None:
            return checkpoint
        download = functools.cache(self._download)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, blob: tuple[Any, ...]) -> Any:
                return download(*blob)

        snapshot, described = Unpickler(io.BytesIO(manifest.pickled)).load()
        return Found("", described, snapshot.with_blobs(blobs) if snapshot.peer_blobs else snapshot, {})

    def _download(self, name: str, shape: tuple[int, ...], dtype: np.dtype, is_on_disk: bool) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        pieces = (self._call("read_blob", name, at, _PIECE_BYTES) for at in range(0, nbytes, _PIECE_BYTES))
        if not is_on_disk:
            return np.frombuffer(bytearray().join(pieces), dtype).reshape(shape)
        file = ScratchFile()
        for piece in pieces:
            file.append(np.frombuffer(piece, np.uint8))
        return FileArray(file, 0, shape, dtype)

    # Handing snapshots over.

    def wants_snapshot(self, step: int) -> bool:
        """Is asked at every step."""
        self._steps = (min(step, self._steps[0]), step) if self._steps else (step, step)
        return step >= self._kill_at

    def close(self) -> None:
        """`raymx check` picks its kills from the steps that a stage has had."""
        if self._orders.results and self._steps:
            Path(self._orders.results, f"{self._number}.steps").write_text(json.dumps(self._steps))

    def offer(
        self, snapshot: Snapshot | ScriptSnapshot, describe: Callable[[], dict[str, Any]], blobs: PeerBlobs
    ) -> None:
        """Never waits. `describe` gives what a checkpoint's manifest would hold."""
        if snapshot.step >= self._kill_at:
            self._wait()
            self._hand_over(snapshot, describe(), blobs.lasting_keepers(snapshot.peer_blobs), is_final=False)
            os.kill(os.getpid(), signal.SIGKILL)
        is_busy = self._thread is not None and self._thread.is_alive()
        if is_busy or (self._offered and self._offered() is snapshot) or time.monotonic() < self._due_at:
            return
        self._offered = weakref.ref(snapshot)
        self._pinned = [*self._pinned, *snapshot.peer_blobs]
        blobs.pin(lambda: self._pinned)
        arguments = (snapshot, describe(), blobs.lasting_keepers(snapshot.peer_blobs))
        self._thread = threading.Thread(target=self._try_to_hand_over, args=arguments, name="raymx-stage", daemon=True)
        self._thread.start()

    def end(self, snapshot: Snapshot, described: dict[str, Any]) -> None:
        """A later driver gets this state back at once, however the stage came to end."""
        self._wait()
        self._try_to_hand_over(snapshot, described, {}, is_final=True)

    def _wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _try_to_hand_over(self, *arguments: Any, is_final: bool = False) -> None:
        """If the head's disk is full, the manifest before still stands."""
        began = time.monotonic()
        with contextlib.suppress(OSError, EOFError, submitted.Superseded):
            self._hand_over(*arguments, is_final=is_final)
        self._due_at = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def _hand_over(
        self, snapshot: Any, described: dict[str, Any], keepers: dict[str, list[str]], *, is_final: bool
    ) -> None:
        uploaded: dict[int, _Uploaded] = {}
        stage = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: Any) -> tuple[Any, ...] | None:
                is_on_disk = isinstance(thing, FileArray)
                if not is_on_disk and not (isinstance(thing, np.ndarray) and thing.nbytes >= _LEAST_BLOB_BYTES):
                    return None
                uploaded[id(thing)] = uploaded.get(id(thing)) or stage._upload(thing)
                return uploaded[id(thing)].name, thing.shape, thing.dtype, is_on_disk

        file = io.BytesIO()
        Pickler(file).dump((snapshot, format.as_stored(described)))
        names = [each.name for each in uploaded.values()]
        self._call("keep_manifest", self._number, Manifest(snapshot.step, file.getvalue(), names, keepers, is_final))
        self._uploaded = uploaded
        self._pinned = snapshot.peer_blobs

    def _upload(self, array: np.ndarray | FileArray) -> _Uploaded:
        if (known := self._uploaded.get(id(array))) and known.array() is array:
            return known
        name = f"{self._orders.attempt}-{next(_blob_numbers)}"
        rows = max(1, _PIECE_BYTES * array.shape[0] // max(1, array.nbytes))
        for start in range(0, array.shape[0], rows):
            self._call("append_blob", name, array[start : start + rows].tobytes())
        return _Uploaded(name, weakref.ref(array))


@contextlib.contextmanager
def next_stage() -> Iterator[Stage | None]:
    """None outside a submitted run, and for a fit whose place in the program a restart could not tell."""
    run = submitted.current()
    if not run or not run.may_begin_stage or threading.current_thread() is not threading.main_thread():
        yield None
        return
    stage = Stage(run, run.stages)
    run.stages += 1
    run.may_begin_stage = False
    try:
        yield stage
    finally:
        run.may_begin_stage = True
        stage.close()
