"""A worker's or a rank's link to its home: the server that it pushes gradients to, and reads weights from."""

from collections.abc import Sequence

import numpy as np

from raymx import protocol as m
from raymx.plan.gradients import Part, add_sparse, are_siblings, sparse_to_arrays
from raymx.plan.layout import Layout
from raymx.wire.codec import WireCodec
from raymx.wire.packet import Network, Packet
from raymx.wire.segment import Segment

Stack = list[tuple[int, Part]]  # Sums of subtrees of slices, in order, each with the slot of its buffer.


class GradientBuffers:
    """A worker's shared memory for gradients. Passes write to slot 0. The other slots hold sums of slices."""

    def __init__(self, layout: Layout) -> None:
        self.segments: list[Segment] = []
        self._layout = layout
        self._flats: list[np.ndarray] = []

    def __getitem__(self, slot: int) -> np.ndarray:
        while len(self._flats) <= slot:
            dtype = np.dtype(self._layout.gradient_dtype)
            self.segments.append(Segment.create(self._layout.gradient_size * dtype.itemsize))
            self._flats.append(self.segments[-1].bytes.view(dtype)[: self._layout.gradient_size])
        return self._flats[slot]

    def add(self, stack: Stack, part: Part, total: int, *, is_last: bool) -> None:
        """Adds the slice in slot 0 to its siblings in the tree, or else moves it out of the next slice's way."""
        slot = 0
        while stack and are_siblings(stack[-1][1].span, part.span, total):
            slot, left = stack.pop()
            with np.errstate(over="ignore", invalid="ignore"):  # The servers notice, and the step is skipped.
                np.add(left.flat, part.flat, out=left.flat)
            part = Part((left.span[0], part.span[1]), left.flat, add_sparse(left.sparse, part.sparse))
        if slot == 0 and not is_last:
            slot = len(stack) + 1
            np.copyto(self[slot], part.flat)
            part = part._replace(flat=self[slot])
        stack.append((slot, part))


class Home:
    """A worker's or a rank's link to its home server.

    A home that `is_near` shares memory with us. From any other, the weights arrive as Updates.
    """

    def __init__(self, net: Network, codec: WireCodec, name: str, *, is_near: bool, group: int = 0) -> None:
        self.name = name
        self.is_near = is_near
        self.weights: np.ndarray | None = None  # A near home sends its memory with its first Weights.
        self._net = net
        self._codec = codec
        self._group = group
        self._generation = 0
        self._sent_segments = 0
        if not is_near:
            self.weights = np.zeros(codec.layout.nbytes, np.uint8)
            codec.use(self.weights)

    def subscribe(self, generation: int, *, is_eager: bool = False) -> None:
        """Asks for the weights, now and after each round of this generation."""
        self._generation = generation
        self._sent_segments = 0
        self._net.send(self.name, m.Subscribe(generation, self.is_near, is_eager, self._group))

    def forget_buffers(self) -> None:
        """The next push brings other segments."""
        self._sent_segments = 0

    def take(self, packet: Packet) -> None:
        """Takes in the memory of a Weights, or the values of an Update."""
        if isinstance(packet.message, m.Update):
            self._codec.absorb(packet.message, packet.arrays)
        elif self.weights is None:
            self.weights = packet.segments[0].bytes

    def push(
        self,
        stack: Stack,
        segments: Sequence[Segment],
        *,
        ticket: int,
        total: int,
        at_home: int,
        shards: list[int] | None = None,
        terms: Sequence[m.UpdateSettings] = (),
    ) -> None:
        """The parts of `stack` lie in `segments`. The other arguments are those of a Push."""
        everything = self._codec.shards(1)[0]
        parts = [part for _, part in stack]
        slots = [slot for slot, _ in stack] if self.is_near else []
        spans = [part.span for part in parts]
        push = m.Push(self._generation, ticket, total, at_home, spans, slots, shards, self._group, list(terms))
        if self.is_near:
            rows = [each for part in parts if part.sparse for each in sparse_to_arrays(part.sparse, everything.sparse)]
            self._net.send(self.name, push, rows, list(segments) if self._sent_segments < len(segments) else [])
            self._sent_segments = len(segments)
        else:
            trimmed = [part._replace(flat=part.flat[everything.span]) for part in parts]
            self._net.send(self.name, push, self._codec.pack_parts(trimmed, everything))
