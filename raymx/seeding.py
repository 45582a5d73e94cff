"""Seeding the three generators that a network or a transform may draw from."""

import contextlib
import random
from collections.abc import Iterator

import mxnet as mx
import numpy as np


def reseed(seed: int, *, mxnet: bool = True) -> None:
    """MXNet's takes 1.6 ms, so it can be left out."""
    if mxnet:
        mx.random.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed MXNet, NumPy and `random`. The last two get their state back, which in local mode is the user's."""
    if seed is None:
        yield
        return
    states = np.random.get_state(), random.getstate()
    reseed(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
