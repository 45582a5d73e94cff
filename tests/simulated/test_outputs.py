"""Predictions and users' metrics get the outputs that one device gives, wherever those have their rows."""

import mxnet as mx
import numpy as np
import pytest

import raymx
from tests.support.nets import local, nn, start_values

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
ROWS = 12
X = np.random.RandomState(0).randn(ROWS, 4, 3).astype("float32")  # 4 steps, as a slice has rows.
y = np.arange(ROWS) % 4

# Each is given scores of shape (rows, 4 steps, 4 classes).
OUTPUTS = {
    "rows first": lambda F, x: x,
    "time first": lambda F, x: F.swapaxes(x, 0, 1),
    "rows last": lambda F, x: F.transpose(x),
    "flat, rows first": lambda F, x: F.reshape(x, (-1, 4)),
    "flat, time first": lambda F, x: F.reshape(F.swapaxes(x, 0, 1), (-1, 4)),
    "flat, rows in the middle": lambda F, x: F.reshape(F.swapaxes(x, 0, 1), -1),
}
WITHOUT_ROWS = {
    "sum": lambda F, x: F.sum(x, axis=0),
    "mean": lambda F, x: F.mean(x, axis=0),
    "maximum": lambda F, x: F.max(x, axis=0),
    "constant": lambda F, x: F.arange(4) / 3,
}


class Shaped(nn.HybridBlock):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.scores = nn.Dense(4, flatten=False, in_units=3)

    def hybrid_forward(self, F, x):
        scores = self.scores(x)
        return F.sum(F.square(scores), axis=(1, 2)), self.shape(F, scores)


def model_of(shape, kind):
    mx.random.seed(0)
    block = Shaped(shape)
    block.initialize(mx.init.Xavier())
    if kind == "block":
        return raymx.Model(block, loss=lambda outputs, label: outputs[0]), block
    loss, output = block(mx.sym.var("data"))
    symbol = mx.sym.Group([mx.sym.MakeLoss(loss), mx.sym.BlockGrad(output)])
    return raymx.Model(symbol, arg_params={name: each.data() for name, each in block.collect_params().items()}), block


class Watching(mx.metric.EvalMetric):
    def __init__(self):
        super().__init__("watching")

    def reset(self):
        super().reset()
        self.seen = []

    def update(self, labels, outputs):
        self.seen.append(outputs[1].asnumpy())


def seen_in_training(model, data=(X, y)):
    metric = Watching()
    seen = []
    trainer = local(model, 3, optimizer_params={"learning_rate": 0})
    options = {"eval_metric": metric, "shuffle": False, "layout": "rowmajor"}
    trainer.fit(*data, num_epoch=1, epoch_end_callback=lambda *_: seen.extend(metric.seen), **options)
    return seen


@pytest.mark.parametrize("kind", ["symbol", "block"])
@pytest.mark.parametrize("name", OUTPUTS | WITHOUT_ROWS)
def test_a_metric_is_given_the_whole_batchs_output(name, kind):
    model, block = model_of((OUTPUTS | WITHOUT_ROWS)[name], kind)
    (seen,) = seen_in_training(model)
    np.testing.assert_allclose(seen, block(mx.nd.array(X))[1].asnumpy(), atol=1e-5)


@pytest.mark.parametrize("kind", ["symbol", "block"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_predictions_do_not_depend_on_the_batch_size(name, kind):
    model, block = model_of(OUTPUTS[name], kind)
    expected = block(mx.nd.array(X))[1].asnumpy()
    for predictor, batch_size in [(model, 4), (model, 1), (local(model), 5)]:
        np.testing.assert_allclose(predictor.predict(X, batch_size=batch_size)[1], expected, atol=1e-5)


def test_the_order_within_an_axis_holds_for_batches_of_any_length():
    model, block = model_of(OUTPUTS["flat, time first"], "block")
    batches = [(X[:, :length], y) for length in (1, 3, 2)]
    for seen, (data, _) in zip(seen_in_training(model, [batches]), batches, strict=True):
        np.testing.assert_allclose(seen, block(mx.nd.array(data))[1].asnumpy(), atol=1e-5)


def test_a_graph_for_one_batch_size_says_its_row_axis_in_its_layout():
    scores = mx.sym.FullyConnected(
        mx.sym.reshape(mx.sym.var("data"), (4, 4, 3)), num_hidden=2, flatten=False, name="fc"
    )
    fixed = mx.sym.elemwise_add(scores, mx.sym.zeros((4, 4, 2)))
    symbol = mx.sym.swapaxes(fixed, 0, 1, attr={"__layout__": "TNC"})
    values = start_values(symbol, data=(4, 4, 3))
    expected = X @ values["fc_weight"].asnumpy().T + values["fc_bias"].asnumpy()
    got = raymx.Model(symbol, arg_params=values).predict(X, batch_size=4)
    np.testing.assert_allclose(got, expected.swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize("reduce", [lambda x: x, mx.sym.sum, mx.sym.mean], ids=["by row", "sum", "mean"])
def test_a_reported_loss_is_the_mean_for_a_row_however_it_is_reduced_and_cut(reduce):
    errors = mx.sym.sum(mx.sym.square(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")), axis=1)
    symbol = mx.sym.MakeLoss(reduce(errors))
    model = raymx.Model(symbol, arg_params=start_values(symbol, data=X.shape))
    expected = pytest.approx(raymx.Model(errors, arg_params=model.arg_params).predict(X).mean(), rel=1e-5)
    trainer = local(model, 3, optimizer_params={"learning_rate": 0})
    (epoch,) = trainer.fit(X, num_epoch=1, batch_size=7, eval_data=X).history
    assert [epoch["train-loss"], epoch["val-loss"], model.score(X, batch_size=5)["loss"]] == [expected] * 3


@pytest.mark.parametrize("target", [lambda data: data, lambda data: data / 2], ids=["the input", "computed"])
def test_an_autoencoder_reports_its_error(target):
    data = mx.sym.var("data")
    symbol = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(data, num_hidden=3, name="fc"), target(data))
    rows = X[:, 0]
    model = raymx.Model(symbol, arg_params=start_values(symbol, data=rows.shape))
    error = np.square(model.predict(rows) - target(rows)).mean()
    (epoch,) = local(model, optimizer_params={"learning_rate": 0}).fit(rows, num_epoch=1, batch_size=5).history
    assert [epoch["train-loss"], model.score(rows)["loss"]] == pytest.approx([error] * 2)
    assert model.score(rows, eval_metric="rmse") == pytest.approx({"rmse": error**0.5})
