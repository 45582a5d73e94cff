"""The call of a Block whose Python runs in every pass, and its plan. The workers then run that Python too."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import xxhash

from raymx.errors import InputError, gist, listing
from raymx.mxnet_private import calls, gluon_blocks, gluon_parameters, tape
from raymx.network.attributes import Attributes, blank_copy, is_outside_the_block, layers_of
from raymx.network.operators import has_statistics
from raymx.one_device import plans
from raymx.one_device.block_traces import BlockTrace, BlockTracer, odd_leaves
from raymx.one_device.buffers import Form
from raymx.one_device.plans import Plan, Planning, Stay, Way, Weight
from raymx.one_device.program import BlockCallProgram, Modes, Template
from raymx.one_device.router import CutCall, Known, Router, problem_of_arrays
from raymx.plan.slices import cut_batch
from raymx.splitting.passes import ancestors
from raymx.splitting.rows import Flow
from raymx.splitting.tracer import OVERWRITE

_TRACING_S = 2e-4  # What tracing one operator may take.
_LEAST_PYTHON_S = 4e-3
_TIMINGS = 3
_MOST_CALLS_WITH_STATE = 3  # From then on it is not traced again. A first call may only fill a cache.


@dataclass(eq=False, kw_only=True)
class BlockPlan(Plan):
    """The Plan for a call of a Block's own `forward`."""

    results: Template
    flags: Mapping[str, Any]  # The attributes that its pass sets.
    # Inputs that only some outputs follow from. If the loss used just the others, all that lies before such an input
    # would get a gradient of 0, in place of none.
    uneven: Sequence[int]


@dataclass(frozen=True)
class KeepsState(Stay):
    """A Block stays because it keeps Python state.

    Its attributes will be others in the next call, so this is never found in a cache.
    """


class _DoesNotPickle(Exception):
    """The Block cannot be copied for the workers."""


@contextlib.contextmanager
def _pickling() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _DoesNotPickle(gist(error.__cause__ or error)[:200]) from error


