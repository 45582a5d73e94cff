"""Follows a rank's use of files, by Python's `open` and by MXNet's own readers and writers."""

import builtins
import functools
import io
import os
import sys
from collections.abc import Mapping
from typing import Any

from raymx.mxnet_private import library
from raymx.script.files.fetching import Fetcher
from raymx.script.files.inputs import Inputs
from raymx.script.files.logs import Logs
from raymx.shipping.files import Places

_plain_open = io.open
_use: "FileUse | None" = None


def _open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    opened = _plain_open(file, mode, *arguments, **options)
    if _use and not isinstance(file, int):
        _use.note_open(os.path.abspath(os.fsdecode(file)), opened, sys._getframe(1).f_globals.get("__name__"))
    return opened


class FileUse:
    """Hears of each file that a rank opens."""

    def __init__(self, places: Places, rank: int, *, is_resuming: bool) -> None:
        self.places = places
        self.logs = Logs(places, rank)
        self.inputs = Inputs(places)
        self._fetcher = Fetcher(places, is_resuming=is_resuming) if places.is_far else None

    def install(self, logs: Mapping[str, int]) -> None:
        """Goes to the working folder. `logs` are those of the snapshot that the script is to go on from."""
        global _use
        if self._fetcher:
            self._fetcher.install()
        os.chdir(self.places.to_here(self.places.directory))
        sys.path[:0] = [each for each in map(self.places.to_here, self.places.import_folders) if each not in sys.path]
        self.logs.put_aside(logs)
        _use = self
        hook: Any = functools.partial(_open)  # Like the built-in, it is no method when a class holds it.
        builtins.open = hook
        io.open = hook
        library.before_file_access(self._note_mxnets)

    def note_open(self, path: str, file: Any, opener: Any) -> None:
        if file.writable():
            self.inputs.note_written(path)
            self.logs.note_open(path, file, opener)
        else:
            self.inputs.note_read(path)

    def _note_mxnets(self, path: str, is_written: bool) -> None:
        path = os.path.abspath(path)
        if is_written:
            self.inputs.note_written(path)
        else:
            self.inputs.note_read(path)
        if self._fetcher and is_written:
            self._fetcher.before_writing(path)
        elif self._fetcher:
            self._fetcher.fetch(path, "*")  # An iterator reads all the files of a folder.

    def send_changes(self) -> None:
        """Returns when the launcher has what the script has written."""
        if self._fetcher:
            self._fetcher.ask_host("send")
