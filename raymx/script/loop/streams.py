"""A one-device script's own random numbers, NumPy's and Python's. Its loops save them, and never seed them."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from raymx import seeding

T = TypeVar("T")
_MOST_STATES = 16


class FetchStreams:
    """A restart fetches a loop's items again without running its body, and they must come in the same order.

    So this keeps the generators' state before each fetch that draws, if anything else has drawn since the last.
    """

    def __init__(self, states: Mapping[int, str]) -> None:
        self.states = dict(states)  # By the index of the item.
        self._after_last = ""

    def fetch(self, index: int, fetch: Callable[[], T]) -> T:
        if len(self.states) >= _MOST_STATES:
            return fetch()
        before = seeding.save_state()
        item = fetch()
        if (after := seeding.save_state()) != before:
            if before != self._after_last:
                self.states[index] = before
            self._after_last = after
        return item

    def fetch_again(self, index: int, fetch: Callable[[], T]) -> T:
        if index in self.states:
            seeding.restore_state(self.states[index])
        return self.fetch(index, fetch)

    def end_replay(self) -> None:
        """The fetches that were skipped may have drawn less than they first did."""
        self._after_last = ""
