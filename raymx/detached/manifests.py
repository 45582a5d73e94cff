"""The newest snapshot of each of a run's stages, as the head keeps it."""

import shutil
import threading
from pathlib import Path

from raymx.runtime.stages import Manifest
from raymx.runtime.submitted import Superseded


class Manifests:
    """The manifests, and in files the arrays that no server keeps. Only the present attempt may change them.

    The files are never synced, so they do not count after the head's restart. Checkpoints do.
    """

    def __init__(self, folder: Path) -> None:
        self.by_stage: dict[int, Manifest] = {}
        self._folder = folder
        self._attempt = -1
        self._lock = threading.Lock()
        self.clear()

    def admit(self, attempt: int) -> None:
        """From now on any other is refused. -1 refuses all."""
        with self._lock:
            self._attempt = attempt

    def _check(self, attempt: int) -> None:
        if attempt != self._attempt:
            raise Superseded

    def append_blob(self, attempt: int, name: str, data: bytes) -> None:
        with self._lock:
            self._check(attempt)
            self._folder.mkdir(exist_ok=True)
            with open(self._folder / name, "ab") as file:
                file.write(data)

    def read_blob(self, attempt: int, name: str, offset: int, size: int) -> bytes:
        self._check(attempt)
        with open(self._folder / name, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def keep_manifest(self, attempt: int, stage: int, manifest: Manifest) -> None:
        with self._lock:
            self._check(attempt)
            self.by_stage[stage] = manifest
            needed = {name for each in self.by_stage.values() for name in each.blobs}
            for path in self._folder.glob("*"):
                if path.name not in needed:
                    path.unlink()

    def keepers(self) -> set[str]:
        """The servers that must live on."""
        return {name for each in list(self.by_stage.values()) for name in each.keepers}

    def clear(self) -> None:
        self.by_stage = {}
        shutil.rmtree(self._folder, ignore_errors=True)
