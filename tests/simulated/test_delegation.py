"""Steps with many workers, whose orders and reports go through their homes."""

import functools
import itertools
import random

import numpy as np
import pytest

import raymx
from raymx import events
from raymx import protocol as m
from raymx.coordinator import dispatcher, recovery_log
from raymx.plan import overlap
from raymx.protocol import COORDINATOR
from tests.support import nets, tables
from tests.support.blocks import CROSS_ENTROPY, Imperative, started
from tests.support.faults import X, figures, survive, y
from tests.support.nets import at_step, local, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster, is_of_step, strike

MODELS = {
    "idle layers": lambda: (raymx.Model(started(Imperative()), loss=CROSS_ENTROPY), X, y),
    "tables": lambda: (tables.touchy(), tables.IDS, tables.LABELS),
}


@pytest.fixture
def four_workers_are_many(monkeypatch):
    monkeypatch.setattr(dispatcher, "LEAST_DELEGATED", 4)


def test_the_driver_talks_only_to_the_homes_and_the_run_is_the_same():
    cluster = Cluster([8, 8])
    heard = []
    steps = []

    def note_talk(to, packet):
        if len(steps) in (1, 2) and COORDINATOR in (to, packet.sender):
            heard.append(packet.sender if to == COORDINATOR else to)

    cluster.board.watch = note_talk
    survive(cluster, 16, slices=16, callbacks=lambda event: steps.extend(of_kind([event], events.StepDone)))
    assert set(heard) == {"server-0", "server-1"}
    assert len(steps[1].spans) == 18 and steps[1].gradient_norm > 0


@pytest.mark.usefixtures("four_workers_are_many")
@pytest.mark.parametrize("seeds", [range(20), range(20, 40)], ids=str)
def test_random_fault_schedules_change_no_bit(seeds, monkeypatch):
    losses = 0
    for seed in seeds:
        dice = random.Random(seed)
        monkeypatch.setattr(recovery_log.RecoveryLog, "is_due", lambda self, dice=dice: dice.random() < 0.25)
        monkeypatch.setattr(overlap, "LEAST_SHARD_VALUES", (1 << 18, 64)[seed % 2])
        cluster = Cluster(dice.choice([(6,), (3, 3), (0, 4, 2), (4, 1, 1)]), seed)
        delegated = cluster.record(m.Delegate)
        fault = functools.partial(strike, cluster, dice, is_of_step(cluster, 1))
        first = dice.randrange(150)
        fired = [
            cluster.when(lambda *_, c=itertools.count(), at=moment, began=delegated: began and next(c) == at, fault)  # noqa: B008
            for moment in (first, first + dice.choice([1, 3, 10, 60]))
        ]
        try:
            result = survive(cluster, 6, slices=6, kvstore=raymx.Store(servers=dice.choice([None, 1, 3])))
        except BaseException as error:
            raise AssertionError(f"schedule {seed} failed") from error
        assert fired[0], seed
        losses += len(of_kind(result.events, events.MemberLost))
    assert losses >= 10


@pytest.mark.usefixtures("four_workers_are_many")
def test_an_order_waits_for_a_worker_that_has_yet_to_hear_of_the_generation():
    cluster = Cluster([4])
    board = cluster.board
    is_late = cluster.when(
        lambda to, packet: to == "worker-0" and isinstance(packet.message, m.Attach),
        lambda: board.frozen.add("worker-0"),
    )

    def thaw_with_the_order_first():
        board.frozen.clear()
        while overtaking := board.links["server-0", "worker-0"]:
            board.deliver("worker-0", overtaking.popleft())

    thawed = cluster.when(lambda to, packet: isinstance(packet.message, m.Report), thaw_with_the_order_first)
    result = survive(cluster)
    assert is_late and thawed and not of_kind(result.events, events.MemberLost)


@pytest.mark.parametrize("kind", MODELS)
def test_other_models(kind, monkeypatch):
    def run(cluster):
        model, *data = MODELS[kind]()
        trainer = cluster.trainer(model, workers=4, optimizer_params={"wd": 0.1}, normalize_by=12)
        return trainer.fit(*data, num_epoch=2, batch_size=12)

    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1")
    cluster = Cluster([2, 2])
    delegated = cluster.record(m.Delegate)
    direct = run(Cluster([2, 2]))
    monkeypatch.setattr(dispatcher, "LEAST_DELEGATED", 4)
    result = run(cluster)
    assert delegated and figures(result) == figures(direct)
    assert_same_bits(result.model, direct.model)


@pytest.mark.usefixtures("four_workers_are_many")
def test_a_metric_of_your_own_still_gets_the_outputs():
    def first_output(label, output):
        return output[:, 0].mean()

    runs = [
        trainer.fit(X, y, num_epoch=1, batch_size=12, eval_metric=first_output)
        for trainer in (Cluster([2, 2]).trainer(nets.mlp(), workers=4), local(nets.mlp(), raymx.Workers(1, slices=4)))
    ]
    assert figures(runs[0]) == figures(runs[1]) and np.isfinite(runs[0].history[0]["train-first_output"])


@pytest.mark.usefixtures("four_workers_are_many")
def test_a_stop_holds_from_the_very_next_step():
    options = {"num_epoch": 1, "batch_size": 12}
    result = Cluster([2, 2]).trainer(nets.touchy(), workers=4).fit(X, y, **options, callbacks=at_step(3, lambda: False))
    alone = local(nets.touchy(), raymx.Workers(1, slices=4)).fit(X, y, **options, epoch_size=3)
    assert result.steps == 3
    assert_same_bits(result.model, alone.model)
