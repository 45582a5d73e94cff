"""Shards that travel while a pass runs. Here the least shard is tiny, so that small networks have many."""

import time
from threading import Thread

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import events
from raymx import protocol as m
from raymx.fit import setup
from raymx.mxnet_private import gate
from raymx.network.program import Device
from raymx.network.symbol.runner import SymbolRunner
from raymx.plan import overlap
from raymx.worker.worker import Worker
from tests.support import nets, sequences
from tests.support.nets import blobs, local, nn, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster

FIT = {"num_epoch": 2, "batch_size": 8}
# LAMB keeps tensors whole, so there are two shards. The second leaves early unless it holds aux states or sparse rows.
ALL_SHARDS_LEAVE_LAST = {("sparse", "lamb"), ("batch norm", "lamb")}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(overlap, "LEAST_SHARD_VALUES", 16)


class Moody(mx.gluon.Block):
    """Its middle layer has a gradient in some steps only."""

    def __init__(self):
        super().__init__(prefix="moody_")
        with self.name_scope():
            self.first = nn.Dense(60, "tanh")
            self.middle = nn.Dense(60, in_units=60)
            self.last = nn.Dense(3)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(self.middle(hidden) if x.sum().asscalar() > 0 else hidden)


JOBS = {
    "batch norm": lambda: (nets.touchy(), blobs(24)),
    "convolutions": lambda: (nets.convnet(), nets.images()),
    "a block": lambda: (raymx.Model(Moody(), loss=mx.gluon.loss.SoftmaxCrossEntropyLoss()), blobs(24)),
    "sparse": sequences.wide_and_sparse,
    "buckets": lambda: (
        raymx.Model(sequences.lstm("NT", normalization="null"), default_bucket_key=7),
        (sequences.sentences("NT"),),
    ),
}


def train(trainer_of, job, **options):
    model, data = JOBS[job]()
    return trainer_of(model, **options).fit(*data, **FIT, clip_global_norm=0.5)


@pytest.mark.parametrize("ctx", [mx.cpu(0), mx.cpu(1)], ids=["in place", "staged"])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_gradients_that_leave_early_change_no_bit(job, optimizer, ctx, monkeypatch):
    monkeypatch.setattr(setup, "device_of", lambda workers: Device(ctx))
    calm = train(local, job, workers=3, optimizer=optimizer)
    cluster = Cluster([2, 1])
    early = cluster.when(lambda to, packet: isinstance(packet.message, m.Push) and packet.message.shards, lambda: None)
    assert_same_bits(train(cluster.trainer, job, workers=3, optimizer=optimizer).model, calm.model)
    assert bool(early) == ((job, optimizer) not in ALL_SHARDS_LEAVE_LAST)


@pytest.fixture
def early_starts(monkeypatch):
    """Lets a worker hold up this process's engine, which is safe as long as it is the only one. Lists its starts."""
    monkeypatch.setattr(Cluster, "worker", staticmethod(Worker))
    starts = []
    begin = SymbolRunner.begin
    monkeypatch.setattr(SymbolRunner, "begin", lambda *arguments: starts.append(begin(*arguments)) or starts[-1])
    return starts


@pytest.mark.parametrize("ctx", [mx.cpu(0), mx.cpu(1)], ids=["in place", "staged"])
@pytest.mark.parametrize("job", ["batch norm", "convolutions"])
@pytest.mark.parametrize("slices", [1, 2])
def test_a_pass_that_begins_before_its_last_weights_changes_no_bit(job, slices, ctx, early_starts, monkeypatch):
    monkeypatch.setattr(setup, "device_of", lambda workers: Device(ctx))
    options = {"workers": raymx.Workers(1, slices=slices), "optimizer": "adam"}
    calm = train(local, job, **options)
    assert not early_starts
    for seed in range(3):
        result = train(Cluster([1], seed).trainer, job, kvstore=raymx.Store(servers=3), **options)
        assert_same_bits(result.model, calm.model)
    assert any(early_starts)


def test_a_layer_awaits_the_copy_of_its_late_bias_however_slow_that_is(early_starts, monkeypatch):
    options = {"workers": 1, "optimizer": "adam"}
    calm = train(local, "convolutions", **options)

    def hold_until(arrays, moment):
        """Lets the engine go on as soon as it may, before any callback of `moment`."""
        gate.hold(arrays, 0, lambda release: Thread(target=lambda: (moment.result(), release(""))).start())

    copy = np.copyto
    monkeypatch.setattr(gate, "hold_until", hold_until)
    monkeypatch.setattr(np, "copyto", lambda *arguments, **keywords: time.sleep(0.005) or copy(*arguments, **keywords))
    result = train(Cluster([1]).trainer, "convolutions", kvstore=raymx.Store(servers=3), **options)
    assert any(early_starts)
    assert_same_bits(result.model, calm.model)


@pytest.mark.parametrize("victim", ["server-0", "server-1", "server-2"])
def test_a_server_dies_while_a_pass_awaits_its_weights(victim, early_starts):
    calm = train(local, "batch norm", workers=1, optimizer="adam")
    cluster = Cluster([1], 1)
    fired = cluster.when(lambda to, packet: any(early_starts), lambda: cluster.board.crash(victim))
    result = train(cluster.trainer, "batch norm", workers=1, optimizer="adam", kvstore=raymx.Store(servers=3))
    assert fired and [event.member for event in of_kind(result.events, events.MemberLost)] == [victim]
    assert_same_bits(result.model, calm.model)
