"""Traces a Program's training pass, network and loss, at any number of rows."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx

from raymx import seeding
from raymx.batch import BatchShape
from raymx.errors import gist
from raymx.mxnet_private import gluon_parameters
from raymx.mxnet_private.shape_only import replace_cached_op
from raymx.network.attributes import Attributes, blank_copy, layers_of
from raymx.network.block.runner import BlockProgram, call_block, call_loss
from raymx.network.graph import Graph
from raymx.network.losses import as_list, with_leaves
from raymx.network.operators import OUTPUT
from raymx.network.program import Program
from raymx.network.symbol.runner import SymbolProgram
from raymx.splitting.tracer import DATA, LABEL, WEIGHT, Node, ReadsValues, Tracer

READS_VALUES = "reads an array's values in Python"
DRAWS = "draws from NumPy's or Python's random numbers"


@dataclass
class Trace:
    """One pass. Its numbers are places among the `nodes`."""

    rows: int
    nodes: list[Node]
    start: int
    loss_start: int | None = None  # None if the network did not come to its end.
    outputs: list[int | str] = field(default_factory=list)  # Text stands for one that is no array.
    heads: list[int] = field(default_factory=list)  # A Symbol's loss layers.
    parts: list[int] = field(default_factory=list)  # Of the loss function's value.
    problem: str | None = None  # What ended it early, or keeps it from standing for other passes.
    is_complete: bool = False
    has_raised: bool = False
    is_networks_problem: bool = False

    def note_problem(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            self.is_networks_problem = self.loss_start is None


class TracedGraph:
    """A hybridized Block's graph within a trace. It takes the place of a hybridized Block's CachedOp."""

    def __init__(self, tracer: Callable[[], Tracer], symbol: Any, plain: Any) -> None:
        self._tracer = tracer
        self._graph = Graph(symbol)
        self._names = symbol.list_inputs()
        self._plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __call__(self, *arrays: Any) -> Any:
        outputs = self._tracer().call_graph(self._graph, dict(zip(self._names, arrays)))
        return outputs[0] if len(outputs) == 1 else outputs


class Passes:
    """Traces a Program's passes. It has a copy of the Block and the loss, which each trace leaves as it was."""

    def __init__(self, program: Program, *, is_training: bool = True) -> None:
        self.program = dataclasses.replace(program, has_sync_batch_norm=False)  # So that such layers show as they are.
        self._is_training = is_training
        self._tracer = Tracer()
        with program.mode.active():
            self._block, self._loss, self._parameters = blank_copy(getattr(program, "block", None), program.loss)
        self.attributes = Attributes(self._block, self._loss)
        for layer in layers_of(self._block, self._loss):
            if isinstance(layer, mx.gluon.HybridBlock):
                replace_cached_op(layer, lambda *given: TracedGraph(lambda: self._tracer, *given))

    def trace(self, shape: BatchShape, make_up: Callable[[Sequence[Node], int], float] | None = None) -> Trace:
        with self.tracing(Tracer(make_up)):
            return self.run(shape)

    @contextlib.contextmanager
    def tracing(self, tracer: Tracer) -> Iterator[None]:
        """For any number of calls of `run`, each of which sees what the last has left in the attributes."""
        self._tracer = tracer
        with self.program.mode.active(), seeding.preserved(), self.attributes.preserved(tracer.lacks_values):
            yield

    def run(self, shape: BatchShape) -> Trace:
        tracer = self._tracer
        trace = Trace(shape.rows, tracer.nodes, len(tracer.nodes))
        try:
            with tracer.active(), mx.autograd.record() if self._is_training else contextlib.nullcontext():
                self._run(trace, shape)
            trace.is_complete = True
        except ReadsValues:
            trace.note_problem(READS_VALUES)
        except Exception as error:
            trace.has_raised = True
            trace.note_problem(f"fails on {shape.rows} row(s) ({gist(error)[:200]})")
        return trace

    def _run(self, trace: Trace, shape: BatchShape) -> None:
        program = self.program
        tracer = self._tracer
        weights = {
            each.name: tracer.new_array(WEIGHT, each.name, each.shape, each.dtype) for each in program.layout.tensors
        }
        for name in weights.keys() & self._parameters.keys():
            gluon_parameters.adopt(self._parameters[name], weights[name])
        inputs = [
            tracer.new_array(
                LABEL if each.is_label else DATA, each.name, own[: len(own) - each.is_squeezed], each.dtype
            )
            for each, own in zip(program.inputs, shape.shapes)
        ]
        data = [array for each, array in zip(program.inputs, inputs) if not each.is_label]
        labels = inputs[len(data) :]
        outputs: Any
        with self._noting_draws(trace):
            if isinstance(program, BlockProgram):
                outputs = call_block(self._block, self._loss, data, labels if program.passes_labels else [])
            else:
                assert isinstance(program, SymbolProgram)
                graph, names = program.graph(shape.bucket)
                arrays = weights | dict(zip(names, inputs))
                if self._loss is None:
                    self._add_loss_layers(trace, graph, arrays)
                    return
                outputs = tracer.call_graph(graph, arrays)
                outputs = outputs[0] if len(outputs) == 1 else outputs
        leaves = as_list(outputs)
        trace.outputs = [tracer.place_of(each) if isinstance(each, mx.nd.NDArray) else repr(each) for each in leaves]
        trace.loss_start = len(tracer.nodes)
        given = [
            each if isinstance(place, str) else tracer.new_array(OUTPUT, "", each.shape, each.dtype, [place])
            for each, place in zip(leaves, trace.outputs)
        ]
        with self._noting_draws(trace):
            parts = as_list(call_loss(self._loss, with_leaves(outputs, iter(given)), labels))
        trace.parts = [tracer.place_of(each) for each in parts]

    def _add_loss_layers(self, trace: Trace, graph: Graph, arrays: dict[str, Any]) -> None:
        places = self._tracer.add_graph(graph, arrays)
        trace.outputs = [places[entry[0], entry[1]] for entry in graph.outputs]
        trace.heads = [min(place for entry, place in places.items() if entry[0] == at) for at in graph.heads]
        trace.loss_start = len(trace.nodes)

    @contextlib.contextmanager
    def _noting_draws(self, trace: Trace) -> Iterator[None]:
        before = seeding.save_state()
        yield
        if seeding.save_state() != before:
            trace.note_problem(DRAWS)


def ancestors(nodes: Sequence[Node], places: Sequence[int], stops_at: Callable[[Node], bool] | None = None) -> set[int]:
    """These nodes, and all that they are computed from. It does not look behind a node that it `stops_at`."""
    seen = set(places)
    waiting = list(seen)
    while waiting:
        node = nodes[waiting.pop()]
        earlier = set() if stops_at and stops_at(node) else set(node.inputs) - seen
        seen |= earlier
        waiting += earlier
    return seen


def descendants(nodes: Sequence[Node], is_source: Callable[[int], bool]) -> set[int]:
    found: set[int] = set()
    for place, node in enumerate(nodes):
        if is_source(place) or not found.isdisjoint(node.inputs):
            found.add(place)
    return found
