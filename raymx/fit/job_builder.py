"""Makes a fit's Job and its first snapshot, and makes them anew when a callback or a checkpoint has changed things."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from raymx import limits
from raymx.coordinator.work import Job
from raymx.data.feeds import Feed
from raymx.fit import setup
from raymx.fit.changes import Settings, is_of_optimizer, optimizer_settings_among
from raymx.fit.request import FitRequest
from raymx.fit.splitting import Splitting
from raymx.fit.trainer_state import TrainerState
from raymx.metrics.measures import Meter
from raymx.model import Model
from raymx.mxnet_private import gluon_parameters
from raymx.network.attributes import Variables, is_outside_the_block
from raymx.network.program import Program
from raymx.optim.schedule import is_row_wise
from raymx.optim.spec import RowState
from raymx.plan.layout import Layout
from raymx.plan.rows import derive_seed
from raymx.protocol import Draw
from raymx.state.snapshot import Snapshot, Stored
from raymx.tables.array import TableArray
from raymx.tables.stripes import Stripes


class JobBuilder:
    """Turns the Model, the optimizer and the data into what the members load."""

    def __init__(self, trainer_state: TrainerState, request: FitRequest, feed: Feed) -> None:
        self._state = trainer_state
        self._request = request
        self._feed = feed
        self._told: set[str] = set()
        # Why the run keeps Python state, or "". Once set it stays set: a resumed run would not find state that only
        # the first passes write, and would cut batches that an undisturbed run computes whole.
        self.kept_because = ""
        model = trainer_state.model
        program, values = model._for_training(feed, derive_seed(trainer_state.seed, "initializer"), **self._how)
        self._use(program, trainer_state.snapshot)
        self.optimizer_spec = trainer_state.schedule.optimizer_spec(self.program, trainer_state.seed)
        self._first: Snapshot | None = first_state(
            self.program.layout, values, self.optimizer_spec.row_states, trainer_state.snapshot
        )

    @property
    def _how(self) -> dict[str, bool]:
        state = self._state
        return {"is_for_gpu": state.workers.device == "gpu", "cuts_tables": is_row_wise(state.schedule.optimizer)}

    def take_first(self) -> Snapshot:
        """The state that a run begins with, unless it resumes. Nothing here keeps its memory afterwards."""
        first = self._first
        self._first = None
        assert first
        return first

    def _use(self, program: Program, before: Snapshot | None) -> None:
        model = self._state.model
        attributes = model._net.attributes()
        program = dataclasses.replace(_with_frozen(program, model, before), variables=self.variables())
        self.splitting = Splitting(program, self._feed, self._tell, self.kept_because)
        self.program = self.splitting.program
        state = self.splitting.python_state
        self.kept_because = state.reason if state.is_kept else ""
        self._python_state = attributes.export(state.written) if state.is_kept else b""
        self.settings = Settings(model, self._state.schedule, ignored=() if state.is_kept else state.written)

    def resume_splitting(self, kept_because: str, *, whole_batches: bool) -> None:
        """Cuts batches as the run that is resumed did."""
        whole_batches |= self.splitting.whole_batches
        if kept_because and not self.kept_because:
            self.kept_because = kept_because
            self._use(self.program, None)
        self.splitting.whole_batches = whole_batches

    def variables(self) -> Variables:
        return self._state.model._net.attributes().export_variables(self._state.changed)

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._state.event_bus.note(text)

    def job(self, meter: Meter) -> Job:
        state = self._state
        job = setup.make_job(
            self.program, state.workers, state.store, state.seed, (self.optimizer_spec, meter, self._request)
        )
        return dataclasses.replace(job, split_for=self.splitting.split_for, python_state=self._python_state)

    def rebuild(
        self, current: Callable[[], Model], state: Snapshot, changed: Collection[str], weights: Mapping[str, Any]
    ) -> Snapshot:
        """Follows these settings and weights, and returns `state` with them. `current` gives the model at `state`."""
        trainer_state = self._state
        trainer_state.changed.update(changed)
        trainer_state.schedule.follow_scheduler(optimizer_settings_among(changed))
        values: list[Any] = [state.slots(key)[0] for key in range(len(self.program.layout.tensors))]
        of_network = [name for name in changed if not is_of_optimizer(name)]
        whole_batches = self.splitting.whole_batches
        if not all(map(is_outside_the_block, of_network)):
            seed = derive_seed(trainer_state.seed, "initializer", state.step)
            program, values = current()._net.for_training(self._feed.sample(), seed, **self._how)
            self._use(program, state)
        elif of_network or self.program.keeps_state:
            self._use(trainer_state.model._net.with_present_attributes(self.program), state)
        self.splitting.whole_batches = whole_batches
        setup.check_trainable(self.program)
        self.optimizer_spec = trainer_state.schedule.optimizer_spec(self.program, trainer_state.seed)
        values = [weights.get(tensor.name, value) for tensor, value in zip(self.program.layout.tensors, values)]
        return first_state(self.program.layout, values, self.optimizer_spec.row_states, state)


def _with_frozen(program: Any, model: Model, before: Snapshot | None) -> Program:
    """A Parameter that was trained and is frozen now keeps its optimizer state, as under gluon.Trainer."""
    tensors = list(program.layout.tensors)
    if not program.is_gluon or before is None or len(before.counts) != len(tensors):
        return program
    parameters = {each.name: each for each in model._net.gluon_parameters()}
    frozen = [key for key, each in enumerate(tensors) if each.kind == "fixed" and before.counts[key]]
    for key in frozen:
        is_sparse = gluon_parameters.has_sparse_gradient(parameters[tensors[key].name])
        tensors[key] = dataclasses.replace(tensors[key], kind="sparse" if is_sparse else "dense", is_frozen=True)
    return dataclasses.replace(program, layout=Layout(tensors), as_graph=None) if frozen else program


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
    return _arranged(saved, {key: saved.slots(key) for key in (*saved.arrays, *saved.tables)}, layout, row_states)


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
