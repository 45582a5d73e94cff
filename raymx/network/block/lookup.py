"""A Block's large tables. Its code gets stand-ins, and each operator that looks rows up in one gets just those rows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from raymx.errors import InputError
from raymx.mxnet_private import gluon_parameters
from raymx.mxnet_private.arrays import rows_of, to_ndarray
from raymx.mxnet_private.shape_only import StandIn, replace_cached_op
from raymx.network import interception
from raymx.network.attributes import layers_of
from raymx.network.graph import Graph
from raymx.network.operators import setting
from raymx.network.symbol.lookup import EMBEDDINGS, Use, redirect, uses_of
from raymx.network.tables import KEEP_WHOLE, Fetch, distinct_rows, renumbered
from raymx.plan.gradients import Rows, add_rows
from raymx.plan.layout import Tensor

# Takes a table's key, and the ids or sparse rows of each use. Returns those renumbered, and the small table.
LookUp = Callable[[int, Sequence[Any]], tuple[list[Any], Any]]


class _Part:
    """A Symbol that is called with arrays by name."""

    def __init__(self, symbol: Any) -> None:
        self._names = symbol.list_inputs()
        self._operator = mx.nd.CachedOp(symbol)

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        return self._operator(*(arrays[name] for name in self._names))


class CutGraph:
    """A hybridized Block's graph, run on just the rows of its tables that a call uses.

    It takes the place of the `plain` CachedOp, which still runs a graph that needs its tables whole.
    """

    def __init__(self, look_up: LookUp, symbol: Any, plain: Any) -> None:
        self._look_up = look_up
        self._symbol = symbol
        self._plain = plain
        self._names = symbol.list_inputs()
        self._uses: dict[str, list[Use]] | None = None  # By table, from the first call on.
        self._readers: dict[Use, _Part] = {}
        self._graphs: dict[tuple[int, ...], tuple[_Part, list[str]]] = {}  # By the rows of the small tables.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def _study(self, arrays: Mapping[str, Any]) -> dict[str, list[Use]]:
        graph = Graph(self._symbol)
        tables = [name for name, array in arrays.items() if isinstance(array, StandIn)]
        inputs = {name: arrays[name].stype == "csr" for name in self._symbol.list_arguments() if name not in tables}
        found = {name: uses for name in tables if (uses := uses_of(graph, name, inputs))}
        for use in (use for uses in found.values() for use in uses if use.is_squared or not use.source):
            self._readers[use] = _Part(graph.part(graph.nodes[use.node]["inputs"][0]))
        return found

    def __call__(self, *given: Any) -> Any:
        arrays = dict(zip(self._names, given))
        if self._uses is None:
            self._uses = self._study(arrays)
        if not self._uses:
            return self._plain(*given)
        renumbered = []
        for table, uses in self._uses.items():
            with mx.autograd.pause(mx.autograd.is_training()):
                ids = [self._readers[use](arrays) if use in self._readers else arrays[use.source or ""] for use in uses]
            places, arrays[table] = self._look_up(arrays[table].key, ids)
            renumbered += places
        sizes = tuple(len(arrays[table]) for table in self._uses)
        if sizes not in self._graphs:
            graph = Graph(self._symbol)
            names = [name for each, rows in zip(self._uses.items(), sizes) for name in redirect(graph, *each, rows)]
            self._graphs[sizes] = (_Part(graph.symbol()), names)
        run, names = self._graphs[sizes]
        return run(arrays | dict(zip(names, renumbered)))


class NeedsWholeTable(InputError):
    """A Block has used a table otherwise than to look rows up.

    It reaches the user only from a worker, where the Block has done what it did not in its trial.
    """

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the Block uses {name!r} for more than looking up rows, unlike in its first pass. {KEEP_WHOLE}"
        )
        self.name = name


class BlockLookups:
    """Gives each lookup in a Block's pass the rows that it uses, and collects their gradients."""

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
            gluon_parameters.adopt(parameters[table.name], stand_in)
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
        is_transposed = setting(attrs, "transpose_a") or setting(attrs, "transpose_b")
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
            if gluon_parameters.take_freshness(rows):
                places, values = rows_of(gradient)
                found = Rows(ids[places], values.astype(dtype, copy=False) * scale)
                gradients[key] = add_rows(gradients[key], found) if key in gradients else found
        self._looked_up = []
        return gradients
