"""One call that is cut: its forward pass on the workers, and then its backward pass, through any failures."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.network.outputs import cut_gradient, join
from raymx.one_device.buffers import add_up, for_each, in_messages, piece_in
from raymx.one_device.members import Members
from raymx.one_device.plans import Plan
from raymx.one_device.slice_runner import SliceGradients
from raymx.one_device.weights import SharedWeights
from raymx.plan.rows import derive_seed
from raymx.protocol import one_device as p
from raymx.wire.packet import to_frames


class Call:
    """One call that is cut over the workers.

    It keeps its inputs, its seed and any overwritten weights, so workers that lack its tape can compute that again.
    """

    def __init__(
        self, members: Members, plan: Plan, weights: SharedWeights, inputs: Sequence[np.ndarray], seed: int | None
    ) -> None:
        self.number = next(members.membership.numbers)
        self.plan = plan
        self.weights = weights
        self.earlier: dict[p.Piece, np.ndarray] = {}
        self.rows = [len(each) for each in plan.row_ranges]
        self._members = members
        self._inputs = inputs
        self._seed = seed
        self._marked: list[int] = []
        self._places: dict[str, range] = {}  # By worker, its slices.
        self._from_below: dict[p.Piece, np.ndarray] = {}  # The sums of the other nodes.
        self._taped_in = -1  # The generation whose workers hold the tape.

    def _slices(self, places: range) -> list[p.PassSlice]:
        def seed_of(index: int) -> int:
            return 0 if self._seed is None else derive_seed(self._seed, "slice", index) or 1

        return [p.PassSlice(index, seed_of(index), self.plan.checks.get(self.rows[index], 0)) for index in places]

    def _header(self, ticket: int, places: range) -> tuple[int, int, int, int, int, list[p.PassSlice], int]:
        weights = self.weights
        generation = self._members.generation
        return generation, ticket, self.number, weights.number, weights.version, self._slices(places), len(self.rows)

    def _inputs_of(self, index: int) -> list[np.ndarray]:
        rows = self.plan.row_ranges[index]
        return [
            array if axis is None else array[(slice(None),) * axis + (slice(rows.start, rows.stop),)]
            for array, axis in zip(self._inputs, self.plan.axes)
        ]

    def _forward_once(self) -> list[list[np.ndarray]]:
        members = self._members
        # Workers that take turns on one thread cannot wait for each other. The bits are the same on one.
        is_alone = members.membership.fleet.shares_process and self.plan.has_batch_norm
        self._places = members.assigner.assign(self.plan.row_ranges, members.workers[0] if is_alone else None)
        members.publish(self.weights, list(self._places))
        ticket = members.new_ticket()
        shared = self.plan.shared
        for name, places in self._places.items():
            order = p.Forward(*self._header(ticket, places), shared.key, self._marked)
            members.send(name, order, to_frames(list(map(self._inputs_of, places))))
        answers = members.await_answers("a forward pass", is_new=not shared.workers >= self._places.keys())
        shared.workers.update(self._places)
        self._taped_in = members.generation
        return list(itertools.chain(*answers))

    def forward(self, marked: Sequence[int]) -> list[np.ndarray]:
        """`marked` is a guess at the inputs whose gradients will be wanted."""
        self._marked = list(marked)
        by_slice = self._members.despite_failures(self._forward_once, "a forward pass")
        self._members.membership.note_progress()
        return [join(rule, arrays, self.rows) for rule, *arrays in zip(self.plan.rules, *by_slice)]

    def _backward_once(
        self, by_slice: Sequence[Any], inputs: list[int], pieces: list[p.Piece], is_training: bool
    ) -> list[SliceGradients]:
        members = self._members
        if self._taped_in != members.generation or not set(inputs) <= set(self._marked):
            self._marked = inputs
            present = self.weights.exchange(self.earlier)
            try:
                self._forward_once()
            finally:
                self.weights.exchange(present)
        members.publish(self.weights, list(self._places))
        ticket = members.new_ticket()
        at_home: dict[str, tuple[int, int]] = {}
        for name, places in self._places.items():
            at_home[members.homes[name]] = (at_home.get(members.homes[name], (places.start, 0))[0], places.stop)
        self._taped_in = -1
        for name, places in self._places.items():
            order = p.Backward(*self._header(ticket, places), is_training, inputs, pieces, at_home[members.homes[name]])
            members.send(name, order, to_frames(by_slice[places.start : places.stop]))
        due = 0 if list(at_home) == [m.COORDINATOR] else len(in_messages(pieces))
        is_summed = lambda: len(members.summands.from_below) == due  # noqa: E731
        return list(itertools.chain(*members.await_answers("a backward pass", is_new=False, and_until=is_summed)))

    def backward(
        self, gradients: Sequence[np.ndarray | None], inputs: list[int], weights: Collection[int], *, is_training: bool
    ) -> list[SliceGradients]:
        """Given those of the outputs. Call `add_up` for these dense `weights` before anything else."""
        by_output = [
            [None] * len(self.rows) if each is None else cut_gradient(rule, each, self.rows)
            for rule, each in zip(self.plan.rules, gradients)
        ]
        pieces = [piece for place in weights for piece in self.weights.layout.pieces[place]]
        results = self._members.despite_failures(
            lambda: self._backward_once(list(zip(*by_output)), inputs, pieces, is_training), "a backward pass"
        )
        self._members.membership.note_progress()
        self._from_below = dict(zip(pieces, itertools.chain(*self._members.summands.from_below)))
        return results

    def add_up(self, place: int, out: np.ndarray) -> None:
        """Writes the gradient of a dense weight into `out`, which is flat."""
        pieces = self.weights.layout.pieces[place]

        def add_piece(piece: p.Piece) -> None:
            later = [self._from_below.pop(piece)] if piece in self._from_below else []
            within = piece._replace(start=piece.start - pieces[0].start, stop=piece.stop - pieces[0].start)
            add_up(self._members.summands.terms(piece) + later, piece_in(out.view(np.uint8), within))

        for_each(pieces, add_piece)

    def join_input_gradient(self, place: int, by_slice: Sequence[np.ndarray]) -> np.ndarray:
        axis = self.plan.axes[place]
        return add_up(by_slice) if axis is None else np.concatenate(by_slice, axis)
