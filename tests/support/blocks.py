"""Small Gluon Blocks."""

import mxnet as mx

from tests.support.nets import blobs, nn

X, y = blobs()
CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()


def started(block, *sample):
    mx.random.seed(3)
    block.initialize(mx.init.Normal(0.3))
    block(*(mx.nd.array(each[:2]) for each in sample or [X]))
    return block


class Imperative(mx.gluon.Block):
    """It cannot be traced, shares a layer's weights, and has a layer that it never uses."""

    def __init__(self):
        super().__init__()
        self.first = nn.Dense(6, in_units=6)
        self.unused = nn.Dense(2, in_units=2)
        self.out = nn.Dense(3)
        self.again = nn.Dense(6, in_units=6, params=self.first.params)

    def forward(self, x):
        return self.out(mx.nd.tanh(self.again(mx.nd.tanh(self.first(x.reshape(len(x), -1))))))
