"""Whether a call is large enough to pay for being cut.

That follows from its trace, and not from a clock: a call that is cut rounds otherwise than one that is not.
"""

import math
from collections.abc import Iterable, Sequence

from raymx.splitting.tracer import CONSTANT, DATA, WEIGHT, Node

# Rough figures for one core.
_PRODUCT_S = 4e-11  # A multiplication and an addition within a matrix product.
_VALUE_S = 1e-9  # One value of any operator's output.
_WEIGHT_S = 1e-9  # Comparing and copying one weight, or adding up its gradients.
_MOVED_VALUE_S = 4e-9  # Sending one value of an input or an output.
_PLANNING_S = 3e-4  # A call's share of tracing one operator, here and on the workers.
ROUND_TRIP_S = 1e-3
_MATRIX_PRODUCTS = {"dot", "batch_dot", "_np_dot", "_npi_matmul", "_linalg_gemm", "_linalg_gemm2"}


def _size(node: Node) -> int:
    return math.prod(node.shape or ())


def _products(nodes: Sequence[Node], node: Node) -> int:
    inputs = [nodes[place] for place in node.inputs]
    if node.op == "FullyConnected" or "Convolution" in node.op:
        weight = next((each for each in inputs[1:] if each.op == WEIGHT), inputs[1])
        return _size(node) * math.prod((weight.shape or ())[1:])
    if node.op == "Deconvolution":
        return _size(inputs[0]) * math.prod((inputs[1].shape or ())[1:])
    if node.op == "RNN":  # Each of its outputs is a node.
        return math.prod((node.shape or ())[:2]) * _size(inputs[1])
    if node.op in _MATRIX_PRODUCTS:
        return _size(node) * (inputs[0].shape or (1,))[-1]
    return 0


def seconds_of(nodes: Sequence[Node], places: Iterable[int]) -> float:
    """For the forward pass of these."""
    computed = [nodes[place] for place in places if nodes[place].op not in (DATA, WEIGHT, CONSTANT)]
    return sum(_products(nodes, node) * _PRODUCT_S + _size(node) * _VALUE_S for node in computed)


def gain(
    nodes: Sequence[Node],
    places: Sequence[int],
    outputs: Iterable[int],
    *,
    is_recording: bool,
    runs_python: bool = False,
) -> float:
    """The time that two workers would save on these nodes, over the time that it takes to use them."""
    weights = sum(_size(nodes[place]) for place in places if nodes[place].op == WEIGHT)
    moved = sum(_size(nodes[place]) for place in [*outputs, *(each for each in places if nodes[each].op == DATA)])
    spent_s = ROUND_TRIP_S + weights * _WEIGHT_S + moved * _MOVED_VALUE_S
    saved_s = seconds_of(nodes, places) / 2
    if is_recording:
        return 3 * saved_s / (2 * spent_s)
    if runs_python:  # As in a beam search, the next call may well have other shapes, and need a plan of its own.
        spent_s += _PLANNING_S * sum(nodes[place].op not in (DATA, WEIGHT, CONSTANT) for place in places)
    return saved_s / spent_s
