"""A network made ready for some data: what the driver works out once, and every worker is sent."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import mxnet as mx
import numpy as np

from raymx.batch import Batch, Input
from raymx.engine.gradients import Rows
from raymx.plan.layout import Layout

# How a slice's gradient joins the others': as it is, times its share of the rows, or of the valid labels.
Weighting = Literal["sum", "rows", "valid"]
Late = Sequence[Sequence[int]]  # Groups of keys whose weights are yet to come.
Handovers = Sequence[tuple[Sequence[int], Callable[[], None]]]  # Keys, and what to call once their gradients are there.


@dataclass(frozen=True)
class Device:
    ctx: Any = field(default_factory=mx.cpu)
    group2ctx: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Target:
    """What one loss is after, from which the default metrics follow."""

    name: str
    task: Literal["classes", "margins", "binary", "regression", "loss"]
    output: int | None  # None: the loss function's own values.
    label: int = 0
    axis: int | None = -1  # Of the classes; None for all but the first.
    logits: bool = False
    ignored: float | None = None
    summed: bool = False  # A loss of one value is the sum over the rows, not their mean.


class Outcome(NamedTuple):
    """What a pass over one slice gives, besides the dense gradient that it leaves in the bound buffer."""

    outputs: list[np.ndarray]
    losses: np.ndarray | None = None
    sparse: Mapping[int, Rows] = {}
    idle: frozenset[int] = frozenset()
    monitored: Sequence[tuple[str, str]] = ()


class Runner(Protocol):
    def refresh(self) -> None:
        """The weights have changed."""

    def run(
        self, batch: Batch, seed: int, share: float, scales: Sequence[float], monitor: Any = None, early: Handovers = ()
    ) -> Outcome:
        """Forward and backward. `scales` has one factor for each of the program's `weightings`."""

    def begin(self, batch: Batch, seed: int, scales: Sequence[float], late: Late) -> list[Callable[[], None]]:
        """In place of `refresh`, start the pass that the next `run` is for. Gives a way to let each group in.

        Gives nothing, and does nothing, if the pass might make this thread wait.
        """

    def count(self, batch: Batch, seed: int) -> list[float]:
        """The valid labels of each loss layer whose weighting is "valid"."""


class Predictor(Protocol):
    def run(self, batch: Batch, seed: int) -> Outcome:
        """Forward only. The batch may lack its labels."""


@dataclass(kw_only=True)
class Program(ABC):
    custom_ops: dict[str, type]  # First, since they must be registered before a symbol that uses one is unpickled.
    inputs: list[Input]
    layout: Layout
    loss: Any
    output_names: list[str]
    targets: list[Target]
    weightings: list[Weighting]
    symbol: Any  # None for a Block that cannot be traced.
    baked: str | None = None  # Why it runs at one batch size only.

    is_gluon = False

    @property
    def labels(self) -> list[Input]:
        return [each for each in self.inputs if each.is_label]

    @abstractmethod
    def runner(self, weights: np.ndarray, gradient: np.ndarray, device: Device, *, copy: bool = False) -> Runner:
        """Trains on `weights`, which it never writes; with `copy`, on what they were at each `refresh`."""

    @abstractmethod
    def predictor(self, values: Sequence[np.ndarray], device: Device) -> Predictor:
        """Works on copies: MXNet's inference reorders weights in place, and caches those it first saw."""

    @abstractmethod
    def fingerprint(self) -> str:
        """The same for the same network, whatever automatic names this process gave it."""

    def multipliers(self, kind: str) -> dict[str, float]:
        """The `lr_mult` or `wd_mult` that parameters carry themselves."""
        return {}

    def scales(self, share: float, valid: Sequence[float]) -> list[float]:
        shares = iter(valid)
        return [1.0 if each == "sum" else share if each == "rows" else next(shares) for each in self.weightings]

    @contextlib.contextmanager
    def custom_op_errors(self) -> Iterator[None]:
        """MXNet prints what a CustomOp raised, and raises something that says nothing. This joins the two."""
        if not self.custom_ops:
            yield
            return
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                yield
        except mx.MXNetError as error:
            raise mx.MXNetError(f"{printed.getvalue()}{error}") from None
        print(end=printed.getvalue())


def valid_shares(counts: Sequence[Sequence[float]]) -> list[list[float]]:
    """For each slice, the factors that turn a division by its own counts into one by the whole batch's."""
    totals = [max(1.0, sum(column)) for column in zip(*counts)]
    return [[max(1.0, count) / total for count, total in zip(row, totals)] for row in counts]


def as_list(outputs: Any) -> list[Any]:
    if isinstance(outputs, list | tuple):
        return [leaf for each in outputs for leaf in as_list(each)]
    return [] if outputs is None else [outputs]
