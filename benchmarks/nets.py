"""The four networks that step times are measured on, with synthetic rows. Horovod's environment imports this too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

MOMENTUM = ("sgd", {"learning_rate": 0.01, "momentum": 0.9})
WARM_UP = 5


def dense(*widths: int) -> Any:
    block = mx.gluon.nn.HybridSequential()
    block.add(*(mx.gluon.nn.Dense(width, "relu") for width in widths), mx.gluon.nn.Dense(10))
    return block


def lenet() -> Any:
    nn = mx.gluon.nn
    block = mx.gluon.nn.HybridSequential()
    for channels in (20, 50):
        block.add(nn.Conv2D(channels, 5, activation="tanh"), nn.MaxPool2D(2))
    block.add(nn.Dense(500, "tanh"), nn.Dense(10))
    return block


class Net(NamedTuple):
    block: Callable[[], Any]
    shape: tuple[int, ...]
    batch_size: int
    optimizer: tuple[str, dict[str, float]]
    steps: int  # Of a run that is timed by itself.
    round_steps: int  # Of one round of a race.

    def symbol(self) -> Any:
        with mx.name.NameManager():
            return mx.sym.SoftmaxOutput(self.block()(mx.sym.var("data")), name="softmax")

    def sizes(self) -> list[int]:
        """Of the parameters."""
        return [int(np.prod(shape)) for shape in self.symbol().infer_shape(data=(1, *self.shape))[0][1:-1]]

    def nbytes(self) -> int:
        return 4 * sum(self.sizes())

    def rows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        return random.random((count, *self.shape), np.float32), random.integers(10, size=count).astype(np.float32)

    def stepper(self, rows: int, kvstore: str = "device") -> Callable[[], None]:
        """A function that takes one step of a plain Gluon loop."""
        block = self.block()
        block.initialize(mx.init.Xavier())
        block.hybridize(static_alloc=True)
        trainer = mx.gluon.Trainer(block.collect_params(), *self.optimizer, kvstore=kvstore)
        loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        data, labels = map(mx.nd.array, self.rows(rows))

        def step() -> None:
            with mx.autograd.record():
                cost = loss(block(data), labels)
            cost.backward()
            trainer.step(rows)
            cost.wait_to_read()

        return step


NETS = {
    "mlp": Net(lambda: dense(128, 64), (784,), 128, MOMENTUM, 1000, 150),
    "lenet": Net(lenet, (1, 28, 28), 128, MOMENTUM, 50, 5),
    "wide": Net(lambda: dense(2048, 2048), (784,), 128, ("adam", {"learning_rate": 1e-4}), 50, 5),
    "resnet18": Net(lambda: mx.gluon.model_zoo.vision.resnet18_v1(classes=10), (3, 32, 32), 64, MOMENTUM, 12, 2),
}
