"""The Ray actor whose child process is a submitted run's driver.

It passes the driver's output, status and snapshots on to the registry, and vouches for it while it holds its own GIL.
"""

import contextlib
import dataclasses
import os
import queue
import secrets
import shutil
import socket
import subprocess
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import IO, Any, NamedTuple

import numpy as np
import psutil
import ray

from raymx.cluster import environment
from raymx.cluster.actor import NAMESPACE, here, ray_environment
from raymx.cluster.member_process import with_own_environment
from raymx.cluster.python_process import LAST_WORDS_S, PythonProcess, is_stopped
from raymx.detached.record import Spec, home
from raymx.runtime.submitted import REPORT_S, Count, Link, Orders

_STATES = ("running", "recovering", "waiting")  # Of those that its processes report, the last here counts.
_FETCH_S = 120.0
_MOST_CHUNKS = 256  # Of output, that wait here.


class Commands(NamedTuple):
    """The registry's answer to a heartbeat."""

    stops: bool
    workers: Count | None


class DriverHost:
    """The actor whose child process is a submitted run's driver.

    It may host the run's next driver too.
    """

    def __init__(self, registry: Any, name: str) -> None:
        self._registry = registry
        self._name = name
        self._attempt = 0
        self._link = Link(f"\0raymx-{secrets.token_hex(8)}", b"")
        self._reports: dict[int, dict[str, Any]] = {}  # By pid. A one-device script reports beside its launcher.
        self._count: Count | None = None
        listener = Listener(self._link.address, "AF_UNIX", backlog=16)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def run(self, spec: Spec, orders: Orders) -> int:
        """Returns the driver's exit code. A negative one is a signal's."""
        self._attempt = orders.attempt
        self._link = Link(self._link.address, secrets.token_bytes(32))
        self._reports = {}
        self._count = orders.count
        checkpoints = home() / "checkpoints" / f"{spec.seed:08x}"
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = PythonProcess("raymx.cli.driver", _environment(spec), (), **streams)
        driver = child.call(spec, self._link, dataclasses.replace(orders, folder=str(checkpoints)))
        try:
            was_stopped = self._watch(driver)
        finally:
            driver.kill()
        if driver.returncode == 0 and not was_stopped:
            shutil.rmtree(checkpoints, ignore_errors=True)
        return driver.returncode

    def _watch(self, driver: "subprocess.Popen[bytes]") -> bool:
        """Returns whether it has been told to stop."""
        chunks: queue.Queue[bytes] = queue.Queue(_MOST_CHUNKS)
        reader = threading.Thread(target=_read, args=[driver.stdout, chunks], daemon=True)
        reader.start()
        place = here("driver")
        described = {"pid": driver.pid, "node_id": place.node_id, "host": place.host, "host_name": socket.gethostname()}
        is_stopping = False
        has_ended = False
        while not has_ended:
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(0 if chunks.full() else REPORT_S)
                has_ended = True
            if not has_ended and is_stopped(driver.pid):
                continue  # It counts as silent.
            output = _drain(chunks)
            if has_ended:  # The reader now has room for what is left in the pipe.
                reader.join(LAST_WORDS_S if driver.returncode >= 0 else 0.05)
                output += _drain(chunks)
            status = self._status() | {"driver": described}
            commands = ray.get(self._registry.hear.remote(self._name, self._attempt, output, status))
            self._count = commands.workers
            if commands.stops and not is_stopping:
                is_stopping = True
                driver.terminate()
        return is_stopping

    def _status(self) -> dict[str, Any]:
        reports = [each for each in list(self._reports.values()) if each]
        merged: dict[str, Any] = {"workers": []}
        for report in sorted(reports, key=lambda each: _STATES.index(each["state"])):
            merged |= report
        return merged

    # The driver's requests.

    def _accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._serve, args=[listener.accept()], daemon=True).start()

    def _serve(self, connection: "Connection[Any, Any]") -> None:
        attempt = self._attempt
        key = self._link.key
        with contextlib.suppress(OSError, EOFError, AuthenticationError), connection:
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            request, *arguments = connection.recv()
            try:
                answer = self._answer(attempt, request, arguments)
            except ray.exceptions.RayError as error:
                answer = getattr(error, "cause", None) or ConnectionError("the cluster's head does not answer")
            connection.send(answer)

    def _answer(self, attempt: int, request: str, arguments: list[Any]) -> Any:
        if request == "report":
            pid, status = arguments
            others = {each: report for each, report in self._reports.items() if psutil.pid_exists(each)}
            self._reports = others | {pid: status or _between_stages(others.get(pid))}
            return self._count
        if request == "fetch_from_keepers":
            return _fetch_from(*arguments)
        return ray.get(self._registry.ask.remote(self._name, attempt, request, arguments))


def _between_stages(last: dict[str, Any] | None) -> dict[str, Any]:
    return last | {"state": "running", "detail": "", "workers": []} if last else {}


def _environment(spec: Spec) -> dict[str, str]:
    """With a fixed PYTHONHASHSEED, a set has the same order after a restart."""
    own = with_own_environment(spec.environment) | ray_environment()
    if environment.THREADS not in spec.environment:
        own.pop(environment.THREADS, None)  # Ray has set it for this actor.
    return {"PYTHONHASHSEED": str(spec.seed)} | own | {"PYTHONUNBUFFERED": "1"}


def _read(pipe: IO[bytes], chunks: "queue.Queue[bytes]") -> None:
    while chunk := os.read(pipe.fileno(), 1 << 16):
        chunks.put(chunk)


def _drain(chunks: "queue.Queue[bytes]") -> bytes:
    return b"".join(chunks.get() for _ in range(chunks.qsize()))


def _fetch_from(keepers: dict[str, list[str]]) -> dict[str, np.ndarray] | None:
    """From the servers of an earlier driver. All are asked, since some may be silently dead."""
    needed = {name for names in keepers.values() for name in names}
    asked: list[Any] = []
    for keeper, names in keepers.items():
        with contextlib.suppress(ValueError):  # It is gone.
            asked.append(ray.get_actor(keeper, NAMESPACE).read_blobs.remote(names))
    blobs: dict[str, np.ndarray] = {}
    while asked and not needed <= blobs.keys():
        done, asked = ray.wait(asked, timeout=_FETCH_S)
        if not done:
            break
        with contextlib.suppress(ray.exceptions.RayError):
            blobs |= ray.get(done[0])
    return blobs if needed <= blobs.keys() else None
