"""Gluon as people write it: detectors, losses in parts, masks, loaders and callbacks."""

import threading

import mxnet as mx
import numpy as np
import pytest

import raymx
import raymx.report.page
from raymx.events import StepDone
from tests.support import nets
from tests.support.nets import at_step, blobs, local, nn
from tests.support.oracle import assert_close, assert_same_bits, train_block
from tests.support.simulation import Cluster

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
X, y = blobs(24)
PARAMS = {"learning_rate": 0.1, "momentum": 0.9}
CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()
ONE_EPOCH = {"num_epoch": 1, "batch_size": 12, "shuffle": False}


def dense(kind=nn.Dense, hybridize=False):
    mx.random.seed(1)
    block = kind(3, in_units=6)
    block.initialize(mx.init.Xavier())
    block.hybridize(hybridize)
    return block


def trainer_of(block, loss=CROSS_ENTROPY, params=PARAMS, **model):
    return local(raymx.Model(block, loss=loss, **model), 3, optimizer_params=params)


def plain(block, loss_of, arrays=(X, y)):
    return train_block(block, loss_of, list(arrays), 12, 1, "sgd", PARAMS)


def mean_loss(block):
    return CROSS_ENTROPY(nn.Dense.hybrid_forward(block, mx.nd, mx.nd.array(X), *values(block)), mx.nd.array(y)).mean()


def values(block):
    return [each.data() for each in block.collect_params().values()]


class Classifier(nn.Dense):
    """Scores while it trains, and otherwise the class."""

    def hybrid_forward(self, F, x, **weights):
        scores = super().hybrid_forward(F, x, **weights)
        return scores if mx.autograd.is_training() else F.argmax(scores, axis=1)


@pytest.mark.parametrize("hybridize", [False, True])
def test_a_block_that_answers_differently_while_training(hybridize):
    block = dense(Classifier, hybridize)
    result = trainer_of(block).fit(X, y, eval_data=(X, y), validation_metric=["acc", "loss"], **ONE_EPOCH)
    assert_close(block, plain(dense(), lambda net, x, label: CROSS_ENTROPY(net(x), label)))
    assert result.model.predict(X).shape == (24,)
    accuracy = (result.model.predict(X) == y).mean()
    loss = mean_loss(block).asscalar()
    assert (result.history[0]["val-accuracy"], result.history[0]["val-loss"]) == pytest.approx((accuracy, loss))
    assert result.model.score(X, y) == pytest.approx({"accuracy": accuracy, "cross-entropy": loss})


class Detector(nn.Dense):
    """As YOLO: given targets in training, it returns its losses."""

    def hybrid_forward(self, F, x, *targets, **weights):
        scores = super().hybrid_forward(F, x, **weights)
        if not mx.autograd.is_training():
            return F.argmax(scores, axis=1)
        label, size = targets
        return (
            -F.pick(F.log_softmax(scores), label),
            F.square(F.sum(scores, axis=1) - size),
            F.sum(F.abs(scores), axis=1),
        )


@pytest.mark.parametrize("loss", [sum, lambda outputs: outputs], ids=["sum", "parts"])
def test_validation_with_fewer_inputs_than_training(loss):
    block = dense(Detector)
    rows = mx.gluon.data.ArrayDataset(X, y, X[:, 0])
    held_out = mx.gluon.data.ArrayDataset(X, y)
    result = trainer_of(block, loss).fit(rows, eval_data=held_out, validation_metric="acc", **ONE_EPOCH)
    assert_close(block, plain(dense(Detector), lambda net, *arrays: sum(net(*arrays)), [X, y, X[:, 0]]))
    assert result.history[0]["val-accuracy"] == (result.model.predict(X) == y).mean()
    with pytest.raises(raymx.InputError, match="no loss to report.*Pass a metric"):
        result.model.score(held_out)


def test_a_detector_whose_losses_would_go_untrained_is_refused():
    with pytest.raises(raymx.InputError, match="several arrays that may be losses"):
        trainer_of(dense(Detector), None).fit([X, y, X[:, 0]], **ONE_EPOCH)


def test_validation_with_other_labels_than_training():
    def loss(scores, target, weight):
        return ((scores - target) * weight).square().sum(1)

    rows = mx.gluon.data.ArrayDataset(X, np.eye(3)[y.astype(int)], np.abs(X[:, :3]))
    result = trainer_of(dense(), loss).fit(rows, eval_data=(X, y), validation_metric="acc", **ONE_EPOCH)
    assert result.history[0]["val-accuracy"] == (result.model.predict(X).argmax(1) == y).mean()


def two_parts(scores, label):
    return CROSS_ENTROPY(scores, label), scores.square().sum(1) / 10


def with_total(scores, label):
    fit, size = two_parts(scores, label)
    return [fit + 2 * size], [fit], [size]


class HybridTotal(nn.HybridBlock):
    def hybrid_forward(self, F, scores, label):
        fit = -F.pick(F.log_softmax(scores), label)
        size = F.sum(F.square(scores), axis=1) / 10
        return fit + 2 * size, fit, size


