"""Symbols, through any number of workers and servers, against plain MXNet on one device."""

import warnings

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse

import raymx
from raymx import protocol as m
from tests.support import nets
from tests.support.nets import blobs, local, mlp, start_values
from tests.support.oracle import assert_close, assert_same_bits, batches_of, train_module, train_symbol
from tests.support.simulation import Cluster

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
X, y = blobs()
MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}
OPTIONS = {
    "sgd": [{}, {"momentum": 0.9}],
    "nag": [{}, {"momentum": 0.8}],
    "rmsprop": [{}, {"centered": True}, {"clip_weights": 0.4}],
    "lars": [{"momentum": 0.9, "eta": 0.1}],
    "lbsgd": [{"momentum": 0.5, "warmup_strategy": "lars"}],
    "ccsgd": [{"momentum": 0.5}],
}


def fit(symbol, values, data=X, labels=y, workers=3, servers=2, batch_size=16, model=None, **options):
    model = raymx.Model(symbol, arg_params=values, allow_missing=True, **(model or {}))
    trainer = local(model, workers, kvstore=raymx.Store(servers=servers), **options)
    return trainer.fit(data, labels, num_epoch=2, batch_size=batch_size, shuffle=False).model


@pytest.mark.parametrize("servers", [1, 2, 3])
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_any_workers_on_any_servers(workers, servers):
    values = start_values(mlp(900), data=X.shape)
    params = MOMENTUM | {"learning_rate": 0.003}
    got = fit(mlp(900), values, workers=workers, servers=servers, optimizer_params=params)
    assert_close(got, train_symbol(mlp(900), values, X, y, 16, 2, "sgd", params))


@pytest.mark.parametrize("workers", [raymx.Workers(2, slices=7), raymx.Workers(3, work_load_list=[1, 5, 2])])
def test_uneven_slices(workers):
    values = start_values(mlp(), data=X.shape)
    assert_close(fit(mlp(), values, workers=workers), train_symbol(mlp(), values, X, y, 16, 2))


@pytest.mark.parametrize(("workers", "servers"), [(1, 1), (2, 2), (3, 1), (3, 2)])
def test_the_schedule_counts_steps_whatever_the_topology(workers, servers):
    params = {"learning_rate": 0.1, "lr_scheduler": mx.lr_scheduler.MultiFactorScheduler([5], 0.5)}
    trainer = local(nets.one_weight(), workers, optimizer_params=params, kvstore=raymx.Store(servers=servers))
    result = trainer.fit(np.ones((60, 1)), num_epoch=1, batch_size=6)
    assert result.steps == 10
    assert result.model.arg_params["w_weight"].asscalar() == pytest.approx(-0.75)


def test_a_last_batch_of_2_rows_on_4_workers():
    result = local(nets.one_weight(), 4, optimizer_params={"learning_rate": 1}).fit(
        np.array([[0.0]] * 8 + [[3.0], [5.0]]), num_epoch=1, batch_size=8, shuffle=False
    )
    assert result.model.arg_params["w_weight"].asscalar() == -4


BUILT_IN = [name for name, kind in mx.optimizer.Optimizer.opt_registry.items() if kind.__module__.startswith("mxnet")]


@pytest.mark.parametrize("servers", [1, 3])
@pytest.mark.parametrize(
    ("name", "more"), [(name, more) for name in BUILT_IN if name != "sgld" for more in OPTIONS.get(name, [{}])]
)
def test_every_optimizer_with_decay_multipliers_clipping_and_a_schedule(name, more, servers):
    """fc1_weight spans several blocks, and LAMB and LARS must see it whole."""
    weight = mx.sym.var("fc1_weight", lr_mult=0.5, wd_mult=3)
    hidden = mx.sym.FullyConnected(
        mx.sym.var("data"), weight, num_hidden=800, no_bias=name == "groupadagrad", name="fc1"
    )
    out = mx.sym.FullyConnected(mx.sym.tanh(hidden) * 0.1, num_hidden=3, no_bias=name == "groupadagrad", name="fc2")
    symbol = mx.sym.SoftmaxOutput(out, name="softmax")
    values = start_values(symbol, data=X.shape)

    def params():
        schedule = {} if name == "lbsgd" else {"lr_scheduler": mx.lr_scheduler.FactorScheduler(3, 0.5)}
        return {"learning_rate": 0.01, "wd": 0.01 * (name != "groupadagrad"), "clip_gradient": 0.02, **schedule, **more}

    got = fit(symbol, values, servers=servers, optimizer=name, optimizer_params=params())
    assert_close(
        got, train_symbol(symbol, values, X, y, 16, 2, name, params()), 1e-4 if name in ("ftml", "adagrad") else 2e-5
    )


