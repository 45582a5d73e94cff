"""Scores and predictions, over the workers. They use the weights after the last commit, and change none."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator

from raymx import protocol as m
from raymx.coordinator.coordinator import Coordinator
from raymx.coordinator.dispatcher import OrderHeader
from raymx.coordinator.shared_rows import sharing_blocks
from raymx.coordinator.work import Attempt, Work
from raymx.data.feeds import Feed, RowFeed, checked_batches
from raymx.data.ray_data import RayDataStream
from raymx.metrics.accumulator import MetricAccumulator, Seen
from raymx.network.program import Program
from raymx.plan.rows import derive_seed
from raymx.protocol import RowRule
from raymx.runtime.jobs import Scoring
from raymx.wire.packet import from_frames

_BATCHES_AHEAD = 2  # For each worker.


def probe(coordinator: Coordinator, work: Work, scoring: int) -> list[m.RowRule]:
    """Where the outputs have their rows, as one worker finds on this batch."""
    work = dataclasses.replace(work)  # The original may have an attempt of its own under way.
    whole = m.Slice(0, work.start, work.stop, 0, 1.0)

    def once() -> list[m.RowRule]:
        worker = coordinator.membership.generation.workers[0]
        coordinator.dispatcher.send_to_one(
            worker, work, coordinator.step, whole, lambda header: m.Probe(*header, None, scoring)
        )
        try:
            (rules,) = coordinator.await_attempt(work, "the measurement of the outputs").attached.values()
        finally:
            coordinator.dispatcher.forget(work)
        return from_frames(rules)

    return coordinator.despite_failures(once, f"the evaluation after step {coordinator.step}")


def evaluate(coordinator: Coordinator, batches: Iterator[Work], scoring: int) -> Iterator[Attempt]:
    """Yields each batch's complete attempt, in order."""
    dispatcher = coordinator.dispatcher
    evaluation = next(coordinator.membership.numbers)
    window: deque[Work] = deque()

    def order(header: OrderHeader) -> m.Order:
        return m.Evaluate(*header, None, evaluation, scoring)

    def next_complete() -> Attempt | None:
        workers = coordinator.membership.generation.workers
        window.extend(itertools.islice(batches, max(0, _BATCHES_AHEAD * len(workers) - len(window))))
        for work in window:
            if work not in dispatcher.attempts:
                whole = m.Slice(0, work.start, work.stop, derive_seed(0, "evaluation", work.number), 1.0)
                dispatcher.send_to_one(workers[work.number % len(workers)], work, coordinator.step, whole, order)
        return coordinator.await_attempt(window[0], "an evaluation") if window else None

    try:
        while attempt := coordinator.despite_failures(next_complete, f"the evaluation after step {coordinator.step}"):
            dispatcher.forget(window.popleft())
            coordinator.membership.note_progress()
            yield attempt
    finally:
        for work in window:
            dispatcher.forget(work)


class Evaluation:
    """Scores or predicts some data on the workers.

    Keeps the data broadcast to the workers for as long as `stack` is open, so that each epoch's is sent once.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        coordinator: Coordinator,
        program: Program,
        feed: Feed,
        accumulator: MetricAccumulator | None,
    ) -> None:
        self._coordinator = coordinator
        self._program = program
        self._feed = feed
        self._accumulator = accumulator
        self._source = stack.enter_context(coordinator.sharing(feed)) if isinstance(feed, RowFeed) else None
        self._blocks = None
        if isinstance(feed, RayDataStream):
            self._blocks = stack.enter_context(sharing_blocks(coordinator.membership, feed, program.inputs))
        self._sharing = stack.enter_context(contextlib.ExitStack())
        self._scoring = 0
        self.use(program)

    def use(self, program: Program) -> None:
        """From now on the workers run this program, which takes the same inputs as the last."""
        self._sharing.close()
        scoring = Scoring(program, self._accumulator.meter if self._accumulator else None)
        self._scoring = self._sharing.enter_context(self._coordinator.sharing(scoring))

    def _works(self) -> Iterator[Work]:
        feed = self._feed
        if isinstance(feed, RowFeed):
            for number, start in enumerate(range(0, feed.rows, feed.batch_size)):
                yield Work(number, start, min(feed.rows, start + feed.batch_size), self._source)
        elif isinstance(feed, RayDataStream) and self._blocks:
            for number, rows in enumerate(feed.batches()):
                yield Work(number, 0, rows.rows, batch=self._blocks.share(rows))
        else:
            for number, batch in enumerate(checked_batches(feed, self._program.inputs)):
                yield Work(number, 0, batch.rows, batch=batch)

    def score(self, prefix: str = "", reading: Callable[[Iterator[Work]], Iterator[Work]] = iter) -> dict[str, float]:
        accumulator = self._accumulator
        assert accumulator
        accumulator.clear()
        for attempt in evaluate(self._coordinator, reading(self._works()), self._scoring):
            accumulator.add(attempt.sums, attempt.extras.seen, attempt.scored_rows)
        return accumulator.totals(prefix)

    def predict(self) -> tuple[list[Seen], list[RowRule]]:
        """Each batch's outputs, and how they join."""
        attempts = evaluate(self._coordinator, self._works(), self._scoring)
        first = next(attempts)
        seen = [each for attempt in itertools.chain([first], attempts) for each in attempt.extras.seen]
        return seen, probe(self._coordinator, first.work, self._scoring) if len(seen) > 1 else []
