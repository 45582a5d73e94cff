"""The order and the position of MXNet's iterators, and a DataLoader's batches apart from its sampler."""

import base64
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np

_ORDER = "_raymx_order"
_POSITION = "_raymx_position"
_LONGEST_REREAD_S = 30.0
_MOST_SAVED_ROWS = 1 << 22
_plain_shuffle = mx.io.NDArrayIter._shuffle_data


def _noting_shuffle(iterator: Any) -> None:
    before = order_of(iterator)
    _plain_shuffle(iterator)
    setattr(iterator, _ORDER, before[iterator.idx])


def _track_orders() -> None:
    mx.io.NDArrayIter._shuffle_data = _noting_shuffle


def track_positions() -> None:
    """From now on, NDArrayIters note their order, and C++ iterators their passes and batches."""
    _track_orders()
    reset = mx.io.MXDataIter.reset
    fetch = mx.io.MXDataIter.next

    def noting_reset(iterator: Any) -> None:
        reset(iterator)
        setattr(iterator, _POSITION, (*position_of(iterator), 0))

    def noting_next(iterator: Any) -> Any:
        *earlier, fetches = position_of(iterator)
        setattr(iterator, _POSITION, (*earlier, fetches + 1))
        return fetch(iterator)

    mx.io.MXDataIter.reset = noting_reset
    mx.io.MXDataIter.next = noting_next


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
    """Its remainder and its generator cannot be set, so its passes are read again.

    If that would take too long, it is only reset as often. The check of repeated steps then tells if that matters.
    """
    began = time.monotonic()
    fetched = 0
    owed = sum(position[:-1]) - sum(position_of(iterator))
    is_quick = True
    while len(now := position_of(iterator)) < len(position):
        if is_quick and now[-1] < position[len(now) - 1]:
            next(iterator, None)
            fetched += 1
            seconds = time.monotonic() - began
            is_quick = seconds < 1 or seconds * owed / fetched < _LONGEST_REREAD_S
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
