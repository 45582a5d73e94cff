"""How a batch is cut into slices, and the slices dealt to workers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise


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


def _runs(total: int, loads: Sequence[float]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(apportion(total, loads), initial=0))]


def cut_batch(rows: int, loads: Sequence[float]) -> list[range]:
    """The rows of each slice. None is empty, so a short batch has fewer slices."""
    return [run for run in _runs(rows, loads) if run]


def deal(slices: int, loads: Sequence[float]) -> list[range]:
    """The slices of each worker. They are neighbours, so that it can add them up itself."""
    return _runs(slices, loads)
