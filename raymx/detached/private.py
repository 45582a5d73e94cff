"""Where no cluster runs: a process that keeps a private Ray for as long as that has runs."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import ray

from raymx.cluster.connection import Connection, PrivateRay
from raymx.detached import registry
from raymx.detached.record import HOME_VARIABLE, UNFINISHED, home
from raymx.errors import ClusterError

_LOOK_S = 0.5


def _address_file() -> Path:
    return home() / "private.json"


def running() -> PrivateRay | None:
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        found = json.loads(_address_file().read_text())
        keeper = psutil.Process(found["pid"])
        if keeper.create_time() == found["started"] and keeper.status() != psutil.STATUS_ZOMBIE:
            return PrivateRay(found["address"], found["token"])
    return None


@contextlib.contextmanager
def _locked(name: str, how: int) -> Iterator[None]:
    with open(home() / name, "w") as file:
        fcntl.flock(file, how)
        yield


@contextlib.contextmanager
def in_use() -> Iterator[PrivateRay]:
    """Starts it if need be. It stays for as long as this lasts."""
    with _locked("private.use", fcntl.LOCK_SH):
        with _locked("private.start", fcntl.LOCK_EX):
            found = running() or _start()
        yield found


def _start() -> PrivateRay:
    log = home() / "private.log"
    with open(log, "w") as output:
        keeper = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=home(),
            env=os.environ | {"RAY_ADDRESS": "local", HOME_VARIABLE: str(home())},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    while not (found := running()):
        if keeper.poll() is not None:
            raise ClusterError(f"cannot start a private Ray: {log.read_text().strip().splitlines()[-1:]}. See {log}.")
        time.sleep(0.05)
    return found


def _keep() -> None:
    with _locked("private.lock", fcntl.LOCK_EX), contextlib.closing(Connection(verbose=False)):
        runs = registry.of_this_cluster()
        ray.get(runs.start.remote())
        own = {"pid": os.getpid(), "started": psutil.Process().create_time(), **Connection.private_ray()._asdict()}
        with open(_address_file(), "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(own, file)
        while True:
            time.sleep(_LOOK_S)
            # A BlockingIOError means that a command is using it, and a RayActorError that the registry starts again.
            with (
                contextlib.suppress(BlockingIOError, ray.exceptions.RayActorError),
                _locked("private.use", fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                if not any(each.state in UNFINISHED for each in ray.get(runs.statuses.remote())):
                    _address_file().unlink()
                    return


if __name__ == "__main__":
    _keep()
