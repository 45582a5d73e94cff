"""Cuts batches into slices, assigns those to workers, and finds the workers that are late with theirs."""

from collections.abc import Callable, Sequence

from raymx.coordinator.work import Attempt
from raymx.plan.membership import patience_s
from raymx.plan.slices import WINDOW, assign_slices, cut_batch, rebalance
from raymx.runtime.members import Member
from raymx.settings import Workers


class SliceAssigner:
    """Cuts batches into slices, and gives those to workers.

    The slices are fixed at the first step, so that the bits do not depend on which workers there are later.
    """

    def __init__(self, settings: Workers, tell: Callable[[str], None]) -> None:
        """`tell` is given a line for the log when the slices change."""
        self.rows: dict[str, int] = {}  # By worker, its rows in the last step that was sent out.
        self._settings = settings
        self._tell = tell
        self._fixed: list[float] = []  # Their relative sizes.
        self._speeds: dict[str, float] = {}
        self._seconds_per_row: dict[str, list[float]] = {}
        self._workers: Sequence[Member] = ()

    def resize(self, settings: Workers) -> None:
        self._settings = settings

    def keep(self, sizes: Sequence[float]) -> None:
        """Goes on with a checkpoint's slices, unless others are asked for."""
        if not (self._settings.slices or self._settings.work_load_list):
            self._fixed = list(sizes)

    def use_workers(self, workers: Sequence[Member]) -> None:
        self._workers = workers
        self._seconds_per_row = {}

    @property
    def follows_speed(self) -> bool:
        return self._settings.work_load_list == "auto"

    def _loads(self) -> list[float]:
        loads = self._settings.work_load_list
        if loads is None or isinstance(loads, str):
            return [self._speeds.get(worker.name, 1.0) for worker in self._workers]
        return [loads[worker.index] for worker in self._workers]

    @property
    def sizes(self) -> list[float]:
        """The relative size of each slice. There are none before the first step."""
        if self._settings.slices:
            return [1.0] * self._settings.slices
        return self._loads() if self.follows_speed else self._fixed

    def _grow_slices(self) -> None:
        settings = self._settings
        before = len(self._fixed)
        if isinstance(settings.count, int) and not self.follows_speed:
            self._fixed = [float(load) for load in settings.work_load_list or [1.0] * settings.count]
        else:
            self._fixed = self._loads()
        if before and not (settings.slices or self.follows_speed):
            self._tell(
                f"the run has grown past its {before} slice(s), so each batch now has {len(self._fixed)}, and the "
                "rounding changes. Workers(slices=...) fixes their number"
            )

    def cut(self, rows: int, *, alone: bool) -> list[range]:
        """The rows of each slice, for all the workers or for one `alone`."""
        if alone:
            return cut_batch(rows, [1.0] * (self._settings.slices or 1))
        if len(self._workers) > len(self._fixed):
            self._grow_slices()
        return cut_batch(rows, self.sizes)

    def assign(self, row_ranges: Sequence[range], alone: Member | None) -> dict[str, range]:
        """By worker, the places of its slices. Workers that get none are left out."""
        if alone:
            self.rows[alone.name] = row_ranges[-1].stop
            return {alone.name: range(len(row_ranges))}
        places = self.assign_to(self._workers, row_ranges, self._loads() if self._settings.slices else None)
        self.rows = {name: row_ranges[run[-1]].stop - row_ranges[run[0]].start for name, run in places.items()}
        return places

    @staticmethod
    def assign_to(
        workers: Sequence[Member], row_ranges: Sequence[range], loads: Sequence[float] | None = None
    ) -> dict[str, range]:
        runs = assign_slices(len(row_ranges), loads or [1.0] * len(workers))
        return {worker.name: run for worker, run in zip(workers, runs) if run}

    def observe(self, attempt: Attempt) -> None:
        """Measures the workers' speeds, for work_load_list="auto"."""
        if not self.follows_speed or len(attempt.cut.assignments) < len(self._workers):
            return
        for name, slices in attempt.cut.assignments.items():
            report = attempt.reports[name]
            rows = slices[-1].stop - slices[0].start
            self._seconds_per_row.setdefault(name, []).append((report.data_s + report.compute_s) / rows)
        if all(len(each) >= WINDOW for each in self._seconds_per_row.values()):
            self._speeds = rebalance(dict(zip(attempt.cut.assignments, self._loads())), self._seconds_per_row)
            self._seconds_per_row = {}


class Lateness:
    """Tells when a worker has been busy far longer than recent steps took."""

    def __init__(self) -> None:
        self._longest_s: dict[bool, float] = {}  # Of recent attempts, for those that train and for the others.
        self._have_answered: dict[bool, set[str]] = {True: set(), False: set()}

    def note(self, attempt: Attempt, seconds: float) -> None:
        self._longest_s[attempt.trains] = max(seconds, 0.9 * self._longest_s.get(attempt.trains, 0))
        self._have_answered[attempt.trains].update(attempt.reports)

    def late_workers(self, attempt: Attempt, workers: Sequence[Member]) -> list[Member]:
        """Those that owe it an answer, and whose heartbeats say that they have been at one thing for far too long."""
        owing = attempt.cut.assignments.keys() - attempt.reports.keys()
        return [each for each in workers if each.name in owing and each.beat.busy_s > self._patience_s(attempt, each)]

    def _patience_s(self, attempt: Attempt, worker: Member) -> float:
        is_first = worker.name not in self._have_answered[attempt.trains]
        return patience_s(self._longest_s.get(attempt.trains, 0), is_first=is_first)
