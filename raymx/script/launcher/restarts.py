"""One run of a script, through all its attempts: when to start the ranks again, and when to give up."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymx import events
from raymx import protocol as m
from raymx.plan.membership import Death, is_hopeless
from raymx.runtime.members import Member
from raymx.runtime.membership import Membership
from raymx.runtime.peer_blobs import PeerBlobs
from raymx.runtime.recovery import Facts, State, next_state
from raymx.script.files.server import FileServer
from raymx.script.launcher.snapshots import SnapshotCollector
from raymx.script.launcher.supervisor import Failure, Supervisor, title_of
from raymx.state.snapshot import ScriptSnapshot

logger = logging.getLogger("raymx")
_LONGEST_WAIT_TO_STOP_S = 30.0


@dataclass(frozen=True)
class Launch:
    """What a run is told, and whom it tells."""

    max_restarts: int = 0
    is_resumable: bool = False  # It is known to be, even before it enters a loop.
    is_restart: bool = False  # It goes on from an earlier launch, on the nodes that there are.
    options: m.RankOptions = field(default_factory=m.RankOptions)
    layout: list[int] = field(default_factory=list)  # See `layout_of`, which fills it in. Checkpoints keep it.
    resumes_from: ScriptSnapshot | None = None
    began_ns: int = field(default_factory=time.time_ns)  # Before any resume.
    emit: Callable[[events.Event], None] = lambda event: None
    on_tick: Callable[[SnapshotCollector], None] = lambda snapshots: None
    wants_stop: Callable[[], object] = lambda: False
    before_restart: Callable[[], None] = lambda: None


class ScriptRun:
    """A script's run. It starts the ranks again after each failure, on the servers that have survived it."""

    def __init__(self, membership: Membership, launch: Launch) -> None:
        self.snapshots = SnapshotCollector(
            membership.settings.least,
            membership.fleet.now,
            launch.resumes_from,
            lambda text: self.warn(m.Warn("", text)),
            PeerBlobs(membership),
        )
        self._files = FileServer(launch.began_ns)
        self.results: dict[int, Any] = {}
        self.failure: Failure | None = None
        self.is_stopped = False
        self._membership = membership
        self._launch = launch
        self._warned: set[str] = set()
        self._supervisor: Supervisor | None = None  # Of the attempt under way.
        self._attempts = 0
        self._restarts = 0  # Of max_restarts.
        self._has_ended = False
        self._furthest = 0  # The ranks' steps, before this attempt.
        self._futile_attempts: list[Death] = []  # One for each attempt that has failed since the run last got further.
        self._move_reason = ""
        self._last_death = ""
        self._script_step = 0  # As a one-device script has last told it.
        self._places: dict[str, Member] = {}  # By title, who has served there.
        self._deaths: list[tuple[Member, str, int]] = []  # With the reason and the step, until the run goes on.

    @property
    def is_resumable(self) -> bool:
        return self._launch.is_resumable or self.snapshots.loop_seed is not None

    @property
    def is_one_device(self) -> bool:
        return bool(self._launch.options.one_device)

    @property
    def step(self) -> int:
        return self._script_step if self.is_one_device else self.snapshots.step

    def run(self) -> None:
        """Until the script succeeds, is stopped, or has no restart left."""
        state = State.RUNNING
        try:
            while not self._has_ended:
                state = next_state(state, self._facts())
                self._act(state)
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(Exception):  # The signal may have cut a message in two, or ended Ray.
                if self._supervisor:
                    self._supervisor.interrupt_ranks()
            raise
        for server in list(self._membership.members.values()):
            self._membership.remove(server)

    def _facts(self) -> Facts:
        is_running = self._supervisor is not None and self._supervisor.has_begun
        return Facts(
            is_intact=is_running,
            members_changed=bool(self._move_reason) or self.wants_stop(),
            servers_changed=True,  # New ranks always load the snapshot into the servers.
            has_work_under_way=False,
            is_behind=False,  # The ranks do the lost steps again by themselves.
            can_snapshot=is_running,
            is_short=self._supervisor is None,
            is_hopeless=is_hopeless(self._futile_attempts),
        )

    def _act(self, state: State) -> None:
        if state is State.GIVING_UP:
            self._give_up()
            return
        supervisor = self._supervisor or self._new_supervisor()
        self._supervisor = supervisor
        match state:
            case State.WAITING:
                supervisor.await_members()
            case State.RESTORING:
                supervisor.begin()
            case State.RUNNING:
                supervisor.watch(until=self._is_end_planned)
            case State.SNAPSHOTTING:
                self._halt(supervisor)
        if supervisor.is_over or state is State.SNAPSHOTTING:
            self._end_attempt(supervisor)

    def _new_supervisor(self) -> Supervisor:
        launch = self._launch
        if self.is_resumable and (self._attempts or launch.is_restart):
            self._membership.allow_doubling()
        self._furthest = self.snapshots.furthest
        self._move_reason = ""
        return Supervisor(self._membership, self.snapshots, self, self._attempts, launch.options, self._files)

    def _tick(self) -> None:
        self._launch.on_tick(self.snapshots)
        if self.snapshots.has_stepped:
            self._tell_of_members()

    def _is_end_planned(self) -> bool:
        self._tick()
        if self.snapshots.has_stepped and (reason := self._membership.reason_to_move()):
            self._move_reason = reason
            logger.warning("the ranks move at their next snapshot: %s", reason)
        return bool(self._move_reason) or self.wants_stop()

    def _halt(self, supervisor: Supervisor) -> None:
        """Waits for a fresh snapshot, so that nothing is lost. A stop does not wait for one that may be far off."""
        snapshots = self.snapshots
        now = self._membership.fleet.now
        stop_by = None

        def has_halted() -> bool:
            nonlocal stop_by
            self._tick()
            snapshots.request_halt()
            if not self.wants_stop():
                return snapshots.is_halted
            stop_by = stop_by or now() + _LONGEST_WAIT_TO_STOP_S
            return snapshots.is_halted or snapshots.is_between_loops or not snapshots.has_stepped or now() > stop_by

        supervisor.watch(until=has_halted)

    def _end_attempt(self, supervisor: Supervisor) -> None:
        launch = self._launch
        is_finished = supervisor.is_finished
        supervisor.end(needs_snapshot=not is_finished or launch.options.has_checkpoint)
        self._supervisor = None
        self._attempts += 1
        self.results = supervisor.results
        self.failure = supervisor.failures[0] if supervisor.failures else None
        self.is_stopped = self.wants_stop() and not is_finished
        if is_finished or self.is_stopped:
            self._has_ended = True
        elif self.is_resumable and supervisor.deaths:
            self._note_deaths(supervisor.deaths)
        elif self.failure and (self._restarts == launch.max_restarts or self.failure.error == "ClusterError"):
            self._has_ended = True
        elif self.failure:
            self._restarts += 1
            self.snapshots.forget_steps()
            logger.warning("%s\nrestart %d of %d", self.failure.text, self._restarts, launch.max_restarts)
        launch.before_restart()

    def _title(self, member: Member) -> str:
        return title_of(member, self._launch.options)

    def _note_deaths(self, deaths: list[tuple[Member, str]]) -> None:
        if self.snapshots.furthest > self._furthest:
            self._futile_attempts = []
        self._futile_attempts.append(Death(len(self._futile_attempts), self._attempts))
        self._deaths += [(member, reason, self.snapshots.step) for member, reason in deaths]
        self.snapshots.note_failure()
        member, reason = deaths[0]
        self._last_death = f"{self._title(member)}: {reason}"
        if not is_hopeless(self._futile_attempts):
            who = "It starts" if self.is_one_device else "All ranks start"
            logger.warning("%s is dead: %s. %s again", self._title(member), reason, who)

    def _give_up(self) -> None:
        step = self.snapshots.step + 1  # A rank reports most steps only at the end of the next.
        doing = f"step {step} or {step + 1}" if self.snapshots.furthest else "the script's set-up or a first step"
        text = (
            f"{doing} keeps killing its ranks: they have been lost {len(self._futile_attempts)} times in a row without "
            f"getting further. The last was {self._last_death}."
        )
        self.failure = Failure(self.failure.code if self.failure else 1, "ClusterError", text)
        self._has_ended = True

    # What a Supervisor asks.

    def warn(self, message: m.Warn) -> None:
        if message.text not in self._warned:
            self._warned.add(message.text)
            self._launch.emit(events.Notice(step=self.step, text=message.text, warning=message.category))

    def report_wait(self, what: str, seconds: float) -> None:
        if self.is_resumable:
            self._launch.emit(events.Waiting(step=self.snapshots.step, what=what, seconds=seconds))
        else:
            logger.warning("waiting for %s (%.0f s so far)", what, seconds)

    def pass_on(self, happened: Sequence[events.Event]) -> None:
        for event in happened:
            self._script_step = event.step
            self._launch.emit(event)

    def layout_of(self, node_ids: list[str]) -> list[int]:
        """By rank, a number for its node. It stays what it first was, since a local rank picks a context and a seed."""
        layout = self._launch.layout
        layout[:] = layout or map(node_ids.index, node_ids)
        return layout

    def wants_stop(self) -> bool:
        return bool(self._launch.wants_stop())

    def _tell_of_members(self) -> None:
        """Once an attempt has got going."""
        generation = self._membership.generation
        places = {self._title(each): each for each in generation.workers + generation.servers}
        if places == self._places:
            return
        emit = self._launch.emit
        now = self._membership.fleet.now()
        step = self.snapshots.step - 1
        if not self._places and not self.is_one_device:  # Such a script tells of its own start.
            emit(self._membership.start_event(step))

        def about(member: Member) -> dict[str, Any]:
            return member.described | {"member": self._title(member), "workers": len(generation.workers)}

        lost = {self._title(member) for member, _, _ in self._deaths}
        for member, reason, lost_at in self._deaths:
            pause: dict[str, Any] = {"seconds": now - member.seen_at, "replayed": max(0, lost_at - step)}
            emit(events.MemberLost(step=lost_at, **about(member), reason=reason, **pause))
        for title, member in self._places.items():
            if title not in lost and getattr(places.get(title), "node_id", None) != member.node_id:
                emit(events.MemberLeft(step=step, **about(member), reason="the ranks have been placed anew"))
        for title, member in places.items():
            before = self._places.get(title)
            if title in lost or (self._places and getattr(before, "node_id", None) != member.node_id):
                emit(events.MemberJoined(step=step, **about(member), seconds=now - member.asked_at))
        self._places = places
        self._deaths = []
