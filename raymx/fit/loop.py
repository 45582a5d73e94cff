"""The epochs of a run. The metrics and callbacks of one step run while the next one computes."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx

from raymx import events
from raymx.coordinator.coordinator import Coordinator
from raymx.coordinator.work import Attempt, Work
from raymx.errors import RaymxError
from raymx.fit.evaluation import Evaluation
from raymx.fit.live_model import LiveModel
from raymx.fit.position import Batches
from raymx.fit.request import FitRequest, offered
from raymx.fit.saving import DriverState, Saver
from raymx.report.event_bus import EventBus
from raymx.runtime.signals import Interrupts
from raymx.runtime.waiter import Abandoned

MOST_SKIPPED_IN_A_ROW = 10


@dataclasses.dataclass(kw_only=True)
class Loop:
    """The loop over a run's epochs and steps."""

    coordinator: Coordinator
    request: FitRequest
    state: DriverState
    batches: Batches
    validation: Callable[[], Evaluation] | None  # With the network as it is by then.
    saver: Saver | None
    event_bus: EventBus
    interrupts: Interrupts
    model: LiveModel
    follow_changes: Callable[[], bool]  # Hands out what callbacks have changed. Returns whether there was anything.
    take_state: Callable[[bytes], None]
    check_figures: Callable[[list[str]], None]
    settings: dict[str, Any]  # For FitStarted.
    is_async: bool
    is_gluon: bool

    def __post_init__(self) -> None:
        self._works: Iterator[Work] = iter(())
        self._next: Work | None = None
        self._skipped = 0
        self._clock = 0.0
        self._callbacks_s = 0.0  # The EventBus's, when `_clock` was read.
        self._learning_rate = self.state.schedule.learning_rate
        self._profiled = {step for each in self.request.callbacks for step in offered(each, "profile_steps") or ()}

    @property
    def is_stopping(self) -> bool:
        return self.event_bus.wants_stop or self.interrupts.received is not None

    def run(self) -> None:
        """Returns when the run is finished, stopped or interrupted, with its last checkpoint asked for."""
        position = self.state.position
        coordinator = self.coordinator
        try:
            coordinator.despite_failures(lambda: None, "starting up")
            started = coordinator.membership.start_event(
                coordinator.step,
                epoch=position.epoch,
                nbatch=position.nbatch,
                num_epoch=self.request.num_epoch,
                steps_per_epoch=self.batches.per_epoch,
                settings=self.settings,
            )
            self.event_bus.emit(started)
            while position.epoch < self.request.num_epoch and not self.is_stopping:
                self._train_epoch()
                if self._next is None and not coordinator.pending and not self.interrupts.received:
                    self._end_epoch()
            self.follow_changes()
        except Abandoned:
            pass
        if self.saver and not (self.is_async and coordinator.pending):
            self.saver.save()
        coordinator.abandon()

    def _train_epoch(self) -> None:
        coordinator = self.coordinator
        self._clock = time.perf_counter()
        self._callbacks_s = self.event_bus.callbacks_s
        self._works = self.interrupts.until_received(self.batches.rest_of_epoch(self.state.position))
        self._next = next(self._works, None)
        self._submit()
        while coordinator.pending and not self._halts():
            self._read_ahead()
            attempt = self._gather()
            if self.event_bus.wants_stop and self._halts():
                break
            if self.follow_changes():  # In a callback of some event since the last step.
                continue
            schedule = self.state.schedule
            self._learning_rate = schedule.learning_rate
            rescale = schedule.rescale(attempt.work.rows, gluon=self.is_gluon)
            coordinator.commit(attempt, self._learning_rate, rescale)
            if attempt.is_finite:
                schedule.count_update()
            self._advance(attempt)
            if attempt.state:
                self.take_state(attempt.state)
            self._submit()
            self._after_step(attempt, rescale)
            if self.saver and self.saver.is_due and not (self.is_async and coordinator.pending):
                if coordinator.pending or self._next:  # The epoch's own checkpoint is about to follow.
                    self.saver.save()
                self._submit()

    def _gather(self) -> Attempt:
        """The next attempt to be complete. It is computed again if a batchify_fn has made shapes that call for that."""
        coordinator = self.coordinator
        while True:
            attempt = coordinator.gather(self._halts)
            if not attempt.shapes or not coordinator.revise(attempt, self.state.builder.splitting.as_learned(attempt)):
                return attempt

    def _halts(self) -> bool:
        """Async steps are committed out of order, so a checkpoint must wait for those that are under way."""
        return self.is_stopping and not (self.is_async and self.saver)

    def _read_ahead(self) -> None:
        self._next = self._next or next(self._works, None)

    def _submit(self) -> None:
        coordinator = self.coordinator
        monitor = self.request.monitor
        room = (
            max(1, len(coordinator.membership.generation.workers))
            if self.is_async and not self.state.builder.program.keeps_state
            else 1
        )
        draining = self.is_async and (self.is_stopping or (self.saver and self.saver.is_due and coordinator.pending))
        while len(coordinator.pending) < room and not draining:
            self._read_ahead()
            if self._next is None:
                return
            number = coordinator.step + len(coordinator.pending)
            monitored = monitor is not None and number % monitor.interval == 0
            work = self._numbered(self._next, number, monitored=monitored, profiled=number + 1 in self._profiled)
            self._next = None
            coordinator.submit(work)

    def _numbered(self, work: Work, number: int, **more: bool) -> Work:
        fields: dict[str, Any] = {"number": number, "whole_batch": self.state.builder.splitting.whole_batches}
        fields.update(more)
        return Work(**(vars(work) | fields))  # dataclasses.replace takes twice as long, in every step.

    def _advance(self, attempt: Attempt) -> None:
        """Directly after the commit, so that no exception can come between the two."""
        position = self.state.position
        position.count_step(attempt.work.rows)
        self.batches.note_step(attempt.work, position)

    def _after_step(self, attempt: Attempt, rescale: float) -> None:
        if self.request.callbacks or self.request.batch_end_callbacks:
            self.model.fetch_if_held()
        self._tell_of_step(attempt, rescale)
        self.follow_changes()
        if self.saver:
            self.saver.note_step()

    def _tell_of_step(self, attempt: Attempt, rescale: float) -> None:
        step = self.coordinator.step
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        callbacks_s = self.event_bus.callbacks_s - self._callbacks_s
        self._callbacks_s += callbacks_s
        position = self.state.position
        nbatch = position.nbatch - 1
        staleness = step - 1 - attempt.step
        self.coordinator.waiter.note_step_time(seconds)
        position.add_costs(seconds, staleness)
        is_heard = bool(self.request.callbacks or self.request.batch_end_callbacks)
        self._count(attempt)
        done = events.StepDone(
            step=step,
            epoch=position.epoch,
            nbatch=nbatch,
            rows=attempt.work.rows,
            workers=len(self.coordinator.membership.generation.workers),
            learning_rate=self._learning_rate,
            seconds=seconds,
            phases=attempt.phases(seconds, callbacks_s),
            spans=attempt.timings(),
            staleness=staleness,
            metrics=self.state.accumulator.step_figures() if is_heard and attempt.is_finite else {},
            gradient_norm=attempt.norm * abs(rescale) if self.request.clip_global_norm else None,
        )
        self.event_bus.emit(done)
        if self.request.batch_end_callbacks:
            param = mx.model.BatchEndParam(
                position.epoch, nbatch, self.state.accumulator, {"step": step, "event": done}
            )
            self.event_bus.call(self.request.batch_end_callbacks, param)

    def _count(self, attempt: Attempt) -> None:
        step = self.coordinator.step
        extras = attempt.extras
        for name, text in extras.monitored:
            logging.info("Batch: %7d %-30s %s", step, name, text)  # As Monitor.toc_print does.
        for member, trace in extras.profiles.items():
            self.event_bus.emit(events.Profiled(step=step, member=member, trace=trace))
        self._skipped = 0 if attempt.is_finite else self._skipped + 1
        if attempt.is_finite:
            assert attempt.recipe
            self.state.accumulator.add(attempt.sums, extras.seen, attempt.scored_rows, attempt.recipe.split)
            return
        self.event_bus.emit(events.StepSkipped(step=step))
        if self._skipped >= MOST_SKIPPED_IN_A_ROW:
            raise RaymxError(
                f"the gradient was not finite in {self._skipped} steps in a row, up to step {step}, so training has "
                f"diverged. Lower the learning rate ({self._learning_rate:g}), scale the data, or set clip_global_norm."
            )

    def _end_epoch(self) -> None:
        position = self.state.position
        began = time.perf_counter()
        figures = self.state.accumulator.totals("train-")
        is_validated = self.validation is not None and (position.epoch + 1) % self.request.eval_every == 0
        if self.validation and is_validated:
            figures |= self.validation().score("val-", self._until_interrupted)
        if is_validated or not self.validation:
            self.check_figures(list(figures))
        if self.is_async:
            figures["staleness"] = position.staleness / max(1, position.nbatch)
        epoch = position.epoch
        rows = position.rows
        seconds = position.seconds + time.perf_counter() - began
        position.history.append({"epoch": epoch, "seconds": seconds, **figures})
        step = self.coordinator.step
        rate = self._learning_rate
        self.event_bus.emit(
            events.EpochDone(step=step, epoch=epoch, seconds=seconds, rows=rows, learning_rate=rate, metrics=figures)
        )
        if self.request.epoch_end_callbacks:
            symbol, arg_params, aux_params = self.model.current()._net.symbol_and_params()
            self.event_bus.call(self.request.epoch_end_callbacks, epoch, symbol, arg_params, aux_params)
        self.follow_changes()
        position.begin_next_epoch()
        self.batches.note_epoch(position)
        self.state.accumulator.clear()
        if self.saver:
            self.saver.note_epoch()

    def _until_interrupted(self, works: Iterator[Work]) -> Iterator[Work]:
        yield from self.interrupts.until_received(works)
        if self.interrupts.received:
            raise Abandoned
