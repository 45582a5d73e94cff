"""The launcher's side of a script's snapshots: asks for them, holds the last, and checks the steps done again."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.plan.snapshots import PEER_SNAPSHOTS_IN_A_ROW, snapshot_interval, time_between_failures
from raymx.runtime.peer_blobs import Blobs, PeerBlobs
from raymx.state.snapshot import ScriptSnapshot
from raymx.wire.packet import Packet, to_frames

LEAST_INTERVAL_S = 1.0
_SHARE_OF_TIME = 0.03
_AVOIDED_INTERVALS = 10
_HANDED_OVER_BYTES_PER_S = 1e9
Send = Callable[[int, m.Message, Sequence[np.ndarray]], None]


@dataclass
class _Request:
    """A snapshot that is being collected. Its dicts are by rank."""

    ticket: int
    asked_at: float
    halts: bool
    polled_at: float = 0.0
    clocks: dict[int, m.Clock] = field(default_factory=dict)  # The answers that have not been acted on.
    ordered_clock: int | None = None
    ordered_set_clocks: dict[str, int] = field(default_factory=dict)
    offers: dict[int, m.Offer] = field(default_factory=dict)
    marks: list[list[m.Mark]] = field(default_factory=list)  # Once the offers are known to fit.
    missing: set[str] = field(default_factory=set)
    blobs: dict[str, np.ndarray] = field(default_factory=dict)
    on_peers: dict[str, str] = field(default_factory=dict)  # See ScriptSnapshot.


def _jumps(marks: Sequence[m.Mark], name: str | None) -> list[tuple[int, int]]:
    """What a restart skips of all that this set of ranks does together. None is the set of all."""
    if name is None:
        spans = [(each.entry_clock, each.clock) for each in marks]
    else:
        spans = [(each.entry_set_clocks.get(name, 0), each.set_clocks.get(name, 0)) for each in marks]
    return [(entry, clock) for entry, clock in spans if clock != entry] + [(spans[-1][1], 0)]


def _fit_together(marks: Mapping[int, Sequence[m.Mark]]) -> bool:
    """Whether these ranks would all skip the same."""
    sets: dict[str | None, Iterable[int]] = {None: marks}
    sets |= {name: m.ranks_in(name) for each in marks.values() for name in each[-1].set_clocks}
    for name, ranks in sets.items():
        first, *others = [_jumps(marks[rank], name) for rank in ranks if rank in marks]
        if any(each != first for each in others):
            return False
    return True


def _latest_set_clocks(clocks: Iterable[m.Clock]) -> dict[str, int]:
    return dict(sorted(pair for each in clocks for pair in each.set_clocks.items()))


def _is_reached(request: _Request, clocks: Collection[m.Clock]) -> bool:
    """Whether the ranks have got to the clocks that were ordered, so that their next iteration takes the snapshot."""
    assert request.ordered_clock is not None
    set_clocks = _latest_set_clocks(clocks)
    if any(set_clocks.get(name, 0) < due for name, due in request.ordered_set_clocks.items()):
        return False
    return max(each.clock for each in clocks) >= request.ordered_clock


class SnapshotCollector:
    """Asks the ranks for snapshots, and holds the latest.

    It lasts through a run's restarts. A snapshot counts once every rank has reported a step after it. Where the servers
    are on several nodes, they keep its blobs, and the launcher fetches those only for a checkpoint or a restart.
    """

    def __init__(
        self,
        size: int,
        now: Callable[[], float],
        latest: ScriptSnapshot | None,
        tell: Callable[[str], None],
        blobs: PeerBlobs,
    ) -> None:
        self.latest = latest
        self.on_driver = latest  # The newest whose blobs are all here.
        self.blobs = blobs
        self._keepers: Sequence[list[str]] = ()  # By rank, the servers that keep its blobs.
        self._peer_snapshots = 0  # Since the last was fetched.
        self._at_loops: dict[int, Packet] = {}  # By rank, the EnterLoops that wait for the seed.
        self._stored = latest
        self._tell = tell
        self._avoided: set[str] = set()  # The sites of the loops in which a rank has declined.
        self._avoided_until = 0.0
        self.loop_seed = latest.loop_seed if latest else None
        self.steps = [marks[-1].step for marks in latest.marks] if latest else [0] * size  # By rank, as last reported.
        self.furthest = sum(self.steps)
        self.has_stepped = False  # In this attempt.
        self.is_halted = False  # The ranks wait one step after `latest`, as `request_halt` has asked.
        self.is_between_loops = False
        self._size = size
        self._now = now
        self._send: Send = lambda rank, message, arrays: None
        self._tickets = itertools.count(1)
        self._adopted = 0
        self._request: _Request | None = None
        self._due_at: float | None = None
        self._interval_s = LEAST_INTERVAL_S
        self._last_cost_s = 0.0
        self._began = now()
        self._failures: list[float] = []  # Their times.
        self._last_clock = -1
        self._last_set_clocks: dict[str, int] = {}
        self._wants_halt = False
        self._fingerprints: dict[int, dict[int, m.Fingerprint]] = defaultdict(dict)  # By rank and step.
        self._has_differed = False
        for rank, each in enumerate(latest.next_steps if latest else ()):
            self._fingerprints[rank] = {each.step: each} if each else {}

    @property
    def step(self) -> int:
        return max(self.steps)

    def begin_attempt(self, send: Send, keepers: Sequence[list[str]]) -> None:
        """What could not be fetched of the last attempt is lost."""
        self.latest = self.on_driver
        self.blobs.abandon_fetches()
        self._keepers = keepers
        self._at_loops = {}
        self.steps = [marks[-1].step for marks in self.latest.marks] if self.latest else [0] * self._size
        self.has_stepped = False
        self.is_halted = False
        self.is_between_loops = False
        self._send = send
        self._request = None
        self._due_at = None
        self._wants_halt = False
        self._last_cost_s = 0.0

    def note_failure(self) -> None:
        self._failures.append(self._now())

    def forget_steps(self) -> None:
        """The script has raised, and may well mean to do something else next time."""
        self._fingerprints.clear()

    def start_over(self) -> None:
        self.latest = None
        self.on_driver = None
        self._fingerprints.clear()

    def logs_of(self, rank: int) -> dict[str, int] | None:
        if not self.latest:
            return None
        return {name: size for mark in self.latest.marks[rank] for name, size in mark.logs.items()}

    def enter_loops(self, rank: int, packet: Packet) -> None:
        """The first time, the others wait for rank 0, whose seed holds for all."""
        self._at_loops[rank] = packet
        if rank == 0 or self.loop_seed is not None:
            self.open_loops()

    def open_loops(self) -> None:
        """Answers the ranks that wait, even if rank 0 is not among them."""
        for rank in sorted(self._at_loops):
            self._answer_entry(rank, self._at_loops.pop(rank))

    def _answer_entry(self, rank: int, packet: Packet) -> None:
        if self.loop_seed is None:
            self.loop_seed = packet.message.seed
        if self._due_at is None:
            self._due_at = self._now() + LEAST_INTERVAL_S
        marks = self.latest.marks if self.latest else [[]] * self._size
        names = {name for each in marks[rank] + marks[0] for name in each.blobs}
        blobs = {name: self.latest.blobs[name] for name in names} if self.latest else {}
        answer = (self.loop_seed, marks[rank], marks[0], blobs, self.latest is self._stored)
        self._send(rank, m.Answer(packet.message.ticket), to_frames(answer))

    def request_halt(self) -> None:
        if not self._wants_halt and self._due_at is not None:
            self._wants_halt = True
            self._due_at = self._now()

    def hurry(self) -> None:
        """The next snapshot is due now."""
        if self._due_at is not None:
            self._due_at = self._now()

    def fetch_latest(self, *, asks_all: bool = False) -> None:
        """Makes it `on_driver`, in the course of some later wait."""
        snapshot = self.latest
        if not snapshot or not snapshot.on_peers or (self.blobs.is_fetching and not asks_all):
            return

        def receive(blobs: Blobs) -> None:
            if self.latest and (not self.on_driver or self.on_driver.step <= snapshot.step):
                self.on_driver = snapshot.with_blobs(blobs)
                self.latest = self.on_driver if self.latest is snapshot else self.latest

        self._peer_snapshots = 0
        if asks_all:
            self.blobs.abandon_fetches()
        self.blobs.fetch(snapshot.peer_blobs, receive, asks_all=asks_all)

    def tend(self, running: Collection[int]) -> None:
        """Takes the snapshot under way as far as it can go, or begins the next."""
        request = self._request
        if 0 not in running:
            self.open_loops()
        if not running or self.is_halted or self._due_at is None:
            return
        if not request:
            if self._now() >= self._due_at:
                self._ask(running)
        elif not request.offers:
            self._await_offers(request, running)
        elif not request.marks:
            self._collect(request, running)
        elif all(self.steps[rank] > request.marks[rank][-1].step for rank in running) and self._has_arrived(request):
            self._adopt(request)

    def _has_arrived(self, request: _Request) -> bool:
        return not request.missing and self.blobs.has(request.on_peers.values(), copies=2)

    def _ask(self, running: Collection[int]) -> None:
        self._request = _Request(next(self._tickets), self._now(), self._wants_halt)
        self._poll(self._request, running)

    def _poll(self, request: _Request, running: Collection[int]) -> None:
        request.polled_at = self._now()
        for rank in running:
            self._send(rank, m.AskClock(request.ticket, self._adopted), ())

    def _await_offers(self, request: _Request, running: Collection[int]) -> None:
        """The clock that was ordered may never come. Once it has, a step or a snapshot may take any time."""
        if not request.clocks.keys() >= set(running):
            if self._now() > request.polled_at + LEAST_INTERVAL_S:
                self._poll(request, running)
            return
        clocks = list(request.clocks.values())
        request.clocks = {}
        self.is_between_loops = not any(each.is_in_loop for each in clocks)
        if request.ordered_clock is None:
            self._order(request, clocks, running)
        elif self._avoided and self._now() > self._avoided_until:
            self._avoided = set()
            self._ask(running)
        elif not _is_reached(request, clocks) or request.halts != self._wants_halt:
            self._ask(running)

    def _order(self, request: _Request, clocks: Collection[m.Clock], running: Collection[int]) -> None:
        """While the clock runs, no rank has passed its next tick. If it stands still, any moment will do."""
        clock = max(each.clock for each in clocks)
        is_running = clock not in (0, self._last_clock)
        self._last_clock = clock
        request.ordered_clock = clock + is_running
        request.ordered_set_clocks = self._due_set_clocks(clocks)
        for rank in running:
            own = {name: due for name, due in request.ordered_set_clocks.items() if rank in m.ranks_in(name)}
            order = m.TakeSnapshot(request.ticket, request.ordered_clock, own, request.halts, sorted(self._avoided))
            self._send(rank, order, ())

    def _due_set_clocks(self, clocks: Iterable[m.Clock]) -> dict[str, int]:
        before = self._last_set_clocks
        self._last_set_clocks = _latest_set_clocks(clocks)
        return {name: clock + (clock != before.get(name)) for name, clock in self._last_set_clocks.items()}

    def _collect(self, request: _Request, running: Collection[int]) -> None:
        """A rank that has exited keeps its last marks, if they still fit."""
        earlier = self.latest.marks if self.latest else [[]] * self._size
        marks = [request.offers[rank].marks if rank in request.offers else earlier[rank] for rank in range(self._size)]
        offered = {rank: each.marks for rank, each in request.offers.items()}
        is_whole = request.offers.keys() >= set(running)
        if is_whole and not all(marks):
            self._request = None
            self._due_at = self._now() + self._interval_s
        elif offered and not _fit_together(dict(enumerate(marks)) if is_whole else offered):
            self._request = None
            self._due_at = request.asked_at + self._interval_s / 4
        elif is_whole:
            request.marks = marks
            self._ask_for_blobs(request)

    def _ask_for_blobs(self, request: _Request) -> None:
        known = {*self.latest.blobs, *self.latest.on_peers} if self.latest else set()
        for rank, offer in sorted(request.offers.items()):
            if not (names := sorted({name for each in offer.marks for name in each.blobs} - known)):
                continue
            known.update(names)
            if self._keepers:
                request.on_peers |= {name: m.blob_name(request.ticket, name) for name in names}
            else:
                request.missing.update(names)
            self._send(rank, m.Blobs(request.ticket, names, self._keepers[rank] if self._keepers else []), ())

    def _adopt(self, request: _Request) -> None:
        assert self.loop_seed is not None
        names = dict.fromkeys(name for marks in request.marks for each in marks for name in each.blobs)
        here = (self.latest.blobs if self.latest else {}) | request.blobs
        there = (self.latest.on_peers if self.latest else {}) | request.on_peers
        blobs = {name: here[name] for name in names if name in here}
        on_peers = {name: there[name] for name in names if name not in here}
        steps = [marks[-1].step for marks in request.marks]
        for rank, step in enumerate(steps):
            self._fingerprints[rank] = {at: each for at, each in self._fingerprints[rank].items() if at > step}
        next_steps = [self._fingerprints[rank].get(step + 1) for rank, step in enumerate(steps)]
        self.latest = ScriptSnapshot(self.loop_seed, request.marks, blobs, next_steps, on_peers)
        self.blobs.keep_only(self.latest.peer_blobs)
        self._peer_snapshots += 1
        if not on_peers:
            self.on_driver = self.latest
        elif self._peer_snapshots >= PEER_SNAPSHOTS_IN_A_ROW:
            self.fetch_latest()
        self.is_halted = request.halts
        self._adopted = request.ticket
        self._request = None
        sent: list[Any] = [*request.blobs.values(), *(self.blobs.extents[name] for name in request.on_peers.values())]
        sent_s = sum(map(len, sent)) / _HANDED_OVER_BYTES_PER_S
        cost_s = sent_s + max(each.seconds for each in request.offers.values())
        # One snapshot may be slow by chance, as when Python collects its garbage in it.
        usual_s = min(cost_s, self._last_cost_s)
        between_failures_s = time_between_failures(self._began, self._failures, self._now())
        self._interval_s = max(
            LEAST_INTERVAL_S, snapshot_interval(usual_s, usual_s / _SHARE_OF_TIME, between_failures_s)
        )
        self._last_cost_s = cost_s
        self._due_at = self._now() if self._wants_halt else request.asked_at + self._interval_s

    def handle(self, rank: int, packet: Packet) -> None:
        message = packet.message
        request = self._request
        if isinstance(message, m.Fingerprint):
            self._check(rank, message)
        elif not request or request.ticket != message.ticket:
            return
        elif isinstance(message, m.Clock):
            request.clocks[rank] = message
        elif isinstance(message, m.Decline):
            self._avoided.add(message.site)
            self._avoided_until = self._now() + _AVOIDED_INTERVALS * self._interval_s
            self._request = None
            self._due_at = self._now()
        elif isinstance(message, m.Offer):
            request.offers[rank] = message
        else:  # They may lie in one piece of shared memory, all of which the longest-lived would hold.
            request.blobs |= {name: array.copy() for name, array in zip(message.names, packet.arrays)}
            request.missing -= set(message.names)

    def _check(self, rank: int, new: m.Fingerprint) -> None:
        self.has_stepped = True
        self.steps[rank] = new.step
        self.furthest = max(self.furthest, sum(self.steps))
        old = self._fingerprints[rank].get(new.step, new)
        self._fingerprints[rank][new.step] = new
        if old.value != new.value and not self._has_differed:
            self._has_differed = True
            marks = self.latest.marks[rank] if self.latest else []
            left_out = ", ".join(dict.fromkeys(name for each in reversed(marks) for name in each.left_out))
            self._tell(
                f"step {new.step} of rank {rank} has other bits than it had the first time. A GPU's arithmetic does "
                "not repeat, nor does what follows from the clock, from other threads or from outside the process"
                + (f", such as through {left_out}" if left_out else "")
            )
