"""A server of a one-device script. It is the home of its node's workers, and one link of the chain."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

import numpy as np

from raymx import protocol as m
from raymx.one_device.buffers import add_up, in_messages, piece_in
from raymx.protocol import one_device as p
from raymx.server.collectives import Collectives
from raymx.wire.packet import Network, Packet
from raymx.wire.segment import Segment


class Summands:
    """What a home has for the backward pass that is under way, in one generation."""

    def __init__(self) -> None:
        self.ticket = 0
        self.pushed: p.Gradients | None = None
        self.from_below: deque[Sequence[np.ndarray]] = deque()  # The arrays of each PartialSum.
        self._by_slice: dict[int, np.ndarray] = {}
        self._buffers: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)  # By worker and weights.

    @property
    def workers(self) -> set[str]:
        return {worker for worker, _ in self._buffers}

    def begin(self, ticket: int) -> None:
        self.ticket = ticket
        self.pushed = None
        self.from_below.clear()
        self._by_slice = {}

    def add(self, packet: Packet) -> None:
        """Takes a Gradients or a PartialSum."""
        message = packet.message
        if message.ticket > self.ticket:
            self.begin(message.ticket)
        if isinstance(message, p.PartialSum):
            self.from_below.append(packet.arrays)
            return
        buffers = self._buffers[packet.sender, message.weights]
        buffers += [segment.bytes for segment in packet.segments]
        self._by_slice.update(zip(message.slices, buffers))
        self.pushed = message

    def has_slices(self, span: tuple[int, int]) -> bool:
        return len(self._by_slice) == span[1] - span[0]

    def terms(self, piece: p.Piece) -> list[np.ndarray]:
        return [piece_in(self._by_slice[index], piece) for index in sorted(self._by_slice)]

    def forget(self, weights: Collection[int]) -> None:
        for key in [each for each in self._buffers if each[1] in weights]:
            del self._buffers[key]


class ChainServer:
    """A node's link in the chain: it passes the weights on, and adds up its workers' gradients."""

    def __init__(self, net: Network) -> None:
        self.generation = 0
        self._net = net
        self._collectives = Collectives(net.send, "slice")
        # The rest begins anew with each generation.
        self._upper = ""
        self._lower = ""
        self._weights: dict[int, Segment] = {}
        self._versions: dict[int, int] = {}
        self._waiting: list[Packet] = []  # Each is a WantWeights.
        self._summands = Summands()
        self._unsent: tuple[int, deque[list[p.Piece]]] = (0, deque())  # With its ticket.

    def receive_buffers(self, message: m.Message) -> list[np.ndarray]:
        return []

    def close(self) -> None:
        pass

    def handle(self, packet: Packet) -> None:
        message = packet.message
        if isinstance(message, p.JoinChain):
            self._join(message)
        elif isinstance(message, m.Contribute | m.Stalled):
            self._collectives.handle(packet)
        elif isinstance(message, m.Closed):
            if packet.sender in (self._upper, self._lower, *self._summands.workers):
                self._net.send(m.COORDINATOR, m.Unreachable(self.generation, packet.sender))
        elif message.generation == self.generation:
            self._handle_current(message, packet)

    def _handle_current(self, message: m.Message, packet: Packet) -> None:
        if isinstance(message, p.Values):
            self._take_values(message, packet)
        elif isinstance(message, p.WantWeights):
            self._waiting.append(packet)
            self._tell_waiting()
        elif isinstance(message, p.Forget):
            self._forget(message)
        elif isinstance(message, p.Gradients | p.PartialSum):
            self._summands.add(packet)
            self._send_sums()
        else:
            raise TypeError(f"a server has no handler for {message}")

    def _join(self, message: p.JoinChain) -> None:
        self.generation = message.generation
        self._upper = message.upper.name
        self._lower = message.lower.name if message.lower else ""
        for peer in (message.upper, message.lower):
            if peer and peer.name != m.COORDINATOR:
                self._net.introduce(peer)
        self._weights = {}
        self._versions = {}
        self._waiting = []
        self._summands = Summands()
        self._net.send(m.COORDINATOR, m.Serving(self.generation))

    def _take_values(self, message: p.Values, packet: Packet) -> None:
        if self._lower:
            self._net.send(self._lower, message, packet.arrays)
        if message.weights not in self._weights:
            self._weights[message.weights] = Segment.create(message.nbytes)
        for piece, array in zip(message.pieces, packet.arrays):
            np.copyto(piece_in(self._weights[message.weights].bytes, piece), array)
        if message.version is not None:
            self._versions[message.weights] = message.version
            self._tell_waiting()

    def _tell_waiting(self) -> None:
        waiting = self._waiting
        self._waiting = []
        for packet in waiting:
            want = packet.message
            if self._versions.get(want.weights) != want.version:
                self._waiting.append(packet)
                continue
            memory = [self._weights[want.weights]] if want.wants_memory else []
            self._net.send(packet.sender, p.HaveWeights(self.generation, want.weights, want.version), segments=memory)

    def _forget(self, message: p.Forget) -> None:
        for number in message.weights:
            self._weights.pop(number, None)
            self._versions.pop(number, None)
        self._summands.forget(message.weights)

    def _send_sums(self) -> None:
        summands = self._summands
        pushed = summands.pushed
        if not pushed or not summands.has_slices(pushed.at_home):
            return
        if self._unsent[0] != pushed.ticket:
            self._unsent = (pushed.ticket, deque(in_messages(pushed.pieces)))
        unsent = self._unsent[1]
        is_last = pushed.at_home[1] == pushed.total
        while unsent and (is_last or summands.from_below):
            terms = [summands.terms(piece) for piece in unsent.popleft()]
            for own, later in zip(terms, () if is_last else summands.from_below.popleft()):
                own.append(later)
            self._net.send(self._upper, p.PartialSum(self.generation, pushed.ticket), list(map(add_up, terms)))
