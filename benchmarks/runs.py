"""What a submitted run loses when its driver is killed, and how much of its snapshots the driver's link carries."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import raymx
from benchmarks.lab import ROOT, Lab, lacking
from benchmarks.nets import NETS
from benchmarks.timing import judged, print_table, rounded, trainer_for
from raymx.coordinator.recovery_log import RecoveryLog

KILLS = 4
CALM_S = 8  # Between two kills.
SNAPSHOTS = 20
PROGRAM = f"""
import sys, time
began = time.time()
sys.path.append({str(ROOT)!r})
import raymx
from benchmarks.nets import NETS
from benchmarks.timing import trainer_for

def note(event):
    if isinstance(event, raymx.events.StepDone):
        with open("steps", "a") as file:
            print(time.time(), event.step, set_up_s, file=file)

net = NETS["lenet"]
rows = net.rows(64 * net.batch_size)
with trainer_for(net, workers=2) as trainer:
    set_up_s = time.time() - began
    trainer.fit(*rows, num_epoch=10**6, batch_size=net.batch_size, callbacks=note)
"""


@contextlib.contextmanager
def submitted(folder: Path) -> Iterator[None]:
    (folder / "train.py").write_text(PROGRAM)
    (folder / "steps").touch()
    with mock.patch.dict(os.environ, RAYMX_HOME=str(folder / "home"), RAY_ADDRESS="local"):
        subprocess.run(["raymx", "submit", "train.py"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        try:
            yield
        finally:
            subprocess.run(["raymx", "stop", "train"], check=True, stdout=subprocess.DEVNULL)


def steps_in(folder: Path) -> np.ndarray:
    """For each step that was taken: its time, its number, and the seconds of its driver's set-up."""
    return np.array([line.split() for line in (folder / "steps").read_text().split("\n")[:-1]], float).reshape(-1, 3)


def train_calmly(folder: Path, after: float) -> None:
    while (steps_in(folder)[:, 0] > after).sum() < 2:
        time.sleep(0.5)
    time.sleep(CALM_S)


def driver_kills() -> None:
    kills = []
    with tempfile.TemporaryDirectory() as name, submitted(folder := Path(name)):
        train_calmly(folder, 0)
        for _ in range(KILLS):
            status = json.loads(subprocess.check_output(["raymx", "status", "train", "--json"]))
            os.kill(status["driver"]["pid"], signal.SIGKILL)
            kills.append(time.time())
            train_calmly(folder, kills[-1])
        times, steps, set_ups_s = steps_in(folder).T
    firsts = np.searchsorted(times, kills)
    step_s = np.median(np.diff(times))
    pauses_s = times[firsts] - kills - set_ups_s[firsts]
    redone_s = (steps[firsts - 1] - steps[firsts] + 1) * step_s
    print_table(
        [f"lenet on two workers, {KILLS} kills of the driver", "Measured (target)"],
        [
            ["Seconds to the next step, less the set-up: the longest", judged(pauses_s.max(), most=6)],
            ["Seconds of the script's set-up, with its imports", rounded(np.median(set_ups_s[firsts]))],
            ["Seconds of work done again: the most", judged(redone_s.max(), most=2)],
        ],
    )


def count_here() -> None:
    """On a head with no worker. A snapshot is taken after every step."""
    net = NETS["resnet18"]
    counts = []

    def count(param: object) -> None:
        link = psutil.net_io_counters(pernic=True)["eth0"]
        counts.append(link.bytes_recv + link.bytes_sent)

    with (
        mock.patch.object(RecoveryLog, "is_due", lambda log: True),
        trainer_for(net, workers=raymx.Workers(3)) as trainer,
    ):
        trainer.fit(*net.rows(6), num_epoch=1, epoch_size=SNAPSHOTS + 6, batch_size=6, batch_end_callback=count)
    print(json.dumps({"bytes": (counts[-2] - counts[4]) / SNAPSHOTS}))


def drivers_link() -> None:
    with contextlib.closing(Lab()) as lab:
        lab.start_ray(range(1, 5), head_cpus=0)
        carried = lab.figures_of("benchmarks.runs", "--count")["bytes"]
    snapshot = 2 * NETS["resnet18"].nbytes()  # The weights and their momentum.
    row = ["Percent of a snapshot's bytes, with a step's messages", judged(100 * carried / snapshot, most=1)]
    print_table(["resnet18 on four hosts: the driver's link", "Measured (target)"], [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", action="store_true", help="measure the driver's link, on the test hosts")
    parser.add_argument("--count", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.count:
        count_here()
    elif not options.hosts:
        driver_kills()
    elif needs := lacking():
        sys.exit(needs)
    else:
        drivers_link()
