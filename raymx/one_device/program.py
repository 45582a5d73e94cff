"""What the workers are sent in order to run a call: a graph, or a copy of a Block."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mxnet as mx

from raymx.mxnet_private import gluon_parameters
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network.attributes import Attributes, Variables, blank_copy
from raymx.network.graph import Graph
from raymx.network.losses import as_list, with_leaves
from raymx.network.taps import crop_kernels
from raymx.one_device.buffers import Form

_MOST_SHAPES = 1024
Network = Callable[[Sequence[Any]], list[Any]]  # From the input arrays to the output arrays.


class Modes(NamedTuple):
    """What MXNet keeps for each thread, and a pass depends on."""

    is_recording: bool
    is_training: bool
    numpy: NumpyMode

    @classmethod
    def current(cls) -> "Modes":
        return cls(mx.autograd.is_recording(), mx.autograd.is_training(), NumpyMode.current())

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        scope = mx.autograd.record if self.is_recording else mx.autograd.pause
        with self.numpy.active(), scope(train_mode=self.is_training):
            yield


class Slot(NamedTuple):
    """Stands for an array among a call's arguments or results."""

    is_numpy: bool


class Template(NamedTuple):
    """A call's arguments or results, without their arrays."""

    nested: Any  # Its leaves are places in `leaves`.
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, nested: Any) -> "Template":
        leaves = as_list(nested)
        slots = [Slot(isinstance(each, mx.np.ndarray)) if isinstance(each, mx.nd.NDArray) else each for each in leaves]
        return cls(with_leaves(nested, iter(range(len(leaves)))), tuple(slots))

    def fill(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = [as_kind(next(given), each.is_numpy) if isinstance(each, Slot) else each for each in self.leaves]
        return with_leaves(self.nested, iter(leaves))


def as_kind(array: Any, is_numpy: bool) -> Any:
    return array.as_np_ndarray() if is_numpy else array.as_nd_ndarray()


def arrays_in(nested: Any) -> list[Any]:
    return [each for each in as_list(nested) if isinstance(each, mx.nd.NDArray)]


@dataclass(frozen=True, kw_only=True)
class PassProgram:
    """What a worker needs in order to run one kind of call."""

    modes: Modes
    names: tuple[str, ...]  # Of its weights, as are the places below.
    forms: tuple[Form, ...]
    dense: tuple[int, ...]  # Those that get a dense gradient.
    sparse: tuple[int, ...]
    may_reorder: bool  # Outside training, oneDNN reorders weights in place, so they cannot lie in shared memory.

    def open(self, weights: Sequence[Any]) -> Network:
        """A copy of the network that uses these very arrays."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class GraphProgram(PassProgram):
    """The PassProgram of a graph."""

    json: str
    inputs: tuple[str, ...]
    is_static: bool  # Whether the script has asked for static_alloc.

    def open(self, weights: Sequence[Any]) -> Network:
        symbol = mx.sym.load_json(self.json)
        names = symbol.list_inputs()
        by_name = dict(zip(self.names, weights))
        trains_on_cpu = not self.may_reorder and mx.current_context().device_type == "cpu"

        @functools.cache
        def operator_of(text: str) -> Any:
            return mx.nd.CachedOp(mx.sym.load_json(text), [("inline_limit", 0), ("static_alloc", self.is_static)])

        @functools.lru_cache(_MOST_SHAPES)
        def operator_for(*shapes: tuple[int, ...]) -> Any:
            """Most shapes leave the graph as it is, and so share one."""
            graph = Graph(symbol)
            if trains_on_cpu:
                crop_kernels(graph, dict(zip(self.names + self.inputs, (*(shape for shape, _ in self.forms), *shapes))))
            return operator_of(graph.symbol().tojson(remove_amp_cast=False))

        def run(inputs: Sequence[Any]) -> list[Any]:
            arrays = by_name | dict(zip(self.inputs, inputs))
            return as_list(operator_for(*(each.shape for each in inputs))(*(arrays[name] for name in names)))

        return run


@dataclass(frozen=True, kw_only=True)
class BlockCallProgram(PassProgram):
    """The PassProgram of a Block whose own Python runs."""

    block: Any
    arguments: Template
    variables: Variables  # Those outside the Block that its code reads.

    def copy(self) -> tuple[Any, dict[str, Any]]:
        block, _, parameters = blank_copy(self.block, None, keeps_graphs=True)
        return block, parameters

    def take_variables(self) -> None:
        """They belong to the process, so another program may have set them since this one last ran."""
        if self.variables.exported:
            Attributes(self.block, None).take_variables(self.variables)

    def open(self, weights: Sequence[Any]) -> Network:
        block, parameters = self.copy()
        if mx.current_context().device_type != "cpu":
            Attributes(block, None).take_variables(self.variables)
        for name, array in zip(self.names, weights):
            gluon_parameters.adopt(parameters[name], self.modes.numpy.convert(array))
        return lambda inputs: arrays_in(block.forward(*self.arguments.fill(inputs)))
