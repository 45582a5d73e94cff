"""Steps that the server runs by itself, when no callback needs each one's word. A callback gives the run without."""

import functools
import itertools
import random
import threading

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import events
from raymx import messages as m
from raymx.report.event_bus import EventBus
from tests.support import nets, tables
from tests.support.nets import at_step, blobs, local, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster, strike
from tests.test_gluon import CROSS_ENTROPY, Imperative, dense, started

X, y = blobs(203)
FIT = {"num_epoch": 2, "batch_size": 6}
WORKERS = raymx.Workers(3, slices=3)


@pytest.fixture(autouse=True)
def steps_of_any_length_are_granted(monkeypatch):
    monkeypatch.setattr("raymx.fit.grants.GRANT_S", 1e9)


def stepwise(event):
    """A callback."""


def halving():
    return {"learning_rate": 0.1, "momentum": 0.9, "lr_scheduler": mx.lr_scheduler.FactorScheduler(7, 0.5)}


def train(cluster, model=None, data=(X, y), settings=None, **options):
    """Returns the result, and every StepDone without its times."""
    steps = []
    emit = EventBus.emit

    def hear(bus, event):
        if isinstance(event, events.StepDone):
            steps.append((event.step, event.epoch, event.nbatch, event.rows, event.learning_rate))
        emit(bus, event)

    settings = {"optimizer_params": halving(), "workers": WORKERS, "kvstore": raymx.Store(servers=1)} | (settings or {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EventBus, "emit", hear)
        return cluster.trainer(nets.touchy(20) if model is None else model, **settings).fit(
            *data, **FIT | options
        ), steps


@functools.cache
def calm():
    return train(Cluster([3]), callbacks=stepwise)


def assert_same_run(got, expected):
    assert_same_bits(got[0].model, expected[0].model)
    assert got[1] == expected[1]
    np.testing.assert_equal(*([each | {"seconds": 0} for each in run[0].history] for run in (got, expected)))


def granted(packets):
    return [commit.step for packet in packets for commit in packet.message.commits]


@pytest.mark.parametrize("slots", [[3], [1, 2]], ids=["near", "far"])
def test_most_steps_are_granted_and_the_run_is_the_same(slots):
    cluster = Cluster(slots)
    grants = cluster.record(m.Grant)
    commits = cluster.record(m.Commit)
    assert_same_run(train(cluster), calm())
    assert sorted(granted(grants) + [each.message.step for each in commits]) == list(range(1, 69))
    assert len(commits) < 20


@pytest.mark.parametrize("kind", ["idle layers", "table"])
def test_other_models(kind, monkeypatch):
    def run(cluster, **options):
        if kind == "table":
            return train(cluster, tables.touchy(), (tables.IDS, tables.LABELS), batch_size=3, **options)
        settings = {"optimizer_params": {"wd": 0.1}}
        return train(cluster, raymx.Model(started(Imperative()), loss=CROSS_ENTROPY), settings=settings, **options)

    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1")
    cluster = Cluster([3])
    grants = cluster.record(m.Grant)
    assert_same_run(run(cluster), run(Cluster([3]), callbacks=stepwise))
    assert grants


@pytest.mark.parametrize("seeds", [range(first, first + 20) for first in (0, 20, 40)], ids=str)
def test_faults_within_a_grant_change_no_bit_and_no_figure(seeds):
    cut_short = 0
    for seed in seeds:
        dice = random.Random(seed)
        cluster = Cluster(dice.choice([(3,), (2, 2), (0, 3)]), seed)
        grants = cluster.record(m.Grant)
        revokes = cluster.record(m.Revoke)
        fault = functools.partial(strike, cluster, dice, lambda: True)
        first = dice.randrange(200)
        fired = [
            cluster.when(lambda *_, c=itertools.count(), at=moment, grants=grants: grants and next(c) == at, fault)  # noqa: B008
            for moment in (first, first + dice.choice([1, 3, 100]))
        ]
        try:
            assert_same_run(train(cluster), calm())
        except BaseException as error:
            raise AssertionError(f"schedule {seed} failed") from error
        assert fired[0]
        cut_short += bool(revokes)
    assert cut_short >= 3


def test_a_step_that_is_not_finite_is_skipped_as_ever():
    rows = np.ones((120, 1))
    rows[50:52] = 3e38

    def run(cluster, **options):
        return train(cluster, nets.one_weight(), (rows,), batch_size=4, shuffle=False, **options)

    cluster = Cluster([3])
    grants = cluster.record(m.Grant)
    got = run(cluster)
    assert_same_run(got, run(Cluster([3]), callbacks=stepwise))
    assert [event.step for event in of_kind(got[0].events, events.StepSkipped)] == [13, 43]
    assert {13, 43} <= set(granted(grants))
    assert [each.message.inspects for each in (grants[0], grants[-1])] == [False, True]


def test_checkpoints_come_at_their_steps(tmp_path):
    cluster = Cluster([3])
    grants = cluster.record(m.Grant)
    train(cluster, settings={"checkpoint": raymx.Checkpoints(tmp_path, every_steps=15, keep=9)})
    assert grants and [int(each.name[5:]) for each in sorted(tmp_path.glob("step-*"))] == [15, 30, 34, 45, 60, 68]
    stopped, _ = train(Cluster([3]), callbacks=at_step(45, lambda: False))
    assert_same_bits(raymx.Model.load(tmp_path / "step-000045/model"), stopped.model)


def test_a_stop_ends_a_grant_and_the_model_is_that_of_the_last_step():
    cluster = Cluster([3])
    trainer = cluster.trainer(nets.touchy(20), workers=WORKERS, optimizer_params=halving())

    def is_granted_push(to, packet):
        return isinstance(packet.message, m.Push) and packet.message.report

    def freeze_and_stop():
        cluster.board.frozen.add("worker-0")
        stopper = threading.Thread(target=trainer.stop)
        stopper.start()
        stopper.join()

    pushes = itertools.count()
    cluster.when(lambda *delivery: is_granted_push(*delivery) and next(pushes) == 10, freeze_and_stop)
    result = trainer.fit(X, y, **FIT)
    assert 9 < result.steps < 17 and not of_kind(result.events, events.MemberLost)
    assert_same_bits(result.model, train(Cluster([3]), callbacks=at_step(result.steps, lambda: False))[0].model)


def test_an_error_within_a_grant_leaves_the_last_good_weights():
    ids = tables.IDS.copy()
    ids[40] = -1
    trainer = local(tables.embedding(), 3)
    with pytest.raises(raymx.InputError, match="the id -1"):
        trainer.fit(ids, tables.LABELS, batch_size=3, shuffle=False)
    assert trainer.status().step == 13
    plain = local(tables.embedding(), 3).fit(ids[:39], tables.LABELS[:39], num_epoch=1, batch_size=3, shuffle=False)
    assert_same_bits(trainer.model, plain.model)


def test_steps_whose_slices_wait_for_each_other_are_not_granted():
    def loss(outputs, labels):
        return CROSS_ENTROPY(outputs - outputs.mean(0, keepdims=True), labels)

    cluster = Cluster([3])
    grants = cluster.record(m.Grant)
    result, _ = train(cluster, raymx.Model(started(dense()), loss=loss))
    assert result.steps == 68 and not grants
