"""A worker that lives and does not answer: its work goes to idle ones too, and the first answer counts."""

import pytest

import raymx
from raymx import events
from raymx import protocol as m
from tests.support import nets, tables
from tests.support.nets import blobs, local, of_kind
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


def test_a_replacement_whose_first_pass_is_slow_is_kept():
    cluster = Cluster([2])
    fired = hang_at(cluster, "worker-2", m.Train, 0)
    woken = cluster.when(lambda to, packet: cluster.board.hung.get("worker-2", 0) > 12, cluster.board.hung.clear)
    crash = nets.at_step(2, lambda: cluster.board.crash("worker-1"))
    result = cluster.trainer(nets.mlp(), workers=2).fit(X, y, callbacks=crash, num_epoch=8, batch_size=12)
    assert fired and woken and [each.member for each in of_kind(result.events, events.MemberLost)] == ["worker-1"]


def test_in_async_mode():
    cluster = Cluster([3])
    fired = hang_at(cluster, "worker-1", m.Train, 2)
    trainer = cluster.trainer(nets.row_counter(60), workers=3, kvstore="dist_async", **nets.counting)
    assert nets.uses(trainer.fit(list(range(60)), num_epoch=2, batch_size=6).model) == [2] * 60
    assert fired
