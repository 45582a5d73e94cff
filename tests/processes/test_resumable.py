"""Scripts with their own loop, on real processes that are killed. Each is compared with an undisturbed run."""

import os
import random
import signal
import time
import warnings

import mxnet as mx
import numpy as np
import pytest
from tqdm import tqdm

import raymx
from raymx import events
from raymx.report.page import write_report
from raymx.script.launcher import snapshots
from raymx.shipping import mentions
from raymx.shipping.tasks import Script
from tests.support import habits, loops
from tests.support.loops import Faults
from tests.support.nets import of_kind
from tests.support.oracle import assert_same_bits

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "LEAST_INTERVAL_S", 0.05)
    monkeypatch.setattr(snapshots, "_SHARE_OF_TIME", 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", raymx.RaymxWarning)
        yield


def survives(folder, script, plan, *arguments, workers=2, **options):
    """Returns the faults and the events of the disturbed run."""
    calm = raymx.run(script, workers=workers, args=[Faults(folder / "calm"), *arguments], **options)
    faults = Faults(folder / "stormy", *plan)
    told = []
    stormy = raymx.run(script, workers=workers, args=[faults, *arguments], callbacks=told.append, **options)
    assert faults.have_all_fired
    for got, expected in zip(stormy, calm, strict=True):
        assert_same_bits(got, expected)
    return faults, told


def slow_to_skip(count):
    """After a restart, the next snapshot is then due by the time that the loop goes on."""
    time.sleep(0.3)
    yield from range(count)


def counting(faults, hidden="nothing"):
    """Its weights depend on a generator, or on a large array that it changes in place."""
    loops.seed_all()
    net = loops.dense_net()
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    stream = (float(at) for at in range(1000))
    memory = np.zeros(300_000, "float32")
    for step in raymx.resumable(slow_to_skip(40)):
        memory[step] += hidden == "an array"
        with mx.autograd.record():
            cost = net(mx.nd.ones((2, 6)) + (next(stream) / 40 if hidden == "a generator" else 0)).square()
        cost.backward()
        trainer.step(2)
        faults(step)
    return loops.weights_of(net)


@pytest.mark.usefixtures("private_ray")
class TestOnOneRay:
    @pytest.mark.parametrize(
        "store",
        [pytest.param(each, marks=slow) for each in [("device", None), ("dist_sync", True), ("dist_sync", False)]],
        ids=["on one device", "updated on the servers", "updated on the ranks"],
    )
    def test_a_gluon_loop_ends_with_the_same_bits(self, tmp_path, store):
        is_once = store[0] == "device"
        plan = [
            ("rank", int(not is_once), "train", 1, 13),
            ("worker" if is_once else "server", 0, "validate", 2, 120),
            ("rank", 0, "train", 4, 16),
            *[("rank", 0, "set-up")] * is_once,
        ]
        faults, told = survives(tmp_path, loops.gluon_habits, plan, *store, data_parallel=is_once)
        assert faults.visits("train", 0, 0) == faults.visits("train", 3, 0) == faults.visits("train", 4, 1) == 1
        lost = {each.member.partition("-")[0] for each in of_kind(told, events.MemberLost)}
        assert lost >= ({"the script", "worker"} if is_once else {"rank 0", "rank 1", "server 0"})

    @slow
    @pytest.mark.parametrize("kvstore", ["device", "dist_sync"])
    def test_loops_that_follow_each_other_with_sparse_tables(self, tmp_path, kvstore):
        is_once = kvstore == "device"
        plan = [("rank", 0, "first", 25), ("rank", int(not is_once), "second", 25)]
        faults, _ = survives(tmp_path, loops.phases, plan, kvstore, data_parallel=is_once)
        assert faults.visits("first", 0) == faults.visits("first", 29) == faults.visits("second", 0) == 1

    @slow
    @pytest.mark.parametrize("kvstore", ["local", "dist_sync"])
    def test_an_unedited_module_fit(self, tmp_path, kvstore):
        is_once = kvstore == "local"
        plan = [("rank", int(not is_once), "train", 1, 9), ("rank" if is_once else "server", 0, "validate", 2, 3)]
        faults, _ = survives(tmp_path, loops.module_fit, plan, kvstore, resumable=True, data_parallel=is_once)
        assert faults.visits("train", 0, 0) == 1

    @slow
    def test_an_unedited_estimator_fit_and_a_loss_during_its_recovery(self, tmp_path):
        plan = [("rank", 0, "train", 35), ("rank", 0, "train", 35)]
        faults, _ = survives(tmp_path, loops.estimator_fit, plan, resumable=True)
        assert faults.visits("train", 1) == 1

    @slow
    @pytest.mark.parametrize("hidden", ["a generator", "an array"])
    def test_state_that_is_not_kept_by_name_comes_back(self, tmp_path, hidden):
        (calm,) = raymx.run(counting, workers=1, args=[Faults(tmp_path / "calm"), hidden])
        faults = Faults(tmp_path / "stormy", ("rank", 0, 30), pause_s=0.06)
        assert_same_bits(raymx.run(counting, workers=1, args=[faults, hidden])[0], calm)
        assert faults.have_all_fired and faults.visits(0) == 1

    @slow
    def test_an_enumerate_around_the_loop_goes_on_counting_and_a_zip_is_pointed_out(self, tmp_path):
        def script(faults):
            seen = []
            for at, item in enumerate(raymx.resumable(range(40)), 5):
                seen.append((at, item))
                faults("enumerate", item)
            for _ in raymx.resumable(range(2)):
                for at, item in zip(range(5, 45), raymx.resumable(range(40))):
                    seen.append((at, item))
                    faults("zip", len(seen))
            return seen

        faults = Faults(tmp_path, ("rank", 0, "enumerate", 30), ("rank", 0, "zip", 110), pause_s=0.03)
        with pytest.warns(raymx.InexactResumeWarning, match=r"has zip\(...\) around resumable") as caught:
            (seen,) = raymx.run(script, workers=1, args=[faults])
        assert seen == list(enumerate(range(40), 5)) * 3 and len(caught) == 1
        assert faults.have_all_fired and faults.visits("enumerate", 0) == 1

    @slow
    def test_a_one_device_script_keeps_its_own_random_streams_through_its_death(self, tmp_path):
        """Its batches are shuffled anew in mid-loop, after its body has drawn. So it ends as under plain python."""

        def endless():
            while True:
                yield from np.random.permutation(7)

        def script(faults):
            loops.seed_all()
            drawn = [loops.dense_net()(mx.nd.ones((1, 6))).sum().asscalar()]
            for epoch in raymx.resumable(range(2)):
                drawn.append(random.random())
                for at, row in raymx.resumable(zip(range(40), raymx.shard(endless()))):
                    drawn += [row, np.random.rand(), random.random()]
                    faults(epoch, at)
            return drawn

        faults = Faults(tmp_path, ("rank", 0, 1, 30), pause_s=0.03)
        assert raymx.run(script, workers=(2, 3), args=[faults]) == [script(lambda *place: None)] * 2
        assert faults.have_all_fired and faults.visits(1, 0) == 1

    @slow
    def test_a_snapshot_that_takes_longer_than_the_interval_still_counts(self, tmp_path):
        class SlowToSave:
            def state_dict(self):
                time.sleep(0.2)
                return {}

            def load_state_dict(self, state):
                pass

        def script(faults):
            kv = mx.kv.create("dist_sync")
            for step in raymx.resumable(range(30), keep=[SlowToSave()]):
                kv.barrier()
                faults(step)
            return step

        faults = Faults(tmp_path, ("rank", 1, 25), pause_s=0.03)
        assert raymx.run(script, workers=2, args=[faults]) == [29, 29]
        assert faults.have_all_fired and faults.visits(0) == 1

    @slow
    def test_a_loop_in_numpy_mode_with_a_loader_behind_tqdm(self, tmp_path):
        def script(faults):
            mx.npx.set_np()
            habits.all_calls_pay().start()
            loops.seed_all()
            net = mx.gluon.nn.Dense(3)
            net.initialize()
            trainer = mx.gluon.Trainer(net.collect_params(), "adam")
            loader = mx.gluon.data.DataLoader(mx.np.random.normal(size=(90, 4)), 4, shuffle=True)
            total = mx.np.zeros(())
            for epoch in raymx.resumable(range(3)):
                for at, rows in enumerate(tqdm(raymx.resumable(raymx.shard(loader)), disable=True)):
                    with mx.autograd.record():
                        cost = (mx.npx.dropout(net(rows), 0.2) ** 2).mean() / (1 + at)
                    cost.backward()
                    trainer.step(1)
                    total += cost
                    faults(epoch, at)
            return loops.weights_of(net) | {"total": total.asnumpy()}

        faults, _ = survives(tmp_path, script, [("rank", 0, 2, 20)])
        assert faults.visits(1, 0) == 1

    @slow
    def test_a_step_that_keeps_killing_its_rank_ends_the_run(self):
        def script():
            for step in raymx.resumable(range(9)):
                time.sleep(0.02)
                if step == 5:
                    os.kill(os.getpid(), signal.SIGKILL)

        with pytest.raises(
            raymx.ClusterError, match=r"step (5 or 6|6 or 7) keeps killing its ranks.*rank 0: it was killed by SIGKILL"
        ):
            raymx.run(script, workers=1)

    @slow
    def test_its_own_exception_ends_the_run_or_counts_as_a_restart(self, tmp_path):
        def script(faults):
            for step in raymx.resumable(range(30)):
                faults(step)
                if step == 20 and os.environ["DMLC_NUM_ATTEMPT"] == "0":
                    raise KeyError("mine")
            return step

        faults = Faults(tmp_path, ("rank", 9), pause_s=0.05)
        with pytest.raises(raymx.WorkerError, match="KeyError: 'mine'"):
            raymx.run(script, workers=1, args=[faults])
        assert raymx.run(script, workers=1, args=[faults], max_restarts=1) == [29]
        assert faults.visits(0) == 2

    @slow
    def test_an_unseeded_set_up_repeats_and_an_async_store_goes_on(self, tmp_path):
        def script(faults):
            faults("drew", np.random.rand(), next(iter({"a", "b", "c", "d", "e", "f"})))
            kv = mx.kv.create("dist_async")
            kv.init(0, mx.nd.zeros(1))
            kv.set_optimizer(mx.optimizer.SGD(learning_rate=1))
            total = mx.nd.zeros(1)
            for step in raymx.resumable(range(40)):
                kv.pushpull(0, -mx.nd.ones(1), total)
                faults(step)
            kv.barrier()
            kv.pull(0, total)
            return total.asscalar()

        faults = Faults(tmp_path, ("server", 0, 30), pause_s=0.04)
        totals = raymx.run(script, workers=2, args=[faults])
        drawn = [line for line in (tmp_path / "places").read_text().splitlines() if line.startswith("drew")]
        assert len(drawn) == 2 and drawn[0] == drawn[1] and faults.visits(0) == 1
        assert totals[0] == totals[1] == pytest.approx(80, abs=8)

    @slow
    def test_a_checkpoint_resumes_after_ctrl_c_and_refuses_another_run(self, tmp_path):
        def interrupt(event):
            if isinstance(event, events.CheckpointSaved) and not told:
                told.append(event)
                os.kill(os.getpid(), signal.SIGINT)

        calm = raymx.run(counting, workers=1, args=[Faults(tmp_path / "calm")])
        faults = Faults(tmp_path / "stormy", ("rank", 0, 36), pause_s=0.05)
        options = {"workers": 1, "args": [faults], "checkpoint": tmp_path / "run"}
        told = []
        with pytest.raises(KeyboardInterrupt):
            raymx.run(counting, callbacks=interrupt, **options)
        last = int((tmp_path / "stormy/places").read_text().split()[-1])
        assert_same_bits(raymx.run(counting, callbacks=told.append, **options)[0], calm[0])
        assert of_kind(told, events.Resumed)[0].step == last  # One step past its snapshot.
        assert faults.have_all_fired and faults.visits(last - 1) == 1
        report = open(write_report(tmp_path / "run")).read()
        assert "lost rank 0" in report and "40 steps" in report and "epoch" not in report
        with pytest.raises(raymx.CheckpointError, match=r"saved with 1 rank\(s\), but this run has 2"):
            raymx.run(counting, **options | {"workers": 2})
        with pytest.raises(raymx.CheckpointError, match=r"saved by counting \(SHA.*another script, phases \(SHA"):
            raymx.run(loops.phases, **options)
        with pytest.raises(raymx.CheckpointError, match="holds the variables of the script counting, and no Model"):
            raymx.Trainer(loops.nets.mlp(), local_mode=True, checkpoint=tmp_path / "run").fit(
                *loops.nets.blobs(8), num_epoch=1
            )


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("import raymx\ndef f(): return raymx.shard(x)", {"shard"}),
        ("from raymx import resumable, shard", {"resumable", "shard"}),
        ("from lib import train", {"shard"}),
        ("import raymx\ndata.shard(2, raymx.rank())", set()),
        ("not Python", set()),
    ],
)
def test_the_launcher_reads_what_a_script_and_its_modules_call(script, found):
    texts = {"train.py": script.encode(), "lib/__init__.py": b"from .loop import *", "lib/loop.py": b"raymx.shard(x)"}
    assert mentions.in_script("train.py", texts) & {"resumable", "shard"} == found


@pytest.mark.parametrize(
    ("script", "arguments", "may_have_ranks"),
    [
        ("kv = mx.kv.create('dist_device_sync')", [], True),
        ("def f(): import horovod.mxnet", [], True),
        ("kv = mx.kv.create(args.kv)", ["--kv=dist_async"], True),
        ("print('no dist_sync here')", ["--kv", "local"], False),
    ],
)
def test_the_launcher_sees_that_a_script_may_have_ranks(script, arguments, may_have_ranks, tmp_path):
    (tmp_path / "train.py").write_text(script)
    assert (mentions.RANKS in Script.read(tmp_path / "train.py", arguments).mentioned()) == may_have_ranks


def test_under_plain_python_the_items_pass_through():
    batches = [1, 2, 3]
    assert list(raymx.resumable(enumerate(raymx.shard(batches)), keep=[np.zeros(1)])) == list(enumerate(batches))
    assert (len(raymx.shard(batches)), raymx.rank(), raymx.size()) == (3, 0, 1)
    with pytest.raises(raymx.InputError, match="Pass the object itself"):
        raymx.resumable(batches, keep=["average"])
    with pytest.raises(raymx.InputError, match=r"such as range\(epochs\)"):
        raymx.resumable(5)
