"""Running a Symbol, or the buckets of a `sym_gen`, on executors."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.batch import Batch, is_sparse
from raymx.errors import InputError, gist, listing
from raymx.mxnet_private.arrays import Staged, to_ndarray
from raymx.mxnet_private.library import filtered_stderr
from raymx.mxnet_private.shape_only import is_known
from raymx.mxnet_private.short_cuts import Passes
from raymx.network import losses
from raymx.network.attributes import Attributes, copy_of_loss
from raymx.network.batch_norm import backward_pass
from raymx.network.binding import Binding
from raymx.network.graph import Graph, scale_name, without_barrier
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
from raymx.network.symbol.lookup import Lookup, sparse_capacity, uses_of
from raymx.network.symbol.second_half import SecondHalf, keep_first_half
from raymx.network.tables import KEEP_WHOLE, Fetch, fetch_from
from raymx.network.taps import crop_kernels
from raymx.protocol import Halves

MOST_EXECUTORS = 128


def generate(sym_gen: Callable[[Any], Any], key: Hashable) -> tuple[Any, tuple[str, ...], tuple[str, ...]]:
    with mx.name.NameManager():  # Automatic names start afresh in each bucket, as in BucketingModule.
        made = sym_gen(key)
    if not (isinstance(made, tuple | list) and len(made) == 3 and isinstance(made[0], mx.sym.Symbol)):
        raise InputError(f"sym_gen({key!r}) must return (symbol, data_names, label_names), not {made!r}")
    return made[0], tuple(made[1]), tuple(made[2] or ())


@dataclass(kw_only=True)
class SymbolProgram(Program):
    """The Program of a Symbol or a `sym_gen`."""

    sym_gen: Callable[[Any], Any] | None
    default_bucket: Hashable = None
    loss_may_draw: bool = False
    has_static_shapes: bool = False  # Whether that is known, though not all its operators are common layers.
    label_heads: tuple[int, ...] = ()  # The loss layers whose labels the graph computes, and a metric needs.

    def graph(self, bucket: Hashable) -> tuple[Graph, list[str]]:
        """A fresh graph, and its names for the inputs."""
        symbol = self.symbol
        names = [each.name for each in self.inputs]
        if self.sym_gen is not None and bucket is not None and bucket != self.default_bucket:
            symbol, data_names, label_names = generate(self.sym_gen, bucket)
            names[: len(data_names + label_names)] = data_names + label_names
        parameters = {tensor.name for tensor in self.layout.tensors}
        if strangers := sorted(set(symbol.list_inputs()) - parameters - set(names)):
            raise InputError(
                f"bucket {bucket!r} uses {listing(strangers)}, which the default bucket {self.default_bucket!r} "
                "lacks. Choose a default_bucket_key whose symbol has every parameter."
            )
        graph = Graph(symbol)
        graph.store_densely(parameters)
        if self.has_sync_batch_norm:
            graph.rewrite(without_barrier)
        graph.output_labels(self.label_heads)
        return graph, names

    def runner(self, weights: Weights, gradient: np.ndarray, device: Device, *, copy: bool = False) -> Runner:
        with self.mode.active():
            return SymbolRunner(self, weights, gradient, device, copy)

    def predictor(
        self, values: Sequence[np.ndarray], device: Device, reading: Reading = "outputs", fetch: Fetch | None = None
    ) -> Predictor:
        with self.mode.active():
            return SymbolPredictor(self, values, device, reading, fetch or fetch_from(values))

    def declared_row_axes(self) -> dict[int, int]:
        layouts = [output.attr("__layout__") or "" for output in self.symbol]
        return {place: layout.index("N") for place, layout in enumerate(layouts) if "N" in layout}

    def split_outputs(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """An executor's outputs, as the network's own and the labels that it has computed."""
        own = len(arrays) - len(self.label_heads)
        return list(arrays[:own]), list(arrays[own:])

    def fingerprint(self) -> str:
        return Graph(self.symbol).fingerprint()


class Bound:
    """One executor, with the buffers of its inputs."""

    def __init__(self, owner: "Executors", graph: Graph, names: list[str], batch: Batch, purpose: str) -> None:
        train = purpose != "predict"
        self._names = names
        self._inputs = owner.program.inputs
        self._fetch = owner.fetch
        self.lookups = owner.lookups(graph, partial(self._named, batch), purpose)  # By key.
        small = {name: array for each in self.lookups.values() for name, array in each.cut(graph).items()}
        graph.square_densely()
        symbol = graph.symbol()
        self.may_draw = graph.may_draw()
        self._slots: dict[int, Any] = {}
        used = set(symbol.list_inputs())
        given = owner.values | small
        for place, (each, name, array) in enumerate(zip(self._inputs, names, batch.arrays)):
            if name in used and each.sparse:
                given[name] = mx.nd.sparse.zeros("csr", array.shape, owner.place(name), each.dtype)
                self._slots[place] = given[name]
            elif name in used:
                self._slots[place] = Staged(
                    np.zeros(array.shape[: array.ndim - each.is_squeezed], each.dtype), owner.place(name)
                )
                given[name] = self._slots[place].nd
        given |= _zeros_for_the_rest(symbol, given, owner.place)
        if purpose == "train" and owner.device.ctx.device_type == "cpu":
            crop_kernels(graph, {name: array.shape for name, array in given.items() if array is not None})
            symbol = graph.symbol()
        self.scales = {head: given[scale_name(head)] for head in range(len(graph.heads)) if scale_name(head) in given}
        gradients = {name: array for name, array in owner.gradients.items() if train and name in used}
        self.trained = {key: each for key, each in self.lookups.items() if each.table.name in gradients}
        gradients |= {each.table.name: each.gradient for each in self.trained.values()}
        self.idle = frozenset(owner.keys[name] for name in owner.gradients if name not in used)
        with filtered_stderr():
            self.executor = symbol.bind(
                owner.device.ctx,
                {name: given[name] for name in symbol.list_arguments()},
                args_grad=gradients or None,
                grad_req=dict.fromkeys(gradients, "write") if gradients else "null",
                aux_states={name: given[name] for name in symbol.list_auxiliary_states()},
                group2ctx=owner.device.group2ctx,
                shared_exec=owner.first if train else None,
            )
        self.passes = Passes(self.executor)

    def is_cut(self, name: str) -> bool:
        """Whether a monitor's line is about the few rows of a table that this slice has, or their numbers."""
        return "raymx_ids" in name or any(each.table.name in name for each in self.lookups.values())

    def _named(self, batch: Batch) -> dict[str, Any]:
        arrays = zip(self._names, self._inputs, batch.arrays)
        return {name: each.cast(array).astype(each.dtype, copy=False) for name, each, array in arrays}

    def load(self, batch: Batch) -> None:
        if self.lookups:
            inputs = self._named(batch)
            wanted = {key: each.renumber(inputs, clips=key not in self.trained) for key, each in self.lookups.items()}
            for key, rows in self._fetch(wanted).items():
                self.lookups[key].fill(rows)
        for place, slot in self._slots.items():
            each = self._inputs[place]
            array = each.cast(batch.arrays[place])
            if each.sparse:
                to_ndarray(array, each.dtype).copyto(slot)
            else:
                np.copyto(slot.host, array, casting="unsafe")
                slot.upload()


