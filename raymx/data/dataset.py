"""Rows that are made one at a time, by code that may draw random numbers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Batch, Signature
from raymx.data.source import Source
from raymx.errors import InputError, gist
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network.losses import as_list
from raymx.plan.rows import derive_seed
from raymx.seeding import reseed, seeded

_TRIAL_ROWS = 16
_ONE_LABEL = Signature(None, None)


class DatasetSource(Source):
    """A Gluon Dataset, or anything with a length whose items are (data..., label) tuples or data alone."""

    def __init__(self, dataset: Any, signature: Signature = _ONE_LABEL, *, may_draw: bool = True) -> None:
        self.batchify_fn: Callable[[list[Any]], Any] | None = None
        self.axes: Sequence[int] = ()  # Where each array of a batchify_fn has its rows.
        self.is_row_by_row = True  # Whether the batches of some rows are parts of the batch of all.
        self.dataset = dataset
        self._signature = signature
        self._mode = NumpyMode.current()
        self._may_draw = may_draw
        self._draws_from_mxnet = may_draw and len(dataset) > 0 and self._try_for_draws()

    def __len__(self) -> int:
        return len(self.dataset)

    def _try_for_draws(self) -> bool:
        """Seeding MXNet costs more than decoding a small image, so it is done for each row only where it matters."""

        def next_draws(rows: int) -> bytes:
            with seeded(0):
                for row in range(rows):
                    self.dataset[row]
                draws = (mx.nd.random.uniform(shape=8), mx.nd.shuffle(mx.nd.arange(32)))  # It has two generators.
                return b"".join(each.asnumpy().tobytes() for each in draws)

        return next_draws(0) != next_draws(min(_TRIAL_ROWS, len(self)))

    def batched_by(self, batchify_fn: Callable[[list[Any]], Any]) -> "DatasetSource":
        """The same rows, made into batches as a DataLoader with this function would."""
        source = copy.copy(self)
        source.batchify_fn = batchify_fn
        source._may_draw = True
        two, three = (source._arrays(np.zeros(rows, int), 0) for rows in (2, 3))
        source.axes = [_row_axis(*pair) for pair in zip(two, three)]
        rows = np.linspace(0, len(self) - 1, min(len(self), _TRIAL_ROWS // 2)).astype(int)
        whole = Batch(source._arrays(rows, 0), source.axes)
        for some in (slice(0, 1), slice(1, None))[: len(rows)]:
            source.is_row_by_row &= all(map(np.array_equal, whole.pick(some).arrays, source._arrays(rows[some], 0)))
        return source

    def take(self, rows: np.ndarray, seed: int) -> tuple[Any, Any]:
        arrays = self._arrays(rows, seed)
        count = self._signature.count_data(len(arrays))
        return arrays[:count], arrays[count:]

    def _arrays(self, rows: np.ndarray, seed: int) -> list[np.ndarray]:
        items = []
        with self._mode.active(), seeded(derive_seed(seed, "rows", rows[0]) if self._may_draw else None):
            for row in rows.tolist():
                if self._may_draw:
                    reseed(derive_seed(seed, "row", row), mxnet=self._draws_from_mxnet)
                items.append(self.dataset[row] if self.batchify_fn else _fields(self.dataset[row]))
            if self.batchify_fn is None:
                return [_stack(column, rows) for column in zip(*items)]
            try:
                return list(map(_to_numpy, as_list(self.batchify_fn(items))))
            except (ValueError, TypeError, AssertionError, mx.MXNetError) as error:
                raise InputError(f"batchify_fn fails on the rows {rows[:8].tolist()}: {gist(error)}") from error


def _to_numpy(field: Any) -> np.ndarray:
    return field.asnumpy() if isinstance(field, mx.nd.NDArray) else np.asarray(field)


def _fields(item: Any) -> list[np.ndarray]:
    return list(map(_to_numpy, item if isinstance(item, tuple) else (item,)))


def _row_axis(two: np.ndarray, three: np.ndarray) -> int:
    axes = [axis for axis, lengths in enumerate(zip(two.shape, three.shape)) if lengths == (2, 3)]
    if len(axes) != 1:
        raise InputError(
            f"batchify_fn must give arrays that each have one axis of rows, but one has shape {two.shape} for 2 rows "
            f"and {three.shape} for 3."
        )
    return axes[0]


def _stack(column: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    for row, field in zip(rows, column):
        if field.shape != column[0].shape:
            raise InputError(
                f"row {row} has shape {field.shape}, but row {rows[0]} has {column[0].shape}. Resize them in a "
                "transform, or pad them in a batchify_fn."
            )
    return np.stack(column)
