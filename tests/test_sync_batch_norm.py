"""BatchNorm over the whole batch, against plain MXNet on one device."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import raymx
from raymx import events
from raymx.network.batch_norm import operator
from raymx.runtime import team
from tests.support.nets import at_step, local, notices, of_kind
from tests.support.oracle import assert_close, assert_same_bits, train_block, train_symbol, values_of
from tests.support.simulation import Cluster

pytestmark = [pytest.mark.filterwarnings("error::raymx.RaymxWarning"), pytest.mark.timeout(120)]
RANDOM = np.random.RandomState(0)
X = (RANDOM.randn(23, 2, 4, 4) + np.arange(23)[:, None, None, None] % 5).astype("float32")
y = RANDOM.randint(3, size=23).astype("float32")
LOSS = gluon.loss.SoftmaxCrossEntropyLoss()
PARAMS = {"learning_rate": 0.1, "momentum": 0.9}
FIT = {"num_epoch": 2, "batch_size": 10, "shuffle": False}  # Three slices have 4, 3 and 3 rows, and at last 1 each.


class Branches(nn.HybridBlock):
    def __init__(self, norm):
        super().__init__()
        with self.name_scope():
            self.left = nn.HybridSequential()
            self.left.add(nn.Conv2D(8, 3, padding=1, in_channels=2), norm(in_channels=8), nn.Activation("relu"))
            self.right = nn.HybridSequential()
            self.right.add(nn.Conv2D(8, 1, in_channels=2), norm(in_channels=8, scale=False, momentum=0.5))
            self.top = nn.HybridSequential()
            self.top.add(nn.Dense(5, in_units=128), norm(in_channels=5, epsilon=0.1), nn.Dense(3, in_units=5))

    def hybrid_forward(self, F, x):
        return self.top(self.left(x) + self.right(x))


def synchronised(**options):
    return gluon.contrib.nn.SyncBatchNorm(num_devices=4, **options)


def made(block, form="hybridized"):
    mx.random.seed(0)
    block.initialize(mx.init.Xavier())
    block.hybridize(form != "imperative", static_alloc=form == "static")
    return block


def one_device(block, loss=LOSS, data=X):
    return train_block(block, lambda net, x, t: loss(net(x), t), [data, y], 10, 2, "sgd", PARAMS)


def fit(model, workers=3, data=X, **options):
    return local(model, workers, optimizer_params=PARAMS, **options).fit(data, y, **FIT).model


@pytest.mark.parametrize("form", ["imperative", "hybridized", "static"])
@pytest.mark.parametrize("norm", [nn.BatchNorm, synchronised])
def test_a_block_equals_one_device(norm, form):
    model = raymx.Model(made(Branches(norm), form), loss=LOSS, sync_batch_norm=None if norm is nn.BatchNorm else False)
    assert_close(fit(model), one_device(made(Branches(nn.BatchNorm))))


def test_a_plain_batch_norm_stays_within_its_slice_if_asked():
    sliced = fit(raymx.Model(made(Branches(nn.BatchNorm)), loss=LOSS, sync_batch_norm=False))
    with pytest.raises(AssertionError):
        assert_close(sliced, one_device(made(Branches(nn.BatchNorm))), 1e-2)


def symbol_model(norm=mx.sym.BatchNorm, normalization="null", **options):
    net = mx.sym.Convolution(mx.sym.var("data"), num_filter=3, kernel=(3, 3), name="conv")
    net = mx.sym.FullyConnected(norm(net, name="norm", **options).tanh(), num_hidden=3, name="dense")
    symbol = mx.sym.SoftmaxOutput(net, name="softmax", normalization=normalization, use_ignore=True, ignore_label=0)
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(data=X.shape)[0]))
    weights = {name: np.random.RandomState(1).randn(*shapes[name]) / 3 for name in ("conv_weight", "dense_weight")}
    return symbol, {name: mx.nd.array(each) for name, each in weights.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fix_gamma": False, "normalization": "batch"},
        {"fix_gamma": False, "axis": -1, "normalization": "valid"},
        {"fix_gamma": False, "use_global_stats": True},
        {"fix_gamma": False, "norm": mx.sym.contrib.BatchNormWithReLU},
    ],
    ids=["defaults", "a mean", "last axis, counted labels", "frozen", "with relu"],
)
def test_a_symbol_equals_one_device_and_is_saved_with_ordinary_layers(options, tmp_path):
    symbol, values = symbol_model(**options)
    model = fit(raymx.Model(symbol, arg_params=values, allow_missing=True, sync_batch_norm=True))
    if "norm" in options:
        symbol, _ = symbol_model(lambda *given, **more: mx.sym.BatchNorm(*given, **more).relu(), fix_gamma=False)
    assert_close(model, train_symbol(symbol, values, X, y, 10, 2, "sgd", PARAMS))
    model.save(tmp_path / "model")
    assert "Custom" not in (tmp_path / "model-symbol.json").read_text()
    assert pickle.loads(pickle.dumps(model)).sync_batch_norm


def test_slices_that_count_their_losses_run_together_too():
    net = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="dense"), name="norm")
    symbol = mx.sym.MakeLoss(
        (net + mx.sym.var("softmax_label").reshape((-1, 1)).tile((1, 4)) - 1).relu(), 1, 0, "valid"
    )
    values = {"dense_weight": mx.nd.array(np.random.RandomState(1).randn(4, 32))}
    model = raymx.Model(symbol, arg_params=values, allow_missing=True, sync_batch_norm=True)
    assert_close(fit(model), train_symbol(symbol, values, X, y, 10, 2, "sgd", PARAMS))


def test_uneven_slices_of_a_mean_are_weighted_in_the_backward_sums():
    def mean(outputs, labels):
        return LOSS(outputs, labels).mean() * 10

    model = raymx.Model(made(Branches(nn.BatchNorm)), loss=mean, sync_batch_norm=True)
    trained = local(model, 3, optimizer_params=PARAMS, normalize_by=10).fit(X[:20], y[:20], **FIT).model
    expected = made(Branches(nn.BatchNorm))
    train_block(expected, lambda net, x, t: mean(net(x), t), [X[:20], y[:20]], 10, 2, "sgd", PARAMS)
    assert_close(trained, expected)


def test_data_far_from_zero_keep_their_variance():
    def block():
        net = nn.HybridSequential()
        net.add(nn.BatchNorm(in_channels=2, momentum=0), nn.Dense(3, in_units=32))
        return made(net)

    far = X + 1e4
    variance = fit(raymx.Model(block(), loss=LOSS, sync_batch_norm=True), data=far).net[0].running_var.data()
    np.testing.assert_allclose(variance.asnumpy(), far[20:].astype("float64").var((0, 2, 3)), rtol=1e-3)


def test_a_slice_of_several_blocks_of_rows_gives_the_same(monkeypatch):
    monkeypatch.setattr(operator, "BLOCK_ROWS", 3)
    model = raymx.Model(made(Branches(nn.BatchNorm)), loss=LOSS, sync_batch_norm=True)
    assert_close(fit(model), one_device(made(Branches(nn.BatchNorm))))


def test_the_way_for_other_devices_gives_the_same(monkeypatch):
    monkeypatch.setattr(operator, "is_on_host", lambda array: False)
    model = raymx.Model(made(Branches(nn.BatchNorm)), loss=LOSS, sync_batch_norm=True)
    assert_close(fit(model), one_device(made(Branches(nn.BatchNorm))))


def test_numpy_mode():
    expected = values_of(one_device(made(Branches(nn.BatchNorm))))
    first = made(Branches(nn.BatchNorm))
    mx.npx.set_np()
    try:
        block = made(Branches(nn.BatchNorm))
        for parameter, value in zip(block.collect_params().values(), values_of(first).values()):
            parameter.set_data(mx.np.array(value))
        assert_close(fit(raymx.Model(block, loss=gluon.loss.SoftmaxCELoss(), sync_batch_norm=True)), expected)
    finally:
        mx.npx.reset_np()


class Noisy(nn.Block):
    """It draws before and after the layers that wait for the other slices."""

    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.body = Branches(nn.BatchNorm)
            self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        outputs = self.body(self.dropout(x) + mx.nd.random.normal_like(x))
        return self.dropout(outputs) * (1 + mx.nd.random.uniform())


def noisy():
    return raymx.Model(made(Noisy()), loss=LOSS, sync_batch_norm=True)


def test_a_simulated_loss_changes_no_bit_and_the_users_generator_is_left_alone():
    draws = []
    for slices in (1, 3):
        np.random.seed(5)
        calm = fit(noisy(), raymx.Workers(1, slices=slices))
        draws.append(np.random.rand())
    assert draws[0] == draws[1]
    cluster = Cluster([2, 1])
    kill = at_step(3, lambda: cluster.board.crash(cluster.members("server")[0]))
    result = cluster.trainer(noisy(), workers=3, optimizer_params=PARAMS).fit(X, y, callbacks=kill, **FIT)
    assert of_kind(result.events, events.MemberLost)
    assert_same_bits(result.model, calm)


class Choosy(nn.Block):
    """Slices of under four rows take another way than larger ones."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        with self.name_scope():
            self.first = nn.BatchNorm(in_channels=2)
            self.second = nn.BatchNorm(in_channels=2)
            self.dense = nn.Dense(3, in_units=32)

    def forward(self, x):
        if len(x) < 4 and self.way == "another layer":
            return self.dense(self.second(x))
        if len(x) == 4 and self.way == "raise" and threading.current_thread() is not threading.main_thread():
            raise KeyError("from the Block")
        return self.dense(self.first(self.second(x)) if len(x) > 3 and self.way == "one more" else self.first(x))


