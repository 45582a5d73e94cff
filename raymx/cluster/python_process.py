"""A child process that calls a module's `main`."""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

LAST_WORDS_S = 1.0  # The wait for output after an exit. A grandchild may hold the pipe open for good.
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_START = (
    "import pickle, sys; _, fd, *path = sys.argv; del sys.argv[1:]; sys.path[:] = path or sys.path[1:]; "
    "import {module} as module; {prepare}; "
    "file = open(int(fd), 'rb'); arguments = pickle.load(file); file.close(); module.main(*arguments)"
)


class PythonProcess:
    """A child process that calls one function.

    It starts at once, and waits for its arguments. Those hold the run's token, so they go through a pipe.
    """

    def __init__(
        self, module: str, environment: Mapping[str, str], path: Sequence[str], *, warms_up: bool = False, **how: Any
    ) -> None:
        """With no `path`, it has Python's usual one. One that `warms_up` calls the module's `warm_up` meanwhile."""
        reader, writer = os.pipe()
        self._pipe = open(writer, "wb")  # noqa: SIM115
        start = _START.format(module=module, prepare="module.warm_up()" if warms_up else "pass")
        try:
            command = [sys.executable, "-c", start, str(reader), *path]
            self.process = subprocess.Popen(command, pass_fds=[reader], env=environment, **how)
        finally:
            os.close(reader)

    def call(self, *arguments: Any) -> "subprocess.Popen[Any]":
        """Does not wait."""
        data = pickle.dumps(arguments, protocol=5)

        def send() -> None:
            with contextlib.suppress(BrokenPipeError), self._pipe:  # Its exit code will say why.
                self._pipe.write(data)

        threading.Thread(target=send, name="raymx-arguments", daemon=True).start()
        return self.process


def name_and_tie_to_parent(name: str) -> None:
    """In the child: `top` shows this name, and the process is killed when its parent ends."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    prctl(_PR_SET_NAME, name.encode())


def is_stopped(pid: int) -> bool:
    """Whether a signal such as SIGSTOP holds this process."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
