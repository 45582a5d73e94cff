"""What is decided for each kind of call: how it is cut, or why it stays in the script's process."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from raymx.network import operators as ops
from raymx.network.graph import SYNC_BATCH_NORM, may_draw
from raymx.one_device.buffers import Form
from raymx.one_device.program import Modes, PassProgram
from raymx.plan.slices import cut_batch
from raymx.protocol import RowRule
from raymx.splitting.rows import Flow, RowFollower, mixed
from raymx.splitting.tracer import CONSTANT, DATA, WEIGHT, Node

Axes = tuple[int | None, ...]  # For each input, the axis of its rows. One that has none goes whole to every slice.
Sizes = tuple[float, ...]  # The relative size of each slice.
_MOST_WAYS = 12  # For each axis of the first input.
# Rough figures for one core.
_PRODUCT_S = 4e-11  # A multiplication and an addition within a matrix product.
_VALUE_S = 1e-9  # One value of any operator's output.
_WEIGHT_S = 1e-9  # Comparing and copying one weight, or adding up its gradients.
_MOVED_VALUE_S = 4e-9  # Sending one value of an input or an output.
_PLANNING_S = 3e-4  # A call's share of tracing one operator, here and on the workers.
ROUND_TRIP_S = 1e-3
_MATRIX_PRODUCTS = {"dot", "batch_dot", "_np_dot", "_npi_matmul", "_linalg_gemm", "_linalg_gemm2"}


class Weight(NamedTuple):
    """One array of a network, in the script's process."""

    array: Any
    form: Form
    gradient: str  # The storage type of its gradient. Empty if it gets none.
    accumulates: bool

    @classmethod
    def of(cls, array: Any, request: str) -> "Weight":
        gradient = None if request == "null" else array.grad
        return cls(array, form_of(array), "" if gradient is None else gradient.stype, request == "add")


def form_of(array: Any) -> Form:
    return array.shape, np.dtype(array.dtype).name


def places_with(weights: Sequence[Weight], gradient: str, modes: Modes) -> tuple[int, ...]:
    return tuple(place for place, each in enumerate(weights) if each.gradient == gradient and modes.is_recording)


@dataclass(frozen=True)
class Stay:
    """Why a call stays in the script's process."""

    reason: str  # It follows "because it". Empty if that is not worth a line in the log.
    may_cut_layers: bool = True
    sizes: Sizes | None = None  # It holds only while the run has these slices.


@dataclass(frozen=True)
class TooSmall(Stay):
    """A call stays because cutting it would not pay."""

    reason: str = "is too small to pay for being cut"
    may_cut_layers: bool = False
    gain: float = 1.0  # What the function `gain` has estimated.


NO_WEIGHTS = Stay("", may_cut_layers=False)  # As a loss or a transform, which does little to each value.


@dataclass(eq=False)
class Shared:
    """A program, for as long as the workers are to keep it."""

    program: PassProgram
    key: int
    workers: set[str] = field(default_factory=set)  # Those that have run it.


@dataclass(eq=False, kw_only=True)
class Plan:
    """How a kind of call is cut, and how its outputs are joined."""

    shared: Shared
    sizes: Sizes
    row_ranges: Sequence[range]
    axes: Axes
    rules: Sequence[RowRule]  # By output.
    may_draw: bool
    has_batch_norm: bool
    reached: Sequence[int]  # The inputs that a gradient can come back to.
    may_skip_weights: bool = False  # If the script's loss does not use all the outputs.
    checks: Mapping[int, int] = field(default_factory=dict)  # By the rows of a slice.
    marked: set[int] = field(default_factory=set)  # The inputs whose gradients a backward pass has needed so far.


