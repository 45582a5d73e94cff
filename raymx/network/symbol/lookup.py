"""A Symbol's row-sparse weights: finding them, and cutting them down to the rows that one slice uses."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.batch import Input
from raymx.mxnet_private.arrays import HOST, Staged, rows_of, to_ndarray
from raymx.mxnet_private.library import filtered_stderr
from raymx.network.graph import SQUARE_SUM, Graph, Node, attribute, flag, is_random
from raymx.network.tables import distinct_rows, renumbered
from raymx.plan.gradients import Rows
from raymx.plan.layout import Tensor
from raymx.tables.stripes import is_large

EMBEDDINGS = ("Embedding", "_contrib_SparseEmbedding")
_LEAST_SPARSE_ROWS = 256
Shapes = dict[str, tuple[int, ...]]


class Use(NamedTuple):
    """An operator that reads some rows of a table: an embedding, or a product with sparse rows."""

    node: int
    is_product: bool
    source: str | None  # The input that names the rows. None if the graph computes them from its inputs.
    is_squared: bool = False  # The product is with the squares of that input.


def uses_of(graph: Graph, table: str, inputs: Mapping[str, bool]) -> list[Use] | None:
    """None if the graph needs the table whole. `inputs` says of each input whether it is sparse."""
    places = {at for at, node in enumerate(graph.nodes) if node["op"] == "null" and node["name"] == table}
    norms = {at for at, node in enumerate(graph.nodes) if _is_norm_of_rows(node) and node["inputs"][0][0] in places}
    places |= norms
    if any(entry[0] in places for entry in graph.outputs):
        return None
    uses = []
    for at, node in enumerate(graph.nodes):
        is_read = [entry[0] in places for entry in node["inputs"]]
        if any(is_read) and at not in norms:
            if is_read != [False, True] or not (use := _use_at(graph, at, inputs)):
                return None
            uses.append(use)
    return uses


def _is_norm_of_rows(node: Node) -> bool:
    """As a factorization machine takes it."""
    is_by_row = attribute(node, "axis").strip("(,)") == "1" and not flag(node, "exclude")
    return node["op"] == SQUARE_SUM and is_by_row and flag(node, "keepdims")


def _use_at(graph: Graph, at: int, inputs: Mapping[str, bool]) -> Use | None:
    node = graph.nodes[at]
    first = graph.nodes[node["inputs"][0][0]]
    if node["op"] in EMBEDDINGS and _follows_from(graph, node["inputs"][0][0], inputs):
        return Use(at, False, first["name"] if first["op"] == "null" else None)
    if node["op"] != "dot" or flag(node, "transpose_a") or flag(node, "transpose_b"):
        return None
    source = graph.nodes[first["inputs"][0][0]] if first["op"] == "square" else first
    is_sparse = source["op"] == "null" and inputs.get(source["name"])
    return Use(at, True, source["name"], is_squared=source is not first) if is_sparse else None


def _follows_from(graph: Graph, at: int, inputs: Mapping[str, bool]) -> bool:
    """Whether a node's value can be had from the dense inputs alone, before the pass."""
    nodes = [graph.nodes[each] for each in graph.ancestors(at)]
    is_fixed = not any(is_random(node["op"]) or node["op"] == "Custom" or "subgraphs" in node for node in nodes)
    return is_fixed and all(inputs.get(node["name"]) is False for node in nodes if node["op"] == "null")


def has_sparse_gradient(graph: Graph, uses: Sequence[Use]) -> bool:
    nodes = [graph.nodes[use.node] for use in uses]
    return bool(nodes) and all(node["op"] != "Embedding" or flag(node, "sparse_grad") for node in nodes)


def sparse_capacity(array: Any) -> int:
    """Room for the columns that sparse rows use. It comes in few sizes, since each needs an executor."""
    return max(_LEAST_SPARSE_ROWS, 4 ** math.ceil(math.log(max(1, array.nnz), 4)))


def redirect(graph: Graph, table: str, uses: Sequence[Use], rows: int) -> list[str]:
    """Gives the table `rows` rows, and each use a new variable for its renumbered ids. Returns their names."""
    names = []
    for use in uses:
        node = graph.nodes[use.node]
        names.append(f"raymx_ids{use.node}")
        storage = {"__storage_type__": 2} if use.is_product else {}  # MXNet's code for CSR.
        node["inputs"][0] = graph.add_variable(names[-1], **storage)
        if attribute(node, "input_dim"):
            node["attrs"]["input_dim"] = str(rows)
    for node in graph.variables():
        if node["name"] == table:
            node.get("attrs", {}).pop("__shape__", None)
    return names


def _reader(graph: Graph, use: Use, inputs: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Any]:
    """Returns a function from a batch's inputs to the ids, or the sparse rows, that this use is given."""
    if use.is_squared:
        return lambda given: given[use.source or ""].power(2)
    if use.source:
        return operator.itemgetter(use.source)
    symbol = graph.part(graph.nodes[use.node]["inputs"][0])
    slots = {name: Staged(np.zeros_like(inputs[name]), HOST) for name in symbol.list_arguments()}
    executor = symbol.bind(HOST, {name: slot.nd for name, slot in slots.items()}, grad_req="null")

    def read(given: Mapping[str, Any]) -> np.ndarray:
        for name, slot in slots.items():
            np.copyto(slot.host, given[name])
        return executor.forward()[0].asnumpy()

    return read


