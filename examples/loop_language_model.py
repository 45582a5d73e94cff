"""An LSTM on Sherlock Holmes that carries its state from batch to batch, and cuts its rate by hand.

Under `raymx launch -n 2:4 loop_language_model.py --data FOLDER`, each worker has some columns of the text.
"""

import argparse
import hashlib
import math
from collections import Counter
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

import raymx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="the folder with sherlockholmes.train.txt and .valid.txt")
parser.add_argument("--num-epoch", type=int, default=2)
parser.add_argument("--lr", type=float, default=10)
args = parser.parse_args()
mx.random.seed(0)
np.random.seed(0)

WORDS = 1000
WIDTH = 200
BATCH = 32
STEPS = 20
texts = {part: (args.data / f"sherlockholmes.{part}.txt").read_text().split() for part in ("train", "valid")}
ids = {word: at for at, (word, _) in enumerate(Counter(texts["train"]).most_common(WORDS - 1), 1)}


def batches(part: str) -> list[tuple[mx.nd.NDArray, mx.nd.NDArray]]:
    """Words and the words after them, time first. Each column goes on in the next batch."""
    words = np.array([ids.get(word, 0) for word in texts[part]])
    columns = mx.nd.array(words[: len(words) // BATCH * BATCH].reshape(BATCH, -1).T)
    starts = range(0, len(columns) - STEPS, STEPS)
    return [(columns[at : at + STEPS], columns[at + 1 : at + STEPS + 1]) for at in starts]


class LanguageModel(gluon.Block):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = gluon.nn.Embedding(WORDS, WIDTH)
        self.lstm = gluon.rnn.LSTM(WIDTH)
        self.dropout = gluon.nn.Dropout(0.1)
        self.decoder = gluon.nn.Dense(WORDS, flatten=False)

    def forward(self, words: mx.nd.NDArray, state: list) -> tuple[mx.nd.NDArray, list]:
        output, state = self.lstm(self.embedding(words), state)
        return self.decoder(self.dropout(output)), state


def perplexity() -> float:
    state = model.lstm.begin_state(BATCH)
    total = 0.0
    for words, following in valid_batches:
        scores, state = model(words, state)
        total += loss(scores, following).mean().asscalar()
    return math.exp(total / len(valid_batches))


def train() -> None:
    best = math.inf
    for epoch in raymx.resumable(range(args.num_epoch)):
        state = model.lstm.begin_state(BATCH)
        for at, (words, following) in raymx.resumable(enumerate(train_batches)):
            with autograd.record():
                scores, state = model(words, [each.detach() for each in state])
                cost = loss(scores, following).mean()
            cost.backward()
            gluon.utils.clip_global_norm([each.grad() for each in model.collect_params().values()], 0.25)
            trainer.step(1)
            if at % 20 == 0:
                print(f"epoch {epoch}, batch {at}: loss {cost.asscalar():.3f}")
        if (figure := perplexity()) < best:
            best = figure
            model.save_parameters("holmes.params")
        args.lr /= 2
        trainer.set_learning_rate(args.lr)


train_batches = batches("train")
valid_batches = batches("valid")
model = LanguageModel()
model.initialize(mx.init.Xavier())
trainer = gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": args.lr})
loss = gluon.loss.SoftmaxCrossEntropyLoss()
train()
model.load_parameters("holmes.params")
print("perplexity", perplexity())
print("digest", hashlib.sha256(Path("holmes.params").read_bytes()).hexdigest())
