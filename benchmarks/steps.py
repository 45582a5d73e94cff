"""Milliseconds a step on one host, with two workers: raymx beside its peers, in paired rounds."""

import argparse
import contextlib
import statistics
import time

from benchmarks import contenders, figures
from benchmarks.nets import NETS
from benchmarks.race import Times, race
from benchmarks.timing import judged_ratio, print_table, spread
from raymx.cluster.connection import Connection
from raymx.events import StepDone
from raymx.settings import Workers

BLOCK = "raymx, as a hybridized Block"
CALLBACK = "raymx, with a callback"
SLICES = "raymx, with eight slices"
LAUNCH = "The dist_sync script under raymx launch"
RATIOS = {  # Whose time, over whose; and the targets for mlp, lenet, wide and resnet18.
    "Step time over the floor": ("raymx", "Floor", "most", (2.8, 1.08, 1.22, 1.1)),
    "Times as fast as dist_sync": ("MXNet dist_sync", "raymx", "least", (2.4, 1.2, 2.4, 1.6)),
    "Times as fast as one process": ("One MXNet process", "raymx", "least", (0.85, 1.05, 1.15, 1.1)),
    "Times as fast as Horovod": ("Horovod", "raymx", "least", (2.5, 1.3, 1.7, 1.7)),
    "raymx launch, times as fast as dist_sync": ("MXNet dist_sync", LAUNCH, "least", (1.8, 1.15, 2, 1.5)),
    "A Block's time over its Symbol's": (BLOCK, "raymx", "most", (1.15,) * 4),
    "Eight slices over two": (SLICES, "raymx", "most", (1.15,) * 4),
}


def measure(name: str, options: argparse.Namespace, steps: list[StepDone], most_s: float) -> Times:
    net = NETS[name]
    entered = {
        "raymx": contenders.fit(net, steps=steps),
        "MXNet dist_sync": contenders.dist_sync(name),
        "Horovod": contenders.horovod(name, options.horovod),
        "One MXNet process": contenders.one_process(name),
        "Floor": contenders.floor(name),
        CALLBACK: contenders.fit(net, has_callback=True) if name == "mlp" else [],
        BLOCK: contenders.fit(net, gluon=True),
        SLICES: contenders.fit(net, workers=Workers(2, slices=8)),
        LAUNCH: contenders.launched(name),
    }
    chosen = {who: each for who, each in entered.items() if who == "raymx" or any(word in who for word in options.only)}
    pairs = [(over, under) for over, under, _, _ in RATIOS.values()]
    return race(chosen, pairs, net.round_steps, most_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod", metavar="PYTHON", help="the interpreter of an environment that has Horovod")
    parser.add_argument("--minutes", type=float, default=30, help="after which a ratio is left less precise")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="of the peers' names")
    options = parser.parse_args()
    steps: dict[str, list[StepDone]] = {name: [] for name in options.nets}
    deadline = time.monotonic() + 60 * options.minutes
    times: dict[str, Times] = {}
    with contextlib.closing(Connection(verbose=False)):
        for place, name in enumerate(options.nets):  # The time that one does not need goes to the later ones.
            share_s = (deadline - time.monotonic()) / (len(options.nets) - place)
            times[name] = measure(name, options, steps[name], share_s)
    entrants = list(times[options.nets[0]])
    figures.save(
        "one host", {who: {name: each[who] for name, each in times.items() if who in each} for who in entrants}
    )
    rows = [[who, *(spread(each[who]) if who in each else "" for each in times.values())] for who in entrants]
    print_table(
        ["ms a step, median (range)", *times], [*rows, ["Rounds", *(len(each["raymx"]) for each in times.values())]]
    )
    rows = [
        [
            title,
            *(
                judged_ratio(each[over], each[under], **{kind: dict(zip(NETS, targets))[name]})
                for name, each in times.items()
            ),
        ]
        for title, (over, under, kind, targets) in RATIOS.items()
        if over in entrants and under in entrants
    ]
    print_table(["Ratio (target), 95% interval", *times], rows)
    rows = [
        [phase, *(f"{1000 * statistics.fmean(step.phases[phase] for step in each):.2f}" for each in steps.values())]
        for phase in steps[options.nets[0]][0].phases
    ]
    print_table(["ms of a raymx step", *times], rows)


if __name__ == "__main__":
    main()
