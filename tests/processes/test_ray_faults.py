"""Real actors, real signals, and the nodes of `ray.cluster_utils`, between which the wire is TCP."""

import functools
import os
import signal
import time
import types
from concurrent import futures

import mxnet as mx
import numpy as np
import psutil
import pytest
import ray

import raymx
from raymx import events
from raymx.launch import run_script
from tests.support import eventually, nets
from tests.support.data_files import ONE_HOT, ROWS, ZEROS, counter
from tests.support.nets import at_step, blobs, local, of_kind
from tests.support.on_ray import SMALL, on_ray, signaller
from tests.support.oracle import assert_close, assert_same_bits, train_symbol

X, y = blobs(60)
FIT = {"num_epoch": 4, "batch_size": 12, "eval_data": (X, y)}
WANDERING = """
import os, pathlib, sys, time
import mxnet as mx, numpy as np, raymx
notes = pathlib.Path(sys.argv[1])
mx.random.seed(0)
np.random.seed(0)
net = mx.gluon.nn.Dense(2)
net.initialize()
trainer = mx.gluon.Trainer(net.collect_params(), "adam", kvstore="dist_sync")
for step in raymx.resumable(range(10**6)):
    with mx.autograd.record():
        cost = net(mx.nd.Dropout(mx.nd.full((2, 3), step % 7 + raymx.rank()), mode="always")).square()
    cost.backward()
    trainer.step(2)
    if step == 1 and raymx.rank() == 0:
        pathlib.Path("out").mkdir(exist_ok=True)
        pathlib.Path("out/early").write_text("written once")
    if raymx.rank() == 0:
        (notes / "where").write_text(f"{step} {os.environ['DMLC_NUM_ATTEMPT']} {os.getcwd()}")
    if step == 900:
        break
    time.sleep(0 if (notes / "hurry").exists() else 0.1)
if raymx.rank() == 0:
    log = open("never-closed", "w")
    log.write(pathlib.Path("out/early").read_text())
    net.save_parameters("net.params")
"""


@functools.cache
def calm(slices):
    return local(nets.touchy(), raymx.Workers(1, slices=slices), optimizer="adam").fit(X, y, **FIT).model


def obey(folder, rows):
    """Does what a file named after this process, or "all", tells it to."""
    for name in (os.getpid(), "all"):
        order = os.path.exists(path := f"{folder}/{name}") and open(path).read()
        if order == "abort":
            os.abort()
        if order == "raise":
            raise KeyError("from the operator")
        time.sleep(float(order or 0) * rows)


def obedient(folder):
    """Unlike a CustomOp, it runs on each slice."""
    block = nets.nn.Sequential()
    block.add(nets.nn.Dense(3), nets.nn.Lambda(lambda x: obey(folder, len(x)) or x))
    return raymx.Model(block, loss=mx.gluon.loss.SoftmaxCrossEntropyLoss())


class Trap(mx.operator.CustomOp):
    def __init__(self, folder):
        self.folder = folder

    def forward(self, is_train, req, in_data, out_data, aux):
        obey(self.folder, len(in_data[0]))
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0])


@mx.operator.register("trap")
class TrapProp(mx.operator.CustomOpProp):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def create_operator(self, ctx, shapes, dtypes):
        return Trap(self.folder)


def trapped(folder):
    return mx.sym.SoftmaxOutput(mx.sym.Custom(nets.logits(), folder=str(folder), op_type="trap"), name="softmax")


