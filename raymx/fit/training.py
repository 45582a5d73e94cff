"""One call of `fit`, from its checks to its last checkpoint."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raymx import events
from raymx.batch import Batch
from raymx.checkpoint.archive import Archive, storage_errors
from raymx.data.feeds import Feed, RowFeed
from raymx.data.streams import Stream
from raymx.engine.metrics import Tally
from raymx.engine.optimizer import Schedule
from raymx.errors import InputError
from raymx.fit import setup
from raymx.fit.evaluation import Evaluation
from raymx.fit.loop import Loop
from raymx.fit.position import Batches, Position
from raymx.fit.request import Request
from raymx.fit.resume import check_resumable
from raymx.fit.saving import DriverState, Saver
from raymx.fit.signals import Interrupts
from raymx.model import Model, require_labels
from raymx.plan.rows import derive_seed
from raymx.report import progress
from raymx.report.audience import Audience
from raymx.report.journal import Journal
from raymx.roles.coordinator import Coordinator
from raymx.roles.crew import Abandoned
from raymx.settings import Checkpoints, Store, Workers
from raymx.snapshot import Snapshot


@dataclass
class Standing:
    """What a Trainer keeps from one `fit` to the next."""

    model: Model
    schedule: Schedule
    workers: Workers
    store: Store
    checkpoints: Checkpoints | None
    seed: int
    verbose: bool
    audience: Audience
    state: Snapshot | None = None  # After the last fit.
    epoch: int = 0
    unused: tuple[Any, list[Batch]] = (None, [])  # A generator, and what a stopped fit had read ahead from it.


class Training:
    """Building one checks its input. Nothing starts until `run`."""

    def __init__(
        self, standing: Standing, request: Request, feed: Feed, eval_data: Any, layout: str, metrics: tuple[Any, Any]
    ) -> None:
        self._standing, self._request, self.feed = standing, request, feed
        model, self.interrupts = standing.model, Interrupts()
        self.program, values = model._prepare(feed, derive_seed(standing.seed, "initializer"), labelled=True)
        setup.check_fit(self.program, feed, request, standing.workers, standing.store)
        self._first = setup.first_state(values, standing.state)
        tally = Tally(metrics[0], self.program)
        recipe = standing.schedule.recipe(self.program, standing.seed)
        self._job = setup.make_job(
            self.program, standing.workers, standing.store, standing.seed, (recipe, tally.meter, request)
        )
        self._current: tuple[int, Model] | None = None
        self.coordinator: Coordinator | None = None
        self.eval_feed = None if eval_data is None else self._open_eval_data(eval_data, layout, values)
        self._eval_tally = Tally(metrics[0] if metrics[1] is None else metrics[1], self.program, copy=True)
        self.figures = [*tally.totals("train-"), *(self._eval_tally.totals("val-") if self.eval_feed else ())]
        setup.check_figure(getattr(standing.checkpoints, "best", None), self.figures, "Checkpoints(best=)")
        for callback in request.callbacks:
            setup.check_figure(getattr(callback, "watches", None), self.figures, type(callback).__name__)
        settings = (
            setup.describe(self.program, feed, standing.schedule, request, standing.seed)
            if standing.checkpoints
            else {}
        )
        self.driver = DriverState(
            Position(int(request.begin_epoch)), standing.schedule, tally, request.callbacks, settings
        )
        self._slices: list[float] | None = None
        self._skip = 0

    def _open_eval_data(self, data: Any, layout: str, values: list[Any]) -> Feed:
        size, model = self.feed.sample().batch_size, self._standing.model
        try:
            feed = model._open(data, None, self.feed.schema, batch_size=size, layout=layout, seed=self._standing.seed)
            setup.check_same_inputs(feed, self.program, "they")
            require_labels(feed, self.program.labels, self.program.loss)
            setup.check_shapes(self.feed.sample(), feed.sample(), self.program, values)
        except InputError as error:
            raise InputError(f"eval_data: {error}") from None
        if isinstance(feed, Stream) and feed.once_only and self._request.num_epoch > self._request.begin_epoch + 1:
            raise InputError(
                "eval_data are read after every epoch, but a generator can be read only once. Pass a list."
            )
        return feed

    def current_model(self) -> Model:
        """The model after the last commit."""
        state = self.coordinator.state() if self.coordinator else self._first
        if self._current is None or self._current[0] != state.step:
            self._current = (state.step, self._model_of(state))
        return self._current[1]

    def _model_of(self, state: Snapshot) -> Model:
        values = (state.value(key) for key in range(len(self.program.layout.tensors)))
        return self._standing.model._with_values(self.program, values, self.feed.schema)

    def run(self, start: Callable[[], Coordinator]) -> None:
        standing, audience = self._standing, self._standing.audience
        with contextlib.ExitStack() as stack:
            stack.callback(audience.listeners.clear)
            audience.listeners[:] = self._request.callbacks
            archive = journal = None
            if standing.checkpoints:
                archive = stack.enter_context(contextlib.closing(Archive(standing.checkpoints)))
                found = archive.resume_point()
                with storage_errors(f"read the events in {archive.folder.shown}"):
                    audience.listeners.insert(0, journal := Journal(archive.folder))
                stack.callback(journal.upload)
                if found:
                    self._resume(archive.folder.show(found.name), found.manifest, found.snapshot)
                del found
            if self.driver.position.epoch >= self._request.num_epoch:
                self._keep(self._first)
                return
            stack.enter_context(self.interrupts.deferred())
            coordinator = start()
            self._train(stack, coordinator, archive, journal)

    def _resume(self, path: str, manifest: dict[str, Any], snapshot: Snapshot) -> None:
        notes = check_resumable(path, manifest, self.driver.settings, self.program.layout.tensors)
        before, rate = self._standing.state, self.driver.schedule.chosen
        notes += self.driver.restore(manifest["run"])
        position, self._slices = self.driver.position, manifest["run"]["slices"]
        is_our_own = before is not None and before.step == snapshot.step
        if not is_our_own:  # Otherwise the weights and the rate may have been set since, and that holds.
            self._first = snapshot
        elif rate is not None:
            self.driver.schedule.learning_rate = rate
        if isinstance(self.feed, Stream):
            self._skip = 0 if self.feed.once_only and is_our_own else position.steps
            if position.nbatch or (self._request.epoch_size and self._skip):
                notes.append(
                    "the batches already used are skipped; that they come in the same order is the iterator's affair"
                )
        finished = position.epoch >= self._request.num_epoch
        resumed = events.Resumed(
            step=snapshot.step, path=path, epoch=position.epoch, finished=finished, notes=tuple(notes)
        )
        self._standing.audience.emit(resumed)

    def _train(
        self, stack: contextlib.ExitStack, coordinator: Coordinator, archive: Archive | None, journal: Journal | None
    ) -> None:
        standing, program, feed = self._standing, self.program, self.feed
        coordinator.load(self._job, self._first)
        stack.callback(coordinator.unload)
        coordinator.dealer.keep(self._slices)
        self.coordinator, self._first = coordinator, Snapshot(0, [])
        source = stack.enter_context(coordinator.sharing(feed)) if isinstance(feed, RowFeed) else None
        saver = None
        if archive and journal:
            contents = setup.contents_of(standing.model, program, feed.schema)
            saver = Saver(archive, contents, coordinator, self.driver, standing.audience.emit, journal.upload)
            stack.callback(saver.close)
        if standing.verbose and progress.is_terminal():
            bar = stack.enter_context(contextlib.closing(progress.ProgressBar(self.driver.tally.totals)))
            standing.audience.listeners.append(bar)
        loop = Loop(
            coordinator=coordinator,
            request=self._request,
            state=self.driver,
            batches=Batches(feed, source, program.inputs, self._request.epoch_size, self._skip),
            validation=Evaluation(stack, coordinator, program, self.eval_feed, self._eval_tally)
            if self.eval_feed
            else None,
            saver=saver,
            audience=standing.audience,
            interrupts=self.interrupts,
            current_model=self.current_model,
            is_async=standing.store.mode == "async",
            is_gluon=program.is_gluon,
        )
        if isinstance(feed, Stream) and feed.once_only:
            feed.put_back(standing.unused[1] if standing.unused[0] is feed.iterable else [])
            stack.callback(lambda: setattr(standing, "unused", (feed.iterable, loop.unused)))
        self._see_through(loop, coordinator, saver)

    def _see_through(self, loop: Loop, coordinator: Coordinator, saver: Saver | None) -> None:
        """However the loop ends, the Trainer is left with the last good weights."""
        emit = self._standing.audience.emit
        try:
            with contextlib.suppress(Abandoned):
                loop.run()
                coordinator.state()
        except BaseException:
            is_hard = self.interrupts.is_hard
            self._keep(coordinator.keeper.latest if is_hard else coordinator.salvage())
            with contextlib.suppress(Exception):
                if saver and not is_hard:
                    saver.flush()
                emit(events.FitEnded(step=coordinator.step, reason="interrupted" if is_hard else "failed"))
            raise
        self._keep(coordinator.keeper.latest)
        if saver:
            saver.flush()
        is_finished = self.driver.position.epoch >= self._request.num_epoch
        reason = "interrupted" if self.interrupts.received else "finished" if is_finished else "stopped"
        emit(events.FitEnded(step=coordinator.step, reason=reason))
        self.interrupts.raise_received()

    def _keep(self, state: Snapshot) -> None:
        standing = self._standing
        standing.model, standing.state, standing.epoch = self._model_of(state), state, self.driver.position.epoch
        if standing.schedule.updates != max(state.counts) and self.coordinator and state.step < self.coordinator.step:
            standing.schedule.move_to(max(state.counts), standing.schedule.chosen)
        self.coordinator, self._first, self._current = None, state, (state.step, standing.model)
