"""The call of a graph: that of a hybridized Block, or a pass of a Module's executor."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import xxhash

from raymx.mxnet_private import calls
from raymx.network.losses import as_list
from raymx.one_device import plans
from raymx.one_device.graph_plans import GraphPlan, GraphPlanner
from raymx.one_device.plans import Stay, Weight, form_of
from raymx.one_device.program import Modes, as_kind
from raymx.one_device.router import Cut, Known, Router, problem_of_arrays


@dataclass
class _Graph:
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
) -> Cut | Stay:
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
    return Cut(plan, plan.tail(cut.outputs, {**inputs, **{name: each.array for name, each in weights.items()}}))


# Hybridized Blocks.


def shape_key(call: calls.GraphCall) -> Hashable:
    shapes = [array.shape for array, parameter in zip(call.arrays, call.parameters) if parameter is None]
    return id(call.symbol), mx.autograd.is_recording(), *shapes


def call_hybridized(router: Router, call: calls.GraphCall) -> Cut | Stay:
    known = router.known(call.block)
    if known.details is None or known.details.symbol is not call.symbol:
        known.details = _Graph.of(call.symbol)
        known.small.clear()
    variables = list(zip(known.details.names, call.arrays, call.parameters))
    inputs = {name: array for name, array, parameter in variables if parameter is None}
    weights = {name: Weight.of(array, each.grad_req) for name, array, each in variables if each is not None}
    cut = _call(router, known, known.details, inputs, weights, call.is_static) if weights else plans.NO_WEIGHTS
    if isinstance(cut, Cut):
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

    def forward(self, router: Router, known: Known, outputs: Sequence[Any], *, is_train: bool) -> Cut | Stay:
        is_recording = is_train and self._trains
        with (mx.autograd.record if is_recording else mx.autograd.pause)(train_mode=is_train):
            cut = _call(router, known, self._graph, self.inputs, self._weights, False)
        if isinstance(cut, Cut):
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
