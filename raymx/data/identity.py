"""What a checkpoint knows a run's data by. Nothing here reads all of a large data set."""

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Signature, is_sparse
from raymx.data.arrays import ArraySource, is_array, to_numpy
from raymx.data.dataset import DatasetSource
from raymx.data.feeds import Feed, RowFeed
from raymx.data.source import Source
from raymx.mxnet_private import iterators
from raymx.network.losses import as_list
from raymx.shipping import digests

_SAMPLED_ROWS = 32
_SAMPLED_BATCHES = 8


def describe(feed: Feed) -> dict[str, str]:
    """Digests of its "data" and its "labels". Of an iterator that raymx cannot look into, of its "first batch"."""
    if isinstance(feed, RowFeed):
        return _of_source(feed.source, len(feed.label_names))
    iterable = feed.iterable
    if isinstance(iterable, mx.io.NDArrayIter):
        data, labels = ([to_numpy(array) for _, array in each] for each in (iterable.data, iterable.label))
        return {"data": _in_any_order(data), "labels": _in_any_order([*labels, *data])}
    if iterators.is_plain_loader(iterable) and (found := _of_loader(iterable, len(feed.data_names))):
        return found
    if isinstance(iterable, list | tuple):
        batches = iterable[:: max(1, len(iterable) // _SAMPLED_BATCHES)]
        if arrays := [to_numpy(each) for each in as_list(list(batches)) if is_array(each) and each.ndim]:
            return {"data": _joined(arrays)}
    return {"first batch": _joined(feed.sample().batch.arrays)}


def _joined(arrays: Sequence[Any]) -> str:
    return digests.of_bytes(digests.of_rows(each).encode() for each in arrays)


def _of_loader(loader: Any, inputs: int) -> dict[str, str]:
    """Empty if its rows are no arrays of one shape until its batchify_fn has had them."""
    try:
        signature = Signature(tuple(map(str, range(inputs))), None)
        return _of_source(DatasetSource(iterators.data_set_of(loader), signature), None)
    except (ValueError, TypeError, LookupError):
        return {}


def _of_source(source: Source, label_count: int | None) -> dict[str, str]:
    if isinstance(source, ArraySource):
        arrays = source.arrays
        count = len(arrays) - (label_count or 0)
        return {"data": _joined(arrays[:count]), "labels": _joined(arrays[count:])}
    rows = np.unique(np.linspace(0, len(source) - 1, _SAMPLED_ROWS).astype(int))
    first, again = ([_joined(list(map(to_numpy, as_list(each)))) for each in source.take(rows, 0)] for _ in range(2))
    # A transform may draw from a generator that no seed reaches.
    found = {name: digest for name, digest, repeated in zip(("data", "labels"), first, again) if digest == repeated}
    if isinstance(source, DatasetSource):
        columns = [to_numpy(each) for each in iterators.arrays_behind(source.dataset)]
        found["arrays"] = _joined([each for each in columns if each.dtype.kind in "biuf"])
    return found


def _in_any_order(arrays: Sequence[Any]) -> str:
    """Each row's first values are mixed into one number, and those are sorted."""
    rows = arrays[0].shape[0]
    mixed = np.zeros(rows, np.uint64)
    for array in arrays:
        values = array.max(axis=1).toarray() if is_sparse(array) else array.reshape(rows, -1)
        step = -(-values.size // digests.MOST_VALUES)
        bits = np.ascontiguousarray(values[:, ::step], np.float32).view(np.uint32)
        factors = np.random.RandomState(0).randint(1 << 62, size=bits.shape[1] + 1).astype(np.uint64) | np.uint64(1)
        mixed = mixed * factors[0] + bits @ factors[1:]
    return digests.of_bytes([np.sort(mixed)])