class Way(NamedTuple):
    """One guess at where a call's inputs have their rows."""

    rows: int
    axes: Axes

    def forms(self, whole: Sequence[Form], rows: int) -> list[Form]:
        """Those of a slice."""
        return [
            (shape if axis is None else (*shape[:axis], rows, *shape[axis + 1 :]), dtype)
            for (shape, dtype), axis in zip(whole, self.axes)
        ]

    def slice_rows(self, sizes: Sizes) -> list[int]:
        """The sizes of slice to trace. A single slice has nothing to be compared with, so a half stands in."""
        return sorted({len(each) for each in cut_batch(self.rows, sizes)} - {self.rows}) or [self.rows // 2]


def ways_to_cut(forms: Sequence[Form]) -> Iterator[Way]:
    """The likeliest first. Any that the traces bear out is right, even if it cuts along time."""
    first = next((shape for shape, _ in forms if shape), ())
    for axis, rows in enumerate(first[:2]):
        choices = []
        for shape, _ in forms:
            fitting = sorted((at for at, length in enumerate(shape) if length == rows), key=lambda at: at != axis)
            choices.append([axis] if shape is first else [*fitting, None])
        if rows > 1:
            yield from (Way(rows, axes) for axes in itertools.islice(itertools.product(*choices), _MOST_WAYS))


def follow_rows(whole: Sequence[Node], rows: int, parts: Mapping[int, Sequence[Node]]) -> list[Flow]:
    """How each array follows from those of slices, given the trace of each size of slice."""
    by_size = [RowFollower(whole, rows, part, part_rows).flows for part_rows, part in parts.items()]
    return [_agreed(node, flows) for node, *flows in zip(whole, *by_size)]


def _agreed(node: Node, flows: Sequence[Flow]) -> Flow:
    if first_mixed := next((each for each in flows if each.kind == "mixed"), None):
        return first_mixed
    if len(set(flows)) > 1:
        return mixed(f"has {node.op}, which works otherwise on each size of slice")
    if node.op in ops.LOSSES:  # It ignores the gradient that it is handed, and may divide by the rows.
        return mixed(f"has a {node.op} layer")
    if node.op in ops.BATCH_NORMS and ops.setting(node.attrs, "output_mean_var"):
        return mixed("has a BatchNorm with output_mean_var")
    if node.op == SYNC_BATCH_NORM and ops.setting(node.attrs, "ndev", 1) > 1:
        return mixed("has a SyncBatchNorm that spans several devices")
    return flows[0]


def any_draws(nodes: Sequence[Node], modes: Modes) -> bool:
    def is_off(node: Node) -> bool:
        return node.op in ("Dropout", "RNN") and not modes.is_training and node.attrs.get("mode") != "always"

    return any(may_draw(node.op, node.attrs) and not is_off(node) for node in nodes)


class Planning(NamedTuple):
    """What making a plan needs of the run."""

    sizes: Callable[[], Sizes]  # It waits for the first workers.
    share: Callable[[Any, Callable[[], PassProgram]], Shared]  # Programs that have equal keys are sent only once.


def _size(node: Node) -> int:
    return math.prod(node.shape or ())


def _products(nodes: Sequence[Node], node: Node) -> int:
    inputs = [nodes[place] for place in node.inputs]
    if node.op == "FullyConnected" or "Convolution" in node.op:
        weight = next((each for each in inputs[1:] if each.op == WEIGHT), inputs[1])
        return _size(node) * math.prod((weight.shape or ())[1:])
    if node.op == "Deconvolution":
        return _size(inputs[0]) * math.prod((inputs[1].shape or ())[1:])
    if node.op == "RNN":  # Each of its outputs is a node.
        return math.prod((node.shape or ())[:2]) * _size(inputs[1])
    if node.op in _MATRIX_PRODUCTS:
        return _size(node) * (inputs[0].shape or (1,))[-1]
    return 0


def seconds_of(nodes: Sequence[Node], places: Iterable[int]) -> float:
    """For the forward pass of these."""
    computed = [nodes[place] for place in places if nodes[place].op not in (DATA, WEIGHT, CONSTANT)]
    return sum(_products(nodes, node) * _PRODUCT_S + _size(node) * _VALUE_S for node in computed)


def gain(
    nodes: Sequence[Node],
    places: Sequence[int],
    outputs: Iterable[int],
    *,
    is_recording: bool,
    runs_python: bool = False,
) -> float:
    """The time that two workers would save on these nodes, over the time that it takes to use them."""
    weights = sum(_size(nodes[place]) for place in places if nodes[place].op == WEIGHT)
    moved = sum(_size(nodes[place]) for place in [*outputs, *(each for each in places if nodes[each].op == DATA)])
    spent_s = ROUND_TRIP_S + weights * _WEIGHT_S + moved * _MOVED_VALUE_S
    saved_s = seconds_of(nodes, places) / 2
    if is_recording:
        return 3 * saved_s / (2 * spent_s)
    if runs_python:  # As in a beam search, the next call may well have other shapes, and need a plan of its own.
        spent_s += _PLANNING_S * sum(nodes[place].op not in (DATA, WEIGHT, CONSTANT) for place in places)
    return saved_s / spent_s