def _zeros_for_the_rest(symbol: Any, given: dict[str, Any], place: Callable[[str], Any]) -> dict[str, Any]:
    """Arrays for the gradient scales, and for labels that a prediction does without."""
    names = symbol.list_arguments()
    known = {name: given[name] for name in names if name in given}
    try:
        shapes = symbol.infer_shape_partial(**{name: array.shape for name, array in known.items()})[0]
    except mx.MXNetError as error:
        raise InputError(f"a batch does not fit the network: {gist(error)}") from error
    if len(known) == len(names):
        return {}
    dtypes = symbol.infer_type_partial(**{name: array.dtype for name, array in known.items()})[0]
    rest = {}
    for name, shape, dtype in zip(names, shapes, dtypes):
        if name not in known:
            if not is_known(shape):
                raise InputError(
                    f"the network's outputs need the label {name!r}. Give it with the data, or load the weights into "
                    "a Symbol that ends before the loss."
                )
            rest[name] = mx.nd.zeros(shape, place(name), dtype=dtype or np.float32)
    return rest


def _placer(program: SymbolProgram, device: Device) -> Callable[[str], Any]:
    """Returns a function from a variable's name to its context."""
    attrs = program.symbol.attr_dict() if device.group2ctx else {}
    return lambda name: (device.group2ctx or {}).get(attrs.get(name, {}).get("__ctx_group__"), device.ctx)


