"""The stripes of one table that a server holds, with their optimizer state and their recent changes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raymx.optim.spec import StateArray
from raymx.plan.layout import Tensor
from raymx.protocol import Draw
from raymx.tables.array import draw_stripe
from raymx.tables.stripes import Stripes

_SENT_BYTES = 8 << 20  # In one message of a snapshot.
_MOST_UNDO_SHARE = 0.5  # Of the rows that are held.


class _Undo(NamedTuple):
    """Rows as they were before a step."""

    step: int
    places: np.ndarray
    arrays: list[np.ndarray]


class TablePart:
    """The stripes of one table that a server holds.

    Each stripe has a *slot* in the arrays. They are resized in place, so only copies of them may be given out.
    """

    def __init__(self, tensor: Tensor, states: Sequence[StateArray]) -> None:
        self.stripes = Stripes.of(tensor.shape)
        self._states = states
        self._arrays = [np.zeros((0, *tensor.shape[1:]), tensor.dtype)]
        self._arrays += [np.zeros((0, *each.row_shape), each.dtype) for each in states]
        self._changed_at = np.zeros(0, np.uint32)  # By place, the last step that changed the row.
        self._slots = np.full(self.stripes.total, -1)  # By stripe. Those in use are 0 and up, without gaps.
        self._undo: deque[_Undo] = deque()
        self._undo_rows = 0
        self._snapped_at = 0  # The step of the newest snapshot.
        self._can_undo_to = 0  # The snapshots from this step on.

    @property
    def held(self) -> list[int]:
        return np.flatnonzero(self._slots >= 0).tolist()

    def has(self, stripe: int) -> bool:
        return self._slots[stripe] >= 0

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        stripes, offsets = np.divmod(ids, self.stripes.length)
        slots = self._slots[stripes]
        assert not len(slots) or slots.min() >= 0
        return slots * self.stripes.length + offsets

    def _places(self, stripe: int) -> slice:
        span = self.stripes.span(stripe)
        start = self._slots[stripe] * self.stripes.length
        return slice(start, start + span.stop - span.start)

    def values(self, ids: np.ndarray) -> np.ndarray:
        return self._arrays[0].take(self.places_of(ids), 0)

    # Whole stripes.

    def make_room(self, more: int) -> None:
        for array in (*self._arrays, self._changed_at):
            array.resize(((len(self.held) + more) * self.stripes.length, *array.shape[1:]), refcheck=False)

    def put(self, stripe: int, arrays: Sequence[np.ndarray | int]) -> None:
        """The driver may have the state of a table that is no longer trained, which is not needed here."""
        self._slots[stripe] = self._slots.max() + 1
        for own, given in zip((*self._arrays, self._changed_at), (*arrays[: len(self._arrays)], 0), strict=True):
            own[self._places(stripe)] = given

    def initialise(self, stripe: int, draw: Draw) -> None:
        span = self.stripes.span(stripe)
        table = self._arrays[0]
        values = draw_stripe(draw, stripe, (span.stop - span.start, *table.shape[1:]), table.dtype)
        self.put(stripe, [values, *(values if each.begins_as_copy else 0 for each in self._states)])

    def copy_of(self, stripe: int) -> list[np.ndarray]:
        return [array[self._places(stripe)].copy() for array in self._arrays]

    def keep_only(self, stripes: Sequence[int]) -> None:
        """Frees the others. Call it before any update since `go_back_to`."""
        count = len(stripes)
        free = set(range(count)).difference(self._slots[list(stripes)].tolist())
        for stripe in (each for each in stripes if self._slots[each] >= count):
            before = self._places(stripe)
            self._slots[stripe] = free.pop()
            for array in self._arrays:
                array[self._places(stripe)] = array[before]
        self._slots[np.setdiff1d(np.arange(len(self._slots)), stripes)] = -1
        self.make_room(0)

    # Changes.

    def update(self, ids: np.ndarray, step: int, change: Callable[[list[np.ndarray]], None]) -> None:
        """`change` is given these rows of the values and of the state, to change in place."""
        places = self.places_of(ids)
        rows = [array.take(places, 0) for array in self._arrays]
        if self._can_undo_to <= self._snapped_at:
            first = np.flatnonzero(self._changed_at[places] <= self._snapped_at)
            self._remember(_Undo(step, places[first], [each.take(first, 0) for each in rows]))
        change(rows)
        for array, changed in zip(self._arrays, rows):
            array[places] = changed
        self._changed_at[places] = step

    def _remember(self, undo: _Undo) -> None:
        if len(undo.places):
            self._undo.append(undo)
            self._undo_rows += len(undo.places)
        if self._undo_rows > _MOST_UNDO_SHARE * len(self._changed_at):
            self._forget_until(undo.step)
            self._can_undo_to = undo.step

    def _forget_until(self, step: float) -> None:
        while self._undo and self._undo[0].step <= step:
            self._undo_rows -= len(self._undo.popleft().places)

    def note_snapshot(self, step: int, since: int) -> None:
        """One is taken now, after `step`. The driver has the one of step `since`, so none before it is needed."""
        self._snapped_at = step
        self._forget_until(since)

    def changes(self, stripes: Sequence[int], since: int) -> Iterator[list[np.ndarray]]:
        """The ids of the rows that have changed since that step, with their values and state, some at a time."""
        changed = [np.flatnonzero(self._changed_at[self._places(each)] > since) for each in stripes]
        ids = np.concatenate(
            [np.zeros(0, np.int64), *(at + each * self.stripes.length for each, at in zip(stripes, changed))]
        )
        at_once = max(1, _SENT_BYTES // max(1, sum(array[:1].nbytes for array in self._arrays)))
        for start in range(0, len(ids), at_once):
            places = self.places_of(some := ids[start : start + at_once])
            yield [some, *(array.take(places, 0) for array in self._arrays)]

    def go_back_to(self, step: int) -> None:
        """Undoes the changes since that snapshot. If they were too many to remember, it drops every stripe."""
        if step < self._can_undo_to:
            self.keep_only([])
        for undo in (each for each in reversed(self._undo) if each.step > step >= self._can_undo_to):
            for array, rows in zip(self._arrays, undo.arrays):
                array[undo.places] = rows
        self._forget_until(np.inf)
        self._changed_at[:] = 0
        self._snapped_at = step
        self._can_undo_to = step
