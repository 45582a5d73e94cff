"""Running a Gluon Block: under autograd, or as a Symbol if it is a hybridized one of common layers."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Batch
from raymx.mxnet_private import gluon_blocks, gluon_parameters
from raymx.mxnet_private.arrays import to_ndarray
from raymx.network import losses
from raymx.network.attributes import (
    Attributes,
    blank_copy,
    gluon_objects_held_by,
    layers_of,
    own_parameters_of,
    parameters_of,
)
from raymx.network.batch_norm import backward_pass
from raymx.network.binding import Binding
from raymx.network.block.lookup import BlockLookups
from raymx.network.graph import Graph, Rewrite, as_in_inference, without_barrier
from raymx.network.interception import rewritten
from raymx.network.losses import as_list
from raymx.network.program import (
    Counting,
    Device,
    GradientHooks,
    Gradients,
    Outcome,
    PendingKeys,
    Predictor,
    Program,
    Reading,
    Runner,
    Weights,
)
from raymx.network.symbol.runner import SymbolProgram, SymbolRunner
from raymx.network.tables import Fetch, fetch_from
from raymx.protocol import Halves

_losses = mx.gluon.loss
_PLAIN_LOSSES = (
    _losses.SoftmaxCrossEntropyLoss,
    _losses.SigmoidBinaryCrossEntropyLoss,
    _losses.L1Loss,
    _losses.L2Loss,
    _losses.HuberLoss,
)


def as_symbol_program(program: Program, block: Any, loss: Any) -> SymbolProgram | None:
    """None unless the Symbol is sure to compute what Gluon would. A plain loss becomes its last output."""
    tensors = program.layout.tensors
    if not (
        loss is not None
        and _has_no_parameters(loss)
        and gluon_blocks.runs_only_its_graph(block)
        and not (program.mode.shapes or any(each.sparse for each in program.inputs))
        and all(each.dtype == "float32" and each.kind != "sparse" for each in tensors)
        and not any(each.is_table for each in tensors)
        and [each.dtype for each in program.labels] == ["float32"]
    ):
        return None
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(Program)}
    with mx.autograd.record():
        output = block(*(mx.sym.var(each.name) for each in program.inputs if not each.is_label))
        if not isinstance(output, mx.sym.Symbol) or len(output) != 1 or not _is_plain(output, program):
            return None
        if type(loss) not in _PLAIN_LOSSES or gluon_blocks.has_hooks(loss):
            fields.update(symbol=output, loss=loss)
            return SymbolProgram(**fields, sym_gen=None, loss_may_draw=True)
        value = mx.sym.MakeLoss(loss(output, mx.sym.var(program.labels[0].name)))
    fields.update(symbol=mx.sym.Group([output, value]), loss=None)
    return SymbolProgram(**fields, sym_gen=None, has_static_shapes=True)


def _has_no_parameters(loss: Any) -> bool:
    """Neither its own, nor those of a Block that it holds or names."""
    held = [loss] if isinstance(loss, mx.gluon.Block) else []
    named = [each for layer in [loss, *layers_of(None, loss)] for each in gluon_objects_held_by(layer)]
    return not any(isinstance(each, mx.gluon.Parameter) or each.collect_params().keys() for each in held + named)


def _is_plain(symbol: Any, program: Program) -> bool:
    graph = Graph(symbol)
    names = symbol.list_inputs()
    changing = {each.name for each in program.layout.tensors if each.kind == "aux"}
    is_alike = len(set(names)) == len(names) and changing == set(symbol.list_auxiliary_states())
    is_named_apart = {each.name for each in program.inputs}.isdisjoint(each.name for each in program.layout.tensors)
    return graph.is_row_by_row() and not graph.heads and not graph.may_be_sparse() and is_alike and is_named_apart


class BlockGraphRunner(SymbolRunner):
    """Trains a hybridized Block as a Symbol, which spares each pass Gluon's Python."""

    def _outcome(self, *arguments: Any) -> Outcome:
        outcome = super()._outcome(*arguments)
        if self._loss is not None:
            return outcome
        return outcome._replace(outputs=outcome.outputs[:1], losses=outcome.outputs[1:])


