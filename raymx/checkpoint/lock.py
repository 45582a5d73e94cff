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

from raymx.checkpoint.folder import Folder
from raymx.errors import CheckpointError

RENEW_S = 1.0
EXPIRES_S = 5.0
_NAME = "lock.json"
_held: "weakref.WeakSet[FileLock]" = weakref.WeakSet()


def _who() -> dict[str, object]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _in_use(folder: Folder, text: bytes) -> CheckpointError:
    who = ""
    with contextlib.suppress(ValueError, KeyError):
        who = " (pid {pid} on {host})".format(**json.loads(text))
    return CheckpointError(f"another run{who} is using {folder.shown}. Wait for it, stop it, or choose another folder.")


class FileLock:
    """The kernel lets go of it when the process ends."""

    def __init__(self, folder: Folder) -> None:
        os.makedirs(folder.root, exist_ok=True)
        self._file = open(folder.path(_NAME), "a+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise _in_use(folder, bytes(folder.read(_NAME))) from None
        _held.add(self)
        self._file.truncate(0)
        self._file.write(json.dumps(_who()).encode())

    def check(self) -> None:
        pass

    def release(self) -> None:
        self._file.close()


def _let_go_in_child() -> None:
    """A forked child, such as a DataLoader's, may outlive a killed driver."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_child)


class Lease:
    """Object stores have no locks. The holder keeps rewriting a file; one that stops changing is a dead run's."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._id = folder, secrets.token_hex(8)
        self._released = threading.Event()
        if found := self._read():
            deadline = time.monotonic() + EXPIRES_S
            while time.monotonic() < deadline and (now := self._read()):
                if now != found:
                    raise _in_use(folder, now)
                time.sleep(RENEW_S / 4)
        self._renew()
        time.sleep(RENEW_S / 4)  # Of two runs that start together, the later write wins.
        self.check()
        self._thread = threading.Thread(target=self._keep, name="raymx-lease", daemon=True)
        self._thread.start()

    def _read(self) -> bytes:
        try:
            return bytes(self._folder.read(_NAME))
        except FileNotFoundError:
            return b""

    def _renew(self) -> None:
        self._folder.write([json.dumps(_who() | {"run": self._id, "time": time.time()}).encode()], _NAME)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_S):
            with contextlib.suppress(Exception):  # An outage; the writer reports it.
                self.check()
                self._renew()

    def check(self) -> None:
        """A run that was frozen for long may find that another has taken over."""
        if (text := self._read()) and self._id.encode() not in text:
            raise _in_use(self._folder, text)

    def release(self) -> None:
        self._released.set()
        self._thread.join(5)
        with contextlib.suppress(Exception):
            if not self._thread.is_alive():
                self.check()
                self._folder.remove(_NAME)


def lock(folder: Folder) -> FileLock | Lease:
    return FileLock(folder) if folder.is_local else Lease(folder)
