"""Trains a small network on scikit-learn's bundled digits, on two Ray workers. Nothing is downloaded."""

import mxnet as mx
from sklearn.datasets import load_digits

import raymx

X, y = load_digits(return_X_y=True)
X = X / 16

net = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="hidden"))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10, name="out"), name="softmax")

with raymx.Trainer(net, optimizer="adam", optimizer_params={"learning_rate": 0.01}, workers=2) as trainer:
    result = trainer.fit(X[:1500], y[:1500], num_epoch=10, batch_size=50, eval_data=(X[1500:], y[1500:]))

print("predicted", result.model.predict(X[1500:1510]).argmax(axis=1))
print("true     ", y[1500:1510])
print(f"accuracy {result.history[-1]['val-accuracy']:.3f}")
