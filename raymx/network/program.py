"""A network made ready for some data: what the driver works out once, and every worker is sent."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import mxnet as mx
import numpy as np

from raymx.batch import Batch, BatchShape, Input, InputForm
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network.attributes import Attributes, Variables
from raymx.network.interception import seeded_custom_ops
from raymx.network.losses import LossParts
from raymx.network.outputs import measure_rule
from raymx.network.tables import Fetch
from raymx.plan.gradients import Rows
from raymx.plan.layout import Layout
from raymx.protocol import Halves, RowRule, Written
from raymx.seeding import seeded

PendingKeys = Sequence[Sequence[int]]  # Groups of keys whose weights are yet to come.
GradientHooks = Sequence[
    tuple[Sequence[int], Callable[[], None]]
]  # Keys, and what to call once their gradients are there.
# What an evaluation reads: the outputs alone; the loss too; or both, with the outputs as they are while training.
Reading = Literal["outputs", "losses", "as_trained"]
Gradients = Sequence[np.ndarray | None]  # None for an array that the loss does not reach.
_ROWS = 4  # The fewest that give two pieces of more than one row, which a `squeeze` would lose.


@dataclass(frozen=True)
class Device:
    """The device that a worker computes on."""

    ctx: Any = field(default_factory=mx.cpu)
    group2ctx: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Target:
    """What one loss is after, from which the default metrics follow."""

    name: str
    task: Literal["classes", "margins", "binary", "regression", "loss"]
    output: int | None  # None: the loss function's own values.
    label: int = 0  # Counts the batch's labels, then those that the graph computes.
    axis: int | None = -1  # Of the classes; None for all but the first.
    logits: bool = False
    ignored: float | None = None
    mask: int | None = None  # The label that holds a Gluon loss's sample_weight.
    error: str | None = None  # The one kind of Measure to report, as "loss", in place of the task's usual ones.


class Weights(NamedTuple):
    """Where a pass finds the weights: a flat buffer, and a function for the rows of tables."""

    flat: np.ndarray  # The bytes of a Layout.
    fetch: Fetch  # For the rows of row-sparse tensors, which may be here or on the servers.


class Counting(NamedTuple):
    """The loss layers that divide by a count of valid values, and the way to add that up over the batch."""

    heads: Sequence[int]
    add_up: Callable[[np.ndarray], np.ndarray]  # Over all slices. It waits for them.


class Outcome(NamedTuple):
    """What a pass over one slice gives, besides the dense gradient that it leaves in the bound buffer."""

    outputs: list[np.ndarray]
    losses: Sequence[np.ndarray] = ()  # The parts of the loss function's value.
    computed_labels: Sequence[np.ndarray] = ()
    sparse: Mapping[int, Rows] = {}
    idle: frozenset[int] = frozenset()
    monitored: Sequence[tuple[str, str]] = ()
    written: Written = ()


class Runner(Protocol):
    """Runs a Program's training passes on one worker."""

    attributes: Attributes  # Of its own copy of the Block and the loss.

    def refresh(self) -> None:
        """The weights have changed."""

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
        """Forward, loss and backward on one slice. `scales` has one factor for each of the program's `heads`."""

    def begin(self, batch: Batch, seed: int, scales: Sequence[float], late: PendingKeys) -> list[Callable[[], None]]:
        """In place of `refresh`, starts the pass that the next `run` is for.

        Returns one callback for each group of keys, to call when its weights have arrived. Returns none, and does
        nothing, if the pass might make this thread wait.
        """

    def forward(self, batch: Batch, seed: int, halves: Halves, monitor: Any = None) -> list[np.ndarray]:
        """The first half of a pass on one slice. Returns the arrays that `halves` is about."""

    def loss(self, joined: Sequence[np.ndarray], labels: Batch, seed: int) -> tuple[Gradients, Outcome]:
        """Between the halves, on one runner only: the loss of the whole batch, and its gradient for each array."""

    def backward(self, gradients: Gradients, seed: int, share: float) -> Outcome:
        """The second half, given this slice's part of those gradients. Its Outcome has no outputs."""


class Predictor(Protocol):
    """Runs a Program's inference passes on one worker."""

    def run(self, batch: Batch, seed: int) -> Outcome:
        """Forward only. The batch may lack its labels."""


