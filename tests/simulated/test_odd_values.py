"""Settings, names and labels that are odd, and the right value for each."""

import os

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx.events import higher_is_better
from tests.support import nets
from tests.support.nets import blobs, local, mlp, start_values
from tests.support.oracle import assert_close, assert_same_bits, train_symbol

X, y = blobs(24)
RISING = ["val-accuracy", "val-top_k_accuracy_5", "val-mAP", "val-pixAcc", "val-mIoU", "val-pearsonr", "val-macrof1"]
FALLING = ["train-accel-rmse", "val-accuracy-loss", "val-layer2", "val-heatmap", "val-serious", "val-recall_error"]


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
    from raymx.protocol import COORDINATOR, Load

    with pytest.raises(TypeError, match="cannot hold a complex"):
        LocalFleet().net.send(COORDINATOR, Load(1j))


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
