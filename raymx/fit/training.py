"""One call of `fit`, from its checks to its last checkpoint."""

import contextlib
import dataclasses
import signal
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from raymx import events
from raymx.checkpoint import format, migrate
from raymx.checkpoint.archive import Found
from raymx.checkpoint.resume import check_resumable, earlier_fits, moves_rows, other_order
from raymx.checkpoint.storage import Storage
from raymx.coordinator.coordinator import Coordinator
from raymx.coordinator.work import Job
from raymx.data import identity
from raymx.data.feeds import Feed
from raymx.data.source import Schema, classes_of
from raymx.data.streams import Stream
from raymx.errors import ClusterError, InputError, cause_of
from raymx.fit import setup
from raymx.fit.evaluation import Evaluation
from raymx.fit.job_builder import JobBuilder, resumed_state
from raymx.fit.live_model import LiveModel
from raymx.fit.loop import Loop
from raymx.fit.position import Batches, Position, StreamBatches, open_batches
from raymx.fit.request import FitRequest, offered
from raymx.fit.saving import DriverState, Saver, best_model
from raymx.fit.trainer_state import TrainerState
from raymx.metrics.accumulator import MetricAccumulator
from raymx.model import Model
from raymx.network.program import Program
from raymx.network.tables import made_up_values
from raymx.report import progress
from raymx.runtime import submitted
from raymx.runtime.signals import Interrupts
from raymx.runtime.stages import Stage
from raymx.runtime.waiter import Abandoned
from raymx.shipping import digests
from raymx.splitting.checks import is_mean
from raymx.state.snapshot import Snapshot
from raymx.tables.scratch import ScratchError
from raymx.variables import results

Start = Callable[[Job, Snapshot, Callable[[], bool]], Coordinator]


class _Validation(NamedTuple):
    """The held-out data, with the program and the metric that score them."""

    feed: Feed
    program: Program
    accumulator: MetricAccumulator


