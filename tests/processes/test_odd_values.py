"""The tests of simulated/test_odd_values.py that need real processes."""

import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest

import raymx
from tests.support import nets
from tests.support.nets import blobs, mlp, start_values
from tests.support.oracle import assert_same_bits

X, y = blobs(24)


def noisy_network(draws):
    class Noise(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            noise = mx.nd.random.normal(shape=in_data[0].shape)
            draws.append(noise.asnumpy().tobytes())
            self.assign(out_data[0], req[0], in_data[0] + noise)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_grad[0] * mx.nd.random.uniform(shape=out_grad[0].shape))

    @mx.operator.register("noise")
    class Prop(mx.operator.CustomOpProp):
        def create_operator(self, *arguments):
            return Noise()

    scores = nets.logits()
    twins = mx.sym.Custom(scores, op_type="noise") + mx.sym.Custom(scores * 2, op_type="noise")
    return mx.sym.SoftmaxOutput(mx.sym.Dropout(twins), name="softmax")


def test_what_a_custom_op_draws_follows_from_the_seed_under_either_engine(private_ray):
    def train(seed, **options):
        model = raymx.Model(symbol, arg_params=start_values(mlp(), data=X.shape))
        with raymx.Trainer(model, workers=2, seed=seed, verbose=False, **options) as trainer:
            return trainer.fit(X, y, num_epoch=2, batch_size=12, shuffle=False).model

    draws = []
    symbol = noisy_network(draws)
    first = train(1, local_mode=True)
    assert len({draw for draw in draws if len(draw) == 12 * 3 * 4}) >= 4 * 2  # Steps and operators.
    assert_same_bits(first, train(1, local_mode=True))
    assert_same_bits(first, train(1))
    assert not np.array_equal(first.predict(X), train(2, local_mode=True).predict(X))


@pytest.mark.parametrize(
    "start",
    [
        "from mxnet.contrib import amp; amp.init('bfloat16'); net = mx.gluon.nn.Dense(2)",
        "net = mx.sym.amp_cast(mx.sym.FullyConnected(mx.sym.var('data'), num_hidden=2), dtype=[('bfloat16', 'u2')])",
    ],
)
def test_bfloat16_is_refused_by_name(start):
    fit = "raymx.Trainer(raymx.Model(net, loss=mx.gluon.loss.L2Loss()), local_mode=True).fit([[1, 2]], [[1, 2]])"
    done = subprocess.run(
        [sys.executable, "-c", f"import mxnet as mx, raymx; {start}; {fit}"], capture_output=True, text=True
    )
    assert "InputError" in done.stderr.splitlines()[-1] and "bfloat16" in done.stderr.splitlines()[-1]
