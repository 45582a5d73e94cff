"""Every way in, on tests/support/strict_gpu. The driver has no GPU, and plain CPU runs are the oracle."""

import os
import signal

import mxnet as mx
import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import raymx
from raymx import events
from tests.support import ROOT
from tests.support.loops import Faults
from tests.support.nets import at_step, blobs, local, of_kind
from tests.support.on_ray import SMALL, on_ray, signaller
from tests.support.oracle import assert_close

X, y = blobs(32)
FIT = {"num_epoch": 2, "batch_size": 16}
GPUS = raymx.Workers(2, device="gpu")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/strict_gpu"), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
        head = {"num_cpus": 4, "num_gpus": 2, "include_dashboard": False, **SMALL}
        started = Cluster(initialize_head=True, head_node_args=head)
    ray.init(started.address, log_to_driver=False)
    yield started
    ray.shutdown()
    started.shutdown()


def weighted_block():
    class_weights = mx.nd.array([1, 5, 2])

    class Shifted(mx.gluon.Block):
        def __init__(self):
            super().__init__()
            self.shift = mx.nd.arange(X.shape[1])
            self.norm = mx.gluon.nn.BatchNorm()
            self.dense = mx.gluon.nn.Dense(3)

        def forward(self, rows):
            assert rows.ctx.device_type == "gpu" or not os.environ.get("MXNET_ENFORCE_DETERMINISM")
            return self.dense(self.norm(rows + self.shift))

    return raymx.Model(Shifted(), loss=lambda scores, label: -mx.nd.pick(scores.log_softmax() * class_weights, label))


def weighted_symbol():
    class_weights = mx.nd.array([1, 5, 2])
    scores = mx.sym.FullyConnected(mx.sym.BatchNorm(mx.sym.var("data"), name="norm"), num_hidden=3, name="out")
    return raymx.Model(scores, loss=lambda scores, label: -mx.nd.pick(scores.log_softmax() * class_weights, label))


def values_of(model):
    return dict(enumerate((model.arg_params | model.aux_params).values()))


@pytest.mark.parametrize("make", [weighted_block, weighted_symbol])
def test_a_trainer_whose_block_and_loss_hold_arrays_through_a_servers_failure(make):
    with on_ray(make(), GPUS) as trainer:
        result = trainer.fit(X, y, **FIT, callbacks=at_step(2, signaller(trainer, signal.SIGKILL, "servers")))
        predictions = trainer.predict_dataset(ray.data.from_numpy(X)).take_batch(len(X))
    assert of_kind(result.events, events.MemberLost)
    calm = local(make(), 1).fit(X, y, **FIT).model
    assert_close(values_of(result.model), values_of(calm))
    np.testing.assert_allclose(list(predictions.values())[-1], calm.predict(X), atol=1e-5)


def test_a_table(monkeypatch):
    def table():
        weight = mx.sym.var("table_weight", stype="row_sparse")
        rows = mx.sym.Embedding(mx.sym.var("data"), weight, input_dim=500, output_dim=3, sparse_grad=True)
        return mx.sym.SoftmaxOutput(mx.sym.sum(rows, axis=1), name="softmax")

    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1000")
    ids = np.random.RandomState(0).randint(500, size=(32, 4))
    with on_ray(table(), GPUS) as trainer:
        assert_close(trainer.fit(ids, y, **FIT).model, local(table(), 1).fit(ids, y, **FIT).model)


def train(ctx, rows, labels, make_trainer, at_each_step=lambda step: None):
    class Scaled(mx.gluon.nn.Sequential):
        def forward(self, rows):
            return super().forward(rows * self.scale)

    net = Scaled()
    net.scale = mx.nd.arange(1, 1 + rows.shape[1], ctx=ctx) / 8
    net.add(mx.gluon.nn.Dense(6, in_units=rows.shape[1], use_bias=False))
    net.add(mx.gluon.contrib.nn.SyncBatchNorm(6), mx.gluon.nn.Dense(3, in_units=6))
    net.initialize(mx.init.One(), ctx=ctx)
    for each in (net[0], net[2]):
        each.weight.set_data(mx.nd.array(np.random.RandomState(0).randn(*each.weight.shape), ctx))
    trainer = make_trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9})
    for step in raymx.resumable(range(12)):
        with mx.autograd.record():
            cost = mx.gluon.loss.SoftmaxCELoss()(net(mx.nd.array(rows, ctx)), mx.nd.array(labels, ctx))
        cost.backward()
        trainer.step(len(rows))
        at_each_step(step)
    return {at: each.data().asnumpy() for at, each in enumerate(net.collect_params().values())}


def test_a_one_device_script_that_is_written_for_a_cpu(monkeypatch):
    monkeypatch.setattr("raymx.one_device.plans.gain", lambda *arguments, **options: 2)
    told = []
    with raymx.parallel(GPUS, callbacks=told.append, verbose=False):
        weights = train(mx.cpu(), X, y, mx.gluon.Trainer)
    assert any("Scaled" in str(each) and "is cut over the workers" in str(each) for each in told), list(map(str, told))
    assert_close(weights, train(mx.cpu(), X, y, mx.gluon.Trainer))


@pytest.mark.parametrize("way", ["dist_sync", "horovod"])
def test_ranks_through_a_kill(way, tmp_path):
    def script(faults):
        import horovod.mxnet as hvd

        def with_store(parameters, name, settings):
            return mx.gluon.Trainer(parameters, name, settings | {"learning_rate": 0.05}, kvstore="dist_sync")

        if way == "horovod":
            hvd.init()
        ctx = mx.gpu(hvd.local_rank() if way == "horovod" else 0)
        mx.random.seed(7)
        noise = mx.nd.random.normal(shape=4, ctx=ctx).asnumpy().tolist()
        own = slice(raymx.rank(), None, 2)
        weights = train(ctx, X[own], y[own], hvd.DistributedTrainer if way == "horovod" else with_store, faults)
        dropout = mx.sym.load_json(mx.gluon.nn.Dropout(0.5)(mx.sym.var("x")).tojson()).attr("cudnn_off")
        return weights, noise, os.environ["CUDA_VISIBLE_DEVICES"], dropout, os.environ["MXNET_CUDNN_AUTOTUNE_DEFAULT"]

    faults = Faults(tmp_path, ("rank", 1, 10), pause_s=0.2)
    first, second = raymx.run(script, workers=GPUS, args=[faults])
    assert faults.have_all_fired and faults.visits(0) == 1
    assert_close(first[0], train(mx.cpu(), X, y, mx.gluon.Trainer))
    assert first[1] != second[1] and {first[2], second[2]} == {"5", "7"} and first[3:] == ("True", "0")


def test_a_rank_may_have_several_and_the_stand_in_is_strict():
    def script():
        refusals = []
        for other in (mx.cpu(), mx.gpu(1), mx.gpu(2)):
            try:
                mx.nd.ones(1, mx.gpu(0)) + mx.nd.ones(1, other)
            except mx.MXNetError as error:
                refusals.append(str(error))
        return os.environ["CUDA_VISIBLE_DEVICES"], refusals

    ((visible, refusals),) = raymx.run(script, workers=raymx.Workers(1, device="gpu", resources={"GPU": 2}))
    assert sorted(visible.split(",")) == ["5", "7"] and len(refusals) == 3 and "invalid device" in refusals[2]
