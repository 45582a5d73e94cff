"""Traces one call of a Block's own `forward`, on a copy of the Block."""

import contextlib
import io
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np
import xxhash

from raymx import seeding
from raymx.errors import gist
from raymx.mxnet_private import gluon_parameters
from raymx.mxnet_private.shape_only import replace_cached_op
from raymx.network.attributes import Attributes, layers_of
from raymx.one_device.buffers import Form
from raymx.one_device.program import Modes, Slot, Template, arrays_in
from raymx.splitting.passes import DRAWS, READS_VALUES, TracedGraph
from raymx.splitting.tracer import ASSIGN, DATA, WEIGHT, ReadsValues, Tracer

_PLAIN_LEAVES = (Slot, bool, int, float, str, np.generic, mx.Context)


def odd_leaves(template: Template) -> list[str]:
    """The types of those that may hold arrays, or be changed."""
    return [type(each).__name__ for each in template.leaves if not isinstance(each, _PLAIN_LEAVES)]


@dataclass
class BlockTrace:
    """The operators that one call of a Block has run, and what it has returned."""

    tracer: Tracer
    sources: list[int] = field(default_factory=list)  # The places of the weights, and then of the inputs.
    outputs: list[int] = field(default_factory=list)
    results: Template = field(default_factory=lambda: Template.of(None))
    problem: str = ""
    written: dict[str, Any] = field(default_factory=dict)  # The attributes' new values: scalars, or else pickles.
    seconds: float = 0.0

    def digest(self) -> int:
        nodes = [
            (each.op, sorted(item for item in each.attrs.items() if item[0] != "ctx"), each.inputs, each.shape)
            for each in self.tracer.nodes
        ]
        return xxhash.xxh3_64_intdigest(repr((nodes, self.outputs, self.problem, self.written)).encode()) | 1


class BlockTracer:
    """Traces a copy of a Block at any number of rows."""

    def __init__(self, block: Any, parameters: Mapping[str, Any], weights: Mapping[str, Form], modes: Modes) -> None:
        """`block` is a blank copy. Of its `parameters`, only the `weights` have values in the original."""
        self.attributes = Attributes(block, None)
        self._block = block
        self._parameters = parameters
        self._weights = weights
        self._modes = modes
        self._tracer = Tracer()
        for name in parameters.keys() - weights.keys():
            gluon_parameters.cancel_initialisation(parameters[name])
        for layer in layers_of(block):
            if isinstance(layer, mx.gluon.HybridBlock):
                replace_cached_op(layer, lambda *given: TracedGraph(lambda: self._tracer, *given))

    def trace(self, arguments: Template, forms: Sequence[Form]) -> BlockTrace:
        tracer = Tracer()
        self._tracer = tracer
        trace = BlockTrace(tracer)
        printed = io.StringIO()
        with self._modes.active(), seeding.preserved(), self.attributes.preserved(tracer.lacks_values) as before:
            generators = seeding.save_state()
            try:
                with tracer.active(), contextlib.redirect_stdout(printed):
                    self._run(trace, arguments, forms)
            except ReadsValues:
                trace.problem = READS_VALUES
            except Exception as error:
                trace.problem = f"fails without its real arrays ({gist(error)[:200]})"
            after = self.attributes.save(tracer.lacks_values)
            trace.written = {name: after.values.get(name, b"") for name in sorted(after.differences(before))}
            if seeding.save_state() != generators:
                trace.problem = DRAWS
            elif printed.getvalue():
                trace.problem = "prints"
        return trace

    def _run(self, trace: BlockTrace, arguments: Template, forms: Sequence[Form]) -> None:
        tracer = trace.tracer
        weights = [tracer.new_array(WEIGHT, name, *form) for name, form in self._weights.items()]
        for name, array in zip(self._weights, weights):
            gluon_parameters.adopt(self._parameters[name], array)
        slots = [each for each in arguments.leaves if isinstance(each, Slot)]
        inputs = [tracer.new_array(DATA, "", *form, is_numpy=slot.is_numpy) for form, slot in zip(forms, slots)]
        trace.sources = list(map(tracer.place_of, weights + inputs))
        given = arguments.fill(inputs)
        began = time.perf_counter()
        results = self._block.forward(*given)
        trace.seconds = time.perf_counter() - began
        trace.outputs = list(map(tracer.place_of, arrays_in(results)))
        trace.results = Template.of(results)
        is_kept = all(tracer.nodes[tracer.place_of(each)].op == DATA for each in inputs)
        if not is_kept or Template.of(given) != arguments or list(map(id, arrays_in(given))) != list(map(id, inputs)):
            trace.problem = "changes its arguments"
        elif any(each.op == ASSIGN for each in tracer.nodes):
            trace.problem = "assigns to its parameters"
        elif odd := odd_leaves(trace.results):
            trace.problem = f"returns an object of type {odd[0]}"
        elif not trace.outputs:
            trace.problem = "returns no array"