class Training:
    """One call of `fit`. Building one checks its input. Nothing starts until `run`."""

    def __init__(self, trainer_state: TrainerState, request: FitRequest, stage: Stage | None) -> None:
        self._state = trainer_state
        self._stage = stage
        self._request = request
        self.interrupts = Interrupts()
        self.coordinator: Coordinator | None = None
        self.best: Model | None = None
        self.feed = self._open_train_data(trainer_state.model.schema)
        self._builder = JobBuilder(trainer_state, request, self.feed)
        self._first = self._builder.take_first()
        self._model = LiveModel(
            trainer_state.model, trainer_state.turns, self._latest, is_watched=request.has_callbacks
        )
        self._followed_calls = -1  # The callbacks' runs, when their changes were last looked for.
        self._batches: Batches | None = None
        self._validation = self._open_validation()
        self._is_validation_outdated = False
        setup.check_fit(self.program, self.feed, self.eval_feed, request, trainer_state.workers)
        accumulator = MetricAccumulator(request.eval_metric, self.program, is_training=True)
        self._checkpoints = stage.checkpoints(trainer_state.checkpoints) if stage else trainer_state.checkpoints
        self._use_figures(
            {"train-": accumulator} | ({"val-": self._validation.accumulator} if self._validation else {})
        )
        settings = self._describe() if self._checkpoints else {}
        parts = (accumulator, request.callbacks, settings, self._builder, trainer_state.changed)
        self.driver = DriverState(Position(request.begin_epoch), trainer_state.schedule, *parts)

    @property
    def program(self) -> Program:
        return self._builder.program

    @property
    def _is_for_gpu(self) -> bool:
        return self._state.workers.device == "gpu"

    @property
    def eval_feed(self) -> Feed | None:
        return self._validation.feed if self._validation else None

    def _describe(self) -> dict[str, Any]:
        state = self._state
        program = self.program
        data = self.feed.iterable if isinstance(self.feed, Stream) else self.feed.source
        held_out = identity.describe(self.eval_feed) if self.eval_feed else {}
        return setup.describe(program, self.feed, state.schedule, self._request, state.seed) | {
            "code": digests.of_code(
                [state.model.net, program.loss, program.custom_ops, state.schedule.optimizer, data]
            ),
            "values": self._builder.settings.numbers(but=state.changed),
            "eval_data": " ".join(held_out.values()) or None,
        }

    def _open(self, X: Any, y: Any, schema: Schema | None, **how: Any) -> Feed:
        request = self._request
        how |= {"layout": request.layout, "seed": self._state.seed, "batchify_fn": request.batchify_fn}
        return self._state.model._open(X, y, schema, **how)

    def _open_train_data(self, schema: Schema | None) -> Feed:
        request = self._request
        how = {"batch_size": request.batch_size, "shuffle": request.shuffle, "is_trained": True}
        return self._open(request.train_data, request.y, schema, **how)

    def _open_validation(self) -> _Validation | None:
        request = self._request
        if request.eval_data is None:
            return None
        try:
            feed = self._open(request.eval_data, None, self.feed.schema, batch_size=self.feed.sample().batch_size)
            program = self._validation_program(feed)
            metric = request.eval_metric if request.validation_metric is None else request.validation_metric
            accumulator = MetricAccumulator(metric, program, copy=True)
        except InputError as error:
            raise InputError(f"eval_data: {error}") from None
        validations = request.num_epoch // request.eval_every - request.begin_epoch // request.eval_every
        if isinstance(feed, Stream) and feed.once_only and validations > 1:
            raise InputError(
                "eval_data are read after every epoch, but a generator can be read only once. Pass a list."
            )
        return _Validation(feed, program, accumulator)

    def _validation_program(self, feed: Feed) -> Program:
        try:
            return self.for_scoring(feed)[0]
        except InputError as error:
            own, trained = (dict(zip(each.sample().names, each.sample().shapes(1))) for each in (feed, self.feed))
            if own == trained:
                raise
            raise InputError(f"one row is {own}, but one of the training data is {trained}: {error}") from None

    def for_scoring(self, feed: Feed) -> tuple[Program, list[Any]]:
        """The program that scores these data. Any weights will do to make it: the workers use their own."""
        state = self.coordinator.recovery_log.on_driver if self.coordinator else self._first
        values = {
            tensor.name: made_up_values(tensor) if tensor.is_table else state.value(key)
            for key, tensor in enumerate(self.program.layout.tensors)
        }
        program, weights = self._state.model._for_scoring(feed, values, is_for_gpu=self._is_for_gpu)
        return dataclasses.replace(program, variables=self._builder.variables()), weights

    def _use_figures(self, accumulators: dict[str, MetricAccumulator]) -> None:
        """Checks the names of the figures that steer the run, and tells their watchers which way is better."""
        if all(accumulator.knows_its_names for accumulator in accumulators.values()):
            self._check_figures(
                [name for prefix, accumulator in accumulators.items() for name in accumulator.totals(prefix)]
            )
        directions = {
            name: is_up
            for prefix, accumulator in accumulators.items()
            for name, is_up in accumulator.directions(prefix).items()
        }
        for callback in self._request.callbacks:
            if (use := offered(callback, "use_direction")) and (name := offered(callback, "watches")) in directions:
                use(directions[name])
        if (settings := self._checkpoints) and settings.mode == "auto" and settings.best in directions:
            self._checkpoints = dataclasses.replace(settings, mode="max" if directions[settings.best] else "min")

    def _check_figures(self, figures: list[str]) -> None:
        setup.check_figure(getattr(self._checkpoints, "best", None), figures, "Checkpoints(best=)")
        for callback in self._request.callbacks:
            setup.check_figure(offered(callback, "watches"), figures, type(callback).__name__)

    def current_model(self) -> Model:
        """The model after the last commit."""
        return self._model.current()

    def _latest(self) -> tuple[Program, Snapshot, Schema]:
        return self.program, self.coordinator.snapshot() if self.coordinator else self._first, self.feed.schema

    def _follow_changes(self) -> bool:
        """Has the run go on with whatever its callbacks have changed. Returns whether they have."""
        calls = self._state.event_bus.calls
        if not self._request.has_callbacks or calls == self._followed_calls:
            return False
        self._followed_calls = calls
        changed = self._builder.settings.take_changes()
        weights = self._model.take_changed_weights(self.program)
        if changed or weights:
            self._rebuild(changed, weights)
        return bool(changed or weights)

    def _rebuild(self, changed: Collection[str], weights: Mapping[str, Any]) -> None:
        builder = self._builder
        coordinator = self.coordinator
        if coordinator:
            coordinator.await_snapshots()
        state = builder.rebuild(self._model.current, self._latest()[1], changed, weights)
        self._model.outdate()
        self._is_validation_outdated = True
        if coordinator:
            coordinator.change_job(builder.job(self.driver.accumulator.meter), state)
        else:
            self._first = state

    def _take_python_state(self, state: bytes) -> None:
        self._state.changed.update(self._builder.settings.take_state(state))
        self._is_validation_outdated = True

    def _up_to_date(self, validation: Evaluation) -> Evaluation:
        if self._is_validation_outdated and self._validation:
            validation.use(self.for_scoring(self._validation.feed)[0])
        self._is_validation_outdated = False
        return validation

    def run(self, start: Start) -> None:
        event_bus = self._state.event_bus
        self._follow_changes()  # Of the callbacks' `begin`.
        with contextlib.ExitStack() as stack:
            stack.enter_context(event_bus.listening(self._request.callbacks))
            stack.enter_context(self._model.fetching_on_use())
            if isinstance(self.feed, Stream):
                stack.callback(self.feed.end_training)
            storage = Storage(self._checkpoints, self._report_wait) if self._checkpoints else None
            if storage:
                stack.callback(lambda: storage.close(waits=not self.interrupts.is_hard))
                self._open_storage(storage)
            has_ended = self._stage is not None and self._stage.ended_at == self._first.step
            if self.driver.position.epoch >= self._request.num_epoch or has_ended:
                self._keep(self._first)
            else:
                self._start_and_train(stack, start, storage)
            if storage and storage.settings.best:
                self.best = best_model(storage, self._state.model, self.program, event_bus.emit)

    def _start_and_train(self, stack: contextlib.ExitStack, start: Start, storage: Storage | None) -> None:
        event_bus = self._state.event_bus
        self._find_out_if_loss_is_mean()
        stack.enter_context(self.interrupts.deferred())
        job = self._builder.job(self.driver.accumulator.meter)
        coordinator = start(job, self._first, lambda: event_bus.wants_stop or bool(self.interrupts.received))
        stack.callback(coordinator.close)
        stack.enter_context(submitted.following(coordinator.membership, lambda: coordinator.step, self._state.resize))
        self._train(stack, coordinator, storage)

    def _find_out_if_loss_is_mean(self) -> None:
        schedule = self._state.schedule
        if schedule.is_loss_a_mean is None and schedule.divides_by_rows(gluon=self.program.is_gluon):
            schedule.is_loss_a_mean = is_mean(self.program)
            if schedule.is_loss_a_mean:
                self._state.event_bus.note("the loss is a mean already, so its gradient is not divided by the rows")

    def _report_wait(self, what: str, seconds: float) -> None:
        step = self.coordinator.step if self.coordinator else self._first.step
        self._state.event_bus.emit(events.Waiting(step=step, what=what, seconds=seconds))

    def _open_storage(self, storage: Storage) -> None:
        read = partial(migrate.read, maps=bool(self.program.layout.tables))
        found = storage.open(read)
        found = self._stage.newer_than(found) if self._stage else found
        assert storage.archive and storage.journal
        self._state.event_bus.add_listener(storage.journal, is_first=True)
        storage.tell_of_damage(self._state.event_bus.emit)
        while found:
            path = storage.show(found)
            notes = self._check_resumable(path, found)
            if self._can_data_follow(path, Position.of(found.manifest["run"]), notes):
                self._resume(path, found.manifest["run"], found.snapshot, notes)
                return
            found = storage.go_back_to_epoch_start(found, read)
            storage.tell_of_damage(self._state.event_bus.emit)
            self._batches = None
            self._state.event_bus.note(f"the data cannot give the order of {path} again, so that epoch is done anew")

    def _check_resumable(self, path: str, found: Found) -> list[str]:
        """Returns what has changed."""
        saved = found.manifest["run"]["settings"]
        self._keep_classes(tuple(saved.get("classes", ())))
        schedule = self._state.schedule
        schedule.normalize_by = schedule.normalize_by or saved.get("normalize_by")
        kept = {"normalize_by": schedule.normalize_by}
        # The run, or an earlier fit of this Trainer, may have changed the layers from what they first were.
        if self._state.changed or self.driver.settings["network"] == found.manifest["run"]["changed_network"]:
            kept["network"] = saved["network"]
        settings = {**self.driver.settings, **kept}
        settings["earlier_fits"] = earlier_fits(saved, settings)
        self.driver = dataclasses.replace(self.driver, settings=settings)
        assert self._checkpoints
        notes = check_resumable(
            path,
            found.manifest,
            settings,
            self.program.layout.tensors,
            allows_changes=self._checkpoints.allow_changes,
            is_own=self._state.snapshot is not None and self._state.snapshot.step >= found.snapshot.step,
        )
        run = found.manifest["run"]
        if moves_rows(saved, settings) and run["epoch"] < self._request.num_epoch:
            run |= {"nbatch": 0, "rows": 0, "data_pass": 0, "pass_batches": 0, "pass_random_state": None}
            notes.append("so this epoch begins with its first batch")
        return notes

    def _can_data_follow(self, path: str, position: Position, notes: list[str]) -> bool:
        """Whether an iterator gives again the batches that were trained on. It is left just after them."""
        feed = self.feed
        epoch_size = self._request.epoch_size
        if not isinstance(feed, Stream) or position.epoch >= self._request.num_epoch or feed.used:
            return True
        self._batches = open_batches(feed, self.program.inputs, epoch_size, position)
        assert isinstance(self._batches, StreamBatches)
        if self._batches.skip_used():
            return True
        if not position.nbatch:
            self._batches.begin_another_pass(position)
            notes.append("the data cannot give their order again, so they begin anew with this epoch")
            return True
        if feed.once_only and not epoch_size:
            raise other_order(path, "a generator cannot be read again")
        return False

    def _resume(self, path: str, run: dict[str, Any], snapshot: Snapshot, notes: list[str]) -> None:
        trainer_state = self._state
        rate = self.driver.schedule.chosen
        notes += self.driver.restore(run)
        if not self.driver.position.nbatch:
            self.driver.accumulator.clear()
        trainer_state.assigner.keep(run["slices"])
        own_step = trainer_state.snapshot.step if trainer_state.snapshot else -1
        is_generator_past = isinstance(self.feed, Stream) and self.feed.used > self.driver.position.steps
        if is_generator_past and own_step > snapshot.step:  # The batches since the checkpoint cannot be read again.
            assert trainer_state.snapshot and trainer_state.position
            self.driver = dataclasses.replace(self.driver, position=trainer_state.position)
            self.driver.schedule.move_to(max(trainer_state.snapshot.counts), rate)
            notes.append(f"this Trainer and its generator are at step {own_step} already, and go on from there")
        elif own_step != snapshot.step:
            self._first = resumed_state(self.program.layout, self._builder.optimizer_spec.row_states, snapshot)
            self._model.outdate()
            self._restore_changes(run["changes"], path)
        elif rate is not None:  # The weights and the rate may have been set since, and that holds.
            self.driver.schedule.learning_rate = rate
        position = self.driver.position
        if isinstance(self.feed, Stream) and (position.nbatch or (self._request.epoch_size and position.steps)):
            notes.append("the batches already used are skipped")
        finished = position.epoch >= self._request.num_epoch
        resumed = events.Resumed(
            step=snapshot.step, path=path, epoch=position.epoch, finished=finished, notes=tuple(notes)
        )
        self._state.event_bus.emit(resumed)

    def _restore_changes(self, saved: Mapping[str, Any], path: str) -> None:
        """What the callbacks and the passes had changed before the checkpoint."""
        if saved:
            settings = self._builder.settings
            settings.restore(saved, path)
            self._state.changed.update(saved)
            self._rebuild(settings.take_changes(), {})

    def _keep_classes(self, saved: tuple[str, ...]) -> None:
        """Release 0.1.0 made a class for each kind of space in a label. A run that it began keeps them."""
        if saved and saved != self.feed.schema.classes and classes_of(saved) == self.feed.schema.classes:
            self.feed = self._open_train_data(dataclasses.replace(self.feed.schema, classes=saved))
            self._validation = self._open_validation()
            self.driver = dataclasses.replace(self.driver, settings=self._describe())

    def _train(self, stack: contextlib.ExitStack, coordinator: Coordinator, storage: Storage | None) -> None:
        trainer_state = self._state
        feed = self.feed
        self.coordinator = coordinator
        self._first = Snapshot(0, [])
        batches = self._batches or open_batches(
            feed, self.program.inputs, self._request.epoch_size, self.driver.position
        )
        batches.share(stack, coordinator)
        saver = None
        if storage:
            saver = Saver(storage, self._contents, coordinator, self.driver, self._stage, trainer_state.event_bus.emit)
            stack.callback(saver.close)
        if trainer_state.verbose and progress.is_terminal():
            bar = stack.enter_context(contextlib.closing(progress.ProgressBar(self.driver.accumulator.totals)))
            trainer_state.event_bus.add_listener(bar)
        validation = None
        if held_out := self._validation:
            evaluation = Evaluation(stack, coordinator, held_out.program, held_out.feed, held_out.accumulator)
            validation = partial(self._up_to_date, evaluation)
        loop = Loop(
            coordinator=coordinator,
            request=self._request,
            state=self.driver,
            batches=batches,
            validation=validation,
            saver=saver,
            event_bus=trainer_state.event_bus,
            interrupts=self.interrupts,
            model=self._model,
            follow_changes=self._follow_changes,
            take_state=self._take_python_state,
            check_figures=self._check_figures,
            settings=self._shown_settings(),
            is_async=trainer_state.store.mode == "async",
            is_gluon=self.program.is_gluon,
        )
        self._train_to_the_end(loop, coordinator, saver)

    def _shown_settings(self) -> dict[str, Any]:
        state = self._state
        request = self._request
        shown = {"optimizer": type(state.schedule.optimizer).__name__.lower(), **state.schedule.settings}
        shown |= {"batch_size": int(self.feed.sample().batch_size), "num_epoch": request.num_epoch, "seed": state.seed}
        shown |= {"clip_global_norm": request.clip_global_norm, "workers": state.workers.count}
        shown |= {"device": state.workers.device, "mode": state.store.mode, "replicas": state.store.replicas}
        if self._checkpoints and self._checkpoints.best:
            shown |= {"best": self._checkpoints.best, "best_mode": self._checkpoints.mode}
        return {name: value for name, value in shown.items() if value is not None}

    def _contents(self) -> format.Contents:
        return setup.contents_of(self._state.model, self.program, self.feed.schema)

    def _train_to_the_end(self, loop: Loop, coordinator: Coordinator, saver: Saver | None) -> None:
        """However the loop ends, the Trainer is left with the last good weights."""
        emit = self._state.event_bus.emit
        try:
            self._run_loop(loop, coordinator, saver)
        except BaseException as error:
            is_hard = self.interrupts.is_hard
            try:
                self._keep(coordinator.recovery_log.on_driver if is_hard else coordinator.salvage())
            finally:
                with contextlib.suppress(Exception):
                    if saver and not is_hard:
                        saver.flush()
                    reason = "interrupted" if is_hard else "failed"
                    emit(events.FitEnded(step=coordinator.step, reason=reason, cause=cause_of(error)))
            raise
        try:
            self._keep(coordinator.recovery_log.on_driver)
        finally:  # The Model's copy of a table may not fit where the checkpoint does.
            if saver:
                saver.flush()
        if self.interrupts.received:
            ending = {"reason": "interrupted", "cause": f"it got {signal.Signals(self.interrupts.received).name}"}
        elif self.driver.position.epoch >= self._request.num_epoch:
            ending = {"reason": "finished"}
        else:
            ending = {"reason": "stopped", "cause": self._state.event_bus.stop_cause}
        if saver and not self.interrupts.received and coordinator.recovery_log.on_driver.step == coordinator.step:
            saver.end_stage()
            self._note_result()
        emit(events.FitEnded(step=coordinator.step, reason=ending["reason"], cause=ending.get("cause", "")))
        self.interrupts.raise_received()

    def _note_result(self) -> None:
        """For `raymx check`, since the script may keep its Model in no variable."""
        if self._stage and (run := submitted.current()) and run.orders.results:
            results.write(run.orders.results, f"fit {run.stages}", {"model": self._state.model})

    def _run_loop(self, loop: Loop, coordinator: Coordinator, saver: Saver | None) -> None:
        try:
            loop.run()
            coordinator.snapshot()
        except ScratchError:
            if saver:
                saver.save_last_snapshot()
            raise
        except (Abandoned, ClusterError) as error:
            coordinator.salvage()
            if saver:
                saver.save_last_snapshot()
            if isinstance(error, ClusterError) and not self.interrupts.received:  # The signal may have ended Ray too.
                raise

    def _keep(self, state: Snapshot) -> None:
        trainer_state = self._state
        if self.coordinator and self.program.keeps_state:  # The Block may have that of a later step.
            self._take_python_state(self.coordinator.state_after(state.step))
        trainer_state.keep(self._model.of(self.program, state, self.feed.schema), state, self.driver.position)
        if (
            trainer_state.schedule.updates != max(state.counts)
            and self.coordinator
            and state.step < self.coordinator.step
        ):
            trainer_state.schedule.move_to(max(state.counts), trainer_state.schedule.chosen)
        self.coordinator = None
        self._first = state
