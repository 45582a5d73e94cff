"""The files that a script's result follows from: its modules, and what its set-up reads. A checkpoint knows them."""

import os
import sys
from collections.abc import Mapping

from raymx.shipping import digests, sources
from raymx.shipping.files import Entry, Places

_MOST_FILES = 64
_WHOLE_BYTES = 64 << 20
_SAMPLES = 64
_SAMPLE_BYTES = 1 << 16
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/", "/var/run/", "/tmp/ray/", "/tmp/raymx-")


def _digest(path: str) -> str:
    """Of a large file, its size and some pieces count."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _WHOLE_BYTES:
            return digests.of_source(file.read()) if path.endswith(".py") else digests.of_bytes([file.read()])
        offsets = [(size - _SAMPLE_BYTES) * at // _SAMPLES for at in range(_SAMPLES + 1)]
        return digests.of_bytes([b"%d" % size, *(os.pread(file.fileno(), _SAMPLE_BYTES, each) for each in offsets)])


def changes(saved: Mapping[str, str], places: Places) -> list[str]:
    """For the launcher. A file that is gone may have moved, and the script will say so if it misses it."""
    loaded = dict(sources.of_user_modules().values()) if not places.script_folder else {}
    found = []
    for name, before in saved.items():
        path = places.path_of(name)
        if path in loaded or os.path.isfile(path):
            now = digests.of_source(loaded[path]) if path in loaded else _digest(path)
            found += [f"the fingerprint of {name} was {before} and is now {now}"] * (now != before)
    return found


class Inputs:
    """The modules and files that a rank's set-up has read, with their digests."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._read: dict[str, None] | None = {}  # None once the set-up is over.
        self._digests: dict[str, str] = {}  # Like the next, by short name.
        self._written: set[str] = set()
        self._module_count = 0

    def note_read(self, path: str) -> None:
        if self._read is None or len(self._read) == _MOST_FILES:
            return
        there = self._places.to_launcher(path)
        is_launchers = there != path or not self._places.is_far
        is_tools = there.startswith(_OF_THE_SYSTEM) or "/." in there.replace("/.mxnet/", "/") or there.endswith(".pyc")
        if is_launchers and not is_tools and sources.is_users_file(path):
            self._read[path] = None

    def note_written(self, path: str) -> None:
        self._written.add(self._name_of(path))

    def _name_of(self, path: str) -> str:
        return self._places.short_name(self._places.to_launcher(path))

    def end_set_up(self, earlier: Mapping[str, str] | None) -> None:
        """A restart may read what the run has written, so it goes on with the `earlier` files."""
        read = self._read or {}
        self._read = None
        if earlier is not None:
            self._digests = dict(earlier)
            return
        for entry in filter(None, map(Entry.of, read)):
            if not entry.is_folder and not entry.is_private:
                self._digests[self._name_of(entry.path)] = _digest(entry.path)

    def digests(self) -> dict[str, str]:
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for path, text in sources.of_user_modules().values():
                if self._name_of(path) not in self._digests and sources.is_users_file(path):
                    self._digests[self._name_of(path)] = digests.of_source(text)
        return {name: each for name, each in self._digests.items() if name not in self._written}
