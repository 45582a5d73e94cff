"""Plans the call of a Block whose Python runs in every pass. The workers then run that Python too."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raymx.errors import InputError, gist, listing
from raymx.mxnet_private import calls, internals
from raymx.network.attributes import Attributes, is_outside_the_block, layers_of
from raymx.network.copies import blank_copy
from raymx.network.operators import has_statistics
from raymx.one_device import costs, plans
from raymx.one_device.block_traces import BlockTrace, BlockTracer
from raymx.one_device.buffers import Form
from raymx.one_device.plans import Plan, Planning, Stay, Way, Weight
from raymx.one_device.program import BlockCallProgram, Modes, Template
from raymx.plan.slices import cut_batch
from raymx.splitting.passes import ancestors
from raymx.splitting.rows import Flow
from raymx.splitting.tracer import OVERWRITE

_TRACING_S = 2e-4  # What tracing one operator may take.
_LEAST_PYTHON_S = 4e-3
_TIMINGS = 3


@dataclass(eq=False, kw_only=True)
class BlockPlan(Plan):
    results: Template
    flags: Mapping[str, Any]  # The attributes that its pass sets.
    # Inputs that only some outputs follow from. If the loss used just the others, all that lies before such an input
    # would get a gradient of 0, in place of none.
    uneven: Sequence[int]


@dataclass(frozen=True)
class KeepsState(Stay):
    """Its attributes will be others in the next call, so this is never found in a cache."""


class _DoesNotPickle(Exception):
    pass


@contextlib.contextmanager
def _pickling() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _DoesNotPickle(gist(error.__cause__ or error)[:200]) from error


class BlockPlanner:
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
        if internals.amp_dtype():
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
        gain = costs.gain(nodes, range(len(nodes)), whole.outputs, is_recording=is_recording, runs_python=True)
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
