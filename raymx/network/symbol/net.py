"""A Symbol or a `sym_gen` with its parameters, and the checks that turn it into a Program."""

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np

from raymx import seeding
from raymx.batch import Input, Sample, Signature, is_sparse
from raymx.errors import InputError, gist, listing
from raymx.mxnet_private.arrays import to_ndarray, values_in_place, view
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.mxnet_private.shape_only import is_known
from raymx.network import losses, net
from raymx.network import operators as ops
from raymx.network.attributes import Attributes, copy_of_loss
from raymx.network.graph import SYNC_BATCH_NORM, Graph, Node, attribute, flag, is_random, synchronised_ops
from raymx.network.interception import rewritten, unhybridized
from raymx.network.program import Target
from raymx.network.symbol.lookup import Use, find_tables, sparse_gradients
from raymx.network.symbol.runner import SymbolProgram, apply_loss, generate
from raymx.network.tables import first_values, kept_values
from raymx.plan.layout import Kind, Layout, Tensor
from raymx.plan.rows import derive_seed
from raymx.seeding import seeded

Shapes = dict[str, tuple[int, ...]]
_TAKE_INDICES = {"pick", "one_hot", "take", "batch_take", "gather_nd", "Embedding"}
_CSR = "2"  # MXNet's code in a variable's __storage_type__.
_ERRORS = {
    "LinearRegressionOutput": "mse",
    "MAERegressionOutput": "mae",
    "LogisticRegressionOutput": "binary_cross_entropy",
}