class Lookup:
    """One table, for one executor. `inputs` are a batch's, by name, as the network takes them."""

    def __init__(self, graph: Graph, table: Tensor, uses: Sequence[Use], inputs: Mapping[str, Any], ctx: Any) -> None:
        self.table = table
        self._uses = uses
        self._readers = [_reader(graph, use, inputs) for use in uses]
        self._samples = [read(inputs) for read in self._readers]
        sizes = (sparse_capacity(each) if use.is_product else each.size for use, each in zip(uses, self._samples))
        self.capacity = min(table.shape[0], sum(sizes))
        self._ctx = ctx
        self._ids = np.empty(0, np.int64)  # Of the rows that the small table holds.
        self._slots: list[Any] = []
        self._small = Staged(np.zeros((self.capacity, *table.shape[1:]), table.dtype), ctx)
        self.gradient = mx.nd.sparse.zeros("row_sparse", self._small.host.shape, ctx, dtype=table.dtype)

    def cut(self, graph: Graph) -> dict[str, Any]:
        """Changes the graph. Returns the arrays to bind, by name."""
        arrays = {self.table.name: self._small.nd}
        names = redirect(graph, self.table.name, self._uses, self.capacity)
        for name, use, sample in zip(names, self._uses, self._samples):
            if use.is_product:
                arrays[name] = mx.nd.sparse.zeros("csr", (sample.shape[0], self.capacity), self._ctx, self.table.dtype)
                self._slots.append(arrays[name])
            else:
                self._slots.append(Staged(np.zeros(sample.shape, np.int64), self._ctx))
                arrays[name] = self._slots[-1].nd
        self._samples = []
        return arrays

    def renumber(self, inputs: Mapping[str, Any], *, clips: bool) -> np.ndarray:
        """Loads the places of a batch's rows in the small table. Returns their ids, for `fill`."""
        given = [read(inputs) for read in self._readers]
        self._ids, places = distinct_rows(self.table, given, clips=clips)
        for use, slot, array, own in zip(self._uses, self._slots, given, places):
            if use.is_product:
                to_ndarray(renumbered(array, own, self.capacity), self.table.dtype).copyto(slot)
            else:
                np.copyto(slot.host, renumbered(array, own, self.capacity))
                slot.upload()
        return self._ids

    def fill(self, rows: np.ndarray) -> None:
        self._small.host[: len(rows)] = rows
        self._small.upload()

    def rows(self, dtype: str) -> Rows:
        """The gradient, under the ids of the whole table."""
        places, values = rows_of(self.gradient)
        return Rows(self._ids[places], values.astype(dtype, copy=False))


def find_tables(graph: Graph, parameters: list[str], inputs: list[Input], shapes: Shapes) -> dict[str, list[Use]]:
    """The large parameters that the graph only looks rows up in, and whose gradient is row-sparse."""
    large = [name for name in parameters if is_large(shapes[name])] if graph.may_be_sparse() else []
    uses = {name: uses_of(graph, name, {each.name: each.sparse for each in inputs}) for name in large}
    return {name: found for name, found in uses.items() if found and has_sparse_gradient(graph, found)}


def sparse_gradients(
    symbol: Any,
    parameters: list[str],
    inputs: list[Input],
    shapes: Shapes,
    trained: list[str],
    tables: Mapping[str, list[Use]],
) -> set[str]:
    """Only an executor tells which gradients are row-sparse. It gets one row of each table."""
    graph = Graph(symbol)
    graph.store_densely(parameters)
    storage = {each.name: each.sparse for each in inputs}
    squared = [name for name in trained if SQUARE_SUM in graph.readers(name) and uses_of(graph, name, storage)]
    shapes = dict(shapes)
    inputs = list(inputs)
    dtypes = {each.name: each.dtype for each in inputs}
    for table, uses in tables.items():
        given = [_shape_of(graph.part(graph.nodes[use.node]["inputs"][0]), shapes) for use in uses]
        shapes[table] = (1, *shapes[table][1:])
        for name, use, shape in zip(redirect(graph, table, uses, 1), uses, given):
            shapes[name] = (shape[0], 1) if use.is_product else shape
            inputs.append(Input(name, dtypes.get(use.source or "", "float32"), sparse=use.is_product))
    graph.square_densely()
    arguments = graph.symbol().list_arguments()
    used = [each for each in inputs if each.name in arguments]
    with filtered_stderr():
        executor = graph.symbol().simple_bind(
            mx.cpu(),
            grad_req=dict.fromkeys(trained, "write"),
            type_dict={each.name: each.dtype for each in used},
            stype_dict=dict.fromkeys(arguments, "default") | {each.name: "csr" for each in used if each.sparse},
            **{name: shapes[name] for name in arguments if name in shapes},
        )
    return {name for name in trained if executor.grad_dict[name].stype == "row_sparse" or name in squared}


def _shape_of(symbol: Any, shapes: Shapes) -> tuple[int, ...]:
    return symbol.infer_shape(**{name: shapes[name] for name in symbol.list_arguments()})[1][0]
