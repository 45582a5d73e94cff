"""A one-device script in the simulated cluster. Members fail between any two messages, and no bit changes."""

import functools
import itertools
import random

import pytest

import raymx
from raymx import events
from raymx.one_device import buffers
from raymx.one_device.slice_runner import SliceRunner
from raymx.protocol import one_device
from tests.support import habits
from tests.support.habits import in_parallel, network, notices
from tests.support.nets import at_step, of_kind
from tests.support.one_device import touchy
from tests.support.oracle import assert_close, assert_same_bits
from tests.support.simulation import Cluster, strike

WORKERS = raymx.Workers((1, 5), slices=5)
KINDS = [
    one_device.Values,
    one_device.Forward,
    one_device.Backward,
    one_device.Gradients,
    one_device.PartialSum,
    one_device.Passed,
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(buffers, "PIECE_BYTES", 128)


@functools.cache
def calm(habit, *arguments):
    return in_parallel(habit, *arguments, workers=raymx.Workers(1, slices=5))[0]


def at_message(cluster, kind, number, action):
    """Just before the delivery of that many messages of this kind."""
    count = iter(range(1, 10**9))
    return cluster.when(lambda to, packet: isinstance(packet.message, kind) and next(count) == number, action)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("victim", ["worker-0", "worker-3", "server-0", "server-1", "server-2"])
def test_a_death_in_either_half_changes_no_bit(victim, kind):
    cluster = Cluster([2, 2, 1])
    fired = at_message(cluster, kind, 9, lambda: cluster.board.crash(victim))
    got, told = in_parallel(touchy, True, workers=WORKERS, fleet=cluster)
    assert fired and [each.member for each in of_kind(told, events.MemberLost)] == [victim]
    assert_same_bits(got, calm(touchy, True))


HABITS = [(touchy, False), (touchy, True), (habits.sparse_gradients, False), (habits.chained_modules,)]
HABITS += [(habits.carried_state_with_time_first, False)]


@pytest.mark.parametrize("seed", range(60))
def test_random_faults_change_no_bit(seed):
    dice = random.Random(seed)
    habit = HABITS[seed % len(HABITS)]
    cluster = Cluster([dice.randint(0, 2), 2, 1], seed)
    kinds = (one_device.Forward, one_device.Backward, one_device.Passed, one_device.Gradients)
    faults = [
        at_message(cluster, kinds, number, lambda: strike(cluster, dice, lambda: True))
        for number in dice.sample(range(1, 16), 3)
    ]
    got, _ = in_parallel(*habit, workers=WORKERS, fleet=cluster)
    assert all(faults)
    assert_same_bits(got, calm(*habit))


def raise_in(monkeypatch, half, is_due):
    """On a worker, in those of the slices' passes whose number `is_due`. Returns a list of the numbers so far."""
    plain = getattr(SliceRunner, half)
    numbers = itertools.count(1)
    fired = []

    def failing(*arguments):
        if is_due(number := next(numbers)):
            fired.append(number)
            raise MemoryError("not just now")
        return plain(*arguments)

    monkeypatch.setattr(SliceRunner, half, failing)
    return fired


@pytest.mark.parametrize("hybridizes", [False, True])
@pytest.mark.parametrize("number", [1, 8, 23])
@pytest.mark.parametrize("half", ["forward", "backward"])
def test_an_exception_that_passes_changes_no_bit(half, number, hybridizes, monkeypatch):
    expected = calm(touchy, hybridizes)
    fired = raise_in(monkeypatch, half, lambda each: each == number)
    got, told = in_parallel(touchy, hybridizes, workers=WORKERS, fleet=Cluster([2, 2, 1]))
    assert fired and not any("does not run on a worker" in each for each in notices(told))
    assert_same_bits(got, expected)


def test_an_exception_that_stays_leaves_the_call_to_the_script(monkeypatch):
    fired = raise_in(monkeypatch, "forward", lambda number: True)
    got, told = in_parallel(habits.freezing_and_loading, True, workers=WORKERS, fleet=Cluster([2, 2, 1]))
    assert fired and any("does not run on a worker" in each and "not just now" in each for each in notices(told))
    assert_close(got, habits.plainly(habits.freezing_and_loading, True))


def test_a_worker_that_hangs_is_replaced():
    cluster = Cluster([3])
    fired = at_message(cluster, one_device.Backward, 4, lambda: cluster.board.hang("worker-1"))
    got, told = in_parallel(habits.sparse_gradients, True, workers=raymx.Workers(3, slices=5), fleet=cluster)
    assert fired and "it hung" in of_kind(told, events.MemberLost)[0].reason
    assert_same_bits(got, calm(habits.sparse_gradients, True))


def test_a_run_that_starts_with_one_worker_is_cut_once_it_has_grown():
    cluster = Cluster([1])

    def grow():
        cluster.add_node(2)
        cluster.net.listened_s += 1

    def pass_time(event):
        cluster.net.listened_s += isinstance(event, events.StepDone)

    habit = habits.freezing_and_loading
    got, told = in_parallel(habit, True, workers=(1, 3), fleet=cluster, callbacks=[at_step(1, grow), pass_time])
    assert_close(got, habits.plainly(habit, True))
    assert "only one slice" in notices(told)[0] and any("grown past its 1 slice" in each for each in notices(told))
    assert of_kind(told, events.StepDone)[-1].workers == 3


def test_a_call_that_kills_every_worker_ends_the_run():
    cluster = Cluster([2])
    cluster.when(lambda to, packet: isinstance(packet.message, one_device.Backward) and cluster.board.crash(to), None)
    with pytest.raises(raymx.ClusterError, match="a backward pass keeps killing its members"):
        in_parallel(touchy, True, workers=2, fleet=cluster)


def test_the_scripts_link_carries_the_model_once_each_way():
    def habit():
        block = network(hybridizes=True)
        return habits.train(block)

    cluster = Cluster([1, 2, 1, 1])
    carried = {one_device.Values: 0, one_device.PartialSum: 0}

    def count(to, packet):
        if type(packet.message) in carried and "coordinator" in (to, packet.sender):
            carried[type(packet.message)] += sum(each.nbytes for each in packet.arrays)

    cluster.when(count, None)
    got, _ = in_parallel(habit, workers=5, fleet=cluster)
    model = sum(each.nbytes for name, each in got.items() if name != "draws")
    assert list(carried.values()) == [8 * model] * 2
