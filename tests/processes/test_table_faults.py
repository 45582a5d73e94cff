"""The tests of simulated/test_table_faults.py that need real processes."""

import signal

import pytest

import raymx
from tests.support import tables
from tests.support.nets import at_step
from tests.support.on_ray import on_ray, signaller
from tests.support.oracle import assert_same_bits
from tests.support.table_faults import calm, replayed, train
from tests.support.tables import IDS, LABELS, cut_tables  # noqa: F401


@pytest.mark.slow
@pytest.mark.usefixtures("private_ray")
class TestRealProcesses:
    @pytest.mark.parametrize("replicas", [1, 2])
    def test_a_kill_and_a_freeze_change_no_bit(self, replicas):
        """The frozen server leaves the workers waiting for rows, in the midst of their passes."""
        settings = {"optimizer": "adam", "kvstore": raymx.Store(servers=3, replicas=replicas)}
        with on_ray(tables.touchy(), raymx.Workers(2, slices=4, timeout_s=3), **settings) as trainer:
            faults = [
                at_step(2, signaller(trainer, signal.SIGKILL, "servers")),
                at_step(5, signaller(trainer, signal.SIGSTOP, "servers")),
            ]
            result = train(trainer, callbacks=faults)
        assert_same_bits(result.model, calm("adam").model)
        assert len(replayed(result)) == 2 and any(replayed(result)) == (replicas == 1)
