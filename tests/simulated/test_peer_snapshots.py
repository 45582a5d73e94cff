"""Snapshots that the servers keep for each other, and a submitted run whose driver dies between any two messages."""

import dataclasses
import itertools
import random

import pytest

import raymx
from raymx import events
from raymx import protocol as m
from raymx.coordinator.recovery_log import RecoveryLog
from raymx.detached.manifests import Manifests
from raymx.runtime import stages, submitted
from tests.support import nets
from tests.support.faults import FIT, X, calm, figures, survive, y
from tests.support.nets import at_step, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster


@pytest.fixture
def at_every_step(monkeypatch):
    monkeypatch.setattr(RecoveryLog, "is_due", lambda log: True)


def test_on_several_nodes_no_snapshot_or_restore_passes_through_the_driver(at_every_step):
    cluster = Cluster([0, 2, 1, 1])
    shares = cluster.record(m.Snapped)
    serves = cluster.record(m.Serve)
    copies = []
    count = at_step(5, lambda: copies.extend(name for each in cluster.blob_stores.values() for name in each.blobs))
    result = survive(cluster, callbacks=[count, at_step(6, lambda: cluster.lose_node("node-2"))])
    assert copies and {event.replayed for event in of_kind(result.events, events.MemberLost)} <= {0, 1, 2, 3}
    assert len({m.ticket_of(name) for name in copies}) <= 2  # The older ones are dropped.
    assert len({packet.message.ticket for packet in shares if packet.arrays}) == 1  # That of the result.
    restores = [packet for packet in serves if packet.message.restore and packet.message.step]
    assert restores and not any(packet.arrays for packet in restores)


def test_the_loss_of_both_keepers_goes_back_to_the_drivers_snapshot(at_every_step):
    cluster = Cluster([0, 2, 2])

    def lose_all():
        for node in ("node-1", "node-2"):
            cluster.lose_node(node)
            cluster.add_node(2)

    result = survive(cluster, callbacks=at_step(6, lose_all))
    assert {event.replayed for event in of_kind(result.events, events.MemberLost)} == {6}


def test_a_run_that_must_wait_brings_its_snapshot_to_the_driver_first(at_every_step):
    cluster = Cluster([0, 2, 2])

    def lose_the_last_too(event):
        if isinstance(event, events.Waiting) and "node-2" in cluster.slots:
            cluster.lose_node("node-2")
            cluster.add_node(4)

    callbacks = [at_step(6, lambda: cluster.lose_node("node-1")), lose_the_last_too]
    result = survive(cluster, raymx.Workers((3, 4), slices=4), callbacks=callbacks)
    assert max(event.replayed for event in of_kind(result.events, events.MemberLost)) <= 3


class Killed(BaseException):
    pass


class Head:
    """What a driver's host and the registry do for it, around the real Manifests."""

    def __init__(self, folder):
        self.manifests = Manifests(folder / "snapshots")
        self.orders = submitted.Orders("run", -1, 0, str(folder), {})
        self.stores = {}  # The servers that have outlived their drivers.
        self.fetches = 0

    def start(self):
        attempt = self.orders.attempt + 1
        self.orders = dataclasses.replace(self.orders, attempt=attempt, stages=dict(self.orders.stages))
        self.manifests.admit(attempt)
        submitted.become(submitted.Submitted(lambda *call: self.answer(attempt, *call), self.orders, has_stages=True))

    def answer(self, attempt, request, *arguments):
        if request == "begin_stage":
            self.orders = dataclasses.replace(self.orders, stages={arguments[0]: None} | self.orders.stages)
            return self.manifests.by_stage.get(arguments[0])
        if request == "fetch_from_keepers":
            self.fetches += bool(arguments[0])
            living = [(self.stores[keeper], names) for keeper, names in arguments[0].items() if keeper in self.stores]
            blobs = {name: store[name] for store, names in living for name in names}
            return blobs if all(name in blobs for names in arguments[0].values() for name in names) else None
        if request == "report":
            return None
        answer = getattr(self.manifests, request)(attempt, *arguments)
        if request == "keep_manifest" and arguments[1].is_final:
            self.orders = dataclasses.replace(
                self.orders, stages=self.orders.stages | {arguments[0]: arguments[1].step}
            )
        return answer


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_LEAST_BLOB_BYTES", 64)
    monkeypatch.setattr(stages, "_SHARE_OF_TIME", float("inf"))
    yield lambda name: Head(tmp_path / str(name))
    submitted.become(None)


def fit_until_killed(head, slots, seed, moment, loses_node):
    """Whatever the driver would still do after that message is refused, as a dead one's would be."""
    cluster = Cluster(slots, seed)
    cluster.lasting_name = lambda name: (cluster.board.random, name)  # No other driver's servers have it.
    counter = itertools.count()

    def kill():
        head.manifests.admit(-1)
        gone = cluster.members(node="local") if loses_node else []
        left = {name: each for name, each in cluster.blob_stores.items() if name not in gone}
        head.stores |= {cluster.lasting_name(name): dict(each.blobs) for name, each in left.items()}
        cluster.board.run = lambda: (_ for _ in ()).throw(Killed)
        raise Killed

    fired = cluster.when(lambda to, packet: next(counter) == moment, kill)
    head.start()
    try:
        return cluster.trainer(nets.touchy(), optimizer="adam", workers=4).fit(X, y, **FIT)
    except Killed:
        assert fired
        return None


@pytest.mark.parametrize("slots", [(4,), (2, 1, 1)], ids=["one node", "three nodes"])
@pytest.mark.parametrize("first", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_a_driver_that_dies_at_any_message_changes_no_bit(head, slots, first, at_every_step):
    calm()
    resumed = []
    fetches = 0
    for seed in range(first, 45, 3):
        dice = random.Random(seed)
        run = head(seed)
        run.manifests._folder.parent.mkdir()
        moments = [dice.randrange(60 * (1 + 2 * len(slots))) for _ in range(2)]
        results = (fit_until_killed(run, slots, seed, each, dice.random() < 0.5) for each in [*moments, None])
        result = next(filter(None, results))
        assert_same_bits(result.model, calm().model)
        assert figures(result) == figures(calm()), seed
        resumed += [event.step for event in of_kind(result.events, events.Resumed)]
        fetches += run.fetches
    assert len(set(resumed)) >= 4 and bool(fetches) == (len(slots) > 1)


def test_a_fit_that_a_callback_has_stopped_is_not_taken_up_again_and_an_old_driver_is_refused(head):
    def program(callbacks):
        run.start()
        trainer = raymx.Trainer(nets.touchy(), optimizer="adam", workers=2, local_mode=True, verbose=False)
        steps = trainer.fit(X, y, **FIT, callbacks=at_step(3, lambda: False)).steps
        return steps, trainer.fit(X, y, **FIT, callbacks=callbacks)

    def kill():
        raise Killed

    run = head("")
    with pytest.raises(Killed):
        program(at_step(5, kill))
    old = submitted.current()
    steps, result = program([])
    with pytest.raises(submitted.Superseded):
        old.call("keep_manifest", 0, run.manifests.by_stage[0])
    submitted.become(None)
    trainer = raymx.Trainer(nets.touchy(), optimizer="adam", workers=2, local_mode=True, verbose=False)
    trainer.fit(X, y, **FIT, callbacks=at_step(3, lambda: False))
    assert steps == 3
    assert_same_bits(result.model, trainer.fit(X, y, **FIT).model)
