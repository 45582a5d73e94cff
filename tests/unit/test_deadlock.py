"""When the launcher takes ranks for deadlocked."""

import pytest

from raymx import protocol as m
from raymx.script.launcher.deadlock import DeadlockWatch

IDLE = [m.Heartbeat(), m.Heartbeat()]
STOPPED = [m.Stopped(0, {1: 5}, False), m.Stopped(1, {1: 4}, False)]


@pytest.fixture
def watch():
    watch = DeadlockWatch(timeout_s=10)
    for each in STOPPED:
        watch.hear(0, each.rank, m.RankStatus(7, True, each.rounds))
    return watch


def test_ranks_that_all_wait_for_the_timeout_are_told(watch):
    watch.hear(5, 0, m.RankStatus(7, True, {1: 5}))
    assert watch.look(9, [0, 1], IDLE) == []
    assert watch.look(10, [0, 1], IDLE) == STOPPED


def test_a_rank_that_computes_is_waited_for(watch):
    watch.hear(0, 1, m.RankStatus(7, False, {1: 4}))
    assert watch.look(100, [0, 1], IDLE) == []


@pytest.mark.parametrize("beat", [m.Heartbeat(busy_s=3), m.Heartbeat(is_sending=True)], ids=["busy", "sending"])
def test_the_timeout_counts_from_the_end_of_a_servers_work(watch, beat):
    """Its heartbeat may say that it is done before any rank's says that it has the answer."""
    assert watch.look(30, [0, 1], [m.Heartbeat(), beat]) == []
    assert watch.look(30.1, [0, 1], IDLE) == []
    assert watch.look(40, [0, 1], IDLE) == STOPPED
