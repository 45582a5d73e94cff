"""Logistic regression on the SMS Spam Collection (Almeida, Gomez Hidalgo and Yamakami, 2011). Only touched rows
travel.
"""

import argparse

import mxnet as mx

import raymx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True, help="the messages as a LibSVM file")
rows = raymx.data.read_libsvm(parser.parse_args().data)

weight = mx.sym.var("words_weight", shape=(rows.X.shape[1], 1), stype="row_sparse")
scores = mx.sym.broadcast_add(
    mx.sym.sparse.dot(mx.sym.var("data", stype="csr"), weight), mx.sym.var("spam_bias", shape=(1,))
)
net = mx.sym.LogisticRegressionOutput(scores, name="spam")

with raymx.Trainer(net, optimizer="adagrad", optimizer_params={"learning_rate": 0.5}, workers=2) as trainer:
    result = trainer.fit(
        rows.X[:-1100], rows.y[:-1100], num_epoch=8, batch_size=32, eval_data=(rows.X[-1100:], rows.y[-1100:])
    )
print(f"accuracy {result.history[-1]['val-accuracy']:.4f}")
