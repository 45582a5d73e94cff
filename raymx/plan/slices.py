"""How a batch is cut into slices, and how those are shared out among the workers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from statistics import median

from raymx import protocol as m
from raymx.plan.rows import derive_seed

WINDOW = 8  # Steps measured for each decision.
_WORTHWHILE = 0.85
Assignments = dict[str, list[m.Slice]]  # By worker, in the order of the slices.


def apportion(total: int, loads: Sequence[float]) -> list[int]:
    """Whole shares of `total` in proportion to `loads`. Each gets one, as far as they go round."""
    if total <= len(loads):
        return [1] * total + [0] * (len(loads) - total)
    unit = total / sum(loads)
    shares = [max(1, int(load * unit)) for load in loads]
    while (missing := total - sum(shares)) != 0:
        neediest = sorted(range(len(loads)), key=lambda at: shares[at] - loads[at] * unit)
        for at in neediest[:missing] if missing > 0 else [at for at in neediest if shares[at] > 1][missing:]:
            shares[at] += 1 if missing > 0 else -1
    return shares


@lru_cache(maxsize=16)  # Nearly every step asks what the last one did.
def _runs(total: int, loads: tuple[float, ...]) -> tuple[range, ...]:
    return tuple(range(*ends) for ends in pairwise(accumulate(apportion(total, loads), initial=0)))


def cut_batch(rows: int, loads: Sequence[float]) -> list[range]:
    """The rows of each slice. None is empty, so a short batch has fewer slices."""
    return [run for run in _runs(rows, tuple(loads)) if run]


def assign_slices(slices: int, loads: Sequence[float]) -> list[range]:
    """The slices of each worker. They are neighbours, so that it can add them up itself."""
    return list(_runs(slices, tuple(loads)))


def rebalance(loads: Mapping[str, float], seconds_per_row: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Each worker's load, with a mean of 1.

    Loads move only if most steps of the window would have been clearly shorter for it, so noise does not make them
    flap.
    """
    speeds = {name: 1 / max(median(seconds_per_row[name]), 1e-12) for name in loads}
    proposed = {name: speed * len(speeds) / sum(speeds.values()) for name, speed in speeds.items()}

    def step_s(shares: Mapping[str, float], step: int) -> float:
        return max(shares[name] * seconds_per_row[name][step] for name in shares) / sum(shares.values())

    steps = range(min(len(seconds_per_row[name]) for name in loads))
    gains = sum(step_s(proposed, step) < _WORTHWHILE * step_s(loads, step) for step in steps)
    return proposed if gains >= 0.75 * len(steps) else dict(loads)


@dataclass(frozen=True)
class Cut:
    """A batch's slices, and the workers that have them.

    Its slices count their rows from the batch's start, and have no seeds. `placed` gives those of a step.
    """

    row_ranges: list[range]  # Of each slice that is trained on.
    assignments: Assignments
    by_home: dict[str, Assignments] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        row_ranges: list[range],
        scales: Sequence[list[float]],
        places: Mapping[str, range],
        homes: Mapping[str, str],
    ) -> "Cut":
        """`places` has each worker's slices, and `homes` its home."""
        size = row_ranges[-1].stop
        slices = [
            m.Slice(index, rows.start, rows.stop, 0, len(rows) / size, scales[index])
            for index, rows in enumerate(row_ranges)
        ]
        assignments = {name: slices[run.start : run.stop] for name, run in places.items()}
        by_home: dict[str, Assignments] = defaultdict(dict)
        for name, own in assignments.items():
            by_home[homes[name]][name] = own
        return cls(row_ranges, assignments, dict(by_home))

    @cached_property
    def slices(self) -> list[m.Slice]:
        return [each for own in self.assignments.values() for each in own]

    @cached_property
    def slices_at_home(self) -> dict[str, int]:
        return {home: sum(map(len, assignments.values())) for home, assignments in self.by_home.items()}


def placed(slices: Sequence[m.Slice], origin: m.Origin) -> list[m.Slice]:
    return [
        m.Slice(
            each.index,
            origin.start + each.start,
            origin.start + each.stop,
            derive_seed(origin.seed, "slice", origin.number, each.index),
            each.share,
            each.scales,
        )
        for each in slices
    ]
