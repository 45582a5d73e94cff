"""What `raymx.resumable` costs a dist_sync script with two ranks and steps of about 50 ms: calm, and after a kill."""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

import raymx
from benchmarks.nets import NETS
from benchmarks.timing import judged, paired_ratio, print_table
from raymx.cluster.connection import Connection
from raymx.script.resumable.tracker import MOST_FINISHED_LOOPS

NET = NETS["lenet"]
PAIRS = MOST_FINISHED_LOOPS  # A later loop would take no snapshots.
STEPS = 60  # Of each half of a pair.
KILLS = 8


def time_steps(step: Callable[[], None], wrap: Callable[[Any], Any], count: int) -> float:
    mx.nd.waitall()
    began = time.perf_counter()
    for _ in wrap(range(count)):
        step()
    mx.nd.waitall()
    return 1000 * (time.perf_counter() - began) / count


def rows_for_50_ms() -> int:
    step = NET.stepper(128, "dist_sync")
    time_steps(step, iter, 5)
    return round(128 * 50 / time_steps(step, iter, 30))


def pairs(rows: int) -> list[tuple[float, float]]:
    """Milliseconds a step, without and with `resumable`, in turns."""
    step = NET.stepper(rows, "dist_sync")
    time_steps(step, iter, 5)
    return [(time_steps(step, iter, STEPS), time_steps(step, raymx.resumable, STEPS)) for _ in range(PAIRS)]


def note(folder: str, what: str, seconds: float) -> None:
    with open(f"{folder}/{what}", "a") as file:
        print(seconds, file=file)


def is_time_to_die(folder: str, at: int) -> bool:
    marker = Path(folder, f"killed-at-{at}")
    if raymx.rank() == 0 or not at or at % 67 or marker.exists():
        return False
    marker.touch()
    return True


def killed(rows: int, folder: str) -> None:
    began = time.time()
    step = NET.stepper(rows, "dist_sync")
    if raymx.rank() == 0:
        note(folder, "set-up", time.time() - began)
    for at, _ in raymx.resumable(enumerate(range(67 * KILLS + 10))):
        if raymx.rank() == 0:
            note(folder, "iterations", time.time())
        step()
        if is_time_to_die(folder, at):
            note(folder, "kills", time.time())
            os.kill(os.getpid(), signal.SIGKILL)


def recoveries(rows: int) -> tuple[list[float], list[int]]:
    """The seconds from each kill to the loop's next iteration, less the set-up; and the steps done again."""
    told = []
    with tempfile.TemporaryDirectory() as folder:
        raymx.run(killed, workers=2, args=[rows, folder], callbacks=told.append)
        kills, iterations, set_ups = (np.loadtxt(f"{folder}/{name}") for name in ("kills", "iterations", "set-up"))
    seconds = [iterations[iterations > at + 0.1][0] - at - set_up_s for at, set_up_s in zip(kills, set_ups[1:])]
    return seconds, [each.replayed for each in told if isinstance(each, raymx.events.MemberLost)]


def with_data_set(rows: int, values: int) -> float:
    data_set = np.random.rand(values)
    step = NET.stepper(rows, "dist_sync")
    for _ in raymx.resumable(range(50)):
        step()
    return data_set.sum()


def snapshot_bytes(rows: int, values: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        raymx.run(with_data_set, workers=2, args=[rows, values], checkpoint=folder)
        return sum(path.stat().st_size for path in max(Path(folder).glob("step-*")).iterdir())


def main() -> None:
    connection = Connection(verbose=False)
    rows = raymx.run(rows_for_50_ms, workers=2)[0]
    timed = raymx.run(pairs, workers=2, args=[rows])[0]
    without, with_it = zip(*timed)
    percent, low, high = (100 * (ratio - 1) for ratio in paired_ratio(with_it, without))
    about = f"Percent added to calm steps of {statistics.median(without):.0f} ms"
    table = [[about, f"{judged(percent, most=8)}, {low:.1f} to {high:.1f}"]]
    seconds, replayed = recoveries(rows)
    table.append([f"Seconds from a kill to the next iteration, the longest of {KILLS}", judged(max(seconds), most=1.5)])
    table.append(["Steps done again, the most of those", judged(max(replayed), most=40)])
    sizes = [snapshot_bytes(rows, values) for values in (0, 25_000_000)]
    table.append(["Bytes of a snapshot, without and with a data set of 200 MB", f"{sizes[0]:,}; {sizes[1]:,}"])
    connection.close()
    print_table(["Two ranks, lenet", "Measured (target)"], table)


if __name__ == "__main__":
    main()
