"""Blocks whose passes assign to Parameters, and losses that call Blocks."""

import mxnet as mx

import raymx
from tests.support.changes import CROSS_ENTROPY, FIT, X, plain, sgd, y
from tests.support.nets import at_step, nn
from tests.support.oracle import assert_close


def layers(*middle, inputs=6, seed=1, prefix=None):
    block = nn.HybridSequential(prefix=prefix)
    with block.name_scope():
        block.add(nn.Dense(8, "tanh", in_units=inputs), *middle, nn.Dense(3, in_units=8))
    mx.random.seed(seed)
    block.initialize(mx.init.Xavier())
    return block


class Assigning(nn.Block):
    def __init__(self, assign):
        super().__init__()
        self.assign = assign
        self.student = layers()
        self.teacher = layers()
        self.teacher.collect_params().setattr("grad_req", "null")
        self.embedding = nn.Embedding(2, 3, sparse_grad=True)
        self.whole = self.params.get("whole", shape=(1,), init="zeros", dtype="int32", grad_req="null")
        self.real = self.params.get("real", shape=(1,), init="zeros", grad_req="null")
        self.calls = 0
        self.embedding.initialize()
        self.params.initialize()

    def forward(self, x):
        with mx.autograd.pause():
            self.assign(self, x)
            scale = 1 + (self.whole.data().astype("float32") + self.real.data()) / 8
        return (self.student(x) + self.teacher(x) + self.embedding(x[:, 0] > 0)) * scale


def normalise(block, x):
    block.student[1].weight.set_data(mx.nd.L2Normalization(block.student[1].weight.data()))


def with_critic(*, hybridizes=False, prefix=None, judges_labels=False):
    critic = layers(nn.BatchNorm(in_channels=8), inputs=3, seed=2, prefix=prefix)
    critic.hybridize(hybridizes)

    def loss(scores, label):
        judged, other = (label.one_hot(3), scores) if judges_labels else (scores, label.one_hot(3))
        return CROSS_ENTROPY(scores, label) + (critic(judged) - other).square().mean(1) / 4

    return critic, loss


def halving(block):
    return lambda: block[0].weight.set_data(block[0].weight.data() / 2)


def critic_run(hybridizes, judges_labels=False, **options):
    critic, loss = with_critic(hybridizes=hybridizes, judges_labels=judges_labels)
    trainer = raymx.Trainer(raymx.Model(layers(), loss=loss), optimizer=sgd(), workers=2, verbose=False, **options)
    with trainer:
        model = trainer.fit(X, y, callbacks=at_step(3, halving(critic)), **FIT).model
    expected_critic, loss = with_critic(hybridizes=hybridizes, judges_labels=judges_labels)
    expected = plain(layers(), loss, after_step=lambda step: halving(expected_critic)() if step == 3 else None)
    assert_close(model.net, expected)
    assert_close(critic, expected_critic)
    return model