@pytest.mark.parametrize("way", ["another layer", "one more"])
def test_a_block_whose_slices_would_run_other_layers_runs_whole(way):
    trainer = local(raymx.Model(made(Choosy(way)), loss=LOSS), 3, optimizer_params=PARAMS)
    result = trainer.fit(X, y, **FIT)
    assert "does not do the same on 3 row(s) as on 10" in notices(result)[0]
    assert_close(result.model, one_device(made(Choosy(way))))


def test_a_slice_that_waits_for_one_that_has_finished_is_told_so(monkeypatch):
    class Skipping(Choosy):
        """What it does depends on where it runs, which no trace can show."""

        def forward(self, x):
            is_in_slice = threading.current_thread() is not threading.main_thread()
            return self.dense(x if is_in_slice and len(x) == 3 else self.first(x))

    monkeypatch.setattr(team, "STALL_S", 0.2)
    with pytest.raises(raymx.InputError, match="slice 0 waits in BatchNorm number 1, forward for slice 1, 2"):
        fit(raymx.Model(made(Skipping("")), loss=LOSS))


def test_a_batch_norm_that_cannot_be_synchronised_runs_whole():
    symbol, values = symbol_model(lambda *given, **more: mx.sym.BatchNorm(*given, output_mean_var=True, **more)[0])
    result = local(raymx.Model(symbol, arg_params=values, allow_missing=True), 3, optimizer_params=PARAMS).fit(
        X, y, **FIT
    )
    assert "output_mean_var" in notices(result)[0]
    assert_close(result.model, train_symbol(symbol, values, X, y, 10, 2, "sgd", PARAMS))


