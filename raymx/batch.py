"""Rows on their way into a network, and what the network expects of them."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from raymx.errors import InputError

_CHECKED_AT_ONCE = 1 << 22


def is_sparse(array: Any) -> bool:
    return hasattr(array, "indptr")


class BatchShape(NamedTuple):
    """What a trace needs to know of a batch."""

    rows: int
    row_shapes: tuple[tuple[int, ...], ...]  # Each array's, without the axis of the rows.
    axes: tuple[int, ...]
    bucket: Hashable = None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(*shape[:axis], self.rows, *shape[axis:]) for shape, axis in zip(self.row_shapes, self.axes)]


class InputForm(NamedTuple):
    """A data input that a network was trained on."""

    name: str
    shape: tuple[int | None, ...]  # With None for the rows.
    dtype: str


@dataclass(frozen=True)
class Batch:
    """NumPy or SciPy CSR arrays, data first and labels last. `axes` says along which axis each has its rows."""

    arrays: Sequence[Any]
    axes: Sequence[int]
    bucket: Hashable = None

    @property
    def rows(self) -> int:
        return self.arrays[0].shape[self.axes[0]]

    @property
    def nbytes(self) -> int:
        return sum(3 * array.data.nbytes if is_sparse(array) else array.nbytes for array in self.arrays)

    def rows_first(self) -> list[Any]:
        return [np.moveaxis(array, axis, 0) if axis else array for array, axis in zip(self.arrays, self.axes)]

    @property
    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape[:axis] + array.shape[axis + 1 :] for array, axis in zip(self.arrays, self.axes))

    @property
    def shape(self) -> BatchShape:
        return BatchShape(self.rows, self.row_shapes, tuple(self.axes), self.bucket)

    def pick(self, rows: slice | np.ndarray) -> "Batch":
        arrays = [
            array[(slice(None),) * axis + (rows,) if axis else rows] for array, axis in zip(self.arrays, self.axes)
        ]
        return Batch(arrays, self.axes, self.bucket)


@dataclass(frozen=True)
class Input:
    """A data or label input of a network."""

    name: str
    dtype: str
    is_label: bool = False
    sparse: bool = False
    classes: int | None = None  # For a label that names a class.
    ignored: float | None = None  # The label that stands for "no class".
    mask: int | None = None  # The place of the input whose zeros say which of these labels are not used.
    is_squeezed: bool = False  # A label that comes with a last axis of length 1, which the network does not want.

    def cast(self, array: Any) -> Any:
        """The array with this input's storage. Its dtype is left to whoever copies it next."""
        array = array[..., 0] if self.is_squeezed else array
        if is_sparse(array) == self.sparse:
            return array
        return import_module("scipy.sparse").csr_matrix(array) if self.sparse else array.toarray()

    def check(self, array: Any, rows: Sequence[int] | np.ndarray | None = None) -> None:
        """Refuse values that would spoil training silently. `rows` numbers the array's rows, for the message."""
        if is_sparse(array):
            self._check_values(array.data, lambda at: np.searchsorted(array.indptr, at, side="right") - 1, rows)
            return
        width = max(1, array.size // max(1, len(array)))
        stride = max(1, _CHECKED_AT_ONCE // width)
        for first in range(0, len(array), stride):
            self._check_values(array[first : first + stride], lambda at, first=first: first + at // width, rows)

    def _check_values(self, values: np.ndarray, row_of: Any, rows: Sequence[int] | np.ndarray | None) -> None:
        for bad, problem in self._faults(values):
            if bad.any():
                at = int(bad.argmax())
                row = row_of(at) if rows is None else rows[row_of(at)]
                raise InputError(f"input {self.name!r} has {values.flat[at]} in row {row}: {problem}")

    def _faults(self, values: np.ndarray) -> Any:
        held = np.dtype(self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            if values.dtype.kind == "f":
                cast = values.astype(held, copy=False) if held.kind == "f" else values
                yield ~np.isfinite(cast), f"it is not a finite {held}. Fill in such values, or drop their rows."
            if (values.dtype.kind in "iu" or held.kind in "iu") and not np.can_cast(values.dtype, held):
                yield (
                    values.astype(held).astype(values.dtype) != values,
                    f"{held} cannot hold it exactly. Declare the input with a wider dtype, as in "
                    f"mx.sym.var({self.name!r}, dtype='int64'), or pass floats if rounding does no harm.",
                )
        if self.classes is not None:
            bad = (values < 0) | (values >= self.classes) | (values != np.floor(values))
            yield (
                bad if self.ignored is None else bad & (values != self.ignored),
                f"the network has {self.classes} classes, so labels are whole numbers from 0 to {self.classes - 1}.",
            )


def check_arrays(inputs: Sequence[Input], arrays: Sequence[Any], rows: np.ndarray | None = None) -> None:
    """`Input.check` for each array. All have their rows first."""
    for each, array in zip(inputs, arrays):
        if each.mask is not None and (is_used := used_labels(array, arrays[each.mask])) is not None:
            array = np.where(is_used | ~np.isfinite(array), array, 0)
        each.check(array, rows)


def used_labels(labels: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """Where a Gluon loss's sample_weight is not 0, in the shape of its labels. None if it does not fit them."""
    shapes = [weights.shape]
    if weights.ndim == labels.ndim + 1:  # It has the axis of the classes, or of a regression's one output.
        shapes = [weights.squeeze(axis).shape for axis in range(labels.ndim, 0, -1) if weights.shape[axis] == 1]
    for shape in shapes:
        with contextlib.suppress(ValueError):
            return np.broadcast_to(weights.reshape(shape) != 0, labels.shape)
    return None


@dataclass(frozen=True)
class Signature:
    """The names that a network has for its inputs. None: it takes as many as it is given, in order."""

    data: tuple[str, ...] | None
    labels: tuple[str, ...] | None
    has_loss: bool = True  # False for a Block that is its own loss, whose batches need have no label.
    usual_labels: int | None = None  # How many the loss function takes, if it says.
    most_data: int | None = None  # How many inputs the Block takes, if it says.
    # Outside training, a Block may take other inputs, and its metrics other labels. These are the counts in training.
    trained_on: tuple[int, int] | None = None

    def count_data(self, fields: int) -> int:
        """How many of a tuple's arrays are data. The rest are labels."""
        if self.trained_on:
            data, had_labels = self.trained_on
            return data if fields >= data + bool(had_labels) else max(1, fields - 1)
        if self.data:
            return len(self.data)
        labels = len(self.labels) if self.labels is not None else self.usual_labels
        count = max(1, fields - (int(self.has_loss) if labels is None else labels))
        return min(count, self.most_data or count) if self.has_loss else count


@dataclass(frozen=True)
class Sample:
    """A few rows of some data, from which a network learns its shapes."""

    data_names: tuple[str, ...]
    label_names: tuple[str, ...]
    batch: Batch
    batch_size: int  # Of the batches to come.
    default_shapes: tuple[tuple[int, ...], ...] | None = None  # Of an iterator's default bucket.
    keeps_integers: bool = False  # Whether a Block is given them as they are, and not as floats.

    @property
    def names(self) -> tuple[str, ...]:
        return self.data_names + self.label_names

    @property
    def batch_shape(self) -> BatchShape:
        return self.batch.shape._replace(rows=self.batch_size)

    def shapes(self, rows: int) -> list[tuple[int, ...]]:
        return self.batch.shape._replace(rows=rows).shapes