def call_block(block: Any, loss: Any, data: list[Any], labels: list[Any]) -> Any:
    """A Block that is its own loss takes the labels too."""
    return block(*data, *labels) if loss is None else block(*data)


def call_loss(loss: Any, outputs: Any, labels: list[Any]) -> Any:
    return as_list(outputs)[0] if loss is None else loss(outputs, *labels)


@dataclass(kw_only=True)
class BlockProgram(Program):
    """The Program of a Gluon Block."""

    block: Any
    may_draw: bool
    answers_differently: bool = False  # Whether its outputs have other shapes while it trains, as a detector's do.
    passes_labels: bool = True  # False if a Block that is its own loss takes no labels outside training.
    as_graph: Program | None = None  # What trains in its place, if anything can.

    is_gluon = True

    @property
    def puts_loss_first(self) -> bool:
        return self.loss is None and not (self.answers_differently or self.no_loss)

    def runner(self, weights: Weights, gradient: np.ndarray, device: Device, *, copy: bool = False) -> Runner:
        with self.mode.active():
            if self.as_graph and not self.keeps_state:
                as_graph = dataclasses.replace(
                    self.as_graph, variables=self.variables, is_in_rendezvous=self.is_in_rendezvous
                )
                return BlockGraphRunner(as_graph, weights, gradient, device, copy)
            return BlockRunner(self, weights, gradient, device)

    def predictor(
        self, values: Sequence[np.ndarray], device: Device, reading: Reading = "outputs", fetch: Fetch | None = None
    ) -> Predictor:
        with self.mode.active():
            return BlockPredictor(self, values, device, reading, fetch or fetch_from(values))

    def multipliers(self, kind: str) -> dict[str, float]:
        return {name: getattr(parameter, kind) for name, parameter in parameters_of(self.block, self.loss).items()}

    def fingerprint(self) -> str:
        if self.symbol is not None:
            return Graph(self.symbol).fingerprint()
        kinds: list[str] = []
        self.block.apply(lambda each: kinds.append(type(each).__name__))
        return hashlib.sha256(" ".join(kinds).encode()).hexdigest()


class _Copy:
    """A Block of one runner's or predictor's own. It is always run in the same mode, which its trace depends on."""

    def __init__(
        self, program: BlockProgram, device: Device, rewrite: Rewrite | None, fetch: Fetch, *, is_training: bool
    ) -> None:
        with mx.Context(device.ctx):
            self.block, self.loss, parameters = blank_copy(program.block, program.loss)
            self.attributes = Attributes(self.block, self.loss)
            self.attributes.take_variables(program.variables)
        tensors = program.layout.tensors
        self.parameters = {key: parameters[each.name] for key, each in enumerate(tensors) if not each.is_table}
        tables = {key: tensors[key] for key in program.layout.tables}
        self.lookups = BlockLookups(tables, fetch, device.ctx, is_training=is_training)
        self.lookups.install([self.block, self.loss], parameters)
        self._program = program
        self._ctx = device.ctx
        self._rewrite = rewrite or (without_barrier if program.has_sync_batch_norm else None)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # A Context holds the one that it has replaced, so each `with` needs an object of its own.
        with mx.Context(self._ctx), rewritten(self._rewrite), self.lookups.active():
            yield

    def forward(self, batch: Batch, *, with_loss: bool, with_labels: bool = True) -> tuple[Any, list[Any]]:
        """The outputs as the Block nests them, and the parts of the loss."""
        data = self._program.arguments(batch, self._ctx, are_labels=False)
        labels = self._program.arguments(batch, self._ctx, are_labels=True) if with_loss or not self.loss else []
        self.lookups.begin_pass()
        with self.active():
            outputs = call_block(self.block, self.loss, data, labels if with_labels else [])
            return outputs, as_list(call_loss(self.loss, outputs, labels)) if with_loss else []


