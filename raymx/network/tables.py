"""How a pass reads large tables, and how they get their first values."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import is_sparse
from raymx.errors import InputError
from raymx.mxnet_private.arrays import values_in_place
from raymx.plan.layout import Tensor
from raymx.protocol import Draw
from raymx.tables.array import TableArray
from raymx.tables.stripes import BOUND_VARIABLE, Stripes

Fetch = Callable[[Mapping[int, np.ndarray]], Mapping[int, np.ndarray]]  # From ids to rows, both by key.
KEEP_WHOLE = f"To keep the table whole in every process, set {BOUND_VARIABLE} above its number of values."


def fetch_from(values: Sequence[np.ndarray]) -> Fetch:
    return lambda wanted: {key: values[key][ids] for key, ids in wanted.items()}


def made_up_values(table: Tensor) -> np.ndarray:
    """For passes that only show shapes. They take no memory."""
    return np.broadcast_to(np.array(0.01, table.dtype), table.shape)


def distinct_rows(table: Tensor, arrays: Sequence[Any], *, clips: bool) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows that these ids or sparse rows name, in order; and for each array, its ids' places among them.

    MXNet `clips` the ids of a table that gets no gradient.
    """
    named = [(each.indices if is_sparse(each) else each.reshape(-1)).astype(np.int64) for each in arrays]
    ids = np.concatenate(named)
    rows, places = np.unique(ids.clip(0, table.shape[0] - 1) if clips else ids, return_inverse=True)
    for each in (*rows[:1], *rows[-1:]):
        if not 0 <= each < table.shape[0]:
            raise InputError(
                f"the data have the id {each}, but {table.name!r} has the rows 0 to {table.shape[0] - 1}. "
                "Renumber the ids, or raise the Embedding's input_dim."
            )
    return rows, np.split(places, np.cumsum([len(each) for each in named[:-1]], dtype=int))


def renumbered(array: Any, places: np.ndarray, rows: int) -> Any:
    """Ids or sparse rows that name these `places` in a table of so many `rows`."""
    if not is_sparse(array):
        return places.reshape(array.shape)
    return type(array)((array.data, places, array.indptr), (array.shape[0], rows), copy=True)


def kept_values(value: Any) -> TableArray:
    """A table's given values, on disk, where nothing that the user does to them reaches a run."""
    return TableArray.of(values_in_place(value), Stripes.of(value.shape)).on_disk()


def first_values(table: Tensor, initializer: Any, attrs: Mapping[str, Any], seed: int) -> TableArray:
    """What `initializer` would give. The servers draw it if they can. Otherwise it is made here, whole."""
    if draw := _as_draw(table, initializer, attrs.get("__init__"), seed):
        return TableArray(table.shape, np.dtype(table.dtype), Stripes.of(table.shape), draw)
    value = mx.nd.zeros(table.shape, dtype=table.dtype)
    initializer(mx.init.InitDesc(table.name, attrs), value)
    return kept_values(value)


def _as_draw(table: Tensor, initializer: Any, own: Any, seed: int) -> Draw | None:
    if type(initializer) is mx.init.Mixed:
        initializer = next((each for pattern, each in initializer.map if pattern.match(table.name)), None)
    if not isinstance(initializer, mx.init.Initializer) or not (own or table.name.endswith("weight")):
        return None
    chosen = mx.init.create(own) if own else initializer
    kind = type(chosen)
    if kind is mx.init.Uniform:
        return Draw("uniform", float(chosen.scale), seed)
    if kind is mx.init.Normal:
        return Draw("normal", float(chosen.sigma), seed)
    if kind in (mx.init.Zero, mx.init.One):
        return Draw("constant", float(kind is mx.init.One))
    if kind is mx.init.Constant and isinstance(chosen.value, Real):
        return Draw("constant", float(chosen.value))
    if kind in (mx.init.Xavier, mx.init.MSRAPrelu):
        fan_out, fan_in = table.shape
        factor = {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}.get(chosen.factor_type)
        shape = {"uniform": "uniform", "gaussian": "normal"}.get(chosen.rnd_type)
        return Draw(shape, math.sqrt(chosen.magnitude / factor), seed) if factor and shape else None
    return None
