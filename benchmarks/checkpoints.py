"""What a checkpoint costs, with Adam: the stall in training, and the driver's memory."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mxnet as mx
import numpy as np
import psutil

import raymx
from benchmarks.memory import peak_of
from benchmarks.nets import NETS
from benchmarks.timing import StepClock, judged

RESNET_152 = Path(__file__).resolve().parents[2] / "shared/models/resnet-152/resnet-152-symbol.json"


def measure(name: str, workers: int) -> None:
    if name == "resnet18":
        symbol = NETS[name].symbol()
        rows = NETS[name].rows(256)
        batch_size = 64
        every = 12
        steps = 192
    else:
        symbol = mx.sym.load(str(RESNET_152))
        rows = (np.random.rand(4, 3, 224, 224), np.arange(4))
        batch_size = 2
        every = 3
        steps = 7
    clock = StepClock()
    idle = []
    driver = psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        settings = raymx.Checkpoints(folder, every_steps=every, keep=1)
        with raymx.Trainer(
            raymx.Model(symbol, initializer=mx.init.Xavier(), sync_batch_norm=False),
            optimizer="adam",
            workers=workers,
            checkpoint=settings,
            verbose=False,
        ) as trainer:

            def note_idle(event: raymx.events.Event) -> None:
                if isinstance(event, raymx.events.FitStarted):  # It holds the model, and has not yet seen a snapshot.
                    idle.append(driver.memory_info().rss)

            with peak_of(lambda: driver.memory_info().rss) as peak:
                trainer.fit(*rows, num_epoch=1, epoch_size=steps, batch_size=batch_size, callbacks=[clock, note_idle])
        state = sum(path.stat().st_size for path in Path(folder).glob("step-*/*.params"))
    print(f"{name} on {workers} worker(s): the state is {state / 1e6:.0f} MB")
    print("  the driver's peak above idle, over the state:", judged((peak[0] - idle[0]) / state, most=1.5))
    if name == "resnet18":
        ms = [1000 * step.seconds for step in clock.steps]
        usual = statistics.median(ms[2:])
        print(f"  a usual step takes {usual:.0f} ms")
        after = [ms[at : at + 5] for at in range(every, steps, every)]
        stalls = [max(each) - usual for each in after]
        print(
            "  ms of stall, the longest step after a checkpoint less that:", judged(statistics.median(stalls), most=150)
        )
        print("  of each checkpoint in turn:", *map(round, stalls))
        lost = statistics.median(sum(each) - 5 * usual for each in after)
        print(f"  ms lost in all, the writer's share of the cores included: {lost:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("net", nargs="?", choices=["resnet18", "resnet-152"])
    parser.add_argument("--workers", type=int, default=2)
    if (options := parser.parse_args()).net:
        measure(options.net, options.workers)
    else:  # Each in a fresh driver. On two cores, one worker leaves a core for the copy and the writer.
        for case in [["resnet18"], ["resnet18", "--workers=1"], *[["resnet-152"]] * RESNET_152.exists()]:
            subprocess.run([sys.executable, "-m", "benchmarks.checkpoints", *case], check=True)
