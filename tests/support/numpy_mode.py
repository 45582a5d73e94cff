"""Blocks and runs in MXNet's NumPy mode."""

import mxnet as mx
import numpy as np

import raymx
from tests.support.nets import blobs, local, nn

X, y = blobs(24)
PARAMS = {"learning_rate": 0.1}


@mx.init.register
class ScalarOne(mx.init.Initializer):
    def _init_weight(self, name, array):
        array[()] = 1


class Tempered(nn.HybridBlock):
    """It has a constant, a scalar parameter and BatchNorm."""

    def __init__(self):
        super().__init__()
        self.scale = self.params.get_constant("scale", np.arange(1, 7, dtype="float32"))
        self.heat = self.params.get("heat", shape=(), init=ScalarOne())
        self.norm = nn.BatchNorm(use_global_stats=True)
        self.out = nn.Dense(3)

    def hybrid_forward(self, F, x, scale, heat):
        return self.out(self.norm(F.np.tanh(x * scale))) * heat


def started(hybridize=False):
    mx.random.seed(1)
    block = Tempered()
    block.initialize(mx.init.Normal(0.3))
    block(mx.np.array(X))
    block.hybridize(hybridize)
    return block


def plain(loss, optimizer="sgd"):
    block = started()
    trainer = mx.gluon.Trainer(block.collect_params(), optimizer, PARAMS)
    for rows in (slice(0, 12), slice(12, 24)):
        with mx.autograd.record():
            value = loss(block(mx.np.array(X[rows])), mx.np.array(y[rows]))
        value.backward()
        trainer.step(1)
    return block


def mean_loss(scores, label):
    return mx.gluon.loss.SoftmaxCrossEntropyLoss()(scores, label).mean()


def fit(block, data=(X, y), optimizer="sgd", trainer=local, **options):
    model = raymx.Model(block, loss=mean_loss)
    settings = {"optimizer": optimizer, "optimizer_params": PARAMS, "normalize_by": 1}
    made = trainer(model, workers=2, checkpoint=options.pop("checkpoint", None), **settings)
    with made:
        return made.fit(*data, **({"num_epoch": 1, "batch_size": 12, "shuffle": False} | options))
