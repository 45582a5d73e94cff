"""Loss functions: a Gluon loss or a user's function, which may return several parts."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx

from raymx.errors import InputError
from raymx.mxnet_private import gluon_parameters
from raymx.network import operators as ops
from raymx.network.graph import Graph

_RESCALINGS = ops.COPIES | ops.RESHAPES | ops.SCALAR_PRODUCTS | ops.SCALAR_ADDITIONS
_SUMMARIES = (_RESCALINGS | ops.SCALAR_DIVISIONS | ops.SUMS | ops.MEANS) - ops.NO_GRADIENT
_PREDICTIONS = {"sigmoid", "softmax", "Activation", "_npx_sigmoid"}


@dataclass(frozen=True)
class LossParts:
    """The arrays that a loss function returns. Training minimises the sum of the `trained` ones."""

    names: tuple[str, ...] = ("0",)
    trained: tuple[int, ...] = (0,)
    ends_in_mean: bool | None = False  # As far as their last operators show, for a loss that cannot be traced.


def as_list(outputs: Any) -> list[Any]:
    """The arrays of a nested result, in order."""
    if isinstance(outputs, list | tuple | Mapping):
        items = outputs.values() if isinstance(outputs, Mapping) else outputs
        return [leaf for each in items for leaf in as_list(each)]
    return [] if outputs is None else [outputs]


def with_leaves(like: Any, leaves: Iterator[Any]) -> Any:
    """A result that nests as `like` does, and has these in the place of `as_list(like)`."""
    if isinstance(like, Mapping):
        return {key: with_leaves(each, leaves) for key, each in like.items()}
    if isinstance(like, list | tuple):
        items = [with_leaves(each, leaves) for each in like]
        return like._make(items) if hasattr(like, "_make") else type(like)(items)
    return None if like is None else next(leaves)


def find_parts(value: Any) -> LossParts:
    """Studies what a loss function has returned under `autograd.record()`, unhybridized."""
    parts = as_list(value)
    if not parts or not all(isinstance(part, mx.nd.NDArray) for part in parts):
        raise InputError(f"the loss must return an NDArray, or a tuple or dict of them, not {value!r}")
    keys = list(value) if isinstance(value, Mapping) else getattr(value, "_fields", ())
    names = tuple(map(str, keys if len(keys) == len(parts) else range(len(parts))))
    graphs = [_graph_of(part) for part in parts]
    trained = _trained(graphs) if len(parts) > 1 else (0,)
    endings = {
        _ends_in_mean(graph, graph.outputs[0][0]) if (graph := graphs[place]) and parts[place].size == 1 else False
        for place in trained
    }
    return LossParts(names, trained, _all_means(endings))


def _trained(graphs: Sequence[Graph | None]) -> tuple[int, ...]:
    trained = [place for place, graph in enumerate(graphs) if graph]
    if not trained:
        raise InputError("no part of the loss follows from the network's outputs, so there is nothing to train")
    # A total stands first, as in GluonCV, or last after several parts. Adding it to its parts would count them twice.
    for total in [trained[0]] * (len(trained) > 1) + [trained[-1]] * (len(trained) > 2):
        if any(_reads(graphs[total], graphs[place]) for place in trained if place != total):
            return (total,)
    return tuple(trained)


def _ends_in_mean(graph: Graph, at: int) -> bool | None:
    while graph.nodes[at]["op"] in _RESCALINGS:
        at = graph.nodes[at]["inputs"][0][0]
    op = graph.nodes[at]["op"]
    return True if op in ops.MEANS else False if op in ops.SUMS else None


def _all_means(endings: set[bool | None]) -> bool | None:
    return False if False in endings else None if None in endings else True


def check_one_loss(outputs: Sequence[Any], rows: int) -> None:
    """A Block that is its own loss is trained on its first output, so no other may be a loss that this leaves out.

    The outputs are those of a pass under `autograd.record()`, unhybridized.
    """
    first = _graph_of(outputs[0])
    included = {node["name"] for node in first.nodes} if first else set()
    for place, output in enumerate(outputs[1:], 1):
        shape = output.shape if isinstance(output, mx.nd.NDArray) else None
        is_like_a_loss = shape is not None and (shape == outputs[0].shape or math.prod(shape) in (1, rows))
        if is_like_a_loss and (graph := _graph_of(output)) and _is_loss_of_its_own(graph, included):
            raise InputError(
                f"the Block returns several arrays that may be losses, and its output {place} is no part of the first. "
                "Have it return their sum first. Or give it its labels as further inputs, and pass loss=lambda "
                "outputs: outputs to train them all, or loss=lambda outputs: outputs[0] for the first alone."
            )


def _is_loss_of_its_own(graph: Graph, included: set[str]) -> bool:
    """A prediction is none, nor is a total of something that is `included`, nor what has no gradient."""
    at = graph.outputs[0][0]
    while graph.nodes[at]["op"] in _SUMMARIES and graph.nodes[at]["name"] not in included:
        at = graph.nodes[at]["inputs"][0][0]
    with_gradient: set[int] = set()
    for place, node in enumerate(graph.nodes):
        is_weight = node["op"] == "null" and node["name"].startswith("var")  # Autograd calls other inputs "null".
        if is_weight or (
            node["op"] not in ops.NO_GRADIENT and any(each[0] in with_gradient for each in node["inputs"])
        ):
            with_gradient.add(place)
    node = graph.nodes[at]
    return at in with_gradient and node["name"] not in included and node["op"] not in _PREDICTIONS


def is_recorded(array: Any) -> bool:
    """Whether autograd can take a gradient back from it."""
    try:
        mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return False
    return True


def _graph_of(part: Any) -> Graph | None:
    """How autograd computed a part. None for one that is detached, and so can only be reported."""
    return Graph(mx.autograd.get_symbol(part)) if is_recorded(part) else None


def _reads(graph: Any, other: Any) -> bool:
    node, output = other.outputs[0][:2]
    wanted = (other.nodes[node]["name"], output)
    return any((graph.nodes[entry[0]]["name"], entry[1]) == wanted for each in graph.nodes for entry in each["inputs"])


def backward(parts: Sequence[Any], scales: Sequence[float]) -> float:
    """Backpropagates from the parts, and returns the factor that the gradient is yet to be multiplied by.

    A scale is not given to autograd where that can be avoided: a loss layer, such as the SoftmaxOutput within GluonCV's
    losses, ignores the gradient that it is handed.
    """
    scaled = [(part, scale) for part, scale in zip(parts, scales) if scale]
    heads = [part for part, _ in scaled]
    if common := common_scale(scales):
        mx.autograd.backward(heads)
        return common
    mx.autograd.backward(heads, [mx.nd.full(part.shape, scale, part.context, part.dtype) for part, scale in scaled])
    return 1.0


def gradients_of(arrays: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
    """Backpropagates from the parts to these arrays, which have `attach_grad`. One that it does not reach gets None.

    Autograd keeps its graph, for another backward pass.
    """
    if heads := list(filter(is_recorded, parts)):
        mx.autograd.backward(heads, retain_graph=True)
    return [each.grad.asnumpy() if gluon_parameters.take_freshness(each) else None for each in arrays]


def common_scale(scales: Sequence[float]) -> float | None:
    """The one that all the parts have which are trained in this pass, if there is one."""
    first, *others = filter(None, scales)
    return first if all(each == first for each in others) else None


def argument_counts(function: Any) -> tuple[int, int | None]:
    """The least and the most arrays that a function or a Block takes. The most is None if there is no telling."""
    skipped: list[str] = []
    if isinstance(function, mx.gluon.SymbolBlock):
        return 0, None
    if isinstance(function, mx.gluon.HybridBlock) and type(function).forward is mx.gluon.HybridBlock.forward:
        skipped = [name for name, value in vars(function).items() if isinstance(value, mx.gluon.Parameter)]
        skipped += list(inspect.signature(function.hybrid_forward).parameters)[:1]  # F
        function = function.hybrid_forward
    elif isinstance(function, mx.gluon.Block):
        function = function.forward
    try:
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in skipped]
    except ValueError:  # Some built-in functions have no signature.
        return 0, None
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    least = sum(each.default is each.empty for each in positional)
    return least, None if any(each.kind == each.VAR_POSITIONAL for each in parameters) else len(positional)
