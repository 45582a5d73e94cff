"""A Module script for MXNet's `dist_sync`. It knows nothing of raymx: `raymx launch -n 2 dist_module.py` runs it."""

import argparse

import mxnet as mx
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kv-store", default="dist_sync")
parser.add_argument("--num-epoch", type=int, default=5)
parser.add_argument("--prefix", help="where rank 0 saves the model")
args = parser.parse_args()

kv = mx.kv.create(args.kv_store)
X, y = load_digits(return_X_y=True)
mine = slice(kv.rank, 1500 // kv.num_workers * kv.num_workers, kv.num_workers)

net = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="hidden"))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10, name="out"), name="softmax")
mx.random.seed(0)
module = mx.mod.Module(net)
module.fit(
    mx.io.NDArrayIter(X[mine] / 16, y[mine], batch_size=25),
    kvstore=kv,
    initializer=mx.init.Xavier(),
    optimizer_params={"learning_rate": 0.1, "momentum": 0.9, "wd": 1e-4},
    num_epoch=args.num_epoch,
)
print(module.score(mx.io.NDArrayIter(X[1500:] / 16, y[1500:], batch_size=27), "acc"))
if args.prefix and kv.rank == 0:
    module.save_checkpoint(args.prefix, 0)
