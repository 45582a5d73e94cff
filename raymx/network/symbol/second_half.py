"""A Symbol whose loss needs the whole batch, as two graphs: one for each slice, and one for their joined arrays."""

from collections.abc import Collection, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private.arrays import to_ndarray
from raymx.network.graph import Graph
from raymx.protocol import Entry


def _resolve(graph: Graph, entries: Sequence[Entry]) -> list[list[int]]:
    variables = {node["name"]: at for at, node in enumerate(graph.nodes) if node["op"] == "null"}
    return [[variables[each], 0, 0] if isinstance(each, str) else [*each, 0] for each in entries]


def keep_first_half(graph: Graph, entries: Sequence[Entry], trained: Collection[str]) -> None:
    """Makes these entries the graph's outputs."""
    graph.outputs[:] = [
        graph.add("_copy" if graph.depends_on(entry[0], trained) else "BlockGrad", entry)
        for entry in _resolve(graph, entries)
    ]


class SecondHalf:
    """An executor for the rest of the graph, which takes those entries as its inputs."""

    def __init__(
        self, graph: Graph, entries: Sequence[Entry], trained: Collection[str], arrays: Sequence[np.ndarray], ctx: Any
    ) -> None:
        joined = _resolve(graph, entries)
        self._names = [f"raymx_joined{place}" for place in range(len(joined))]
        needs_gradient = [graph.depends_on(entry[0], trained) for entry in joined]
        variables = {(entry[0], entry[1]): graph.add_variable(name) for entry, name in zip(joined, self._names)}
        for inputs in [graph.outputs, *(node["inputs"] for node in graph.nodes)]:
            inputs[:] = [variables.get((entry[0], entry[1]), entry) for entry in inputs]
        graph.block_other_outputs()
        self.may_draw = graph.may_draw()
        self._inputs = {name: to_ndarray(array, ctx=ctx) for name, array in zip(self._names, arrays)}
        self._gradients = {
            name: mx.nd.zeros_like(self._inputs[name])
            for name, array, is_needed in zip(self._names, arrays, needs_gradient)
            if is_needed and array.dtype.kind == "f"
        }
        requests = dict.fromkeys(self._gradients, "write")
        self._executor = graph.symbol().bind(ctx, self._inputs, args_grad=self._gradients, grad_req=requests)

    def run(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
        """The whole graph's outputs, and the gradient of each array that has one."""
        for name, array in zip(self._names, arrays):
            to_ndarray(array).copyto(self._inputs[name])
        outputs = self._executor.forward(is_train=True)
        self._executor.backward()
        gradients = [self._gradients[name].asnumpy() if name in self._gradients else None for name in self._names]
        return [each.asnumpy() for each in outputs], gradients
