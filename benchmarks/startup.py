"""Seconds from `Trainer(...)` to the end of the first step, in a fresh process that has imported MXNet and raymx."""

import statistics
import subprocess
import sys
import time

import raymx
from benchmarks.nets import NETS
from benchmarks.timing import StepClock, judged, print_table, spread, trainer_for

TARGETS = {"With a private Ray": 5, "On a running cluster": 4, "In local mode": 1, "A second fit": 1}
ROUNDS = 5


def measure(case: str) -> float:
    net = NETS["mlp"]
    clock = StepClock()
    if case == "On a running cluster":
        from raymx.cluster.connection import Connection

        Connection(verbose=False)
    began = time.perf_counter()
    with trainer_for(net, local_mode=case == "In local mode") as trainer:
        trainer.fit(*net.rows(256), num_epoch=1, callbacks=clock)
        if case == "A second fit":
            began = time.perf_counter()
            clock = StepClock()
            trainer.fit(*net.rows(256), num_epoch=1, callbacks=clock)
    return clock.times[0] - began


def fresh(case: str) -> float:
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.startup", case]))


def main() -> None:
    times = zip(*([fresh(case) for case in TARGETS] for _ in range(ROUNDS)))
    rows = [
        [case, spread(seconds), judged(statistics.median(seconds), most=most)]
        for (case, most), seconds in zip(TARGETS.items(), times)
    ]
    print_table(["Start-up", "Seconds, median (range)", "Target"], rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        assert raymx.Trainer
        print(measure(sys.argv[1]))
    else:
        main()
