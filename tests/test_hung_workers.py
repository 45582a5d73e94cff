"""A worker that lives and does not answer: its work goes to idle ones too, and the first answer counts."""

import contextlib
import os
import signal
import time

import mxnet as mx
import pytest

import raymx
from raymx import events
from raymx import messages as m
from tests.support import nets, tables
from tests.support.nets import at_step, blobs, local, nn, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster

X, y = blobs(60)
FIT = {"num_epoch": 2, "batch_size": 12}


def hang_at(cluster, victim, kind, step):
    def is_due(to, packet):
        return to == victim and isinstance(packet.message, kind) and packet.message.step >= step

    return cluster.when(is_due, lambda: cluster.board.hang(victim))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("victim", "kind", "step"), [("worker-0", m.Train, 0), ("worker-3", m.Train, 3), ("worker-1", m.Evaluate, 5)]
)
@pytest.mark.parametrize("replicas", [1, 2])
def test_its_work_is_done_by_others_and_it_is_replaced(victim, kind, step, replicas, seed):
    cluster = Cluster([2, 2], seed)
    fired = hang_at(cluster, victim, kind, step)
    trainer = cluster.trainer(nets.touchy(), workers=4, optimizer="adam", kvstore=raymx.Store(replicas=replicas))
    result = trainer.fit(X, y, eval_data=(X, y), **FIT)
    (lost,) = of_kind(result.events, events.MemberLost)
    assert fired and (lost.member, lost.replayed) == (victim, 0) and "it hung for" in lost.reason
    calm = local(nets.touchy(), 4, optimizer="adam").fit(X, y, eval_data=(X, y), **FIT)
    assert_same_bits(result.model, calm.model)
    assert [each["val-accuracy"] for each in result.history] == [each["val-accuracy"] for each in calm.history]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_late_worker_that_answers_first_counts_and_stays(replicas, seed):
    cluster = Cluster([2, 2, 1], seed)
    hang_at(cluster, "worker-1", m.Train, 3)

    def swap():
        cluster.board.hung.clear()
        cluster.board.hang("worker-2")

    def is_backup(to, packet):
        return to == "worker-2" and isinstance(packet.message, m.Train) and packet.message.is_backup

    backed_up = cluster.when(is_backup, swap)
    cluster.when(lambda to, packet: backed_up and isinstance(packet.message, m.Commit), cluster.board.hung.clear)
    options = {"optimizer": "adam", "kvstore": raymx.Store(replicas=replicas)}
    result = cluster.trainer(nets.touchy(), workers=5, **options).fit(X, y, **FIT)
    assert backed_up and not of_kind(result.events, events.MemberLost)
    assert_same_bits(result.model, local(nets.touchy(), 5, optimizer="adam").fit(X, y, **FIT).model)


def test_with_a_table(monkeypatch):
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1")
    cluster = Cluster([2, 1])
    fired = hang_at(cluster, "worker-2", m.Train, 3)
    result = cluster.trainer(tables.embedding(), workers=3).fit(tables.IDS, tables.LABELS, **FIT)
    assert fired and of_kind(result.events, events.MemberLost)
    assert_same_bits(result.model, local(tables.embedding(), 3).fit(tables.IDS, tables.LABELS, **FIT).model)


def test_within_steps_that_the_server_runs_by_itself(monkeypatch):
    monkeypatch.setattr("raymx.fit.grants.GRANT_S", 1e9)
    cluster = Cluster([2])
    fired = cluster.when(lambda to, packet: isinstance(packet.message, m.Grant), lambda: cluster.board.hang("worker-1"))
    result = cluster.trainer(nets.mlp(), workers=2).fit(X, y, num_epoch=1, batch_size=2)
    assert fired and of_kind(result.events, events.MemberLost)
    assert_same_bits(result.model, local(nets.mlp()).fit(X, y, num_epoch=1, batch_size=2).model)


def test_in_async_mode():
    cluster = Cluster([3])
    fired = hang_at(cluster, "worker-1", m.Train, 2)
    trainer = cluster.trainer(nets.row_counter(60), workers=3, kvstore="dist_async", **nets.counting)
    assert nets.uses(trainer.fit(list(range(60)), num_epoch=2, batch_size=6).model) == [2] * 60
    assert fired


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
    monkeypatch.setattr("raymx.runtime.backups.LEAST_PATIENCE_S", 2.0)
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
