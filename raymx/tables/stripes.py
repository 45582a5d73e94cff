"""How a large row-sparse table is cut by rows, and which server owns each part."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from raymx.errors import InputError

BOUND_VARIABLE = "MXNET_KVSTORE_BIGARRAY_BOUND"
_USUAL_BOUND = "1000000"
_STRIPE_VALUES = 1 << 16
_FEWEST_STRIPES = 16
_MOST_STRIPES = 512


def is_large(shape: Sequence[int]) -> bool:
    """Whether a row-sparse table is worth cutting. MXNet's own store goes by the same variable."""
    bound = os.environ.get(BOUND_VARIABLE) or _USUAL_BOUND
    if not bound.isdecimal():
        raise InputError(f"{BOUND_VARIABLE} must be a whole number, not {bound!r}")
    return len(shape) == 2 and min(shape) > 0 and math.prod(shape) >= int(bound)


class Stripes(NamedTuple):
    """Runs of `length` rows. They follow from the table's shape alone, so no value depends on the servers."""

    rows: int
    length: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Stripes":
        count = min(_MOST_STRIPES, max(_FEWEST_STRIPES, math.prod(shape) // _STRIPE_VALUES))
        return cls(shape[0], -(-shape[0] // count))

    @property
    def total(self) -> int:
        return -(-self.rows // self.length)

    def span(self, stripe: int) -> slice:
        return slice(stripe * self.length, min(self.rows, (stripe + 1) * self.length))


def deal(before: Sequence[int | None], servers: int, first: int = 0) -> list[int]:
    """Each stripe's owner. The shares are even, and as few stripes as possible leave the owner that they had `before`.

    The odd ones go to the servers from `first` on.
    """
    room = [len(before) // servers + ((place - first) % servers < len(before) % servers) for place in range(servers)]
    kept: list[int | None] = []
    for owner in before:
        stays = owner is not None and room[owner] > 0
        kept.append(owner if stays else None)
        if owner is not None and stays:
            room[owner] -= 1
    vacancies = (place for turn in range(max(room)) for place in range(servers) if room[place] > turn)
    return [next(vacancies) if owner is None else owner for owner in kept]
