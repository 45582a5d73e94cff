"""The way in for scripts and functions with their own training loop."""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raymx import events, shipping
from raymx import protocol as m
from raymx.cluster.member_process import OneDeviceSettings, RankTask
from raymx.cluster.ray_fleet import RayFleet, ScriptFleet
from raymx.errors import CheckpointError, ClusterError, DeadNodeError, InputError, WorkerError
from raymx.report.event_bus import EventBus
from raymx.runtime.membership import Membership
from raymx.runtime.signals import Interrupts
from raymx.script.launcher.restarts import Launch, ScriptRun
from raymx.script.launcher.saving import ScriptSaver, new_run
from raymx.script.launcher.supervisor import IsForOneDevice
from raymx.settings import Checkpoints, Store, Workers, check_count
from raymx.shipping import mentions
from raymx.shipping.tasks import Call, Script

logger = logging.getLogger("raymx")
Folder = str | os.PathLike[str] | Checkpoints | None
Callbacks = Callable[[events.Event], Any] | Iterable[Callable[[events.Event], Any]]
_ERRORS = {"DeadNodeError": DeadNodeError, "ClusterError": ClusterError, "CheckpointError": CheckpointError}


@dataclass(frozen=True)
class _Request:
    """The options of one launch."""

    workers: int | tuple[int, int] | Workers
    store: Store
    max_restarts: int
    checkpoint: Folder
    resumable: bool
    data_parallel: bool
    independent: bool
    callbacks: Callbacks

    @property
    def settings(self) -> Workers:
        return self.workers if isinstance(self.workers, Workers) else Workers(self.workers)


def run(
    fn: Callable[..., Any],
    *,
    workers: int | tuple[int, int] | Workers,
    servers: int | None = None,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    ports: tuple[int, int] | None = None,
    encrypt: bool = True,
    checkpoint: Folder = None,
    resumable: bool = False,
    data_parallel: bool = False,
    independent: bool = False,
    callbacks: Callbacks = (),
) -> list[Any]:
    """Call `fn(*args)` on every worker, where `mx.kv.create("dist_sync")` is raymx's. Returns the results by rank.

    A function for one device is called once, and its result stands for each of the least number of workers.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function, not {fn!r}")
    store = Store(servers=servers, ports=ports, encrypt=encrypt)
    request = _Request(workers, store, max_restarts, checkpoint, resumable, data_parallel, independent, callbacks)
    ended = _launch(Call(fn, tuple(args)), request)
    if ended.failure:
        raise _ERRORS.get(ended.failure.error, WorkerError)(ended.failure.text)
    results = [ended.results[rank] for rank in sorted(ended.results)]
    return results * (request.settings.least // len(results))


def run_script(
    path: str | os.PathLike[str],
    arguments: Sequence[str] = (),
    *,
    workers: int | tuple[int, int] | Workers,
    servers: int | None = None,
    max_restarts: int = 0,
    ports: tuple[int, int] | None = None,
    encrypt: bool = True,
    checkpoint: Folder = None,
    resumable: bool = False,
    data_parallel: bool = False,
    independent: bool = False,
    callbacks: Callbacks = (),
) -> int:
    """What `raymx launch` does. Returns the first failing rank's exit code, or 0."""
    if not os.path.isfile(path):
        raise InputError(f"there is no script {path}")
    store = Store(servers=servers, ports=ports, encrypt=encrypt)
    request = _Request(workers, store, max_restarts, checkpoint, resumable, data_parallel, independent, callbacks)
    ended = _launch(Script.read(Path(path).resolve(), arguments), request)
    if ended.failure:
        print(f"raymx: {ended.failure.text}", file=sys.stderr)
    return ended.failure.code if ended.failure else 0


def _launch(task: Call | Script, request: _Request) -> ScriptRun:
    check_count("max_restarts", request.max_restarts, 0)
    count = request.settings.count
    mentioned = task.mentioned()
    # A script that may have ranks may never reach its call of `shard`, so the call itself decides.
    calls_shard = "shard" in mentioned and (mentions.RANKS not in mentioned or count is None)
    is_one_device = bool(request.data_parallel or isinstance(count, tuple) or calls_shard)
    if is_one_device and request.independent:
        raise InputError(
            "independent ranks need a fixed number of workers, and neither shard nor data_parallel, which run the "
            "script once"
        )
    if count is None and not is_one_device:
        raise InputError("a script with ranks has a fixed number of workers. Give one, or pass data_parallel=True.")
    try:
        return _launch_as(task, request, is_one_device=is_one_device, has_called_shard=False)
    except IsForOneDevice:
        logger.warning(
            "the script has called raymx.shard, so it starts again and runs once. --data-parallel spares that"
        )
        return _launch_as(task, request, is_one_device=True, has_called_shard=True)


