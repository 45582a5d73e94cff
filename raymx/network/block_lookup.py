"""A Block's large tables. Its code gets stand-ins, and each operator that looks rows up in one gets just those rows."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from raymx.errors import InputError
from raymx.mxnet_private import internals
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.stand_in import StandIn, replace_cached_op
from raymx.network import interception
from raymx.network.attributes import layers_of
from raymx.network.cut_graph import CutGraph
from raymx.network.lookup import EMBEDDINGS
from raymx.network.tables import KEEP_WHOLE, Fetch, distinct_rows, renumbered
from raymx.plan.gradients import Rows, add_rows
from raymx.plan.layout import Tensor


class NeedsWholeTable(InputError):
    """It reaches the user only from a worker, where the Block has done what it did not in its trial."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the Block uses {name!r} for more than looking up rows, unlike in its first pass. {KEEP_WHOLE}"
        )
        self.name = name


class BlockLookups:
    def __init__(self, tables: Mapping[int, Tensor], fetch: Fetch, ctx: Any, *, is_training: bool) -> None:
        """Outside training, code that needs a whole table gets it."""
        self._tables = tables
        self._fetch = fetch
        self._ctx = ctx
        self._is_training = is_training
        self._wholes: dict[int, Any] = {}
        self._looked_up: list[tuple[int, np.ndarray, Any, Any]] = []  # Key, ids, rows and their gradient.

    def install(self, owners: Sequence[Any], parameters: Mapping[str, Any]) -> None:
        """Gives the tables' Parameters their stand-ins. `owners` are the Block and its loss."""
        for key, table in self._tables.items():
            stand_in = StandIn(key, table.shape, table.dtype, self._ctx, self._whole)
            internals.adopt(parameters[table.name], stand_in)
        for layer in layers_of(*owners):
            if self._tables and isinstance(layer, mx.gluon.HybridBlock):
                replace_cached_op(layer, partial(CutGraph, self._look_up))

    def _whole(self, key: int) -> Any:
        table = self._tables[key]
        if self._is_training:
            raise NeedsWholeTable(table.name)
        if key not in self._wholes:
            self._wholes[key] = to_ndarray(self._fetch({key: np.arange(table.shape[0])})[key], ctx=self._ctx)
        return self._wholes[key]

    def begin_pass(self) -> None:
        self._looked_up = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with interception.substituting(self._substitute if self._tables else None):
            yield

    def _substitute(self, op: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Any]:
        if len(inputs) != 2 or not isinstance(inputs[1], StandIn):
            return inputs
        given, table = inputs
        is_transposed = any(str(attrs.get(name)) in ("True", "1") for name in ("transpose_a", "transpose_b"))
        is_product = op == "dot" and given.stype == "csr" and given.shape[1] == table.shape[0] and not is_transposed
        if not is_product and op not in EMBEDDINGS:
            return inputs
        (places,), rows = self._look_up(table.key, [given])
        if not is_product:
            attrs["input_dim"] = len(rows)
        return [places, rows]

    def _look_up(self, key: int, given: Sequence[Any]) -> tuple[list[Any], Any]:
        """The small table comes in few sizes, since a hybridized graph needs a copy for each."""
        table = self._tables[key]
        is_trained = table.kind == "sparse" and not table.is_frozen and self._is_training and mx.autograd.is_recording()
        with mx.autograd.pause():
            arrays = [each.asscipy() if each.stype == "csr" else each.asnumpy() for each in given]
            distinct, places = distinct_rows(table, arrays, clips=not is_trained)
            values = np.zeros((1 << len(distinct).bit_length(), *table.shape[1:]), table.dtype)
            values[: len(distinct)] = self._fetch({key: distinct})[key]
            rows = to_ndarray(values, ctx=self._ctx)
            if is_trained:
                gradient = mx.nd.sparse.zeros("row_sparse", rows.shape, self._ctx, dtype=table.dtype)
                mx.autograd.mark_variables([rows], [gradient])
                self._looked_up.append((key, distinct, rows, gradient))
            return [to_ndarray(renumbered(*each, len(values)), ctx=self._ctx) for each in zip(arrays, places)], rows

    def gradients(self, dtype: str, scale: float) -> dict[int, Rows]:
        """After the backward pass, by key. A table that it did not reach is left out."""
        gradients: dict[int, Rows] = {}
        for key, ids, rows, gradient in self._looked_up:
            if internals.take_freshness(rows):
                places, values = internals.rows_of(gradient)
                found = Rows(ids[places], values.astype(dtype, copy=False) * scale)
                gradients[key] = add_rows(gradients[key], found) if key in gradients else found
        self._looked_up = []
        return gradients
