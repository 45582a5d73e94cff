"""Where a run stands in its data, and the batches that follow from there."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raymx.batch import Input, is_sparse
from raymx.coordinator.coordinator import Coordinator
from raymx.coordinator.shared_rows import BlockSharing, SharedRows, sharing_blocks
from raymx.coordinator.work import Work
from raymx.data.feeds import Feed, RowFeed, checked_batches
from raymx.data.ray_data import RayDataStream
from raymx.data.streams import Stream
from raymx.errors import InputError
from raymx.plan.rows import batch_span, batches_per_pass

_CHECKSUMMED_VALUES = 1024
Numbered = tuple[int, Any]  # A batch, after the number of its pass.


@dataclass
class Position:
    """The epoch and the batch that a run has reached.

    It is saved in checkpoints as it is, so a field may be added, with a default, but not renamed.
    """

    epoch: int
    nbatch: int = 0  # Steps so far in this epoch.
    steps: int = 0  # Steps so far in this run.
    rows: int = 0  # Like the next two, so far in this epoch.
    seconds: float = 0.0
    staleness: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    # The rest is about the pass over an iterator that the last batch came from. None: format version 1 did not say.
    data_pass: int | None = None
    pass_batches: int = 0
    pass_checksum: int = 0
    pass_random_state: str | None = None  # What its order follows from. See Stream.save_state.

    @classmethod
    def of(cls, run: Mapping[str, Any]) -> "Position":
        """A checkpoint's."""
        return cls(**{each.name: run[each.name] for each in dataclasses.fields(cls) if each.name in run})

    def count_step(self, rows: int) -> None:
        self.nbatch += 1
        self.steps += 1
        self.rows += rows

    def add_costs(self, seconds: float, staleness: int) -> None:
        self.seconds += seconds
        self.staleness += staleness

    def begin_next_epoch(self) -> None:
        self.epoch += 1
        self.nbatch = 0
        self.rows = 0
        self.seconds = 0.0
        self.staleness = 0

    def begin_pass(self, number: int, random_state: str | None) -> None:
        self.data_pass = number
        self.pass_batches = 0
        self.pass_checksum = 0
        self.pass_random_state = random_state

    def count_batch(self, checksum: int, random_state: str | None) -> None:
        self.pass_batches += 1
        self.pass_checksum += checksum
        self.pass_random_state = random_state


class RowBatches:
    """The work of each epoch, for rows that the workers load. Its `number` is filled in when it is submitted."""

    def __init__(self, feed: RowFeed, epoch_size: int | None) -> None:
        self.per_epoch: int | None = epoch_size or batches_per_pass(feed.rows, feed.batch_size)
        self._feed = feed
        self._source: int | None = None

    def share(self, stack: contextlib.ExitStack, coordinator: Coordinator) -> None:
        """What the workers load stays broadcast to them for as long as `stack` is open."""
        self._source = stack.enter_context(coordinator.sharing(self._feed))

    def rest_of_epoch(self, position: Position) -> Iterator[Work]:
        assert self.per_epoch
        for number in range(position.epoch * self.per_epoch + position.nbatch, (position.epoch + 1) * self.per_epoch):
            data_pass, start, stop = batch_span(self._feed.rows, self._feed.batch_size, number)
            yield Work(0, start, stop, self._source, data_pass)

    def note_step(self, work: Work, position: Position) -> None:
        pass

    def note_epoch(self, position: Position) -> None:
        pass


