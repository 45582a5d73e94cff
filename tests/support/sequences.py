"""A bucketed language model and a sparse one, with their data."""

import mxnet as mx
import numpy as np
import scipy.sparse

import raymx

WORDS = 12


def lstm(layout, dropout=0.0, normalization="valid"):
    def sym_gen(length):
        cell = mx.rnn.FusedRNNCell(5, num_layers=2, dropout=dropout, prefix="lstm_")
        words = mx.sym.Embedding(mx.sym.var("data"), input_dim=WORDS, output_dim=4, name="embed")
        hidden, _ = cell.unroll(length, words, layout=f"{layout}C", merge_outputs=True)
        scores = mx.sym.FullyConnected(mx.sym.reshape(hidden, (-1, 5)), num_hidden=WORDS, name="out")
        label = mx.sym.reshape(mx.sym.var("softmax_label"), -1)
        loss = mx.sym.SoftmaxOutput(
            scores, label, use_ignore=True, ignore_label=0, normalization=normalization, name="softmax"
        )
        return loss, ("data",), ("softmax_label",)

    return sym_gen


def sentences(layout):
    random = np.random.RandomState(0)
    batches = []
    for length in (3, 7, 5, 3, 7):
        data, label = random.randint(WORDS, size=(2, 6, length) if layout == "NT" else (2, length, 6))
        descs = [[mx.io.DataDesc(name, data.shape, layout=layout)] for name in ("data", "softmax_label")]
        batches.append(
            mx.io.DataBatch(
                [mx.nd.array(data)],
                [mx.nd.array(label)],
                bucket_key=length,
                provide_data=descs[0],
                provide_label=descs[1],
            )
        )
    return batches


def wide_and_sparse():
    random = np.random.RandomState(0)
    wide = mx.sym.sparse.dot(
        mx.sym.var("wide_data", stype="csr"), mx.sym.var("wide_weight", shape=(30, 3), stype="row_sparse")
    )
    deep = mx.sym.Embedding(mx.sym.var("id_data"), input_dim=50, output_dim=4, sparse_grad=True, name="embed")
    symbol = mx.sym.SoftmaxOutput(wide + mx.sym.FullyConnected(deep, num_hidden=3, name="fc"), name="softmax")
    data = {
        "wide_data": scipy.sparse.random(40, 30, 0.1, "csr", random_state=random),
        "id_data": random.randint(50, size=(40, 2)),
    }
    return raymx.Model(symbol), (data, random.randint(3, size=40))
