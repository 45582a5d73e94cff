"""Plain MXNet on one device."""

import logging

import mxnet as mx
import numpy as np


def batches_of(data, labels, batch_size, epochs=1):
    rows = len(next(iter(data.values())))
    for _ in range(epochs):
        for start in range(0, rows, batch_size):
            yield tuple(
                {name: array[start : start + batch_size] for name, array in each.items()} for each in (data, labels)
            )


def train_module(symbol, values, batches, optimizer="sgd", params=None, fixed=(), axis=0):
    """`batches` are (data, labels), each a dict. By name, rescale_grad follows each batch's real size."""
    module = None
    params = dict(params or {})
    for data, labels in batches:
        descs = [[(name, array.shape) for name, array in each.items()] for each in (data, labels)]
        if module is None:
            quiet = logging.getLogger("oracle")
            module = mx.mod.Module(symbol, list(data), list(labels), logger=quiet, fixed_param_names=list(fixed))
            module.bind(descs[0], descs[1] or None)
            module.init_params(arg_params=values, allow_missing=True)
            module.init_optimizer(kvstore=None, optimizer=optimizer, optimizer_params=params)
        if isinstance(optimizer, str) and "rescale_grad" not in params:
            module._optimizer.rescale_grad = 1 / next(iter(data.values())).shape[axis]
        arrays = [[mx.nd.array(array) for array in each.values()] for each in (data, labels)]
        module.forward_backward(mx.io.DataBatch(*arrays))
        module.update()
        mx.nd.waitall()
    arg_params, aux_params = module.get_params()
    return arg_params | aux_params


def train_symbol(symbol, values, X, y, batch_size, epochs, optimizer="sgd", params=None, **more):
    return train_module(
        symbol, values, batches_of({"data": X}, {"softmax_label": y}, batch_size, epochs), optimizer, params, **more
    )


def train_block(block, loss_of, arrays, batch_size, epochs, optimizer="sgd", params=None, step=None):
    """`loss_of(block, *arrays)` gives the losses of a batch. They are divided by `step`, or else by its rows."""
    trainer = mx.gluon.Trainer(block.collect_params(), optimizer, params, kvstore=None)
    for _ in range(epochs):
        for start in range(0, len(arrays[0]), batch_size):
            batch = [mx.nd.array(array[start : start + batch_size]) for array in arrays]
            with mx.autograd.record():
                losses = loss_of(block, *batch)
            losses.backward()
            trainer.step(step or len(batch[0]), ignore_stale_grad=True)
    return block


def values_of(thing):
    """Arrays in a fixed order, since Gluon's names depend on what the process built before."""
    if isinstance(thing, mx.gluon.Block):
        return {place: each.data().asnumpy() for place, each in enumerate(thing.collect_params().values())}
    if hasattr(thing, "net") and isinstance(thing.net, mx.gluon.Block):
        return values_of(thing.net)
    named = thing if isinstance(thing, dict) else thing.arg_params | thing.aux_params
    return {name: value if isinstance(value, np.ndarray) else value.asnumpy() for name, value in named.items()}


def assert_close(got, expected, tolerance=2e-5):
    got = values_of(got)
    expected = values_of(expected)
    assert got and got.keys() == expected.keys()
    for name in expected:
        assert np.isfinite(expected[name]).all(), name
        np.testing.assert_allclose(got[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=str(name))


def assert_same_bits(got, expected):
    got = values_of(got)
    expected = values_of(expected)
    assert got and got.keys() == expected.keys()
    assert [name for name in expected if got[name].tobytes() != expected[name].tobytes()] == []