def test_sgld_draws_the_same_noise_on_any_servers_and_of_the_right_size():
    values = start_values(mlp(500), data=X.shape)
    one, three = (
        fit(mlp(500), values, servers=n, optimizer="sgld", optimizer_params={"learning_rate": 1e-4}) for n in (1, 3)
    )
    assert_same_bits(one, three)
    moved = (one.arg_params["fc1_weight"] - values["fc1_weight"]).asnumpy()
    assert moved.std() == pytest.approx((8 * 1e-4) ** 0.5, rel=0.1)


class Running(mx.optimizer.Optimizer):
    """Its step depends on the other tensors' gradients."""

    seen = 0.0

    def create_state(self, index, weight):
        return {"last": weight.zeros_like(), "calls": 0}

    def update(self, index, weight, grad, state):
        self._update_count(index)
        self.seen += grad.abs().mean().asscalar() * self.rescale_grad
        state["calls"] += 1
        weight -= self._get_lr(index) * (grad * self.rescale_grad + state["last"] / state["calls"]) / (1 + self.seen)
        state["last"][:] = grad * self.rescale_grad


def test_an_optimizer_of_the_users_own():
    values = start_values(mlp(), data=X.shape)
    got = fit(mlp(), values, servers=3, optimizer=Running(learning_rate=0.5, rescale_grad=0.1))
    assert_close(got, train_symbol(mlp(), values, X, y, 16, 2, Running(learning_rate=0.5, rescale_grad=0.1)))


class Noisy(mx.optimizer.Optimizer):
    """Its generator's state has numbers of 128 bits."""

    def __init__(self):
        super().__init__(learning_rate=0.1, rescale_grad=0.1)
        self.generator = np.random.default_rng(0)

    def update(self, index, weight, grad, state):
        weight -= self.lr * self.generator.random() * grad * self.rescale_grad


def test_an_optimizer_that_holds_a_generator_goes_on_from_a_checkpoint(tmp_path):
    values = start_values(mlp(), data=X.shape)
    for epochs in (1, 2):
        trainer = local(raymx.Model(mlp(), arg_params=values), 2, optimizer=Noisy(), checkpoint=tmp_path)
        got = trainer.fit(X, y, num_epoch=epochs, batch_size=16, shuffle=False).model
    assert_close(got, train_symbol(mlp(), values, X, y, 16, 2, Noisy()))


def test_multipliers_set_on_an_instance():
    def optimizer(name="fc1_weight"):
        made = mx.optimizer.SGD(rescale_grad=1 / 16, **MOMENTUM)
        made.set_lr_mult({name: 0})
        made.set_wd_mult({"fc2_weight": 0})
        return made

    values = start_values(mlp(), data=X.shape)
    got = fit(mlp(), values, optimizer=optimizer())
    assert_same_bits({"w": got.arg_params["fc1_weight"]}, {"w": values["fc1_weight"]})
    assert_close(got, train_symbol(mlp(), values, X, y, 16, 2, optimizer()))
    with pytest.raises(raymx.InputError, match="'fc1_wieght'.*Did you mean 'fc1_weight'"):
        fit(mlp(), values, optimizer=optimizer("fc1_wieght"))


def test_fixed_parameters_keep_their_bits_and_have_no_gradient_memory():
    values = start_values(mlp(500), data=X.shape)
    fixed = ["fc1_weight"]
    cluster = Cluster([1, 1])
    relays = cluster.record(m.Relay)
    model = raymx.Model(mlp(500), arg_params=values, fixed_param_names=fixed)
    trainer = local(model, fleet=cluster, optimizer_params={"wd": 0.1})
    got = trainer.fit(X, y, num_epoch=2, batch_size=16, shuffle=False).model
    assert_same_bits({"w": got.arg_params["fc1_weight"]}, {"w": values["fc1_weight"]})
    assert_close(got, train_symbol(mlp(500), values, X, y, 16, 2, "sgd", {"wd": 0.1}, fixed=fixed))
    assert sum(array.size for each in relays[:2] for array in each.arrays) in range(1, values["fc1_weight"].size)