@pytest.mark.usefixtures("private_ray")
class TestOnOneNode:
    def test_the_one_device_answer_and_actors_that_stay_up(self):
        values = nets.start_values(nets.mlp(900), data=X.shape)
        params = {"learning_rate": 0.003, "momentum": 0.9}
        with on_ray(
            raymx.Model(nets.mlp(900), arg_params=values), 4, optimizer_params=params, kvstore=raymx.Store(servers=3)
        ) as trainer:
            trainer.fit(X, y, num_epoch=1, batch_size=16, shuffle=False)
            before = trainer.status()
            model = trainer.fit(X, y, num_epoch=1, batch_size=16, shuffle=False).model
            pids = {each.pid for each in before.workers + before.servers}
            assert len(pids - {os.getpid()}) == 7 and pids == {
                each.pid for each in trainer.status().workers + trainer.status().servers
            }
            signaller(trainer, signal.SIGKILL, "workers")()
            np.testing.assert_array_equal(trainer.predict(X, batch_size=7), model.predict(X, batch_size=7))
        assert_close(model, train_symbol(nets.mlp(900), values, X, y, 16, 2, "sgd", params))
        eventually(lambda: not any(map(psutil.pid_exists, pids)))

    def test_kills_and_freezes_change_no_bit(self):
        with on_ray(
            nets.touchy(), raymx.Workers(3, timeout_s=3), optimizer="adam", kvstore=raymx.Store(servers=2)
        ) as trainer:
            faults = [
                at_step(2, signaller(trainer, signal.SIGKILL, "workers")),
                at_step(5, signaller(trainer, signal.SIGKILL, "servers")),
                at_step(8, signaller(trainer, signal.SIGSTOP, "workers")),
                at_step(11, signaller(trainer, signal.SIGSTOP, "servers")),
                at_step(14, lambda: time.sleep(4)),  # A slow callback is nobody's death.
                at_step(
                    17, lambda: signaller(trainer, signal.SIGKILL, "workers", range(len(trainer.status().workers)))()
                ),
            ]
            result = trainer.fit(X, y, callbacks=faults, **FIT)
        assert_same_bits(result.model, calm(3))
        lost = [
            (event.role, "heartbeat" in event.reason, event.step) for event in of_kind(result.events, events.MemberLost)
        ]
        assert [each[:2] for each in lost[:4]] == [
            ("worker", False),
            ("server", False),
            ("worker", True),
            ("server", True),
        ]
        assert lost[4:] and all(role == "worker" and step >= 17 for role, _, step in lost[4:])
        eventually(lambda: not any(psutil.pid_exists(event.pid) for event in of_kind(result.events, events.MemberLost)))

    def test_kills_change_no_bit_when_the_homes_hand_out_the_orders(self, monkeypatch):
        monkeypatch.setattr("raymx.coordinator.dispatcher.LEAST_DELEGATED", 2)
        with on_ray(nets.touchy(), 3, optimizer="adam") as trainer:
            faults = [
                at_step(4, signaller(trainer, signal.SIGKILL, "workers")),
                at_step(12, signaller(trainer, signal.SIGKILL, "servers")),
            ]
            result = trainer.fit(X, y, callbacks=faults, **FIT)
        assert_same_bits(result.model, calm(3))
        assert [event.role for event in of_kind(result.events, events.MemberLost)] == ["worker", "server"]

    @pytest.mark.slow
    def test_a_slow_workers_share_shrinks_and_a_frozen_one_is_dropped(self, tmp_path):
        rows = {}
        with on_ray(obedient(tmp_path), raymx.Workers(3, work_load_list="auto", timeout_s=3)) as trainer:

            def slow_down():
                (tmp_path / "all").write_text("0.001")
                (tmp_path / str(trainer.status().workers[0].pid)).write_text("0.003")

            def note():
                rows[trainer.status().step] = [each.rows for each in trainer.status().workers]

            actions = [
                at_step(1, note),
                at_step(1, slow_down),
                at_step(40, note),
                at_step(40, signaller(trainer, signal.SIGSTOP, "workers")),
            ]
            result = trainer.fit(X, y, num_epoch=45, batch_size=60, callbacks=actions)
        assert rows[1] == [20, 20, 20] and rows[40][0] < 12 and sum(rows[40]) == 60
        assert len(of_kind(result.events, events.MemberLost)) == 1
        (tmp_path / "all").unlink()
        assert_close(result.model, local(obedient(tmp_path), 1).fit(X, y, num_epoch=45, batch_size=60).model)

    @pytest.mark.slow
    def test_a_slow_step_is_logged_and_a_stuck_one_is_ended(self, tmp_path):
        with on_ray(trapped(tmp_path), raymx.Workers(1, timeout_s=2, step_timeout_s=5)) as trainer:

            def stall(seconds):
                return lambda: (tmp_path / str(trainer.status().workers[0].pid)).write_text(str(seconds / 12))

            def release(event):
                if isinstance(event, events.Waiting) and event.step < 10:
                    for path in tmp_path.iterdir():
                        path.unlink()

            result = trainer.fit(
                X, y, num_epoch=4, batch_size=12, callbacks=[at_step(3, stall(3.5)), release, at_step(12, stall(600))]
            )
        late = next(event for event in of_kind(result.events, events.Waiting) if event.step > 0)  # Not start-up's.
        assert "worker-0" in late.what and "now at obey (" in late.what
        (lost,) = of_kind(result.events, events.MemberLost)
        assert lost.step >= 12 and "step_timeout_s=5" in lost.reason

    def test_a_full_disk_is_named_when_members_do_not_start(self, monkeypatch):
        monkeypatch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=0))
        with pytest.raises(raymx.ClusterError, match="gave up after .* The disk of .* is full"):
            on_ray(nets.mlp(), raymx.Workers(1, start_timeout_s=0.01)).fit(X, y)

    @pytest.mark.parametrize(
        ("order", "error", "message"),
        [
            pytest.param(
                "abort",
                raymx.ClusterError,
                r"step [45] keeps killing its members.*it crashed: Aborted, at .* in obey",
                marks=pytest.mark.slow,
            ),
            ("raise", raymx.WorkerError, r"(?s)in forward.*KeyError: 'from the operator'"),
        ],
    )
    def test_a_fatal_step_ends_the_run_with_the_last_good_weights(self, order, error, message, tmp_path):
        with on_ray(trapped(tmp_path), 1) as trainer:
            with pytest.raises(error, match=message):
                trainer.fit(X, y, batch_size=6, callbacks=at_step(3, lambda: (tmp_path / "all").write_text(order)))
            step = trainer.status().step
        (tmp_path / "all").unlink()
        assert_same_bits(
            trainer.model,
            local(trapped(tmp_path), 1).fit(X, y, batch_size=6, callbacks=at_step(step, lambda: False)).model,
        )