def test_a_slice_that_raises_ends_the_others():
    with pytest.raises(raymx.WorkerError, match="from the Block"):
        fit(raymx.Model(made(Choosy("raise")), loss=LOSS, sync_batch_norm=True))
    mx.nd.waitall()


@pytest.mark.parametrize("norm", [nn.BatchNorm, synchronised])
def test_in_async_mode_it_spans_the_batch_that_one_worker_has(norm):
    trained = fit(raymx.Model(made(Branches(norm)), loss=LOSS), raymx.Workers(1, slices=3), kvstore="dist_async")
    assert_close(trained, one_device(made(Branches(nn.BatchNorm))))


def scripts():
    """The same training as a Block in both forms, and as a Module."""
    weights = {}
    for form in ("imperative", "hybridized"):
        net = made(Branches(synchronised), form)
        trainer = gluon.Trainer(net.collect_params(), "sgd", PARAMS, kvstore="dist_sync", update_on_kvstore=False)
        for _ in range(2):
            for rows, labels in gluon.data.DataLoader(gluon.data.ArrayDataset(X, y), 10):
                own = slice(raymx.rank(), None, 2)
                with autograd.record():
                    cost = LOSS(net(rows[own]), labels[own])
                cost.backward()
                trainer.step(len(rows))
        mx.nd.waitall()
        weights[form] = values_of(net)
    symbol, values = symbol_model(mx.sym.contrib.SyncBatchNorm, key="norm", ndev=2)
    module = mx.mod.Module(symbol)
    module.bind([("data", (5, 2, 4, 4))], [("softmax_label", (5,))])
    module.init_params(arg_params=values, allow_missing=True)
    module.init_optimizer("dist_sync", "sgd", PARAMS)
    for start in range(5 * raymx.rank(), 20, 10):
        module.forward_backward(mx.io.DataBatch([mx.nd.array(X[start:][:5])], [mx.nd.array(y[start:][:5])]))
        module.update()
    mx.nd.waitall()  # As on one device, nothing else waits for the backward pass to write the running statistics.
    return weights | {"module": values_of(module.get_params()[0] | module.get_params()[1])}


