"""A run's folder, on a disk or behind an fsspec URI. Every file operation on checkpoints is here."""

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from raymx.checkpoint.redaction import without_passwords
from raymx.errors import CheckpointError

_NAME = re.compile(r"step-(\d{6,})(?:-(\d+))?")
_CHUNK_BYTES = 4 << 20


def order_of(name: str) -> tuple[int, int]:
    """A checkpoint's step, and its place among those of that step."""
    match = _NAME.fullmatch(name)
    assert match
    return int(match[1]), int(match[2] or 1)


class Folder:
    """A directory on a disk or in an object store."""

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        given = os.fspath(path).rstrip("/") or "/"
        self.shown = without_passwords(given)
        try:
            if "://" in given:
                self._fs, self.root = fsspec.core.url_to_fs(given, **{"skip_instance_cache": True, **(options or {})})
            else:
                self._fs = LocalFileSystem()
                self.root = os.path.abspath(os.path.expanduser(given))
        except (ImportError, ValueError) as error:
            hint = " It comes with raymx's 's3' extra: pip install '.[s3]'." * self.shown.startswith("s3")
            raise CheckpointError(f"cannot open {self.shown}: {without_passwords(str(error))}.{hint}") from error
        self.is_local = isinstance(self._fs, LocalFileSystem)
        # FTP's error for a missing directory is no FileNotFoundError, and comes only with the first bytes.
        self._has_directories = not getattr(self._fs, "async_impl", False)
        self.progress = 0  # Counts listings and chunks, so that slow storage can be told from storage that has stalled.

    def path(self, *names: str) -> str:
        return posixpath.join(self.root, *names)

    def show(self, *names: str) -> str:
        return posixpath.join(self.shown, *names)

    def names(self, *inside: str) -> list[str]:
        self._fs.invalidate_cache()
        path = self.path(*inside)
        try:
            paths = os.listdir(path) if self.is_local else self._fs.ls(path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            paths = []
        self.progress += 1
        return [posixpath.basename(each.rstrip("/")) for each in paths]

    def checkpoints(self) -> list[str]:
        """Oldest first, whole or not."""
        return sorted(filter(_NAME.fullmatch, self.names()), key=order_of)

    def unused_name(self, step: int) -> str:
        """No checkpoint is ever written over, so a second one of a step gets a number."""
        last = max((order_of(name)[1] for name in self.checkpoints() if order_of(name)[0] == step), default=0)
        return f"step-{step:06d}" + f"-{last + 1}" * bool(last)

    def size(self, *names: str) -> int:
        self._fs.invalidate_cache()
        return self._fs.size(self.path(*names))

    def read(self, *names: str, size: int | None = None) -> memoryview:
        """The whole file. A caller that has checked its `size` passes that."""
        data = np.empty(self.size(*names) if size is None else size, np.uint8).data
        done = 0
        for chunk in self.chunks(*names, size=len(data)) if data else ():
            data[done : done + len(chunk)] = chunk
            done += len(chunk)
        return data[:done]

    def chunks(self, *names: str, size: int) -> Iterator[bytes]:
        """A file's first `size` bytes."""
        with self._fs.open(self.path(*names), "rb") as file:
            while chunk := file.read(min(_CHUNK_BYTES, size)):
                size -= len(chunk)
                self.progress += 1
                yield chunk

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """In one request. `read` makes two, and s3fs fails the second if the file was replaced between them."""
        return self._fs.cat_file(self.path(name), start=start, end=end)

    def write(self, chunks: Iterable[bytes | memoryview], *names: str) -> dict[str, Any]:
        """Write a file so that it appears whole or not at all, and survives a power cut. Returns its size and hash."""
        path = self.path(*names)
        digest = hashlib.sha256()
        size = 0
        with self._create(f"{path}.partial" if self.is_local else path) as file:
            for chunk in chunks:
                for start in range(0, len(chunk), _CHUNK_BYTES):
                    digest.update(piece := chunk[start : start + _CHUNK_BYTES])
                    file.write(piece)
                    self.progress += len(piece) == _CHUNK_BYTES
                size += len(chunk)
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
        if self.is_local:
            os.replace(f"{path}.partial", path)
            for directory in {posixpath.dirname(path), self.root}:
                _sync(directory)
        return {"bytes": size, "sha256": digest.hexdigest()}

    def _create(self, path: str) -> Any:
        """Some stores have real directories. On the others, making one might make a bucket."""
        with contextlib.suppress(FileNotFoundError):
            if not self._has_directories:
                return self._fs.open(path, "wb")
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return open(path, "wb") if self.is_local else self._fs.open(path, "wb")

    def append(self, data: bytes, name: str) -> None:
        """On a disk only."""
        with open(self.path(name), "ab") as file:
            file.write(data)

    def remove(self, *names: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self.path(*names))

    def remove_if_empty(self, name: str) -> None:
        if not self.names(name) and self._fs.exists(self.path(name)):
            with contextlib.suppress(FileNotFoundError):
                self._fs.rmdir(self.path(name))

    def move(self, name: str, into: str) -> None:
        if self.is_local:
            os.makedirs(self.path(into), exist_ok=True)
            os.rename(self.path(name), self.path(into, name))
        else:
            for path in self._fs.find(self.path(name)):
                target = self.path(into, posixpath.relpath(path, self.root))
                self._fs.makedirs(posixpath.dirname(target), exist_ok=True)
                self._fs.mv(path, target)
            self.remove_if_empty(name)


def _sync(directory: str) -> None:
    fd = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
