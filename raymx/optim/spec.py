"""What a server must know of the optimizer. Reading it needs neither MXNet nor Numba."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raymx.plan.layout import Sharding

IDLE, ADD_CHANGE, SGD, SGD_MOMENTUM, NAG, ADAM, ADAGRAD, RMSPROP, REPLACE = range(9)
# How many arrays of state each kernel has: two at most, in MXNet's order. They begin as zeros.
STATES = {IDLE: 0, REPLACE: 0, SGD: 0, SGD_MOMENTUM: 1, NAG: 1, ADAM: 2, ADAGRAD: 1, RMSPROP: 1}


@dataclass(frozen=True)
class FusedOptimizer:
    """An optimizer that has a fused kernel."""

    code: int
    clip: float = float("inf")
    decay: float = 0.0  # Momentum, beta1 or gamma1.
    decay2: float = 0.0  # Adam's beta2.
    epsilon: float = 0.0
    clip_weights: float = float("inf")


class StateArray(NamedTuple):
    """The form of one array of a table's optimizer state."""

    row_shape: tuple[int, ...]
    dtype: str
    begins_as_copy: bool  # Of the weights. Otherwise it begins as zeros.


class RowState(NamedTuple):
    """What the optimizer keeps for each row of a table."""

    form: Any  # How the arrays nest. See raymx.state.nesting.
    arrays: tuple[StateArray, ...]


@dataclass(frozen=True)
class OptimizerSpec:
    """The optimizer, as a server needs it."""

    fused: FusedOptimizer | None
    optimizer: Any  # MXNet's, for the tensors that no kernel covers; None if there are none.
    sharding: Sharding
    lazy: bool  # Whether a row-sparse gradient changes its own rows only.
    lr_mults: tuple[float, ...]  # By key.
    wds: tuple[float, ...]
    first_update: int  # begin_num_update.
    seed: int = 0
    row_states: dict[int, RowState] = field(default_factory=dict)  # By the key of each table that is trained.
    # The rest is for a script's store, whose optimizer has its own names for the keys, and serves several groups.
    indices: tuple[Any, ...] | None = None
    shared_updater: Any = None


class KeyUpdate(NamedTuple):
    """One tensor's update, for an updater that has no kernel."""

    index: Any  # The optimizer's name for the tensor.
    gradient: Any  # An array, or Rows.
    weight: Any
    number: int  # Of this update, from 1.
    rates: tuple[float, float] | None  # lr_mult and wd, as a script's ranks have set them. None under Trainer.
