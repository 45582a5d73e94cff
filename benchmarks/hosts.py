"""Across links of 1 Gbit/s: step times on two hosts beside the peers', and the bytes through each host's link."""

import argparse
import contextlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import raymx
from benchmarks import contenders, figures
from benchmarks.contenders import PEER
from benchmarks.lab import ROOT, Lab, lacking
from benchmarks.nets import NETS, WARM_UP
from benchmarks.race import Setting, race
from benchmarks.timing import judged, judged_ratio, print_table, spread, time_fit, trainer_for
from raymx.cluster.ray_fleet import RayFleet

NAMES = ("wide", "resnet18")
HALVED = "raymx, float16 on the wire"
SPREADS = ((2, 1), (2, 2), (3, 1), (4, 1))  # Hosts, and workers on each.


def _unreserving(fleet: type, *arguments: object, **options: object) -> object:
    return fleet(*arguments, **options | {"leave_cpus": True})


def fit_here(name: str, workers: int, settings: dict, path: str, form: dict) -> None:
    """On the head. With a `path` it races. Otherwise it says when to read the hosts' counters, which it cannot see."""

    def mark(event: raymx.events.Event) -> None:
        if isinstance(event, raymx.events.StepDone) and event.step in (WARM_UP, WARM_UP + NETS[name].steps):
            Path("marks").open("w").close()  # A named pipe.

    store = raymx.Store(**settings)
    if path:  # Several Trainers are up at once, so they are placed by the CPUs but reserve none.
        with mock.patch("raymx.cluster.ray_fleet.RayFleet", partial(_unreserving, RayFleet)):
            return contenders.fit_in_rounds(NETS[name], path, workers=workers, kvstore=store, **form)
    with trainer_for(NETS[name], workers=workers, kvstore=store) as trainer:
        print("ms", time_fit(trainer, NETS[name], callbacks=[mark]).mean_ms)


def fit_command(name: str, workers: int, path: str = "", form: dict | None = None, **settings: Any) -> str:
    """`form` has arguments of `trainer_for`, and `settings` those of the Store."""
    arguments = json.dumps([name, workers, settings, path, form or {}])
    return f"PYTHONPATH=$PYTHONPATH:{ROOT} python -m benchmarks.hosts --fit {shlex.quote(arguments)}"


@contextlib.contextmanager
def cluster(hosts: int, cpus: int) -> Iterator[Lab]:
    with contextlib.closing(Lab()) as lab:
        lab.start_ray(range(1, hosts + 1), cpus)
        for host in range(1, hosts + 1):
            lab.run(f"link_rate {host} 1gbit")
        yield lab


def on_hosts(lab: Lab, commands: Callable[[str], list[tuple[int, str]]], processes: int, **more: bool) -> Setting:
    """`commands(path)` gives each command with its host."""
    return Setting(
        lambda path: lab.in_background([f"on {host} {each}" for host, each in commands(path)]), processes, **more
    )


def dist_sync(lab: Lab, name: str, port: int, **settings: str) -> Setting:
    """A worker and a server on each host."""
    common = {"PS_ROOT_URI": "10.77.0.1", "PS_ROOT_PORT": port, "INTERFACE": "eth0", "NUM_WORKER": 2, "NUM_SERVER": 2}
    words = [f"DMLC_{key}={value}" for key, value in common.items()] + [f"{k}={v}" for k, v in settings.items()]
    roles = [(1, "scheduler"), (1, "server"), (2, "server"), (1, "worker"), (2, "worker")]

    def command(role: str, path: str) -> str:
        script = f"{PEER} dist_sync {name} {path}" if role == "worker" else "-c 'import mxnet'"
        return f"env {' '.join(words)} OMP_NUM_THREADS=1 DMLC_ROLE={role} python {script}"

    return on_hosts(lab, lambda path: [(host, command(role, path)) for host, role in roles], 2)


def horovod(lab: Lab, name: str, python: str | None) -> list[Setting]:
    options = "--mca btl self,tcp --mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0 --bind-to none"
    login = '--mca plm_rsh_args "-i $HOME/key -o StrictHostKeyChecking=no" -H 10.77.0.1,10.77.0.2'

    def commands(cycle_ms: str, path: str) -> list[tuple[int, str]]:
        settings = f"-x OMP_NUM_THREADS=1 -x HOROVOD_CYCLE_TIME={cycle_ms} --mca mpi_yield_when_idle 1"
        command = f"mpirun --allow-run-as-root -np 2 {options} {login} {settings} {python} {PEER} horovod {name} {path}"
        return [(1, f"bash -c {shlex.quote(command)}")]

    return [on_hosts(lab, partial(commands, each), 2, spins=True) for each in contenders.CYCLES_MS if python]


