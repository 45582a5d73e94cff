"""The call of a graph, and its plan: that of a hybridized Block, or a pass of a Module's executor."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mxnet as mx
import xxhash

from raymx.errors import gist
from raymx.mxnet_private import calls
from raymx.network.graph import Graph
from raymx.network.losses import as_list
from raymx.network.operators import has_statistics
from raymx.one_device import plans
from raymx.one_device.buffers import Form
from raymx.one_device.plans import Plan, Planning, Stay, Way, Weight, form_of
from raymx.one_device.program import GraphProgram, Modes, as_kind
from raymx.one_device.router import CutCall, Known, Router, problem_of_arrays
from raymx.plan.slices import cut_batch
from raymx.splitting.passes import ancestors, descendants
from raymx.splitting.rows import Flow
from raymx.splitting.tracer import DATA, WEIGHT, Node, Tracer

_ENOUGH = 0.8  # The share of the work in a head that makes it needless to try other axes.


@dataclass(eq=False, kw_only=True)
class GraphPlan(Plan):
    """The Plan for a call of a graph."""

    inputs: tuple[str, ...]  # Those that its head reads.
    tail: "Tail | None"


class Tail:
    """The end of a graph that needs the whole batch. It runs in the script's process."""

    def __init__(self, symbol: Any, joined: Sequence[tuple[int, int]]) -> None:
        graph = Graph(symbol)
        self._joined_names = [f"raymx_joined{place}" for place in range(len(joined))]
        variables = {entry: graph.add_variable(name) for entry, name in zip(joined, self._joined_names)}
        for inputs in [graph.outputs, *(node["inputs"] for node in graph.nodes)]:
            inputs[:] = [variables.get((entry[0], entry[1]), entry) for entry in inputs]
        graph.outputs[:] = [
            graph.add("_copy", entry) if graph.nodes[entry[0]]["op"] == "null" else entry for entry in graph.outputs
        ]
        tail = graph.symbol()
        self._names = tail.list_inputs()
        self._operator = mx.nd.CachedOp(tail, [("inline_limit", 0)])

    def __call__(self, joined: Sequence[Any], arrays: Mapping[str, Any]) -> list[Any]:
        """`arrays` has the whole graph's variables."""
        known = {**arrays, **dict(zip(self._joined_names, joined))}
        return as_list(self._operator(*(known[name] for name in self._names)))


class _Head(NamedTuple):
    """The part of a graph that keeps its rows apart."""

    way: Way
    flows: Sequence[Flow]
    places: list[int]
    joined: list[int]  # Its outputs.
    seconds: float