def _launch_as(task: Call | Script, request: _Request, *, is_one_device: bool, has_called_shard: bool) -> ScriptRun:
    settings = request.settings
    packed = shipping.pack(task, "fn with its args")
    run = new_run(settings.least, is_one_device=is_one_device)
    bus = EventBus(verbose=True, around_callbacks=contextlib.nullcontext)
    interrupts = Interrupts()
    with contextlib.ExitStack() as stack:
        stack.enter_context(bus.listening([request.callbacks] if callable(request.callbacks) else request.callbacks))
        saver = None
        if request.checkpoint is not None:
            saver = stack.enter_context(_saving(request.checkpoint, task, run, bus, has_called_shard))
            run = saver.run
        tasks = _Tasks(task, packed, is_resuming=bool(saver and saver.resumes_from))
        membership, one_device = stack.enter_context(_members(request, run, tasks))
        resumes_from = saver.resumes_from if saver else None
        membership.fleet.check_room(1 if resumes_from else settings.least)
        launch = Launch(
            max_restarts=request.max_restarts,
            is_resumable=bool(saver or request.resumable or "resumable" in tasks.mentioned),
            options=m.RankOptions(
                seed=run["seed"],
                fits_are_resumable=bool(request.resumable or saver),
                are_independent=bool(request.independent),
                has_checkpoint=bool(saver),
                allows_changes=bool(saver and resumes_from and saver.storage.settings.allow_changes),
                one_device=pickle.dumps(one_device._replace(is_resumed=bool(resumes_from))) if one_device else b"",
            ),
            resumes_from=resumes_from,
            began_ns=run["began_ns"],
            emit=bus.emit,
            on_tick=saver.offer if saver else lambda latest: None,
            wants_stop=lambda: interrupts.received,
            before_restart=lambda: tasks.restart(ended.is_resumable),
        )
        ended = ScriptRun(membership, launch)
        with interrupts.deferred() if saver else contextlib.nullcontext():
            _run_to_its_end(ended, saver, bus, interrupts)
    if ended.is_stopped:
        interrupts.raise_received()
    return ended


@contextlib.contextmanager
def _members(
    request: _Request, run: dict[str, Any], tasks: "_Tasks"
) -> Iterator[tuple[Membership, OneDeviceSettings | None]]:
    """To the launcher, a one-device script is a single rank."""
    settings = request.settings
    store = request.store
    if not run["is_one_device"]:
        fleet = RayFleet(settings, store, verbose=False, rank_task=tasks.for_node, hash_seed=run["seed"])
        with contextlib.closing(fleet):
            yield Membership(fleet, settings, request.store), None
        return
    with contextlib.closing(ScriptFleet(settings, store, tasks.for_node, run["seed"])) as fleet:
        script = Workers(1, timeout_s=settings.timeout_s, start_timeout_s=settings.start_timeout_s)
        yield Membership(fleet, script, request.store), OneDeviceSettings(settings, store, fleet.is_private)


def _run_to_its_end(script_run: ScriptRun, saver: ScriptSaver | None, bus: EventBus, interrupts: Interrupts) -> None:
    reason = "failed"
    try:
        script_run.run()
        reason = "interrupted" if script_run.is_stopped else "failed" if script_run.failure else "finished"
    except IsForOneDevice:
        reason = ""  # It goes on.
        raise
    except Exception:
        if not interrupts.received:  # A signal to every process ends Ray too.
            raise
        reason = "interrupted"
        interrupts.raise_received()
    finally:
        if saver and not interrupts.is_hard:
            saver.flush(script_run.snapshots.latest)
        if reason and (script_run.is_resumable or script_run.is_one_device):
            bus.emit(events.FitEnded(step=script_run.step, reason=reason))
    if saver and reason == "finished" and script_run.snapshots.loop_seed is None:
        text = "no checkpoint was written, since the script has entered no resumable loop."
        script_run.warn(m.Warn("CheckpointWarning", text))


@contextlib.contextmanager
def _saving(
    folder: Any, task: Call | Script, run: dict[str, Any], bus: EventBus, has_called_shard: bool
) -> Iterator[ScriptSaver]:
    settings = folder if isinstance(folder, Checkpoints) else Checkpoints(folder)
    if settings.best or settings.every_steps or settings.every_s not in (None, "auto"):
        raise InputError("a script's checkpoints follow its snapshots, so they take no best, every_steps or every_s")
    with contextlib.closing(ScriptSaver(settings, run, bus.emit)) as saver:
        resumed = saver.open(task, may_join_ranks=has_called_shard)
        assert saver.storage.journal
        bus.add_listener(saver.storage.journal, is_first=True)
        saver.storage.tell_of_damage(bus.emit)
        if resumed:
            bus.emit(resumed)
        yield saver


class _Tasks:
    """What each rank's host is given."""

    def __init__(self, task: Call | Script, packed: shipping.Pickled, *, is_resuming: bool) -> None:
        self.mentioned = task.mentioned()
        self._packed = packed
        self._places = task.places()
        self._is_resuming = is_resuming

    def restart(self, is_resumable: bool) -> None:
        self._is_resuming = is_resumable

    def for_node(self, is_far: bool) -> RankTask:
        imports_mxnet_alone = self._is_resuming or "FeedForward" not in self.mentioned
        return RankTask(self._packed, imports_mxnet_alone, self._places._replace(is_far=is_far))
