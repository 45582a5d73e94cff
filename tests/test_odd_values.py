"""Settings, names and labels that are odd, and the right value for each."""

import os
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx.events import higher_is_better
from tests.support import nets
from tests.support.nets import blobs, local, mlp, start_values
from tests.support.oracle import assert_close, assert_same_bits, train_symbol

X, y = blobs(24)


@pytest.mark.parametrize("off", [-1.0, 0.0, None])
@pytest.mark.parametrize(
    ("optimizer", "option"),
    [("rmsprop", "clip_weights"), *((name, "clip_gradient") for name in ("rmsprop", "sgd", "nag", "adam", "adagrad"))],
)
def test_values_that_turn_clipping_off(optimizer, option, off):
    values = start_values(mlp(), data=X.shape)
    trainer = local(raymx.Model(mlp(), arg_params=values), optimizer=optimizer, optimizer_params={option: off})
    got = trainer.fit(X, y, num_epoch=1, batch_size=12, shuffle=False).model
    assert_close(got, train_symbol(mlp(), values, X, y, 12, 1, optimizer, {option: off}))


def noisy_network(draws):
    class Noise(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            noise = mx.nd.random.normal(shape=in_data[0].shape)
            draws.append(noise.asnumpy().tobytes())
            self.assign(out_data[0], req[0], in_data[0] + noise)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_grad[0] * mx.nd.random.uniform(shape=out_grad[0].shape))

    @mx.operator.register("noise")
    class Prop(mx.operator.CustomOpProp):
        def create_operator(self, *arguments):
            return Noise()

    scores = nets.logits()
    twins = mx.sym.Custom(scores, op_type="noise") + mx.sym.Custom(scores * 2, op_type="noise")
    return mx.sym.SoftmaxOutput(mx.sym.Dropout(twins), name="softmax")


def test_what_a_custom_op_draws_follows_from_the_seed_under_either_engine(private_ray):
    def train(seed, **options):
        model = raymx.Model(symbol, arg_params=start_values(mlp(), data=X.shape))
        with raymx.Trainer(model, workers=2, seed=seed, verbose=False, **options) as trainer:
            return trainer.fit(X, y, num_epoch=2, batch_size=12, shuffle=False).model

    draws = []
    symbol = noisy_network(draws)
    first = train(1, local_mode=True)
    assert len({draw for draw in draws if len(draw) == 12 * 3 * 4}) >= 4 * 2  # Steps and operators.
    assert_same_bits(first, train(1, local_mode=True))
    assert_same_bits(first, train(1))
    assert not np.array_equal(first.predict(X), train(2, local_mode=True).predict(X))


def test_numpy_scalars_as_settings(tmp_path):
    def train(real, whole, folder):
        sgd = mx.optimizer.SGD(learning_rate=real(0.5), rescale_grad=real(0.25), momentum=real(0.5))
        workers = raymx.Workers(whole(2), slices=whole(3), timeout_s=real(8))
        store = raymx.Store(servers=whole(2), ports=(whole(7100), whole(7110)))
        checkpoint = raymx.Checkpoints(folder, every_steps=whole(1), keep=whole(2))
        trainer = local(mlp(), workers, optimizer=sgd, kvstore=store, checkpoint=checkpoint, seed=whole(3))
        options = {"begin_epoch": whole(1), "batch_size": whole(8), "epoch_size": whole(2), "eval_every": whole(1)}
        return trainer.fit(X, y, num_epoch=whole(3), clip_global_norm=real(0.125), **options)

    result = train(np.float32, np.int64, tmp_path / "numpy")
    assert_same_bits(result.model, train(float, int, tmp_path / "plain").model)
    assert not nets.of_kind(result.events, raymx.events.CheckpointFailed)


def test_local_mode_encodes_its_messages():
    from raymx.cluster.local import LocalFleet
    from raymx.messages import COORDINATOR, Load

    with pytest.raises(TypeError, match="cannot hold a complex"):
        LocalFleet().net.send(COORDINATOR, Load(1j))


RISING = ["val-accuracy", "val-top_k_accuracy_5", "val-mAP", "val-pixAcc", "val-mIoU", "val-pearsonr", "val-macrof1"]
FALLING = ["train-accel-rmse", "val-accuracy-loss", "val-layer2", "val-heatmap", "val-serious", "val-recall_error"]


def test_a_figures_direction_comes_from_its_metric_or_else_from_whole_words(tmp_path):
    assert [name for name in RISING + FALLING if higher_is_better(name)] == RISING
    checkpoint = raymx.Checkpoints(tmp_path, keep=1, best="train-hits")
    trainer = local(mlp(), optimizer_params={"learning_rate": 0.3}, checkpoint=checkpoint)
    stop = raymx.callbacks.EarlyStopping("train-accuracy", patience=2)
    metrics = [mx.metric.Accuracy(name="hits"), mx.metric.CrossEntropy(name="accuracy")]
    hits = [
        epoch["train-hits"] for epoch in trainer.fit(X, y, num_epoch=9, eval_metric=metrics, callbacks=stop).history
    ]
    assert len(hits) == 9 and min(hits) < max(hits)
    assert f"step-{1 + int(np.argmax(hits)):06d}" in os.listdir(tmp_path)


@pytest.mark.parametrize("kind", ["symbol", "block"])
def test_names_that_are_not_ascii(kind, tmp_path):
    def train(name, inputs, folder):
        block = nets.nn.Dense(3, prefix=f"{name}_")
        net = block if kind == "block" else block(mx.sym.var(inputs))
        model = raymx.Model(net, loss=lambda out, label: (out.sum(1) - label).square(), data_names=[inputs])
        for epochs in (1, 2):
            result = local(model, checkpoint=folder).fit({inputs: X}, y, num_epoch=epochs)
        result.model.save(folder / name)
        return raymx.Model.load(folder / name, data_names=[inputs]).predict(X)

    np.testing.assert_array_equal(
        train("层_é🙂", "données", tmp_path / "läufe"), train("layer", "data", tmp_path / "runs")
    )


def test_labels_that_differ_only_by_the_kind_of_space_are_one_class():
    labels = np.array(["New York", "New\u00a0York", "Le\u202fMans", "Rome"])[np.arange(24) % 4]
    model = local(mlp()).fit(X, labels, num_epoch=1).model
    assert model.classes == ("Le\u202fMans", "New York", "Rome")
    plain = np.array(["New York", "New York", "Le Mans", "Rome"])[np.arange(24) % 4]
    assert model.score(X, labels) == model.score(X, plain)


@pytest.mark.parametrize(
    "start",
    [
        "from mxnet.contrib import amp; amp.init('bfloat16'); net = mx.gluon.nn.Dense(2)",
        "net = mx.sym.amp_cast(mx.sym.FullyConnected(mx.sym.var('data'), num_hidden=2), dtype=[('bfloat16', 'u2')])",
    ],
)
def test_bfloat16_is_refused_by_name(start):
    fit = "raymx.Trainer(raymx.Model(net, loss=mx.gluon.loss.L2Loss()), local_mode=True).fit([[1, 2]], [[1, 2]])"
    done = subprocess.run(
        [sys.executable, "-c", f"import mxnet as mx, raymx; {start}; {fit}"], capture_output=True, text=True
    )
    assert "InputError" in done.stderr.splitlines()[-1] and "bfloat16" in done.stderr.splitlines()[-1]
