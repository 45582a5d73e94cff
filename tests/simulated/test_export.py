"""Exported files give what plain MXNet gives, and a run's best epoch can be had."""

import json
import os
import pickle

import mxnet as mx
import numpy as np
import onnx
import onnxruntime
import pytest
from mxnet import gluon
from mxnet.gluon import nn

import raymx
from raymx.cli import main
from tests.support import SHARED, require

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(60, 4).astype("float32")
Y = (X[:, 0] > 0) * 1


def served(path, *arrays):
    session = onnxruntime.InferenceSession(str(path))
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays)})


def declared(path):
    return [each.shape for each in onnxruntime.InferenceSession(str(path)).get_inputs()]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def classifier():
    hidden = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="hidden"))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=2, name="out"), name="softmax")


def trained(net, data=X, labels=Y, **options):
    trainer = raymx.Trainer(net, local_mode=True, workers=1, verbose=False, **options)
    return trainer.fit(data, labels, num_epoch=2, batch_size=20).model


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def with_random_values(net, *inputs):
    """No parameter keeps a value, such as a slope or a scale of 1, that would hide a mistake."""
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net(*map(mx.nd.array, inputs))
    for each in net.collect_params().values():
        if len(each.shape) == 1:
            each.set_data(mx.nd.random.uniform(0.3, 0.9, each.shape))
    return net


def ids(*shape):
    return RANDOM.randint(0, 30, shape)


def floats(*shape):
    return RANDOM.randn(*shape).astype("float32")


class Unrolled(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.cell = gluon.rnn.LSTMCell(5)

    def hybrid_forward(self, F, x):
        return self.cell.unroll(3, x, merge_outputs=True)[0]


BLOCKS = {
    "dense after pooling": (lambda: sequence(nn.Conv2D(4, 3), nn.MaxPool2D(), nn.Dense(3)), floats(5, 2, 8, 8)),
    # Its width equals its channels, so slopes along the wrong axis would run.
    "prelu": (lambda: sequence(nn.Conv2D(4, 3), nn.PReLU(in_channels=4)), floats(5, 2, 6, 6)),
    "batch norms": (
        lambda: sequence(nn.BatchNorm(scale=False), gluon.contrib.nn.SyncBatchNorm(num_devices=2), nn.Dropout(0.5)),
        floats(5, 3, 4, 4),
    ),
    "layer norm": (lambda: sequence(nn.LayerNorm(), nn.GELU(), nn.Swish(), nn.ELU()), floats(5, 3, 4)),
    "one dimension": (lambda: sequence(nn.Conv1D(4, 3), nn.AvgPool1D(), nn.GlobalMaxPool1D()), floats(5, 2, 9)),
    "embedding": (lambda: sequence(nn.Embedding(30, 6, sparse_grad=True), nn.Dense(3, flatten=False)), ids(5, 7)),
    "lstm": (lambda: sequence(nn.Embedding(30, 6), gluon.rnn.LSTM(5, 2, layout="NTC"), nn.Dense(3)), ids(5, 7)),
    "bidirectional": (lambda: gluon.rnn.LSTM(5, 3, layout="NTC", bidirectional=True), floats(5, 7, 4)),
    "plain rnn": (lambda: gluon.rnn.RNN(5, 2, layout="NTC"), floats(5, 7, 4)),
    "gru": (lambda: gluon.rnn.GRU(5, 2, layout="NTC", bidirectional=True), floats(5, 7, 4)),
    "unrolled": (Unrolled, floats(5, 3, 4)),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_gives_its_own_outputs_in_onnx_runtime(kind, tmp_path):
    make, rows = BLOCKS[kind]
    net = with_random_values(make(), rows)
    raymx.Model(net).export(tmp_path / "net.onnx", rows[:2])

    onnx.checker.check_model(str(tmp_path / "net.onnx"))
    assert_close(served(tmp_path / "net.onnx", rows)[0], net(mx.nd.array(rows)).asnumpy())


def test_only_the_axes_that_may_vary_are_free(tmp_path):
    rows = floats(2, 7, 4)
    net = with_random_values(gluon.rnn.GRU(5, layout="NTC"), rows)
    raymx.Model(net).export(tmp_path / "net.onnx", rows)

    assert declared(tmp_path / "net.onnx") == [["batch", "axis1", 4]]
    longer = floats(6, 11, 4)
    assert_close(served(tmp_path / "net.onnx", longer)[0], net(mx.nd.array(longer)).asnumpy())


def test_an_axis_stays_fixed_if_the_file_is_wrong_at_odd_sizes(tmp_path):
    rows = floats(2, 3, 6, 6)
    net = with_random_values(sequence(nn.Conv2D(2, 1), nn.MaxPool2D(2, 2, 1, ceil_mode=True)), rows)
    raymx.Model(net).export(tmp_path / "net.onnx", rows)
    assert declared(tmp_path / "net.onnx") == [["batch", 3, 6, 6]]


@pytest.mark.parametrize(
    "loss", ["SoftmaxOutput", "LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput", "SVMOutput"]
)
def test_a_symbol_loses_its_loss_layer_and_label(loss, tmp_path):
    width = 1 if "Regression" in loss else 2
    net = getattr(mx.sym, loss)(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=width), name="softmax")
    model = trained(net)
    model.export(tmp_path / "net.onnx")
    model.export(tmp_path / "net")

    module = mx.mod.Module(net)
    rows = mx.io.NDArrayIter(X, Y, batch_size=60)
    module.bind(rows.provide_data, rows.provide_label, for_training=False)
    module.set_params(model.arg_params, model.aux_params)
    expected = module.predict(rows).asnumpy()
    block = gluon.SymbolBlock.imports(f"{tmp_path}/net-symbol.json", ["data"], f"{tmp_path}/net-0000.params")
    assert_close(served(tmp_path / "net.onnx", X)[0], expected)
    assert_close(block(mx.nd.array(X)).asnumpy(), expected)


def test_an_output_that_is_a_loss_is_left_out(tmp_path):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1)
    loss = mx.sym.MakeLoss(mx.sym.square(scores.reshape(-1) - mx.sym.var("label")))
    model = trained(mx.sym.Group([loss, mx.sym.BlockGrad(scores)]))
    model.export(tmp_path / "net.onnx")

    (output,) = served(tmp_path / "net.onnx", X)
    assert_close(output, model.predict(X)[1])
    with pytest.raises(raymx.InputError, match="every output of the network needs 'label'"):
        trained(loss).export(tmp_path / "loss.onnx")


