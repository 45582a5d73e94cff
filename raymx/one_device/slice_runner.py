"""Runs one slice of each call on a worker. It keeps a call's tape from the forward pass until the backward pass."""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.errors import InputError
from raymx.mxnet_private import gluon_parameters
from raymx.mxnet_private.arrays import HOST, Staged, address_of, overwrite, rows_of, to_ndarray, values_in_place, view
from raymx.network import batch_norm, losses
from raymx.network.batch_norm import backward_pass
from raymx.one_device.block_traces import BlockTracer
from raymx.one_device.buffers import FlatLayout
from raymx.one_device.program import BlockCallProgram, Network, PassProgram
from raymx.protocol import one_device as p
from raymx.wire.segment import Segment

_MOST_NETWORKS = 32


class Statistics(NamedTuple):
    """What one BatchNorm has seen of the whole batch."""

    weights: tuple[int, ...]  # The places of its running mean and variance.
    values: np.ndarray
    momentum: float


class SliceGradients(NamedTuple):
    """What a slice's backward pass gives, besides the dense gradients of the weights."""

    inputs: list[np.ndarray]
    sparse: dict[int, tuple[np.ndarray, np.ndarray]]  # By weight, the ids and values of its rows.
    idle: list[int]  # The weights that it has not come to.
    statistics: list[Statistics]  # The latest batch first.


class Arrays:
    """The NDArrays for one buffer of weights, and for their gradients."""

    def __init__(self, memory: np.ndarray, layout: FlatLayout, ctx: Any) -> None:
        self.layout = layout
        self.segment = Segment.create(layout.nbytes)  # Of the gradients.
        self._memory = memory
        self._ctx = ctx
        self._values: dict[tuple[int, bool], Any] = {}  # By place, and by whether it is a copy.
        self._vectors: list[tuple[np.ndarray, np.ndarray]] = []  # Each copy's memory, and its source.
        self._copies: list[tuple[Any, Any]] = []
        self._versions = {False: -1, True: -1}  # Of the vectors, and of the other copies.
        self._places: dict[int, int] = {}  # Of vectors, by address.
        self._gradients: dict[int, Staged] = {}
        self._statistics: list[tuple[int, Statistics]] = []

    def value(self, place: int, *, may_reorder: bool) -> Any:
        """MXNet also writes into vectors that it is only meant to read, such as BatchNorm's gamma."""
        shared = self.layout.tensor_in(self._memory, place)
        is_copy = may_reorder or self._ctx != HOST or shared.ndim < 2
        if (place, is_copy) not in self._values:
            self._values[place, is_copy] = self._new_copy(place, shared) if is_copy else view(shared)
        return self._values[place, is_copy]

    def _new_copy(self, place: int, shared: np.ndarray) -> Any:
        copy = to_ndarray(shared, ctx=self._ctx)
        if shared.ndim < 2 and self._ctx == HOST:
            self._vectors.append((values_in_place(copy), shared))
        else:
            self._copies.append((copy, view(shared)))
        if shared.ndim == 1:
            self._places[address_of(copy)] = place
            batch_norm.listeners[address_of(copy)] = self
        return copy

    def refresh(self, version: int, *, may_reorder: bool) -> None:
        if self._versions[False] != version:
            self._versions[False] = version
            for own, shared in self._vectors:
                np.copyto(own, shared)
        if self._versions[True] != version and (may_reorder or self._ctx != HOST):
            self._versions[True] = version
            for copy, source in self._copies:
                overwrite(copy, source)

    def gradient(self, place: int) -> Staged:
        if place not in self._gradients:
            self._gradients[place] = Staged(self.layout.tensor_in(self.segment.bytes, place), self._ctx)
        return self._gradients[place]

    def note_statistics(self, aux: Any, forward_pass: int, statistics: np.ndarray, momentum: float) -> None:
        places = tuple(self._places[address_of(each)] for each in aux)
        self._statistics.append((forward_pass, Statistics(places, statistics, momentum)))

    def take_statistics(self) -> list[Statistics]:
        noted = self._statistics
        self._statistics = []
        return [each for _, each in sorted(noted, key=lambda pair: -pair[0])]


class _Opened(NamedTuple):
    """A PassProgram that is bound to this worker's weights."""

    program: PassProgram
    arrays: Arrays
    weights: list[Any]  # Those that get a gradient are marked.
    network: Network
    tapes: "weakref.WeakSet[Tape]"


@dataclass(eq=False)
class Tape:
    """What a slice's backward pass needs of its forward pass."""

    opened: _Opened
    inputs: list[Any]
    outputs: list[Any]