class SymbolNet:
    """A Symbol or a `sym_gen` as the network of a Model."""

    def __init__(self, source: Any, options: net.ModelOptions, arg_params: Any, aux_params: Any) -> None:
        self.source = source
        self.options = options
        self.mode = NumpyMode.current()
        self._sym_gen = None if isinstance(source, mx.sym.Symbol) else source
        self.symbol: Any = None
        self._parameters: list[str] = []
        self.signature = Signature(options.data_names, options.label_names)
        self.arg_params = arg_params
        self.aux_params = aux_params
        if self._sym_gen is None or options.default_bucket_key is not None:
            self._settle()

    def __getstate__(self) -> dict[str, Any]:
        """MXNet's own pickle of an array opens only in the NumPy mode that it was made in."""
        groups = {kind: getattr(self, kind) or {} for kind in ("arg_params", "aux_params")}
        return vars(self) | {
            kind: {name: _portable(value) for name, value in group.items()} for kind, group in groups.items()
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with self.mode.active():
            for group in (self.arg_params or {}, self.aux_params or {}):
                group |= {name: to_ndarray(value) for name, value in group.items() if isinstance(value, np.ndarray)}

    @property
    def evaluation_signature(self) -> Signature:
        return self.signature

    def held_values(self) -> dict[str, Any]:
        return (self.arg_params or {}) | (self.aux_params or {})

    def symbol_and_params(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        return self.symbol, self.arg_params or {}, self.aux_params or {}

    def attributes(self) -> Attributes:
        return Attributes(None, self.options.loss)

    def with_present_attributes(self, program: Any) -> SymbolProgram:
        return program  # It has the user's own loss, and no copy.

    def gluon_parameters(self) -> list[Any]:
        return []

    def use_bucket(self, key: Hashable) -> None:
        """Take an iterator's default bucket, unless there is one already."""
        if self.symbol is None:
            if key is None:
                raise InputError(
                    "a sym_gen needs a default bucket: pass default_bucket_key, or an iterator that has one"
                )
            self.options = dataclasses.replace(self.options, default_bucket_key=key)
            with self.mode.active():
                self._settle()

    def _settle(self) -> None:
        options = self.options
        symbol = self.source
        data = options.data_names
        labels = options.label_names
        if self._sym_gen is not None:
            symbol, data, labels = generate(self._sym_gen, options.default_bucket_key)
        arguments = symbol.list_arguments()
        aux = symbol.list_auxiliary_states()
        net.check_distinct(arguments + aux, "the network")
        if labels is None:
            labels = tuple(name for name in arguments if name.endswith("label") and name not in (data or ()))
        if data is None:
            data = ("data",) if "data" in arguments else tuple(name for name in arguments if name.endswith("data"))
        if not data:
            raise InputError(
                f"no argument is named 'data', so pass data_names. The arguments are {listing(arguments)}."
            )
        net.check_distinct(data + labels, "data_names with label_names")
        net.check_known("data_names", data, arguments)
        net.check_known("label_names", labels if options.loss is None else (), arguments)
        parameters = [name for name in arguments if name not in data + labels]
        net.check_known("fixed_param_names", options.fixed_param_names, parameters + aux)
        given = bool(self.arg_params or self.aux_params)
        self.arg_params = net.checked_values("arg_params", self.arg_params, parameters, options)
        self.aux_params = net.checked_values("aux_params", self.aux_params, aux, options)
        if given:
            net.check_complete("arg_params", [name for name in parameters if name not in self.arg_params], options)
            net.check_complete("aux_params", [name for name in aux if name not in self.aux_params], options)
        self.symbol = symbol
        self._parameters = parameters
        self.signature = Signature(data, None if options.loss is not None and not labels else labels)

    def with_values(self, layout: Layout, values: Iterable[np.ndarray]) -> "SymbolNet":
        other = object.__new__(SymbolNet)
        vars(other).update(vars(self), arg_params={}, aux_params={})
        with self.mode.active():
            for tensor, value in zip(layout.tensors, values):
                group = other.arg_params if tensor.saved_as == "arg" else other.aux_params
                group[tensor.name] = view(value) if tensor.is_table else to_ndarray(value)
        return other

    def for_training(
        self, sample: Sample, seed: int, *, is_for_gpu: bool, cuts_tables: bool
    ) -> tuple[SymbolProgram, list[Any]]:
        """The program for this data, and its weights. What is missing is drawn from the seed."""
        net.check_amp(is_block=False)
        known = self.arg_params | self.aux_params
        with self.mode.active():
            program = self._program(sample, known, is_trained=True, is_scored=True, cuts_tables=cuts_tables)
            if not program.heads:
                raise InputError("the network has no loss layer. End it in one, such as SoftmaxOutput, or pass loss=.")
            if program.no_loss:
                raise InputError(program.no_loss)
            return program, self._values(program.layout.tensors, known, seed)

    def for_evaluation(
        self, sample: Sample, values: Mapping[str, np.ndarray] | None, *, is_scored: bool, is_for_gpu: bool
    ) -> tuple[SymbolProgram, list[np.ndarray]]:
        """The program for this data, and its weights: `values` if they are given, else the model's."""
        known = self.arg_params | self.aux_params if values is None else values
        if missing := [name for name in self._parameters + self.symbol.list_auxiliary_states() if name not in known]:
            raise InputError(f"the model has no values for {listing(missing)}. Train it, or load it with Model.load.")
        with self.mode.active():
            program = self._program(sample, known, is_trained=False, is_scored=is_scored, cuts_tables=True)
            return program, self._values(program.layout.tensors, known, None) if values is None else [*values.values()]

    def _program(
        self, sample: Sample, known: Mapping[str, Any], *, is_trained: bool, is_scored: bool, cuts_tables: bool
    ) -> SymbolProgram:
        graph = Graph(self.symbol)
        if graph.uses_bfloat16():
            raise InputError(
                "the network computes in bfloat16, which raymx does not train or run. Use the float32 one."
            )
        loss = self.options.loss
        given = sample
        try:
            shapes, output_shapes = self._shapes(sample, known)
        except InputError as misfit:
            sample = _with_flat_labels(sample)
            try:
                shapes, output_shapes = self._shapes(sample, known)
            except InputError:
                raise misfit from None
        inputs = self._inputs(graph, sample, known)
        net.check_widths(inputs, sample)
        for place, (before, after) in enumerate(zip(given.batch.arrays, sample.batch.arrays)):
            inputs[place] = dataclasses.replace(inputs[place], is_squeezed=after.ndim < before.ndim)
        tables = find_tables(graph, self._parameters, inputs[: len(sample.names)], shapes) if cuts_tables else {}
        tensors = self._tensors(graph, inputs, shapes, tables, training=is_trained)
        targets, label_heads = layer_targets(graph, inputs)
        program = SymbolProgram(
            inputs=inputs,
            batch_shape=given.batch_shape,
            layout=Layout(tensors),
            loss=loss,
            output_names=self.symbol.list_outputs(),
            targets=targets if loss is None else [net.loss_target(loss, len(sample.label_names))],
            heads=len(graph.heads),
            symbol=self.symbol,
            mode=self.mode,
            custom_ops=net.shippable_custom_ops([attribute(node, "op_type") for node in graph.nodes]),
            has_sync_batch_norm=SYNC_BATCH_NORM in graph.ops(),
            synchronised_ops=synchronised_ops(graph.ops(), self.options.sync_batch_norm),
            runs_own_code=loss is not None and not net.is_gluons_own(loss),
            sym_gen=self._sym_gen,
            default_bucket=self.options.default_bucket_key,
            label_heads=label_heads if loss is None and is_scored else (),
        )
        if loss is not None and is_scored:
            self._try_loss(program, given, known)
        if not program.no_loss:
            net.limit_labels(program, output_shapes, sample.shapes(sample.batch_size)[len(sample.data_names) :])
        return program

    def _try_loss(self, program: SymbolProgram, sample: Sample, known: Mapping[str, Any]) -> None:
        """Runs the loss function on made-up outputs, to find its parts and whether it draws random numbers."""
        operators = set()
        loss = copy_of_loss(program.loss)
        attributes = Attributes(None, loss)
        noting = rewritten(lambda op, attrs: operators.add(op) or op)  # type: ignore[func-returns-value]
        with seeding.preserved(), noting, attributes.preserved() as before:
            generators = seeding.save_state()
            for rows in (sample.batch.rows, sample.batch_size):  # The graph or the loss may need a whole batch.
                try:
                    value = self._made_up_loss(program, loss, dataclasses.replace(sample, batch_size=rows), known)
                except Exception as error:
                    program.no_loss = f"the loss fails on the outputs and labels of {rows} rows: {gist(error)}"
                else:
                    program.no_loss = None
                    program.parts = losses.find_parts(value)
                    break
            program.loss_may_draw = seeding.save_state() != generators or any(map(is_random, operators))
            program.written_by_trial = frozenset(attributes.save().differences(before))
        program.heads = len(program.parts.trained)
        if "Custom" in operators:
            program.custom_ops = net.shippable_custom_ops(None)

    def _made_up_loss(self, program: SymbolProgram, loss: Any, sample: Sample, known: Mapping[str, Any]) -> Any:
        shapes = self._shapes(sample, known)[1]
        batch = sample.batch.pick(np.arange(sample.batch_size) % sample.batch.rows)
        dtype = "float64" if program.layout.gradient_dtype == "float64" else "float32"
        made_up = np.random.RandomState(0)
        outputs = [self.mode.convert(to_ndarray(made_up.uniform(0.1, 0.9, shape), dtype)) for shape in shapes]
        for output in outputs:
            output.attach_grad()
        with mx.autograd.record(), unhybridized():
            value = apply_loss(program, loss, outputs, batch)
        mx.nd.waitall()
        return value

    def _bucket(self, sample: Sample) -> tuple[Any, tuple[str, ...]]:
        if self._sym_gen is None or sample.batch.bucket is None:
            return self.symbol, sample.names
        symbol, data, labels = generate(self._sym_gen, sample.batch.bucket)
        return symbol, data + labels

    def _shapes(self, sample: Sample, known: Mapping[str, Any]) -> tuple[Shapes, list[tuple[int, ...]]]:
        """The shapes of the variables and of the outputs."""
        symbol, names = self._bucket(sample)
        given = dict(zip(names, sample.shapes(sample.batch_size)))
        data = dict(list(given.items())[: len(sample.data_names)])
        held = {name: value.shape for name, value in known.items()}
        try:
            shapes, output_shapes = _infer(symbol, given | held)
        except mx.MXNetError as error:
            raise InputError(
                _misfit(symbol, data, given, held) or f"{given} do not fit the network: {gist(error)}"
            ) from None
        if self._sym_gen is not None and sample.default_shapes:
            shapes = _infer(self.symbol, dict(zip(sample.names, sample.default_shapes)) | held)[0] | shapes
        shapes |= held
        wanted = self._parameters + self.symbol.list_auxiliary_states()
        if unknown := [name for name in wanted if name not in shapes]:
            raise InputError(
                f"the shapes of {listing(unknown)} do not follow from the data {given}. If they are inputs, "
                "name them in data_names or label_names; otherwise give each variable its shape."
            )
        return shapes, output_shapes

    def _inputs(self, graph: Graph, sample: Sample, known: Mapping[str, Any]) -> list[Input]:
        variables = {node["name"]: node for node in graph.variables()}
        held = {name: value.dtype for name, value in known.items() if name in self._parameters}
        try:
            dtypes = dict(zip(self.symbol.list_arguments(), self.symbol.infer_type_partial(**held)[0]))
        except mx.MXNetError:
            dtypes = {}
        inputs = []
        for name, array in zip(sample.names, sample.batch.arrays):
            node = variables.get(name, {})
            readers = graph.readers(name)
            dtype = np.dtype(dtypes.get(name) or np.float32).name
            if not attribute(node, "__dtype__"):
                dtype = net.input_dtype(array, graph.final_readers(name), dtype)
            sparse = attribute(node, "__storage_type__") == _CSR or (is_sparse(array) and readers == {"dot"})
            inputs.append(Input(name, dtype, name in sample.label_names, sparse))
        absent = [name for name in self.signature.labels or () if name not in sample.names]
        return inputs + [Input(name, "float32", True) for name in absent]

    def _tensors(
        self,
        graph: Graph,
        inputs: list[Input],
        shapes: Shapes,
        tables: Mapping[str, list[Use]],
        *,
        training: bool,
    ) -> list[Tensor]:
        arguments = self.symbol.list_arguments()
        aux = self.symbol.list_auxiliary_states()
        # A label takes the dtype that its readers want. Those that take it for indices do not say.
        typed = [each for each in inputs if not each.is_label or graph.final_readers(each.name) & _TAKE_INDICES]
        input_dtypes = {each.name: each.dtype for each in typed if each.name in arguments}
        try:
            arg_dtypes, _, aux_dtypes = self.symbol.infer_type_partial(**input_dtypes)
        except mx.MXNetError as error:
            raise InputError(f"inputs of dtype {input_dtypes} do not fit the network: {gist(error)}") from None
        dtypes = {name: np.dtype(dtype or np.float32) for name, dtype in zip(arguments + aux, arg_dtypes + aux_dtypes)}
        for place, each in enumerate(inputs):
            if each.is_label and each.name in arguments and arg_dtypes[arguments.index(each.name)]:
                inputs[place] = dataclasses.replace(each, dtype=dtypes[each.name].name)
        net.check_sizes({name: (shapes[name], dtypes[name]) for name in self._parameters + aux}, tables)
        trained = [name for name in self._parameters if name not in self.options.fixed_param_names]
        trained = [name for name in trained if dtypes[name].kind == "f"]
        sparse = set(tables).intersection(trained)
        if training and graph.may_be_sparse():
            sparse = sparse_gradients(self.symbol, self._parameters, inputs, shapes, trained, tables)
            tables = {name: uses for name, uses in tables.items() if name in sparse or name not in trained}
        net.check_sizes({name: (shapes[name], dtypes[name]) for name in self._parameters + aux}, tables)

        def kind(name: str) -> Kind:
            if name in aux:
                return "aux" if dtypes[name].kind == "f" else "fixed"
            return "sparse" if name in sparse else "dense" if name in trained else "fixed"

        names = self._parameters + aux
        return [
            Tensor(name, shapes[name], dtypes[name].name, kind(name), "aux" if name in aux else "arg", name in tables)
            for name in names
        ]

    def _values(self, tensors: Sequence[Tensor], known: Mapping[str, Any], seed: int | None) -> list[Any]:
        """With a `seed` they are for training, and a table's are a TableArray."""
        attrs = self.symbol.attr_dict()
        values: list[Any] = []
        with seeded(seed if len(known) < len(tensors) else None):
            for key, tensor in enumerate(tensors):
                value = known.get(tensor.name)
                if value is None:
                    values.append(self._first_value(tensor, attrs.get(tensor.name, {}), derive_seed(seed or 0, key)))
                elif tensor.is_table:
                    value = value.astype(tensor.dtype, copy=False)
                    values.append(values_in_place(value) if seed is None else kept_values(value))
                else:
                    values.append(net.as_numpy(value).astype(tensor.dtype, copy=False))
        return values

    def _first_value(self, tensor: Tensor, attrs: dict[str, Any], table_seed: int) -> Any:
        try:
            if tensor.is_table:
                return first_values(tensor, self.options.initializer, attrs, table_seed)
            value = mx.nd.zeros(tensor.shape, dtype=tensor.dtype)
            self.options.initializer(mx.init.InitDesc(tensor.name, attrs), value)
            return net.as_numpy(value)
        except ValueError as error:
            raise InputError(
                f"cannot initialise {tensor.name!r}: {gist(error)} If it is an input, name it in data_names or "
                "label_names."
            ) from error


def _with_flat_labels(sample: Sample) -> Sample:
    """A column of labels, as a table or a RecordIO file may give it, as the vector that SoftmaxOutput wants."""
    arrays = list(sample.batch.arrays)
    for place in range(len(sample.data_names), len(arrays)):
        if arrays[place].shape[1:] == (1,) and sample.batch.axes[place] == 0 and not is_sparse(arrays[place]):
            arrays[place] = arrays[place][:, 0]
    return dataclasses.replace(sample, batch=dataclasses.replace(sample.batch, arrays=arrays))


def _portable(value: Any) -> Any:
    return value.asnumpy() if isinstance(value, mx.nd.NDArray) else value


def _infer(symbol: Any, given: Shapes) -> tuple[Shapes, list[tuple[int, ...]]]:
    arguments = symbol.list_arguments()
    aux = symbol.list_auxiliary_states()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arg_shapes, output_shapes, aux_shapes = symbol.infer_shape_partial(
            **{name: shape for name, shape in given.items() if name in arguments}
        )
    pairs = zip(arguments + aux, arg_shapes + aux_shapes)
    return {name: tuple(shape) for name, shape in pairs if is_known(shape)}, output_shapes


def _misfit(symbol: Any, data: Shapes, given: Shapes, held: Shapes) -> str | None:
    """Names the label or parameter that disagrees with the data."""
    try:
        implied = _infer(symbol, data)[0]
    except mx.MXNetError:
        return None
    fed = ", ".join(f"{name!r} of shape {shape}" for name, shape in data.items())
    for name, shape in held.items():
        if implied.get(name, shape) != shape:
            return f"input {fed} needs {name!r} of shape {implied[name]}, but the model's has shape {shape}"
    for name, shape in given.items():
        if implied.get(name, shape) != shape:
            return f"input {name!r} has shape {shape} in a batch, but with {fed} the network needs {implied[name]}"
    return None


_ERRORS |= dict.fromkeys(ops.SOFTMAX_LOSSES, "cross_entropy")


def layer_targets(graph: Graph, inputs: Sequence[Input]) -> tuple[list[Target], tuple[int, ...]]:
    """The targets, and the heads whose labels they need the graph to put out.

    Where no layer reads a label as it is given, as in an autoencoder, each layer's error is reported as its loss.
    """
    labels = [each.name for each in inputs if each.is_label]
    ends = [entry[0] for entry in graph.outputs]
    layers = {head: (graph.nodes[at], ends.index(at)) for head, at in enumerate(graph.heads) if at in ends}
    targets = []
    for layer, output in layers.values():
        if layer["op"] in ops.OWN_LOSSES:
            targets.append(Target(layer["name"], "loss", output))
        elif layer["op"] != "Custom" and (label := graph.label_of(layer)) in labels:
            targets.append(_target(layer, output, labels.index(label)))
    if targets:
        return targets, ()
    computed = tuple(head for head, (layer, _) in layers.items() if layer["op"] in _ERRORS)
    for place, (layer, output) in enumerate((layers[head] for head in computed), len(labels)):
        targets.append(replace(_target(layer, output, place), error=_ERRORS[layer["op"]]))
    return targets or [Target("loss", "loss", 0)], computed


def _target(layer: Node, output: int, label: int) -> Target:
    name = layer["name"]
    if layer["op"] in ops.REGRESSION_LOSSES:
        return Target(name, "binary" if "Logistic" in layer["op"] else "regression", output, label)
    ignored = float(attribute(layer, "ignore_label", "-1")) if flag(layer, "use_ignore") else None
    axis = 1 if flag(layer, "multi_output") else -1 if flag(layer, "preserve_shape") else None
    return Target(
        name, "classes" if layer["op"] in ops.SOFTMAX_LOSSES else "margins", output, label, axis, ignored=ignored
    )
