"""One run of a script, through all its attempts: when to start the ranks again, and when to give up."""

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
    options: m.RankOptions = field(default_factory=m.RankOptions)
    resumes_from: ScriptSnapshot | None = None
    began_ns: int = field(default_factory=time.time_ns)  # Before any resume.
    emit: Callable[[events.Event], None] = lambda event: None
    on_tick: Callable[[ScriptSnapshot | None], None] = lambda latest: None
    wants_stop: Callable[[], object] = lambda: False
    before_restart: Callable[[], None] = lambda: None


class ScriptRun:
    """A script's run. It starts the ranks again after each failure."""

    def __init__(self, membership: Membership, launch: Launch) -> None:
        self.snapshots = SnapshotCollector(
            membership.settings.least,
            membership.fleet.now,
            launch.resumes_from,
            lambda text: self.warn(m.Warn("", text)),
        )
        self._files = FileServer(launch.began_ns)
        self.results: dict[int, Any] = {}
        self.failure: Failure | None = None
        self.is_stopped = False
        self._membership = membership
        self._launch = launch
        self._warned: set[str] = set()
        self._stop_by: float | None = None
        self._move_reason = ""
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
        self._run_attempts()
        for server in list(self._membership.members.values()):
            self._membership.remove(server)

    def _run_attempts(self) -> None:
        launch = self._launch
        restarts = 0
        in_place: list[Death] = []  # One for each attempt that has failed since the run last got further.
        attempt = 0
        while True:
            if self.is_resumable and (attempt or launch.resumes_from):
                self._membership.allow_doubling()
            furthest = self.snapshots.furthest
            self._move_reason = ""
            supervisor = Supervisor(self._membership, self.snapshots, self, attempt, launch.options, self._files)
            supervisor.run()
            attempt += 1
            self.results = supervisor.results
            self.failure = supervisor.failures[0] if supervisor.failures else None
            self.is_stopped = bool(launch.wants_stop()) and not supervisor.is_finished
            if supervisor.is_finished or self.is_stopped:
                return
            if self.is_resumable and supervisor.deaths:
                if self.snapshots.furthest > furthest:
                    in_place = []
                in_place.append(Death(len(in_place), attempt))
                self._note_deaths(supervisor.deaths, in_place)
            elif self.failure and restarts == launch.max_restarts:
                return
            elif self.failure:
                restarts += 1
                self.snapshots.forget_steps()
                logger.warning("%s\nrestart %d of %d", self.failure.text, restarts, launch.max_restarts)
            if self.failure and self.failure.error == "ClusterError":
                return
            launch.before_restart()

    def _title(self, member: Member) -> str:
        return title_of(member, self._launch.options)

    def _note_deaths(self, deaths: list[tuple[Member, str]], in_place: Sequence[Death]) -> None:
        self._deaths += [(member, reason, self.snapshots.step) for member, reason in deaths]
        self.snapshots.note_failure()
        member, reason = deaths[0]
        if not is_hopeless(in_place):
            who = "It starts" if self.is_one_device else "All ranks start"
            logger.warning("%s is dead: %s. %s again", self._title(member), reason, who)
            return
        step = self.snapshots.step + 1  # A rank reports most steps only at the end of the next.
        doing = f"step {step} or {step + 1}" if self.snapshots.furthest else "the script's set-up or a first step"
        text = (
            f"{doing} keeps killing its ranks: they have been lost {len(in_place)} times in a row without getting "
            f"further. The last was {self._title(member)}: {reason}."
        )
        self.failure = Failure(self.failure.code if self.failure else 1, "ClusterError", text)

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

    def wants_stop(self) -> bool:
        return bool(self._launch.wants_stop())

    def should_end_attempt(self) -> bool:
        """Called all the time. A planned end waits for a fresh snapshot, so that nothing is lost."""
        snapshots = self.snapshots
        now = self._membership.fleet.now()
        self._launch.on_tick(snapshots.latest)
        if snapshots.has_stepped:
            self._tell_of_members()
        if self.wants_stop():
            self._stop_by = self._stop_by or now + _LONGEST_WAIT_TO_STOP_S
            snapshots.request_halt()
            return snapshots.is_halted or snapshots.is_between_loops or not snapshots.has_stepped or now > self._stop_by
        if snapshots.has_stepped and not self._move_reason:
            self._move_reason = self._membership.reason_to_move()
            if self._move_reason:
                logger.warning("the ranks move at their next snapshot: %s", self._move_reason)
                snapshots.request_halt()
        return snapshots.is_halted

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
            counts = {"workers": len(generation.workers), "servers": len(generation.servers)}
            emit(events.FitStarted(step=step, epoch=0, nbatch=0, num_epoch=0, steps_per_epoch=None, **counts))

        def about(member: Member) -> dict[str, Any]:
            who = {"member": self._title(member), "role": member.role, "node_id": member.node_id, "pid": member.pid}
            return who | {"workers": len(generation.workers)}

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