class BlockPlanner:
    """Finds out from traces whether a Block's call can be cut, and how."""

    def __init__(
        self, block: Any, arguments: Template, forms: Sequence[Form], weights: Mapping[str, Weight], modes: Modes
    ) -> None:
        self._block = block
        self._arguments = arguments
        self._forms = forms
        self._weights = weights
        self._modes = modes
        self._flags: dict[str, Any] = {}

    def _copy(self) -> tuple[Any, dict[str, Any]]:
        with calls.without_hooks(self._block), _pickling():
            block, _, parameters = blank_copy(self._block, None, keeps_graphs=True)
        return block, parameters

    def plan(self, planning: Planning, state: Callable[[], Hashable]) -> BlockPlan | Stay:
        """`state()` stands for all that the workers' copy of the Block follows from."""
        if gluon_blocks.amp_dtype():
            return Stay("is not hybridized, and amp.init has changed the operators of this process alone")
        try:
            return self._plan(planning, state)
        except _DoesNotPickle as error:
            return Stay(f"does not pickle ({error})")

    def _plan(self, planning: Planning, state: Callable[[], Hashable]) -> BlockPlan | Stay:
        copy, parameters = self._copy()
        forms = {name: each.form for name, each in self._weights.items()}
        tracer = BlockTracer(copy, parameters, forms, self._modes)
        if tracer.attributes.names_other_parameters(parameters.values()):
            return Stay("uses the parameters of a Block that it does not hold")
        whole = tracer.trace(self._arguments, self._forms)
        if whole.written:
            first = whole
            whole = self._settled(tracer, first)
            if whole.written:
                return KeepsState(f"keeps Python state ({listing(first.written, 3)})")
        if whole.problem:
            return Stay(whole.problem if len(parameters) == len(forms) else "")  # It may be about to initialise some.
        nodes = whole.tracer.nodes
        is_recording = self._modes.is_recording
        gain = plans.gain(nodes, range(len(nodes)), whole.outputs, is_recording=is_recording, runs_python=True)
        if gain <= 1 and not self._has_slow_python(tracer, whole):
            return plans.TooSmall(gain=gain)
        sizes = planning.sizes()
        reasons = []
        for way in plans.ways_to_cut(self._forms):
            parts = {
                rows: tracer.trace(self._arguments, way.forms(self._forms, rows)) for rows in way.slice_rows(sizes)
            }
            flows = plans.follow_rows(nodes, way.rows, {rows: each.tracer.nodes for rows, each in parts.items()})
            if reason := _problem_of(whole, parts, flows):
                reasons.append(reason)
                continue
            calls.share_graphs(layers_of(copy), layers_of(self._block))
            return self._plan_of(whole, parts | {way.rows: whole}, way, flows, planning, state())
        return Stay(reasons[0] if reasons else "has only one row", sizes=sizes)

    def _settled(self, tracer: BlockTracer, first: BlockTrace) -> BlockTrace:
        """A flag that each pass sets to the same value, as Gluon's recurrent layers have, is no state.

        Returns the trace of a pass that finds it set, or else `first`.
        """
        if any(isinstance(value, bytes) or is_outside_the_block(name) for name, value in first.written.items()):
            return first
        tracer.attributes.write(first.written)
        second = tracer.trace(self._arguments, self._forms)
        if second.digest() != dataclasses.replace(first, written={}).digest():
            return first
        self._flags = first.written
        return second

    def _has_slow_python(self, tracer: BlockTracer, whole: BlockTrace) -> bool:
        """Whether its own code takes long for each row. The least of a few timings counts, so that noise does not."""

        def seconds(forms: Sequence[Form]) -> float:
            return min(tracer.trace(self._arguments, forms).seconds for _ in range(_TIMINGS))

        least_s = _LEAST_PYTHON_S + _TRACING_S * len(whole.tracer.nodes)
        if whole.seconds < least_s or tracer.trace(self._arguments, self._forms).seconds < least_s:
            return False
        whole_s = seconds(self._forms)
        ways = {way.axes[0]: way for way in reversed(list(plans.ways_to_cut(self._forms)))}
        halves = [way.forms(self._forms, way.rows // 2) for way in ways.values()]
        return whole_s > least_s and any(seconds(each) < 0.7 * whole_s for each in halves)

    def _reached(self, whole: BlockTrace) -> list[set[int]]:
        """For each output, the weights and inputs that its gradient comes back to. The weights count first."""
        paths = map(whole.tracer.gradient_path, whole.outputs)
        return [{number for number, place in enumerate(whole.sources) if place in path} for path in paths]

    def _plan_of(
        self,
        whole: BlockTrace,
        traces: Mapping[int, BlockTrace],
        way: Way,
        flows: Sequence[Flow],
        planning: Planning,
        state: Hashable,
    ) -> BlockPlan:
        nodes = whole.tracer.nodes
        weights = list(self._weights.values())
        by_output = self._reached(whole)
        reached = set().union(*by_output)
        uneven = {place for each in by_output if each for place in reached - each}
        dense, sparse = (
            tuple(filter(reached.__contains__, plans.places_with(weights, kind, self._modes)))
            for kind in ("default", "row_sparse")
        )
        may_reorder = whole.tracer.has_inference

        def make_program() -> BlockCallProgram:
            block = self._copy()[0]
            attributes = Attributes(block, None)
            attributes.write(self._flags)
            return BlockCallProgram(
                modes=self._modes,
                names=tuple(self._weights),
                forms=tuple(each.form for each in weights),
                dense=dense,
                sparse=sparse,
                may_reorder=may_reorder,
                block=block,
                arguments=self._arguments,
                variables=attributes.export_variables(list(filter(is_outside_the_block, attributes.read()))),
            )

        sizes = planning.sizes()
        with _pickling():
            shared = planning.share((state, dense, sparse, may_reorder, *self._flags.items()), make_program)
        return BlockPlan(
            shared=shared,
            sizes=sizes,
            row_ranges=cut_batch(way.rows, sizes),
            axes=way.axes,
            rules=[flows[place].as_rule(nodes[place].shape, way.rows) for place in whole.outputs],
            may_draw=plans.any_draws(nodes, self._modes._replace(is_training=whole.tracer.has_training)),
            has_batch_norm=whole.tracer.has_training and any(has_statistics(each.op, each.attrs) for each in nodes),
            reached=[place - len(weights) for place in sorted(reached) if place >= len(weights)],
            may_skip_weights=bool(uneven),
            uneven=[place - len(weights) for place in uneven if place >= len(weights)],
            checks={rows: each.digest() for rows, each in traces.items()},
            results=whole.results,
            flags=self._flags,
        )


def _problem_of(whole: BlockTrace, parts: Mapping[int, BlockTrace], flows: Sequence[Flow]) -> str:
    nodes = whole.tracer.nodes
    for rows, part in parts.items():
        if part.problem:
            return f"does not work on {rows} row(s), where it {part.problem}"
        if part.written:
            return f"keeps something of its batch in an attribute ({listing(part.written, 3)})"
    effects = [at for at, each in enumerate(nodes) if each.op == OVERWRITE or has_statistics(each.op, each.attrs)]
    for place in sorted(ancestors(nodes, [*whole.outputs, *effects])):
        if flows[place].kind == "mixed":
            return flows[place].reason
    for rows, part in parts.items():
        if (part.outputs, part.results, len(part.tracer.nodes)) != (whole.outputs, whole.results, len(nodes)):
            return f"does not do the same on {rows} row(s)"
    return ""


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
        digest.update(repr([(id(each), each.name, gluon_blocks.is_hybridized(each)) for each in layers]).encode())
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


def call_block(
    router: Router, block: Any, arguments: Any, inputs: Sequence[Any], forms: Sequence[Form]
) -> CutCall | Stay:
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
    if isinstance(verdict, CutCall) and plan.flags:
        Attributes(block, None).write(plan.flags)
    return verdict


def _weights_of(parameters: Mapping[str, Any], ctx: Any) -> dict[str, Weight]:
    """Of those that have a value on this device."""
    arrays = {name: gluon_parameters.value_on(each, ctx) for name, each in parameters.items()}
    return {name: Weight.of(each, parameters[name].grad_req) for name, each in arrays.items() if each is not None}


def _problem_of_layers(
    block: Any, layers: Sequence[Any], parameters: Mapping[str, Any], given: Template
) -> Stay | None:
    if any(gluon_blocks.has_hooks(each) for each in layers if each is not block):
        return Stay("has a layer with a hook")
    if any(parameters[name] is not each for layer in layers for name, each in layer.params.items()):
        return Stay("has two parameters of one name")
    if odd := odd_leaves(given):
        return Stay(f"is given an object of type {odd[0]}")
    return None
