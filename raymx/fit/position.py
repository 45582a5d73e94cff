"""Where a run stands in its data, and the batches that follow from there."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymx.batch import Batch, Input
from raymx.data.feeds import Feed, RowFeed, checked_batches
from raymx.errors import InputError
from raymx.plan.rows import batch_span, batches_per_pass
from raymx.roles.work import Work


@dataclass
class Position:
    """It is saved in checkpoints as it is, so a field may be added, with a default, but not renamed."""

    epoch: int
    nbatch: int = 0  # Steps so far in this epoch.
    steps: int = 0  # Steps so far in this run.
    rows: int = 0  # Like the next two, so far in this epoch.
    seconds: float = 0.0
    staleness: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)


class Batches:
    """The work of each epoch. Its `number` is filled in when it is submitted."""

    def __init__(
        self, feed: Feed, source: int | None, inputs: Sequence[Input], epoch_size: int | None, skip: int
    ) -> None:
        """With `epoch_size`, an iterator goes on from its batch number `skip`."""
        self._feed, self._source, self._inputs = feed, source, inputs
        self.per_epoch = epoch_size
        if isinstance(feed, RowFeed):
            self.per_epoch = epoch_size or batches_per_pass(feed.rows, feed.batch_size)
        else:
            self._endless = itertools.islice(
                itertools.chain.from_iterable(map(self._lap, itertools.count())), skip, None
            )

    def _lap(self, lap: int) -> Iterator[Batch]:
        batches = checked_batches(self._feed, self._inputs, lap)
        if (first := next(batches, None)) is None:
            raise InputError(f"the iterator has no batches for pass {lap}. Pass one that starts again, or never ends.")
        return itertools.chain([first], batches)

    def rest_of_epoch(self, position: Position) -> Iterator[Work]:
        feed = self._feed
        if isinstance(feed, RowFeed) and self.per_epoch:
            for number in range(
                position.epoch * self.per_epoch + position.nbatch, (position.epoch + 1) * self.per_epoch
            ):
                lap, start, stop = batch_span(feed.rows, feed.batch_size, number)
                yield Work(0, start, stop, self._source, lap)
            return
        if self.per_epoch:
            batches = itertools.islice(self._endless, self.per_epoch - position.nbatch)
        else:
            batches = itertools.islice(self._lap(position.epoch), position.nbatch, None)
        yield from (Work(0, 0, batch.rows, batch=batch) for batch in batches)