def hybrid_total():
    loss = HybridTotal()
    loss.hybridize()
    return loss


PARTS = {
    "tuple": (two_parts, 1, ["0", "1"]),
    "dict": (lambda *given: dict(zip(["fit", "size"], two_parts(*given))), 1, ["fit", "size"]),
    "a total first": (with_total, 2, ["1", "2"]),
    "a hybridized total": (hybrid_total(), 2, ["1", "2"]),
    "a detached part": (lambda *given: (two_parts(*given)[0], two_parts(*given)[1].detach()), 0, ["1"]),
}


@pytest.mark.parametrize("kind", ["block", "symbol"])
@pytest.mark.parametrize("name", PARTS)
def test_a_loss_in_parts_trains_each_once_and_reports_each(name, kind):
    loss, factor, names = PARTS[name]

    def train(params):
        block = dense()
        given = {"arg_params": {name: each.data() for name, each in block.collect_params().items()}}
        trainer = (
            trainer_of(block, loss, params)
            if kind == "block"
            else trainer_of(block(mx.sym.var("data")), loss, params, **given)
        )
        return trainer.fit(X, y, eval_data=(X, y), **ONE_EPOCH)

    expected = plain(dense(), lambda net, x, t: two_parts(net(x), t)[0] + factor * two_parts(net(x), t)[1])
    np.testing.assert_allclose(train(PARAMS).model.predict(X), expected(mx.nd.array(X)).asnumpy(), atol=1e-5)
    fit, size = (part.mean().asscalar() for part in two_parts(dense()(mx.nd.array(X)), mx.nd.array(y)))
    figures = {"loss": fit + factor * size} | {f"loss-{part}": value for part, value in zip(names[::-1], (size, fit))}
    epoch = train({"learning_rate": 0}).history[0]
    assert {name: value for name, value in epoch.items() if "loss" in name} == pytest.approx(
        {f"{side}-{name}": value for side in ("train", "val") for name, value in figures.items()}, rel=1e-5
    )


def test_labels_that_sample_weight_masks_are_neither_refused_nor_scored():
    labels = np.where(np.arange(24) % 3, y, -1)
    weights = (labels >= 0)[:, None].astype("float32")
    block = dense()
    model = trainer_of(block).fit(mx.gluon.data.ArrayDataset(X, labels, weights), **ONE_EPOCH).model
    assert_close(block, plain(dense(), lambda net, x, *given: CROSS_ENTROPY(net(x), *given), [X, labels, weights]))
    assert model.score(X, [labels, weights]) == pytest.approx(model.score(X[labels >= 0], y[labels >= 0]))
    assert model.score(X, [labels, weights], eval_metric="acc") == model.score(
        X[labels >= 0], y[labels >= 0], eval_metric="acc"
    )
    with pytest.raises(raymx.InputError, match="has -1.0 in row 0"):
        model.score(X, [labels, np.ones_like(weights)])


def test_a_convolution_that_has_run_holds_the_trained_weights():
    def make():
        mx.random.seed(1)
        block = nn.HybridSequential()
        block.add(nn.Conv1D(32, 2), nn.Dense(3))
        block.initialize(mx.init.Xavier())
        block(mx.nd.array(rows)).wait_to_read()
        return block

    rows = np.random.RandomState(0).randn(24, 16, 12)
    block = make()
    trainer_of(block).fit(rows, y, **ONE_EPOCH)
    assert_close(block, plain(make(), lambda net, x, label: CROSS_ENTROPY(net(x), label), [rows, y]), 1e-4)


class Rows(mx.metric.EvalMetric):
    def __init__(self):
        self.locks = [threading.Lock()]
        super().__init__("rows")

    def reset(self):
        self.counts = []

    def update(self, labels, outputs):
        with self.locks[0]:
            self.counts.append(len(labels[0]))

    def get(self):
        return self.name, sum(self.counts)


def test_a_metric_that_does_not_pickle(tmp_path):
    steps = []
    trainer = local(raymx.Model(dense(), loss=CROSS_ENTROPY), checkpoint=tmp_path)
    options = {"eval_data": (X[:7], y[:7]), "eval_metric": Rows(), "callbacks": steps.append}
    (epoch,) = trainer.fit(X, y, num_epoch=1, batch_size=10, **options).history
    assert (epoch["train-rows"], epoch["val-rows"]) == (24, 7)
    assert [step.metrics for step in nets.of_kind(steps, StepDone)] == [{"rows": 10}, {"rows": 10}, {"rows": 4}]


def test_a_steps_figures_and_gradient_norm():
    def train(**options):
        steps = []
        metrics = ["loss", mx.metric.np(lambda label, output: float(label.mean()), name="label")]
        trainer_of(dense(), params={"learning_rate": 0}).fit(
            X, y, eval_metric=metrics, callbacks=steps.append, **ONE_EPOCH, **options
        )
        return nets.of_kind(steps, StepDone)[1]

    block = dense()
    with mx.autograd.record():
        loss = CROSS_ENTROPY(block(mx.nd.array(X[12:])), mx.nd.array(y[12:])).mean()
    loss.backward()
    norm = np.linalg.norm([each.grad().norm().asscalar() for each in block.collect_params().values()])
    assert train().metrics == pytest.approx({"loss": loss.asscalar(), "label": y[12:].mean()})
    assert (train().gradient_norm, train(clip_global_norm=1e-3).gradient_norm) == (None, pytest.approx(norm))