class BlockRunner:
    """Trains a Block under autograd."""

    def __init__(self, program: BlockProgram, weights: Weights, gradient: np.ndarray, device: Device) -> None:
        self._program = program
        self._ctx = device.ctx
        self._copy = _Copy(program, device, None, weights.fetch, is_training=True)
        # Under autograd.pause(), a convolution reorders its weights in place. Nothing reorders an embedding.
        self._binding = Binding(
            program.layout,
            weights.flat,
            gradient,
            lambda tensor: device.ctx,
            lambda tensor: tensor.kind != "sparse" or program.keeps_state,
        )
        self._values = {key: program.mode.convert(self._binding.values[key]) for key in self._copy.parameters}
        gradients = {
            key: program.mode.convert(array)
            for key, array in self._binding.gradients.items()
            if not program.layout.tensors[key].is_frozen
        }
        own = own_parameters_of(self._copy.block, self._copy.loss)
        for key, parameter in self._copy.parameters.items():
            if parameter.name not in own and parameter.grad_req != "null":
                # Nobody reads this gradient, but BatchNorm moves its statistics only where a backward pass comes by.
                gradients[key] = program.mode.convert(mx.nd.zeros_like(self._binding.values[key]))
            gluon_parameters.adopt(parameter, self._values[key], gradients.get(key))
        self.attributes = self._copy.attributes
        self.refresh = self._binding.refresh
        # These last from one half of a pass to the other.
        self._halves = Halves(())
        self._outputs: Any = None
        self._parts: list[Any] = []

    def _running(self, seed: int, may_draw: bool = True) -> contextlib.AbstractContextManager[None]:
        return self._program.running(seed if self._program.may_draw and may_draw else None)

    def begin(self, batch: Batch, seed: int, scales: Sequence[float], late: PendingKeys) -> list[Callable[[], None]]:
        return []  # A Block's own code may read any value.

    def run(
        self,
        batch: Batch,
        seed: int,
        share: float,
        scales: Sequence[float],
        monitor: Any = None,
        early: GradientHooks = (),
        counting: Counting | None = None,
    ) -> Outcome:
        with self._running(seed):
            self._binding.begin_slice()
            before = self._writable_values()
            with mx.autograd.record():
                outputs, parts = self._copy.forward(batch, with_loss=True)
            with backward_pass(losses.common_scale(scales) or 1.0):
                scale = losses.backward([parts[place] for place in self._program.parts.trained], scales)
            outcome = self._end_slice(share, early, scale)
            written = tuple((key, raw) for key, raw in self._writable_values().items() if raw != before[key])
            return outcome._replace(outputs=_to_numpy(outputs), losses=_to_numpy(parts), written=written)

    def _writable_values(self) -> dict[int, bytes]:
        """A pass that keeps state may assign to any parameter. The changes of aux states travel with the gradient."""
        tensors = self._program.layout.tensors
        keys = [key for key in self._values if tensors[key].kind != "aux"] if self._program.keeps_state else []
        return {key: self._values[key].asnumpy().tobytes() for key in keys}

    def forward(self, batch: Batch, seed: int, halves: Halves, monitor: Any = None) -> list[np.ndarray]:
        self._halves = halves
        with self._running(seed, halves.network_may_draw):
            self._binding.begin_slice()
            with mx.autograd.record():
                self._outputs, self._parts = self._copy.forward(batch, with_loss=False)
            return _to_numpy(self._outputs)

    def loss(self, joined: Sequence[np.ndarray], labels: Batch, seed: int) -> tuple[Gradients, Outcome]:
        program = self._program
        with self._running(seed, self._halves.loss_may_draw):
            arrays = [program.mode.convert(to_ndarray(each, ctx=self._ctx)) for each in joined]
            for array in arrays:
                array.attach_grad()
            leaves = (
                new if isinstance(own, mx.nd.NDArray) else own for own, new in zip(as_list(self._outputs), arrays)
            )
            given = program.arguments(labels, self._ctx, are_labels=True)
            with mx.autograd.record(), self._copy.active():
                parts = as_list(self._copy.loss(losses.with_leaves(self._outputs, leaves), *given))
            trained = [parts[place] for place in program.parts.trained]
            self._parts = trained if self._halves.loss_may_read_weights else []
            return losses.gradients_of(arrays, trained), Outcome(list(joined), _to_numpy(parts))

    def backward(self, gradients: Gradients, seed: int, share: float) -> Outcome:
        """The runner that has computed the loss goes back from that too, for the weights that it reads."""
        mode = self._program.mode
        with self._running(seed, bool(self._parts) and self._halves.loss_may_draw):
            heads = [(part, part.as_nd_ndarray().ones_like()) for part in self._parts]
            for output, gradient in zip(as_list(self._outputs), gradients):
                if gradient is not None:
                    heads.append((output, to_ndarray(gradient, ctx=self._ctx)))
            heads = [(head, mode.convert(gradient)) for head, gradient in heads if losses.is_recorded(head)]
            self._outputs = None
            self._parts = []
            with backward_pass():
                if heads:
                    mx.autograd.backward(*map(list, zip(*heads)))
            return self._end_slice(share, (), 1.0)

    def _end_slice(self, share: float, early: GradientHooks, scale: float) -> Outcome:
        layout = self._program.layout
        binding = self._binding
        idle = frozenset(
            key
            for key in binding.gradients
            if layout.tensors[key].is_frozen or not gluon_parameters.take_freshness(self._values[key])
        )
        sparse = binding.end_slice(share, idle, early, scale)
        if layout.tables:
            looked_up = self._copy.lookups.gradients(layout.gradient_dtype, scale)
            idle |= {key for key in layout.tables if key in sparse and key not in looked_up}
            sparse |= looked_up
        return Outcome([], sparse=sparse, idle=idle)


