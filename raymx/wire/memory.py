"""The Network of local mode: queues in one process, and a clock that moves only when everyone is idle."""

from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np

from raymx.protocol import COORDINATOR, Closed, Heartbeat, Message, Peer
from raymx.wire.link import as_received
from raymx.wire.packet import Packet, ReceiveBuffer
from raymx.wire.segment import Segment


class Switchboard:
    """Runs the members' handlers in turn whenever the coordinator polls."""

    def __init__(self) -> None:
        self.networks: dict[str, MemoryNetwork] = {}
        self.handlers: dict[str, Callable[[Packet], None]] = {}
        self.queue: deque[tuple[str, Packet]] = deque()
        self.arrived: list[Packet] = []
        self.errands: deque[Callable[[], None]] = deque()  # From other threads.

    def connect(self, peer: Peer) -> "MemoryNetwork":
        self.networks[peer.name] = MemoryNetwork(self, peer)
        return self.networks[peer.name]

    def add_handler(self, name: str, handler: Callable[[Packet], None]) -> None:
        self.handlers[name] = handler

    def close(self) -> None:
        for name in list(self.networks):
            self.disconnect(name)
        self.queue.clear()

    def take_arrived(self) -> list[Packet]:
        arrived = self.arrived
        self.arrived = []
        return arrived

    def disconnect(self, name: str) -> None:
        self.handlers.pop(name, None)
        if network := self.networks.pop(name, None):
            for other in sorted(network.contacts):
                self.post(other, Packet(name, Closed("its connection closed")))

    def post(self, to: str, packet: Packet) -> None:
        self.queue.append((to, packet))

    def deliver(self, to: str, packet: Packet) -> None:
        if to == COORDINATOR:
            self.arrived.append(packet)
        elif to in self.handlers:
            self.handlers[to](packet)

    def run(self) -> None:
        """Deliver until there is something for the coordinator, or nothing at all."""
        while self.queue and not self.arrived:
            self.deliver(*self.queue.popleft())

    def take_first(self, may_go: Callable[[str, Packet], bool]) -> tuple[str, Packet] | None:
        for place, item in enumerate(self.queue):
            if may_go(*item):
                del self.queue[place]
                return item
        return None

    def wait_for(self, name: str, is_wanted: Callable[[Packet], bool]) -> Packet | None:
        """Only servers run meanwhile, since the waiting worker has the thread, and the generators, for its pass."""
        while found := self.take_first(lambda to, packet: is_wanted(packet) if to == name else to.startswith("server")):
            if found[0] == name:
                return found[1]
            self.deliver(*found)
        return None

    def beats(self) -> list[Packet]:
        return [Packet(name, Heartbeat()) for name in self.handlers]


class MemoryNetwork:
    """One member's end of local mode's queues."""

    def __init__(self, board: Switchboard, peer: Peer) -> None:
        self.peer = peer
        self.listened_s = 0.0
        self.contacts: set[str] = set()
        self._board = board

    def receive_into(self, buffers: ReceiveBuffer) -> None:
        pass

    def introduce(self, peer: Peer) -> None:
        pass

    def send(
        self, to: str, message: Message, arrays: Sequence[np.ndarray] = (), segments: Sequence[Segment] = ()
    ) -> None:
        if other := self._board.networks.get(to):
            self.contacts.add(to)
            other.contacts.add(self.peer.name)
            self._board.post(
                to, Packet(self.peer.name, as_received(message), [array.copy() for array in arrays], segments)
            )

    def send_with_next(self, to: str, message: Message) -> None:
        self.send(to, message)

    def send_snapshot(self, message: Message, arrays: Sequence[np.ndarray]) -> None:
        self.send(COORDINATOR, message, arrays)

    def wake(self, errand: Callable[[], None]) -> None:
        self._board.errands.append(errand)

    @property
    def is_sending(self) -> bool:
        return False

    def poll(self, timeout_s: float) -> list[Packet]:
        while self._board.errands:
            self._board.errands.popleft()()
        self._board.run()
        packets = self._board.take_arrived()
        if packets:
            return packets
        self.listened_s += timeout_s
        return self._board.beats()

    def wait_for(self, is_wanted: Callable[[Packet], bool], ends_wait: Callable[[Packet], bool]) -> Packet | None:
        return self._board.wait_for(self.peer.name, is_wanted)

    def is_near(self, name: str) -> bool:
        other = self._board.networks.get(name)
        return other is not None and other.peer.node_id == self.peer.node_id

    def abandon_receives(self) -> None:
        pass

    def drop(self, names: Collection[str]) -> None:
        self.contacts.difference_update(names)

    def close(self) -> None:
        self._board.disconnect(self.peer.name)
