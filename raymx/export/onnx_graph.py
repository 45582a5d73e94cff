"""Turns a network into an ONNX model. MXNet's converter does each layer, once those that it misreads are mended."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from raymx.errors import InputError, gist, listing
from raymx.export import onnx_rnn
from raymx.export.inference import Network
from raymx.mxnet_private import onnx_layers
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.onnx_layers import Value
from raymx.network.graph import Graph, Node, attribute, flag

_IR_VERSION = 7  # That of opset 13, so that old runtimes read the file too.
_MOST_BYTES = (2 << 30) - (16 << 20)  # Protocol buffers end at 2 GiB.
_WAY_OUT = "Export MXNet's files instead, with a path that does not end in .onnx."
# MXNet's defaults, where the converter assumes others.
_DEFAULTS = {"FullyConnected": {"flatten": "True"}, "BatchNorm": {"fix_gamma": "True"}}
_FLAGS = {"flatten", "fix_gamma", "global_pool", "count_include_pad", "no_bias", "keepdims", "state_outputs"}
_FLAGS |= {"bidirectional", "transpose_a", "transpose_b", "use_sequence_length"}
_ALIASES = {"_contrib_SparseEmbedding": "Embedding", "amp_cast": "Cast", "BatchNorm_v1": "BatchNorm"}


def convert(network: Network, inputs: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> Any:
    """The model, with all its axes free. `inputs` are an example."""
    if sum(each.nbytes for each in network.weights.values()) > _MOST_BYTES:
        raise InputError(f"the weights take over 2 GiB, which an ONNX file cannot hold. {_WAY_OUT}")
    arrays = {**network.weights, **inputs}
    symbol = _mended(network.symbol, arrays)
    graph = Graph(symbol)
    if unknown := sorted(op for op in graph.ops() if not onnx_layers.is_known(op)):
        raise InputError(f"these operators cannot be exported to ONNX: {listing(unknown)}. {_WAY_OUT}")
    used = set(symbol.list_inputs())
    constants = [numpy_helper.from_array(each, name) for name, each in network.weights.items() if name in used]
    nodes, values = _convert_layers(symbol, arrays, constants)
    shapes = symbol.infer_shape(**{name: arrays[name].shape for name in used})[1]
    names = ["output"] if len(shapes) == 1 else [f"output{place}" for place in range(len(shapes))]
    outputs = []
    for name, entry, shape in zip(names, graph.outputs, shapes):
        value = values[entry[0]][entry[1]]
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        nodes.append(helper.make_node("Cast", [value.name], [name], to=code))
        outputs.append(helper.make_tensor_value_info(name, code, [None] * len(shape)))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), [None] * each.ndim)
        for name, each in inputs.items()
    ]
    nodes, read = _needed_for(names, nodes)
    model = helper.make_model(
        helper.make_graph(nodes, "raymx", declared, outputs, [each for each in constants if each.name in read]),
        opset_imports=[helper.make_opsetid("", onnx_layers.OPSET)],
        ir_version=_IR_VERSION,
        producer_name="raymx",
    )
    helper.set_model_props(model, dict(metadata))
    return model


def _needed_for(outputs: Sequence[str], nodes: Sequence[Any]) -> tuple[list[Any], set[str]]:
    """The nodes that the outputs are computed from, and the names that those read."""
    read = set(outputs)
    needed = []
    for node in reversed(nodes):
        if read.intersection(node.output):
            needed.append(node)
            read.update(node.input)
    return needed[::-1], read


def declare_axes(model: Any, shapes: Sequence[Sequence[int | str]]) -> None:
    """Gives each axis of each input its size, or a name if it is free."""
    for declared, shape in zip(model.graph.input, shapes):
        declared.CopyFrom(helper.make_tensor_value_info(declared.name, declared.type.tensor_type.elem_type, shape))


def _convert_layers(
    symbol: Any, arrays: Mapping[str, np.ndarray], constants: list[Any]
) -> tuple[list[Any], list[list[Value]]]:
    graph = Graph(symbol)
    dtypes = _dtypes(symbol, graph, arrays)
    converted: list[Any] = []
    values: list[list[Value]] = []
    for at, node in enumerate(graph.nodes):
        if node["op"] == "null":
            values.append([Value(node["name"], dtypes[at][0])])
            continue
        given_name = node["name"]
        node["name"] = f"{given_name}/{at}/"  # The converter makes more names by appending to this one.
        try:
            if node["op"] == "RNN":
                inputs = [values[entry[0]][entry[1]].name for entry in node["inputs"]]
                flat = _value_of(graph.part(node["inputs"][1]), arrays)
                width = _shapes(symbol, graph, arrays)[node["inputs"][0][0]][node["inputs"][0][1]][-1]
                made = onnx_rnn.convert(node, inputs, flat, width, constants)
            else:
                made = onnx_layers.convert(graph.nodes, at, values, constants)
        except Exception as error:  # It raises all kinds of things.
            why = gist(error).rstrip(".")
            raise InputError(f"cannot export the {node['op']} layer {given_name!r}: {why}. {_WAY_OUT}") from error
        converted += made
        names = _output_names(node["name"], made)
        values.append([Value(name, dtypes[at][min(place, len(dtypes[at]) - 1)]) for place, name in enumerate(names)])
    return converted, values


def _output_names(name: str, made: Sequence[Any]) -> list[str]:
    """The converter gives a layer's outputs its name, with or without a number."""
    own = [each for node in made for each in node.output if re.fullmatch(rf"{re.escape(name)}\d*", each)]
    return sorted(own, key=lambda each: int(each[len(name) :] or -1)) or list(made[-1].output)