def fit(lab: Lab, name: str, **settings: Any) -> list[Setting]:
    return [on_hosts(lab, lambda path: [(1, f"bash -c {shlex.quote(fit_command(name, 2, path, **settings))}")], 1)]


def compare(python: str | None, minutes: float) -> None:
    unbulked = {"MXNET_EXEC_BULK_EXEC_TRAIN": "0", "MXNET_KVSTORE_BIGARRAY_BOUND": "100000"}
    pairs = [(who, "raymx") for who in ("MXNet dist_sync", "Horovod", HALVED)]
    times = {}
    with cluster(2, 1) as lab:
        for name in NAMES:
            entered = {
                "raymx": fit(lab, name),
                HALVED: fit(lab, name, compression="fp16"),
                "MXNet dist_sync": [dist_sync(lab, name, 9091), dist_sync(lab, name, 9092, **unbulked)],
                "Horovod": horovod(lab, name, python),
                "Floor": contenders.floor(name),
            }
            times[name] = race(entered, pairs, NETS[name].round_steps, 60 * minutes / len(NAMES))
    entrants = list(times["wide"])
    figures.save("two hosts", {who: {name: each[who] for name, each in times.items()} for who in entrants})
    rows = [[who, *(spread(each[who]) for each in times.values())] for who in entrants]
    print_table(["Two hosts, ms a step", *NAMES], rows)
    rows = [
        [f"Times as fast as {who}", *(judged_ratio(each[who], each["raymx"], least=1.2) for each in times.values())]
        for who in ("MXNet dist_sync", "Horovod")
        if who in entrants
    ]
    wide, resnet = times.values()
    wire_ms = [8 * NETS["wide"].nbytes() / 1e6] * len(wide["raymx"])
    halved = [judged_ratio(wide["raymx"], wide[HALVED], least=1.6), judged_ratio(resnet["raymx"], resnet[HALVED])]
    rows += [
        ["float16, times as fast again", *halved],
        ["Over the wire time", judged_ratio(wide["raymx"], wire_ms, most=1.25), ""],
    ]
    print_table(["Ratio (target), 95% interval", *NAMES], rows)


def carried(hosts: int, workers: int) -> tuple[float, float]:
    """The ms of a step of wide, and the most bytes that a link carries one way in it, by the kernel's counters."""
    with cluster(hosts, workers) as lab:
        lab.on(1, "mkfifo marks")
        read = "on 1 cat marks; ip -json -statistics link"
        printed = lab.run(
            f"(({read}; {read}) & on 1 bash -c {shlex.quote(fit_command('wide', hosts * workers))}; wait)"
        )
    before, after = (
        [link["stats64"][way]["bytes"] for link in json.loads(line) if link["ifname"][0] == "v" for way in ("rx", "tx")]
        for line in printed.splitlines()
        if line.startswith("[{")
    )
    return float(re.findall(r"ms ([\d.]+)", printed)[0]), max(end - start for start, end in zip(before, after)) / NETS[
        "wide"
    ].steps


def traffic() -> None:
    rows = []
    times = {}
    for hosts, workers in SPREADS:
        ms, nbytes = carried(hosts, workers)
        ideal = 2 * (hosts - 1) / hosts * NETS["wide"].nbytes()
        rows.append([f"{hosts} x {workers}", f"{ms:.0f}", f"{nbytes / 1e6:.1f}", judged(nbytes / ideal, most=1.05)])
        times[f"{hosts} {workers}"] = ms
    figures.save("more hosts", times)
    print_table(["Hosts x workers, wide", "ms a step", "MB through a link", "Over 2 (N - 1) / N models (target)"], rows)


def encryption(minutes: float) -> None:
    with cluster(2, 1) as lab:
        entered = {"plain": fit(lab, "wide", encrypt=False), "TLS": fit(lab, "wide")}
        times = race(entered, [("TLS", "plain")], NETS["wide"].round_steps, 60 * minutes)
    row = ["wide", spread(times["plain"]), spread(times["TLS"]), judged_ratio(times["TLS"], times["plain"], most=1.1)]
    print_table(["Two hosts, ms a step", "Without TLS", "With it", "Ratio (target), 95% interval"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod", metavar="PYTHON", help="the interpreter of an environment that has Horovod")
    parser.add_argument("--minutes", type=float, default=10, help="after which a ratio is left less precise")
    parser.add_argument("--only", choices=["times", "bytes", "tls"])
    parser.add_argument("--fit", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fit:
        return fit_here(*options.fit)
    if needs := lacking():
        sys.exit(needs)
    if options.only in (None, "tls"):
        encryption(options.minutes)
    if options.only in (None, "times"):
        compare(options.horovod and str(Path(options.horovod).absolute()), options.minutes)
    if options.only in (None, "bytes"):
        traffic()


if __name__ == "__main__":
    main()
