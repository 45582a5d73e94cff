"""How often to take a snapshot, and who keeps it."""

import math
from collections.abc import Sequence

from raymx.plan.membership import choose_holders

# Of so many snapshots that servers keep, the driver takes one too. That is what a run goes back to if it loses both
# keepers of a blob at once.
PEER_SNAPSHOTS_IN_A_ROW = 200
_REMEMBERED_FAILURES = 4
_SHORTEST_INTERVAL_S = 0.1


def time_between_failures(began: float, failures: Sequence[float], now: float) -> float:
    """The recent mean, from the times of the failures so far. It grows while none comes."""
    if not failures:
        return math.inf
    count = min(len(failures), _REMEMBERED_FAILURES)
    return (now - [began, *failures][-count - 1]) / count


def snapshot_interval(cost_s: float, calm_interval_s: float, between_failures_s: float) -> float:
    """Snapshots take cost / interval of the time, and replays interval / 2 in each failure. This is their least sum."""
    if math.isinf(between_failures_s):
        return calm_interval_s
    return min(calm_interval_s, max(_SHORTEST_INTERVAL_S, math.sqrt(2 * cost_s * between_failures_s)))


def choose_keepers(nodes: Sequence[str]) -> list[list[int]]:
    """Given each server's node, the two servers that keep its snapshots. Empty if they are all on one node."""
    return choose_holders(nodes, 2) if len(set(nodes)) > 1 else []