class Executors:
    """An executor for each bucket and shape, bound on first sight. The least recently used makes way."""

    def __init__(
        self,
        program: SymbolProgram,
        device: Device,
        values: dict[str, Any],
        gradients: dict[str, Any],
        fetch: Fetch,
    ) -> None:
        self.program = program
        self.device = device
        self.keys = {tensor.name: key for key, tensor in enumerate(program.layout.tensors)}
        self.values = values
        self.gradients = gradients  # None for a table, whose executors each have their own.
        self.fetch = fetch
        self.first: Any = None  # Later training executors share its memory.
        self.place = _placer(program, device)
        self._bound: OrderedDict[Hashable, Bound] = OrderedDict()
        self._sparse_inputs = [at for at, each in enumerate(program.inputs) if each.sparse and program.layout.tables]

    def lookups(self, graph: Graph, named: Callable[[], dict[str, Any]], purpose: str) -> dict[int, Lookup]:
        """One for each table. Training also cuts down each sparse embedding that has more rows than it is given ids."""
        layout = self.program.layout
        keys = layout.tables + (layout.keys("sparse") if purpose == "train" else [])
        inputs = named() if keys else {}
        lookups = {}
        for key in keys:
            table = layout.tensors[key]
            uses = uses_of(graph, table.name, {name: is_sparse(array) for name, array in inputs.items()})
            if uses is None and table.is_table:
                raise InputError(f"a bucket uses {table.name!r} for more than looking up rows. {KEEP_WHOLE}")
            if uses and (table.is_table or not any(use.is_product for use in uses)):
                lookups[key] = Lookup(graph, table, uses, inputs, self.place(table.name))
        return {
            key: each for key, each in lookups.items() if each.table.is_table or each.capacity < each.table.shape[0]
        }

    def loaded(
        self, purpose: str, batch: Batch, rewrite: Callable[[Graph], None] | None = None, variant: Hashable = ()
    ) -> Bound:
        key = (purpose, variant, batch.bucket, *(array.shape for array in batch.arrays))
        if self._sparse_inputs:
            arrays = (
                self.program.inputs[at].cast(batch.arrays[at]) for at in self._sparse_inputs if at < len(batch.arrays)
            )
            key += tuple(map(sparse_capacity, arrays))
        if key not in self._bound:
            with self.program.mode.active():
                graph, names = self.program.graph(batch.bucket)
                if rewrite:
                    rewrite(graph)
                self._bound[key] = Bound(self, graph, names, batch, purpose)
            if self.first is None and purpose == "train":
                self.first = self._bound[key].executor
            if len(self._bound) > MOST_EXECUTORS:
                self._bound.popitem(last=False)
        self._bound.move_to_end(key)
        self._bound[key].load(batch)
        return self._bound[key]


def apply_loss(program: Program, loss: Any, outputs: list[Any], batch: Batch) -> Any:
    """The value of the loss function of a Symbol that has no loss layer."""
    labels = program.arguments(batch, outputs[0].context, are_labels=True)
    return loss(outputs[0] if len(outputs) == 1 else outputs, *labels)


def _own_loss(program: Program, device: Device) -> tuple[Any, Attributes]:
    """A copy of the loss function, and its attributes."""
    with mx.Context(device.ctx):
        loss = copy_of_loss(program.loss)
        attributes = Attributes(None, loss)
        attributes.take_variables(program.variables)
    return loss, attributes


class _FirstHalf(NamedTuple):
    """A forward pass that waits for the gradients of its outputs."""

    bound: Bound
    halves: Halves
    bucket: Hashable
    monitor: Any


