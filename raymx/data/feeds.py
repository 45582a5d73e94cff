"""Turns a user's data into one of two things: rows that workers load, or batches that the driver reads."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import mxnet as mx
import numpy as np

from raymx.batch import Batch, Input, Sample, Signature, check_arrays
from raymx.data.arrays import ArraySource, Named, is_array, name_inputs, numeric, orient
from raymx.data.dataset import DatasetSource
from raymx.data.delimited import column_order
from raymx.data.ray_data import BlockRows, RayDataStream, is_ray_dataset
from raymx.data.source import Loaded, Schema, Source, class_numbers, classes_of
from raymx.data.streams import Stream
from raymx.errors import InputError
from raymx.plan.rows import derive_seed, row_order
from raymx.settings import check_choice, check_count

_SAMPLE_ROWS = 8


class RowFeed:
    """A Source with the network's names for its arrays. It goes to every worker."""

    default_bucket = None

    def __init__(
        self, source: Source, names: tuple[Named, Named], schema: Schema, batch_size: int, seed: int, shuffle: bool
    ) -> None:
        self.source = source
        self.schema = schema
        self.rows = len(source)
        self.data_names, self.label_names = map(tuple, names)
        self.batch_size = min(int(batch_size), self.rows)
        self._seed = seed
        self._shuffle = shuffle
        self.is_slow = not isinstance(source, ArraySource)
        self.batchifies = isinstance(source, DatasetSource) and source.batchify_fn is not None
        self.needs_whole_batches = isinstance(source, DatasetSource) and not source.is_row_by_row
        self._inputs: Sequence[Input] = ()
        self._order = (-1, np.arange(0))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_order": (-1, np.arange(0))}

    def sample(self) -> Sample:
        batch = self._take(np.arange(min(_SAMPLE_ROWS, self.rows)), 0)
        return Sample(self.data_names, self.label_names, batch, self.batch_size)

    def check(self, inputs: Sequence[Input]) -> None:
        """Arrays are checked whole, now; rows that are made on the workers, as they are made."""
        if isinstance(self.source, ArraySource):
            check_arrays(inputs, self.source.arrays)
        else:
            self._inputs = inputs

    def load(self, data_pass: int, start: int, stop: int) -> Batch:
        """The rows at these positions of a pass."""
        return self._take(self._order_of(data_pass)[start:stop] if self._shuffle else np.arange(start, stop), data_pass)

    def _order_of(self, data_pass: int) -> np.ndarray:
        if self._order[0] != data_pass:
            self._order = (data_pass, row_order(self.rows, self._seed, data_pass))
        return self._order[1]

    def batches(self, data_pass: int = 0) -> Iterator[Batch]:
        for start in range(0, self.rows, self.batch_size):
            yield self.load(data_pass, start, min(self.rows, start + self.batch_size))

    def _take(self, rows: np.ndarray, data_pass: int) -> Batch:
        data, labels = self.source.take(rows, derive_seed(self._seed, "pass", data_pass) if self.is_slow else 0)
        arrays = [*data, *labels[: len(self.label_names)]]
        batch = Batch(arrays, getattr(self.source, "axes", ())[: len(arrays)] or [0] * len(arrays))
        if self._inputs:
            checked = [numeric(each.name, array) for each, array in zip(self._inputs, batch.rows_first())]
            check_arrays(self._inputs, checked, rows)
        return batch


Feed = RowFeed | Stream


def checked_batches(feed: Feed, inputs: Sequence[Input], data_pass: int = 0) -> Iterator[Batch]:
    for number, batch in enumerate(feed.batches(data_pass)):
        if isinstance(feed, RayDataStream):
            batch = feed.read_here(cast(BlockRows, batch))
        if isinstance(feed, Stream):
            try:
                check_arrays(inputs, batch.rows_first())
            except InputError as error:
                feed.mark_used(batch)  # Or a generator would give it to the next `fit` too.
                raise InputError(f"in batch {number}, {error}") from None
        yield batch


