"""Measures where a network's predictions have their rows, so that those of several batches can be joined."""

import numpy as np

from raymx.batch import Batch
from raymx.messages import RowRule
from raymx.network.outputs import measure_rule
from raymx.network.program import Predictor, Program

_ROWS = 4  # The fewest that give two pieces of more than one row, which a `squeeze` would lose.


def measure_outputs(program: Program, predictor: Predictor, batch: Batch) -> list[RowRule]:
    """Runs a few rows whole and in two pieces. A `__layout__` attribute overrides what that shows."""
    rows = min(_ROWS, max(2, batch.rows))
    group = batch.pick(np.linspace(0, batch.rows - 1, rows).round().astype(int))
    pieces = [group.pick(slice(0, rows // 2)), group.pick(slice(rows // 2, None))]
    try:
        whole, *parts = [predictor.run(each, 0).outputs for each in (group, *pieces)]
        rules = [measure_rule(array, own, [each.rows for each in pieces]) for array, *own in zip(whole, *parts)]
    except Exception:  # It takes one batch size only.
        rules = [RowRule()] * len(program.output_names)
    for place, axis in program.declared_row_axes().items():
        if (rules[place].kind, rules[place].axis) != ("rows", axis):
            rules[place] = RowRule("rows", axis)
    return rules
