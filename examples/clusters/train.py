"""An elastic run for a cluster that scales: `python train.py FOLDER-OR-URI`. Run again, it resumes."""

import sys

import mxnet as mx
from sklearn.datasets import load_digits

import raymx

X, y = load_digits(return_X_y=True)
net = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="hidden"))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10, name="out"), name="softmax")

workers = raymx.Workers((1, 32), slices=32)  # With fixed slices, the bits do not depend on which nodes come and go.
with raymx.Trainer(
    net, optimizer="adam", workers=workers, checkpoint=raymx.Checkpoints(sys.argv[1], every_s=60)
) as trainer:
    trainer.fit(X / 16, y, num_epoch=100, batch_size=256)