class StreamBatches:
    """The work of each epoch, for an iterator.

    A resumed run skips the batches that were used, and checks that they are the same.
    """

    def __init__(self, feed: Stream, inputs: Sequence[Input], epoch_size: int | None, position: Position) -> None:
        self.per_epoch = epoch_size
        self._feed = feed
        self._inputs = inputs
        self._start = Position(**vars(position))
        self._rest: Iterator[Numbered] | None = None  # What follows the batches that were skipped.
        feed.begin_training()

    def rest_of_epoch(self, position: Position) -> Iterator[Work]:
        if self._rest is None:
            self.skip_used()
        assert self._rest
        if self.per_epoch:
            return itertools.starmap(self._work, itertools.islice(self._rest, self.per_epoch - position.nbatch))
        return itertools.starmap(
            self._work, self._rest if position.epoch == self._start.epoch else self._pass(position.epoch)
        )

    def skip_used(self) -> bool:
        """Reads past the batches that the run has trained on in this pass. Returns whether they are still the same."""
        start = self._start
        first = start.data_pass or 0 if self.per_epoch else start.epoch
        used = start.nbatch if not self.per_epoch else start.steps if start.data_pass is None else start.pass_batches
        for number in range(first if self.per_epoch else 0):  # An iterable may count its passes, so each is made.
            sum(1 for _ in self._pass(number))
        if not self._feed.once_only and (used or (first == start.data_pass and start.pass_random_state)):
            self._feed.restore_state(
                start.pass_random_state, first, is_under_way=used > 0, is_wound=bool(self.per_epoch)
            )
        self._rest = self._passes_from(first, may_be_empty=used > 0 and self._feed.once_only)
        is_fresh = self._feed.used == 0  # A generator that an earlier `fit` has read is past those batches already.
        checksum = 0
        for _, batch in itertools.islice(self._rest, max(0, used - self._feed.used)):
            checksum += self._checksum(batch)
            self._feed.mark_used(batch)
        return not (used and is_fresh) or start.data_pass is None or checksum == start.pass_checksum

    def begin_another_pass(self, position: Position) -> None:
        """For a run with an `epoch_size`, whose pass cannot be had again."""
        if not self._feed.once_only:
            self._rest = self._passes_from((position.data_pass or 0) + 1)

    def _passes_from(self, first: int, *, may_be_empty: bool = False) -> Iterator[Numbered]:
        yield from self._pass(first, may_be_empty=may_be_empty)
        for number in itertools.count(first + 1) if self.per_epoch else ():
            yield from self._pass(number)

    def _pass(self, number: int, *, may_be_empty: bool = False) -> Iterator[Numbered]:
        batches = self._batches(number)
        if (first := next(batches, None)) is None and not may_be_empty:
            raise InputError(
                f"the iterator has no batches for pass {number}. Pass one that starts again, or never ends."
            )
        return ((number, batch) for batch in itertools.chain([first], batches) if batch)

    def _batches(self, number: int) -> Iterator[Any]:
        return checked_batches(self._feed, self._inputs, number)

    def _work(self, number: int, batch: Any) -> Work:
        return Work(0, 0, batch.rows, data_pass=number, batch=batch)

    def share(self, stack: contextlib.ExitStack, coordinator: Coordinator) -> None:
        """Its batches travel with their orders."""

    def _checksum(self, batch: Any) -> int:
        """Of the labels if there are any, since a transform may draw other pixels for the same rows."""
        labels = [array for each, array in zip(self._inputs, batch.arrays) if each.is_label]
        checksum = batch.rows
        for array in labels or batch.arrays[:1]:
            values = array.data if is_sparse(array) else array
            checksum = zlib.crc32(np.asarray(values).flat[:_CHECKSUMMED_VALUES].tobytes(), checksum)
        return checksum

    def note_step(self, work: Work, position: Position) -> None:
        batch: Any = work.batch
        self._feed.mark_used(batch)
        if position.data_pass is None and position.steps > 1 and (self.per_epoch or position.nbatch > 1):
            return  # It was resumed from format version 1, and nobody knows where this pass began.
        if position.data_pass is None or work.data_pass > position.data_pass:
            position.begin_pass(work.data_pass, None)
        if work.data_pass == position.data_pass:
            position.count_batch(self._checksum(batch), self._feed.random_state_at(work.data_pass))

    def note_epoch(self, position: Position) -> None:
        """The next pass is about to begin."""
        if not self.per_epoch:
            position.begin_pass(position.epoch, self._feed.save_state())


class BlockBatches(StreamBatches):
    """The work of each epoch, for a Ray Dataset.

    The driver never sees the rows.
    """

    def __init__(
        self, feed: RayDataStream, inputs: Sequence[Input], epoch_size: int | None, position: Position
    ) -> None:
        super().__init__(feed, inputs, epoch_size, position)
        self._dataset = feed
        self._sharing: BlockSharing | None = None

    def share(self, stack: contextlib.ExitStack, coordinator: Coordinator) -> None:
        self._sharing = stack.enter_context(sharing_blocks(coordinator.membership, self._dataset, self._inputs))

    def _batches(self, number: int) -> Iterator[Any]:
        return self._dataset.batches(number)

    def _work(self, number: int, batch: Any) -> Work:
        assert self._sharing
        return super()._work(number, self._sharing.share(batch))

    def _checksum(self, batch: Any) -> int:
        return zlib.crc32(self._dataset.hashes_of(batch.source if isinstance(batch, SharedRows) else batch).data)


Batches = RowBatches | StreamBatches


def open_batches(feed: Feed, inputs: Sequence[Input], epoch_size: int | None, position: Position) -> Batches:
    if isinstance(feed, RayDataStream):
        return BlockBatches(feed, inputs, epoch_size, position)
    return (
        StreamBatches(feed, inputs, epoch_size, position) if isinstance(feed, Stream) else RowBatches(feed, epoch_size)
    )
