"""Networks with BatchNorm, and their runs on one device."""

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

import raymx
from tests.support.nets import local
from tests.support.oracle import train_block

RANDOM = np.random.RandomState(0)
X = (RANDOM.randn(23, 2, 4, 4) + np.arange(23)[:, None, None, None] % 5).astype("float32")
y = RANDOM.randint(3, size=23).astype("float32")
LOSS = gluon.loss.SoftmaxCrossEntropyLoss()
PARAMS = {"learning_rate": 0.1, "momentum": 0.9}
FIT = {"num_epoch": 2, "batch_size": 10, "shuffle": False}  # Three slices have 4, 3 and 3 rows, and at last 1 each.


class Branches(nn.HybridBlock):
    def __init__(self, norm):
        super().__init__()
        with self.name_scope():
            self.left = nn.HybridSequential()
            self.left.add(nn.Conv2D(8, 3, padding=1, in_channels=2), norm(in_channels=8), nn.Activation("relu"))
            self.right = nn.HybridSequential()
            self.right.add(nn.Conv2D(8, 1, in_channels=2), norm(in_channels=8, scale=False, momentum=0.5))
            self.top = nn.HybridSequential()
            self.top.add(nn.Dense(5, in_units=128), norm(in_channels=5, epsilon=0.1), nn.Dense(3, in_units=5))

    def hybrid_forward(self, F, x):
        return self.top(self.left(x) + self.right(x))


def synchronised(**options):
    return gluon.contrib.nn.SyncBatchNorm(num_devices=4, **options)


def made(block, form="hybridized"):
    mx.random.seed(0)
    block.initialize(mx.init.Xavier())
    block.hybridize(form != "imperative", static_alloc=form == "static")
    return block


def one_device(block, loss=LOSS, data=X):
    return train_block(block, lambda net, x, t: loss(net(x), t), [data, y], 10, 2, "sgd", PARAMS)


def fit(model, workers=3, data=X, **options):
    return local(model, workers, optimizer_params=PARAMS, **options).fit(data, y, **FIT).model


def symbol_model(norm=mx.sym.BatchNorm, normalization="null", **options):
    net = mx.sym.Convolution(mx.sym.var("data"), num_filter=3, kernel=(3, 3), name="conv")
    net = mx.sym.FullyConnected(norm(net, name="norm", **options).tanh(), num_hidden=3, name="dense")
    symbol = mx.sym.SoftmaxOutput(net, name="softmax", normalization=normalization, use_ignore=True, ignore_label=0)
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(data=X.shape)[0]))
    weights = {name: np.random.RandomState(1).randn(*shapes[name]) / 3 for name in ("conv_weight", "dense_weight")}
    return symbol, {name: mx.nd.array(each) for name, each in weights.items()}


class Noisy(nn.Block):
    """It draws before and after the layers that wait for the other slices."""

    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.body = Branches(nn.BatchNorm)
            self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        outputs = self.body(self.dropout(x) + mx.nd.random.normal_like(x))
        return self.dropout(outputs) * (1 + mx.nd.random.uniform())


def noisy():
    return raymx.Model(made(Noisy()), loss=LOSS, sync_batch_norm=True)
