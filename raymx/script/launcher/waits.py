"""The launcher's side of ranks that wait for each other: at a barrier, for the seed of their loops, or for ever."""

from collections.abc import Callable, Collection, Iterable

from raymx import protocol as m
from raymx.errors import listing
from raymx.wire.packet import Network, Packet


class Meetings:
    """The ranks that wait at a barrier or at their first loop. Its dicts hold the open requests by rank."""

    def __init__(self, net: Network, size: int, enter_loops: Callable[[int, Packet], None]) -> None:
        """`enter_loops(rank, packet)` answers an EnterLoops."""
        self._net = net
        self._size = size
        self._enter_loops = enter_loops
        self._at_barrier: dict[int, Packet] = {}
        self._at_loops: dict[int, Packet] = {}
        self._has_first_entered = False

    def add(self, rank: int, packet: Packet) -> None:
        waiting = self._at_barrier if isinstance(packet.message, m.Barrier) else self._at_loops
        waiting[rank] = packet

    def answer_ready(self, running: Collection[int]) -> None:
        self._open_loops(running)
        self._open_barrier(running)

    def _open_loops(self, running: Collection[int]) -> None:
        """The others wait for rank 0's seed, unless that rank is waiting for them."""
        self._has_first_entered |= 0 in self._at_loops
        if self._has_first_entered or 0 not in running or 0 in self._at_barrier:
            for rank in sorted(self._at_loops):
                self._enter_loops(rank, self._at_loops.pop(rank))

    def _open_barrier(self, running: Collection[int]) -> None:
        exited = [rank for rank in range(self._size) if rank not in running]
        if exited or len(self._at_barrier) == self._size:
            error = f"DeadNodeError: rank {listing(exited)} has exited, so it will never reach this barrier"
            arrays = next((packet.arrays for packet in self._at_barrier.values() if packet.arrays), ())
            for packet in self._at_barrier.values():
                answer = m.Answer(packet.message.ticket, error if exited else "")
                self._net.send(packet.sender, answer, () if packet.arrays else arrays)
            self._at_barrier.clear()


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

    def look(self, now: float, running: Collection[int], servers: Iterable[m.Heartbeat]) -> list[m.Stopped]:
        """Where each rank has stopped, if all wait and neither they nor a server has moved for `timeout_s`."""
        if any(beat.busy_s or beat.is_sending for beat in servers):
            self._moved_at = now
        if not running or now - self._moved_at < self._timeout_s:
            return []
        if not all(rank in self.statuses and self.statuses[rank].waits for rank in running):
            return []
        self._moved_at = now
        return [m.Stopped(rank, status.rounds, rank not in running) for rank, status in self.statuses.items()]
