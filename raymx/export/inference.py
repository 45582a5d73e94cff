"""A network as it is served: with no loss layer, label or training-only operator."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymx.errors import InputError, listing
from raymx.network.graph import Graph, Node, flag, without_barrier
from raymx.network.operators import LOSSES, OWN_LOSSES, SOFTMAX_LOSSES


@dataclass(frozen=True)
class Network:
    """What is exported."""

    symbol: Any
    weights: Mapping[str, np.ndarray]
    outputs: list[int]  # Which of `predict`'s outputs it has.


def for_inference(symbol: Any, weights: Mapping[str, np.ndarray], data_names: Collection[str]) -> Network:
    """Outputs that are a loss, or that need a label, are left out."""
    graph = Graph(symbol)
    is_loss = [graph.nodes[entry[0]]["op"] in OWN_LOSSES for entry in graph.outputs]
    graph.rewrite(without_barrier)
    graph.store_densely(weights)
    for node in list(graph.nodes):
        if node["op"] in LOSSES:
            _keep_forward_only(graph, node)
    labels = [node["name"] for node in graph.variables() if node["name"] not in (*weights, *data_names)]
    free = [place for place, entry in enumerate(graph.outputs) if not graph.depends_on(entry[0], labels)]
    if not free:
        raise InputError(
            f"every output of the network needs {listing(labels)}, so there is nothing to serve. Make the predictions "
            "an output too, as in mx.sym.Group([loss, mx.sym.BlockGrad(predictions)])."
        )
    kept = [place for place in free if not is_loss[place]] or free
    served = graph.part(*(graph.outputs[place] for place in kept))
    return Network(served, {name: weights[name] for name in served.list_inputs() if name in weights}, kept)


def _keep_forward_only(graph: Graph, node: Node) -> None:
    scores = node["inputs"][0]
    if node["op"] not in SOFTMAX_LOSSES:
        node.update(op="sigmoid" if node["op"] == "LogisticRegressionOutput" else "_copy", attrs={}, inputs=[scores])
    elif flag(node, "multi_output") or flag(node, "preserve_shape"):
        node.update(op="softmax", attrs={"axis": "1" if flag(node, "multi_output") else "-1"}, inputs=[scores])
    else:
        flat = graph.add("softmax", graph.add("Flatten", scores), axis=-1)
        node.update(op="reshape_like", attrs={}, inputs=[flat, scores])


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest value. It is infinite if only one has a NaN somewhere."""
    if not np.array_equal(np.isfinite(found), np.isfinite(expected)):
        return math.inf
    is_finite = np.isfinite(expected)
    wanted = expected[is_finite].astype(np.float64)
    return float(np.abs(found[is_finite] - wanted).max(initial=0) / max(np.abs(wanted).max(initial=0), 1e-30))
