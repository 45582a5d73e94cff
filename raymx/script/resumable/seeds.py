"""The random numbers of a loop's iterations. A rank's follow from its place, and a one-device script's are saved."""

import itertools
import os
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

from raymx import seeding
from raymx.mxnet_private import iterators, library
from raymx.plan.rows import derive_seed
from raymx.seeding import numpy_state_hash, reseed

_entropy = random.Random()  # For those of NumPy's generators that are made without a seed.
T = TypeVar("T")
_MOST_STATES = 16


def _seed_batch(seeds: Sequence[int], number: int) -> None:
    """In a DataLoader's worker process."""
    of_numpy, of_python, of_mxnet, of_entropy = (derive_seed(each, number) for each in seeds)
    np.random.seed(of_numpy)
    random.seed(of_python)
    mx.random.seed(of_mxnet)
    _entropy.seed(of_entropy)


class Seeds:
    """Seeds the generators for each iteration.

    Each generator's seeds follow from its own state at the first loop, so seeding one is enough for that one.
    """

    def __init__(self, run_seed: int, rank: int) -> None:
        self.first: tuple[int, int, int] | None = None  # For NumPy, `random` and MXNet.
        self._run_seed = run_seed
        self._rank = rank
        self._mxnet_seed = 0  # The last that the script has set. Without one, MXNet begins alike in every process.
        self._current: list[int] = []
        self._passes = itertools.count()

    def install(self) -> None:
        """So that a restart repeats a set-up that has no seed."""
        reseed(derive_seed(self._run_seed, "start", self._rank), mxnet=False)
        _entropy.seed(derive_seed(self._run_seed, "entropy", self._rank))
        np.random.bit_generator.randbits = _entropy.getrandbits  # type: ignore[attr-defined]
        os.register_at_fork(after_in_child=_entropy.seed)
        library.before_seeding(self._note_mxnet_seed)
        iterators.seed_workers(self._draw_for_pass, _seed_batch)

    def _note_mxnet_seed(self, seed: int) -> None:
        self._mxnet_seed = seed

    def present(self) -> tuple[int, int, int]:
        words: Any = random.getstate()[1]
        return numpy_state_hash(), zlib.crc32(np.array(words, "<u4").tobytes()), self._mxnet_seed

    def move_to(self, place: Sequence[int | str], *, mxnet: bool, others: bool) -> None:
        assert self.first
        self._current = [derive_seed(each, self._rank, *place) for each in (*self.first, self._run_seed)]
        self._passes = itertools.count()
        _entropy.seed(self._current[3])
        if others:
            np.random.seed(self._current[0])
            random.seed(self._current[1])
        if mxnet:
            mx.random.seed(self._current[2])

    def _draw_for_pass(self) -> list[int]:
        number = next(self._passes)
        return [derive_seed(each, self._rank, number) for each in self._current or (*self.present(), self._run_seed)]


class FetchStreams:
    """The states of NumPy's and Python's generators before a loop's fetches.

    A restart fetches a loop's items again without running its body, and they must come in the same order.

    So this keeps the generators' state before each fetch that draws, if anything else has drawn since the last.
    """

    def __init__(self, states: Mapping[int, str]) -> None:
        self.states = dict(states)  # By the index of the item.
        self._after_last = ""

    def fetch(self, index: int, fetch: Callable[[], T]) -> T:
        if len(self.states) >= _MOST_STATES:
            return fetch()
        before = seeding.save_state()
        item = fetch()
        if (after := seeding.save_state()) != before:
            if before != self._after_last:
                self.states[index] = before
            self._after_last = after
        return item

    def fetch_again(self, index: int, fetch: Callable[[], T]) -> T:
        if index in self.states:
            seeding.restore_state(self.states[index])
        return self.fetch(index, fetch)

    def end_replay(self) -> None:
        """The fetches that were skipped may have drawn less than they first did."""
        self._after_last = ""
