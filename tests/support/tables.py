"""Networks with row-sparse tables, and their data. Under `cut_tables`, tables of any size are cut into stripes."""

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse

import raymx

nn = mx.gluon.nn
ROWS = 300
random = np.random.RandomState(0)
IDS = random.randint(ROWS, size=(60, 2))
CSR = scipy.sparse.random(60, ROWS, 0.01, "csr", random_state=random, dtype=np.float32)
LABELS = random.randint(3, size=60)


@pytest.fixture(autouse=True)
def cut_tables(monkeypatch):
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1")


def look_up(ids, weight=None, rows=ROWS, width=4):
    weight = mx.sym.var("table_weight") if weight is None else weight
    return mx.sym.Embedding(ids, weight, input_dim=rows, output_dim=width, sparse_grad=True)


def classifier(features):
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(features, num_hidden=3, name="fc"), name="softmax")


def embedding(**size):
    return classifier(look_up(mx.sym.var("data"), **size))


def touchy(sync_batch_norm=False):
    """Two tables, BatchNorm and dropout: any slip in a replay shows."""
    data = mx.sym.var("data")
    rows = mx.sym.concat(look_up(data), look_up(ROWS - 1 - data, mx.sym.var("other_weight")))
    hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(rows, num_hidden=300, name="hidden"), name="bn")
    return raymx.Model(classifier(mx.sym.Dropout(mx.sym.relu(hidden), p=0.3)), sync_batch_norm=sync_batch_norm)