class GraphPlanner:
    """Finds out from traces how much of a graph can be cut."""

    def __init__(self, symbol: Any, inputs: Mapping[str, Form], weights: Mapping[str, Weight], modes: Modes) -> None:
        self._symbol = symbol
        self._graph = Graph(symbol)
        self._inputs = inputs
        self._weights = weights
        self._modes = modes
        self._nodes: list[Node] = []
        self._outputs: list[int] = []

    def _trace(self, forms: Sequence[Form]) -> tuple[list[Node], list[int]]:
        tracer = Tracer()
        arrays = {name: tracer.new_array(WEIGHT, name, *each.form) for name, each in self._weights.items()}
        arrays |= {name: tracer.new_array(DATA, name, *form) for name, form in zip(self._inputs, forms)}
        places = tracer.add_graph(self._graph, arrays)
        return tracer.nodes, [places[entry[0], entry[1]] for entry in self._graph.outputs]

    def _gain(self, places: Sequence[int], outputs: Sequence[int]) -> float:
        return plans.gain(self._nodes, places, outputs, is_recording=self._modes.is_recording)

    def plan(self, planning: Planning, is_static: bool) -> GraphPlan | Stay:
        forms = list(self._inputs.values())
        try:
            self._nodes, self._outputs = self._trace(forms)
        except mx.MXNetError as error:
            return Stay(f"has shapes that cannot be inferred ({gist(error)[:200]})")
        everything = range(len(self._nodes))
        if self._gain(everything, ()) <= 1:
            return plans.TooSmall()
        sizes = planning.sizes()
        heads: list[_Head] = []
        reasons = []
        for way in plans.ways_to_cut(forms):
            try:
                parts = {rows: self._trace(way.forms(forms, rows))[0] for rows in way.slice_rows(sizes)}
            except mx.MXNetError as error:
                reasons.append(f"fails on a slice of its rows ({gist(error)[:200]})")
                continue
            head = self._head(way, plans.follow_rows(self._nodes, way.rows, parts))
            reasons.append(next((each.reason for each in head.flows if each.kind == "mixed"), ""))
            has_weights = any(self._nodes[place].op == WEIGHT for place in head.places)
            if has_weights and self._gain(head.places, head.joined) > 1:
                heads.append(head)
            if head.seconds > _ENOUGH * plans.seconds_of(self._nodes, everything):
                reasons = [plans.TooSmall.reason]
                break
        if not heads:
            return Stay(reasons[0] if reasons else "has only one row", sizes=sizes)
        return self._plan_of(max(heads, key=lambda each: each.seconds), planning, sizes, is_static)

    def _head(self, way: Way, flows: Sequence[Flow]) -> _Head:
        """What is the same for every slice is computed in each half that needs it."""
        nodes = self._nodes
        tail = descendants(nodes, lambda place: flows[place].kind == "mixed")
        read = dict.fromkeys([*self._outputs, *(each for place in sorted(tail) for each in nodes[place].inputs)])
        joined = [place for place in read if place not in tail and nodes[place].entry and flows[place].kind != "same"]
        places = sorted(ancestors(nodes, joined))
        return _Head(way, flows, places, joined, plans.seconds_of(nodes, places))

    def _plan_of(self, head: _Head, planning: Planning, sizes: plans.Sizes, is_static: bool) -> GraphPlan:
        nodes = [self._nodes[place] for place in head.places]
        entries = [entry for place in head.joined if (entry := self._nodes[place].entry)]
        names = tuple(node.attrs["name"] for node in nodes if node.op == WEIGHT)
        inputs = tuple(node.attrs["name"] for node in nodes if node.op == DATA)
        weights = [self._weights[name] for name in names]
        program = GraphProgram(
            modes=self._modes,
            names=names,
            forms=tuple(each.form for each in weights),
            dense=plans.places_with(weights, "default", self._modes),
            sparse=plans.places_with(weights, "row_sparse", self._modes),
            may_reorder=not self._modes.is_training,
            json=self._graph.part(*([*entry, 0] for entry in entries)).tojson(remove_amp_cast=False),
            inputs=inputs,
            is_static=is_static,
        )
        axes = dict(zip(self._inputs, head.way.axes))
        return GraphPlan(
            shared=planning.share(program, lambda: program),
            sizes=sizes,
            row_ranges=cut_batch(head.way.rows, sizes),
            axes=tuple(axes[name] for name in inputs),
            rules=[head.flows[place].as_rule(self._nodes[place].shape, head.way.rows) for place in head.joined],
            may_draw=plans.any_draws(nodes, self._modes),
            has_batch_norm=self._modes.is_training and any(has_statistics(each.op, each.attrs) for each in nodes),
            reached=range(len(inputs)),
            inputs=inputs,
            tail=None if head.joined == self._outputs else Tail(self._symbol, entries),
        )


@dataclass
class _Graph:
    """A Symbol with its inputs' names, and a digest by which its plans are found."""

    symbol: Any
    names: list[str]
    digest: int

    @classmethod
    def of(cls, symbol: Any) -> "_Graph":
        return cls(
            symbol, symbol.list_inputs(), xxhash.xxh3_128_intdigest(symbol.tojson(remove_amp_cast=False).encode())
        )


