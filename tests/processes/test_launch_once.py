"""One-device scripts under `raymx launch` and `raymx.run`, on real processes."""

import os
import re
import signal
import subprocess
import sys

import mxnet as mx
import psutil
import pytest

import raymx
from raymx import events
from raymx.report.page import write_report
from tests.support import habits, loops
from tests.support.habits import notices, plainly
from tests.support.nets import of_kind
from tests.support.one_device import touchy
from tests.support.oracle import assert_close, assert_same_bits

slow = pytest.mark.slow
SCRIPT = """
import os, sys
import mxnet as mx, numpy as np
SCALE = float(os.environ["SCALE"])

class Net(mx.gluon.Block):
    def __init__(self):
        super().__init__()
        self.dense = mx.gluon.nn.Dense(512, in_units=1024)

    def forward(self, x):
        return self.dense(x).tanh() * SCALE

mx.random.seed(0)
np.random.seed(0)
net = Net()
net.initialize()
trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
for step in range(int(input())):
    with mx.autograd.record():
        cost = net(mx.nd.array(np.random.rand(512, 1024))).square().mean()
    cost.backward()
    trainer.step(1)
    SCALE /= 2
    print(f"{cost.asscalar():.4g}", end="\\r")
sys.exit(int(sys.argv[1]))
"""


@slow
def test_an_unedited_script_has_its_own_streams_environment_and_exit_code(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    plain, launched = (
        subprocess.run(
            [sys.executable, *command, "train.py", "3"],
            cwd=tmp_path,
            env=os.environ | {"SCALE": "8"},
            input=b"4\n",
            capture_output=True,
        )
        for command in ([], ["-m", "raymx", "launch", "-n", "2:3"])
    )
    assert (launched.returncode, launched.stdout) == (3, plain.stdout) and plain.stdout.count(b"\r") == 4
    assert re.search(rb"(?s)the Net 'net0' is cut over the workers.*% of the script's time", launched.stderr)


def disturbed(*faults):
    """Each fault is a signal and the number of the call or backward pass of a network that it comes before."""
    count = iter(range(10**9))

    def strike(method):
        def striking(*arguments, **options):
            if number := dict(faults).get(next(count)):
                os.kill(loops.a_worker().pid, number)
            return method(*arguments, **options)

        return striking

    from raymx.one_device.call import Call

    Call.forward = strike(Call.forward)
    Call.backward = strike(Call.backward)
    with habits.all_calls_pay():
        return plainly(touchy, False)


def all_habits():
    with habits.all_calls_pay():
        gluon = [plainly(habit, hybridizes) for habit in habits.GLUON for hybridizes in (False, True)]
        return gluon + [plainly(habit) for habit in habits.MODULES]


def update():
    return habits.train(habits.network())[0].asnumpy().sum()


def update_by_hand():
    weight = mx.nd.ones(1)
    weight.attach_grad()
    for _ in range(2):
        with mx.autograd.record():
            loss = weight**2
        loss.backward()
        weight -= 0.25 * weight.grad
    return weight.asscalar()


@pytest.mark.usefixtures("private_ray")
class TestOnOneRay:
    def test_a_kill_in_each_half_and_a_freeze_change_no_bit(self, tmp_path):
        told = []
        faults = [(4, signal.SIGKILL), (12, signal.SIGKILL), (22, signal.SIGSTOP)]
        options = {"workers": raymx.Workers(3, timeout_s=3), "data_parallel": True, "callbacks": told.append}
        with pytest.warns(raymx.CheckpointWarning, match="no resumable loop"):
            results = raymx.run(disturbed, args=faults, checkpoint=tmp_path, **options)
        assert len(results) == 3 and len(of_kind(told, events.MemberLost)) == 3
        assert_same_bits(results[0], habits.in_parallel(touchy, False)[0])
        assert [each.step for each in of_kind(told, events.StepDone)] == list(range(1, 9))
        report = open(write_report(tmp_path)).read()
        assert "8 steps" in report and "3 member(s) lost" in report and "script " in report and "is cut over" in report

    @slow
    def test_every_habit_follows_its_plain_run(self):
        told = []
        got, _ = raymx.run(all_habits, workers=(2, 2), callbacks=told.append)
        assert [
            each
            for each in notices(told)
            if "because" in each and "mixes rows" not in each and "over the rows" not in each
        ] == []
        for own, expected in zip(got, all_habits(), strict=True):
            assert_close(own, expected)

    @slow
    def test_within_a_process_and_with_rows_loaded_by_the_workers(self):
        rows = mx.gluon.data.SimpleDataset(range(8)).transform(lambda row: (row, os.getpid()))
        with habits.all_calls_pay(), raymx.parallel(2, verbose=False):
            got = plainly(habits.gan, True)
            ((ids, pids),) = raymx.shard(mx.gluon.data.DataLoader(rows, 8))
        assert_close(got, plainly(habits.gan, True))
        assert ids.asnumpy().tolist() == list(range(8)) and len(set(pids.asnumpy()) - {os.getpid()}) == 2

    @slow
    def test_a_call_of_shard_that_the_launcher_has_not_seen_and_a_store_that_nobody_misses(self):
        def script():
            batches = list(getattr(raymx, "shard")(range(5)))  # noqa: B009
            with habits.all_calls_pay():
                plainly(habits.gan, True)
                for server in loops.actors_of(psutil.Process().parents()[1])[1]:
                    server.kill()
                plainly(habits.gan, True)
            return batches, raymx.size(), os.environ["DMLC_NUM_ATTEMPT"]

        assert raymx.run(script, workers=2) == [([0, 1, 2, 3, 4], 1, "0")] * 2

    def test_ranks_that_share_nothing_are_refused_unless_that_is_meant(self):
        with pytest.raises(raymx.RaymxError, match="2 ranks share nothing.*--data-parallel.*dist_sync.*--independent"):
            raymx.run(update, workers=2)
        assert len(set(raymx.run(update, workers=2, independent=True))) == 2
        with pytest.raises(raymx.InputError, match="independent ranks need a fixed number"):
            raymx.run(update, workers=(1, 2), independent=True)

    def test_an_update_by_hand_is_refused_too_unless_the_script_knows_of_its_ranks(self):
        with pytest.raises(raymx.RaymxError, match="2 ranks share nothing"):
            raymx.run(update_by_hand, workers=2)
        assert raymx.run(lambda: update_by_hand() + raymx.rank(), workers=2, callbacks=None) == [0.25, 1.25]

    def test_profiling_the_servers_is_refused_by_name(self):
        with pytest.raises(raymx.RaymxError, match="set_config with profile_process='server' is not supported"):
            raymx.run(lambda: mx.profiler.set_config(filename="trace.json", profile_process="server"), workers=1)
