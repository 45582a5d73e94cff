"""Programs to submit. Each trains slowly until the file `hurry` is there, and prints a digest of its weights."""

import re

_PACE = """
import hashlib, os, sys, time
import mxnet as mx, numpy as np, raymx
def pace():
    time.sleep(0 if os.path.exists(os.environ["HURRY"]) else 0.1)
def tell(arrays):
    print("digest", hashlib.md5(b"".join(each.asnumpy().tobytes() for each in arrays)).hexdigest())
rows = np.random.RandomState(0).randn(400, 20).astype("float32")
labels = (rows[:, :3].argmax(1)).astype("float32")
"""
TRAINER = (
    _PACE
    + """
net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1000, name="hidden")
net = mx.sym.FullyConnected(mx.sym.Dropout(mx.sym.relu(net)), num_hidden=3, name="out")
workers = raymx.Workers((1, 2), slices=2, timeout_s=5)
net = mx.sym.SoftmaxOutput(net, name="softmax")
epochs = int(os.environ.get("EPOCHS", 10))
with raymx.Trainer(net, optimizer="adam", workers=workers, local_mode="calm" in sys.argv[0]) as trainer:
    result = trainer.fit(rows, labels, num_epoch=epochs, batch_size=10, batch_end_callback=lambda _: pace())
tell(result.model.arg_params.values())
"""
)
_LOOP = """
mx.random.seed(0)
net = mx.gluon.nn.Sequential()
net.add(mx.gluon.nn.Dense(1000, "relu", in_units=20), mx.gluon.nn.Dense(3, in_units=1000))
net.initialize()
trainer = mx.gluon.Trainer(net.collect_params(), "adam", kvstore=%r)
for step in raymx.resumable(range(200)):
    own = slice(10 * ((step + raymx.rank()) %% 40), None)
    with mx.autograd.record():
        cost = mx.gluon.loss.SoftmaxCELoss()(net(mx.nd.array(rows[own][:10])), mx.nd.array(labels[own][:10]))
    cost.backward()
    trainer.step(10)
    pace()
tell(each.data() for each in net.collect_params().values())
"""
RANKS = _PACE + _LOOP % "dist_sync"
ONE_DEVICE = _PACE + _LOOP % "local"


def digests_in(text):
    found = re.findall(r"digest (\w+)", text)
    assert found, text[-3000:]
    return set(found)


def resumed_steps(text):
    """Those of the snapshots that a restarted driver has gone on from."""
    return list(map(int, re.findall(r"resumed from the snapshot that the cluster has kept at [^\n]*?step (\d+)", text)))
