"""A Gluon Block, which holds its own parameters, and the checks that turn it into a Program."""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.batch import Input, Sample, Signature, is_sparse
from raymx.engine import net, quirks
from raymx.engine.arrays import to_ndarray
from raymx.engine.blocks import BlockProgram, blank_copy, forward, parameters_of
from raymx.engine.graph import Graph, attribute
from raymx.engine.probe import ROWS, probe
from raymx.engine.program import Target, as_list
from raymx.errors import InputError, RaymxError, gist, listing
from raymx.plan.layout import Kind, Layout, Tensor
from raymx.seeding import seeded


def _trace(block: Any, names: Sequence[str]) -> Any:
    """The Block as a Symbol, or None if its code works on NDArrays only."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return mx.sym.Group(as_list(block(*map(mx.sym.var, names))))
    except Exception:
        return None


class BlockNet:
    def __init__(self, block: Any, options: net.Options, arg_params: Any, aux_params: Any) -> None:
        self.source, self.options = block, options
        data_names = options.data_names or quirks.block_inputs(block)
        self.signature = Signature(data_names, options.label_names, has_loss=options.loss is not None)
        self._traced_names = data_names or ("data",)
        net.check_distinct((options.data_names or ()) + (options.label_names or ()), "data_names with label_names")
        parameters = self._parameters()
        net.check_known("fixed_param_names", options.fixed_param_names, parameters)
        given = net.checked_values("arg_params", arg_params, parameters, options)
        given |= net.checked_values("aux_params", aux_params, parameters, options)
        if arg_params or aux_params:
            unset = [name for name, each in parameters.items() if name not in given and quirks.value_of(each) is None]
            net.check_complete("arg_params", unset, options)
        for name, value in given.items():
            try:
                quirks.assign(parameters[name], value)
            except AssertionError:
                shapes = f"shape {value.shape}, but the Block's has shape {parameters[name].shape}"
                raise InputError(f"arg_params gives {name!r} the {shapes}") from None

    def __getstate__(self) -> dict[str, Any]:
        """A Block that has run does not pickle by itself, and one that has not comes back detached from autograd."""
        parcel = shipping.pack((self.source, self.options), "the Block")
        return {**vars(self), "source": parcel, "options": None, "values": self._held()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state.pop("values")
        vars(self).update(state)
        self.source, self.options = state["source"].open()
        for name, value in values.items():
            quirks.assign(self._parameters()[name], value)

    def _parameters(self) -> dict[str, Any]:
        return parameters_of(self.source, self.options.loss)

    def _held(self) -> dict[str, Any]:
        values = {name: quirks.value_of(parameter) for name, parameter in self._parameters().items()}
        return {name: value for name, value in values.items() if value is not None}

    def _aux_names(self) -> set[str]:
        if (symbol := self.symbol) is not None:
            return set(symbol.list_auxiliary_states())
        return {name for name, parameter in self._parameters().items() if quirks.is_statistic(parameter)}

    @property
    def symbol(self) -> Any:
        return _trace(blank_copy(self.source, None)[0], self._traced_names)

    @property
    def arg_params(self) -> dict[str, Any]:
        aux = self._aux_names()
        return {name: value for name, value in self._held().items() if name not in aux}

    @property
    def aux_params(self) -> dict[str, Any]:
        aux = self._aux_names()
        return {name: value for name, value in self._held().items() if name in aux}

    def use_bucket(self, key: Hashable) -> None:
        pass

    def with_values(self, layout: Layout, values: Iterable[np.ndarray]) -> "BlockNet":
        parameters = self._parameters()
        for tensor, value in zip(layout.tensors, values):
            quirks.assign(parameters[tensor.name], to_ndarray(value))
        return self

    def prepare(self, sample: Sample, seed: int | None) -> tuple[BlockProgram, list[np.ndarray]]:
        """The program for this data, and its weights. With a seed it is for training, and what is missing is drawn."""
        block, loss, parameters = blank_copy(self.source, self.options.loss)
        fed = sample.data_names if loss is not None else sample.names
        symbol = _trace(blank_copy(self.source, None)[0], fed)
        graph = None if symbol is None else Graph(symbol)
        inputs = self._inputs(graph, sample, parameters)
        with seeded(seed):
            self._initialize(parameters, seed)
            outputs = self._try(block, loss, inputs, sample)
        self._traced_names = fed if seed is not None else self._traced_names
        values = {name: quirks.value_of(each) for name, each in parameters.items()}
        arrays = {name: net.as_numpy(value) for name, value in values.items() if value is not None}
        changing = self._changed_by_a_pass(block, loss, inputs, sample, parameters, arrays) if seed is not None else ()
        aux = set(symbol.list_auxiliary_states()) if symbol is not None else changing
        tensors = [
            Tensor(
                name,
                array.shape,
                array.dtype.name,
                self._kind(parameters[name], changing),
                "aux" if name in aux else "arg",
            )
            for name, array in arrays.items()
        ]
        is_plain = graph is not None and (loss is None or net.is_row_by_row(loss))
        program = BlockProgram(
            inputs=inputs,
            layout=Layout(tensors),
            loss=loss,
            output_names=[f"output{place}" for place in range(len(outputs))],
            targets=[net.loss_target(loss) if loss is not None else Target("loss", "loss", None)],
            weightings=["sum"],
            symbol=symbol,
            custom_ops=net.shippable_custom_ops(
                [attribute(node, "op_type") for node in graph.nodes] if graph else None
            ),
            block=block,
            may_draw=not is_plain or self._may_draw(fed),
        )
        program.block, program.loss, _ = blank_copy(block, loss)
        shapes = sample.shapes(min(ROWS, sample.batch.rows))
        net.limit_labels(program, [output.shape for output in outputs], shapes[len(sample.data_names) :])
        is_known = is_plain and loss is not None and graph and graph.is_row_by_row() and not any(sample.batch.axes)
        if seed is not None and not is_known:
            net.adopt_weightings(program, probe(program, list(arrays.values()), sample.batch, ["the loss"]))
        return program, list(arrays.values())

    def _may_draw(self, names: Sequence[str]) -> bool:
        """Whether the Block draws random numbers, in training or outside it."""
        for mode in (mx.autograd.train_mode, mx.autograd.predict_mode):
            with mode():
                symbol = _trace(blank_copy(self.source, None)[0], names)
            if symbol is None or Graph(symbol).may_draw():
                return True
        return not quirks.is_hybridized(self.source) and not _only_mxnets_layers(self.source)

    def _inputs(self, graph: Graph | None, sample: Sample, parameters: dict[str, Any]) -> list[Input]:
        dtypes = [np.dtype(parameter.dtype or np.float32) for parameter in parameters.values()]
        floating = next((dtype.name for dtype in dtypes if dtype.kind == "f"), "float32")
        inputs = []
        for name, array in zip(sample.names, sample.batch.arrays):
            readers = graph.readers(name) if graph else set()
            dtype = net.input_dtype(array, readers, floating)
            if graph is None and array.dtype.kind in "iu" and array.size and abs(array).max() > 1 << 24:
                dtype = "int64"
            sparse = is_sparse(array) and readers <= {"dot"}
            inputs.append(Input(name, dtype, name in sample.label_names, sparse))
        return inputs

    def _initialize(self, parameters: dict[str, Any], seed: int | None) -> None:
        held = self._held()
        bare = [name for name, each in parameters.items() if name not in held and not quirks.is_deferred(each)]
        if bare and seed is None:
            raise InputError(f"the Block has no values for {listing(bare)}. Train it, or load its parameters.")
        for name, parameter in parameters.items():
            if name in held:
                quirks.adopt(parameter, held[name].tostype("default").as_in_context(mx.cpu()))
            elif name in bare:
                parameter.initialize(ctx=mx.cpu(), default_init=self.options.initializer)

    def _try(self, block: Any, loss: Any, inputs: list[Input], sample: Sample) -> list[Any]:
        """One pass over a few rows. It finishes deferred initialisation, and finds what does not fit."""
        arrays: tuple[list[Any], list[Any]] = ([], [])
        for each, array in zip(inputs, sample.batch.pick(slice(0, ROWS)).arrays):
            arrays[each.is_label].append(to_ndarray(each.cast(array), each.dtype))
        try:
            outputs = forward(block, loss, *arrays)[0]
            mx.nd.waitall()
        except RaymxError:
            raise
        except Exception as error:
            shapes = dict(zip(sample.names, sample.shapes(min(ROWS, sample.batch.rows))))
            hint = " Without loss=, the Block is given the labels too, and must return the loss." * (
                loss is None and bool(sample.label_names)
            )
            raise InputError(
                f"the Block fails on a few rows of the data, {shapes}: {gist(error)}.{hint} It must take any "
                "number of rows."
            ) from error
        return outputs

    def _changed_by_a_pass(
        self,
        block: Any,
        loss: Any,
        inputs: list[Input],
        sample: Sample,
        parameters: dict[str, Any],
        before: dict[str, Any],
    ) -> set[str]:
        """The parameters that are statistics, as BatchNorm's are, whether they say so or not."""
        still = [name for name in before if parameters[name].grad_req == "null" and before[name].dtype.kind == "f"]
        changing = {name for name in still if quirks.is_statistic(parameters[name])}
        if len(changing) < len(still):
            quirks.forget_graphs(block)
            with mx.autograd.train_mode():
                self._try(block, loss, inputs, sample)
            after = {name: quirks.value_of(parameters[name]).asnumpy() for name in still}
            aux = self._aux_names()
            changing |= {name for name in still if name in aux or not np.array_equal(before[name], after[name])}
        return changing

    def _kind(self, parameter: Any, changing: Any) -> Kind:
        if parameter.name in changing:
            return "aux"
        if parameter.grad_req == "null" or parameter.name in self.options.fixed_param_names:
            return "fixed"
        return "sparse" if quirks.has_sparse_gradient(parameter) else "dense"


def _only_mxnets_layers(block: Any) -> bool:
    """A user's own imperative code may draw from NumPy, which no trace shows."""
    kinds: list[type] = []
    block.apply(lambda each: kinds.append(type(each)))
    return all(kind.__module__.startswith("mxnet.") for kind in kinds)