def test_batch_norm_spans_the_batch_and_otherwise_its_mean_is_merged():
    symbol = mx.sym.SoftmaxOutput(
        nets.logits(data=mx.sym.BatchNorm(mx.sym.var("data"), fix_gamma=False, name="bn")), name="softmax"
    )
    values = start_values(symbol, data=X.shape)
    expected = train_symbol(symbol, values, X[:48], y[:48], 16, 2)
    workers = raymx.Workers(2, work_load_list=[1, 3])
    assert_close(fit(symbol, values, X[:48], y[:48], workers=1), expected)
    assert_close(fit(symbol, values, X[:48], y[:48], workers=workers), expected)
    merged = fit(symbol, values, X[:48], y[:48], workers=workers, model={"sync_batch_norm": False})
    assert_close({"mean": merged.aux_params["bn_moving_mean"]}, {"mean": expected["bn_moving_mean"]})


def test_several_inputs_and_heads():
    hidden = mx.sym.concat(mx.sym.var("left_data"), mx.sym.var("right_data") * 2, dim=1)
    kind = mx.sym.SoftmaxOutput(nets.logits(data=hidden), name="kind", normalization="batch")
    size = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(hidden, num_hidden=1, name="fc3"), name="size")
    symbol = mx.sym.Group([kind, size, mx.sym.BlockGrad(hidden)])
    data = {"left_data": X[:, :2], "right_data": X[:, 2:]}
    labels = {"kind_label": y, "size_label": X[:, :1]}
    values = start_values(symbol, left_data=(5, 2), right_data=(5, 4))
    expected = train_module(symbol, values, batches_of(data, labels, 16, 2))
    assert_close(fit(symbol, values, data, labels), expected)
    assert_close(fit(symbol, values, list(data.values()), list(labels.values())), expected)
    assert_close(fit(symbol, values, labels | data, None), expected)


def squared_error():
    return mx.sym.square(mx.sym.reshape(nets.logits(classes=1), -1) - mx.sym.var("softmax_label"))


def with_penalty(apart):
    error = squared_error()
    penalty = mx.sym.sum(mx.sym.square(error.get_internals()["fc2_weight"])) * 10
    return (
        mx.sym.Group([mx.sym.MakeLoss(error), mx.sym.MakeLoss(penalty)])
        if apart
        else mx.sym.MakeLoss(mx.sym.sum(error) + penalty)
    )


def ssd_like():
    scores = nets.logits()
    offsets = mx.sym.FullyConnected(scores, num_hidden=1, name="box")
    label = mx.sym.var("softmax_label")
    box = mx.sym.smooth_l1(mx.sym.reshape(offsets, -1) * (label > 1), scalar=1.0)
    kind = mx.sym.SoftmaxOutput(scores, label, use_ignore=True, ignore_label=0, normalization="valid")
    return mx.sym.Group([kind, mx.sym.MakeLoss(box, normalization="valid")])


LOSSES = {
    "batch": lambda: mlp(normalization="batch"),
    "valid": lambda: mlp(normalization="valid"),
    "valid with ignored labels": lambda: mlp(normalization="valid", use_ignore=True, ignore_label=1),
    "rows": lambda: mx.sym.MakeLoss(squared_error()),
    "sum": lambda: mx.sym.MakeLoss(mx.sym.sum(squared_error())),
    "mean": lambda: mx.sym.make_loss(mx.sym.mean(squared_error())),
    "valid values": lambda: mx.sym.MakeLoss(mx.sym.relu(squared_error() - 1), normalization="valid"),
    "a penalty of its own": lambda: with_penalty(apart=True),
    "a penalty added to a sum": lambda: with_penalty(apart=False),
    "over its own sum": lambda: mx.sym.MakeLoss(
        mx.sym.sum(mx.sym.square(error := squared_error())) / mx.sym.sum(error)
    ),
    "two heads as in SSD": ssd_like,
}


@pytest.mark.parametrize("workers", [1, 3, raymx.Workers(2, slices=5)])
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_that_normalise(loss, workers):
    symbol = LOSSES[loss]()
    params = {"learning_rate": 0.2}
    values = start_values(symbol, data=X.shape, softmax_label=y.shape)
    assert_close(
        fit(symbol, values, workers=workers, optimizer_params=params),
        train_symbol(symbol, values, X, y, 16, 2, "sgd", params),
    )


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_the_sum_over_valid_rows_is_divided_by_5(workers):
    bias = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    symbol = mx.sym.SoftmaxOutput(bias, name="softmax", normalization="valid", use_ignore=True)
    labels = np.array([0, 0, 0, 0, 1, -1, -1, -1])
    got = local(raymx.Model(symbol, initializer=mx.init.Zero()), workers, **nets.counting).fit(
        np.zeros((8, 1)), labels, num_epoch=1, shuffle=False
    )
    assert got.model.arg_params["fc_bias"].asnumpy() == pytest.approx([(4 * 0.5 - 0.5) / 5, -(4 * 0.5 - 0.5) / 5])


