"""`work_load_list="auto"`: shares that follow measured speed."""

from collections.abc import Mapping, Sequence
from statistics import median

WINDOW = 8  # Steps measured for each decision.
_WORTHWHILE = 0.85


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