def test_classes_and_columns_travel_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [",".join([*map(str, row), ["süß", "sour"][label]]) for row, label in zip(X, Y)]
    (tmp_path / "rows.csv").write_text("\n".join(["a,b,c,d,label", *lines]), "utf-8")
    classifier().save("net-symbol.json")
    assert main(["train", "net-symbol.json", "rows.csv", "--out", "run", "--local", "--num-epoch", "1"]) == 0
    assert main(["export", "run", "--out", "net.onnx"]) == 0

    metadata = {each.key: json.loads(each.value) for each in onnx.load("net.onnx").metadata_props}
    assert metadata == {"classes": ["sour", "süß"], "features": ["a", "b", "c", "d"]}
    assert_close(served("net.onnx", X)[0], raymx.Model.load("run").predict(X, raw=True))


def test_a_saved_prefix_needs_no_shape_and_is_not_overwritten(tmp_path, capsys):
    model = trained(classifier())
    model.save(tmp_path / "net")
    assert main(["export", f"{tmp_path}/net", "--out", f"{tmp_path}/net.onnx"]) == 0
    assert_close(served(tmp_path / "net.onnx", X)[0], model.predict(X))
    assert main(["export", f"{tmp_path}/net", "--out", f"{tmp_path}/net"]) == 2
    assert main(["export", f"{tmp_path}/net", "--out", f"{tmp_path}/other.onnx", "--shape", "5"]) == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda F, x: F.gammaln(F.abs(x)), "cannot be exported to ONNX: 'gammaln'"),
        (
            lambda F, x: F.Pooling(x.reshape((0, 1, 2, 2)), kernel=(2, 2), pool_type="sum", name="p"),
            "Pooling layer '\\w+_p'",
        ),
        (lambda F, x: x + F.random.uniform_like(x), "differs from predict's"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_the_old_file(layer, message, tmp_path):
    (tmp_path / "net.onnx").write_text("old")
    net = with_random_values(sequence(nn.Dense(4), nn.HybridLambda(layer)), X)
    with pytest.raises(raymx.InputError, match=message):
        raymx.Model(net).export(tmp_path / "net.onnx", X)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"net.onnx": "old"}


ZOO = "alexnet densenet121 inceptionv3 mobilenet0.25 mobilenetv2_0.25 resnet18_v1 resnet18_v2 squeezenet1.0"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ZOO.split(), "squeezenet1.1", "vgg11", "vgg11_bn"])
def test_the_model_zoo(name, tmp_path):
    side = 299 if name == "inceptionv3" else 32 if "vgg" in name or "resnet" in name else 224
    rows = floats(2, 3, side, side)
    net = with_random_values(gluon.model_zoo.vision.get_model(name, classes=7), rows)
    raymx.Model(net).export(tmp_path / "net.onnx", rows)
    assert_close(served(tmp_path / "net.onnx", rows)[0], net(mx.nd.array(rows)).asnumpy())