def test_random_operators_and_batch_norm_are_cut():
    data = mx.sym.var("data")
    noisy = mx.sym.BatchNorm(data + mx.sym.random.normal_like(data))
    symbol = mx.sym.MakeLoss(mx.sym.sum(mx.sym.square(mx.sym.Dropout(nets.logits(data=noisy))), axis=1))
    result = local(symbol).fit(X, num_epoch=1)
    assert (result.steps, nets.notices(result)) == (1, [])


def test_a_graph_with_its_batch_size_written_in_runs_whole_if_every_batch_is_full():
    symbol = mx.sym.SoftmaxOutput(nets.logits(data=mx.sym.Reshape(mx.sym.var("data"), (16, -1))), name="softmax")
    values = start_values(symbol, data=(16, 6))
    assert_close(fit(symbol, values, X[:48], y[:48]), train_symbol(symbol, values, X[:48], y[:48], 16, 2))
    with pytest.raises(raymx.InputError, match=r"last batch.*fails on 2 row.*Reshape\(\(0, -1\)\).*that 16 divides"):
        fit(symbol, values)


def test_clipping_comes_after_the_sum():
    weights = [mx.sym.var(f"{name}_weight", shape=(1, 1), init=mx.init.Zero()) for name in "ab"]
    symbol = mx.sym.MakeLoss(mx.sym.broadcast_mul(mx.sym.var("data"), mx.sym.concat(*weights, dim=1)))
    trainer = local(symbol, 2, kvstore=raymx.Store(servers=2), **nets.counting)
    got = trainer.fit(
        np.array([[6.0, 0], [-3, 4]]), num_epoch=1, layout="rowmajor", clip_global_norm=1
    ).model.arg_params
    assert (got["a_weight"].asscalar(), got["b_weight"].asscalar()) == pytest.approx((-0.6, -0.8))


@pytest.mark.parametrize("compression", [None, "fp16"])
@pytest.mark.parametrize("multi_precision", [False, True])
def test_half_precision_gradients_do_not_overflow(multi_precision, compression):
    weight = mx.sym.var("w_weight", shape=(1, 1), dtype="float16", init=mx.init.Zero())
    symbol = mx.sym.MakeLoss(mx.sym.broadcast_mul(mx.sym.var("data", dtype="float16"), weight))
    params = {"learning_rate": 1, "multi_precision": multi_precision}
    store = raymx.Store(servers=2, compression=compression)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Accumulating with float16")
        got = (
            local(symbol, 4, optimizer_params=params, kvstore=store)
            .fit(np.full((4, 1), 20000.0), num_epoch=1)
            .model.arg_params["w_weight"]
        )
    assert (got.dtype, got.asscalar()) == (np.float16, -20000)


def test_multi_precision_keeps_steps_too_small_for_float16():
    weight = mx.sym.var("w_weight", shape=(1, 1), dtype="float16", init=mx.init.One())
    symbol = mx.sym.MakeLoss(mx.sym.broadcast_mul(mx.sym.var("data", dtype="float16"), weight))
    trainer = local(symbol, optimizer_params={"learning_rate": 1e-4, "multi_precision": True})
    assert trainer.fit(np.ones((200, 1)), num_epoch=1, batch_size=2).model.arg_params[
        "w_weight"
    ].asscalar() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize("optimizer", ["adam", "adamax"])
def test_float64(optimizer):
    symbol = mx.sym.SoftmaxOutput(nets.logits(data=mx.sym.var("data", dtype="float64")), name="softmax")
    values = start_values(mlp(), data=X.shape)
    got = fit(symbol, {name: value.astype("float64") for name, value in values.items()}, optimizer=optimizer)
    assert got.arg_params["fc1_weight"].dtype == np.float64
    assert_close(got, train_symbol(mlp(), values, X, y, 16, 2, optimizer))


def embedding(sparse_grad=True):
    rows = mx.sym.Embedding(mx.sym.var("data"), input_dim=100, output_dim=4, sparse_grad=sparse_grad, name="embed")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(rows, num_hidden=3, name="fc"), name="softmax")


