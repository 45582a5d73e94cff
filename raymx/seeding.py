"""Seeding the three generators that a network or a transform may draw from."""

import base64
import contextlib
import json
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np

# NumPy's generator and `random` belong to the process, so Trainers on several threads take turns with them.
generators = threading.RLock()


class _ThreadState(threading.local):
    """The generators' states that this thread has set aside."""

    def __init__(self) -> None:
        self.outer_states: list[tuple[Any, Any]] = []  # What each open `seeded` gives back.


_thread = _ThreadState()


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
    with generators:
        _thread.outer_states.append(_get_state())
        reseed(seed)
        try:
            yield
        finally:
            _set_state(_thread.outer_states.pop())


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """NumPy's generator and `random` get their state back afterwards."""
    with generators:
        before = _get_state()
        try:
            yield
        finally:
            _set_state(before)


@contextlib.contextmanager
def lent() -> Iterator[None]:
    """Within `seeded`, lets other threads have the generators for a while, and then goes on where they were."""
    outer = _thread.outer_states
    if not outer:
        yield
        return
    own = _get_state()
    _set_state(outer[0])
    for _ in outer:
        generators.release()
    try:
        yield
    finally:
        for _ in outer:
            generators.acquire()
        outer[0] = _get_state()
        _set_state(own)


def _get_state() -> tuple[Any, Any]:
    return np.random.get_state(), random.getstate()


def _set_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


def numpy_state_hash() -> int:
    _, keys, position, *_ = np.random.get_state()
    return zlib.crc32(np.array(keys, "<u4").tobytes(), int(position))


def save_state() -> str:
    """The state of NumPy's generator and of `random`, as text. MXNet's cannot be read."""
    name, keys, *numpy_rest = np.random.get_state()
    version, words, gauss = random.getstate()
    packed = [base64.b64encode(np.array(each, "<u4").tobytes()).decode() for each in (keys, words)]
    return json.dumps([[name, packed[0], *numpy_rest], [version, packed[1], gauss]])


def restore_state(text: str) -> None:
    (name, keys, position, has_normal, normal), (version, words, gauss) = json.loads(text)
    np.random.set_state((name, np.frombuffer(base64.b64decode(keys), "<u4"), position, has_normal, normal))
    random.setstate((version, tuple(np.frombuffer(base64.b64decode(words), "<u4").tolist()), gauss))
