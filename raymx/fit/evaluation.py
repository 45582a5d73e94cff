"""Scores and predictions, over the workers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from raymx.data.feeds import Feed, RowFeed, checked_batches
from raymx.data.ray_data import RayDataStream
from raymx.messages import RowRule
from raymx.metrics.accumulator import MetricAccumulator, Seen
from raymx.network.program import Program
from raymx.runtime import inference
from raymx.runtime.coordinator import Coordinator
from raymx.runtime.job import Scoring
from raymx.runtime.shared_rows import sharing_blocks
from raymx.runtime.work import Work


class Evaluation:
    """Keeps the data broadcast to the workers for as long as `stack` is open, so that each epoch's is sent once."""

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
        for attempt in inference.evaluate(self._coordinator, reading(self._works()), self._scoring):
            accumulator.add(attempt.sums, attempt.extras.seen, attempt.scored_rows)
        return accumulator.totals(prefix)

    def predict(self) -> tuple[list[Seen], list[RowRule]]:
        """Each batch's outputs, and how they join."""
        attempts = inference.evaluate(self._coordinator, self._works(), self._scoring)
        first = next(attempts)
        seen = [each for attempt in itertools.chain([first], attempts) for each in attempt.extras.seen]
        return seen, inference.probe(self._coordinator, first.work, self._scoring) if len(seen) > 1 else []
