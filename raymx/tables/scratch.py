"""Arrays in temporary files. The files have no name, so they end with the last array that is in them."""

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raymx.errors import RaymxError


class ScratchError(RaymxError):
    """The temporary folder has no room for a table."""


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ScratchError(
            f"cannot keep a large table in {tempfile.gettempdir()}: {error.strerror}. Free some space there, or set "
            "TMPDIR to a folder on a larger disk."
        ) from error


class _Mapping(mmap.mmap):
    """A memory map that keeps its file open."""

    file: "ScratchFile"


_mappings: "weakref.WeakValueDictionary[int, _Mapping]" = weakref.WeakValueDictionary()  # By address.


class ScratchFile:
    """A temporary file that arrays are appended to."""

    def __init__(self) -> None:
        self.size = 0
        with _disk_errors():
            self._file = tempfile.TemporaryFile(prefix="raymx-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, array: np.ndarray) -> "FileArray":
        stored = FileArray(self, self.size, array.shape, array.dtype)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with _disk_errors():
            while len(data):
                done = os.pwrite(self._file.fileno(), data, self.size)
                self.size += done
                data = data[done:]
        return stored

    def read_into(self, array: np.ndarray, offset: int) -> None:
        room = array.reshape(-1).view(np.uint8).data
        while len(room):
            done = os.preadv(self._file.fileno(), [room], offset)
            assert done
            offset += done
            room = room[done:]

    def mapped(self) -> np.ndarray:
        """The file's bytes. Writing to them writes to the file, so they never take memory that cannot be given back."""
        mapping = _Mapping(self._file.fileno(), self.size)
        mapping.file = self
        data = np.frombuffer(mapping, np.uint8)
        _mappings[data.ctypes.data] = mapping
        return data


@dataclass(frozen=True)
class FileArray:
    """An array in a scratch file, read by rows.

    Slicing it reads those rows.
    """

    file: ScratchFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        array = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self.file.read_into(array, self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        return array


def unmapped(array: np.ndarray) -> "np.ndarray | FileArray":
    """The same values. If they are in a mapped scratch file, reading this brings none of its pages into the process."""
    for address, mapping in list(_mappings.items()):
        if 0 <= (offset := array.ctypes.data - address) < len(mapping):
            return FileArray(mapping.file, offset, array.shape, array.dtype)
    return array
