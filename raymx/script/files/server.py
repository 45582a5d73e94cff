"""The launcher's side of the files of ranks on other nodes: it hands out those that they read, and takes those that
they write."""

import contextlib
import filecmp
import glob
import os
import stat
import time

import numpy as np

from raymx.shipping.files import CHUNK_BYTES, CODE, Entry, walk


class FileServer:
    """Serves the launcher's files to ranks on other nodes.

    Each method is a request, and takes the rank that makes it. It lasts through a run's restarts.
    """

    def __init__(self, began_ns: int) -> None:
        self._began_ns = began_ns
        self._attempt_ns = time.time_ns()
        self._writers: dict[str, tuple[int, Entry | None]] = {}  # By path, the rank that has sent it, and the result.

    def begin_attempt(self) -> None:
        self._attempt_ns = time.time_ns()

    def look(self, rank: int, path: str, contents: str) -> list[Entry]:
        """The path, or the nearest folder above it. With a folder's files that match the pattern `contents`."""
        while not (entry := Entry.of(path)):
            path = os.path.dirname(path)
            contents = ""
        if not entry.is_folder or not contents:
            return [entry]
        patterns = ["*.py", "*.so", "*/__init__.py", "*/", "*.dist-info/RECORD"] if contents == CODE else [contents]
        names = [name for each in patterns for name in glob.glob(each, root_dir=path) if "__pycache__" not in name]
        found = filter(None, (Entry.of(os.path.join(path, name.rstrip("/"))) for name in names))
        return [entry, *(each for each in found if contents == CODE or not each.is_private)]

    def written(self, rank: int, folder: str) -> list[Entry]:
        """Since the run began."""
        return [each for each in walk(folder) if each.changed_ns >= self._began_ns]

    def read(self, rank: int, path: str, offset: int) -> np.ndarray:
        with open(path, "rb") as file:
            file.seek(offset)
            return np.frombuffer(file.read(CHUNK_BYTES), np.uint8)

    def has(self, rank: int, entry: Entry) -> bool:
        """On a disk that both nodes share, it is there already."""
        own = Entry.of(entry.path)
        return own is not None and own.inode == entry.inode and own.changed_ns >= entry.changed_ns

    def append(self, rank: int, path: str, offset: int, data: np.ndarray) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if offset else os.O_TRUNC)
        with open(os.open(_partial(path, rank), flags, 0o600), "wb") as file:
            file.write(data.data)

    def finish(self, rank: int, entry: Entry) -> None:
        """It appears whole. Where several ranks write one name, the lowest has it, and the others get a suffix."""
        path = entry.path
        partial = _partial(path, rank)
        os.chmod(partial, stat.S_IMODE(entry.mode))
        other = self._writer_of(path)
        if other is not None and other != rank and not filecmp.cmp(path, partial, shallow=False):
            if other <= rank and rank:
                os.replace(partial, f"{path}.rank{rank}")
                return
            if other > rank:
                os.replace(path, f"{path}.rank{other}")
        os.replace(partial, path)
        self._writers[path] = (rank, Entry.of(path))

    def _writer_of(self, path: str) -> int | None:
        """In this attempt. The ranks on this node, which write by themselves, are the first."""
        own = Entry.of(path)
        if not own or own.changed_ns < self._attempt_ns:
            return None
        rank, sent = self._writers.get(path, (0, None))
        return rank if sent == own else 0

    def remove(self, rank: int, path: str) -> None:
        """Only a file that a rank has sent, as it was sent."""
        if path in self._writers and self._writers[path][1] == Entry.of(path):
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)


def _partial(path: str, rank: int) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{os.getpid()}-{rank}.partial")
