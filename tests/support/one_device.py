"""A one-device loop that is sensitive to any change."""

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn

from tests.support import habits
from tests.support.habits import network


def touchy(hybridizes):
    """Dropout, two networks, gradients of inputs, and weights that change while a call waits for its backward pass."""
    maker = network(nn.Dropout(0.3), outputs=6, hybridizes=hybridizes)
    critic = network(nn.BatchNorm(), nn.Dropout(0.3), hybridizes=hybridizes)
    for_maker, for_critic = (gluon.Trainer(each.collect_params(), "adam") for each in (maker, critic))
    for real, _ in habits.batches(shuffle=True):
        with autograd.record():
            fake = maker(mx.nd.random.normal(shape=(12, 6)))
            gap = critic(fake.detach()).square().mean() - critic(real).square().mean()
        gap.backward()
        for_critic.step(1)
        maker[3].weight.set_data(maker[3].weight.data() * 0.9)
        with autograd.record():
            score = critic(fake).square()
        score.backward()
        for_maker.step(1)
    return habits.weights(maker, critic)
