"""One run at a time in a folder, and none kept out by a run that was killed."""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Collection

from raymx.checkpoint.folder import Folder
from raymx.errors import CheckpointError

RENEW_S = 1.0
EXPIRES_S = 5.0
_NAME = "lock.json"
_MOST_BYTES = 4096
_held: "weakref.WeakSet[FileLock]" = weakref.WeakSet()


def _who() -> dict[str, object]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _in_use(folder: Folder, text: bytes) -> CheckpointError:
    who = ""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        who = " (pid {pid} on {host})".format(**json.loads(text))
    return CheckpointError(f"another run{who} is using {folder.shown}. Wait for it, stop it, or choose another folder.")


class FileLock:
    """The lock of a checkpoint folder on a disk.

    The kernel lets go of it when the process ends.
    """

    def __init__(self, folder: Folder) -> None:
        os.makedirs(folder.root, exist_ok=True)
        self._path = folder.path(_NAME)
        self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        self._identity = os.fstat(self._file.fileno())
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise _in_use(folder, folder.read_range(_NAME, 0, _MOST_BYTES)) from None
        _held.add(self)
        self._file.truncate(0)
        self._file.write(json.dumps(_who()).encode())

    def is_held(self) -> bool:
        """A lock on a file that has been deleted or moved keeps nobody out."""
        try:
            return os.path.samestat(os.stat(self._path), self._identity)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self) -> None:
        self._file.close()


def _let_go_in_child() -> None:
    """A forked child, such as a DataLoader's, may outlive a killed driver."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_child)


class Lease:
    """The lock of a checkpoint folder on an object store.

    Object stores have no locks. The holder keeps rewriting a file; one that stops changing is a dead run's.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._id = secrets.token_hex(8)
        self._released = threading.Event()
        self._turn = threading.Lock()  # On some stores, a file that is being replaced is missing or empty.
        if found := self._read():
            deadline = time.monotonic() + EXPIRES_S
            while time.monotonic() < deadline and (now := self._read()):
                if now != found:
                    raise _in_use(folder, now)
                time.sleep(RENEW_S / 4)
        self._renew()
        time.sleep(RENEW_S / 4)  # Of two runs that start together, the later write wins.
        if not self.is_held():
            raise _in_use(folder, self._read())
        self._thread = threading.Thread(target=self._keep, name="raymx-lease", daemon=True)
        self._thread.start()

    def _read(self) -> bytes:
        try:
            with self._turn:
                return self._folder.read_range(_NAME, 0, _MOST_BYTES)
        except FileNotFoundError:
            return b""

    def _renew(self) -> None:
        with self._turn:
            self._folder.write([json.dumps(_who() | {"run": self._id, "time": time.time()}).encode()], _NAME)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_S):
            with contextlib.suppress(Exception):  # An outage; the writer reports it.
                if self.is_held():
                    self._renew()

    def is_held(self) -> bool:
        """The file may have been deleted, or another run may have taken over while this one was frozen."""
        return self._id.encode() in self._read()

    def release(self) -> None:
        self._released.set()
        self._thread.join(5)
        with contextlib.suppress(Exception):
            if not self._thread.is_alive() and self.is_held():
                self._folder.remove(_NAME)


def lock(folder: Folder) -> FileLock | Lease:
    return FileLock(folder) if folder.is_local else Lease(folder)


def take_over(folder: Folder, holders: Collection[tuple[str, int]]) -> None:
    """Breaks the lock if one of these processes, given by host and pid, has it. One that wakes finds it lost."""
    holder = json.loads(folder.read_range(_NAME, 0, _MOST_BYTES))
    if (holder["host"], holder["pid"]) in holders:
        folder.remove(_NAME)
