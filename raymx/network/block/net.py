"""A Gluon Block, which holds its own parameters, and the checks that turn it into a Program."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.batch import Input, Sample, Signature, is_sparse
from raymx.errors import InputError, listing
from raymx.mxnet_private import gluon_blocks, gluon_parameters
from raymx.mxnet_private.arrays import to_ndarray, values_in_place, view
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.mxnet_private.shape_only import StandIn
from raymx.network import losses, net
from raymx.network.attributes import (
    Attributes,
    blank_copy,
    check_distinct_names,
    layers_of,
    own_parameters_of,
    parameters_of,
)
from raymx.network.block.lookup import BlockLookups, NeedsWholeTable
from raymx.network.block.runner import BlockProgram, as_symbol_program
from raymx.network.block.trial import Trial, Tried
from raymx.network.graph import SYNC_BATCH_NORM, Graph, attribute, synchronised_ops
from raymx.network.losses import LossParts, as_list
from raymx.network.program import Target
from raymx.network.tables import fetch_from, first_values, kept_values, made_up_values
from raymx.plan.layout import Kind, Layout, Tensor
from raymx.plan.rows import derive_seed
from raymx.seeding import seeded
from raymx.tables.stripes import is_large

Prepared = tuple[BlockProgram, list[Any]]  # With its weights, by key.


def _trace(block: Any, names: Sequence[str]) -> Any:
    """The Block as a Symbol, or None if its code works on NDArrays only."""
    mode = NumpyMode.current()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = as_list(block(*(mode.convert(mx.sym.var(name)) for name in names)))
            return mx.sym.Group([output.as_nd_ndarray() for output in outputs])
    except Exception:
        return None


class Training(NamedTuple):
    """What a Block took and gave when it was last trained."""

    data: int
    labels: int
    output_ranks: tuple[int, ...]


class BlockNet:
    """A Gluon Block as the network of a Model."""

    def __init__(self, block: Any, options: net.ModelOptions, arg_params: Any, aux_params: Any) -> None:
        self.source = block
        self.options = options
        self.mode = NumpyMode.current()
        self._training: Training | None = None
        data_names = options.data_names or gluon_blocks.block_inputs(block)
        self.signature = Signature(
            data_names,
            options.label_names,
            has_loss=options.loss is not None,
            usual_labels=None if options.loss is None else net.labels_taken(options.loss),
            most_data=losses.argument_counts(block)[1],
        )
        self._traced_names = data_names or ("data",)
        net.check_distinct((options.data_names or ()) + (options.label_names or ()), "data_names with label_names")
        parameters = self._parameters()
        for name, parameter in parameters.items():
            net.check_dtype(name, parameter.dtype)
        net.check_known("fixed_param_names", options.fixed_param_names, parameters)
        given = net.checked_values("arg_params", arg_params, parameters, options)
        given |= net.checked_values("aux_params", aux_params, parameters, options)
        if arg_params or aux_params:
            unset = [
                name
                for name, each in parameters.items()
                if name not in given and gluon_parameters.value_of(each) is None
            ]
            net.check_complete("arg_params", unset, options)
        for name, value in given.items():
            try:
                gluon_parameters.assign(parameters[name], self.mode.convert(value))
            except AssertionError:
                shapes = f"shape {value.shape}, but the Block's has shape {parameters[name].shape}"
                raise InputError(f"arg_params gives {name!r} the {shapes}") from None

    def __getstate__(self) -> dict[str, Any]:
        """A Block that has run does not pickle by itself, and one that has not comes back detached from autograd."""
        pickled = shipping.pack((self.source, self.options), "the Block", is_stored=True)
        values = {name: value.asnumpy() for name, value in self.held_values().items()}
        return {**vars(self), "source": pickled, "options": None, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state.pop("values")
        vars(self).update(state)
        with self.mode.active():
            self.source, self.options = state["source"].open()
        # A Block that the loss's module has made anew may have other names.
        self._assign({name: values[name] for name in values.keys() & self._parameters().keys()})

    def _assign(self, values: Mapping[str, Any]) -> None:
        parameters = self._parameters()
        with self.mode.active():
            for name, value in values.items():
                array = value if isinstance(value, mx.nd.NDArray) else to_ndarray(value)
                gluon_parameters.assign(parameters[name], self.mode.convert(array))

    def _parameters(self) -> dict[str, Any]:
        return parameters_of(self.source, self.options.loss)

    def _borrowed_names(self) -> set[str]:
        """The parameters of other Blocks that its code calls, such as a teacher's. They are no part of the model."""
        return self._parameters().keys() - own_parameters_of(self.source, self.options.loss).keys()

    def _untrained_names(self) -> set[str]:
        return {*self.options.fixed_param_names, *self._borrowed_names()}

    def held_values(self) -> dict[str, Any]:
        values = {name: gluon_parameters.value_of(parameter) for name, parameter in self._parameters().items()}
        return {name: value for name, value in values.items() if value is not None}

    def _aux_names(self, symbol: Any) -> set[str]:
        if symbol is not None:
            return set(symbol.list_auxiliary_states())
        return {name for name, parameter in self._parameters().items() if gluon_parameters.is_statistic(parameter)}

    @property
    def symbol(self) -> Any:
        return self._traced(self._traced_names)

    def _traced(self, names: Sequence[str]) -> Any:
        with self.mode.active(), self.attributes().preserved():
            return _trace(blank_copy(self.source, None)[0], names)

    def attributes(self) -> Attributes:
        return Attributes(self.source, self.options.loss)

    def with_present_attributes(self, program: Any) -> BlockProgram:
        """For a change that leaves the parameters as they are."""
        with self.mode.active():
            block, loss, _ = blank_copy(self.source, self.options.loss)
        return dataclasses.replace(program, block=block, loss=loss, as_graph=None)

    @property
    def evaluation_signature(self) -> Signature:
        """Outside training, a Block may take other inputs, and its metrics other labels."""
        signature = self.signature
        if self._training:
            return dataclasses.replace(signature, trained_on=self._training[:2])
        labels = len(signature.labels) if signature.labels is not None else signature.usual_labels
        counts = signature.data and (len(signature.data), int(signature.has_loss) if labels is None else labels)
        return dataclasses.replace(signature, trained_on=counts or None)

    def symbol_and_params(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        symbol = self.symbol
        aux_names = self._aux_names(symbol)
        borrowed = self._borrowed_names()
        values = {name: value for name, value in self.held_values().items() if name not in borrowed}
        aux_params = {name: values.pop(name) for name in list(values) if name in aux_names}
        return symbol, values, aux_params

    @property
    def arg_params(self) -> dict[str, Any]:
        return self.symbol_and_params()[1]

    @property
    def aux_params(self) -> dict[str, Any]:
        return self.symbol_and_params()[2]

    def gluon_parameters(self) -> list[Any]:
        return list(self._parameters().values())

    def use_bucket(self, key: Hashable) -> None:
        pass

    def with_values(self, layout: Layout, values: Iterable[np.ndarray]) -> "BlockNet":
        parameters = self._parameters()
        whole = {}
        for tensor, value in zip(layout.tensors, values):
            if tensor.name not in parameters:  # A callback has taken its layer away.
                continue
            if tensor.is_table:
                gluon_parameters.assign_table(parameters[tensor.name], view(value))
            else:
                whole[tensor.name] = value
        self._assign(whole)
        return self

    def _prepare(
        self, make: Callable[[Sample, dict[str, Tensor]], Prepared], sample: Sample, *, may_cut: bool
    ) -> Prepared:
        """A Block that fails on floats gets its integers as a DataLoader would give them."""
        try:
            return self._with_tables(partial(make, sample), may_cut=may_cut)
        except InputError as error:
            if isinstance(error.__cause__, mx.MXNetError) and any(
                each.dtype.kind == "i" for each in sample.batch.arrays
            ):
                with contextlib.suppress(InputError):
                    as_given = dataclasses.replace(sample, keeps_integers=True)
                    return self._with_tables(partial(make, as_given), may_cut=may_cut)
            raise

    def _with_tables(self, make: Callable[[dict[str, Tensor]], Prepared], *, may_cut: bool) -> Prepared:
        """Calls `make` with the large row-sparse parameters that turn out to be used only for looking up rows."""
        untrained = self._untrained_names()
        tables = {
            name: Tensor(
                name, tuple(each.shape), np.dtype(each.dtype).name, self._kind(each, (), untrained), is_table=True
            )
            for name, each in self._parameters().items()
            if may_cut
            and not self.mode.arrays
            and gluon_parameters.has_sparse_gradient(each)
            and is_large(each.shape or ())
        }
        net.check_sizes({name: (each.shape, each.dtype) for name, each in tables.items()}, tables)
        while tables:
            try:
                with self.attributes().preserved():
                    return make(tables)
            except NeedsWholeTable as error:
                del tables[error.name]
            except InputError as error:
                if not isinstance(error.__cause__, TypeError | AttributeError | NotImplementedError):
                    raise
                tables.clear()  # Its code may work on Symbols only, or want more of an array than a stand-in has.
        with self.attributes().preserved():
            return make({})

    def for_training(self, sample: Sample, seed: int, *, is_for_gpu: bool, cuts_tables: bool) -> Prepared:
        """The program for this data, and its weights. What is missing is drawn from the seed."""
        net.check_amp(is_block=True)
        check_distinct_names(self.source, self.options.loss)
        return self._prepare(partial(self._for_training, seed, is_for_gpu), sample, may_cut=cuts_tables)

    def _for_training(self, seed: int, is_for_gpu: bool, sample: Sample, tables: dict[str, Tensor]) -> Prepared:
        held = self.held_values()
        with self.mode.active():
            program, trial, parameters = self._begin(sample, tables, is_for_gpu, is_training=True)
            whole = {name: each for name, each in parameters.items() if name not in tables}
            with seeded(seed):
                # Taken before the trial, which may assign to them.
                arrays: dict[str, Any] = {name: net.as_numpy(held[name]) for name in whole.keys() & held.keys()}
                for name in whole.keys() - held.keys():
                    gluon_parameters.after_first_value(
                        whole[name], lambda each: arrays.update(_values_of({each.name: each}))
                    )
                self._initialize(whole, held, may_draw=True)
                before = trial.attributes.save()
                tried = trial.run(training=True, with_loss=True)
                if self.options.loss is None:
                    losses.check_one_loss(tried.outputs, tried.rows)
                if program.runs_own_code:
                    program.written_by_trial = frozenset(trial.attributes.save().differences(before))
                for key, (name, table) in enumerate(tables.items()):
                    how = gluon_parameters.initializer_of(parameters[name], self.options.initializer)
                    arrays[name] = (
                        kept_values(held[name]) if name in held else first_values(table, *how, derive_seed(seed, key))
                    )
            changing = self._changed_by_a_pass(trial, whole, {name: arrays[name] for name in arrays.keys() - tables})
            self._finish(program, trial, tried, parameters, changing)
            program.as_graph = as_symbol_program(program, *blank_copy(self.source, self.options.loss)[:2])
        self._traced_names = sample.data_names if self.options.loss is not None else sample.names
        self._training = Training(len(sample.data_names), len(sample.label_names), tuple(map(len, tried.shapes)))
        return program, [arrays[tensor.name] for tensor in program.layout.tensors]

    def for_evaluation(
        self, sample: Sample, values: Mapping[str, np.ndarray] | None, *, is_scored: bool, is_for_gpu: bool
    ) -> Prepared:
        """The program for this data, and its weights: `values` if they are given, else the Block's."""
        return self._prepare(partial(self._for_evaluation, values, is_scored, is_for_gpu), sample, may_cut=True)

    def _for_evaluation(
        self,
        values: Mapping[str, np.ndarray] | None,
        is_scored: bool,
        is_for_gpu: bool,
        sample: Sample,
        tables: dict[str, Tensor],
    ) -> Prepared:
        held = self.held_values() if values is None else values
        tables = {name: each for name, each in tables.items() if name in held}
        with self.mode.active():
            program, trial, parameters = self._begin(sample, tables, is_for_gpu, is_training=False)
            whole = {name: each for name, each in parameters.items() if name not in tables}
            given = {name: each if values is None else to_ndarray(each) for name, each in held.items() if name in whole}
            self._initialize(whole, given, may_draw=False)
            tried = self._try_inference(program, trial)
            arrays = dict(values or _values_of(whole) | {name: values_in_place(held[name]) for name in tables})
            if is_scored:
                tried = self._try_loss(program, trial, tried)
            self._finish(program, trial, tried, {name: each for name, each in parameters.items() if name in arrays}, ())
        return program, [arrays[tensor.name] for tensor in program.layout.tensors]

    def _begin(
        self, sample: Sample, tables: Mapping[str, Tensor], is_for_gpu: bool, *, is_training: bool
    ) -> tuple[BlockProgram, Trial, dict[str, Any]]:
        """A program that has what is known without a pass, and a copy of the Block to try."""
        block, loss, parameters = blank_copy(self.source, self.options.loss)
        fed = sample.data_names if loss is not None else sample.names
        symbol = self._traced(fed)
        graph = None if symbol is None else Graph(symbol)
        inputs = self._inputs(graph, sample, parameters)
        net.check_widths(inputs, sample)
        is_plain = graph is not None and (loss is None or net.is_gluons_own(loss))
        has_own_code = not _only_mxnets_layers(self.source) or not is_plain
        op_types = [attribute(node, "op_type") for node in graph.nodes] if graph and not has_own_code else None
        program = BlockProgram(
            inputs=list(inputs),
            batch_shape=sample.batch_shape,
            layout=Layout([]),
            loss=loss,
            output_names=[],
            targets=[
                net.loss_target(loss, len(sample.label_names)) if loss is not None else Target("loss", "loss", None)
            ],
            heads=1,
            symbol=symbol,
            mode=self.mode,
            custom_ops=net.shippable_custom_ops(op_types),
            runs_own_code=has_own_code or any(map(gluon_blocks.has_hooks, layers_of(block, loss))),
            block=block,
            may_draw=not is_plain or self._may_draw(fed),
        )
        made_up = fetch_from([made_up_values(each) for each in tables.values()])
        lookups = BlockLookups(dict(enumerate(tables.values())), made_up, mx.cpu(), is_training=is_training)
        lookups.install([block, loss], parameters)
        return program, Trial(block, loss, program, sample, lookups, is_for_gpu=is_for_gpu), parameters

    def _finish(
        self, program: BlockProgram, trial: Trial, tried: Tried, parameters: dict[str, Any], changing: Any
    ) -> None:
        aux = set(program.symbol.list_auxiliary_states()) if program.symbol is not None else changing
        untrained = self._untrained_names()
        tensors = [
            Tensor(
                name,
                value.shape,
                np.dtype(value.dtype).name,
                self._kind(each, changing, untrained),
                "aux" if name in aux else "arg",
                isinstance(value, StandIn),
            )
            for name, each in parameters.items()
            if (value := gluon_parameters.value_of(each)) is not None
        ]
        program.layout = Layout(tensors)
        program.output_names = [f"output{place}" for place in range(len(tried.outputs))]
        program.parts = tried.parts or LossParts()
        program.heads = len(program.parts.trained)
        program.has_sync_batch_norm = SYNC_BATCH_NORM in trial.operators
        program.synchronised_ops = synchronised_ops(trial.operators, self.options.sync_batch_norm)
        program.custom_ops = program.custom_ops if "Custom" in trial.operators or program.symbol is None else {}
        program.block, program.loss, _ = blank_copy(self.source, self.options.loss)  # With no trace of the trial.
        if tried.parts and not program.answers_differently:
            net.limit_labels(program, tried.shapes, tried.label_shapes)

    def _try_inference(self, program: BlockProgram, trial: Trial) -> Tried:
        """A Block that is its own loss may take its labels in training only."""
        try:
            return trial.run(training=False, with_loss=False)
        except InputError:
            if program.loss is None and program.labels:
                with contextlib.suppress(InputError):
                    program.passes_labels = False
                    return trial.run(training=False, with_loss=False, with_labels=False)
            raise

    def _try_loss(self, program: BlockProgram, trial: Trial, inferred: Tried) -> Tried:
        """Finds out whether these data have a loss, and whether it needs the outputs as they are in training."""
        trained = None
        if not _only_mxnets_layers(self.source):
            with contextlib.suppress(InputError):
                trained = trial.run(training=True, with_loss=False)
        if trained:
            program.answers_differently = trained.shapes != inferred.shapes or not program.passes_labels
        elif not program.passes_labels or (
            self._training and self._training.output_ranks != tuple(map(len, inferred.shapes))
        ):
            program.no_loss = "the Block answers differently while it trains, and takes other inputs then"
            return inferred
        try:
            return inferred._replace(parts=trial.run(training=program.answers_differently, with_loss=True).parts)
        except InputError as error:
            program.no_loss = str(error)
            return inferred

    def _may_draw(self, names: Sequence[str]) -> bool:
        """Whether the Block draws random numbers, in training or outside it."""
        for mode in (mx.autograd.train_mode, mx.autograd.predict_mode):
            with mode():
                symbol = self._traced(names)
            if symbol is None or Graph(symbol).may_draw():
                return True
        return not gluon_blocks.is_hybridized(self.source) and not _only_mxnets_layers(self.source)

    def _inputs(self, graph: Graph | None, sample: Sample, parameters: dict[str, Any]) -> list[Input]:
        dtypes = [np.dtype(parameter.dtype or np.float32) for parameter in parameters.values()]
        floating = next((dtype.name for dtype in dtypes if dtype.kind == "f"), "float32")
        most_rows = max((each.shape[0] for each in parameters.values() if each.shape), default=0)  # Ids may name any.
        inputs = []
        for name, array in zip(sample.names, sample.batch.arrays):
            readers = graph.readers(name) if graph else set()
            dtype = net.input_dtype(array, graph.final_readers(name) if graph else (), floating)
            if graph is None and array.dtype.kind in "iu" and array.size and max(most_rows, abs(array).max()) > 1 << 24:
                dtype = "int64"
            if sample.keeps_integers and array.dtype.kind == "i":
                dtype = array.dtype.name
            sparse = is_sparse(array) and readers <= {"dot"}
            inputs.append(Input(name, dtype, name in sample.label_names, sparse))
        return inputs

    def _initialize(self, parameters: dict[str, Any], held: Mapping[str, Any], *, may_draw: bool) -> None:
        bare = [
            name for name, each in parameters.items() if name not in held and not gluon_parameters.is_deferred(each)
        ]
        if bare and not may_draw and not (self._training and held):  # Training leaves a layer that it never ran bare.
            raise InputError(f"the Block has no values for {listing(bare)}. Train it, or load its parameters.")
        for name, parameter in parameters.items():
            gluon_parameters.before_allocation(parameter, lambda: _check_sizes(parameters))
            if name in held:
                # Autograd records only what follows from a gradient buffer. This one is never written.
                value = net.on_host(held[name])
                unused = None if parameter.grad_req == "null" else mx.nd.empty(value.shape, dtype=value.dtype)
                gluon_parameters.adopt(parameter, self.mode.convert(value), unused)
            elif name in bare and may_draw:
                parameter.initialize(ctx=mx.cpu(), default_init=self.options.initializer)

    def _changed_by_a_pass(self, trial: Trial, parameters: dict[str, Any], before: dict[str, Any]) -> set[str]:
        """The parameters that are statistics, as BatchNorm's are, whether they say so or not."""
        still = [name for name in before if parameters[name].grad_req == "null" and before[name].dtype.kind == "f"]
        changing = {name for name in still if gluon_parameters.is_statistic(parameters[name])}
        if len(changing) < len(still):
            trial.run(training=True, with_loss=False, as_it_is=True)
            after = {name: gluon_parameters.value_of(parameters[name]).asnumpy() for name in still}
            aux = self._aux_names(self.symbol)
            changing |= {name for name in still if name in aux or not np.array_equal(before[name], after[name])}
        return changing

    def _kind(self, parameter: Any, changing: Any, untrained: Collection[str]) -> Kind:
        if parameter.name in changing:
            return "aux"
        if parameter.grad_req == "null" or parameter.name in untrained:
            return "fixed"
        return "sparse" if gluon_parameters.has_sparse_gradient(parameter) else "dense"


def _check_sizes(parameters: Mapping[str, Any]) -> None:
    """Of those whose shape is known by now."""
    known = {name: each for name, each in parameters.items() if each.shape and min(each.shape) > 0}
    net.check_sizes({name: (each.shape, each.dtype or np.float32) for name, each in known.items()})


def _values_of(parameters: Mapping[str, Any]) -> dict[str, np.ndarray]:
    values = {name: gluon_parameters.value_of(parameter) for name, parameter in parameters.items()}
    return {name: net.as_numpy(value) for name, value in values.items() if value is not None}


def _only_mxnets_layers(block: Any) -> bool:
    """A user's own imperative code may draw from NumPy, which no trace shows."""
    kinds = map(type, layers_of(block))
    return all(kind.__module__.startswith("mxnet.") and "Lambda" not in kind.__name__ for kind in kinds)