def used_twice(norm, rows, before=lambda: None):
    """The running variance of a layer that sees two batches for one loss, as a GAN's does."""
    layer = made(norm(in_channels=2, momentum=0.5), "imperative")
    rows = mx.nd.array(rows)
    with autograd.record():
        first = layer(rows)
        before()
        cost = first.square() + layer(3 * rows).square()
    cost.backward()
    mx.nd.waitall()
    return layer.running_var.data().asnumpy()


def odd_scripts():
    import horovod.mxnet as hvd

    hvd.init()
    hvd.DistributedOptimizer(mx.optimizer.SGD())
    own = X[hvd.rank() : 20 : 2]
    results = [used_twice(synchronised, own) for _ in range(20)]
    with ThreadPoolExecutor() as pool:
        results.append(pool.submit(used_twice, synchronised, own).result())

    def named_call():
        hvd.allreduce(mx.nd.ones(1), name="before one rank's second pass, and after the other's")

    if hvd.rank():
        results.append(used_twice(synchronised, own, named_call))
    else:
        results.append(used_twice(synchronised, own))
        named_call()
    return results


@pytest.mark.usefixtures("private_ray")
class TestOnRay:
    def test_workers_equal_one_device_and_their_loss_changes_no_bit(self):
        def run(model, **options):
            with raymx.Trainer(model, workers=raymx.Workers(2, slices=3), optimizer_params=PARAMS) as trainer:
                kills = [
                    at_step(step, lambda role=role: os.kill(getattr(trainer.status(), role)[0].pid, signal.SIGKILL))
                    for role, step in options.items()
                ]
                return trainer.fit(X, y, callbacks=kills, **FIT)

        calm = run(raymx.Model(made(Branches(synchronised)), loss=LOSS))
        assert_close(calm.model, one_device(made(Branches(nn.BatchNorm))))
        stormy = run(noisy(), workers=2, servers=4)
        assert len(of_kind(stormy.events, events.MemberLost)) == 2
        assert_same_bits(stormy.model, fit(noisy()))

    def test_workers_whose_home_hands_out_the_orders(self, monkeypatch):
        monkeypatch.setattr("raymx.runtime.dispatcher.LEAST_DELEGATED", 2)
        with raymx.Trainer(noisy(), workers=raymx.Workers(2, slices=3), optimizer_params=PARAMS) as trainer:
            result = trainer.fit(X, y, callbacks=lambda event: None, **FIT)
        assert_same_bits(result.model, fit(noisy()))

    def test_a_scripts_layers_span_its_ranks(self):
        expected = one_device(made(Branches(nn.BatchNorm)))
        for weights in raymx.run(scripts, workers=2):
            assert_close(weights["imperative"], expected)
            assert_close(weights["hybridized"], expected)
            assert_close(weights["module"], train_symbol(*symbol_model(), X[:20], y[:20], 10, 1, "sgd", PARAMS))

    def test_a_layer_used_twice_on_any_thread_and_among_named_calls(self):
        results = np.concatenate(raymx.run(odd_scripts, workers=2))
        assert (results == results[0]).all()
        np.testing.assert_allclose(results[0], used_twice(nn.BatchNorm, X[:20]), rtol=1e-5)
