"""Finds the workers that hold up an attempt, so that idle ones can be given the same work."""

from collections.abc import Sequence

from raymx.runtime.generation import Member
from raymx.runtime.work import Attempt

LEAST_PATIENCE_S = 5.0
FIRST_PATIENCE_S = 30.0  # Before any such work has been timed.
TIMES_USUAL = 10


class Lateness:
    def __init__(self) -> None:
        self._longest_s: dict[bool, float] = {}  # Of recent attempts, for those that train and for the others.

    def note(self, attempt: Attempt, seconds: float) -> None:
        self._longest_s[attempt.trains] = max(seconds, 0.9 * self._longest_s.get(attempt.trains, 0))

    def late_workers(self, attempt: Attempt, workers: Sequence[Member]) -> list[Member]:
        """Those that owe it an answer, and whose heartbeats say that they have been at one thing for far too long."""
        longest_s = self._longest_s.get(attempt.trains)
        patience_s = FIRST_PATIENCE_S if longest_s is None else max(LEAST_PATIENCE_S, TIMES_USUAL * longest_s)
        owing = attempt.cut.assignments.keys() - attempt.reports.keys()
        return [worker for worker in workers if worker.beat.busy_s > patience_s and worker.name in owing]
