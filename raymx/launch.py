"""The way in for scripts and functions with their own training loop."""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymx import events, shipping
from raymx import protocol as m
from raymx.cluster import environment
from raymx.cluster.member_process import MemberSetup, OneDeviceSettings, RankTask
from raymx.cluster.rank_fleet import OneDeviceFleet, RankFleet
from raymx.errors import CheckpointError, ClusterError, DeadNodeError, InputError, WorkerError, cause_of
from raymx.report.event_bus import EventBus
from raymx.runtime import submitted
from raymx.runtime.membership import Membership
from raymx.runtime.signals import Interrupts
from raymx.runtime.stages import Stage, next_stage
from raymx.script.launcher.restarts import Launch, ScriptRun
from raymx.script.launcher.saving import ScriptSaver, new_run
from raymx.script.launcher.supervisor import IsForOneDevice
from raymx.settings import Checkpoints, Store, Workers, callback_list, check_count
from raymx.shipping import mentions
from raymx.shipping.tasks import Call, Script, import_folders

logger = logging.getLogger("raymx")
Folder = str | os.PathLike[str] | Checkpoints | None
Callbacks = Callable[[events.Event], Any] | Iterable[Callable[[events.Event], Any]]
_ERRORS = {"DeadNodeError": DeadNodeError, "ClusterError": ClusterError, "CheckpointError": CheckpointError}


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of one launch. `run` describes most of them."""

    workers: int | tuple[int, int] | Workers
    servers: int | None = None
    max_restarts: int = 0
    ports: tuple[int, int] | None = None
    encrypt: bool = True
    checkpoint: Folder = None
    resumable: bool = False
    data_parallel: bool = False
    independent: bool = False
    callbacks: Callbacks = ()
    setup: MemberSetup = field(default_factory=MemberSetup)  # Its variables add to the launcher's own.

    def __post_init__(self) -> None:
        check_count("max_restarts", self.max_restarts, 0)

    @property
    def settings(self) -> Workers:
        return self.workers if isinstance(self.workers, Workers) else Workers(self.workers)

    @property
    def store(self) -> Store:
        return Store(servers=self.servers, ports=self.ports, encrypt=self.encrypt)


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
    """What `raymx launch` does, for a function. Returns a list of each rank's result.

    Args:
        fn: The function.
        workers: A number of ranks, or `Workers`. With a range, `fn` is for one device: it runs once, and the
            list holds `min` copies of its result.
        servers, ports, encrypt: As in `Store`.
        args: The arguments of `fn`.
        max_restarts: How often to start again after an error of `fn` itself, or a death that no resumable loop covers.
        checkpoint: A folder, a URI, or `Checkpoints` without `best` and `every_*`.
        resumable: Make the loops of `Module.fit` and `Estimator.fit` resumable. `checkpoint` implies it.
        data_parallel: `fn` is for one device, although `workers` is a number.
        independent: Let each rank train a model of its own.
        callbacks: Functions that get every event.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function, not {fn!r}")
    request = Request(
        workers=workers,
        servers=servers,
        max_restarts=max_restarts,
        ports=ports,
        encrypt=encrypt,
        checkpoint=checkpoint,
        resumable=resumable,
        data_parallel=data_parallel,
        independent=independent,
        callbacks=callbacks,
    )
    script_run = _launch(Call(fn, tuple(args)), request)
    if script_run.failure:
        raise _ERRORS.get(script_run.failure.error, WorkerError)(script_run.failure.text)
    results = [script_run.results[rank] for rank in sorted(script_run.results)]
    return results * (request.settings.least // len(results))


def run_script(script: Script | str | os.PathLike[str], arguments: Sequence[str] = (), **options: Any) -> int:
    """What `raymx launch` does, with the `options` of a Request. Returns the first failing rank's exit code, or 0."""
    script_run = _launch(
        script if isinstance(script, Script) else Script.read(Path(script), arguments), Request(**options)
    )
    if script_run.failure:
        print(f"raymx: {script_run.failure.text}", file=sys.stderr)
    return script_run.failure.code if script_run.failure else 0


def _launch(task: Call | Script, request: Request) -> ScriptRun:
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
    with next_stage() as stage:
        try:
            return _launch_as(task, request, stage, is_one_device=is_one_device, has_called_shard=False)
        except IsForOneDevice:
            logger.warning(
                "the script has called raymx.shard, so it starts again and runs once. --data-parallel spares that"
            )
            return _launch_as(task, request, stage, is_one_device=True, has_called_shard=True)


def _launch_as(
    task: Call | Script, request: Request, stage: Stage | None, *, is_one_device: bool, has_called_shard: bool
) -> ScriptRun:
    settings = request.settings
    packed = shipping.pack(task, "fn with its args")
    run = new_run(settings.least, stage, is_one_device=is_one_device)
    bus = EventBus(verbose=True, around_callbacks=contextlib.nullcontext)
    interrupts = Interrupts()
    with contextlib.ExitStack() as stack:
        stack.enter_context(bus.listening(callback_list("callbacks", request.callbacks)))
        saver = None
        if checkpoints := _checkpoints(request.checkpoint, stage):
            saver = stack.enter_context(contextlib.closing(ScriptSaver(checkpoints, run, stage, bus.emit)))
            _open(saver, task, bus, has_called_shard)
            run = saver.run
        resumes_from = saver.resumes_from if saver else None
        is_restart = bool(resumes_from) or submitted.is_restart()
        is_resumable = bool(saver or request.resumable or "resumable" in task.mentioned())
        setup = _setup(request.setup)
        tasks = _Tasks(task, packed, setup, bool(resumes_from), may_restart=is_resumable or request.max_restarts > 0)
        membership, one_device = stack.enter_context(_members(request, setup, run, tasks))
        membership.fleet.check_room(1 if is_restart else settings.least)
        this_run = submitted.current()
        launch = Launch(
            max_restarts=request.max_restarts,
            is_resumable=is_resumable,
            is_restart=is_restart,
            options=m.RankOptions(
                seed=run["seed"],
                fits_are_resumable=bool(request.resumable or saver),
                are_independent=bool(request.independent),
                knows_of_ranks=bool({mentions.RANKS, "rank", "size"} & task.mentioned()),
                has_checkpoint=bool(saver),
                allows_changes=bool(saver and resumes_from and saver.storage.settings.allow_changes),
                gpus=0 if one_device else int(settings.demand.get("GPU", 0)),
                one_device=pickle.dumps(one_device._replace(is_resumed=is_restart)) if one_device else b"",
                results=this_run.orders.results if this_run else "",
            ),
            layout=run.setdefault("layout", []),
            resumes_from=resumes_from,
            began_ns=run["began_ns"],
            emit=bus.emit,
            on_tick=saver.offer if saver else lambda snapshots: None,
            wants_stop=lambda: interrupts.received,
            before_restart=lambda: tasks.restart(script_run.is_resumable),
        )
        script_run = ScriptRun(membership, launch)
        # A one-device script's own process tells of its steps and its workers.
        step = None if one_device else lambda: script_run.step
        stack.enter_context(submitted.following(membership, step, None, lists_workers=not one_device))
        with interrupts.deferred() if saver else contextlib.nullcontext():
            _run_to_its_end(script_run, saver, bus, interrupts)
    if script_run.is_stopped:
        interrupts.raise_received()
    return script_run


def _setup(given: MemberSetup) -> MemberSetup:
    """Members get the launcher's environment, as under `horovodrun`."""
    own = environment.portable()
    if folders := import_folders(own):
        own["PYTHONPATH"] = os.pathsep.join(folders)
    return MemberSetup(own | dict(given.environment), own | dict(given.server_environment), given.hosts)


@contextlib.contextmanager
def _members(
    request: Request, setup: MemberSetup, run: dict[str, Any], tasks: "_Tasks"
) -> Iterator[tuple[Membership, OneDeviceSettings | None]]:
    """To the launcher, a one-device script is a single rank."""
    settings = request.settings
    store = request.store
    kind = OneDeviceFleet if run["is_one_device"] else RankFleet
    with contextlib.closing(kind(settings, store, setup, tasks.for_node, run["seed"])) as fleet:
        if not run["is_one_device"]:
            yield Membership(fleet, settings, store), None
            return
        script = Workers(1, timeout_s=settings.timeout_s, start_timeout_s=settings.start_timeout_s)
        one_device = OneDeviceSettings(settings, store, setup, submitted.for_another_process())
        yield Membership(fleet, script, store), one_device


def _run_to_its_end(script_run: ScriptRun, saver: ScriptSaver | None, bus: EventBus, interrupts: Interrupts) -> None:
    reason = "failed"
    cause = ""
    try:
        script_run.run()
        reason = "interrupted" if script_run.is_stopped else "failed" if script_run.failure else "finished"
        if reason == "failed" and script_run.failure:
            cause = script_run.failure.text.strip().splitlines()[-1]
    except IsForOneDevice:
        reason = ""  # It goes on.
        raise
    except Exception as error:
        if not interrupts.received:  # A signal to every process ends Ray too.
            cause = cause_of(error)
            raise
        reason = "interrupted"
        interrupts.raise_received()
    finally:
        if saver and not interrupts.is_hard:
            saver.flush(script_run.snapshots.on_driver)
        if reason and (script_run.is_resumable or script_run.is_one_device):
            bus.emit(events.FitEnded(step=script_run.step, reason=reason, cause=cause))
    if saver and reason == "finished" and script_run.snapshots.loop_seed is None:
        text = "no checkpoint was written, since the script has entered no resumable loop."
        script_run.warn(m.Warn("CheckpointWarning", text))


def _checkpoints(folder: Folder, stage: Stage | None) -> Checkpoints | None:
    settings = folder if folder is None or isinstance(folder, Checkpoints) else Checkpoints(folder)
    if settings and (settings.best or settings.every_steps or settings.every_s not in (None, "auto")):
        raise InputError("a script's checkpoints follow its snapshots, so they take no best, every_steps or every_s")
    return stage.checkpoints(settings) if stage else settings


def _open(saver: ScriptSaver, task: Call | Script, bus: EventBus, has_called_shard: bool) -> None:
    resumed = saver.open(task, has_called_shard=has_called_shard)
    assert saver.storage.journal
    bus.add_listener(saver.storage.journal, is_first=True)
    saver.storage.tell_of_damage(bus.emit)
    if resumed:
        bus.emit(resumed)


class _Tasks:
    """What each rank's host is given."""

    def __init__(
        self, task: Call | Script, packed: shipping.Pickled, setup: MemberSetup, is_resuming: bool, *, may_restart: bool
    ) -> None:
        self._has_feed_forward = "FeedForward" in task.mentioned()
        self._packed = packed
        self._places = task.places()._replace(import_folders=import_folders(setup.environment))
        self._is_resuming = is_resuming
        self._may_restart = may_restart

    def restart(self, is_resumable: bool) -> None:
        self._is_resuming = is_resumable
        self._may_restart = True

    def for_node(self, is_far: bool) -> RankTask:
        imports_mxnet_alone = self._is_resuming or not self._has_feed_forward
        return RankTask(self._packed, imports_mxnet_alone, self._places._replace(is_far=is_far), self._may_restart)
