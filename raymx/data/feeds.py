"""Turns a user's data into one of two things: rows that workers load, or batches that the driver reads."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Batch, Input, Sample, Signature
from raymx.data.arrays import ArraySource, Named, is_array, name_inputs, numeric, orient
from raymx.data.dataset import DatasetSource
from raymx.data.source import Loaded, Schema, Source
from raymx.data.streams import RayDataStream, Stream, is_ray_dataset
from raymx.data.table import column_order
from raymx.errors import InputError, suggest
from raymx.plan.rows import derive_seed, row_order
from raymx.settings import check_choice, check_count

_SAMPLE_ROWS = 8


class RowFeed:
    """A Source with the network's names for its arrays. It goes to every worker."""

    default_bucket = None

    def __init__(
        self, source: Source, names: tuple[Named, Named], schema: Schema, batch_size: int, seed: int, shuffle: bool
    ) -> None:
        self.source, self.schema, self.rows = source, schema, len(source)
        self.data_names, self.label_names = map(tuple, names)
        self.batch_size = min(int(batch_size), self.rows)
        self._seed, self._shuffle = seed, shuffle
        self.is_slow = not isinstance(source, ArraySource)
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
            for each, array in zip(inputs, self.source.arrays):
                each.check(array)
        else:
            self._inputs = inputs

    def load(self, lap: int, start: int, stop: int) -> Batch:
        """The rows at these positions of a pass."""
        if not self._shuffle:
            return self._take(np.arange(start, stop), lap)
        if self._order[0] != lap:
            self._order = (lap, row_order(self.rows, self._seed, lap))
        return self._take(self._order[1][start:stop], lap)

    def batches(self, lap: int = 0) -> Iterator[Batch]:
        for start in range(0, self.rows, self.batch_size):
            yield self.load(lap, start, min(self.rows, start + self.batch_size))

    def _take(self, rows: np.ndarray, lap: int) -> Batch:
        data, labels = self.source.take(rows, derive_seed(self._seed, "pass", lap) if self.is_slow else 0)
        arrays = [*data, *labels[: len(self.label_names)]]
        for each, array in zip(self._inputs, arrays):
            each.check(numeric(each.name, array), rows)
        return Batch(arrays, [0] * len(arrays))


Feed = RowFeed | Stream


def checked_batches(feed: Feed, inputs: Sequence[Input], lap: int = 0) -> Iterator[Batch]:
    for number, batch in enumerate(feed.batches(lap)):
        for each, array, axis in zip(inputs if isinstance(feed, Stream) else (), batch.arrays, batch.axes):
            try:
                each.check(np.moveaxis(array, axis, 0) if axis else array)
            except InputError as error:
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
        signature = dataclasses.replace(signature, labels=())
    if isinstance(data, mx.gluon.data.Dataset):
        labels = len(signature.labels) if signature.labels else None if signature.has_loss else 0
        data = DatasetSource(data, labels, len(signature.data) if signature.data else None)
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
    schema, scale = trained or Schema(), None
    if isinstance(data, Loaded):
        schema, scale, layout = trained or data.schema, data.scale, "rowmajor"
        data, y = data.features_for(trained) if trained else data.X, data.y
    elif hasattr(data, "columns") and layout != "colmajor":
        layout, names = "rowmajor", tuple(data.columns) if all(isinstance(name, str) for name in data.columns) else None
        schema = trained or Schema(features=names)
        data = data.iloc[:, order] if (order := column_order(names, schema.features)) else data
    inputs, labels = name_inputs(data, y, signature)
    if len(labels) == 1:
        ((name, array),) = labels.items()
        if array.size and isinstance(array.flat[0] if array.dtype.kind in "OU" else None, str):
            classes = schema.classes or tuple(sorted({str(each) for each in array.flat}))
            schema, labels = dataclasses.replace(schema, classes=classes), {name: _class_numbers(array, classes)}
    for name, array in (inputs | labels).items():
        _refuse_empty(min(array.shape, default=1), f": {name!r} has shape {array.shape}")
    inputs, labels = ({name: numeric(name, array) for name, array in named.items()} for named in (inputs, labels))
    inputs, labels = orient(inputs, labels, layout)
    return ArraySource(inputs, labels, scale), (inputs, labels), schema


def _class_numbers(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    for row, label in enumerate(labels.flat):
        if not isinstance(label, str) or label not in numbers:
            raise InputError(f"the label {label!r} of row {row} is not one of the classes. {suggest(label, classes)}")
    return np.array([numbers[label] for label in labels.flat], np.int32)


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
            leaf, depth = leaf[0], depth + 1
        # A list of arrays is a network's inputs, and nested lists of numbers are one array.
        return isinstance(leaf, Mapping | mx.io.DataBatch) or (depth > 1 and is_array(leaf) and leaf.ndim > 0)
    if not isinstance(data, Iterable):
        raise InputError(
            f"the data must be arrays, a Dataset, a source of raymx.data or batches, not a {type(data).__name__}"
        )
    return True
