"""What the driver receives in a step of a language model, beside the size of the softmax that it scores."""

import mxnet as mx
import numpy as np

import raymx
from benchmarks.timing import print_table
from benchmarks.traffic import bytes_of
from raymx import protocol as m

WORDS = 10_000
LENGTH = 35
BATCH = 32
STEPS = 3

hidden = mx.sym.Embedding(mx.sym.var("data"), input_dim=WORDS, output_dim=64, name="embed")
hidden, _ = mx.rnn.FusedRNNCell(64, prefix="lstm_").unroll(LENGTH, hidden, layout="NTC", merge_outputs=True)
scores = mx.sym.FullyConnected(mx.sym.reshape(hidden, (-1, 64)), num_hidden=WORDS, name="out")
net = mx.sym.SoftmaxOutput(scores, mx.sym.reshape(mx.sym.var("softmax_label"), -1), name="softmax")
text = np.random.RandomState(0).randint(WORDS, size=(STEPS * BATCH, LENGTH + 1))

with bytes_of(lambda to, packet: isinstance(packet.message, m.Report | m.Ready)) as sizes:
    trainer = raymx.Trainer(net, workers=2, local_mode=True, verbose=False)
    trainer.fit(text[:, :-1], text[:, 1:], num_epoch=1, batch_size=BATCH, eval_metric=["perplexity", "accuracy"])
rows = [["The softmax", f"{4 * BATCH * LENGTH * WORDS:,}"], ["All that reaches the driver", f"{sum(sizes) // STEPS:,}"]]
print_table(["Perplexity and accuracy over 10,000 words", "Bytes a step"], rows)