@dataclass(kw_only=True)
class Program(ABC):
    """A network with its loss, made ready for some data."""

    custom_ops: dict[str, type]  # First, since they must be registered before a symbol that uses one is unpickled.
    inputs: list[Input]
    batch_shape: BatchShape  # Of the first batch.
    layout: Layout
    loss: Any
    output_names: list[str]
    targets: list[Target]
    heads: int  # Its loss layers, or the trained parts of its loss function. Each has a scale of its own in a slice.
    symbol: Any  # None for a Block that cannot be traced.
    mode: NumpyMode
    parts: LossParts = field(default_factory=LossParts)
    has_sync_batch_norm: bool = False  # MXNet's own operator, which must not run as it is.
    synchronised_ops: frozenset[str] = frozenset()  # The BatchNorms that take their statistics from the whole batch.
    is_in_rendezvous: bool = False  # Its passes run beside others, and their Rendezvous sees to `running_custom_ops`.
    runs_own_code: bool = False  # Whether a pass runs any Python but MXNet's.
    written_by_trial: frozenset[str] = frozenset()  # The attributes that its first passes have changed.
    keeps_state: bool = False  # Then its passes hand their attributes on, and each batch runs whole.
    variables: Variables = field(default_factory=Variables)
    no_loss: str | None = None  # Why the loss cannot be computed for these data.

    is_gluon = False

    @property
    def labels(self) -> list[Input]:
        return [each for each in self.inputs if each.is_label]

    @property
    def data_forms(self) -> list[InputForm]:
        given = zip(self.inputs, self.batch_shape.row_shapes, self.batch_shape.axes)
        return [
            InputForm(each.name, (*map(int, shape[:axis]), None, *map(int, shape[axis:])), each.dtype)
            for each, shape, axis in given
            if not each.is_label
        ]

    @property
    def has_loss_function(self) -> bool:
        """Whether the loss is a value that autograd differentiates, as in Gluon, and not the work of loss layers."""
        return self.is_gluon or self.loss is not None

    @property
    def puts_loss_first(self) -> bool:
        """Whether the first output is the loss, which no metric is after."""
        return False

    @abstractmethod
    def runner(self, weights: Weights, gradient: np.ndarray, device: Device, *, copy: bool = False) -> Runner:
        """Trains on `weights`, which it never writes; with `copy`, on what they were at each `refresh`."""

    @abstractmethod
    def predictor(
        self, values: Sequence[np.ndarray], device: Device, reading: Reading = "outputs", fetch: Fetch | None = None
    ) -> Predictor:
        """Works on copies: MXNet's inference reorders weights in place, and caches those it first saw.

        Tables are not copied. Their rows come from `fetch`, or else from `values`.
        """

    @abstractmethod
    def fingerprint(self) -> str:
        """The same for the same network, whatever automatic names this process gave it."""

    def arguments(self, batch: Batch, ctx: Any, *, are_labels: bool) -> list[Any]:
        """A batch's labels or its data, as Gluon takes them."""
        return [
            self.mode.convert(to_ndarray(each.cast(array), each.dtype, ctx))
            for each, array in zip(self.inputs, batch.arrays)
            if each.is_label == are_labels
        ]

    def multipliers(self, kind: str) -> dict[str, float]:
        """The `lr_mult` or `wd_mult` that parameters carry themselves."""
        return {}

    def declared_row_axes(self) -> dict[int, int]:
        """By output, the axis of the rows, where `__layout__` names one."""
        return {}

    def as_classes(self, output: np.ndarray, classes: Sequence[str] | None) -> np.ndarray:
        """The text label that the first output picks for each row, if there are such labels."""
        if not classes:
            return output
        scores = output.reshape(len(output), -1)
        picked = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > (0 if self.targets[0].logits else 0.5)
        return np.array(classes)[picked.astype(int)] if picked.max() < len(classes) else output

    def running(self, seed: int | None) -> contextlib.AbstractContextManager[None]:
        """The surroundings of a pass: the network's NumPy mode and, if it may draw, seeded generators."""
        return self.mode.active() if seed is None and not self.custom_ops else self._running(seed)

    @contextlib.contextmanager
    def _running(self, seed: int | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.mode.active())
            stack.enter_context(seeded(seed))
            if not self.is_in_rendezvous:
                stack.enter_context(self.running_custom_ops(seed or 0))
            yield

    @contextlib.contextmanager
    def running_custom_ops(self, seed: int) -> Iterator[None]:
        """It holds for the whole process."""
        with contextlib.ExitStack() as stack:
            if self.custom_ops:
                stack.enter_context(seeded_custom_ops(seed))
                stack.enter_context(_custom_op_errors())
            yield


@contextlib.contextmanager
def _custom_op_errors() -> Iterator[None]:
    """MXNet prints what a CustomOp raised, and raises something that says nothing. This joins the two."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            yield
    except mx.MXNetError as error:
        raise mx.MXNetError(f"{printed.getvalue()}{error}") from None
    print(end=printed.getvalue())


def measure_outputs(program: Program, predictor: Predictor, batch: Batch) -> list[RowRule]:
    """Runs a few rows whole and in two pieces. A `__layout__` attribute overrides what that shows."""
    rows = min(_ROWS, max(2, batch.rows))
    group = batch.pick(np.linspace(0, batch.rows - 1, rows).round().astype(int))
    pieces = [group.pick(slice(0, rows // 2)), group.pick(slice(rows // 2, None))]
    try:
        whole, *parts = [predictor.run(each, 0).outputs for each in (group, *pieces)]
        rules = [measure_rule(array, own, [each.rows for each in pieces]) for array, *own in zip(whole, *parts)]
    except Exception:  # It takes one batch size only.
        rules = [RowRule()] * len(program.output_names)
    for place, axis in program.declared_row_axes().items():
        if (rules[place].kind, rules[place].axis) != ("rows", axis):
            rules[place] = RowRule("rows", axis)
    return rules
