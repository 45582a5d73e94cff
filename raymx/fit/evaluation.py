"""Scores and predictions, over the workers."""

import contextlib
from collections.abc import Callable, Iterator

from raymx.data.feeds import Feed, RowFeed, checked_batches
from raymx.engine.metrics import Seen, Tally
from raymx.engine.program import Program
from raymx.roles.coordinator import Coordinator
from raymx.roles.work import Attempt, Work


class Evaluation:
    """Keeps the data on the workers' shelves for as long as `stack` is open, so that each epoch's is sent once."""

    def __init__(
        self, stack: contextlib.ExitStack, coordinator: Coordinator, program: Program, feed: Feed, tally: Tally | None
    ) -> None:
        self._coordinator, self._program, self._feed, self._tally = coordinator, program, feed, tally
        self._source = stack.enter_context(coordinator.sharing(feed)) if isinstance(feed, RowFeed) else None
        self._meter = stack.enter_context(coordinator.sharing(tally.meter)) if tally else None

    def _works(self) -> Iterator[Work]:
        feed = self._feed
        if isinstance(feed, RowFeed):
            for number, start in enumerate(range(0, feed.rows, feed.batch_size)):
                yield Work(number, start, min(feed.rows, start + feed.batch_size), self._source)
        else:
            for number, batch in enumerate(checked_batches(feed, self._program.inputs)):
                yield Work(number, 0, batch.rows, batch=batch)

    def _attempts(self) -> Iterator[Attempt]:
        return self._coordinator.evaluate(self._works(), self._meter)

    def score(self, prefix: str = "", between_batches: Callable[[], None] = lambda: None) -> dict[str, float]:
        assert self._tally
        self._tally.clear()
        for attempt in self._attempts():
            self._tally.add(attempt.sums, attempt.extras.seen)
            between_batches()
        return self._tally.totals(prefix)

    def predict(self) -> list[Seen]:
        return [seen for attempt in self._attempts() for seen in attempt.extras.seen]
