"""Scripts with their own loop, on real Ray."""

import contextlib
import json
import os
import pickle
import re
import signal
import sys

import mxnet as mx
import numpy as np
import pytest

import raymx
from benchmarks.mxnet_launcher import launch
from raymx import protocol as m
from raymx.cluster.connection import Connection
from raymx.launch import run_script
from raymx.wire.packet import Packet
from tests.support import ROOT, eventually
from tests.support.oracle import assert_close

SCRIPT = """
import os, sys
import mxnet as mx
from sibling import GREETING
kv = mx.kv.create("dist_sync")
print(GREETING, sys.argv[1:], os.environ["DMLC_NUM_ATTEMPT"])
kv.barrier()
sys.exit(0 if kv.rank == 0 else 7 - int(os.environ["DMLC_NUM_ATTEMPT"]))
"""


@pytest.fixture(scope="module", autouse=True)
def one_ray_for_all():
    with contextlib.closing(Connection(verbose=False)):
        yield


@pytest.mark.parametrize("part", ["ints", pytest.param("strings", marks=pytest.mark.slow), "compression"])
def test_conformance_with_mxnets_own_store(part, tmp_path):
    script = str(ROOT / "tests/support/conformance.py")
    for name in ("mxnet", "raymx"):
        (tmp_path / name).mkdir()
    launch(2, 2, [script, str(tmp_path / "mxnet"), part], 60)
    assert run_script(script, [str(tmp_path / "raymx"), part], workers=2, servers=2) == 0
    for rank in range(2):
        theirs, ours = (json.loads((tmp_path / name / f"{rank}.json").read_text()) for name in ("mxnet", "raymx"))
        assert ours.keys() == theirs.keys() and len(ours) > 5
        assert (ours.pop("type"), ours.pop("workers")) == (theirs["type"], theirs["workers"])
        for name, arrays in ours.items():
            np.testing.assert_allclose(
                np.concatenate(arrays),
                np.concatenate(theirs[name]),
                atol=0 if part == "compression" else 1e-5,
                err_msg=name,
            )


@pytest.mark.slow
@pytest.mark.parametrize("example", ["dist_module.py", "dist_gluon.py"])
def test_an_unedited_script_gives_the_same_weights_under_either_launcher(example, tmp_path):
    script = str(ROOT / "examples" / example)
    launch(2, 1, [script, "--num-epoch", "2", "--prefix", str(tmp_path / "mxnet")], 90)
    assert run_script(script, ["--num-epoch", "2", "--prefix", str(tmp_path / "raymx")], workers=2) == 0
    assert_close(*(mx.nd.load(str(tmp_path / f"{name}-0000.params")) for name in ("raymx", "mxnet")), 1e-4)


def pulled(kv, key, shape=(2,), dtype="float32"):
    out = mx.nd.zeros(shape, dtype=dtype)
    kv.pull(key, out)
    return out.asnumpy()


def bad_calls(folder):
    kv = mx.kv.create("dist")
    kv.init(0, mx.nd.ones(2))
    for message, call in {
        "key 9 has not been initialised": lambda: kv.push([0, 9], [mx.nd.ones(2)] * 2),
        "initialised twice": lambda: kv.init(0, mx.nd.ones(2)),
        r"is float32 \(2,\), not float32 \(3,\)": lambda: kv.pushpull(0, mx.nd.ones(2), mx.nd.ones(3)),
        "no controller": lambda: kv.send_command_to_servers(1, ""),
        "compression must be": lambda: kv.set_gradient_compression({"type": "3bit"}),
    }.items():
        with pytest.raises(mx.MXNetError, match=message) as caught:
            call()
        assert isinstance(caught.value, raymx.RaymxError)
    assert pulled(kv, 0).tolist() == [1, 1] and (kv.type, kv.get_num_dead_node(6)) == ("dist", 0)
    assert mx.kv.create("local").type == "local"


def calls_do_not_wait(folder):
    """Rank 1 pushes nothing until rank 0 has got through all its calls."""
    kv = mx.kv.create("dist_sync")
    outs = [mx.nd.zeros(2) for _ in range(20)]
    kv.init(list(range(20)), outs)
    kv.barrier() if kv.rank == 1 else None
    for key, out in enumerate(outs):
        kv.push(key, mx.nd.ones(2) * key)
        kv.pull(key, out)
    kv.barrier() if kv.rank == 0 else None
    assert [out.asnumpy()[0] for out in outs] == list(range(0, 40, 2))


def updater_and_controller(folder):
    def update(key, summed, stored):
        stored += summed * len(key) * raymx.kvstore.is_server_node()

    kv = mx.kv.create("dist_sync")
    kv.init("abc", mx.nd.ones(2))
    if kv.rank == 0:
        kv._set_updater(update)
        kv.set_controller(lambda head, body: (folder / f"command-{os.getpid()}").write_text(f"{head} {body}"))
        kv.send_command_to_servers(7, "hello")
    kv.barrier()
    kv.push("abc", mx.nd.ones(2))
    assert pulled(kv, "abc").tolist() == [7, 7] and kv.is_worker_node and not raymx.kvstore.is_server_node()
    assert [path.read_text() for path in folder.glob("command-*")] == ["7 hello"] * 2


