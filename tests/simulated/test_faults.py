"""Faults at every point of the protocol, in the simulated cluster. test_ray_faults.py has those of real processes."""

import functools
import itertools
import random

import numpy as np
import pytest

import raymx
from raymx import events
from raymx import protocol as m
from raymx.coordinator import recovery_log
from raymx.plan import overlap
from tests.support import nets
from tests.support.faults import X, calm, survive, y
from tests.support.nets import at_step, blobs, local, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster, is_of_step, strike


@functools.cache
def deliveries(slots, count, slices, servers, optimizer, least_shard_values):
    """How many messages a calm run has, so that a fault can fall on any of them."""
    cluster = Cluster(slots)
    seen = []
    cluster.board.watch = lambda to, packet: seen.append(type(packet.message))
    survive(cluster, raymx.Workers(count, slices=slices), optimizer, slices, kvstore=raymx.Store(servers=servers))
    return sum(kind not in (m.Snap, m.Snapped, m.KeepBlobs, m.KeptBlobs, m.DropBlobs) for kind in seen)


SCHEDULES = [
    pytest.param(range(first, first + 30), marks=[pytest.mark.slow] * (first >= 30)) for first in range(0, 300, 30)
]


@pytest.mark.parametrize("seeds", SCHEDULES, ids=str)
def test_random_fault_schedules_change_no_bit(seeds, monkeypatch):
    losses = 0
    replays = 0
    for seed in seeds:
        dice = random.Random(seed)
        monkeypatch.setattr(recovery_log.RecoveryLog, "is_due", lambda self, dice=dice: dice.random() < 0.25)
        monkeypatch.setattr(overlap, "LEAST_SHARD_VALUES", least := (1 << 18, 64)[seed % 2])
        slots = dice.choice([(5,), (2, 2, 1), (0, 3, 2), (1, 1, 1, 1, 1)])
        (count, slices) = dice.choice([(4, 4), (3, 5), (5, 5)])
        servers = dice.choice([None, None, 1, 3])
        cluster = Cluster(slots, seed)
        fired = []
        optimizer = dice.choice(["adam", "adam", "nadam"])
        first = dice.randrange(deliveries(slots, count, slices, servers, optimizer, least) * 9 // 10)
        fault = functools.partial(strike, cluster, dice, is_of_step(cluster, 1))
        for moment in [first, *(first + dice.choice([1, 3, 10, 30, 60]) for _ in range(dice.randint(0, 2)))]:
            counter = itertools.count()
            fired.append(cluster.when(lambda *_, c=counter, at=moment: next(c) == at, fault))
        options = {"optimizer": optimizer, "kvstore": raymx.Store(servers=servers)}
        try:
            result = survive(cluster, raymx.Workers(count, slices=slices), slices=slices, **options)
        except BaseException as error:
            raise AssertionError(f"schedule {seed} failed") from error
        assert fired[0], seed
        lost = of_kind(result.events, events.MemberLost)
        losses = losses + len(lost)
        replays = replays + sum(event.replayed > 0 for event in lost)
    assert losses >= 15 and replays >= 3


@pytest.mark.parametrize("step", [3, 4], ids=["mid-epoch", "last of the epoch"])
@pytest.mark.parametrize("point", [m.Train, m.Push, m.Relay, m.Report, m.Ready, m.Commit, m.Update, m.Weights])
@pytest.mark.parametrize("victim", ["worker-1", "server-0", "server-1"])
def test_a_death_at_any_point_of_a_step(victim, point, step):
    cluster = Cluster([2, 2])
    has_begun = is_of_step(cluster, step)
    fired = cluster.when(
        lambda to, packet: has_begun() and isinstance(packet.message, point), lambda: cluster.board.crash(victim)
    )
    result = survive(cluster)
    assert fired and [event.member for event in of_kind(result.events, events.MemberLost)] == [victim]


@pytest.mark.parametrize(
    "point", [m.Hello, m.Load, m.Serve, m.Serving, m.Attach, m.Subscribe, m.Evaluate, m.Snap, m.Snapped]
)
@pytest.mark.parametrize("victim", ["worker-1", "server-1"])
def test_a_death_during_start_up_evaluation_or_a_snapshot(victim, point):
    cluster = Cluster([2, 2])
    fired = cluster.when(lambda to, packet: isinstance(packet.message, point), lambda: cluster.board.crash(victim))
    survive(cluster)
    assert fired and victim not in cluster.members()


def test_a_node_with_a_worker_and_a_server():
    cluster = Cluster([2, 2])
    result = survive(cluster, callbacks=at_step(7, lambda: cluster.lose_node("node-1")))
    lost = of_kind(result.events, events.MemberLost)
    assert sorted(event.role for event in lost) == ["server", "worker", "worker"]
    assert all(event.replayed > 0 and "replayed" in str(event) for event in lost)


@pytest.mark.parametrize("kill", [False, True])
def test_a_new_rate_reaches_the_servers_and_is_replayed(kill):
    cluster = Cluster([2])
    seen = []
    trainer = cluster.trainer(nets.one_weight(), optimizer_params={"learning_rate": 0.1}, workers=2)
    callbacks = [seen.append, at_step(5, lambda: setattr(trainer, "learning_rate", 0.01))]
    result = trainer.fit(
        np.ones((20, 1)),
        num_epoch=1,
        batch_size=2,
        callbacks=callbacks + [at_step(7, lambda: cluster.board.crash("server-0"))] * kill,
    )
    assert result.model.arg_params["w_weight"].asscalar() == pytest.approx(-0.55)
    assert [event.learning_rate for event in of_kind(seen, events.StepDone)] == [0.1] * 5 + [0.01] * 5
    assert len(of_kind(seen, events.MemberLost)) == kill


@pytest.mark.parametrize("kvstore", ["dist_sync", "dist_async"])
def test_each_row_once_through_a_drain_a_kill_and_growth(kvstore):
    cluster = Cluster([2, 1, 1])
    counts = []
    trainer = cluster.trainer(nets.row_counter(103), workers=(1, 4), kvstore=kvstore, **nets.counting)

    def drain():
        cluster.draining.add("node-2")
        cluster.net.listened_s += 0.2  # Long enough for the notice to be seen.

    def grow():
        cluster.add_node(3)
        trainer.resize(5)

    actions = [at_step(1, drain), at_step(4, lambda: cluster.lose_node("node-1")), at_step(6, grow)]
    result = trainer.fit(
        np.arange(103),
        num_epoch=1,
        batch_size=12,
        callbacks=actions,
        batch_end_callback=lambda _: counts.append(len(trainer.status().workers)),
    )
    assert nets.uses(result.model) == [1] * 103
    assert counts[-1] == 5 and (
        kvstore == "dist_async" or [count for count, _ in itertools.groupby(counts)] == [4, 3, 2, 5]
    )


def test_a_drain_loses_nothing_even_if_it_takes_the_only_server():
    cluster = Cluster([0, 4])

    def drain():
        cluster.draining.add("node-1")
        cluster.net.listened_s += 0.2

    def vanish_while_paused(event):
        if isinstance(event, events.Waiting) and "node-1" in cluster.slots:
            cluster.lose_node("node-1")
            cluster.add_node(4)

    result = survive(cluster, callbacks=[at_step(2, drain), vanish_while_paused])
    assert [event.reason for event in of_kind(result.events, events.MemberLeft)] == ["its node is being drained"] * 4
    assert [(event.role, event.replayed) for event in of_kind(result.events, events.MemberLost)] == [("server", 0)]


def test_below_the_minimum_it_waits_visibly_and_goes_on():
    cluster = Cluster([1, 1])
    waits = []

    def add_a_node(event):
        if isinstance(event, events.Waiting):
            waits.append(event)
            cluster.add_node(1) if len(waits) == 2 else None

    survive(
        cluster,
        raymx.Workers((2, 4), slices=4),
        callbacks=[at_step(3, lambda: cluster.lose_node("node-1")), add_a_node],
    )
    assert [(event.step, event.what[:11]) for event in waits] == [(3, "2 worker(s)")] * 2


def test_a_wait_that_runs_out_is_an_error_and_the_weights_are_kept():
    cluster = Cluster([0, 2])
    kept = []
    trainer = cluster.trainer(nets.mlp(), workers=raymx.Workers((2, 2), start_timeout_s=30))
    actions = [at_step(3, lambda: kept.append(trainer.model)), at_step(3, lambda: cluster.lose_node("node-1"))]
    with pytest.raises(raymx.ClusterError, match=r"start_timeout_s=30 s of waiting for 2 worker.*can hold 0"):
        trainer.fit(X, y, batch_size=8, callbacks=actions)
    assert_same_bits(trainer.model, kept[0])


def test_stop_ends_a_pause():
    cluster = Cluster([1, 1])
    trainer = cluster.trainer(nets.mlp(), workers=(2, 2))
    actions = [at_step(3, lambda: cluster.lose_node("node-1")), lambda event: not isinstance(event, events.Waiting)]
    assert trainer.fit(X, y, batch_size=8, callbacks=actions).steps == 3


@pytest.mark.parametrize("rows", [103, 2])
def test_predictions_are_complete_and_in_order_despite_a_death(rows):
    cluster = Cluster([4])
    data = blobs(rows)[0]
    fired = cluster.when(
        lambda to, packet: isinstance(packet.message, m.Evaluate), lambda: cluster.board.crash("worker-0")
    )
    np.testing.assert_array_equal(
        cluster.trainer(calm().model, workers=4).predict(data, batch_size=10), calm().model.predict(data, batch_size=10)
    )
    assert fired


@pytest.mark.parametrize(("victim", "point"), [("worker-2", m.Train), ("server-1", m.Commit)])
def test_a_frozen_member_is_dropped_after_the_timeout_and_does_no_harm_when_it_wakes(victim, point):
    cluster = Cluster([2, 2])
    has_begun = is_of_step(cluster, 3)
    cluster.when(
        lambda to, packet: has_begun() and (to, type(packet.message)) == (victim, point),
        lambda: cluster.board.frozen.add(victim),
    )
    result = survive(cluster, callbacks=at_step(5, cluster.board.frozen.clear))
    (lost,) = of_kind(result.events, events.MemberLost)
    assert (lost.member, lost.reason[:12]) == (victim, "no heartbeat") and 10 < lost.seconds < 11
    assert point not in [
        type(packet.message) for packet in cluster.board.links[m.COORDINATOR, victim]
    ]  # It woke up, and did as it had been told.


def test_a_killed_worker_of_a_range_changes_no_bit_while_its_replacement_is_coming():
    cluster = Cluster([4])
    result = survive(cluster, None, callbacks=at_step(3, lambda: cluster.board.crash("worker-1")))
    assert of_kind(result.events, events.MemberLost)


def test_shards_move_to_a_node_that_joins_without_a_replay():
    cluster = Cluster([2])
    servers = []
    trains = []
    cluster.when(lambda to, packet: isinstance(packet.message, m.Train) and trains.append(packet.message.step), None)

    def add():
        cluster.add_node(2)
        cluster.net.listened_s += 0.2

    survive(
        cluster,
        raymx.Workers((2, 4), slices=4),
        callbacks=[at_step(2, add), at_step(8, lambda: servers.extend(cluster.members("server")))],
    )
    assert len(servers) == 2 and trains == sorted(trains)
    assert cluster.requests == [4, 0]


def test_a_step_that_keeps_killing_its_workers_ends_the_run():
    cluster = Cluster([2])
    kept = []
    cluster.board.watch = lambda to, packet: (
        isinstance(packet.message, m.Train) and packet.message.step == 4 and cluster.board.crash(to)
    )
    trainer = cluster.trainer(nets.mlp(), workers=2)
    with pytest.raises(raymx.ClusterError, match="step 5 keeps killing its members"):
        trainer.fit(X, y, batch_size=8)
    kept = local(nets.mlp()).fit(X, y, batch_size=8, callbacks=at_step(4, lambda: False))
    assert_same_bits(trainer.model, kept.model)


def test_an_iterators_batches_are_replayed_and_their_bytes_force_a_snapshot(monkeypatch):
    monkeypatch.setattr(recovery_log, "MOST_LOGGED_BYTES", 3 * X[:4].nbytes)
    monkeypatch.setattr(recovery_log, "LEAST_INTERVAL_S", 1e9)
    batches = [(X[at : at + 4], y[at : at + 4]) for at in range(0, 60, 4)]
    cluster = Cluster([2])
    result = cluster.trainer(nets.touchy(), workers=2).fit(
        iter(batches), num_epoch=1, callbacks=at_step(11, lambda: cluster.board.crash("server-0"))
    )
    assert_same_bits(result.model, local(nets.touchy()).fit(batches, num_epoch=1).model)
    assert 0 < of_kind(result.events, events.MemberLost)[0].replayed <= 4


@pytest.mark.parametrize("compression", ["fp16", {"type": "2bit", "threshold": 0.5}])
@pytest.mark.parametrize("servers", [None, 1])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_compressed_training_learns_across_nodes_and_through_a_loss(mode, servers, compression):
    cluster = Cluster([2, 2])
    store = raymx.Store(mode, servers=servers, compression=compression)
    trainer = cluster.trainer(nets.touchy(), workers=4, kvstore=store, optimizer="adam")
    result = trainer.fit(
        X, y, num_epoch=15, batch_size=20, callbacks=at_step(9, lambda: cluster.board.crash("server-0"))
    )
    assert of_kind(result.events, events.MemberLost) and result.model.score(X, y)["accuracy"] > 0.9
