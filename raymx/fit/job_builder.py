"""Makes a fit's Job, and makes it anew when a callback or a checkpoint has changed what it was made from."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from raymx.data.feeds import Feed
from raymx.fit import setup
from raymx.fit.changes import Settings, is_of_optimizer, optimizer_settings_among
from raymx.fit.first_state import first_state
from raymx.fit.request import FitRequest
from raymx.fit.splitting import Splitting
from raymx.fit.trainer_state import TrainerState
from raymx.metrics.measures import Meter
from raymx.model import Model
from raymx.mxnet_private import internals
from raymx.network.attributes import Variables, is_outside_the_block
from raymx.network.program import Program
from raymx.optim.schedule import is_row_wise
from raymx.plan.layout import Layout
from raymx.plan.rows import derive_seed
from raymx.runtime.job import Job
from raymx.snapshot import Snapshot


class JobBuilder:
    def __init__(self, trainer_state: TrainerState, request: FitRequest, feed: Feed) -> None:
        self._state = trainer_state
        self._request = request
        self._feed = feed
        self._told: set[str] = set()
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
        self.splitting = Splitting(program, self._feed, self._tell)
        self.program = self.splitting.program
        state = self.splitting.python_state
        self._python_state = attributes.export(state.written) if state.is_kept else b""
        self.settings = Settings(model, self._state.schedule, ignored=() if state.is_kept else state.written)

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
        is_sparse = internals.has_sparse_gradient(parameters[tensors[key].name])
        tensors[key] = dataclasses.replace(tensors[key], kind="sparse" if is_sparse else "dense", is_frozen=True)
    return dataclasses.replace(program, layout=Layout(tensors), as_graph=None) if frozen else program
