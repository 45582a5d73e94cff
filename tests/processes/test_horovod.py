"""Horovod's interface, on real Ray."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import time
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

import raymx
from raymx.cluster.connection import Connection
from raymx.launch import run_script
from raymx.optim import operators
from raymx.script.launcher import snapshots
from tests.support import ROOT, loops
from tests.support.loops import Faults
from tests.support.oracle import assert_close, assert_same_bits

CONFORMANCE = str(ROOT / "tests/support/horovod_conformance.py")


@pytest.fixture(scope="module", autouse=True)
def one_ray_for_all():
    with contextlib.closing(Connection(verbose=False)):
        yield


def results_in(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.filterwarnings("error::raymx.RaymxWarning")
def test_the_conformance_suite_passes(tmp_path):
    assert run_script(CONFORMANCE, [str(tmp_path)], workers=3, servers=2) == 0
    assert min(map(len, results_in(tmp_path))) > 80


@pytest.mark.horovod
def test_real_horovod_gives_the_same_results(tmp_path):
    for name in ("horovod", "raymx"):
        (tmp_path / name).mkdir()
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "3", "--mca", "btl", "self,vader"]
    command = [*mpirun, ROOT / ".venv-horovod/bin/python", CONFORMANCE, tmp_path / "horovod"]
    subprocess.run(command, env=os.environ | {"HOROVOD_DYNAMIC_PROCESS_SETS": "1"}, check=True, timeout=200)
    assert run_script(CONFORMANCE, [str(tmp_path / "raymx")], workers=3) == 0
    for ours, theirs in zip(results_in(tmp_path / "raymx"), results_in(tmp_path / "horovod")):
        assert ours.keys() == theirs.keys()
        for name, result in ours.items():
            assert result["dtype"] == theirs[name]["dtype"], name
            tolerance = 2e-3 if "16" in name else 1e-6
            np.testing.assert_allclose(result["values"], theirs[name]["values"], tolerance, tolerance, err_msg=name)


def test_the_name_is_left_alone_outside_a_rank():
    assert "horovod" not in sys.modules


@pytest.mark.parametrize("least_values", [1, 400])  # At 400, the biases and the last layer are left to MXNet.
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adam", {"epsilon": 1e-3}),
        ("adam", {"epsilon": 1e-3, "wd": 0.1, "clip_gradient": 0.01, "beta1": 0.5}),
        ("sgd", {"momentum": 0.9}),
        ("sgd", {"momentum": 0.5, "wd": 0.1, "clip_gradient": 0.01}),
    ],
)
def test_the_ranks_updates_equal_mxnets_also_after_an_inference_has_reordered_the_weights(
    optimizer, options, least_values, monkeypatch
):
    def train():
        mx.random.seed(0)
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Conv2D(16, 3), gluon.nn.Conv2D(16, 3), gluon.nn.Dense(2))
        net.initialize(mx.init.Xavier())
        net[1].weight.lr_mult = 0.5
        net[1].bias.lr_mult = 2
        net[0].weight.wd_mult = 3
        trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.01, **options})
        for rows in mx.nd.random.normal(shape=(3, 4, 3, 6, 6)):
            with autograd.record():
                cost = net(rows).square()
            cost.backward()
            trainer.step(4)
            net(rows)
        return net

    expected = train()
    monkeypatch.setattr(operators, "LEAST_VALUES", least_values)
    for name in ("adam_update", "multi_sgd_mom_update"):
        monkeypatch.setattr(f"mxnet.optimizer.optimizer.{name}", getattr(operators, name))
        if least_values == 1:
            monkeypatch.setattr(mx.nd, name, None)
    assert_close(train(), expected)


def beyond_the_suite(folder):
    import horovod.mxnet as hvd

    with pytest.raises(ValueError, match=r"call hvd\.init"):
        hvd.rank()
    hvd.init()
    rank = hvd.rank()
    ones = mx.nd.ones((2, 3))

    def trainer_of(width, **options):
        weight = gluon.Parameter("weight", shape=(width,))
        weight.initialize()
        return hvd.DistributedTrainer([weight], "adam", **options)

    pair = hvd.add_process_set([0, 1])
    for message, call in {
        r"allreduce 'a', .* the shape: rank 0 has \(2,\), but rank 2 has \(3,\)": lambda: hvd.allreduce(
            mx.nd.ones(2 + rank // 2), name="a"
        ),
        "broadcast 'b', .* the dtype: rank 0 has int32, but rank 1, 2 has float32": lambda: hvd.broadcast_parameters(
            {"a": ones.copy(), "b": ones.astype("float32" if rank else "int32")}
        ),
        "root_rank: rank 0 has 0, but rank 1 has 1": lambda: hvd.broadcast(ones, rank % 2),
        "the operation: rank 0 has allreduce, but rank 1, 2 has allgather": lambda: (
            hvd.allgather if rank else hvd.allreduce
        )(ones),
        r"the shape of 'weight': rank 0 has \(1,\)": lambda: trainer_of(rank + 1).allreduce_grads(),
        "no op Adasum": lambda: hvd.allreduce(ones, op=hvd.Adasum),
        "this one is row_sparse": lambda: hvd.allreduce(ones.tostype("row_sparse")),
        "take NDArrays, not a float": lambda: hvd.allreduce(1.0),
        r"one of the ranks \[0, 1, 2\], not 3": lambda: hvd.broadcast(ones, 3),
        r"cannot cut a tensor of shape \(2, 3\)": lambda: hvd.alltoall(ones),
        "is a duplicate": lambda: hvd.add_process_set([1, 0]),
        "is not registered": lambda: hvd.allreduce(ones, process_set=hvd.ProcessSet([rank])),
        "takes no comm": lambda: hvd.init([0, 1]),
    }.items():
        with pytest.raises(raymx.RaymxError, match=message):
            call()
            mx.nd.waitall()
    if rank == 2:
        with pytest.raises(ValueError, match="rank 2 is not a member"):
            hvd.allreduce(ones, process_set=pair)

    # Rank 0 has queued all its calls before the others make their first.
    queued = folder / "queued"
    while rank and not queued.exists():
        time.sleep(0.01)
    sums = [hvd.allreduce(ones * at, op=hvd.Sum) for at in range(50)]
    queued.touch()
    assert [each[0, 0].asscalar() for each in sums] == [3 * at for at in range(50)]

    for late in range(3):  # These add up to 0 in the order of the ranks, and to 1 in some others.
        time.sleep(0.05 * (rank == late))
        assert hvd.allreduce(mx.nd.array([(1e8, 1, -1e8)[rank]]), op=hvd.Sum).asscalar() == 0

    optimizer = pickle.loads(pickle.dumps(hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=0.5))))
    assert (optimizer.learning_rate, type(optimizer).__module__) == (0.5, "horovod.mxnet")
    assert not (hvd.mpi_built() or hvd.mpi_enabled() or hvd.gloo_built() or hvd.gloo_enabled())

    mx.npx.set_np()
    total = hvd.allreduce(mx.np.array(rank + 1.0), op=hvd.Sum)
    assert (type(total), total.shape, total.item()) == (mx.np.ndarray, (), 6)
    assert hvd.allgather(mx.np.ones((rank, 2))).shape == (3, 2)
    mx.npx.reset_np()

    if rank == 0:
        with pytest.raises(
            raymx.DeadNodeError, match="rank 0 waits in allgather 'last' for rank [12], which has exited"
        ):
            hvd.allgather(ones, name="last")
    return True


def test_what_real_horovod_does_otherwise(tmp_path):
    assert raymx.run(beyond_the_suite, workers=3, args=[tmp_path]) == [True] * 3


def odd_habits():
    import horovod.mxnet as hvd

    hvd.init()
    rank = hvd.rank()
    mx.random.seed(rank)
    rows = mx.nd.ones((1, 6))
    results = {}

    loaded = loops.dense_net()
    if rank == 0:  # As after loading a file: it has shapes that the other rank still lacks.
        loaded(rows)
    hvd.broadcast_parameters(loaded.collect_params(), prefix="loaded ")
    results["loaded"] = loaded(rows).asnumpy()

    twins = [gluon.Parameter("weight", shape=(1,), init="zeros") for _ in range(2)]
    for each in twins:
        each.initialize()
        each.grad()[:] = rank
    hvd.DistributedTrainer(twins, "sgd", prefix="twins ").allreduce_grads()
    assert [each.grad().asscalar() for each in twins] == [1, 1]

    net = loops.dense_net()
    hvd.broadcast_parameters(net.collect_params())
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", {"momentum": 0.9})
    for at in range(4):
        with autograd.record():
            cost = net(rows * (at + rank)).square()
        cost.backward()
        trainer.allreduce_grads()
        trainer.update(1)
    results["in two calls"] = net(rows).asnumpy()

    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD())
    trainer = gluon.Trainer(net.collect_params(), optimizer, kvstore=None)
    trainer.set_learning_rate(0.02)
    with autograd.record():
        cost = net(rows * rank).square()
    cost.backward()
    trainer.step(1)
    assert optimizer.learning_rate == 0.02
    results["through the optimizer"] = net(rows).asnumpy()
    return results


@pytest.mark.filterwarnings("error::raymx.RaymxWarning")
@pytest.mark.timeout(60)
def test_deferred_shapes_repeated_names_and_updates_in_two_calls():
    assert_same_bits(*raymx.run(odd_habits, workers=2))


@pytest.mark.slow
def test_ranks_that_wait_in_different_calls_are_told_so():
    def script():
        import horovod.mxnet as hvd

        hvd.init()
        hvd.allreduce(mx.nd.ones(1), name=f"loss {hvd.rank()}").wait_to_read()

    with pytest.raises(raymx.WorkerError, match=r"rank (\d) waits in allreduce 'loss \1' for rank \d, which does"):
        raymx.run(script, workers=raymx.Workers(2, timeout_s=3))


def horovod_loop(faults):
    """All ranks train one network. Ranks 0 and 1 then train another, in a loop in which rank 2 has nothing to share."""
    import horovod.mxnet as hvd

    pair = hvd.ProcessSet([0, 1])
    hvd.init(process_sets=[pair])
    mx.random.seed(hvd.rank())
    np.random.seed(hvd.rank())
    first = loops.dense_net()
    first.add(gluon.contrib.nn.SyncBatchNorm())
    first[-1].initialize()
    second = loops.dense_net(deferred=False)
    hvd.broadcast_parameters(first.collect_params())
    best = 1e9

    def train(phase, net, trainer, process_set):
        nonlocal best
        for step in raymx.resumable(range(30)):
            with autograd.record():
                cost = (net(mx.nd.random.normal(shape=(4, 6))) - 1).square()
            cost.backward()
            faults(phase, step)
            trainer.step(4)
            if process_set.included():
                best = min(best, hvd.allreduce(cost.mean(), name="cost", process_set=process_set).asscalar())

    everyone = hvd.global_process_set
    train("all", first, hvd.DistributedTrainer(first.collect_params(), "adam"), everyone)
    first.collect_params().setattr("grad_req", "null")
    train("pair", second, hvd.DistributedTrainer(second.collect_params(), "adam", process_set=pair), pair)
    return loops.weights_of(first, second) | {"best": np.array(best)}


@pytest.mark.slow
def test_with_resumable_a_script_ends_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "LEAST_INTERVAL_S", 0.05)
    monkeypatch.setattr(snapshots, "_SHARE_OF_TIME", 0.5)
    faults = Faults(tmp_path / "stormy", ("server", 0, "all", 25), ("rank", 1, "pair", 25), pause_s=0.03)
    with warnings.catch_warnings():
        warnings.simplefilter("error", raymx.RaymxWarning)
        calm = raymx.run(horovod_loop, workers=3, args=[Faults(tmp_path / "calm")])
        stormy = raymx.run(horovod_loop, workers=3, args=[faults])
    assert faults.have_all_fired and faults.visits("all", 0) == faults.visits("pair", 0) == 1
    for got, expected in zip(stormy, calm, strict=True):
        assert_same_bits(got, expected)
