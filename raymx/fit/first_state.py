"""The snapshot that a job begins with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raymx import limits
from raymx.messages import Draw
from raymx.optim.spec import RowState
from raymx.plan.layout import Layout
from raymx.plan.stripes import Stripes
from raymx.snapshot import Snapshot, Stored
from raymx.tables.array import TableArray


def first_state(
    layout: Layout, values: Sequence[Any], row_states: Mapping[int, RowState], before: Snapshot | None = None
) -> Snapshot:
    """These weights, with the optimizer state of the last `fit` if there was one."""
    if before and [each.shape for each in values] != [before.slots(key)[0].shape for key in range(len(before.counts))]:
        before = Snapshot(before.step, [0] * len(values))  # A Block has changed its layers since.
    before = before or Snapshot(0, [0] * len(values))
    slots = {key: dict(before.slots(key)) for key in (*before.arrays, *before.tables)}
    for key, value in enumerate(values):
        stored = value if isinstance(value, TableArray | Stored) else Stored(value.shape, {0: value.reshape(-1)})
        slots.setdefault(key, {})[0] = stored
    return _arranged(before, slots, layout, row_states)


def resumed_state(layout: Layout, row_states: Mapping[int, RowState], saved: Snapshot) -> Snapshot:
    return _arranged(saved, saved.arrays, layout, row_states)


def _arranged(
    like: Snapshot,
    slots: Mapping[int, Mapping[int, Stored | TableArray]],
    layout: Layout,
    row_states: Mapping[int, RowState],
) -> Snapshot:
    """Each array in the form that this job has for its key, whatever form it had in the last."""
    state = Snapshot(like.step, like.counts, forms=dict(like.forms))
    for key, arrays in slots.items():
        if key not in layout.tables:
            state.arrays[key] = {slot: _as_stored(array) for slot, array in arrays.items()}
            continue
        stripes = Stripes.of(layout.tensors[key].shape)
        state.tables[key] = [_as_table(arrays[slot], stripes) for slot in sorted(arrays)]
        if key in row_states and len(arrays) != 1 + len(row_states[key].arrays):  # It has not been updated so far.
            state.tables[key][1:] = _fresh_state(state.tables[key][0], row_states[key])
        if key in row_states:
            state.forms[key] = row_states[key].form
    return state


def _as_stored(array: Stored | TableArray) -> Stored:
    return array if isinstance(array, Stored) else Stored(array.shape, {0: array.whole().reshape(-1)})


def _as_table(array: Stored | TableArray, stripes: Stripes) -> TableArray:
    return array if isinstance(array, TableArray) else TableArray.of(array.whole(), stripes)


def _fresh_state(values: TableArray, state: RowState) -> list[TableArray]:
    zeros = Draw("constant", 0.0)
    return [
        TableArray((values.shape[0], *row_shape), np.dtype(dtype), values.stripes, values if begins_as_copy else zeros)
        for row_shape, dtype, begins_as_copy in state.arrays
    ]


def check_tables_fit(layout: Layout, state: Snapshot, replicas: int) -> None:
    """For a run whose servers are all on this machine."""
    if layout.tables:
        largest = max((layout.tensors[key] for key in layout.tables), key=lambda tensor: math.prod(tensor.shape))
        limits.check_fits(
            replicas * sum(array.nbytes for arrays in state.tables.values() for array in arrays),
            f"the tables and their optimizer state, with {largest.name!r} of shape {largest.shape},",
            "Check the width of the data, such as a LibSVM file's largest index, or train on a cluster.",
        )