@pytest.mark.slow
def test_nodes_die_drain_and_join(cluster, monkeypatch):
    """With shards that travel during the passes."""
    monkeypatch.setattr("raymx.plan.overlap.LEAST_SHARD_VALUES", 64)
    doomed = cluster.add_node(num_cpus=1, **SMALL)
    nodes = []
    with on_ray(nets.touchy(), raymx.Workers((2, 3), slices=3, timeout_s=4), optimizer="adam") as trainer:

        def add_a_node_when_asked(event):
            if (
                isinstance(event, events.Waiting)
                and "worker(s) of" in event.what
                and event.step > 0
                and len(nodes) < 1 + (event.step >= 12)
            ):
                nodes.append(cluster.add_node(num_cpus=1, **SMALL))

        def kill_node():
            members = [
                psutil.Process(each.pid)
                for each in trainer.status().workers + trainer.status().servers
                if each.node_id == doomed.node_id
            ]
            cluster.remove_node(doomed, allow_graceful=False)
            eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in members))

        def drain():
            gcs = ray._raylet.GcsClient(address=cluster.address)
            assert gcs.drain_node(nodes[0].node_id, 2, "preempted", int(1000 * (time.time() + 600)))[0]
            time.sleep(2)  # Longer than the driver takes between two looks at the nodes.

        actions = [
            at_step(7, kill_node),
            add_a_node_when_asked,
            at_step(12, drain),
        ]
        result = trainer.fit(X, y, callbacks=actions, **FIT)
    assert_same_bits(result.model, calm(3))
    lost = of_kind(result.events, events.MemberLost)
    expected = [(role, doomed.node_id) for role in ("server", "worker")]
    assert sorted((event.role, event.node_id) for event in lost) == expected, list(map(str, lost))
    assert {event.node_id for event in of_kind(result.events, events.MemberLeft)} == {nodes[0].node_id} and len(
        nodes
    ) == 2


