"""Sends work to the workers, and collects what they and the servers answer."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raymx import protocol as m
from raymx.coordinator.assigner import Lateness, SliceAssigner
from raymx.coordinator.work import Attempt, Job, Recipe, Work
from raymx.plan.slices import Cut, placed
from raymx.runtime.members import Member
from raymx.runtime.membership import Membership
from raymx.wire.packet import Packet

OrderHeader = tuple[int, int, int, int | None, int, list[m.Slice]]  # The fields that every Order begins with.
LEAST_DELEGATED = 16  # The workers of a step, from which on it pays to reach them through their homes.


class _Race(NamedTuple):
    """The attempts at one work. There are several if a worker was late, and the first to be complete counts."""

    attempts: list[Attempt]
    send_again: Callable[[Sequence[Member]], Attempt]  # To these workers.
    began_s: float


class Dispatcher:
    """Sends attempts to the workers, and keeps track of the answers that each still lacks."""

    def __init__(self, membership: Membership, assigner: SliceAssigner, job: Job) -> None:
        self.attempts: dict[Work, Attempt] = {}  # Of this generation: for each work the first, or the one that has won.
        self.job = job
        self._races: dict[Work, _Race] = {}
        self._by_ticket: dict[int, Attempt] = {}
        self._membership = membership
        self._assigner = assigner
        self._lateness = Lateness()
        self._last_cut: tuple[object, Cut] | None = None  # A cache: its key, and the cut.

    @property
    def is_busy(self) -> bool:
        return bool(self.attempts)

    def first_complete(self, works: Sequence[Work]) -> Attempt | None:
        for attempt in self.attempts.values():
            if attempt.is_complete and attempt.work in works:
                return attempt
        return None

    def forget(self, work: Work) -> None:
        """Drops this work's attempts. If a backup has won, declares the late workers failed."""
        if not (winner := self.attempts.pop(work, None)):
            return
        attempts = self._races.pop(work).attempts
        for attempt in attempts:
            self._by_ticket.pop(attempt.ticket, None)
        if len(attempts) > 1:
            membership = self._membership
            membership.end_generation()  # A new one clears what is left of the others.
            for attempt in attempts[: attempts.index(winner)]:
                for worker in filter(membership.is_alive, self.late_workers(attempt)):
                    where = f"{worker.beat.busy_s:.0f} s at {worker.beat.where}"
                    membership.declare_failed(worker, f"it hung for {where}, and another worker has done its work")

    def forget_all(self) -> None:
        self.attempts.clear()
        self._races.clear()
        self._by_ticket.clear()

    # Training.

    def _recipe(self, work: Work, state: bytes, *, alone: bool) -> Recipe:
        slice_ranges = self._assigner.cut(work.rows, alone=alone)
        return Recipe(slice_ranges, self.job.split_for(work, slice_ranges), state)

    def train_all(self, works: Sequence[Work], step: int, state: bytes) -> None:
        """Sends out those that are not under way. In async mode each goes whole to a worker that is free."""
        waiting = [work for work in works if work not in self.attempts]
        if not self.job.worker.is_async:
            for work in waiting:
                self.train(work, step, self._recipe(work, state, alone=False))
            return
        busy = {name for work in works if work in self.attempts for name in self.attempts[work].cut.assignments}
        free = deque(worker for worker in self._membership.generation.workers if worker.name not in busy)
        for work in waiting[: len(free)]:
            self.train(work, step, self._recipe(work, state, alone=True), free.popleft())

    def train(self, work: Work, step: int, recipe: Recipe, alone: Member | None = None) -> None:
        """Has the gradient computed on the weights after `step`."""
        # Workers that take turns on one thread cannot wait for each other. The bits are the same on one.
        if self._membership.fleet.shares_process and recipe.split.is_together and not alone:
            alone = self._membership.generation.workers[0]

        def send_again(workers: Sequence[Member]) -> Attempt:
            places = self._assigner.assign_to(workers[:1] if alone else workers, recipe.row_ranges)
            return self._send_train(work, step, recipe, self._cut_of(recipe, places), is_backup=True)

        self.forget(work)
        self._enter(self._send_train(work, step, recipe, self._usual_cut(recipe, alone)), send_again)

    def _usual_cut(self, recipe: Recipe, alone: Member | None) -> Cut:
        basis = (self._membership.generation.number, recipe.slice_ranges, recipe.split, alone)
        if self._last_cut is None or self._last_cut[0] != basis or self._assigner.follows_speed:
            self._last_cut = (basis, self._cut_of(recipe, self._assigner.assign(recipe.row_ranges, alone)))
        return self._last_cut[1]

    def _cut_of(self, recipe: Recipe, places: dict[str, range]) -> Cut:
        homes = self._membership.generation.homes
        scales = recipe.split.scales(self.job.worker.program.heads, list(map(len, recipe.row_ranges)))
        return Cut.of(recipe.row_ranges, scales, places, {name: homes[name].name for name in places})

    def _origin(self, work: Work) -> m.Origin:
        return m.Origin(work.start, self.job.seed, work.number)

    def _train_order(self, attempt: Attempt, slices: list[m.Slice], at_home: int, is_backup: bool) -> m.Train:
        work = attempt.work
        assert attempt.recipe
        _, split, state = attempt.recipe
        return m.Train(
            *self._header(attempt, slices),
            whole=work.whole_span,
            total=len(attempt.slices),
            at_home=at_home,
            monitored=work.monitored,
            profiled=work.profiled,
            is_together=split.is_together,
            halves=split.halves,
            counted=split.counted,
            state=state,
            is_backup=is_backup,
        )

    def delegates(self, attempt: Attempt) -> bool:
        """Whether its workers are reached through their homes. Rows and outputs never take that way round."""
        work = attempt.work
        cut = attempt.cut
        meter = self.job.worker.meter
        has_arrays = work.batch is not None or work.monitored or work.profiled or meter is None or meter.wants_outputs
        return len(cut.assignments) >= max(LEAST_DELEGATED, 2 * len(cut.by_home)) and not has_arrays

    def _send_train(self, work: Work, step: int, recipe: Recipe, cut: Cut, is_backup: bool = False) -> Attempt:
        membership = self._membership
        attempt = Attempt(work, next(membership.numbers), step, cut, len(membership.generation.servers), recipe)
        origin = self._origin(work)
        if self.delegates(attempt):
            counts = set(cut.slices_at_home.values())
            orders = {count: self._train_order(attempt, [], count, is_backup) for count in counts}
            for home, assignments in cut.by_home.items():
                order = orders[cut.slices_at_home[home]]
                membership.net.send(home, m.Delegate(order.generation, order, origin, assignments))
            return attempt
        for home, assignments in cut.by_home.items():
            for name, own in assignments.items():
                slices = placed(own, origin)
                order = self._train_order(attempt, slices, cut.slices_at_home[home], is_backup)
                membership.net.send(name, order, work.payload(slices))
        return attempt

    # Orders that the servers take no part in.

    def send_to_one(
        self, worker: Member, work: Work, step: int, piece: m.Slice, order: Callable[[OrderHeader], m.Order]
    ) -> None:
        def send(workers: Sequence[Member]) -> Attempt:
            cut = Cut([], {workers[0].name: [piece]})
            attempt = Attempt(work, next(self._membership.numbers), step, cut, 0, None)
            self._membership.net.send(workers[0].name, order(self._header(attempt, [piece])), work.payload([piece]))
            return attempt

        self.forget(work)
        self._enter(send([worker]), send)

    def _header(self, attempt: Attempt, slices: list[m.Slice]) -> OrderHeader:
        work = attempt.work
        generation = self._membership.generation.number
        return generation, attempt.ticket, attempt.step, work.source, work.data_pass, slices

    # Answers.

    def _enter(self, attempt: Attempt, send_again: Callable[[Sequence[Member]], Attempt]) -> None:
        self.attempts[attempt.work] = attempt
        self._races[attempt.work] = _Race([attempt], send_again, self._membership.net.listened_s)
        self._by_ticket[attempt.ticket] = attempt

    def late_workers(self, attempt: Attempt) -> list[Member]:
        return self._lateness.late_workers(attempt, self._membership.generation.workers)

    def back_up_late_workers(self) -> None:
        """Sends the work that they hold up to the idle workers as well."""
        idle = [worker for worker in self._membership.generation.workers if not worker.beat.where]
        for work, race in self._races.items():
            if idle and not self.attempts[work].is_complete and self.late_workers(race.attempts[-1]):
                backup = race.send_again(idle)
                race.attempts.append(backup)
                self._by_ticket[backup.ticket] = backup

    def on_answer(self, message: m.Report | m.Ready, packet: Packet) -> None:
        if not (attempt := self._by_ticket.get(message.ticket)):
            return
        attempt.add(packet)
        if attempt.is_complete:
            race = self._races[attempt.work]
            self.attempts[attempt.work] = attempt
            for each in race.attempts:
                del self._by_ticket[each.ticket]
            if attempt is race.attempts[0]:
                self._lateness.note(attempt, self._membership.net.listened_s - race.began_s)