class SymbolRunner:
    """Trains a Symbol on executors."""

    def __init__(self, program: Any, weights: Weights, gradient: np.ndarray, device: Device, copy: bool) -> None:
        self._program: SymbolProgram = program
        self._loss, self.attributes = _own_loss(program, device)
        place = _placer(program, device)
        # BatchNorm overwrites gamma, and a CustomOp may overwrite anything.
        copy = copy or Graph(program.symbol).runs_python()
        self._binding = Binding(
            program.layout,
            weights.flat,
            gradient,
            lambda tensor: place(tensor.name),
            lambda tensor: tensor.kind != "sparse" and (copy or len(tensor.shape) < 2),
        )
        names = [tensor.name for tensor in program.layout.tensors]
        trained_tables = [names[key] for key in program.layout.tables if program.layout.tensors[key].kind == "sparse"]
        self._executors: Executors = Executors(
            program,
            device,
            values=dict(zip(names, self._binding.values)),
            gradients={names[key]: array for key, array in self._binding.gradients.items()}
            | dict.fromkeys(trained_tables),
            fetch=weights.fetch,
        )
        # Control flow and shapes that depend on values make `forward` wait. These operators have neither.
        self._never_waits = program.loss is None and program.sym_gen is None and Graph(program.symbol).is_row_by_row()
        self._is_direct = (self._never_waits or program.has_static_shapes) and not program.synchronised_ops
        self._begun: Bound | None = None
        self._first_half: _FirstHalf | None = None
        self._second_half: tuple[Hashable, SecondHalf] | None = None  # With the shapes that it is bound to.

    def refresh(self) -> None:
        self._begun = None
        self._binding.refresh()

    def _bound(self, batch: Batch, scales: Sequence[float], monitor: Any = None, counted: Sequence[int] = ()) -> Bound:
        """A loss layer gets a scale only if it needs one."""
        scaled = tuple(head for head, scale in enumerate(scales) if scale != 1 or head in counted)

        def rewrite(graph: Graph) -> None:
            if len(graph.heads) != self._program.heads:
                raise InputError("every bucket must have the same loss layers as the default one")
            graph.output_valid_counts(counted)
            for head in scaled:
                graph.scale_gradient(head)
            graph.block_other_outputs()

        return self._loaded(batch, monitor, rewrite if self._loss is None else None, (scaled, counted))

    def _loaded(self, batch: Batch, monitor: Any, rewrite: Callable[[Graph], None] | None, variant: Hashable) -> Bound:
        bound = self._executors.loaded("monitor" if monitor else "train", batch, rewrite, variant if rewrite else ())
        if monitor:
            monitor.exes.clear()
            monitor.install(bound.executor)
            monitor.tic()
        return bound

    def begin(self, batch: Batch, seed: int, scales: Sequence[float], late: PendingKeys) -> list[Callable[[], None]]:
        if not self._never_waits:
            return []
        bound = self._bound(batch, scales)
        with self._program.running(seed if bound.may_draw else None):
            openers = self._binding.refresh_as_they_come(late)
            try:
                self._launch(bound, batch, scales, None)
            except BaseException:
                for opener in openers:  # Or every later wait would be for ever.
                    opener()
                raise
        self._begun = bound
        return openers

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
        program = self._program
        begun = self._begun
        self._begun = None
        counted = counting.heads if counting else ()
        bound = begun or self._bound(batch, scales, monitor, counted)
        with program.running(seed if (bound.may_draw and not begun) or program.loss_may_draw else None):
            parts = [] if begun else self._launch(bound, batch, scales, counting)
            ended = self._end_slice(bound, share, monitor, early)
            arrays = bound.passes.outputs() if self._is_direct else [each.asnumpy() for each in bound.executor.outputs]
            return self._outcome(ended, arrays[: len(arrays) - len(counted)], parts)

    def _outcome(self, ended: Outcome, arrays: Sequence[np.ndarray], parts: Sequence[Any]) -> Outcome:
        outputs, labels = self._program.split_outputs(arrays)
        return Outcome(outputs, [part.asnumpy() for part in parts], labels, *ended[3:])

    def _end_slice(self, bound: Bound, share: float, monitor: Any, early: GradientHooks) -> Outcome:
        sparse = self._binding.end_slice(share, bound.idle, early)
        sparse |= {key: lookup.rows(self._program.layout.gradient_dtype) for key, lookup in bound.trained.items()}
        lines = [(name, text) for _, name, text in monitor.toc() if not bound.is_cut(name)] if monitor else ()
        return Outcome([], (), (), sparse, bound.idle, lines)

    def _launch(self, bound: Bound, batch: Batch, scales: Sequence[float], counting: Counting | None) -> list[Any]:
        """Queues both passes. Returns the parts of the loss function's value, if there is one."""
        self._binding.begin_slice()
        for head, array in bound.scales.items():
            array[:] = scales[head]
        if self._is_direct and not counting:
            bound.passes.forward_and_backward()
            return []
        outputs = bound.executor.forward(is_train=True)
        if self._loss is not None:
            return self._backward_from_loss(bound.executor, batch, scales)
        if counting:
            counts = np.array([each.asnumpy().item() for each in outputs[-len(counting.heads) :]])
            for head, own, total in zip(counting.heads, counts, counting.add_up(counts)):
                bound.scales[head][:] = (own or 1) / (total or 1)  # As in MXNet, a count of 0 divides by 1.
        with backward_pass():
            bound.executor.backward()
        return []

    def _apply_loss(self, arrays: Sequence[Any], labels: Batch) -> tuple[list[Any], list[Any]]:
        """The arrays with a gradient attached, and the parts of the loss function's value."""
        outputs = list(map(self._program.mode.convert, arrays))
        for output in outputs:
            output.attach_grad()
        with mx.autograd.record():
            return outputs, losses.as_list(apply_loss(self._program, self._loss, outputs, labels))

    def _backward_from_loss(self, executor: Any, batch: Batch, scales: Sequence[float]) -> list[Any]:
        outputs, parts = self._apply_loss([each.copy() for each in executor.outputs], batch)
        scale = losses.backward([parts[place] for place in self._program.parts.trained], scales)
        with backward_pass():
            executor.backward([output.grad.as_nd_ndarray() * scale for output in outputs])
        return parts

    # A pass in two halves.

    def forward(self, batch: Batch, seed: int, halves: Halves, monitor: Any = None) -> list[np.ndarray]:
        rewrite = partial(keep_first_half, entries=halves.entries, trained=self._executors.gradients)
        bound = self._loaded(batch, monitor, rewrite if self._loss is None else None, halves.entries)
        self._first_half = _FirstHalf(bound, halves, batch.bucket, monitor)
        with self._program.running(seed if bound.may_draw else None):
            self._binding.begin_slice()
            return [each.asnumpy() for each in bound.executor.forward(is_train=True)]

    def loss(self, joined: Sequence[np.ndarray], labels: Batch, seed: int) -> tuple[Gradients, Outcome]:
        assert self._first_half
        program = self._program
        ctx = self._executors.device.ctx
        _, halves, bucket, _ = self._first_half
        if self._loss is not None:
            with program.running(seed if program.loss_may_draw and halves.loss_may_draw else None):
                outputs, parts = self._apply_loss([to_ndarray(each, ctx=ctx) for each in joined], labels)
                gradients = losses.gradients_of(outputs, [parts[place] for place in program.parts.trained])
                return gradients, self._outcome(Outcome([]), joined, parts)
        key = (bucket, halves.entries, *(each.shape for each in joined))
        if self._second_half is None or self._second_half[0] != key:
            with program.mode.active():
                graph = program.graph(bucket)[0]
                self._second_half = (key, SecondHalf(graph, halves.entries, self._executors.gradients, joined, ctx))
        second_half = self._second_half[1]
        with program.running(seed if second_half.may_draw else None):
            arrays, gradients = second_half.run(joined)
        return gradients, self._outcome(Outcome([]), arrays, ())

    def backward(self, gradients: Gradients, seed: int, share: float) -> Outcome:
        assert self._first_half
        bound, _, _, monitor = self._first_half
        with self._program.running(None):
            heads = [
                mx.nd.zeros(output.shape, output.context, output.dtype)
                if each is None
                else to_ndarray(each, ctx=output.context)
                for output, each in zip(bound.executor.outputs, gradients)
            ]
            with backward_pass():
                bound.executor.backward(heads)
            return self._end_slice(bound, share, monitor, ())