def test_a_pretrained_resnet(tmp_path):
    prefix = SHARED / "models/cifar_resnet20_v1/cifar_resnet20_v1"
    require(prefix.parent.is_dir(), "the pretrained cifar_resnet20_v1 is not at hand")
    assert main(["export", str(prefix), "--out", f"{tmp_path}/net.onnx"]) == 0

    rows = floats(5, 3, 32, 32)
    block = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data"], f"{prefix}-0000.params")
    assert_close(served(tmp_path / "net.onnx", rows)[0], block(mx.nd.array(rows)).asnumpy())


@pytest.mark.slow
def test_a_symbol_from_before_mxnet_1(tmp_path):
    path = SHARED / "models/resnet-152/resnet-152-symbol.json"
    require(path.exists(), "the symbol of resnet-152 is not at hand")
    rows = mx.io.NDArrayIter(floats(2, 3, 32, 32), np.zeros(2), batch_size=2)
    module = mx.mod.Module(mx.sym.load(str(path)))
    module.bind(rows.provide_data, rows.provide_label, for_training=False)
    module.init_params(mx.init.Xavier(magnitude=1))
    module.save_checkpoint(f"{tmp_path}/net", 0)
    raymx.Model.load(tmp_path / "net").export(tmp_path / "net.onnx", rows)

    rows.reset()
    expected = module.predict(rows).asnumpy()
    assert expected.max() < 0.9  # A softmax that is saturated would hide mistakes.
    assert_close(served(tmp_path / "net.onnx", rows.data[0][1].asnumpy())[0], expected)


def fit_that_only_gets_worse(net, folder, **options):
    settings = raymx.Checkpoints(folder, best="val-cross-entropy", keep=1)
    trainer = raymx.Trainer(
        raymx.Model(net, **options),
        optimizer_params={"learning_rate": 0.5},
        local_mode=True,
        workers=1,
        checkpoint=settings,
    )
    return trainer.fit(X, Y, num_epoch=4, batch_size=20, eval_data=(X, 1 - Y))


@pytest.mark.parametrize("is_block", [False, True])
def test_the_best_epoch_is_in_the_result_and_in_the_folder(is_block, tmp_path):
    def fit():
        if is_block:
            return fit_that_only_gets_worse(sequence(nn.Dense(2)), tmp_path, loss=gluon.loss.SoftmaxCELoss())
        return fit_that_only_gets_worse(classifier(), tmp_path)

    result = fit()
    figures = [epoch["val-cross-entropy"] for epoch in result.history]
    assert min(figures) < figures[-1]
    assert result.best.score(X, 1 - Y)["cross-entropy"] == pytest.approx(min(figures), rel=1e-5)
    assert result.model.score(X, 1 - Y)["cross-entropy"] == pytest.approx(figures[-1], rel=1e-5)
    for best in (raymx.Model.load(tmp_path, "best"), fit().best, pickle.loads(pickle.dumps(result.best))):
        assert_close(best.predict(X), result.best.predict(X))
    for last in (raymx.Model.load(tmp_path), raymx.Model.load(tmp_path, 4)):
        assert_close(last.predict(X), result.model.predict(X))


def test_predict_takes_the_best(tmp_path):
    result = fit_that_only_gets_worse(classifier(), tmp_path / "run")
    np.savetxt(tmp_path / "rows.csv", X, delimiter=",")
    assert main(["predict", f"{tmp_path}/run", f"{tmp_path}/rows.csv", "--out", f"{tmp_path}/out.csv"]) == 0
    assert_close(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1), result.best.predict(X))


def test_a_damaged_best_gives_way_to_the_next(tmp_path):
    result = fit_that_only_gets_worse(classifier(), tmp_path)
    os.truncate(next(min(tmp_path.glob("step-*")).glob("model-*.params")), 10)
    with pytest.warns(raymx.CheckpointWarning, match="is damaged"):
        assert_close(raymx.Model.load(tmp_path, "best").predict(X), result.model.predict(X))


def test_what_a_folder_lacks_is_named(tmp_path):
    trainer = raymx.Trainer(classifier(), local_mode=True, workers=1, checkpoint=tmp_path)
    assert trainer.fit(X, Y, num_epoch=1).best is None
    with pytest.raises(raymx.InputError, match=r"names no best checkpoint. Train with Checkpoints\(best="):
        raymx.Model.load(tmp_path, "best")
    with pytest.raises(raymx.InputError, match="no checkpoint of epoch 7"):
        raymx.Model.load(tmp_path, 7)
