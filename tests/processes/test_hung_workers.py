"""The tests of simulated/test_hung_workers.py that need real processes."""

import contextlib
import os
import signal
import time

import mxnet as mx
import pytest

import raymx
from raymx import events
from tests.support import nets
from tests.support.nets import at_step, blobs, local, nn, of_kind
from tests.support.oracle import assert_same_bits

X, y = blobs(60)
FIT = {"num_epoch": 2, "batch_size": 12}


class Trapped(nn.Block):
    """On a worker, it does once what a file in its folder tells it to."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.driver = os.getpid()
        self.layers = nn.Sequential()
        self.layers.add(nn.Dense(16, in_units=6), nn.BatchNorm(in_channels=16), nn.Dense(3, in_units=16))
        mx.random.seed(0)
        self.initialize(mx.init.Xavier())

    def is_told(self, order):
        with contextlib.suppress(FileNotFoundError):
            if os.getpid() != self.driver:
                os.remove(self.folder / order)
                return True
        return False

    def forward(self, x):
        if self.is_told("hang"):
            time.sleep(3600)
        if self.is_told("die in the first half"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.is_told("die in the second half"):
            plain = mx.autograd.backward

            def backward(heads, head_gradients=None, **options):
                if head_gradients is not None:  # The loss's own backward pass has none.
                    os.kill(os.getpid(), signal.SIGKILL)
                plain(heads, **options)

            mx.autograd.backward = backward
        return self.layers(x)


def contrastive(z, label):
    same = label.reshape(-1, 1) == label.reshape(1, -1)
    return -(mx.nd.dot(z, z.T).log_softmax() * same).sum(1) / same.sum(1)


@pytest.mark.usefixtures("private_ray")
def test_real_workers_die_in_either_half_or_hang_and_a_loss_that_mixes_rows_keeps_its_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("raymx.plan.membership.LEAST_PATIENCE_S", 2.0)
    orders = {2: "die in the first half", 4: "die in the second half", 7: "hang"}
    with raymx.Trainer(raymx.Model(Trapped(tmp_path), loss=contrastive), workers=2, verbose=False) as trainer:

        def tell(order):
            trainer.resize(2)  # So that the next step waits for the last one's replacement.
            (tmp_path / order).touch()

        result = trainer.fit(
            X, y, callbacks=[at_step(step, lambda each=each: tell(each)) for step, each in orders.items()], **FIT
        )
    assert ["hung" in each.reason for each in of_kind(result.events, events.MemberLost)] == [False, False, True]
    assert not list(tmp_path.iterdir()) and "joined for the loss" in nets.notices(result)[0]
    assert_same_bits(result.model, local(raymx.Model(Trapped(tmp_path), loss=contrastive)).fit(X, y, **FIT).model)