@pytest.mark.slow
def test_logical_gpus_and_ray_data(cluster, monkeypatch, tmp_path):
    with pytest.raises(
        raymx.ClusterError, match=r"8 worker\(s\) need 1 CPU each.*room for 1 and cannot grow.*has 1 CPU"
    ):
        on_ray(nets.mlp(), 8).fit(X, y)
    # This MXNet has no CUDA, so a second CPU context stands in for the GPU that Ray hands out.
    monkeypatch.setattr("raymx.fit.setup.device_of", lambda workers: raymx.network.program.Device(mx.cpu(1)))
    with pytest.raises(raymx.ClusterError, match="need 1 CPU, 1 GPU each.*has 1 CPU, 0 GPU"):
        on_ray(nets.mlp(), raymx.Workers(1, device="gpu")).fit(X, y)

    def ray_data(*callbacks):
        dataset = ray.data.from_items(
            [{"data": row, "label": label} for row, label in zip(ONE_HOT, ZEROS)]
        ).map_batches(lambda batch: batch)
        with on_ray(
            counter(), 1, checkpoint=tmp_path, **nets.counting
        ) as trainer:  # Its worker would take the only CPU.
            actions = [at_step(2, signaller(trainer, signal.SIGKILL, "servers")), *callbacks]
            return trainer.fit(dataset, num_epoch=2, batch_size=5, callbacks=actions), trainer.predict(dataset)

    assert of_kind(ray_data(at_step(7, lambda: False))[0].events, events.MemberLost)
    result, predictions = ray_data()
    assert nets.uses(result.model) == [2] * ROWS and predictions.ravel().tolist() == [-2] * ROWS

    node = cluster.add_node(num_cpus=4, num_gpus=2, **SMALL)
    eventually(lambda: ray.available_resources().get("GPU") == 2)
    with on_ray(nets.touchy(), raymx.Workers(None, device="gpu", slices=3), optimizer="adam") as trainer:
        assert_same_bits(trainer.fit(X, y, **FIT).model, calm(3))
        assert [each.node_id for each in trainer.status().workers + trainer.status().servers] == [node.node_id] * 3
        eventually(lambda: not ray.available_resources().get("GPU"))


@pytest.mark.slow
def test_a_scripts_ranks_double_up_spread_out_and_leave_a_draining_node_with_their_files(
    cluster, tmp_path, monkeypatch
):
    """The head takes no rank, so rank 0 is always on another node."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "train.py").write_text(WANDERING)
    place = {"num_cpus": 1, "resources": {"place": 1}, **SMALL}
    nodes = [cluster.add_node(**place) for _ in range(2)]
    told = []
    (tmp_path / "where").touch()

    def running_in(attempt):
        def is_running():
            step, started, _ = (tmp_path / "where").read_text().split() or (0, -1, "")
            return int(started) == attempt and int(step) > 25 and len(of_kind(told, events.MemberJoined)) >= attempt

        eventually(is_running, 90)

    def disturb():
        try:
            running_in(0)
            cluster.remove_node(nodes[0], allow_graceful=False)
            running_in(1)
            nodes.append(cluster.add_node(**place))
            running_in(2)
            gcs = ray._raylet.GcsClient(address=cluster.address)
            assert gcs.drain_node(nodes[1].node_id, 2, "preempted", int(1000 * (time.time() + 600)))[0]
            running_in(3)
            time.sleep(0.5)
        finally:
            (tmp_path / "hurry").touch()

    workers = raymx.Workers(2, resources={"place": 1}, timeout_s=4)
    with futures.ThreadPoolExecutor() as pool:
        launched = pool.submit(run_script, "train.py", [str(tmp_path)], workers=workers, callbacks=told.append)
        disturb()  # Ray adds a node only from the main thread.
        assert launched.result() == 0
    assert (tmp_path / "where").read_text().split()[-1] != str(folder)
    assert (folder / "never-closed").read_text() == "written once"
    stormy = (folder / "net.params").read_bytes()
    (folder / "net.params").unlink()
    assert run_script("train.py", [str(tmp_path)], workers=raymx.Workers(2, cpus=0.5)) == 0
    assert (folder / "net.params").read_bytes() == stormy
    assert {each.node_id for each in of_kind(told, events.MemberLost)} == {nodes[0].node_id}
    ranks = {each.member: each.node_id for each in of_kind(told, events.MemberJoined) if each.role == "worker"}
    assert ranks == {"rank 0": nodes[2].node_id, "rank 1": nodes[2].node_id}
