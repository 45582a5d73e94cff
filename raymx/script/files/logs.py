"""The files that a script's set-up makes anew and its loops add to. A restart gives them their lines back."""

import contextlib
import os
import shutil
import weakref
from collections.abc import Mapping
from typing import Any

from raymx.shipping.files import Places

_COMPRESSORS = ("gzip", "zipfile")  # The rest of their stream is in their memory.


class Logs:
    """The log files that a rank writes.

    A snapshot has only their sizes. What they hold is put aside before the script starts again.
    """

    def __init__(self, places: Places, rank: int) -> None:
        self._places = places
        self._rank = rank
        self._begun: set[str] = set()  # Like the next, absolute paths. These were emptied or made by this process.
        self._appended: set[str] = set()
        self._open: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = weakref.WeakKeyDictionary()
        self._aside: list[str] = []

    def note_open(self, path: str, file: Any, opener: str) -> None:
        """For a file that has been opened for writing, by the module `opener`."""
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path) and not path.endswith(".raymx"):
                self._open[file] = (path, opener in _COMPRESSORS)
                self._begun.update([path] if file.tell() == 0 and "r" not in file.mode else [])
                self._appended.update([path] if "a" in file.mode else [])

    def _flush(self) -> dict[Any, tuple[str, bool]]:
        found = {file: each for file, each in list(self._open.items()) if _is_open(file)}
        for file in found:
            file.flush()
        return found

    def sizes(self) -> tuple[dict[str, int], list[str]]:
        """By name. With the files that a restart could not go on with."""
        are_open = dict(self._flush().values())
        paths = [each for each in self._begun & (self._appended | are_open.keys()) if os.path.isfile(each)]
        compressed = [f"the open file {os.path.basename(each)}" for each in paths if are_open.get(each)]
        return {self._name_of(each): os.path.getsize(each) for each in paths}, compressed

    def _name_of(self, path: str) -> str:
        return self._places.short_name(self._places.to_launcher(path))

    def _path_of(self, name: str) -> str:
        return self._places.to_here(self._places.path_of(name))

    def _aside_of(self, path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(folder, f".{name}.{self._rank}.raymx")

    def put_aside(self, sizes: Mapping[str, int]) -> None:
        """One that is aside already was put there by a restart that did not get to its loop."""
        for name, size in sizes.items():
            path = self._path_of(name)
            aside = self._aside_of(path)
            if os.path.isfile(path) and not (os.path.isfile(aside) and os.path.getsize(aside) >= size):
                shutil.copy(path, aside)
            self._aside += [aside] * os.path.isfile(aside)

    def restore(self, sizes: Mapping[str, int]) -> None:
        are_open = self._flush()
        for name, size in sizes.items():
            path = self._path_of(name)
            if path in self._begun and self._aside_of(path) in self._aside:
                with open(self._aside_of(path), "rb") as aside, open(path, "r+b") as log:
                    shutil.copyfileobj(aside, log)
                    log.truncate(min(size, log.tell()))
                self._appended.add(path)
                for file in (file for file, (own, _) in are_open.items() if own == path):
                    file.seek(0, os.SEEK_END)

    def end_restart(self) -> None:
        while self._aside:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._aside.pop())


def _is_open(file: Any) -> bool:
    try:
        return not file.closed
    except ValueError:  # Its buffer has been detached.
        return False
