"""Rows that are made one at a time, by code that may draw random numbers."""

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.data.source import Source
from raymx.errors import InputError
from raymx.plan.rows import derive_seed
from raymx.seeding import reseed, seeded

_TRIAL_ROWS = 16


class DatasetSource(Source):
    """A Gluon Dataset, or anything with a length whose items are (data..., label) tuples or data alone."""

    def __init__(self, dataset: Any, labels: int | None, inputs: int | None = None, *, may_draw: bool = True) -> None:
        self._dataset, self._labels, self._inputs = dataset, labels, inputs
        self._may_draw = may_draw
        self._draws_from_mxnet = may_draw and len(dataset) > 0 and self._try_for_draws()

    def __len__(self) -> int:
        return len(self._dataset)

    def _try_for_draws(self) -> bool:
        """Seeding MXNet costs more than decoding a small image, so it is done for each row only where it matters."""

        def next_draws(rows: int) -> bytes:
            with seeded(0):
                for row in range(rows):
                    self._item(row)
                draws = (mx.nd.random.uniform(shape=8), mx.nd.shuffle(mx.nd.arange(32)))  # It has two generators.
                return b"".join(each.asnumpy().tobytes() for each in draws)

        return next_draws(0) != next_draws(min(_TRIAL_ROWS, len(self)))

    def _item(self, row: int) -> list[np.ndarray]:
        item = self._dataset[row]
        fields = item if isinstance(item, tuple) else (item,)
        return [field.asnumpy() if isinstance(field, mx.nd.NDArray) else np.asarray(field) for field in fields]

    def take(self, rows: np.ndarray, seed: int) -> tuple[Any, Any]:
        items = []
        with seeded(derive_seed(seed, "rows", rows[0]) if self._may_draw else None):
            for row in rows.tolist():
                if self._may_draw:
                    reseed(derive_seed(seed, "row", row), mxnet=self._draws_from_mxnet)
                items.append(self._item(row))
        return split_fields([_stack(column, rows) for column in zip(*items)], self._inputs, self._labels)


def split_fields(fields: Sequence[Any], inputs: int | None, labels: int | None) -> tuple[list[Any], list[Any]]:
    """A tuple of arrays as (data, labels), given how many of each the network takes, where it says."""
    count = inputs or max(1, len(fields) - (1 if labels is None else labels))
    return list(fields[:count]), list(fields[count:])


def _stack(column: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    for row, field in zip(rows, column):
        if field.shape != column[0].shape:
            raise InputError(
                f"row {row} has shape {field.shape}, but row {rows[0]} has {column[0].shape}. Resize or pad them in a "
                "transform, or pass a DataLoader with a batchify_fn."
            )
    return np.stack(column)
