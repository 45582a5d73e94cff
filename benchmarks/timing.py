"""Timing `Trainer.fit`, and printing figures beside their targets."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from scipy import stats

import raymx
from benchmarks.nets import WARM_UP, Net


class StepClock:
    """A callback that notes when each step ended, and where its time went."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.steps: list[raymx.events.StepDone] = []

    def __call__(self, event: raymx.events.Event) -> None:
        if isinstance(event, raymx.events.StepDone):
            self.times.append(time.perf_counter())
            self.steps.append(event)

    @property
    def mean_ms(self) -> float:
        """All that happens after the warm-up counts, snapshots too."""
        return 1000 * (self.times[-1] - self.times[WARM_UP - 1]) / (len(self.times) - WARM_UP)

    def phases_ms(self) -> dict[str, float]:
        timed = self.steps[WARM_UP:]
        return {
            name: round(1000 * statistics.fmean(step.phases[name] for step in timed), 2) for name in timed[0].phases
        }


def trainer_for(
    net: Net, *, gluon: bool = False, sync_batch_norm: bool = False, loss: Any = None, **options: Any
) -> raymx.Trainer:
    """Each slice has its own BatchNorm statistics unless it says otherwise, as under the peers."""
    common = {"initializer": mx.init.Xavier(), "sync_batch_norm": sync_batch_norm}
    if gluon:
        block = net.block()
        block.hybridize(static_alloc=True)
        model = raymx.Model(block, loss=loss or mx.gluon.loss.SoftmaxCrossEntropyLoss(), **common)
    else:
        model = raymx.Model(net.symbol(), **common)
    defaults = {"optimizer": net.optimizer[0], "optimizer_params": net.optimizer[1], "workers": 2, "verbose": False}
    return raymx.Trainer(model, **(defaults | options))


def time_fit(
    trainer: raymx.Trainer, net: Net, steps: int | None = None, callbacks: Sequence[Callable[..., Any]] = ()
) -> StepClock:
    clock = StepClock()
    size = WARM_UP + (steps or net.steps)
    trainer.fit(
        *net.rows(64 * net.batch_size),
        num_epoch=1,
        epoch_size=size,
        batch_size=net.batch_size,
        callbacks=[clock, *callbacks],
    )
    return clock


def paired_ratio(over: Sequence[float], under: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of the pairs' ratios, and the ends of its 95% interval."""
    logs = np.log(np.divide(over, under))
    low, high = stats.t.interval(0.95, len(logs) - 1, logs.mean(), stats.sem(logs))
    return np.exp(logs.mean()), np.exp(low), np.exp(high)


def is_precise(over: Sequence[float], under: Sequence[float]) -> bool:
    ratio, _, high = paired_ratio(over, under)
    return high <= 1.05 * ratio


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def spread(values: Sequence[float]) -> str:
    return f"{rounded(statistics.median(values))} ({rounded(min(values))}-{rounded(max(values))})"


def judged(value: float, *, most: float | None = None, least: float | None = None) -> str:
    is_met = value <= most if most is not None else value >= (least or 0)
    target = f"≥ {least:g}" if most is None else f"≤ {most:g}"
    return f"{rounded(value)} ({target}{'' if is_met else ', MISSED'})"


def judged_ratio(over: Sequence[float], under: Sequence[float], **target: float) -> str:
    """The pairs' ratio, with its target and its interval. It says so if that is wider than 5% either way."""
    ratio, low, high = paired_ratio(over, under)
    interval = f"{rounded(low)} to {rounded(high)}" + ", IMPRECISE" * (not is_precise(over, under))
    return f"{judged(ratio, **target) if target else rounded(ratio)}, {interval}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
