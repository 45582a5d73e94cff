"""On import, has raymx take the sleep for a slow layer, as it would a convolution.

As a CustomOp it might mix rows or draw noise, so raymx would neither cut its batch nor overlap its passes.
"""

from typing import Any

import mxnet as mx

from benchmarks import sleeper
from raymx.network import graph
from raymx.one_device import plans
from raymx.splitting.rows import RowFollower

_plain_flow_of = RowFollower._flow_of


def _flow_of(self: RowFollower, node: Any, other: Any) -> Any:
    return self.flows[node.inputs[0]] if node.op == "Custom" else _plain_flow_of(self, node, other)


@mx.operator.register("sleep")
class SleepProp(sleeper.SleepProp):
    """A Trainer's workers are sent this class, and so import this module too."""


class Wrapper(mx.gluon.Block):
    """Likewise for a one-device script's workers, which are sent no CustomOps."""

    def __init__(self) -> None:
        super().__init__()
        self.network = sleeper.network()

    def forward(self, rows: Any) -> Any:
        return self.network(rows)


RowFollower._flow_of = _flow_of
graph._ROW_BY_ROW.add("Custom")
graph.Graph.runs_python = lambda self: False
plans.gain = lambda *arguments, **options: 2.0
