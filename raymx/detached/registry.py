"""The detached actor on the head that has a cluster's submitted runs."""

import contextlib
import fcntl
import itertools
import threading
import time
import traceback
from typing import Any

import msgspec
import ray

from raymx.cluster import capacity, internals
from raymx.cluster.actor import NAMESPACE
from raymx.detached.host import Commands
from raymx.detached.record import UNFINISHED, Record, Records, RunFolder, Spec, Status, home
from raymx.detached.supervision import Supervision
from raymx.errors import ClusterError, InputError, gist
from raymx.runtime.submitted import Count
from raymx.settings import Workers

_TICK_S = 0.05


class Registry(Records):
    """The actor on the head that keeps all submitted runs.

    When it starts, as after the head's reboot, the runs that its records show as unfinished go on.
    """

    def __init__(self) -> None:
        self._handle = ray.get_runtime_context().current_actor
        self._runs: dict[str, Supervision] = {}
        self._lock = threading.RLock()
        self._now = 0.0
        self._is_started = False
        self._own = open(home() / "registry.lock", "w")  # noqa: SIM115
        with contextlib.suppress(ClusterError):  # The first command says so.
            self.start()

    def start(self) -> None:
        with self._lock:
            if self._is_started:
                return
            try:
                fcntl.flock(self._own, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ClusterError(
                    f"another Ray on this machine has the runs in {home()}. Stop them, or give this Ray a folder of "
                    "its own by starting it with RAYMX_HOME."
                ) from None
            self._is_started = True
            for status in self.statuses():
                if status.state in UNFINISHED:
                    with contextlib.suppress(InputError):  # Its status names the damage.
                        self._take_up(status.name)
        threading.Thread(target=self._tend_for_ever, daemon=True).start()

    def _take_up(self, name: str) -> None:
        run = self._supervision(name)
        status = run.record.status
        run.say("the cluster's head has started again, and so does the run")
        status.state = "recovering"
        status.restarts += 1
        status.driver = None
        status.workers = []

    def _supervision(self, name: str) -> Supervision:
        if name not in self._runs:
            self._runs[name] = Supervision(self._handle, RunFolder(name))
        return self._runs[name]

    def _tend_for_ever(self) -> None:
        while True:
            time.sleep(_TICK_S)
            with self._lock:
                self._now += _TICK_S
                for run in [each for each in self._runs.values() if each.is_under_way]:
                    try:
                        run.tend(self._now)
                    except Exception as error:  # The other runs go on.
                        run.say(traceback.format_exc())
                        with contextlib.suppress(Exception):
                            run.fail(f"the head cannot look after it: {gist(error)}")

    # For the commands.

    def status(self, name: str) -> Status:
        with self._lock:
            run = self._runs.get(name)
            return msgspec.structs.replace(run.record.status) if run and run.is_under_way else super().status(name)

    def submit(self, name: str, is_name_chosen: bool, command: str, spec: Spec, archive: bytes) -> str:
        """Returns the run's name. One that the user has not chosen gets a number if it is taken."""
        with self._lock:
            if not is_name_chosen:
                name = self._unused(name, "-") if RunFolder(name).exists else name
            folder = RunFolder(name)
            if folder.exists:
                self._set_aside(name)
            self._runs.pop(name, None)
            folder.save(spec)
            if archive:
                folder.archive.write_bytes(archive)
            folder.add_to_log(b"")
            folder.save(Record(status=Status(name=name, command=command, submitted_at=time.time())))
            self._supervision(name)
        return name

    def _unused(self, name: str, joint: str) -> str:
        candidates = (f"{name[:56]}{joint}{number}" for number in itertools.count(2 if joint == "-" else 1))
        return next(each for each in candidates if not RunFolder(each).path.exists())

    def _set_aside(self, name: str) -> None:
        """An ended run of this name stays readable under another."""
        state = self.status(name).state
        if state in UNFINISHED:
            raise InputError(f"the run {name!r} is {state}. Choose another name, or stop it first.")
        if state == "stopped":
            raise InputError(
                f"the run {name!r} is stopped, and `raymx resume {name}` goes on with it. For a new one, choose "
                f"another name, or delete {RunFolder(name).path} on the head."
            )
        RunFolder(name).path.rename(RunFolder(self._unused(name, ".")).path)

    def stop(self, name: str) -> None:
        with self._lock:
            if self.status(name).state in UNFINISHED:
                run = self._supervision(name)
                run.record.is_stopping = True
                run.save()

    def resume(self, name: str) -> None:
        with self._lock:
            state = self.status(name).state
            if state == "finished":
                raise InputError(f"the run {name!r} has finished. Submit it again for a new one.")
            if state not in UNFINISHED:
                self._supervision(name).resume()

    def resize(self, name: str, count: Count) -> None:
        least = Workers(count).least
        with self._lock:
            if self.status(name).state == "finished":
                raise InputError(f"the run {name!r} has finished, so it has no workers")
            run = self._supervision(name)
            demand = run.record.demand
            if demand is None:
                raise InputError(f"the run {name!r} has not asked for workers yet. Try again once it trains.")
            if not run.record.is_resizable:
                raise InputError(
                    f"the run {name!r} has ranks, and each has variables and rows of its own, so their number is fixed"
                )
            capacity.check_room_for(least, demand)
            run.record.count = count
            run.say(f"the run is resized to {count} worker(s)")
            run.save()

    # For the hosts.

    def hear(self, name: str, attempt: int, output: bytes, status: dict[str, Any]) -> Commands:
        with self._lock:
            return self._runs[name].hear(attempt, output, status, self._now)

    def ask(self, name: str, attempt: int, request: str, arguments: list[Any]) -> Any:
        run = self._runs[name]
        if request == "begin_stage":
            with self._lock:
                return run.begin_stage(attempt, *arguments)
        answer = getattr(run.manifests, request)(attempt, *arguments)
        if request == "keep_manifest":
            with self._lock:
                run.note_manifest(arguments[0])
        return answer


def of_this_cluster() -> Any:
    """The actor, which starts if it has to."""
    remote: Any = ray.remote(Registry)
    return remote.options(
        name="runs",
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        max_concurrency=16,
        num_cpus=0,
        resources={internals.HEAD_RESOURCE: 0.001},
    ).remote()
