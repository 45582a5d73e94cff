"""The tests of simulated/test_numpy_mode.py that need real processes."""

import mxnet as mx
import pytest

import raymx
from tests.support.numpy_mode import PARAMS, X, fit, mean_loss, plain, started, y
from tests.support.oracle import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")


@pytest.mark.slow
def test_on_ray_with_its_workers_in_the_classic_mode(numpy_mode, private_ray):
    assert_same_bits(fit(started(True), trainer=raymx.Trainer).model, fit(started(True)).model)

    def rank_loop():
        mx.npx.set_np()
        store = mx.kv.create("dist_sync")
        block = started()
        trainer = mx.gluon.Trainer(block.collect_params(), "adamax", PARAMS, kvstore=store)
        for first in (0, 12):
            rows = slice(first + store.rank, first + 12, 2)
            with mx.autograd.record():
                value = mean_loss(block(mx.np.array(X[rows])), mx.np.array(y[rows]))
            value.backward()
            trainer.step(2)
        return {place: each.data().asnumpy() for place, each in enumerate(block.collect_params().values())}

    assert_close(raymx.run(rank_loop, workers=2)[0], plain(mean_loss, "adamax"))
