"""When a run takes a checkpoint, what of the driver's own state goes into it, and the best one's Model."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from raymx import events
from raymx.checkpoint import migrate, writer
from raymx.checkpoint.format import Contents, array_from_json
from raymx.checkpoint.storage import Storage
from raymx.checkpoint.writer import Pace, Writer
from raymx.coordinator.coordinator import Coordinator
from raymx.coordinator.work import Job
from raymx.errors import CheckpointError
from raymx.fit.job_builder import JobBuilder
from raymx.fit.position import Position
from raymx.fit.request import offered
from raymx.metrics.accumulator import MetricAccumulator
from raymx.model import Model
from raymx.network.program import Program
from raymx.optim.schedule import Schedule
from raymx.runtime.stages import Stage
from raymx.state import nesting
from raymx.state.snapshot import Snapshot


@dataclasses.dataclass
class DriverState:
    """The half of a checkpoint that no server holds."""

    position: Position
    schedule: Schedule
    accumulator: MetricAccumulator
    callbacks: Sequence[Any]
    settings: Mapping[str, Any]
    builder: JobBuilder
    changed: Collection[str]  # See TrainerState.

    def _stateful(self) -> dict[str, Any]:
        keeping = [each for each in self.callbacks if offered(each, "state_dict") and offered(each, "load_state_dict")]
        kinds = [type(each).__name__ for each in keeping]
        return {f"{kind}-{kinds[:at].count(kind)}": each for at, (kind, each) in enumerate(zip(kinds, keeping))}

    def save(self, slices: Sequence[float]) -> dict[str, Any]:
        """A copy that later steps do not change."""
        form, leaves = self.accumulator.save()
        return vars(self.position) | {
            "history": list(self.position.history),
            "updates": self.schedule.updates,
            "chosen_learning_rate": self.schedule.chosen,
            "slices": list(slices),
            "metric": {"form": form, "arrays": leaves},
            "callback_states": {name: _state_of(each) for name, each in self._stateful().items()},
            "settings": self.settings,
            "inputs": self.builder.program.data_forms,
            "splitting": {
                "whole_batches": self.builder.splitting.whole_batches,
                "kept_because": self.builder.kept_because,
                "is_mean": self.schedule.is_loss_a_mean,
            },
            "changes": self.builder.settings.save(self.changed),
            "changed_network": self.builder.program.fingerprint() if self.changed else None,
        }

    def restore(self, run: Mapping[str, Any]) -> list[str]:
        """Returns a note for each thing that could not be restored."""
        self.position = Position.of(run)
        rates = [
            [each["optimizer_params"].get(name) for name in ("learning_rate", "lr_scheduler")]
            for each in (run["settings"], self.settings)
        ]
        self.schedule.move_to(run["updates"], run["chosen_learning_rate"] if rates[0] == rates[1] else None)
        splitting = run["splitting"]
        self.builder.resume_splitting(splitting["kept_because"], whole_batches=splitting["whole_batches"])
        self.schedule.is_loss_a_mean = splitting["is_mean"]
        for name, each in self._stateful().items():
            if saved := run["callback_states"].get(name):
                each.load_state_dict(nesting.rebuild(saved["form"], list(map(array_from_json, saved["arrays"]))))
        leaves = list(map(array_from_json, run["metric"]["arrays"]))
        if not self.accumulator.restore(run["metric"]["form"], leaves) and self.position.nbatch:
            return ["the metric is another, so this epoch's training figures cover its remaining rows only"]
        return []


def _state_of(callback: Any) -> dict[str, Any]:
    form, leaves = nesting.flatten(callback.state_dict())
    if not nesting.is_plain(form):
        raise CheckpointError(
            f"the state_dict() of {type(callback).__name__} cannot be saved. Make it of numbers, strings, arrays, "
            "tuples, lists and dicts."
        )
    return {"form": form, "arrays": leaves}


class Saver:
    """Takes a Trainer's checkpoints between two steps, and hands them to the writer."""

    def __init__(
        self,
        storage: Storage,
        contents: Callable[[], Contents],
        coordinator: Coordinator,
        state: DriverState,
        stage: Stage | None,
        emit: Callable[[events.Event], None],
    ) -> None:
        assert storage.archive
        self._storage = storage
        self._coordinator = coordinator
        self._state = state
        self._stage = stage
        self._describe_contents = contents
        self._contents = contents()
        add = storage.archive.add
        every_s = storage.settings.every_s
        pace = writer.AUTO_PACE if isinstance(every_s, str) else Pace(every_s or math.inf)
        self._writer = Writer(storage, lambda snapshot, run: add(self._contents, snapshot, run), emit, pace)
        self._saved_place = self._place()
        self._submitted_step = coordinator.step
        self._owed = False
        # By step, the driver's half of the recovery snapshots, with the job that it goes with.
        self._at_snapshots: dict[int, tuple[dict[str, Any], Job]] = {}

    def _place(self) -> tuple[int, int]:
        return self._state.position.steps, self._state.position.epoch

    def note_step(self) -> None:
        every_steps = self._storage.settings.every_steps
        self._owed |= bool(every_steps and self._state.position.steps % every_steps == 0)
        self._owed |= self._writer.is_due
        self._keep_up_with_snapshots()
        if self._stage:
            self._offer_to(self._stage)
        self._writer.report()

    def _keep_up_with_snapshots(self) -> None:
        coordinator = self._coordinator
        step = coordinator.step
        if not coordinator.recovery_log.covers(step) or any(each.number < step for each in coordinator.pending):
            return  # The second: async steps were committed out of order.
        self._at_snapshots = {at: run for at, run in self._at_snapshots.items() if coordinator.recovery_log.covers(at)}
        with contextlib.suppress(Exception):  # A callback may have no state to give yet.
            self._at_snapshots[step] = (self._state.save(coordinator.assigner.sizes), coordinator.dispatcher.job)

    def _half_for(self, snapshot: Snapshot) -> dict[str, Any] | None:
        """A callback that changes the job changes the snapshot too."""
        run, job = self._at_snapshots.get(snapshot.step, (None, None))
        return run if job is self._coordinator.dispatcher.job else None

    def _offer_to(self, stage: Stage) -> None:
        log = self._coordinator.recovery_log
        if stage.wants_snapshot(self._coordinator.step):
            log.hurry()
        if run := self._half_for(log.latest):
            stage.offer(log.latest, lambda: self._describe(run), log.blobs)

    def _describe(self, run: Mapping[str, Any]) -> dict[str, Any]:
        """As much of a checkpoint's manifest as a resume compares."""
        tensors = self._state.builder.program.layout.tensors
        listed = [{"name": each.name, "value": {"shape": each.shape, "dtype": each.dtype}} for each in tensors]
        return {"run": run, "tensors": listed}

    def end_stage(self) -> None:
        if self._stage:
            run = self._state.save(self._coordinator.assigner.sizes)
            self._stage.end(self._coordinator.recovery_log.on_driver, self._describe(run))

    def note_epoch(self) -> None:
        """Nobody reads a submitted run's automatic checkpoints, but an iterator may need that of its epoch's start."""
        is_automatic = self._stage is not None and self._stage.has_automatic_folder
        if not is_automatic or self._state.position.data_pass is not None or self._writer.is_due:
            self.save()

    @property
    def is_due(self) -> bool:
        return self._owed

    def save(self) -> None:
        """Training waits only if the checkpoint before is still being written."""
        self._owed = False
        if self._place() == self._saved_place:
            return
        self._coordinator.await_snapshots()
        self._writer.wait(self._coordinator.step)
        self._writer.begin_interval()
        self._saved_place = self._place()
        if self._state.changed:
            self._contents = self._describe_contents()
        run = self._state.save(self._coordinator.assigner.sizes)
        self._coordinator.request_snapshot(lambda snapshot: self._submit(snapshot, run))
        self._writer.report()

    def save_last_snapshot(self) -> None:
        """For a run whose servers are gone for good, as after SIGTERM to every process."""
        snapshot = self._coordinator.recovery_log.on_driver
        if snapshot.step > self._submitted_step and (run := self._half_for(snapshot)):
            self._submit(snapshot, run)

    def _submit(self, snapshot: Snapshot, run: Mapping[str, Any]) -> None:
        self._submitted_step = snapshot.step
        self._writer.submit(snapshot, run)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def best_model(storage: Storage, last: Model, program: Program, emit: Callable[[events.Event], None]) -> Model | None:
    """A Model like `last`, with the values of the best checkpoint. None if no epoch has had the figure yet."""
    found = storage.read_best(partial(migrate.read, maps=bool(program.layout.tables)))
    storage.tell_of_damage(emit)
    if found is None:
        return None
    tensors = program.layout.tensors
    if [tuple(each["value"]["shape"]) for each in found.manifest["tensors"]] != [each.shape for each in tensors]:
        assert storage.archive
        return Model._load_checkpoint(storage.archive.folder, "best", {})  # A callback has changed the layers since.
    own = copy.deepcopy(last) if program.is_gluon else last  # A Block holds its values itself.
    return own._with_values(program, map(found.snapshot.value, range(len(tensors))), last.schema)
