"""An unedited Gluon loop on two workers: its speed against one thread, a kill's pause, and with --hosts its link."""

import argparse
import contextlib
import json
import os
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import mxnet as mx
import numpy as np

import raymx
from benchmarks import contenders
from benchmarks.lab import ROOT, Lab, lacking
from benchmarks.nets import NETS, WARM_UP
from benchmarks.race import Setting, race
from benchmarks.timing import judged, judged_ratio, print_table, rounded, spread
from raymx.cluster.connection import Connection
from raymx.launch import run_script

LOOP = str(Path(__file__).with_name("gluon_loop.py"))
TARGETS = {"mlp": 0.85, "lenet": 1.6, "wide": 1.3, "resnet18": 1.4}
MOST_S = 45  # For each network.
KILLS = 5
COUNTED_STEPS = 20


def launched(name: str, path: str) -> None:
    assert run_script(LOOP, [name, path], workers=2, data_parallel=True) == 0


def speeds(names: list[str]) -> None:
    rows = []
    for name in names:
        plain = Setting(partial(contenders.run_peer, [sys.executable, LOOP, name], {}))
        entered = {"plain": [plain], "launched": [Setting(partial(launched, name))]}
        entered["floor"] = contenders.floor(name)
        times = race(entered, [("plain", "launched")], NETS[name].round_steps, MOST_S)
        ratio = judged_ratio(times["plain"], times["launched"], least=TARGETS[name])
        rows.append([name, spread(times["plain"]), spread(times["launched"]), spread(times["floor"]), ratio])
    print_table(["ms a step", "One thread", "Two workers", "Floor", "Times as fast (target), 95% interval"], rows)


def pauses() -> None:
    """The longest step after each kill, until the replacement has run a few, less a usual step."""
    workers: list[int] = []

    def note(event: raymx.events.Event) -> None:
        if isinstance(event, raymx.events.MemberJoined) and event.role == "worker":
            workers.append(event.pid)

    def timed() -> float:
        began = time.perf_counter()
        step()
        mx.nd.waitall()
        return time.perf_counter() - began

    longest = []
    with raymx.parallel(2, callbacks=note, verbose=False):
        step = NETS["lenet"].stepper(NETS["lenet"].batch_size)
        usual_s = np.median([timed() for _ in range(40)])
        for _ in range(KILLS):
            os.kill(workers.pop(0), signal.SIGKILL)
            seconds = []
            while len(workers) < 2:
                seconds.append(timed())
            longest.append(max(*seconds, *(timed() for _ in range(10))) - usual_s)
    print_table(
        ["lenet", "Measured (target)"], [[f"Seconds of pause, the longest of {KILLS}", judged(max(longest), most=0.5)]]
    )


def step_between_marks() -> None:
    """On the head. It says when to read the hosts' counters, which it cannot see."""
    step = NETS["wide"].stepper(NETS["wide"].batch_size)
    for count in (WARM_UP, COUNTED_STEPS):
        for _ in range(count):
            step()
        mx.nd.waitall()
        Path("marks").open("w").close()  # A named pipe.
        time.sleep(0.5)


def carried(hosts: int) -> list[float]:
    """The bytes of a step on the script's link, out and in, by the kernel's counters. Each host has one worker."""
    with contextlib.closing(Lab()) as lab:
        lab.start_ray(range(1, hosts + 1))
        lab.on(1, "mkfifo marks && echo 'from benchmarks import one_device; one_device.step_between_marks()' > loop.py")
        read = "on 1 cat marks; ip -json -statistics link show v1"
        launch = f"PYTHONPATH=$PYTHONPATH:{ROOT} raymx launch -n {hosts} --data-parallel loop.py"
        printed = lab.run(f"(({read}; {read}) & on 1 bash -c '{launch}'; wait)")
    before, after = (json.loads(line)[0]["stats64"] for line in re.findall(r"(?m)^\[{.*", printed))
    return [(after[way]["bytes"] - before[way]["bytes"]) / COUNTED_STEPS for way in ("rx", "tx")]


def traffic() -> None:
    wide = NETS["wide"]
    rows = []
    for hosts in (2, 4):
        others = wide.batch_size * (hosts - 1) / hosts
        outputs = 4 * others * 10
        besides = [4 * others * np.prod(wide.shape) + outputs, outputs]
        ways = carried(hosts)
        ratios = [judged((each - own) / wide.nbytes(), most=1.1) for each, own in zip(ways, besides)]
        rows.append([hosts, "; ".join(rounded(each / 1e6) for each in ways), "; ".join(ratios)])
    print_table(["Hosts, wide", "MB a step, out; in", "Less rows and outputs, over the model (target)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", action="store_true", help="measure the script's link on the test hosts instead")
    parser.add_argument("--nets", nargs="*", choices=list(TARGETS), default=list(TARGETS))
    options = parser.parse_args()
    if options.hosts:
        if lacking():
            sys.exit(lacking())
        traffic()
        return
    with contextlib.closing(Connection(verbose=False)):
        speeds(options.nets)
        pauses()


if __name__ == "__main__":
    main()
