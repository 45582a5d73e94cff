"""Tables and replicas through losses and changes of servers, in the simulated cluster."""

import functools
import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raymx
from raymx import protocol as m
from raymx.coordinator import recovery_log
from raymx.plan import overlap
from raymx.plan.membership import choose_holders
from raymx.plan.snapshots import snapshot_interval, time_between_failures
from raymx.tables import array as tables_array
from tests.support import tables
from tests.support.nets import at_step, local
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster, is_of_step, strike
from tests.support.table_faults import calm, replayed, train
from tests.support.tables import IDS, LABELS, cut_tables  # noqa: F401

WORKERS = raymx.Workers(4, slices=4)


def survive(cluster, *callbacks, optimizer="adam", workers=WORKERS, checkpoint=None, **store):
    settings = {"optimizer": optimizer, "workers": workers, "kvstore": raymx.Store(**store), "checkpoint": checkpoint}
    result = train(cluster.trainer(tables.touchy(), **settings), callbacks=callbacks)
    assert_same_bits(result.model, calm(optimizer).model)
    assert [each | {"seconds": 0} for each in result.history] == [
        each | {"seconds": 0} for each in calm(optimizer).history
    ]
    return result


SCHEDULES = [
    pytest.param(range(first, first + 20), marks=[pytest.mark.slow] * (first >= 20)) for first in range(0, 200, 20)
]


@pytest.mark.parametrize("seeds", SCHEDULES, ids=str)
def test_random_fault_schedules_change_no_bit(seeds, monkeypatch):
    """RMSProp changes every row in every step, and Nadam keeps the tables whole."""
    monkeypatch.setattr(tables_array, "MOST_LAYERS", 1)
    losses = []
    for seed in seeds:
        dice = random.Random(seed)
        monkeypatch.setattr(recovery_log.RecoveryLog, "is_due", lambda self, dice=dice: dice.random() < 0.4)
        monkeypatch.setattr(overlap, "LEAST_SHARD_VALUES", dice.choice([1 << 18, 64]))
        cluster = Cluster(dice.choice([(5,), (2, 2, 1), (0, 3, 2), (1, 1, 1, 1, 1)]), seed)
        fault = functools.partial(strike, cluster, dice, is_of_step(cluster, 1))
        has_begun = is_of_step(cluster, step) if (step := dice.randrange(8)) else lambda: True
        first = dice.randrange(40)
        fired = []
        # A fourth fault could kill the third replacement in a row, which rightly ends a run.
        for moment in [first, *(first + dice.choice([1, 3, 10, 30, 60, 100]) for _ in range(dice.randint(0, 2)))]:
            counter = itertools.count()
            fired.append(cluster.when(lambda *_, c=counter, at=moment, on=has_begun: on() and next(c) == at, fault))
        store = {"servers": dice.choice([None, None, 3]), "replicas": dice.choice([1, 2])}
        try:
            losses += replayed(survive(cluster, optimizer=dice.choice(["adam"] * 3 + ["rmsprop", "nadam"]), **store))
        except BaseException as error:
            raise AssertionError(f"schedule {seed} failed") from error
        assert fired[0], seed
    assert len(losses) >= 10 and any(losses)


@pytest.mark.parametrize(
    "point", [m.Train, m.FetchRows, m.FetchedRows, m.PushRows, m.Relay, m.Ready, m.Commit, m.Weights]
)
@pytest.mark.parametrize("victim", ["server-0", "server-2"])
def test_with_replicas_a_servers_death_at_any_point_replays_nothing(victim, point):
    cluster = Cluster([2, 1, 1])
    has_begun = is_of_step(cluster, 3)
    cluster.when(
        lambda to, packet: has_begun() and isinstance(packet.message, point), lambda: cluster.board.crash(victim)
    )
    assert replayed(survive(cluster, replicas=2)) == [0]


def test_the_replica_is_made_whole_again_so_that_the_next_loss_replays_nothing_either():
    cluster = Cluster([4])
    kills = [at_step(step, functools.partial(cluster.board.crash, f"server-{at}")) for at, step in enumerate([1, 4, 7])]
    assert replayed(survive(cluster, *kills, replicas=2)) == [0, 0, 0]


@pytest.mark.parametrize("slots", [(2, 2), (0, 4)])
def test_a_replica_is_on_another_node_so_a_nodes_loss_replays_nothing(slots):
    cluster = Cluster(slots)

    def replace_node():
        cluster.lose_node("node-1")
        cluster.add_node(4)

    assert set(replayed(survive(cluster, at_step(3, replace_node), replicas=2))) == {0}


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_loss_of_every_server_is_survived(replicas, monkeypatch):
    cluster = Cluster([2, 2])
    monkeypatch.setattr(recovery_log.RecoveryLog, "is_due", lambda log: log.latest.step < 3)
    result = survive(
        cluster, at_step(6, lambda: list(map(cluster.board.crash, cluster.members("server")))), replicas=replicas
    )
    assert len(replayed(result)) == 2 and 0 < min(replayed(result)) < 6


