"""Predicts the strength of concrete from its mix (I-Cheng Yeh, 1998), with a Gluon Block."""

import argparse

import mxnet as mx
import numpy as np

import raymx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="concrete.csv")
table = raymx.data.read_csv(parser.parse_args().data, label="strength")

train, test = np.split(np.random.RandomState(0).permutation(len(table)), [824])
X = (table.X - table.X[train].mean(axis=0)) / table.X[train].std(axis=0)

net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Dense(64, "relu"), mx.gluon.nn.Dense(1))
net.hybridize()
model = raymx.Model(net, loss=mx.gluon.loss.L2Loss(), initializer=mx.init.Xavier())

with raymx.Trainer(
    model, optimizer="adam", optimizer_params={"learning_rate": 0.03}, workers=2, verbose=False
) as trainer:
    slower = raymx.callbacks.ReduceOnPlateau("train-rmse", factor=0.5, patience=4)
    result = trainer.fit(X[train], table.y[train], num_epoch=80, batch_size=32, callbacks=slower)
print(f"rmse {result.model.score(X[test], table.y[test])['rmse']:.2f}")
