"""Convolutions whose kernels are cropped to the taps that meet their input."""

import mxnet as mx
import numpy as np
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from raymx.network.graph import Graph
from raymx.network.operators import reduced_axes
from raymx.network.taps import crop_kernels

# The input's size, the kernel's, the stride, the padding and the dilation.
AXIS = st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3), st.integers(0, 4), st.integers(1, 3))


def convolution(axes, groups=1):
    sizes, kernel, stride, pad, dilate = zip(*axes)
    settings = {"kernel": kernel, "stride": stride, "pad": pad, "dilate": dilate}
    symbol = mx.sym.Convolution(mx.sym.var("data"), num_filter=4, num_group=groups, name="conv", **settings)
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(data=(3, 2, *sizes))[0]))
    graph = Graph(symbol)
    crop_kernels(graph, shapes)
    return symbol, graph, shapes


def output_and_gradients(symbol, shapes):
    random = np.random.RandomState(0)
    values = {name: mx.nd.array(random.randn(*shape)) for name, shape in shapes.items()}
    gradients = {name: mx.nd.ones(shape) for name, shape in shapes.items()}
    executor = symbol.bind(mx.cpu(), values, gradients)
    (output,) = executor.forward(is_train=True)
    executor.backward(mx.nd.array(random.randn(*output.shape)))
    return [each.asnumpy() for each in (output, *gradients.values())]


@settings(max_examples=150)
@given(axes=st.lists(AXIS, min_size=1, max_size=2), groups=st.integers(1, 2))
@example(axes=[(1, 3, 1, 1, 1)] * 3, groups=1)
def test_the_output_and_every_gradient_stay(axes, groups):
    assume(all(size + 2 * pad > dilate * (kernel - 1) for size, kernel, _, pad, dilate in axes))
    symbol, graph, shapes = convolution(axes, groups)
    assume("slice" in graph.ops())
    for ours, plain in zip(output_and_gradients(graph.symbol(), shapes), output_and_gradients(symbol, shapes)):
        np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_only_a_kernel_that_lies_mostly_on_padding_is_cropped():
    def kernel(size, stride):
        graph = convolution([(size, 3, stride, 1, 1)] * 2)[1]
        return next(node["attrs"]["kernel"] for node in graph.nodes if node["op"] == "Convolution")

    assert [kernel(1, 1), kernel(2, 2), kernel(2, 1), kernel(8, 2)] == ["(1, 1)", "(2, 2)", "(3, 3)", "(3, 3)"]


def test_a_symbol_that_python_2_has_saved():
    symbol, _, shapes = convolution([(1, 3, 1, 1, 1)] * 2)
    graph = Graph(mx.sym.load_json(symbol.tojson().replace("(1, 1)", "(1L, 1L)")))
    assert "1L" in str(graph.nodes)
    crop_kernels(graph, shapes)
    assert "slice" in graph.ops()
    assert reduced_axes({"axis": "(1L, -1L)"}, 4) == {1, 3}
