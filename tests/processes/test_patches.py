"""Which of MXNet's attributes raymx replaces. Each script runs in a fresh process, which has none replaced yet."""

import json
import subprocess
import sys

from tests.support import ROOT

START = """
import json, pkgutil, importlib
import mxnet as mx
import raymx
from raymx.mxnet_private import patches
from tests.support import nets
"""


def patched_by(code):
    script = f"{START}{code}\nprint(json.dumps(sorted(patches.names())))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_no_import_replaces_anything_and_neither_does_a_plain_symbols_run():
    code = """
for each in pkgutil.walk_packages(raymx.__path__, "raymx."):
    if each.name != "raymx.__main__":
        importlib.import_module(each.name)
nets.local(nets.mlp(), 1).fit(*nets.blobs(8), num_epoch=1)
"""
    assert patched_by(code) == []


def test_what_a_one_device_run_replaces_and_that_all_can_be_undone():
    code = """
plain = mx.gluon.Block.__call__, mx.nd.register._imperative_invoke
with raymx.parallel(2, local_mode=True):
    names = patches.names()
patches.undo_all()
assert not patches.names() and plain == (mx.gluon.Block.__call__, mx.nd.register._imperative_invoke)
with raymx.parallel(2, local_mode=True):
    assert patches.names() == names
"""
    assert patched_by(code) == [
        "Block.__call__",
        "CachedOp.__init__",
        "DataParallelExecutorGroup.forward",
        "Executor.backward",
        "Executor.forward",
        "FeedForward._init_predictor",
        "HybridBlock._call_cached_op",
        "libmxnet.MXAutogradBackwardEx",
        "mxnet.ndarray.register._imperative_invoke",
        "mxnet.optimizer.optimizer.adam_update",
        "mxnet.optimizer.optimizer.multi_sgd_mom_update",
    ]