def _call(
    router: Router,
    known: Known,
    graph: _Graph,
    inputs: Mapping[str, Any],
    weights: Mapping[str, Weight],
    is_static: bool,
) -> CutCall | Stay:
    """The outputs are those of the whole graph."""
    if len(inputs) + len(weights) < len(graph.names):
        return Stay("has two variables of one name")
    if stay := problem_of_arrays(list(inputs.values()), weights):
        return stay
    modes = Modes.current()
    forms = {name: form_of(each) for name, each in inputs.items()}
    key = (graph.digest, modes, is_static, *forms.items(), *(each[1:] for each in weights.values()))
    plan = router.plan(key, lambda: GraphPlanner(graph.symbol, forms, weights, modes).plan(router.planning, is_static))
    if isinstance(plan, Stay):
        return plan
    assert isinstance(plan, GraphPlan)
    cut = router.run(key, plan, known, [inputs[name] for name in plan.inputs], weights)
    if isinstance(cut, Stay) or not plan.tail:
        return cut
    return CutCall(plan, plan.tail(cut.outputs, {**inputs, **{name: each.array for name, each in weights.items()}}))


# Hybridized Blocks.


def shape_key(call: calls.GraphCall) -> Hashable:
    shapes = [array.shape for array, parameter in zip(call.arrays, call.parameters) if parameter is None]
    return id(call.symbol), mx.autograd.is_recording(), *shapes


def call_hybridized(router: Router, call: calls.GraphCall) -> CutCall | Stay:
    known = router.known(call.block)
    if known.details is None or known.details.symbol is not call.symbol:
        known.details = _Graph.of(call.symbol)
        known.small.clear()
    variables = list(zip(known.details.names, call.arrays, call.parameters))
    inputs = {name: array for name, array, parameter in variables if parameter is None}
    weights = {name: Weight.of(array, each.grad_req) for name, array, each in variables if each is not None}
    cut = _call(router, known, known.details, inputs, weights, call.is_static) if weights else plans.NO_WEIGHTS
    if isinstance(cut, CutCall):
        return cut._replace(outputs=[as_kind(each, calls.is_numpys(call.symbol)) for each in cut.outputs])
    known.note_small(shape_key(call), cut)
    return cut


# Executors.


class ExecutorPasses:
    """An executor's passes as calls under autograd, on its own arrays."""

    def __init__(self, executor: Any) -> None:
        self.recorded: list[Any] | None = None  # The outputs of the last forward pass, if it can have a backward pass.
        self.cut_as: bool | None = None  # The `is_train` of the last forward pass, if that was cut.
        self._graph = _Graph.of(calls.symbol_of(executor))
        requests = {name: each for name, each in calls.gradient_requests(executor).items() if each != "null"}
        arrays = executor.arg_dict | executor.aux_dict
        arrays |= {name: arrays[name].detach() for name in arrays if arrays[name].stype == "default"}
        gradients = [executor.grad_dict[name] for name in requests]
        self._is_dense = all(each.stype == "default" for each in arrays.values())
        if self._is_dense:
            mx.autograd.mark_variables([arrays[name] for name in requests], gradients, list(requests.values()))
        self._trains = bool(requests)
        self.inputs = {name: arrays.pop(name) for name in calls.input_names(executor)}
        self._weights = {name: Weight.of(each, requests.get(name, "null")) for name, each in arrays.items()}

    def forward(self, router: Router, known: Known, outputs: Sequence[Any], *, is_train: bool) -> CutCall | Stay:
        is_recording = is_train and self._trains
        with (mx.autograd.record if is_recording else mx.autograd.pause)(train_mode=is_train):
            cut = _call(router, known, self._graph, self.inputs, self._weights, False)
        if isinstance(cut, CutCall):
            self.cut_as = is_train
            self.recorded = cut.outputs if is_recording else None
            with mx.autograd.pause():
                for result, output in zip(cut.outputs, outputs):
                    result.copyto(output)
        return cut

    def backward(self, given: Any, *, is_train: bool) -> None:
        """As in an executor, it may be done again."""
        assert self.recorded
        if isinstance(given, Mapping):
            given = [given[name] for name in self._graph.symbol.list_outputs()]
        gradients = as_list(given)
        gradients += [None] * (len(self.recorded) - len(gradients))
        mx.autograd.backward(self.recorded, gradients, retain_graph=True, train_mode=is_train)