def open_feed(
    data: Any,
    y: Any,
    signature: Signature,
    schema: Schema | None,
    *,
    batch_size: int,
    layout: str = "auto",
    seed: int = 0,
    shuffle: bool = False,
    labelled: bool = True,
    batchify_fn: Callable[[list[Any]], Any] | None = None,
) -> Feed:
    """`schema` is a trained model's, or None. Unless `labelled`, a table's labels are not even looked at."""
    check_count("batch_size", batch_size)
    check_choice("layout", layout, ["auto", "rowmajor", "colmajor"])
    if isinstance(data, str | bytes | os.PathLike):
        raise InputError(
            f"{data!r} is a path. Read it with raymx.data.read_csv, read_libsvm, read_idx or read_recordio."
        )
    if _is_pair(data, y, signature):
        data, y = data
    if not labelled and isinstance(data, Loaded):
        signature = dataclasses.replace(signature, labels=(), trained_on=None)
    elif not labelled and signature.trained_on:
        signature = dataclasses.replace(signature, trained_on=(signature.trained_on[0], 0))
    if isinstance(data, mx.gluon.data.Dataset) or (batchify_fn and isinstance(data, list)):
        data = DatasetSource(data, signature)
    if batchify_fn and isinstance(data, DatasetSource) and len(data):
        data = data.batched_by(batchify_fn)
    if y is not None and (isinstance(data, Source | Loaded) or _is_stream(data)):
        raise InputError(f"a {type(data).__name__} brings its own labels, so y must be left out")
    if is_ray_dataset(data):
        return RayDataStream(data, signature, schema or Schema(), batch_size, seed if shuffle else None)
    if _is_stream(data):
        return Stream(data, signature, schema or Schema())
    if isinstance(data, Source):
        _refuse_empty(len(data))
        names = name_inputs(*data.take(np.arange(1), seed), signature)
        return RowFeed(data, names, schema or Schema(), batch_size, seed, shuffle)
    source, names, schema = _open_arrays(data, y, signature, schema, layout)
    return RowFeed(source, names, schema, batch_size, seed, shuffle)


def _open_arrays(
    data: Any, y: Any, signature: Signature, trained: Schema | None, layout: str
) -> tuple[Source, tuple[Named, Named], Schema]:
    schema = trained or Schema()
    scale = None
    if isinstance(data, Loaded):
        schema = trained or data.schema
        scale = data.scale
        layout = "rowmajor"
        y = data.y
        data = data.features_for(trained) if trained else data.X
    elif hasattr(data, "columns") and layout != "colmajor":
        layout = "rowmajor"
        names = tuple(data.columns) if all(isinstance(name, str) for name in data.columns) else None
        schema = trained or Schema(features=names)
        data = data.iloc[:, order] if (order := column_order(names, schema.features)) else data
    inputs, labels = name_inputs(data, y, signature)
    if len(labels) == 1:
        ((name, array),) = labels.items()
        if array.size and isinstance(array.flat[0] if array.dtype.kind in "OU" else None, str):
            classes = schema.classes or classes_of(array.flat)
            schema = dataclasses.replace(schema, classes=classes)
            labels = {name: class_numbers(array, classes)}
    for name, array in (inputs | labels).items():
        _refuse_empty(min(array.shape, default=1), f": {name!r} has shape {array.shape}")
    inputs, labels = ({name: numeric(name, array) for name, array in named.items()} for named in (inputs, labels))
    inputs, labels = orient(inputs, labels, layout)
    return ArraySource(inputs, labels, scale), (inputs, labels), schema


def _refuse_empty(rows: int, detail: str = "") -> None:
    if not rows:
        raise InputError(f"the data are empty{detail}")


def _is_pair(data: Any, y: Any, signature: Signature) -> bool:
    """Whether this is (X, y), and not the two inputs of a network."""
    if y is not None or not isinstance(data, tuple) or len(data) != 2 or isinstance(data[0], tuple | mx.io.DataBatch):
        return False
    return not (signature.data and len(signature.data) == 2 and is_array(data[0]))


def _is_stream(data: Any) -> bool:
    if is_ray_dataset(data):
        return True
    if is_array(data) or isinstance(data, Mapping | Source | Loaded | mx.gluon.data.Dataset):
        return False
    if isinstance(data, list | tuple):
        leaf: Any = data
        depth = 0
        while isinstance(leaf, list | tuple) and leaf:
            leaf = leaf[0]
            depth = depth + 1
        # A list of arrays is a network's inputs, and nested lists of numbers are one array.
        return isinstance(leaf, Mapping | mx.io.DataBatch) or (depth > 1 and is_array(leaf) and leaf.ndim > 0)
    if not isinstance(data, Iterable):
        raise InputError(
            f"the data must be arrays, a Dataset, a source of raymx.data or batches, not a {type(data).__name__}"
        )
    return True
