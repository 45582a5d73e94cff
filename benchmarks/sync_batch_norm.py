"""What BatchNorm over the whole batch costs a step of resnet18 on two workers, in paired rounds."""

import argparse
import contextlib
from collections.abc import Callable

from benchmarks import contenders, hosts
from benchmarks.nets import NETS
from benchmarks.race import Setting, race
from benchmarks.timing import judged_ratio, print_table, spread
from raymx.cluster.connection import Connection

NET = NETS["resnet18"]
MOST_S = 90  # For each form.


def compare(fit: Callable[..., list[Setting]], title: str, target: float) -> None:
    rows = []
    for form, gluon in (("A Symbol", False), ("A hybridized Block", True)):
        entered = {"plain": fit(gluon=gluon), "synchronised": fit(gluon=gluon, sync_batch_norm=True)}
        plain, synchronised = race(entered, [("synchronised", "plain")], NET.round_steps, MOST_S).values()
        rows.append([form, spread(plain), spread(synchronised), judged_ratio(synchronised, plain, most=target)])
    print_table([f"resnet18 on {title}", "ms a step", "Synchronised", "Ratio (target), 95% interval"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", action="store_true", help="on two test hosts, with links of 1 Gbit/s")
    if parser.parse_args().hosts:
        with hosts.cluster(2, 1) as lab:
            compare(lambda **form: hosts.fit(lab, "resnet18", form=form), "two hosts", 1.25)
    else:
        with contextlib.closing(Connection(verbose=False)):
            compare(lambda **form: contenders.fit(NET, **form), "one host", 1.15)


if __name__ == "__main__":
    main()
