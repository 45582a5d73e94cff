"""A rank's files on another node than the launcher's. The rank's host keeps them, so they outlast a kill of the rank.

The copy begins empty. A file comes when the script first touches it, and goes back when the script has written it.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client, Listener
from typing import Any

import numpy as np

from raymx.shipping.files import CHUNK_BYTES, CODE, Entry, Places, is_within

Ask = Callable[..., Any]  # Calls the FileServer's method of this name. Raises OSError if that does.
_PREFIX = "raymx-copy-"
_LEAST_INTERVAL_S = 1.0
_SHARE_OF_TIME = 0.03
# It waits for the end of its input, which comes however the host ends. Ray does not know it for the host's child.
_JANITOR = 'exec 3<&0; (read -r _ <&3; chmod -R u+rwX "$0"; rm -rf "$0") >/dev/null 2>&1 &'


def _new_folder() -> tuple[str, Any]:
    """Returns it, and what must stay open for it to last. Those that a power cut has left are removed."""
    for stale in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*", "socket")):
        with contextlib.suppress(OSError), open(os.path.join(os.path.dirname(stale), "lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(os.path.dirname(stale), ignore_errors=True)
    folder = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
    lock = open(os.path.join(folder, "lock"), "w")  # noqa: SIM115
    fcntl.flock(lock, fcntl.LOCK_EX)
    janitor = subprocess.Popen(["sh", "-c", _JANITOR, folder], stdin=subprocess.PIPE, start_new_session=True)
    janitor.wait()
    return folder, (lock, janitor, os.open(folder, os.O_RDONLY))


class Workspace:
    """The copy of the launcher's files in which a rank on another node runs."""

    def __init__(self, places: Places, ask: Ask) -> None:
        folder, self._holds = _new_folder()
        is_inside = bool(places.script_folder) and is_within(places.directory, places.script_folder)
        self.places = places._replace(
            copy=os.path.join(folder, "files"),
            is_directory_copied=is_inside or not os.path.isdir(places.directory),
            copied_imports=tuple(each for each in places.import_folders if not os.path.isdir(each)),
            host=f"/proc/{os.getpid()}/fd/{self._holds[-1]}/socket",  # A socket's path may have 107 bytes at most.
        )
        self._ask = ask
        self._turn = threading.RLock()
        self._same: dict[str, Entry | None] = {}  # By path here, a file as it was when the launcher had the same.
        self._seen: dict[str, Entry] = {}  # At the last look.
        self._outside: set[str] = set()  # Of the files that the script has written, those that are not in the copy.
        self._removed: set[str] = set()
        self._written: list[Entry] | None = None  # What the run has written in the launcher's working folder.
        os.makedirs(self.places.copy)
        self._is_closed = threading.Event()
        self._listener = Listener(self.places.host, "AF_UNIX", backlog=128)
        threading.Thread(target=self._serve, name="raymx-files", daemon=True).start()
        threading.Thread(target=self._keep_sending, name="raymx-returns", daemon=True).start()

    def close(self) -> None:
        """The copy goes."""
        self._is_closed.set()
        with contextlib.suppress(OSError):
            Client(self.places.host, "AF_UNIX").close()  # It ends the wait for a connection.
        self._listener.close()
        lock, janitor, descriptor = self._holds
        janitor.stdin.close()
        lock.close()
        os.close(descriptor)

    def _serve(self) -> None:
        actions: dict[str, Any] = {"fetch": self._fetch, "wrote": self._outside.add, "removed": self._removed.add}
        actions["send"] = self.send_changes
        while not self._is_closed.is_set():
            with contextlib.suppress(OSError, EOFError), self._listener.accept() as connection:
                name, *arguments = connection.recv()
                try:
                    with self._turn:
                        actions[name](*arguments)
                except OSError as error:
                    connection.send(error)
                else:
                    connection.send(None)

    def _fetch(self, path: str, contents: str) -> None:
        """`path` is here. Of a folder outside the copy, it brings only what the run has written."""
        if is_within(path, self.places.copy):
            for entry in self._ask("look", self.places.to_launcher(path) or "/", contents):
                target = self.places.copy + entry.path
                if entry.is_folder:
                    os.makedirs(target, exist_ok=True)
                elif target not in self._same and not os.path.lexists(target):
                    self._download(entry, target)
            return
        if self._written is None:
            self._written = self._ask("written", self.places.directory)
        for entry in self._written or ():
            is_listed = contents not in ("", CODE) and is_within(entry.path, path) and not entry.is_private
            own = Entry.of(entry.path) if is_listed or entry.path == path else entry
            if entry.path not in self._same and not (own and own.changed_ns >= entry.changed_ns):
                self._download(entry, entry.path)
            elif entry.path != path and is_within(entry.path, path):
                os.makedirs(path, exist_ok=True)

    def _download(self, entry: Entry, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        partial = os.path.join(os.path.dirname(target), f".{os.getpid()}.partial")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            while file.tell() < entry.size and len(data := self._ask("read", entry.path, file.tell())):
                file.write(data.data)
        os.chmod(partial, stat.S_IMODE(entry.mode))
        os.utime(partial, ns=(entry.modified_ns, entry.modified_ns))
        os.replace(partial, target)
        self._same[target] = Entry.of(target)

    def _keep_sending(self) -> None:
        """So that the failure of this node costs little."""
        cost_s = 0.0
        while not self._is_closed.wait(max(_LEAST_INTERVAL_S, cost_s / _SHARE_OF_TIME)):
            began = time.monotonic()
            with contextlib.suppress(OSError):
                self.send_changes(only_settled=True)
            cost_s = time.monotonic() - began

    def send_changes(self, *, only_settled: bool = False) -> None:
        """Returns when the launcher has them. A file is settled if it is as it was at the last look."""
        with self._turn:
            before = self._seen
            self._seen = {each.path: each for each in self._files()}
            for path, entry in self._seen.items():
                if entry != self._same.get(path) and not (only_settled and entry != before.get(path)):
                    self._upload(entry)
            for path in self._removed - self._seen.keys():
                self._ask("remove", self.places.to_launcher(path))
            self._removed.clear()

    def _files(self) -> Iterator[Entry]:
        paths = list(self._outside)
        for folder, inner, names in os.walk(self.places.copy):
            inner[:] = [name for name in inner if name != "__pycache__"]
            paths += [os.path.join(folder, name) for name in names]
        return (entry for entry in map(Entry.of, paths) if entry and not entry.is_folder)

    def _upload(self, entry: Entry) -> None:
        there = entry._replace(path=self.places.to_launcher(entry.path))
        if entry.path != there.path or not self._ask("has", there):
            try:
                file = open(entry.path, "rb")  # noqa: SIM115
            except FileNotFoundError:
                return
            with file:
                for offset in range(0, max(1, entry.size), CHUNK_BYTES):
                    self._ask("append", there.path, offset, np.frombuffer(file.read(CHUNK_BYTES), np.uint8))
            self._ask("finish", there)
        self._same[entry.path] = entry
