"""A host's memory while two workers train resnet-152 with SGD and momentum, beside the budget for it."""

import subprocess
import sys

import mxnet as mx
import numpy as np
import psutil

import raymx
from benchmarks.checkpoints import RESNET_152
from benchmarks.memory import peak_of, run_mb
from benchmarks.nets import MOMENTUM, NETS
from benchmarks.timing import judged, print_table
from raymx.coordinator.recovery_log import RecoveryLog

WORKERS = 2
SHAPE = (2, 3, 224, 224)  # Of a slice.


def activations_mb() -> float:
    """What a pass over one slice adds to a plain MXNet process that already holds the weights and gradients."""
    symbol = mx.sym.load(str(RESNET_152))
    shapes, _, aux = symbol.infer_shape(data=SHAPE)
    args, gradients, states = ([mx.nd.ones(shape) / 100 for shape in each] for each in (shapes, shapes, aux))
    mx.nd.waitall()
    before = psutil.Process().memory_info().rss
    executor = symbol.bind(mx.cpu(), args, gradients, aux_states=states)
    for _ in range(2):
        executor.forward(is_train=True)
        executor.backward()
    mx.nd.waitall()
    return (psutil.Process().memory_info().rss - before) / 1e6


def trained_mb(name: str) -> tuple[float, float]:
    """The driver and the members: the median over the steps, and the peak, which is while a snapshot is replaced."""
    symbol, shape = (
        (NETS[name].symbol(), NETS[name].shape) if name in NETS else (mx.sym.load(str(RESNET_152)), SHAPE[1:])
    )
    model = raymx.Model(symbol, initializer=mx.init.Xavier(), sync_batch_norm=False)
    rows = WORKERS * SHAPE[0]
    seen = []
    options = {"optimizer": MOMENTUM[0], "optimizer_params": MOMENTUM[1], "workers": WORKERS, "verbose": False}
    with raymx.Trainer(model, **options) as trainer, peak_of(lambda: run_mb(trainer), 0.1) as peak:
        RecoveryLog.is_due = lambda recovery_log: trainer.status().step % 5 == 2
        trainer.fit(
            np.random.rand(rows, *shape),
            np.arange(rows),
            num_epoch=1,
            epoch_size=14,
            batch_size=rows,
            batch_end_callback=lambda param: seen.append(run_mb(trainer)),
        )
    return float(np.median(seen)), max(peak[0], *seen)


def fresh(*arguments: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.footprint", *arguments]
    return [float(word) for word in subprocess.check_output(command).split()]


def main() -> None:
    symbol = mx.sym.load(str(RESNET_152))
    weights = 4e-6 * (sum(map(np.prod, symbol.infer_shape(data=SHAPE)[0])) - np.prod(SHAPE))
    (activations,) = fresh("activations")
    (idle, _) = fresh("mlp")
    (usual, peak) = fresh("resnet-152")
    parts = {
        f"{WORKERS} + 2 copies of the weights": (WORKERS + 2) * weights,
        "Optimizer state": weights,
        "One snapshot": 2 * weights,
        "Activations, as plain MXNet needs them": WORKERS * activations,
    }
    rows = [[name, f"{mb:.0f}"] for name, mb in parts.items()]
    budget = round(sum(parts.values()))
    rows += [[name, judged(mb - idle, most=budget)] for name, mb in (("Measured, usual", usual), ("At its peak", peak))]
    print_table(["resnet-152, above the same run on mlp", "MB (target)"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(*([activations_mb()] if sys.argv[1] == "activations" else trained_mb(sys.argv[1])))
