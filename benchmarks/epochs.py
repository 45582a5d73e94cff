"""What the end of an epoch costs resnet18, with a callback that is given the weights."""

import contextlib
import statistics

import numpy as np

from benchmarks.nets import NETS
from benchmarks.timing import StepClock, print_table, rounded, spread, trainer_for
from raymx.cluster.connection import Connection

NET = NETS["resnet18"]
STEPS = 16
EPOCHS = 12


def row(form: str, gluon: bool) -> list[str]:
    clock = StepClock()
    with trainer_for(NET, gluon=gluon) as trainer:
        data = NET.rows(STEPS * NET.batch_size)
        trainer.fit(
            *data, num_epoch=EPOCHS, batch_size=NET.batch_size, callbacks=clock, epoch_end_callback=lambda *_: None
        )
    # Each row begins with the end of the epoch before.
    by_epoch = 1000 * np.diff(clock.times[STEPS - 1 :]).reshape(-1, STEPS)
    usual = statistics.median(by_epoch[:, 1:].ravel())
    added = list(by_epoch[:, 0] - np.median(by_epoch[:, 1:], axis=1))
    return [form, rounded(usual), spread(added), rounded(100 * statistics.median(added) / usual / STEPS)]


if __name__ == "__main__":
    with contextlib.closing(Connection(verbose=False)):
        rows = [row("A Symbol", False), row("A hybridized Block", True)]
    print_table(["resnet18", "ms a step", "ms for an epoch's end", f"Percent of an epoch of {STEPS} steps"], rows)
