"""The order and the position of MXNet's iterators, and the batches and seeds of a DataLoader's worker processes."""

import base64
import contextlib
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private import patches

_ORDER = "_raymx_order"
_POSITION = "_raymx_position"
_MOST_SAVED_ROWS = 1 << 22
_plain_shuffle = mx.io.NDArrayIter._shuffle_data
Pass = mx.gluon.data.dataloader._MultiWorkerIter
Seeds = Sequence[int]
_STATE = "_raymx_batches"


def _noting_shuffle(iterator: Any) -> None:
    before = order_of(iterator)
    _plain_shuffle(iterator)
    setattr(iterator, _ORDER, before[iterator.idx])


@patches.once
def _track_orders() -> None:
    patches.replace(mx.io.NDArrayIter, "_shuffle_data", _noting_shuffle)


@patches.once
def track_positions() -> None:
    """From now on, NDArrayIters note their order, and C++ iterators their passes and batches."""
    _track_orders()

    def note_reset(iterator: Any) -> None:
        setattr(iterator, _POSITION, (*position_of(iterator), 0))

    def note_fetch(iterator: Any) -> None:
        *earlier, fetches = position_of(iterator)
        setattr(iterator, _POSITION, (*earlier, fetches + 1))

    patches.after(mx.io.MXDataIter, "reset", note_reset)
    patches.before(mx.io.MXDataIter, "next", note_fetch)


def order_of(iterator: Any) -> np.ndarray:
    """For each row of an NDArrayIter, its place in the arrays that it was given."""
    order = getattr(iterator, _ORDER, None)
    return iterator.idx.copy() if order is None else order  # It has been shuffled at most once, as it was made.


def shuffles_its_last_order(iterator: Any) -> bool:
    """Then the order of each pass depends on all before it."""
    return isinstance(iterator, mx.io.NDArrayIter) and bool(iterator.shuffle)


def save_order(iterator: Any) -> str:
    """As text. It is empty for any other iterator, and for one whose order would not fit in a manifest."""
    if not shuffles_its_last_order(iterator) or iterator.num_data > _MOST_SAVED_ROWS:
        return ""
    _track_orders()
    return base64.b64encode(np.array([order_of(iterator), iterator.idx], "<u4").tobytes()).decode()


def restore_order(iterator: Any, saved: str) -> None:
    order, permutation = np.frombuffer(base64.b64decode(saved), "<u4").astype(int).reshape(2, -1)
    if shuffles_its_last_order(iterator) and len(order) == iterator.num_data:
        reorder(iterator, order)
        setattr(iterator, _ORDER, order)
        iterator.idx = permutation


def reorder(iterator: Any, order: np.ndarray) -> None:
    if not np.array_equal(order, order_of(iterator)):
        places = np.argsort(order_of(iterator))[order]
        iterator.data = mx.io.utils._getdata_by_idx(iterator.data, places)
        iterator.label = mx.io.utils._getdata_by_idx(iterator.label, places)
        setattr(iterator, _ORDER, order.copy())


def position_of(iterator: Any) -> tuple[int, ...]:
    """How many fetches each pass of a C++ iterator has had."""
    return getattr(iterator, _POSITION, (0,))


def advance(iterator: Any, position: Sequence[int]) -> None:
    """Its remainder and its generator cannot be set, so its passes are read again."""
    while len(now := position_of(iterator)) < len(position):
        if now[-1] < position[len(now) - 1]:
            next(iterator, None)
        else:
            iterator.reset()
    for _ in range(position[-1] - now[-1]):
        next(iterator, None)


def sampler_of(loader: Any) -> Any:
    return loader._batch_sampler


def data_set_of(loader: Any) -> Any:
    return loader._dataset


def arrays_behind(dataset: Any) -> list[Any]:
    """Those that one of Gluon's data sets holds, before any transform."""
    parts = [getattr(dataset, name, None) for name in ("_data", "_label", "_dataset")]
    if isinstance(dataset, mx.gluon.data.ArrayDataset):
        parts = dataset._data
    inner = [array for each in parts if isinstance(each, mx.gluon.data.Dataset) for array in arrays_behind(each)]
    return inner + [each for each in parts if isinstance(each, np.ndarray | mx.nd.NDArray)]


def load(loader: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """What a DataLoader gives for these lists of rows. A copy of it would end its workers when it is freed."""
    stand_in = types.SimpleNamespace(**vars(loader) | {"_batch_sampler": batches})
    return mx.gluon.data.DataLoader._prefetch_iter(stand_in)


def make_batch(loader: Any, items: list[Any]) -> Any:
    batch = loader._batchify_fn(items)
    pinned = mx.cpu_pinned(loader._pin_device_id)
    return mx.gluon.data.dataloader._as_in_context(batch, pinned) if loader._pin_memory else batch


def has_worker_processes(loader: Any) -> bool:
    return bool(loader._num_workers)


def has_prefetched(loader: Any) -> bool:
    """Whether it has begun to load its next pass."""
    return loader._iter is not None


def is_plain_loader(thing: Any) -> bool:
    """Whether it is a DataLoader that iterates as MXNet's own does."""
    kind = type(thing)
    return issubclass(kind, mx.gluon.data.DataLoader) and kind.__iter__ is mx.gluon.data.DataLoader.__iter__


def loader_behind(generator: Any) -> Any:
    """The DataLoader whose pass this generator is, if that has not begun. Otherwise None."""
    if getattr(generator, "gi_code", None) is mx.gluon.data.DataLoader.__iter__.__code__ and generator.gi_frame:
        variables = generator.gi_frame.f_locals
        return variables["self"] if len(variables) == 1 else None
    return None


def use_for_next_pass(loader: Any, batches: Iterator[Any]) -> None:
    """Unless it has prefetched that pass already."""
    if loader._iter is None:
        loader._iter = batches


class _Batches:
    """What is known of one pass."""

    def __init__(self, seeds: Seeds, first: int) -> None:
        self.seeds = seeds
        self.first = first  # The batches before it, which a restart has skipped.
        self.rows: dict[int, Any] = {}  # Of the batches that are on their way, by number.


class _Hooks:
    """The functions that seed a DataLoader's worker processes."""

    draw: Callable[[], Seeds] = staticmethod(tuple)
    seed: Callable[[Seeds, int], None] | None = None
    next_pass: _Batches | None = None


def seed_workers(draw: Callable[[], Seeds], seed: Callable[[Seeds, int], None]) -> None:
    """`draw()` gives each pass its seeds. A worker calls `seed(seeds, number)` before each batch."""
    _Hooks.draw = draw
    _Hooks.seed = seed
    patches.replace(Pass, "_push_next", _push_next)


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
