"""The rate of each host on up to eight test hosts, with 1 ms of delay between any two, as a share of one host's."""

import contextlib
import json
import re
import shlex
import sys
from functools import partial

import mxnet as mx

import raymx
from benchmarks import figures, sleep_as_layer, sleeper
from benchmarks.lab import ROOT, Lab, lacking
from benchmarks.timing import judged, print_table, rounded

HOSTS = (1, 2, 4, 8)
DELAY_MS = 1
TRAINER = "Trainer"
UNENCRYPTED = "Trainer, without TLS"
LAUNCH = "A dist_sync script under raymx launch"
MXNET = "The same under MXNet"
ONE_DEVICE = "A one-device script"
PATH = f"PYTHONPATH=$PYTHONPATH:{ROOT}"


def fit(hosts: int, encrypt: bool = True) -> None:
    began = []

    def note(event: raymx.events.Event) -> None:
        if isinstance(event, raymx.events.StepDone) and event.step == sleeper.WARM_UP:
            began.append(sleeper.clocks())
        if isinstance(event, raymx.events.StepDone) and event.step == sleeper.WARM_UP + sleeper.STEPS:
            sleeper.report(began[0])

    symbol = mx.sym.SoftmaxOutput(sleeper.network()(mx.sym.var("data")), name="softmax")
    optimizer, settings = sleeper.OPTIMIZER
    size = hosts * sleeper.ROWS
    with raymx.Trainer(
        symbol, optimizer=optimizer, optimizer_params=settings, workers=hosts, kvstore=raymx.Store(encrypt=encrypt)
    ) as trainer:
        trainer.fit(
            *sleeper.rows(size * (sleeper.WARM_UP + sleeper.STEPS + 1)), num_epoch=1, batch_size=size, callbacks=note
        )


def one_device(hosts: int) -> None:
    with raymx.parallel(hosts):
        sleeper.train(sleep_as_layer.Wrapper(), "local", hosts * sleeper.ROWS)


def under_mxnet(hosts: int) -> str:
    """A worker and a server on each host."""
    common = {"PS_ROOT_URI": "10.77.0.1", "PS_ROOT_PORT": 9090 + hosts, "INTERFACE": "eth0"}
    words = " ".join(
        f"DMLC_{key}={value}" for key, value in (common | {"NUM_WORKER": hosts, "NUM_SERVER": hosts}).items()
    )
    roles = [(1, "scheduler"), *((host, role) for host in range(1, hosts + 1) for role in ("server", "worker"))]
    scripts = {"worker": f"{sleeper.__file__} dist_sync {sleeper.ROWS}"}
    idle = "-c 'import mxnet'"
    commands = (
        f"on {host} env {words} OMP_NUM_THREADS=1 DMLC_ROLE={role} python {scripts.get(role, idle)} &"
        for host, role in roles
    )
    return f"({' '.join(commands)} wait)"


def measure(lab: Lab, who: str, hosts: int) -> dict[str, float]:
    """Of the slowest process."""
    if who == MXNET:
        printed = lab.run(under_mxnet(hosts))
    elif who == LAUNCH:
        printed = lab.on(1, f"raymx launch -n {hosts} {sleeper.__file__} dist_sync {sleeper.ROWS}")
    else:
        printed = lab.on(1, f"{PATH} OMP_NUM_THREADS=1 python -m benchmarks.scale {shlex.quote(who)} {hosts}")
    found = list(map(json.loads, re.findall(r'{"step_ms.*?}', printed)))
    assert found, printed[-3000:]
    return max(found, key=lambda each: each["step_ms"])


def main() -> None:
    with contextlib.closing(Lab()) as lab:
        lab.start_ray(range(1, HOSTS[-1] + 1))
        lab.delay_links(range(1, HOSTS[-1] + 1), DELAY_MS)
        runs = {
            who: [measure(lab, who, hosts) for hosts in HOSTS]
            for who in (TRAINER, UNENCRYPTED, LAUNCH, MXNET, ONE_DEVICE)
        }
    figures.save("scale", dict(zip(HOSTS, runs[TRAINER])))
    header = [f"{hosts} host(s)" for hosts in HOSTS]
    for title, name in (("ms a step", "step_ms"), ("ms of processor time a step, on all hosts", "busy_ms")):
        print_table([title, *header], [[who, *(rounded(each[name]) for each in own)] for who, own in runs.items()])
    rows = []
    for who, own in runs.items():
        *fewer, last = (100 * own[0]["step_ms"] / each["step_ms"] for each in own)
        rows.append([who, *map(rounded, fewer), judged(last, least=92) if who in (TRAINER, LAUNCH) else rounded(last)])
    print_table(["Percent of one host's rate (target)", *header], rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {TRAINER: fit, UNENCRYPTED: partial(fit, encrypt=False), ONE_DEVICE: one_device}[sys.argv[1]](int(sys.argv[2]))
    elif needs := lacking():
        sys.exit(needs)
    else:
        main()
