"""How a run's batches are computed. It is chosen once for each shape of batch, and a failure changes no choice."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import lru_cache

from raymx.batch import Batch, BatchShape
from raymx.coordinator.work import Attempt, Work
from raymx.data.feeds import Feed, RowFeed
from raymx.network.program import Program
from raymx.plan.split import Split
from raymx.splitting import checks
from raymx.splitting.choice import choose_split
from raymx.splitting.passes import Passes

_MOST_SHAPES = 4096
_ONE_SLICE = Split.whole()


class Splitting:
    """A run's choices of how to cut its batches.

    Building one finds out whether the network keeps Python state, and `program` then says so.
    """

    def __init__(self, program: Program, feed: Feed, tell: Callable[[str], None], kept_because: str = "") -> None:
        """`tell` is given each line for the log once. `kept_because` is why the run has kept Python state so far."""
        self._passes = Passes(program)
        self.python_state = checks.find_state(self._passes)
        if kept_because and not self.python_state.is_kept:
            self.python_state = self.python_state._replace(is_kept=True, reason=kept_because)
        self.program = dataclasses.replace(program, keeps_state=self.python_state.is_kept)
        # Whether each worker makes the whole batch, since a batchify_fn pads a slice otherwise than the batch.
        self.whole_batches = isinstance(feed, RowFeed) and feed.needs_whole_batches
        self._batchifies = isinstance(feed, RowFeed) and feed.batchifies
        self._shape = program.batch_shape  # The latest that is known of the batches that the workers load.
        self._tell = tell
        self._told: set[tuple[bool, bool]] = set()
        self._choose = lru_cache(_MOST_SHAPES)(self._choose_anew)
        if isinstance(feed, RowFeed) and feed.rows % feed.batch_size:
            checks.check_last_batch(self._passes, feed.rows % feed.batch_size)

    def split_for(self, work: Work, row_ranges: Sequence[range]) -> Split:
        if len(row_ranges) == 1:
            return _ONE_SLICE
        shape = work.batch.shape if isinstance(work.batch, Batch) else self._shape._replace(rows=work.rows)
        split = self._choose(shape, frozenset(map(len, row_ranges)))
        if split.halves and self._batchifies and not work.whole_batch:  # Slices that differ in shape cannot be joined.
            self.whole_batches = True
            return _ONE_SLICE
        return split

    def _choose_anew(self, shape: BatchShape, slice_rows: frozenset[int]) -> Split:
        if self.program.keeps_state:
            split = Split.whole(self.python_state.reason)
        else:
            split = choose_split(self._passes, shape, sorted(slice_rows))
        is_short = shape.rows < self.program.batch_shape.rows and split.is_whole and not self.program.keeps_state
        if split.reason and self._told.isdisjoint([(split.is_whole, is_short), (split.is_whole, False)]):
            self._told.add((split.is_whole, is_short))
            batches = f"a batch of {shape.rows} rows" if is_short else "each batch"
            how = f"{batches} runs whole on one worker" if split.is_whole else "the slices are joined for the loss"
            self._tell(f"{how}, because {split.reason}")
        return split

    def as_learned(self, attempt: Attempt) -> Work:
        """The attempt's work as it should have been sent, given the shapes that a batchify_fn has made for it."""
        self.whole_batches |= len(attempt.shapes) > 1
        if len(attempt.shapes) == 1:
            self._shape = self._shape._replace(row_shapes=next(iter(attempt.shapes)))
        return dataclasses.replace(attempt.work, whole_batch=self.whole_batches)
