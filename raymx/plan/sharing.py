"""How the runs on one cluster share it: each gets its minimum before any gets more."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Resources = Mapping[str, float]
UNLIMITED = 1 << 20


class Claim(NamedTuple):
    """What one run wants, and has."""

    run: str
    demand: Resources  # Of one worker.
    least: int
    most: int | None
    workers: int


class Share(NamedTuple):
    """What the other runs mean for one of them."""

    allowed: int | None = None  # The most workers that it may have. None if it is alone.
    others: Sequence[Claim] = ()


def slots(resources: Resources, demand: Resources) -> int:
    fitting = (math.floor(resources.get(name, 0) / amount + 1e-9) for name, amount in demand.items())
    return max(0, min(fitting, default=UNLIMITED))


def allowances(claims: Sequence[Claim], total: Resources) -> list[int]:
    """The oldest claim comes first. Nobody gives way to a minimum that the cluster could not hold anyway."""
    spare = Counter(total)

    def take(claim: Claim, workers: int) -> int:
        spare.subtract({name: amount * workers for name, amount in claim.demand.items()})
        return workers

    for claim in claims:
        take(claim, claim.least if slots(spare, claim.demand) >= claim.least else min(claim.least, claim.workers))
    return [
        each.least + take(each, min(slots(spare, each.demand), (each.most or UNLIMITED) - each.least))
        for each in claims
    ]