class SymbolPredictor:
    """Runs a Symbol's executors for inference."""

    def __init__(
        self, program: SymbolProgram, values: Sequence[np.ndarray], device: Device, reading: Reading, fetch: Fetch
    ) -> None:
        self._program = program
        self._loss = _own_loss(program, device)[0]
        self._reads_loss = reading != "outputs" and program.loss is not None
        place = _placer(program, device)
        whole = [(tensor.name, value) for tensor, value in zip(program.layout.tensors, values) if not tensor.is_table]
        arrays = {name: to_ndarray(value, ctx=place(name)) for name, value in whole}
        self._executors = Executors(program, device, arrays, gradients={}, fetch=fetch)

    def run(self, batch: Batch, seed: int) -> Outcome:
        program = self._program
        bound = self._executors.loaded("predict", batch)
        with program.running(seed if bound.may_draw or program.loss_may_draw else None):
            arrays = bound.executor.forward(is_train=False)
            value = (
                apply_loss(program, self._loss, list(map(program.mode.convert, arrays)), batch)
                if self._reads_loss
                else None
            )
            outputs, labels = program.split_outputs([array.asnumpy() for array in arrays])
            outcome = Outcome(outputs, [part.asnumpy() for part in losses.as_list(value)], labels)
            mx.nd.waitall()
        return outcome
