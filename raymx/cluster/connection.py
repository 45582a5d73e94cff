"""Which Ray a run uses: the script's own, else a running cluster, else a private one."""

import contextlib
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import psutil
import ray

from raymx.cluster import internals
from raymx.errors import ClusterError, gist

_STARTER = "raymx-ray"
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Every listener on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
}
PRIVATE_MARK = "raymx-private"  # A resource that only a private Ray has.
_ANSWER_S = 3.0


class PrivateRay(NamedTuple):
    """How another process of this user reaches a private Ray."""

    address: str
    token: str


class Connection:
    """A hold on Ray. What raymx started or connected ends with the last hold."""

    _holds = 0
    _is_ours = False
    _folder: str | None = None  # A private Ray's.
    _environment: "_Environment | None" = None
    _lock = threading.RLock()

    def __init__(self, *, verbose: bool, private: PrivateRay | None = None) -> None:
        with Connection._lock:
            Connection._add_hold(verbose, private)
            self._is_held = True
            self.is_private = Connection._folder is not None or PRIVATE_MARK in ray.cluster_resources()
            self._node = internals.own_node()

    @classmethod
    def would_be_private(cls) -> bool:
        return cls._folder is not None if ray.is_initialized() else not internals.running_cluster()

    @classmethod
    def _add_hold(cls, verbose: bool, private: PrivateRay | None) -> None:
        if not ray.is_initialized():
            Connection._clean_up()
            Connection._holds = 0
            _on_a_lasting_thread(lambda: Connection._start(verbose, private))
        elif ray.util.client.ray.is_connected():
            raise ClusterError(
                "members connect to the driver, so it must run on a node of the cluster, not behind a ray:// address. "
                "Start the script with `ray submit` or `ray job submit`."
            )
        Connection._holds += 1

    @property
    def is_up(self) -> bool:
        """Whether the script has left this Ray running."""
        return ray.is_initialized() and internals.own_node() is self._node

    @classmethod
    def _start(cls, verbose: bool, private: PrivateRay | None) -> None:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        common: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": verbose}
        address = private.address if private else internals.running_cluster()
        if address and not private:
            check_alive(address)
        try:
            with warnings.catch_warnings(), internals.without_notices():
                warnings.simplefilter("ignore")
                if private:
                    cls._init_in_private(private, common)
                elif address:
                    ray.init(**common)
                else:
                    cls._start_private(common)
        except BaseException as error:
            ray.shutdown()
            cls._clean_up()
            if isinstance(error, ray.exceptions.AuthenticationError):
                raise ClusterError(
                    f"the Ray cluster at {address} refuses this token. Its own is in ~/.ray/auth_token on its head."
                ) from error
            if isinstance(error, ConnectionError):
                raise ClusterError(
                    f"cannot connect to the Ray cluster at {address}: {gist(error)}. Start it again, or set "
                    "RAY_ADDRESS=local for a private one."
                ) from error
            raise
        cls._is_ours = True
        if on_sigterm not in (signal.SIG_DFL, None) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # ray.init has put in its own.

    @classmethod
    def _start_private(cls, common: dict[str, Any]) -> None:
        # The folder holds Unix sockets, whose paths may have 107 bytes at most.
        cls._folder = tempfile.mkdtemp(prefix="raymx-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
        options = {"include_dashboard": False, "_temp_dir": cls._folder, "resources": {PRIVATE_MARK: 1}}
        # With a token of its own, Ray writes none into HOME.
        cls._init_in_private(PrivateRay("local", secrets.token_hex(32)), common | options)

    @classmethod
    def _init_in_private(cls, private: PrivateRay, options: dict[str, Any]) -> None:
        cls._environment = _Environment(_PRIVATE_ENVIRONMENT | {"RAY_AUTH_TOKEN": private.token})
        internals.forget_token()
        with internals.starting_in_private(relays_output=options["log_to_driver"]):
            ray.init(private.address, **options)

    @staticmethod
    def private_ray() -> PrivateRay:
        """The one that this process has started."""
        return PrivateRay(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"])

    def close(self) -> None:
        if threading.current_thread().name == _STARTER:  # The garbage collector, for a hold on an earlier Ray.
            return
        with Connection._lock:
            self._let_go()

    def _let_go(self) -> None:
        if self._is_held and (self.is_up or not ray.is_initialized()):
            self._is_held = False
            Connection._holds -= 1
            if Connection._holds <= 0 and Connection._is_ours:
                family = _descendants() if Connection._folder else []
                ray.shutdown()
                _outlast(family)
                Connection._clean_up()

    @classmethod
    def _clean_up(cls) -> None:
        if cls._environment:
            cls._environment.undo()
            internals.forget_token()
        if cls._folder:
            shutil.rmtree(cls._folder, ignore_errors=True)
        cls._folder = None
        cls._environment = None
        cls._is_ours = False


def check_alive(address: str) -> None:
    """Ray itself would try for minutes."""
    if not (found := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address)):
        return
    deadline = time.monotonic() + _ANSWER_S
    while True:
        try:
            socket.create_connection((found[1], int(found[2])), _ANSWER_S).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise ClusterError(_stale(address, gist(error))) from error
            time.sleep(0.2)


def _stale(address: str, cause: str) -> str:
    failure = f"cannot connect to the Ray cluster at {address}: {cause}."
    if os.environ.get("RAY_ADDRESS") == address:
        return f"{failure} RAY_ADDRESS names it. Start it again, or set RAY_ADDRESS=local for a private one."
    return (
        f"{failure} That address is stale: a cluster that has died has left it in {internals.address_file()}. Start "
        "the cluster again, or delete that file, or set RAY_ADDRESS=local for a private Ray."
    )


def _on_a_lasting_thread(function: Callable[[], None]) -> None:
    """Ray has the kernel kill its processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        function()
        return
    done: Future[None] = Future()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            done.set_exception(error)
            return
        done.set_result(None)
        node = internals.own_node()
        while internals.own_node() is node:
            time.sleep(1)

    threading.Thread(target=run, name=_STARTER, daemon=True).start()
    done.result()


class _Environment:
    """Environment variables that are set for a while."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)

    def undo(self) -> None:
        for name, value in self._before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _descendants() -> list[psutil.Process]:
    family = []
    for pid in internals.node_pids():
        with contextlib.suppress(psutil.Error):
            family += psutil.Process(pid).children(recursive=True)
    return family


def _outlast(family: list[psutil.Process]) -> None:
    """Ray's agents and idle workers would notice that their node is gone, but only after a while."""
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(map(_runs, family)):
        time.sleep(0.01)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
