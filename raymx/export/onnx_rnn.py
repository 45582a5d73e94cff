"""MXNet's fused RNN operator in ONNX. MXNet's own converter takes few depths and directions, and misreads some."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from raymx.network.graph import Node, attribute, flag

# By mode: ONNX's operator, and where MXNet has each of ONNX's gates.
_KINDS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_tanh": ("RNN", [0]), "rnn_relu": ("RNN", [0])}
_NOT_IN_ONNX = ("projection_size", "lstm_state_clip_min", "lstm_state_clip_max")


def convert(node: Node, inputs: Sequence[str], flat: np.ndarray, width: int, constants: list[Any]) -> list[Any]:
    """`flat` is the value of its parameters, and `width` that of a row of its data."""
    if flag(node, "use_sequence_length") or any(attribute(node, each, "None") != "None" for each in _NOT_IN_ONNX):
        raise ValueError("it has a projection, clipping or sequence lengths.")
    name = node["name"]
    mode = attribute(node, "mode")
    op, gates = _KINDS[mode]
    size = int(attribute(node, "state_size"))
    depth = int(attribute(node, "num_layers"))
    directions = 2 if flag(node, "bidirectional") else 1
    options: dict[str, Any] = {"hidden_size": size, "direction": "bidirectional" if directions == 2 else "forward"}
    if op == "GRU":
        options["linear_before_reset"] = 1
    elif op == "RNN":
        options["activations"] = ["Relu" if mode == "rnn_relu" else "Tanh"] * directions
    made: list[Any] = []

    def constant(value: Any) -> str:
        constants.append(numpy_helper.from_array(np.asarray(value), f"{name}constant{len(constants)}"))
        return constants[-1].name

    def add(op: str, *operands: str, outputs: int = 1, **attributes: Any) -> list[str]:
        names = [f"{name}part{len(made)}_{place}" for place in range(outputs)]
        made.append(helper.make_node(op, operands, names, **attributes))
        return names

    data = inputs[0]
    rows = add("Gather", *add("Shape", data), constant([1]))
    state_shape = add("Concat", constant([depth * directions]), *rows, constant([size]), axis=0)
    states = [add("Split", *add("Expand", each, *state_shape), outputs=depth, axis=0) for each in inputs[2:]]
    last_states = []
    for layer, arrays in enumerate(_layers(flat, width, size, depth, directions, gates)):
        first = [each[layer] for each in states]
        output, *last = add(op, data, *map(constant, arrays), "", *first, outputs=1 + len(states), **options)
        (data,) = add("Reshape", *add("Transpose", output, perm=[0, 2, 1, 3]), constant([0, 0, -1]))
        last_states.append(last)
    results = [data, *(add("Concat", *each, axis=0)[0] for each in zip(*last_states))]
    return made + [helper.make_node("Identity", [each], [f"{name}{place}"]) for place, each in enumerate(results)]


def _layers(
    flat: np.ndarray, width: int, size: int, depth: int, directions: int, gates: Sequence[int]
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each layer's W, R and B. MXNet stores all the weights first, by layer and direction, and then the biases."""
    used = 0

    def take(*columns: int) -> np.ndarray:
        nonlocal used
        count = len(gates) * size * int(np.prod(columns))
        used += count
        return flat[used - count : used].reshape(len(gates), size, *columns)[list(gates)].reshape(-1, *columns)

    widths = [width] + [directions * size] * (depth - 1)
    weights = [[(take(each), take(size)) for _ in range(directions)] for each in widths]
    biases = [np.stack([np.concatenate([take(), take()]) for _ in range(directions)]) for _ in widths]
    return [
        (np.stack([pair[0] for pair in pairs]), np.stack([pair[1] for pair in pairs]), bias)
        for pairs, bias in zip(weights, biases)
    ]
