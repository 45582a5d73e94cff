"""A DataLoader's worker processes. No seed of the script's reaches them, so each batch is given its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mxnet as mx

Pass = mx.gluon.data.dataloader._MultiWorkerIter
Seeds = Sequence[int]
_STATE = "_raymx_batches"


class _Batches:
    """What is known of one pass."""

    def __init__(self, seeds: Seeds, first: int) -> None:
        self.seeds = seeds
        self.first = first  # The batches before it, which a restart has skipped.
        self.rows: dict[int, Any] = {}  # Of the batches that are on their way, by number.


class _Hooks:
    draw: Callable[[], Seeds] = staticmethod(tuple)
    seed: Callable[[Seeds, int], None] | None = None
    next_pass: _Batches | None = None


def seed_workers(draw: Callable[[], Seeds], seed: Callable[[Seeds, int], None]) -> None:
    """`draw()` gives each pass its seeds. A worker calls `seed(seeds, number)` before each batch."""
    _Hooks.draw = draw
    _Hooks.seed = seed
    Pass._push_next = _push_next


def draw_seeds(loader: Any) -> Seeds:
    """Those that this loader would draw for a pass that began now."""
    return _Hooks.draw() if loader._num_workers else ()


@contextlib.contextmanager
def going_on(seeds: Seeds, skipped: int) -> Iterator[None]:
    """A pass that begins within is the rest of one."""
    _Hooks.next_pass = _Batches(seeds, skipped)
    try:
        yield
    finally:
        _Hooks.next_pass = None


def _batches_of(batches: Any) -> _Batches:
    if not hasattr(batches, _STATE):
        setattr(batches, _STATE, _Hooks.next_pass or _Batches(_Hooks.draw(), 0))
    return getattr(batches, _STATE)


def _push_next(batches: Any) -> None:
    state = _batches_of(batches)
    state.rows.pop(batches._rcvd_idx - 1, None)
    if (rows := next(batches._iter, None)) is not None:
        _send(batches, batches._sent_idx, rows)
        batches._sent_idx += 1


def _send(batches: Any, number: int, rows: Any) -> None:
    state = _batches_of(batches)
    state.rows[number] = rows
    seeds = state.seeds if batches._dataset is None else ()  # Threads share the script's generators.
    work = (seeds, state.first + number, batches._worker_fn, rows, batches._batchify_fn, batches._dataset)
    batches._data_buffer[number] = batches._worker_pool.apply_async(_load, work)


def _load(seeds: Seeds, number: int, load: Callable[..., Any], *arguments: Any) -> Any:
    if seeds and _Hooks.seed:
        _Hooks.seed(seeds, number)
    return load(*arguments)


def is_pass(thing: Any) -> bool:
    return type(thing) is Pass


def batches_taken(batches: Any) -> int:
    return batches._rcvd_idx


def sampler_pass_of(batches: Any) -> Any:
    return batches._iter


def ahead_of(batches: Any) -> tuple[Seeds, list[tuple[int, Any]]]:
    """Its seeds, and the rows of each batch that is on its way."""
    state = _batches_of(batches)
    return tuple(state.seeds), [(number, rows) for number, rows in state.rows.items() if number >= batches._rcvd_idx]


def load_ahead(batches: Any, seeds: Seeds, ahead: Sequence[tuple[int, Any]]) -> None:
    """In place of the batches that are on their way."""
    _batches_of(batches).seeds = seeds
    for number, rows in ahead:
        _send(batches, number, rows)