def test_eval_every_and_the_callbacks_that_watch_validation(tmp_path):
    stop = raymx.callbacks.EarlyStopping("val-accuracy", patience=2)
    checkpoint = raymx.Checkpoints(tmp_path, best="val-accuracy")
    trainer = local(nets.mlp(), optimizer_params={"learning_rate": 0}, checkpoint=checkpoint)
    history = trainer.fit(X, y, num_epoch=20, eval_data=(X, y), eval_every=3, callbacks=stop).history
    assert (len(history), [epoch["epoch"] for epoch in history if "val-accuracy" in epoch]) == (9, [2, 5, 8])
    assert raymx.report.page.write_report(tmp_path)


def pad(items):
    longest = max(len(words) for words, _ in items)
    rows = [np.pad(words, ((0, longest - len(words)), (0, 0))) for words, _ in items]
    return mx.nd.array(np.stack(rows, axis=1)), mx.nd.array([label for _, label in items])  # Time first.


class OverTime(nn.Dense):
    def forward(self, x):
        return super().forward(x.mean(0))


@pytest.mark.parametrize(
    "lengths", [np.arange(24) % 5 + 1, np.where(np.arange(24) == 14, 7, 2)], ids=["mixed", "one long"]
)
def test_batchify_fn_pads_to_the_whole_batchs_length_as_a_loader_does(lengths):
    rows = [(np.tile(row, (length, 1)), label) for row, length, label in zip(X, lengths, y)]
    cluster = Cluster([3])
    trainer = cluster.trainer(raymx.Model(dense(OverTime), loss=CROSS_ENTROPY), workers=3)
    kill = at_step(3, lambda: cluster.board.crash("server-0"))
    options = ONE_EPOCH | {"num_epoch": 2, "batchify_fn": pad, "callbacks": kill}
    result = trainer.fit(mx.gluon.data.SimpleDataset(rows), eval_data=rows, **options)
    expected = dense(OverTime)
    sgd = mx.gluon.Trainer(expected.collect_params(), "sgd")
    for data, labels in [*mx.gluon.data.DataLoader(rows, 12, batchify_fn=pad)] * 2:
        with mx.autograd.record():
            CROSS_ENTROPY(expected(data), labels).backward()
        sgd.step(12)
    assert nets.of_kind(result.events, raymx.events.MemberLost) and "val-accuracy" in result.history[0]
    assert_close(result.model, expected)


def test_batchify_fn_without_a_dataset_is_refused():
    with pytest.raises(raymx.InputError, match="batchify_fn is for a Dataset"):
        trainer_of(dense()).fit(X, y, batchify_fn=pad)


@pytest.mark.parametrize("epoch_size", [None, 4])
@pytest.mark.parametrize("stop_at", [2, 5, 7])
def test_a_shuffling_loader_resumes_with_each_row_once_and_the_same_bits(stop_at, epoch_size, tmp_path):
    def train(net, data, seed, folder=None, stop=None, **options):
        np.random.seed(seed)
        loader = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(*data), 5, shuffle=True)
        trainer = local(net, checkpoint=folder, **options)
        epochs = 5 if epoch_size else 4
        return trainer.fit(
            loader, num_epoch=epochs, epoch_size=epoch_size, callbacks=at_step(stop, lambda: False)
        ).model

    ids = [np.arange(24)]
    train(nets.row_counter(24), ids, 0, tmp_path / "ids", stop_at, **nets.counting)
    assert nets.uses(train(nets.row_counter(24), ids, 1, tmp_path / "ids", **nets.counting)) == [4] * 24
    train(nets.mlp(), [X, y], 0, tmp_path / "mlp", stop_at)
    assert_same_bits(train(nets.mlp(), [X, y], 1, tmp_path / "mlp"), train(nets.mlp(), [X, y], 0))


@pytest.mark.parametrize("layer", ["float16", "NHWC"])
def test_a_network_that_runs_only_on_a_gpu_is_made_ready_without_one(layer):
    block = nn.HybridSequential()
    block.add(nn.Conv2D(4, 3, layout="NHWC" if layer == "NHWC" else "NCHW"), nn.Dense(3))
    block.cast("float16" if layer == "float16" else "float32")
    model = raymx.Model(block, loss=two_parts)
    feed = model._open(np.ones((8, 5, 5, 5)), y[:8], None, batch_size=8, is_trained=True)
    with pytest.raises(raymx.InputError, match="fails on a batch"):
        model._for_training(feed, 0, is_for_gpu=False)
    program, weights = model._for_training(feed, 0, is_for_gpu=True)
    assert ([each.shape for each in weights][2:], program.parts.trained) == ([(3, 36), (3,)], (0, 1))
    assert 0 < np.abs(weights[0]).max() <= 0.01