@pytest.mark.parametrize("servers", [1, 2])
@pytest.mark.parametrize(
    ("optimizer", "params"),
    [("adam", {"wd": 0.1}), ("adam", {"wd": 0.1, "lazy_update": False}), ("sgd", MOMENTUM), ("adagrad", {})],
)
def test_row_sparse_updates(optimizer, params, servers):
    ids = np.array([[1, 2], [2, 3], [7, 7], [9, 2], [50, 1]])
    labels = np.array([0, 1, 2, 0, 1])
    values = start_values(embedding(), data=ids.shape)
    got = fit(
        embedding(), values, ids, labels, servers=servers, batch_size=2, optimizer=optimizer, optimizer_params=params
    )
    assert_close(got, train_symbol(embedding(), values, ids, labels, 2, 2, optimizer, params))
    untouched = (got.arg_params["embed_weight"] == values["embed_weight"]).asnumpy().all(1).sum()
    assert untouched == (94 if params.get("lazy_update", True) else 0)


def test_csr_rows_with_a_row_sparse_weight_and_a_slice_that_touches_nothing():
    dense = X * (np.abs(X) > 1.2)
    dense[:8] = 0

    def linear(**stypes):
        data = mx.sym.var("data", stype=stypes.get("data"))
        weight = mx.sym.var("w_weight", shape=(6, 3), stype=stypes.get("weight"))
        return mx.sym.SoftmaxOutput(mx.sym.sparse.dot(data, weight), name="softmax")

    values = start_values(linear(), data=X.shape)
    cluster = Cluster([3])
    pushes = cluster.record(m.Push)
    trainer = local(raymx.Model(linear(data="csr", weight="row_sparse"), arg_params=values), 3, fleet=cluster)
    got = trainer.fit(scipy.sparse.csr_matrix(dense), y, num_epoch=2, batch_size=16, shuffle=False).model
    assert_close(got, train_symbol(linear(), values, dense, y, 16, 2))
    assert [array.dtype for array in pushes[0].arrays] == [np.int64, np.float32]  # Row ids, and their values.
    np.testing.assert_allclose(got.predict(scipy.sparse.csr_matrix(dense)), got.predict(dense))


def test_a_symbol_without_a_loss_layer_takes_a_loss():
    values = start_values(mlp(), data=X.shape)
    got = fit(nets.logits(), values, model={"loss": mx.gluon.loss.SoftmaxCrossEntropyLoss()}, optimizer_params=MOMENTUM)
    assert_close(got, train_symbol(mlp(), values, X, y, 16, 2, "sgd", MOMENTUM))
    assert got.score(X, y) == pytest.approx(raymx.Model(mlp(), arg_params=got.arg_params).score(X, y), rel=1e-5)


def test_group2ctx_puts_each_part_on_its_device():
    with mx.AttrScope(ctx_group="front"):
        hidden = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="fc1"))
    with mx.AttrScope(ctx_group="back"):
        symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=3, name="fc2"), name="softmax")
    values = start_values(symbol, data=X.shape)
    workers = raymx.Workers(2, group2ctx={"front": mx.cpu(0), "back": mx.cpu(1)})
    contexts = {}
    monitor = mx.monitor.Monitor(1, lambda array: contexts.update({array.shape: array.context}) or array.sum())
    trainer = local(raymx.Model(symbol, arg_params=values), workers)
    got = trainer.fit(X, y, num_epoch=2, batch_size=16, shuffle=False, monitor=monitor).model
    assert_close(got, train_symbol(mlp(), values, X, y, 16, 2))
    assert [contexts[values[name].shape] for name in ("fc1_weight", "fc2_weight")] == [mx.cpu(0), mx.cpu(1)]


def test_the_legacy_symbol_trains(shared):
    symbol = raymx.model.load_symbol(str(shared / "models/legacy/save_000800.json"))
    data, labels = blobs(48, 200)
    values = start_values(symbol, data=data.shape)
    got = fit(symbol, values, data, labels, workers=1, optimizer_params=MOMENTUM)
    expected = train_symbol(symbol, values, data, labels, 16, 2, "sgd", MOMENTUM)
    assert_close(
        *({name: each[name] for name in values if "gamma" not in name} for each in (got.arg_params, expected)), 1e-4
    )


@pytest.mark.parametrize("bad", [-1, 100])
def test_an_id_outside_a_sparse_embedding_is_named(bad):
    with pytest.raises(raymx.InputError, match=f"the id {bad}, but 'embed_weight' has the rows 0 to 99"):
        local(embedding()).fit(np.array([[1, 2], [3, bad]]), np.zeros(2), layout="rowmajor")