class SliceRunner:
    """Runs one slice of each call.

    Its methods are for one thread, since MXNet's generators and oneDNN's primitives belong to a thread.
    """

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self._arrays: dict[int, Arrays] = {}  # By the number of the weights.
        self._opened: OrderedDict[tuple[int, int], _Opened] = OrderedDict()  # By those of program and weights.
        self._checked: set[tuple[int, int]] = set()

    def forget(self, programs: Sequence[int], weights: Sequence[int]) -> None:
        for number in weights:
            self._arrays.pop(number, None)
        for key in [each for each in self._opened if each[0] in programs or each[1] in weights]:
            del self._opened[key]
        self._checked = {each for each in self._checked if each[0] not in programs}

    def _open(self, order: p.Forward, program: PassProgram, memory: np.ndarray) -> _Opened:
        key = (order.program, order.weights)
        if key not in self._opened:
            if order.weights not in self._arrays:
                self._arrays[order.weights] = Arrays(memory, FlatLayout(program.forms), self._ctx)
            arrays = self._arrays[order.weights]
            weights = [arrays.value(at, may_reorder=program.may_reorder).detach() for at in range(len(program.forms))]
            gradients = [arrays.gradient(place).nd for place in program.dense]
            for shape, dtype in (program.forms[place] for place in program.sparse):
                gradients.append(mx.nd.sparse.zeros("row_sparse", shape, self._ctx, dtype=dtype))
            mx.autograd.mark_variables([weights[place] for place in program.dense + program.sparse], gradients)
            self._opened[key] = _Opened(program, arrays, weights, program.open(weights), weakref.WeakSet())
            if len(self._opened) > _MOST_NETWORKS:
                self._opened.popitem(last=False)
        self._opened.move_to_end(key)
        return self._opened[key]

    def check(self, order: p.Forward, piece: p.PassSlice, program: PassProgram, inputs: Sequence[np.ndarray]) -> None:
        """The Block's code may depend on something that only the script's process has. For the worker's own thread."""
        if isinstance(program, BlockCallProgram) and (order.program, piece.check) not in self._checked:
            with program.modes.numpy.active():
                tracer = BlockTracer(*program.copy(), dict(zip(program.names, program.forms)), program.modes)
                trace = tracer.trace(program.arguments, [(each.shape, each.dtype.name) for each in inputs])
            if trace.digest() != piece.check:
                raise InputError(trace.problem or "calls other operators than it does in the script's process")
            self._checked.add((order.program, piece.check))

    def forward(
        self,
        order: p.Forward,
        piece: p.PassSlice,
        program: PassProgram,
        memory: np.ndarray,
        given: Sequence[np.ndarray],
    ) -> tuple[Tape, list[np.ndarray]]:
        with program.modes.numpy.active(), mx.Context(self._ctx):
            opened = self._open(order, program, memory)
            opened.arrays.refresh(order.version, may_reorder=program.may_reorder)
            inputs = [to_ndarray(each, ctx=self._ctx) for each in given]
            for place in order.marked:
                inputs[place].attach_grad()
            if piece.seed:
                mx.random.seed(piece.seed)
            with program.modes.active():
                outputs = opened.network(inputs)
            tape = Tape(opened, inputs, outputs)
            opened.tapes.add(tape)
            return tape, [each.asnumpy() for each in outputs]

    def backward(self, order: p.Backward, tape: Tape, gradients: Sequence[np.ndarray | None]) -> SliceGradients:
        """It waits for single arrays: in local mode, the engine is waiting for this very pass."""
        program, arrays, weights, _, tapes = tape.opened
        tapes.discard(tape)
        with program.modes.numpy.active():
            arrays.refresh(order.version, may_reorder=program.may_reorder)
            pairs = [(head, each) for head, each in zip(tape.outputs, gradients) if each is not None]
            if isinstance(program, BlockCallProgram):  # It may have detached some.
                pairs = [(head, each) for head, each in pairs if losses.is_recorded(head)]
            heads = [head for head, _ in pairs]
            head_gradients = [to_ndarray(each, ctx=self._ctx) for _, each in pairs]
            with backward_pass():
                if heads:  # Letting go of a graph spoils the others that read the same weights without a gradient.
                    mx.autograd.backward(heads, head_gradients, retain_graph=bool(tapes), train_mode=order.is_training)
            idle = [
                place for place in program.dense + program.sparse if not gluon_parameters.take_freshness(weights[place])
            ]
            for place in program.dense:
                gradient = arrays.gradient(place)
                gradient.download()
                gradient.source.wait_to_read()
                if place in idle:
                    gradient.host.fill(0)
            inputs = [tape.inputs[place].grad.asnumpy() for place in order.inputs]
            sparse = {place: rows_of(weights[place].grad) for place in program.sparse if place not in idle}
            return SliceGradients(inputs, sparse, idle, arrays.take_statistics())