def states_and_rates(folder):
    """Against a local store, with an array that is cut over the servers unless the optimizer forbids it."""
    shape = (1001, 1000)
    for name in ("adam", "lamb"):
        stores = {"dist_sync": 1, "local": 2}
        start, gradient = (mx.nd.array(np.random.RandomState(seed).randn(*shape)) for seed in (0, 1))
        values = {}
        for kind, ranks in stores.items():
            kv = mx.kv.create(kind)
            optimizer = mx.optimizer.create(name)
            path = folder / f"{kind}-{os.getpid()}"
            kv.init(3, start)
            kv.set_optimizer(optimizer)
            kv.push(3, gradient * ranks)
            pulled(kv, 3, shape)
            optimizer.set_learning_rate(0.5)
            kv.push(3, gradient**2 * ranks)
            value = pulled(kv, 3, shape)
            kv.save_optimizer_states(str(path), dump_optimizer=True)
            kv = mx.kv.create(kind)
            kv.init(3, mx.nd.array(value))
            kv.set_optimizer(mx.optimizer.create(name))
            kv.load_optimizer_states(str(path))
            kv.push(3, -gradient * ranks)
            values[kind] = {"value": pulled(kv, 3, shape), **dict(enumerate(pickle.loads(path.read_bytes())[0][3]))}
        assert_close(values["dist_sync"], values["local"], 1e-4)


def two_trainers_one_updating_on_the_workers(folder):
    weights = [mx.gluon.Parameter(f"w{at}", shape=2, lr_mult=0.5, init="ones") for at in range(2)]
    for weight, on_store in zip(weights, (True, False)):
        weight.initialize()
        trainer = mx.gluon.Trainer([weight], "sgd", {"learning_rate": 1}, "dist_sync", update_on_kvstore=on_store)
        for _ in range(2):
            with mx.autograd.record():
                loss = weight.data().sum()
            loss.backward()
            trainer.step(1)
            trainer.set_learning_rate(10)
    assert [weight.data().asnumpy().tolist() for weight in weights] == [[-10, -10]] * 2


def a_sparse_embedding_pulls_its_rows_while_recording(folder):
    table = mx.gluon.contrib.nn.SparseEmbedding(5, 1, weight_initializer="ones")
    table.initialize()
    trainer = mx.gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 1}, "dist_sync")
    ids = mx.nd.array([0, 1 + int(os.environ["DMLC_WORKER_ID"])])
    for _ in range(2):
        with mx.autograd.record():
            loss = table(ids).sum()
        loss.backward()
        trainer.step(1)
    assert table(mx.nd.arange(5)).asnumpy().ravel().tolist() == [-3, -1, -1, 1, 1]


def async_and_half_precision(folder):
    kv = mx.kv.create("dist_async")
    kv.set_gradient_compression({"type": "fp16"})
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    kv.init(0, mx.nd.zeros(2))
    for _ in range(1 + 3 * kv.rank):
        kv.push(0, mx.nd.array([2.0**20, 2.0**20 + 1]))
    kv.barrier()
    assert pulled(kv, 0).tolist() == [-5 * 2.0**20] * 2  # Past float16's range, and at its precision.
    kv = mx.kv.create("dist_sync")
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=1, rescale_grad=0.5))
    kv.init(0, mx.nd.zeros(2, dtype="float16"))
    kv.push(0, mx.nd.full(2, 40000, dtype="float16"))
    assert pulled(kv, 0, dtype="float16").tolist() == [-40000] * 2


def integers(folder):
    kv = mx.kv.create("dist_sync")
    for dtype, value in {"int8": -60, "uint8": 100, "int32": 2**29 + 1, "int64": 2**61 + 1}.items():
        kv.init(dtype, mx.nd.zeros(2, dtype=dtype))
        kv.push(dtype, mx.nd.array(np.full(2, value, dtype), dtype=dtype))
        assert pulled(kv, dtype, dtype=dtype).tolist() == [2 * value] * 2


def test_the_interface_beyond_mxnets(tmp_path):
    checks = [
        bad_calls,
        integers,
        calls_do_not_wait,
        updater_and_controller,
        states_and_rates,
        two_trainers_one_updating_on_the_workers,
        a_sparse_embedding_pulls_its_rows_while_recording,
        async_and_half_precision,
    ]

    def check_all(folder):
        for check in checks:
            check(folder)
        return os.environ["DMLC_WORKER_ID"], os.environ["DMLC_NUM_WORKER"], os.environ["DMLC_NUM_SERVER"]

    assert raymx.run(check_all, workers=2, servers=2, args=[tmp_path]) == [("0", "2", "2"), ("1", "2", "2")]


