"""Runs the kernels over one shard's gradients, on several threads if it is large. Threads change no bit."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

import numpy as np

from raymx.optim import kernels
from raymx.plan.gradients import Part, add_sparse, programs, run_program
from raymx.plan.layout import BLOCK, Layout, Shard

_BLOCKS_FOR_A_THREAD = 64
_DEEPEST_TREE = 16


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(64, "raymx-kernel")


@lru_cache(maxsize=256)
def _as_array(program: tuple[int, ...]) -> np.ndarray:
    return np.array(program, np.int64)


class Sum:
    """Parts, and the order in which they add up to one subtree. It is evaluated block by block, never stored."""

    def __init__(self, parts: Sequence[Part], span: tuple[int, int], program: tuple[int, ...]) -> None:
        self.parts = parts
        self.span = span
        self.terms = np.array([part.flat.ctypes.data for part in parts], np.int64)
        self.program = _as_array(program)
        self.sparse = run_program(program, [part.sparse for part in parts], add_sparse)


def subtree_sums(parts: Sequence[Part], total: int) -> list[Sum]:
    return [Sum(parts, span, program) for span, program in programs(tuple(part.span for part in parts), total)]


class ShardReducer:
    """Adds up and checks the gradients of one shard."""

    def __init__(self, layout: Layout, shard: Shard, threads: int) -> None:
        self.dtype = np.dtype(layout.gradient_dtype)
        self._layout = layout
        self._shard = shard
        self._size = shard.size
        rows = [
            (place, start + done, layout.offsets[key] // self.dtype.itemsize + first + done, last - first - done)
            for place, ((key, first, last), start) in enumerate(zip(shard.moving, shard.starts))
            for done in range(0, last - first, BLOCK)
        ]
        self.blocks = np.array(rows, np.int64).reshape(-1, 4)
        self.blocks[:, 3] = np.minimum(self.blocks[:, 3], BLOCK)
        self._dense_blocks = int((self.blocks[:, 1] < shard.dense_size).sum())
        self._out: list[np.ndarray] = []
        self._threads_work: list[tuple[slice, np.ndarray]] = []  # For each thread, its blocks and its scratch memory.
        self.use_threads(threads)

    def use_threads(self, threads: int) -> None:
        threads = max(1, min(threads, len(self.blocks) // _BLOCKS_FOR_A_THREAD))
        edges = np.linspace(0, len(self.blocks), threads + 1).astype(int)
        self._threads_work = [
            (slice(edges[at], edges[at + 1]), np.empty((2 * _DEEPEST_TREE, BLOCK), self.dtype)) for at in range(threads)
        ]

    def blocks_of_rows(self, touched: Mapping[int, Sequence[int]]) -> np.ndarray:
        """`blocks`, but of each key in `touched` only those rows."""
        partial = [place for place, piece in enumerate(self._shard.moving) if piece.key in touched]
        groups = [self.blocks[~np.isin(self.blocks[:, 0], partial)]]
        for place in partial:
            key, first, last = self._shard.moving[place]
            width = math.prod(self._layout.tensors[key].shape[1:])
            row_starts = np.array(touched[key], np.int64)[:, None] * width
            offsets = np.arange(0, width, BLOCK)
            starts = np.maximum(row_starts + offsets, first).ravel()
            lengths = np.minimum(row_starts + np.minimum(offsets + BLOCK, width), last).ravel() - starts
            in_gradient = self._shard.starts[place] + starts - first
            in_weights = self._layout.offsets[key] // self.dtype.itemsize + starts
            groups.append(np.stack([np.full_like(starts, place), in_gradient, in_weights, lengths], 1)[lengths > 0])
        return np.concatenate(groups)

    def sweep(self, work: Callable[[slice, np.ndarray], None], *, in_one_piece: bool = False) -> None:
        """Call `work(some blocks, scratch memory)` until every block is covered."""
        if in_one_piece:
            work(slice(None), self._threads_work[0][1])
            return
        others = [_pool().submit(work, *each) for each in self._threads_work[1:]]
        work(*self._threads_work[0])
        for other in others:
            other.result()

    def add_up(self, total: Sum, slot: int = 0) -> np.ndarray:
        """The sum as an array, valid until the next call with this `slot`."""
        if len(total.program) == 1:
            return total.parts[total.program[0]].flat
        while len(self._out) <= slot:
            self._out.append(np.zeros(self._size, self.dtype))
        out = self._out[slot]
        self.sweep(lambda some, scratch: kernels.add_up(self.blocks[some], total.terms, total.program, scratch, out))
        return out

    def inspect(self, total: Sum, measure: bool) -> tuple[bool, np.ndarray]:
        """Whether the sum is finite and, with `measure`, the terms of its squared norm."""
        norms = np.empty(len(self.blocks))
        self.sweep(
            lambda some, scratch: kernels.inspect(
                self.blocks[some], total.terms, total.program, scratch, measure, norms[some]
            )
        )
        finite = bool(np.isfinite(norms).all())
        terms = norms[: self._dense_blocks]
        for rows in total.sparse.values():
            terms = np.append(terms, np.square(rows.values, dtype=np.float64).sum())
            finite &= bool(np.isfinite(terms[-1]))
        return finite, terms
