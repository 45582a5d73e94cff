"""Crops the kernels of convolutions to the taps that meet their input. The other taps only ever meet padding.

That happens where a map has become smaller than the kernel, as in the last stage of a ResNet on small images. There
the weights are many and the values few, so most of a pass goes into oneDNN's three reorderings of the weights.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from raymx.network.graph import Graph, Node, attribute
from raymx.network.operators import setting

Shape = tuple[int, ...]


class Window(NamedTuple):
    """The taps of a kernel along one axis, with the padding that goes with them."""

    taps: range
    pad: int


def window(size: int, kernel: int, stride: int, pad: int, dilate: int) -> Window:
    """The narrowest that gives the same output, for an input of `size`."""

    def outputs(kernel: int, pad: int) -> int:
        return (size + 2 * pad - dilate * (kernel - 1) - 1) // stride + 1

    last_start = (outputs(kernel, pad) - 1) * stride - pad
    first = max(0, -(last_start // dilate))
    taps = range(first, min(kernel, (size - 1 + pad) // dilate + 1))
    new_pad = pad - first * dilate
    if taps and new_pad >= 0 and outputs(len(taps), new_pad) == outputs(kernel, pad):
        return Window(taps, new_pad)
    return Window(range(kernel), pad)


def _by_axis(node: Node, name: str, default: Shape) -> Shape:
    value = setting(node.get("attrs", {}), name)
    return (value,) if isinstance(value, int) else tuple(value or default)


def _is_padded_convolution(node: Node) -> bool:
    has_channels_first = attribute(node, "layout", "None") in ("None", "NCW", "NCHW", "NCDHW")
    return node["op"] == "Convolution" and has_channels_first and any(_by_axis(node, "pad", ()))


def crop_kernels(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """For a training pass on a CPU, with variables of these shapes. Cropping pays if it leaves under half the taps."""
    nodes = list(filter(_is_padded_convolution, graph.nodes))
    if not nodes:
        return
    inputs = graph.part(*(node["inputs"][0] for node in nodes))
    known = {name: shapes[name] for name in inputs.list_arguments() if name in shapes}
    for node, shape in zip(nodes, inputs.infer_shape_partial(**known)[1] or ()):
        if not shape or min(shape) <= 0:
            continue
        kernel = _by_axis(node, "kernel", ())
        ones = (1,) * len(kernel)
        geometry = (_by_axis(node, name, ones) for name in ("stride", "pad", "dilate"))
        windows = list(map(window, shape[2:], kernel, *geometry))
        cropped = tuple(len(each.taps) for each in windows)
        if 2 * math.prod(cropped) < math.prod(kernel):
            begin = (None, None, *(each.taps.start for each in windows))
            end = (None, None, *(each.taps.stop for each in windows))
            node["inputs"][1] = graph.add("slice", node["inputs"][1], begin=begin, end=end)
            node["attrs"] |= {"kernel": str(cropped), "pad": str(tuple(each.pad for each in windows))}
