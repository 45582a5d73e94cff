"""The Trainer: the way in for a model whose training loop raymx runs."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from raymx import events
from raymx.cluster.local import LocalFleet
from raymx.coordinator.coordinator import Coordinator
from raymx.coordinator.work import Job
from raymx.data.feeds import Feed
from raymx.data.ray_data import RayDataStream, ending_passes, is_ray_dataset
from raymx.errors import InputError, RaymxError
from raymx.fit import setup
from raymx.fit.evaluation import Evaluation
from raymx.fit.job_builder import check_tables_fit, first_state
from raymx.fit.request import FitRequest, offered
from raymx.fit.trainer_state import TrainerState
from raymx.fit.training import Training
from raymx.metrics.accumulator import MetricAccumulator
from raymx.model import Model
from raymx.network.program import Program
from raymx.optim.schedule import Schedule
from raymx.runtime import submitted
from raymx.runtime.members import Fleet, Generation, Member
from raymx.runtime.membership import Membership
from raymx.runtime.stages import Stage, next_stage
from raymx.settings import (
    STORE_MODES,
    Checkpoints,
    Store,
    Workers,
    callback_list,
    check_choice,
    check_count,
    check_positive,
    with_count,
)
from raymx.shipping import sources
from raymx.state.snapshot import Snapshot

Callbacks = Callable[..., Any] | Sequence[Callable[..., Any]] | None
# Ray forks as it starts, and a fork restarts MXNet's engine. An operator that another thread queues just then is lost.
_setting_up = threading.RLock()


@dataclass(frozen=True)
class Result:
    """What `fit` returns.

    Args:
        model: The model after the last step.
        steps: The run's steps, with those before a resume.
        events: All events but `StepDone`.
        history: A dict of figures for each epoch.
        best: The model of the best epoch. None without `Checkpoints(best=)`.
    """

    model: Model
    steps: int
    events: list[events.Event]
    history: list[dict[str, Any]]
    best: Model | None = None


@dataclass(frozen=True)
class MemberStatus:
    """A worker or a server, as `status` shows it."""

    name: str
    pid: int
    node_id: str
    rows: int  # A worker's, in the last step that was sent out.


@dataclass(frozen=True)
class Status:
    """Where a Trainer stands.

    Args:
        step, epoch: How many are complete.
        workers, servers: Each has `name`, `pid`, `node_id` and the `rows` of its last step.
    """

    step: int
    epoch: int
    workers: list[MemberStatus]
    servers: list[MemberStatus]


class Trainer:
    """Trains a Model on workers and parameter servers.

    Args:
        model: A Model, or a network for one.
        optimizer: A name or an instance. It is treated as Module treats it for a Symbol, and as `gluon.Trainer` does
            for a Block.
        optimizer_params: The settings of an optimizer that is given by name.
        workers: A number, `(min, max)`, or `Workers`. By default one for each device, also as the cluster grows.
        kvstore: `"dist_async"`, a `Store`, or any other of MXNet's names, which all mean synchronous training.
        checkpoint: A folder, a URI, or `Checkpoints`.
        seed: For the first weights, the order of the rows, and Dropout.
        local_mode: Run everything in this process, without Ray.
        verbose: Log progress through the logger `raymx`. Otherwise it is logged at DEBUG.
        normalize_by: What you would pass to `gluon.Trainer.step`. By default the rows of the batch, or 1 if the loss is
            a mean already.
    """

    def __init__(
        self,
        model: Any,
        *,
        optimizer: Any = "sgd",
        optimizer_params: Mapping[str, Any] | None = None,
        workers: int | tuple[int, int] | Workers | None = None,
        kvstore: str | Store | None = None,
        checkpoint: str | os.PathLike[str] | Checkpoints | None = None,
        seed: int = 0,
        local_mode: bool | LocalFleet = False,
        verbose: bool = True,
        normalize_by: float | None = None,
    ) -> None:
        if normalize_by is not None:
            check_positive("normalize_by", normalize_by)
        check_count("seed", seed, 0)
        if not isinstance(kvstore, Store):
            check_choice("kvstore", "local" if kvstore is None else kvstore, list(STORE_MODES))
            kvstore = Store(STORE_MODES[kvstore or "local"])
        model = model if isinstance(model, Model) else Model(model)
        sources.of_user_modules()  # Reads them now, before anyone edits them for the next experiment.
        self._state = TrainerState(
            model,
            Schedule(optimizer, optimizer_params, None if normalize_by is None else float(normalize_by)),
            workers if isinstance(workers, Workers) else Workers(workers),
            kvstore,
            checkpoint if checkpoint is None or isinstance(checkpoint, Checkpoints) else Checkpoints(checkpoint),
            int(seed),
            verbose,
        )
        self._turns = self._state.turns
        self._assigner = self._state.assigner
        self._one_fit = threading.Lock()
        self._local_mode = local_mode
        self._membership: Membership | None = None  # While the actors are up.
        self._closer: weakref.finalize | None = None
        self._training: Training | None = None
        self._is_closing = False

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def model(self) -> Model:
        """The model after the last step, also after an error. While the run waits for workers, it may be of an earlier
        step.
        """
        with self._turns.taken():
            return self._training.current_model() if self._training else self._state.model

    @property
    def learning_rate(self) -> float:
        """The next step's learning rate. Setting it replaces any scheduler."""
        return self._state.schedule.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._state.schedule.learning_rate = rate

    def fit(
        self,
        train_data: Any,
        y: Any = None,
        *,
        num_epoch: int = 10,
        begin_epoch: int = 0,
        batch_size: int = 128,
        shuffle: bool = True,
        layout: str = "auto",
        epoch_size: int | None = None,
        eval_data: Any = None,
        eval_metric: Any = None,
        validation_metric: Any = None,
        clip_global_norm: float | None = None,
        monitor: Any = None,
        batch_end_callback: Callbacks = None,
        epoch_end_callback: Callbacks = None,
        callbacks: Callbacks = (),
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        eval_every: int = 1,
    ) -> Result:
        """Train, going on from the checkpoint if there is one. A second call keeps the optimizer's state.

        Args:
            train_data: Arrays, a Dataset, an iterator of batches, a Ray Dataset, or what `raymx.data` reads.
            y: The labels of arrays.
            num_epoch: The epoch to end at.
            begin_epoch: The epoch to begin at, unless a checkpoint says. It does not advance a scheduler.
            batch_size: Rows in a step, over all workers together. An iterator brings its own.
            shuffle: Give the rows a new order in each epoch. An iterator keeps its own.
            layout: `"rowmajor"` if an array's first axis has the rows, and `"colmajor"` if its last. `"auto"` compares
                its shape with that of `y`.
            epoch_size: Make an epoch this many batches, in place of one pass over the data.
            eval_data: Data to score after each epoch. It may be a pair `(X, y)`.
            eval_metric: MXNet's metrics or their names. By default accuracy and cross-entropy for a classifier, RMSE
                for a regression, and otherwise the loss.
            validation_metric: Metrics for `eval_data`, if they differ.
            clip_global_norm: The largest norm of the whole gradient, after `rescale_grad`.
            monitor: An `mx.monitor.Monitor`, for a Symbol. It sees the first slice of the batch.
            batch_end_callback, epoch_end_callback: As in Module. The second runs after validation.
            callbacks: Functions that get every event. Any callback stops the run by returning `False`.
            batchify_fn: Gluon's, for a Dataset. If it pads, each slice is padded as the whole batch would be.
            eval_every: Score `eval_data` only after every so many epochs.
        """
        request = FitRequest(
            train_data=train_data,
            y=y,
            batch_size=batch_size,
            layout=layout,
            batchify_fn=batchify_fn,
            eval_data=eval_data,
            eval_every=eval_every,
            eval_metric=eval_metric,
            validation_metric=validation_metric,
            num_epoch=num_epoch,
            begin_epoch=begin_epoch,
            epoch_size=epoch_size,
            shuffle=shuffle,
            clip_global_norm=clip_global_norm,
            monitor=monitor,
            batch_end_callbacks=callback_list("batch_end_callback", batch_end_callback),
            epoch_end_callbacks=callback_list("epoch_end_callback", epoch_end_callback),
            callbacks=callback_list("callbacks", callbacks),
        )
        if not self._one_fit.acquire(blocking=False):
            raise RaymxError(
                "fit was called from a callback of fit, or from a second thread. Call it after the first has returned."
            )
        try:
            with self._turns.taken(for_fit=True), next_stage() as stage:
                return self._fit(request, stage)
        finally:
            self._one_fit.release()

    @ending_passes()
    def _fit(self, request: FitRequest, stage: Stage | None) -> Result:
        trainer_state = self._state
        if (count := submitted.resized(trainer_state.workers).count) != trainer_state.workers.count:
            self.resize(count)
        event_bus = trainer_state.event_bus
        with _setting_up:
            training = Training(trainer_state, request, stage)
        self._training = training
        event_bus.begin_fit()
        try:
            for callback in request.callbacks:
                if callable(begin := offered(callback, "begin")):
                    begin(self)
            training.run(partial(self._start_job, [training.feed, training.eval_feed]))
        finally:
            self._training = None
            if training.interrupts.is_hard or self._is_closing:  # An interrupt may have cut a message in two.
                self.close()
        position = training.driver.position
        return Result(trainer_state.model, position.steps, event_bus.events, position.history, training.best)

    @ending_passes()
    def score(
        self, X: Any, y: Any = None, *, eval_metric: Any = None, batch_size: int = 128, layout: str = "auto"
    ) -> dict[str, float]:
        """Score data on the workers.

        Args:
            X, y, eval_metric, batch_size, layout: As in `fit`.
        """
        with self._turns.taken():
            training = self._training
            model = self._state.model
            feed = model._open(
                X, y, training.feed.schema if training else model.schema, batch_size=batch_size, layout=layout
            )
            program, values = (
                training.for_scoring(feed) if training else model._for_scoring(feed, is_for_gpu=self._is_for_gpu)
            )
            with self._evaluation(
                program, values, feed, MetricAccumulator(eval_metric, program, copy=True)
            ) as evaluation:
                return evaluation.score()

    @ending_passes()
    def predict(self, X: Any, *, batch_size: int = 128, layout: str = "auto", raw: bool = False) -> Any:
        """Predict on the workers.

        Args:
            X, batch_size, layout, raw: As in `Model.predict`.
        """
        with self._turns.taken():
            model = self.model
            feed, program, values = model._for_prediction(X, batch_size, layout, is_for_gpu=self._is_for_gpu)
            with self._evaluation(program, values, feed, None) as evaluation:
                return model._predictions(program, *evaluation.predict(), raw)

    @ending_passes()
    def predict_dataset(self, dataset: Any, *, batch_size: int = 128, raw: bool = False) -> Any:
        """A Ray Dataset with a further column for each output, computed as it is read.

        Args:
            dataset: A Ray Dataset.
            batch_size, raw: As in `Model.predict`.
        """
        if not is_ray_dataset(dataset):
            raise InputError(f"predict_dataset takes a ray.data.Dataset, not a {type(dataset).__name__}. Use predict.")
        from raymx.cluster import predictions

        with self._turns.taken():
            if not self._training:
                self._make_room_for_ray_data(needs_gpus=self._is_for_gpu)
            model = self.model
            workers = self._state.workers
            feed, program, values = model._for_prediction(dataset, batch_size, "auto", is_for_gpu=self._is_for_gpu)
            assert isinstance(feed, RayDataStream)
            reader = dataclasses.replace(feed.reader, inputs=program.inputs)
            classes = None if raw else model.classes
            job = predictions.PredictionJob(program, values, setup.device_of(workers), reader, batch_size, classes)
            return predictions.with_predictions(feed, job, workers)

    @property
    def _is_for_gpu(self) -> bool:
        return self._state.workers.device == "gpu"

    @contextlib.contextmanager
    def _evaluation(
        self, program: Program, values: list[Any], feed: Feed, accumulator: MetricAccumulator | None
    ) -> Iterator[Evaluation]:
        trainer_state = self._state
        with contextlib.ExitStack() as stack:
            if self._training:
                coordinator = self._training.coordinator
                if not coordinator or coordinator.waiter.is_reporting:
                    raise RaymxError("the workers are not training just now. Use trainer.model.score or .predict here.")
            else:
                job = setup.make_job(program, trainer_state.workers, trainer_state.store, trainer_state.seed, None)
                coordinator = self._start_job([feed], job, first_state(program.layout, values, {}))
                stack.callback(coordinator.close)
            yield Evaluation(stack, coordinator, program, feed, accumulator)

    def resize(self, count: int | tuple[int, int] | None) -> None:
        """Change the number of workers from the next step on.

        Args:
            count: As in `Workers`. For a number, that step waits until they are there.
        """
        with self._turns.taken():
            resized = with_count(self._state.workers, count)
            if self._membership:
                self._membership.fleet.check_room(resized.least)
                self._membership.resize(resized)
            self._state.resize(resized)

    def stop(self) -> None:
        """Make `fit` return without another step."""
        self._state.event_bus.stop()

    def status(self) -> Status:
        """The step, the epoch, and the workers and servers."""
        training = self._training
        membership = self._membership
        latest = (training and training.coordinator) or self._state.snapshot
        position = training.driver.position if training else self._state.position
        generation = membership.generation if membership else Generation()

        def describe(members: Sequence[Member]) -> list[MemberStatus]:
            alive = [each for each in members if membership and membership.is_alive(each)]
            return [
                MemberStatus(each.name, each.pid, each.node_id, self._assigner.rows.get(each.name, 0)) for each in alive
            ]

        step = latest.step if latest else 0
        return Status(
            step, position.epoch if position else 0, describe(generation.workers), describe(generation.servers)
        )

    def close(self) -> None:
        """End the workers and servers, as leaving a `with` block does. A later `fit` starts them again."""
        self._is_closing = self._training is not None
        if self._is_closing:
            self.stop()
        elif self._closer:
            with self._turns.taken():
                self._end_actors()

    def _end_actors(self) -> None:
        self._membership = None
        if self._closer:
            self._closer()

    def _make_room_for_ray_data(self, *, needs_gpus: bool = False) -> None:
        """Ends the workers if they have reserved what its tasks need. The next job starts others."""
        if self._membership and (needs_gpus or not getattr(self._membership.fleet, "leaves_cpus", True)):
            self._end_actors()

    def _start_job(
        self, feeds: Sequence[Feed | None], job: Job, first: Snapshot, gives_up: Callable[[], bool] = lambda: False
    ) -> Coordinator:
        if first.tables and self._is_on_one_machine:
            check_tables_fit(job.server.layout, first, self._state.store.replicas)
        leave_cpus = any(isinstance(feed, RayDataStream) for feed in feeds)
        if leave_cpus:
            self._make_room_for_ray_data()
        if self._membership is None:
            fleet = self._open_fleet(leave_cpus)
            self._closer = weakref.finalize(self, fleet.close)
            workers = self._state.workers
            # The workers of a first step fix the slices, unless their number is given.
            has_started = submitted.is_restart() and (first.step > 0 or isinstance(workers.count, int))
            try:
                fleet.check_room(1 if has_started else workers.least)
            except BaseException:
                self._closer()
                raise
            self._membership = Membership(fleet, workers, self._state.store, has_started=has_started)
        return Coordinator(self._membership, self._assigner, self._state.event_bus.emit, job, first, gives_up)

    @property
    def _is_on_one_machine(self) -> bool:
        if self._local_mode:
            return True
        from raymx.cluster.connection import Connection

        return Connection.would_be_private()

    def _open_fleet(self, leave_cpus: bool) -> Fleet:
        if isinstance(self._local_mode, LocalFleet):  # As the fault simulation passes.
            return self._local_mode
        if self._local_mode:
            return LocalFleet()
        from raymx.cluster.ray_fleet import RayFleet

        state = self._state
        with _setting_up:
            return RayFleet(state.workers, state.store, verbose=state.verbose, leave_cpus=leave_cpus)