def test_a_checkpoint_whose_server_dies_is_written_from_the_replica(tmp_path):
    cluster = Cluster([2, 2])
    has_begun = is_of_step(cluster, 3)
    board = cluster.board
    post = board.post
    board.post = lambda to, packet: (
        None if packet.sender == "server-1" and isinstance(packet.message, m.Snapped) else post(to, packet)
    )
    cluster.when(
        lambda to, packet: has_begun() and isinstance(packet.message, m.Commit), lambda: board.crash("server-1")
    )
    result = survive(cluster, checkpoint=raymx.Checkpoints(tmp_path, every_steps=2, keep=9), replicas=2)
    assert replayed(result) == [0]
    stopped = train(local(tables.touchy(), WORKERS, optimizer="adam"), callbacks=at_step(2, lambda: False))
    assert_same_bits(raymx.Model.load(tmp_path / "step-000002/model"), stopped.model)


@pytest.mark.parametrize("compression", ["fp16", {"type": "2bit", "threshold": 0.01}])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_replica_has_its_owners_bits_under_compression(mode, compression, tmp_path):
    cluster = Cluster([2, 1, 1])
    shares = cluster.record(m.Snapped)
    store = raymx.Store(mode, compression=compression, replicas=2)
    train(cluster.trainer(tables.touchy(), optimizer="adam", workers=4, kvstore=store, checkpoint=tmp_path))
    copies = {}
    for packet in shares:
        values = b"".join(array.tobytes() for array in packet.arrays)
        copies.setdefault((packet.message.ticket, packet.message.place), []).append(values)
    pairs = [each for each in copies.values() if len(each) == 2]
    assert len(pairs) >= 3 and all(owners == replicas for owners, replicas in pairs)


@pytest.mark.parametrize("change", ["join", "drain"])
def test_stripes_move_from_server_to_server(change):
    cluster = Cluster([2] if change == "join" else [2, 2])
    stripes = cluster.record(m.Stripe)

    def act():
        cluster.add_node(2) if change == "join" else cluster.draining.add("node-1")
        cluster.net.listened_s += 0.2

    survive(cluster, at_step(2, act), workers=raymx.Workers((2, 4), slices=4))
    assert {packet.sender for packet in stripes} == {"server-0" if change == "join" else "server-1"}
    assert len(stripes) == 16 and all(packet.arrays for packet in stripes)  # Half of each table.


def test_after_a_loss_only_the_lost_stripes_come_from_the_driver(monkeypatch):
    cluster = Cluster([1, 1, 1, 1])
    stripes = cluster.record(m.Stripe)
    monkeypatch.setattr(recovery_log.RecoveryLog, "is_due", lambda log: log.latest.step < 5)
    result = survive(cluster, at_step(7, lambda: cluster.board.crash("server-2")))
    assert min(replayed(result)) > 0
    assert 0 < sum(packet.sender == m.COORDINATOR for packet in stripes) <= 8


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9))
def test_a_replica_is_another_server_and_on_another_node_if_there_is_one(nodes):
    for place, (owner, *replicas) in enumerate(choose_holders(nodes, 2)):
        assert owner == place and len(replicas) == min(1, len(nodes) - 1) and owner not in replicas
        assert all(nodes[each] != nodes[owner] for each in replicas) or len(set(nodes)) == 1


@given(st.floats(0.01, 5), st.floats(10, 10_000), st.floats(0.1, 1))
def test_no_shorter_or_longer_interval_wastes_less(cost_s, between_failures_s, factor):
    def wasted(interval_s):
        return cost_s / interval_s + interval_s / 2 / between_failures_s

    best_s = snapshot_interval(cost_s, 1e9, between_failures_s)
    assert wasted(best_s) <= min(wasted(best_s * factor), wasted(best_s / factor)) * (1 + 1e-9)


def test_losses_are_forgotten_as_time_passes():
    assert time_between_failures(0, [], 100) == np.inf
    assert time_between_failures(0, [1000, 1010, 1020, 1030, 1040], 1040) == 10
    assert time_between_failures(0, [10, 20], 2000) == 1000


def test_snapshots_come_more_often_after_losses(monkeypatch):
    monkeypatch.setattr(recovery_log, "LEAST_INTERVAL_S", 1e9)

    def snapshots(*callbacks):
        snaps = cluster.record(m.Snap)
        train(cluster.trainer(tables.touchy(), workers=2), num_epoch=8, callbacks=callbacks)
        return len(snaps)

    cluster = Cluster([2])
    assert snapshots() == 1  # At the end.
    cluster = Cluster([2])
    assert snapshots(at_step(3, lambda: cluster.board.crash("server-0"))) > 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": 0}, "at least 1"),
        ({"replicas": 3}, "2 at most"),
        ({"replicas": 2, "servers": 1}, "as many servers"),
    ],
)
def test_replicas_that_cannot_be_are_refused(settings, message):
    with pytest.raises(raymx.InputError, match=message):
        raymx.Store(**settings)


def test_a_drain_that_is_noticed_while_the_servers_take_up_their_shards():
    cluster = Cluster([1, 3])
    lost = []

    def drain():
        cluster.draining.add("node-1")
        cluster.net.listened_s += 0.2

    fired = cluster.when(lambda to, packet: lost and isinstance(packet.message, m.Serve), drain)
    result = survive(cluster, at_step(3, lambda: lost.append(cluster.board.crash("server-0"))))
    assert fired and replayed(result) == [3]
