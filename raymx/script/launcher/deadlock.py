"""Telling when all of a script's ranks wait for each other."""

from collections.abc import Collection, Iterable

from raymx import protocol as m


class DeadlockWatch:
    """Tells when all ranks wait for each other.

    Statuses and heartbeats are a little out of date, and not equally so. Only a lasting standstill counts.
    """

    def __init__(self, timeout_s: float) -> None:
        self.statuses: dict[int, m.RankStatus] = {}  # The latest, by rank.
        self._timeout_s = timeout_s
        self._moved_at = 0.0

    def hear(self, now: float, rank: int, status: m.RankStatus) -> None:
        if self.statuses.get(rank) != status:
            self.statuses[rank] = status
            self._moved_at = now

    def standstill_s(self, now: float, running: Collection[int], servers: Iterable[m.Heartbeat]) -> float:
        """For how long all ranks have waited, while neither they nor a server has moved."""
        if any(beat.busy_s or beat.is_sending for beat in servers):
            self._moved_at = now
        all_wait = running and all(rank in self.statuses and self.statuses[rank].waits for rank in running)
        return now - self._moved_at if all_wait else 0.0

    def look(self, now: float, running: Collection[int], servers: Iterable[m.Heartbeat]) -> list[m.Stopped]:
        """Where each rank has stopped, if the standstill has lasted for `timeout_s`."""
        if self.standstill_s(now, running, servers) < self._timeout_s:
            return []
        self._moved_at = now
        return [m.Stopped(rank, status.rounds, rank not in running) for rank, status in self.statuses.items()]
