"""Plans the call of a graph: that of a hybridized Block, or of a Module's executor.

Its *head* keeps the rows apart, and is cut. Its *tail*, if it has one, begins where rows are mixed or a loss layer
comes, and runs on the whole batch in the script's process.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mxnet as mx

from raymx.errors import gist
from raymx.network.graph import Graph
from raymx.network.losses import as_list
from raymx.network.operators import has_statistics
from raymx.one_device import costs, plans
from raymx.one_device.buffers import Form
from raymx.one_device.plans import Plan, Planning, Stay, Way, Weight
from raymx.one_device.program import GraphProgram, Modes
from raymx.plan.slices import cut_batch
from raymx.splitting.passes import ancestors, descendants
from raymx.splitting.rows import Flow
from raymx.splitting.tracer import DATA, WEIGHT, Node, Tracer

_ENOUGH = 0.8  # The share of the work in a head that makes it needless to try other axes.


@dataclass(eq=False, kw_only=True)
class GraphPlan(Plan):
    inputs: tuple[str, ...]  # Those that its head reads.
    tail: "Tail | None"


class Tail:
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
    way: Way
    flows: Sequence[Flow]
    places: list[int]
    joined: list[int]  # Its outputs.
    seconds: float


class GraphPlanner:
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
        return costs.gain(self._nodes, places, outputs, is_recording=self._modes.is_recording)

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
            if head.seconds > _ENOUGH * costs.seconds_of(self._nodes, everything):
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
        return _Head(way, flows, places, joined, costs.seconds_of(nodes, places))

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
