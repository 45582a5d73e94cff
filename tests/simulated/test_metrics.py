"""Every metric gives what MXNet gives for all the rows at once, however they are sliced and batched."""

import mxnet as mx
import numpy as np
import pytest

import raymx
from tests.support import nets
from tests.support.nets import blobs, local
from tests.support.sequences import lstm, sentences

metric = mx.metric
X, y = blobs(47, classes=2)
REGRESSION = [metric.MAE, metric.MSE, metric.RMSE, metric.PearsonCorrelation]


def worst_miss(label, output):
    return float(np.abs(label - output[:, 1]).sum()), len(label)


CLASSIFIER = [
    metric.Accuracy,
    metric.CrossEntropy,
    metric.NegativeLogLikelihood,
    metric.F1,
    metric.MCC,
    metric.PCC,
    metric.Loss,
    metric.Torch,
    metric.Caffe,
    lambda: metric.Perplexity(None),
    lambda: metric.Perplexity(0),
    lambda: metric.np(worst_miss),
    lambda: metric.CompositeEvalMetric(["acc", metric.np(worst_miss), "ce"]),
]
CASES = [(make, nets.mlp(classes=2), y) for make in CLASSIFIER]
CASES += [(lambda: metric.TopKAccuracy(2), nets.mlp(classes=5), y)]
CASES += [
    (make, mx.sym.LinearRegressionOutput(nets.logits(classes=1), name="softmax"), X[:, :1] * 3) for make in REGRESSION
]


def test_no_metric_of_mxnets_is_left_out():
    built_in = {
        kind for kind in mx.registry.get_registry(metric.EvalMetric).values() if kind.__module__ == "mxnet.metric"
    }
    assert {type(make()) for make, _, _ in CASES} == built_in


@pytest.mark.parametrize(("make", "symbol", "labels"), CASES)
def test_any_slicing_gives_the_same_value(make, symbol, labels):
    model = raymx.Model(symbol, arg_params=nets.start_values(symbol, data=X.shape))
    whole = make()
    whole.update([mx.nd.array(labels)], [mx.nd.array(model.predict(X))])
    expected = pytest.approx(dict(whole.get_name_value()), rel=1e-5)
    assert model.score(X, labels, eval_metric=make(), batch_size=5) == expected
    trainer = local(model, raymx.Workers(3, slices=4), optimizer_params={"learning_rate": 0})
    (epoch,) = trainer.fit(X, labels, num_epoch=1, batch_size=9, eval_metric=make(), eval_data=(X, labels)).history
    for prefix in ("train-", "val-"):
        assert {
            name.removeprefix(prefix): value for name, value in epoch.items() if name.startswith(prefix)
        } == expected


def test_a_custom_metric_sees_a_time_major_batch_as_one_device_would():
    def seen(workers):
        calls = []
        watch = metric.np(lambda label, output: calls.append((label, output)) or 0)
        local(raymx.Model(lstm("TN"), default_bucket_key=7, initializer=mx.init.Xavier()), workers).fit(
            sentences("TN")[:1], num_epoch=1, eval_metric=watch
        )
        return calls[0]

    for cut, whole in zip(seen(4), seen(1)):
        np.testing.assert_allclose(cut, whole, atol=1e-6)


@pytest.mark.parametrize(
    ("head", "names"),
    [
        (mx.sym.LinearRegressionOutput, ["rmse"]),
        (mx.sym.LogisticRegressionOutput, ["accuracy", "cross-entropy"]),
        (lambda data, name: mx.sym.MakeLoss(mx.sym.square(data)), ["loss"]),
    ],
)
def test_the_default_follows_the_loss(head, names):
    result = local(head(nets.logits(classes=1), name="softmax")).fit(
        X, y, num_epoch=1, eval_data=(X, y), validation_metric="loss"
    )
    assert list(result.history[0])[2:] == [*(f"train-{name}" for name in names), "val-loss"]
