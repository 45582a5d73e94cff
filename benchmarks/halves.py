"""What a loss that mixes rows costs a step of lenet on two workers, in paired rounds."""

import contextlib
from typing import Any

import mxnet as mx

from benchmarks import contenders
from benchmarks.nets import NETS
from benchmarks.race import race
from benchmarks.timing import judged_ratio, print_table, spread
from raymx.cluster.connection import Connection

NET = NETS["lenet"]
MOST_S = 90


def contrastive(z: Any, label: Any) -> Any:
    z = mx.nd.L2Normalization(z)
    own = mx.nd.eye(len(z))
    log_p = (mx.nd.dot(z, z.T) * 5 - own * 1e4).log_softmax()
    same = (label.reshape(-1, 1) == label.reshape(1, -1)) - own
    return -(log_p * same).sum(1) / same.sum(1).clip(1, 1e4)


def hardest_rows(scores: Any, label: Any) -> Any:
    each = -mx.nd.pick(scores.log_softmax(), label)
    return each * mx.nd.topk(each.detach(), k=16, ret_typ="mask")


LOSSES = {"Supervised contrastive": contrastive, "The 16 hardest rows": hardest_rows}

if __name__ == "__main__":
    entered = {"plain": contenders.fit(NET, gluon=True)}
    entered |= {name: contenders.fit(NET, gluon=True, loss=loss) for name, loss in LOSSES.items()}
    with contextlib.closing(Connection(verbose=False)):
        times = race(entered, [(name, "plain") for name in LOSSES], NET.round_steps, MOST_S)
    plain = times["plain"]
    rows = [[name, spread(plain), spread(times[name]), judged_ratio(times[name], plain, most=1.15)] for name in LOSSES]
    print_table(["lenet", "ms a step, cross-entropy", "This loss", "Ratio (target), 95% interval"], rows)
