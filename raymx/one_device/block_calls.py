"""The call of a Block's own `forward`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import mxnet as mx
import xxhash

from raymx.mxnet_private import calls, internals, tape
from raymx.network.attributes import Attributes, layers_of
from raymx.one_device import plans
from raymx.one_device.block_plans import BlockPlan, BlockPlanner, KeepsState
from raymx.one_device.block_traces import odd_leaves
from raymx.one_device.buffers import Form
from raymx.one_device.plans import Stay, Weight
from raymx.one_device.program import Modes, Template
from raymx.one_device.router import Cut, Known, Router, problem_of_arrays

_MOST_CALLS_WITH_STATE = 3  # From then on it is not traced again. A first call may only fill a cache.


class _State:
    """All that a call depends on in Python, apart from its arguments. Two are equal if nothing has changed."""

    def __init__(self, block: Any, layers: Sequence[Any], weights: Mapping[str, Weight]) -> None:
        self.holds_recorded_array = False
        attributes = Attributes(block, None)
        saved = attributes.save(self._is_recorded)
        graphs = [calls.graph_of(each) for each in layers]
        others = [each for each in saved.shared.values() if not isinstance(each, mx.gluon.Block | mx.gluon.Parameter)]
        self._kept = (attributes.code, graphs, others)  # No other object gets their ids meanwhile.
        digest = xxhash.xxh3_128(repr([(name, *each[1:]) for name, each in weights.items()]).encode())
        digest.update(repr([(id(each), each.name, internals.is_hybridized(each)) for each in layers]).encode())
        digest.update(repr([id(each) for each in (*attributes.code, *graphs)]).encode())
        for name, value in saved.values.items():
            digest.update(name.encode() + (value if isinstance(value, bytes) else ascii(value).encode()))
        self._digest = digest.intdigest()

    def _is_recorded(self, thing: Any) -> bool:
        is_recorded = isinstance(thing, mx.nd.NDArray) and tape.may_need_gradient(thing)
        self.holds_recorded_array |= is_recorded
        return is_recorded

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _State) and self._digest == other._digest


def found_small(known: Known, block: Any, forms: Sequence[Form], modes: Modes) -> Stay | None:
    count = calls.layer_count(block)
    found = known.lasting or known.small.get(count) or known.small.get((count, *forms, modes))
    if found or (count, len(forms), modes) not in known.last_small:
        return found
    # A call's work grows at most with the square of its inputs, so one that is a little larger needs no trace.
    earlier, verdict = known.last_small[count, len(forms), modes]
    growth = max(math.prod(now) / max(1, math.prod(before)) for (now, _), (before, _) in zip(forms, earlier))
    return verdict if verdict.gain * max(1, growth) ** 2 < 1 else None


def call_block(router: Router, block: Any, arguments: Any, inputs: Sequence[Any], forms: Sequence[Form]) -> Cut | Stay:
    known = router.known(block)
    modes = Modes.current()
    layers = layers_of(block)
    parameters = {name: each for layer in layers for name, each in layer.params.items()}
    if not parameters:
        known.note_small(calls.layer_count(block), plans.NO_WEIGHTS)
        return plans.NO_WEIGHTS
    weights = _weights_of(parameters, inputs[0].ctx)
    if not weights:  # Its first call is about to initialise them.
        return plans.NO_WEIGHTS
    template = Template.of(arguments)
    if stay := problem_of_arrays(inputs, weights) or _problem_of_layers(block, layers, parameters, template):
        return stay
    state = _State(block, layers, weights)
    if state.holds_recorded_array:
        return Stay("holds an array that autograd follows, outside its parameters")

    def key_of(state: _State) -> Hashable:
        return state, ascii(template), modes

    def make_plan() -> BlockPlan | Stay:
        """Its hybridized layers may have got their graphs meanwhile."""
        planner = BlockPlanner(block, template, forms, weights, modes)
        return planner.plan(router.planning, lambda: key_of(_State(block, layers, weights)))

    key = (key_of(state), *forms)
    plan = router.plan(key, make_plan)
    known.calls_with_state = known.calls_with_state + 1 if isinstance(plan, KeepsState) else 0
    if isinstance(plan, Stay):
        known.note_small((calls.layer_count(block), *forms, modes), plan)
        if isinstance(plan, plans.TooSmall):
            known.last_small[calls.layer_count(block), len(forms), modes] = (forms, plan)
        known.lasting = plan if known.calls_with_state == _MOST_CALLS_WITH_STATE else None
        return plan
    assert isinstance(plan, BlockPlan)
    if modes.is_recording and any(tape.may_need_gradient(inputs[place]) for place in plan.uneven):
        return Stay("has an input whose gradient comes from only some of its outputs")
    verdict = router.run(key, plan, known, inputs, weights)
    if isinstance(verdict, Cut) and plan.flags:
        Attributes(block, None).write(plan.flags)
    return verdict


def _weights_of(parameters: Mapping[str, Any], ctx: Any) -> dict[str, Weight]:
    """Of those that have a value on this device."""
    arrays = {name: internals.value_on(each, ctx) for name, each in parameters.items()}
    return {name: Weight.of(each, parameters[name].grad_req) for name, each in arrays.items() if each is not None}


def _problem_of_layers(
    block: Any, layers: Sequence[Any], parameters: Mapping[str, Any], given: Template
) -> Stay | None:
    if any(internals.has_hooks(each) for each in layers if each is not block):
        return Stay("has a layer with a hook")
    if any(parameters[name] is not each for layer in layers for name, each in layer.params.items()):
        return Stay("has two parameters of one name")
    if odd := odd_leaves(given):
        return Stay(f"is given an object of type {odd[0]}")
    return None