def meet_a_fault(fault, folder):
    """Rank 0 waits in a round, and writes down what it is told."""
    kv = mx.kv.create("dist_sync")
    kv.init(["a", "b"], [mx.nd.ones(2)] * 2)
    kv.barrier()
    try:
        if kv.rank == 1:
            fault(kv)
            return
        kv.push("a", mx.nd.ones(2))
        pulled(kv, "a")
    except raymx.RaymxError as error:
        if kv.rank == 0:
            (folder / "seen").write_text(
                f"{type(error).__name__} {kv.get_num_dead_node(4)} {kv.get_num_dead_node(2)} {error}"
            )
        eventually((folder / "seen").exists)  # Or rank 0 might count rank 1, which is told too, as dead.
        raise


def kill_the_server(kv):
    kv.set_controller(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    kv.send_command_to_servers(0, "")


@pytest.mark.parametrize(
    ("fault", "raised", "seen"),
    [
        (lambda kv: os.kill(os.getpid(), signal.SIGKILL), raymx.DeadNodeError, "DeadNodeError 1 0 rank 1 is dead"),
        (
            lambda kv: os.kill(os.getpid(), signal.SIGSTOP),
            raymx.DeadNodeError,
            "DeadNodeError 1 0 rank 1 is dead: no heartbeat",
        ),
        (kill_the_server, raymx.DeadNodeError, "DeadNodeError . . .*server"),
        (lambda kv: 1 / 0, raymx.WorkerError, "DeadNodeError 1 0 rank 1 is dead: .*ZeroDivisionError"),
        (
            lambda kv: kv.set_barrier_before_exit(False),
            raymx.DeadNodeError,
            "DeadNodeError 0 0 .*key 'a' once more than rank 1, which has exited",
        ),
        (
            lambda kv: kv.barrier(),
            raymx.WorkerError,
            "StoreError 0 0 .*key 'a' once more than rank 1, which waits for something else",
        ),
    ],
    ids=["killed", "frozen", "server killed", "raises", "exits early", "waits elsewhere"],
)
def test_no_fault_is_a_hang(fault, raised, seen, tmp_path):
    with pytest.raises(raised):
        raymx.run(meet_a_fault, workers=raymx.Workers(2, timeout_s=3), args=[fault, tmp_path])
    assert re.match(seen, (tmp_path / "seen").read_text())


def go_on_after_a_wait():
    """Each rank is told that the other waits, as the launcher would say, while no round is open."""
    kv = mx.kv.create("dist_sync")
    kv.init("a", mx.nd.zeros(2))
    client = kv._client
    waits = Packet(m.COORDINATOR, m.Stopped(1 - kv.rank, client.rounds(), has_exited=False))
    client.net.wake(lambda: client.handle(waits))
    kv.barrier()
    kv.push("a", mx.nd.ones(2))
    return pulled(kv, "a")


def test_a_wait_that_has_ended_fails_no_later_round():
    np.testing.assert_array_equal(raymx.run(go_on_after_a_wait, workers=2), [[2, 2], [2, 2]])


COUNTING = """
import os
calls = 0
def count(key, summed, stored):
    global calls
    calls += 1
    stored[:] = calls
    stored[1] = os.getpid()
"""
RESTARTED = """
import os, mxnet as mx, counting
kv = mx.kv.create("dist_sync")
kv.init("a", value := mx.nd.zeros(2, dtype="float64"))
kv._set_updater(counting.count)
kv.push("a", value)
kv.pull("a", value)
print(*value.asnumpy())
assert os.environ["DMLC_NUM_ATTEMPT"] == "1"
"""


def test_a_restart_keeps_the_server_but_not_the_state_of_its_updaters_module(tmp_path, capsys, monkeypatch):
    from raymx.cli import main

    (tmp_path / "train.py").write_text(RESTARTED)
    (tmp_path / "counting.py").write_text(COUNTING)
    monkeypatch.setattr(sys, "argv", ["raymx", "launch", "-n", "1", "--max-restarts", "1", str(tmp_path / "train.py")])
    assert not main()
    first, second = capsys.readouterr().out.splitlines()
    assert first == second and first.startswith("[0] 1.0 ")


def test_launch_passes_arguments_prefixes_output_restarts_and_gives_the_exit_code(tmp_path, capsys, monkeypatch):
    from raymx.cli import main

    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").write_text("GREETING = 'hello'")
    monkeypatch.setattr(
        sys, "argv", ["raymx", "launch", "-n", "2", "--max-restarts", "1", str(tmp_path / "train.py"), "-n", "a b"]
    )
    assert main() == 6
    assert sorted(capsys.readouterr().out.splitlines()) == [
        f"[{rank}] hello ['-n', 'a b'] {attempt}" for rank in "01" for attempt in "01"
    ]
