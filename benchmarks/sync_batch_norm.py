"""What BatchNorm over the whole batch costs a step of resnet18 on two workers, in paired rounds."""

import contextlib

from benchmarks import contenders
from benchmarks.nets import NETS
from benchmarks.race import race
from benchmarks.timing import judged_ratio, print_table, spread
from raymx.cluster.connection import Connection

NET = NETS["resnet18"]
MOST_S = 120  # For each form.


def row(form: str, gluon: bool) -> list[str]:
    entered = {
        "plain": contenders.fit(NET, gluon=gluon),
        "synchronised": contenders.fit(NET, gluon=gluon, sync_batch_norm=True),
    }
    plain, synchronised = race(entered, [("synchronised", "plain")], NET.round_steps, MOST_S).values()
    return [form, spread(plain), spread(synchronised), judged_ratio(synchronised, plain, most=1.5)]


if __name__ == "__main__":
    with contextlib.closing(Connection(verbose=False)):
        rows = [row("A Symbol", False), row("A hybridized Block", True)]
    print_table(["resnet18", "ms a step", "Synchronised", "Ratio (target), 95% interval"], rows)
