"""A plain Gluon loop for a race: `python gluon_loop.py NET SOCKET`. It knows nothing of raymx."""

import sys
import time

import mxnet as mx
from nets import NETS
from rounds import Rounds

net = NETS[sys.argv[1]]
X, y = net.rows(8 * net.batch_size)
batches = [(mx.nd.array(X[at::8]), mx.nd.array(y[at::8])) for at in range(8)]
block = net.block()
block.initialize(mx.init.Xavier())
block.hybridize(static_alloc=True)
trainer = mx.gluon.Trainer(block.collect_params(), *net.optimizer)
loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()


def train(steps: int) -> None:
    for step in range(steps):
        rows, labels = batches[step % 8]
        with mx.autograd.record():
            cost = loss(block(rows), labels)
        cost.backward()
        trainer.step(len(rows))
        cost.wait_to_read()
    mx.nd.waitall()


train(2)
rounds = Rounds(sys.argv[2])
while steps := rounds.next_steps():
    train(1)  # The caches are cold after the others' turns.
    began = time.perf_counter()
    train(steps)
    rounds.report(time.perf_counter() - began, steps)
