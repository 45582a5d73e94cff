"""BatchNorm over the whole batch, against plain MXNet on one device."""

import pickle
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

import raymx
from raymx import events
from raymx.network import batch_norm
from raymx.worker import rendezvous
from tests.support.batch_norm import (
    FIT,
    LOSS,
    PARAMS,
    Branches,
    X,
    fit,
    made,
    noisy,
    one_device,
    symbol_model,
    synchronised,
    y,
)
from tests.support.nets import at_step, local, notices, of_kind
from tests.support.oracle import assert_close, assert_same_bits, train_block, train_symbol, values_of
from tests.support.simulation import Cluster

pytestmark = [pytest.mark.filterwarnings("error::raymx.RaymxWarning"), pytest.mark.timeout(120)]


@pytest.mark.parametrize("form", ["imperative", "hybridized", "static"])
@pytest.mark.parametrize("norm", [nn.BatchNorm, synchronised])
def test_a_block_equals_one_device(norm, form):
    model = raymx.Model(made(Branches(norm), form), loss=LOSS, sync_batch_norm=None if norm is nn.BatchNorm else False)
    assert_close(fit(model), one_device(made(Branches(nn.BatchNorm))))


def test_a_plain_batch_norm_stays_within_its_slice_if_asked():
    sliced = fit(raymx.Model(made(Branches(nn.BatchNorm)), loss=LOSS, sync_batch_norm=False))
    with pytest.raises(AssertionError):
        assert_close(sliced, one_device(made(Branches(nn.BatchNorm))), 1e-2)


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


def test_a_slice_of_several_tiles_of_columns_gives_the_same(monkeypatch):
    monkeypatch.setattr("raymx.network.channels.TILE", 5)
    model = raymx.Model(made(Branches(nn.BatchNorm)), loss=LOSS, sync_batch_norm=True)
    assert_close(fit(model), one_device(made(Branches(nn.BatchNorm))))


def test_the_way_for_other_devices_gives_the_same(monkeypatch):
    monkeypatch.setattr(batch_norm, "is_on_host", lambda ctx: False)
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

    monkeypatch.setattr(rendezvous, "STALL_S", 0.2)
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
