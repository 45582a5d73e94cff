"""The tests of simulated/test_trainer.py that need real processes."""

import json
import subprocess
import sys

import numpy as np

from tests.support import nets
from tests.support.nets import blobs, local

X, y = blobs()


def test_plain_mxnet_loads_a_saved_model_without_raymx(tmp_path):
    model = local(nets.touchy()).fit(X, y, num_epoch=2).model
    model.save(tmp_path / "net", 10)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net-0010.params", "net-symbol.json"]
    script = f"""
import sys, mxnet as mx
module = mx.mod.Module.load("net", 10)
module.bind([("data", (3, 6))], [("softmax_label", (3,))], for_training=False)
print(module.predict(mx.nd.array({X[:3].tolist()})).asnumpy().tolist())
assert "raymx" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True).stdout
    np.testing.assert_allclose(json.loads(printed), model.predict(X[:3]), rtol=1e-5)
