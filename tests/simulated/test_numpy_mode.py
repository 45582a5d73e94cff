"""MXNet's NumPy mode, as after `npx.set_np()`."""

import pickle

import mxnet as mx
import numpy as np
import pytest

import raymx
from tests.support import nets
from tests.support.nets import local
from tests.support.numpy_mode import X, fit, mean_loss, plain, started, y
from tests.support.oracle import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")


@pytest.mark.parametrize("optimizer", ["sgd", "adamax"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_a_block_ends_with_the_one_device_values(numpy_mode, hybridize, optimizer):
    kinds = set()

    class Kinds(mx.metric.EvalMetric):
        def update(self, labels, outputs):
            kinds.update(map(type, labels + outputs))

    rows = mx.gluon.data.ArrayDataset(mx.np.array(X), mx.np.array(y))
    block = started(hybridize)
    result = fit(
        block, [rows], optimizer, eval_data=mx.gluon.data.DataLoader(rows, 5), eval_metric=["loss", Kinds("kinds")]
    )
    assert_close(block, plain(mean_loss, optimizer))
    assert kinds == {type(block.heat.data())} == {mx.np.ndarray}
    assert result.history[0]["val-loss"] == pytest.approx(mean_loss(block(mx.np.array(X)), mx.np.array(y)).item())


def test_its_files_and_pickles_open_in_either_mode_and_in_plain_mxnet(numpy_mode, tmp_path):
    fit(started(), optimizer="adam", checkpoint=tmp_path / "run")
    model = fit(started(), optimizer="adam", checkpoint=tmp_path / "run", num_epoch=2).model
    assert_same_bits(model, fit(started(), optimizer="adam", num_epoch=2).model)
    expected = model.net(mx.np.array(X)).asnumpy()
    model.save(tmp_path / "net", 2)
    prefixes = [tmp_path / "net", tmp_path / "run/step-000004/model"]
    for prefix in prefixes:
        block = mx.gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data"], f"{prefix}-0002.params")
        np.testing.assert_allclose(block(mx.np.array(X)).asnumpy(), expected, atol=1e-5)
    pickles = [pickle.dumps(model), pickle.dumps(raymx.Model.load(prefixes[0]))]
    for switch in (mx.npx.set_np, mx.npx.reset_np):
        switch()
        for opened in [*map(raymx.Model.load, prefixes), *map(pickle.loads, pickles)]:
            np.testing.assert_allclose(opened.predict(X, batch_size=10), expected, atol=1e-5)


def test_a_classic_model_opens_and_trains_in_numpy_mode(tmp_path, request):
    model = local(nets.mlp()).fit(X, y, num_epoch=1).model
    model.save(tmp_path / "net")
    expected = local(model).fit(X, y, num_epoch=1).model
    request.getfixturevalue("numpy_mode")
    assert_same_bits(local(raymx.Model.load(tmp_path / "net")).fit(X, y, num_epoch=1).model, expected)
