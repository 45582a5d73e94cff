"""A network of a million values whose passes sleep, and a plain Gluon loop for it: `python sleeper.py KVSTORE ROWS`.

A sleep stands in for a device of each host's own. The loop knows nothing of raymx.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np

WIDTH = 500
LAYERS = 4
ROWS = 8  # Of one host.
PASSES_S = 0.2  # For so many rows. A third of it is the forward pass.
OPTIMIZER = ("sgd", {"learning_rate": 0.01, "momentum": 0.9})
WARM_UP = 5
STEPS = 25


class Sleep(mx.operator.CustomOp):
    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        time.sleep(PASSES_S / 3 / LAYERS * len(in_data[0]) / ROWS)
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any) -> None:
        time.sleep(PASSES_S * 2 / 3 / LAYERS * len(out_grad[0]) / ROWS)
        self.assign(in_grad[0], req[0], out_grad[0])


@mx.operator.register("sleep")
class SleepProp(mx.operator.CustomOpProp):
    def create_operator(self, *_: Any) -> Sleep:
        return Sleep()


def network() -> Any:
    net = mx.gluon.nn.HybridSequential()
    for _ in range(LAYERS):
        net.add(mx.gluon.nn.Dense(WIDTH, "tanh", in_units=WIDTH))
        net.add(mx.gluon.nn.HybridLambda(lambda F, x: F.Custom(x, op_type="sleep")))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.random((count, WIDTH), np.float32), random.integers(10, size=count).astype(np.float32)


def clocks() -> np.ndarray:
    """In seconds: the time, and how long all the machine's cores have been busy."""
    with open("/proc/stat") as file:
        user, nice, system, _, _, irq, softirq = map(int, file.readline().split()[1:8])
    return np.array([time.perf_counter(), (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")])


def report(began: np.ndarray) -> None:
    step_ms, busy_ms = 1000 * (clocks() - began) / STEPS
    print(json.dumps({"step_ms": step_ms, "busy_ms": busy_ms}), flush=True)


def stepper(net: Any, kvstore: str, count: int) -> Callable[[], None]:
    trainer = mx.gluon.Trainer(net.collect_params(), *OPTIMIZER, kvstore=kvstore)
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    data, labels = map(mx.nd.array, rows(count))

    def step() -> None:
        with mx.autograd.record():
            cost = loss(net(data), labels)
        cost.backward()
        trainer.step(count)
        cost.wait_to_read()

    return step


def train(net: Any, kvstore: str, count: int) -> None:
    step = stepper(net, kvstore, count)
    for _ in range(WARM_UP):
        step()
    began = clocks()
    for _ in range(STEPS):
        step()
    report(began)
    mx.nd.waitall()


if __name__ == "__main__":
    train(network(), sys.argv[1], int(sys.argv[2]))