class BlockPredictor:
    """Runs a Block for inference.

    A Block that answers differently while training gets its loss from a second copy, which is told that it is.
    """

    def __init__(
        self, program: BlockProgram, values: Sequence[np.ndarray], device: Device, reading: Reading, fetch: Fetch
    ) -> None:
        self._program = program
        self._fetch = fetch
        self._reads_loss = reading != "outputs"
        is_told = program.answers_differently and self._reads_loss
        self._as_trained = self._copy(values, device, as_in_inference) if is_told else None
        is_needed = not is_told or reading == "losses"
        self._inference = self._copy(values, device, None) if is_needed else None

    def _copy(self, values: Sequence[np.ndarray], device: Device, rewrite: Rewrite | None) -> _Copy:
        copy = _Copy(self._program, device, rewrite, self._fetch, is_training=False)
        for key, parameter in copy.parameters.items():
            gluon_parameters.adopt(parameter, self._program.mode.convert(to_ndarray(values[key], ctx=device.ctx)))
        return copy

    def run(self, batch: Batch, seed: int) -> Outcome:
        program = self._program
        with program.running(seed if program.may_draw else None):
            if self._inference:
                with_loss = self._reads_loss and not self._as_trained
                outputs, parts = self._inference.forward(batch, with_loss=with_loss, with_labels=program.passes_labels)
            if self._as_trained:
                with mx.autograd.record():
                    trained_outputs, parts = self._as_trained.forward(batch, with_loss=True)
                outputs = outputs if self._inference else trained_outputs
            return Outcome(_to_numpy(outputs), _to_numpy(parts))


def _to_numpy(arrays: Any) -> list[np.ndarray]:
    """Some Blocks return plain numbers among their arrays."""
    return [array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.atleast_1d(array) for array in as_list(arrays)]