def _by_node(graph: Graph, internals: Any, figures: Sequence[Any]) -> list[list[Any]]:
    """Sorts what MXNet has inferred for each output of `get_internals` by node. Both are in the same order."""
    found: list[list[Any]] = [[] for _ in graph.nodes]
    for entry, figure in zip(Graph(internals).outputs, figures):
        found[entry[0]].append(figure)
    return found


def _dtypes(symbol: Any, graph: Graph, arrays: Mapping[str, np.ndarray]) -> list[list[np.dtype]]:
    internals = symbol.get_internals()
    dtypes = internals.infer_type(**{name: arrays[name].dtype for name in symbol.list_inputs()})[1]
    return _by_node(graph, internals, [np.dtype(each) for each in dtypes])


def _shapes(symbol: Any, graph: Graph, arrays: Mapping[str, np.ndarray]) -> list[list[tuple[int, ...]]]:
    internals = symbol.get_internals()
    shapes = internals.infer_shape(**{name: arrays[name].shape for name in symbol.list_inputs()})[1]
    return _by_node(graph, internals, shapes)


def _value_of(symbol: Any, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    return symbol.eval(**{name: to_ndarray(arrays[name]) for name in symbol.list_inputs()})[0].asnumpy()


def _mended(symbol: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The same network, in layers that the converter reads rightly."""
    graph = Graph(symbol)
    shapes = _shapes(symbol, graph, arrays)
    for node in list(graph.nodes):
        if node["op"] != "null":
            _spell_out(node)
            _mend(graph, node, [len(shapes[entry[0]][entry[1]]) for entry in node["inputs"]])
    return graph.symbol()


def _spell_out(node: Node) -> None:
    node["op"] = _ALIASES.get(node["op"], node["op"])
    node["attrs"] = _DEFAULTS.get(node["op"], {}) | node.get("attrs", {})
    node["attrs"] |= {name: str(flag(node, name)) for name in _FLAGS if name in node["attrs"]}
    if attribute(node, "layout") == "NCW":  # The channels come first, as by default.
        del node["attrs"]["layout"]


def _mend(graph: Graph, node: Node, ranks: Sequence[int]) -> None:
    """`ranks` are those of its inputs."""
    op = node["op"]
    inputs = node["inputs"]
    if op == "BatchNorm" and flag(node, "fix_gamma"):
        inputs[1] = graph.add("ones_like", inputs[1])
    elif op == "LeakyReLU" and attribute(node, "act_type") == "prelu" and ranks[1] == 1:
        inputs[1] = graph.add("Reshape", inputs[1], shape=(-1, *[1] * (ranks[0] - 2)))  # ONNX aligns the last axes.
    elif op == "Dropout" and attribute(node, "mode") != "always":
        node.update(op="_copy", attrs={})
    elif op == "SoftmaxActivation" and (attribute(node, "mode") == "channel" or ranks[0] == 2):
        node.update(op="softmax", attrs={"axis": "1"})
    elif op in ("Convolution", "Deconvolution", "Pooling") and ranks[0] > 2:
        axes = ranks[0] - 2
        usual = {"stride": 1, "pad": 0} | ({} if op == "Pooling" else {"dilate": 1})
        node["attrs"] |= {
            name: str((size,) * axes) for name, size in usual.items() if attribute(node, name, "()") == "()"
        }
