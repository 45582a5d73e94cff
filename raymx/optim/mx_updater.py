"""MXNet's own updater, on tensors or on some rows of a table that live in NumPy memory."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private import learners
from raymx.mxnet_private.arrays import row_sparse, to_ndarray, view, wait_to_write
from raymx.optim.spec import KeyUpdate, OptimizerSpec, RowState, StateArray
from raymx.plan.gradients import Rows
from raymx.plan.layout import Tensor
from raymx.plan.rows import derive_seed
from raymx.seeding import seeded
from raymx.state import nesting
from raymx.state.snapshot import SHARED

_SET_FOR_EACH_STEP = {"lr", "rescale_grad", "num_update", *learners.OPTIMIZER_COUNTS}
_DETERMINISTIC = ("Nadam", "LARS", "LBSGD")


def call_updater(function: Callable[[Any, Any, Any], None], update: KeyUpdate) -> None:
    weight = view(update.weight)
    function(update.index, _as_ndarray(update.gradient, update.weight), weight)
    wait_to_write(weight)


def _as_ndarray(gradient: Any, weight: np.ndarray, scale: float = 1.0) -> Any:
    """A copy, since optimizers may keep or change it. A float16 one is scaled first, lest the sum overflow."""
    values = gradient.values if isinstance(gradient, Rows) else gradient
    if weight.dtype == np.float16:
        values = values * scale
    if isinstance(gradient, Rows):
        return row_sparse(gradient.ids, values.astype(weight.dtype, copy=False), weight.shape)
    return to_ndarray(np.atleast_1d(values), weight.dtype)  # Outside NumPy mode, MXNet has no scalars.


class MxUpdater:
    """Applies any of MXNet's optimizers to whole tensors, and holds their state."""

    def __init__(self, spec: OptimizerSpec) -> None:
        self.spec = spec
        self._optimizer = copy.deepcopy(spec.optimizer)
        self._updater = mx.optimizer.get_updater(self._optimizer)
        self._may_draw = spec.sharding == "never" and type(self._optimizer).__name__ not in _DETERMINISTIC

    def apply(self, updates: Sequence[KeyUpdate], learning_rate: float, scale: float) -> None:
        if not updates:
            return
        if updates[0].rates is None:
            self._apply(updates, learning_rate, scale)
            return
        for update in updates:  # One by one, as a kvstore calls its updater.
            assert update.rates
            lr_mult, wd = update.rates
            self._optimizer.lr_mult = {update.index: lr_mult}
            self._optimizer.wd_mult = {update.index: 1.0}
            self._optimizer.wd = wd
            self._apply([update], learning_rate, scale)

    def _apply(self, updates: Sequence[KeyUpdate], learning_rate: float, scale: float) -> None:
        optimizer = self._optimizer
        optimizer.lr = learning_rate
        optimizer.rescale_grad = scale
        first = self.spec.first_update
        learners.set_update_counts(optimizer, {each.index: first + each.number - 1 for each in updates})
        gradients = [_as_ndarray(each.gradient, each.weight, scale) for each in updates]
        weights = [view(np.atleast_1d(each.weight)) for each in updates]
        if any(each.weight.dtype == np.float16 for each in updates):
            optimizer.rescale_grad = 1.0
            gradients = [each if each.dtype == np.float16 else each * scale for each in gradients]
        seed = derive_seed(self.spec.seed, "update", max(each.number for each in updates)) if self._may_draw else None
        with seeded(seed):
            self._updater([each.index for each in updates], gradients, weights)
            for weight in weights:
                wait_to_write(weight)

    def export(self, indices: Sequence[Any]) -> dict[Any, tuple[Any, list[np.ndarray]]]:
        """The state of these tensors, and under SHARED what the optimizer keeps for all together."""
        held = self._updater.states
        states = {index: nesting.flatten(held[index]) for index in indices if index in held}
        is_a_scripts = not self.spec.lr_mults  # Its tensors are whole, but on any servers.
        if self.spec.sharding == "never" or (is_a_scripts and self.spec.fused is None):
            fresh = vars(self.spec.optimizer)
            changed = {
                name: value
                for name, value in vars(self._optimizer).items()
                if name not in _SET_FOR_EACH_STEP and not (name in fresh and nesting.same(value, fresh[name]))
            }
            states[SHARED] = nesting.flatten(changed)
        return states

    def restore(self, key: Any, form: Any, leaves: Sequence[np.ndarray], weight: np.ndarray | None) -> None:
        if weight is None:
            vars(self._optimizer).update(nesting.rebuild(form, leaves, vars(self._optimizer)))
            return
        fresh = self._optimizer.create_state_multi_precision(key, to_ndarray(np.atleast_1d(weight)))
        self._updater.states[key] = fresh if form is None else nesting.rebuild(form, leaves, fresh)
        self._updater.states_synced[key] = True


def row_state(optimizer: Any, key: int, tensor: Tensor) -> RowState:
    """A row-wise optimizer begins each array of its state with zeros, or with a copy of the weights."""
    state = optimizer.create_state_multi_precision(key, mx.nd.ones((2, *tensor.shape[1:]), dtype=tensor.dtype))
    form, leaves = nesting.flatten(state)
    return RowState(form, tuple(StateArray(leaf.shape[1:], leaf.dtype.name, bool(leaf.any())) for leaf in leaves))


class RowUpdater(MxUpdater):
    """Applies an optimizer to some rows of a table, as if they were a tensor of their own."""

    def update_rows(
        self, key: int, arrays: Sequence[np.ndarray], gradient: Rows, number: int, learning_rate: float, scale: float
    ) -> None:
        """`arrays` are the rows' values and state, and are changed in place. The gradient's ids count those rows."""
        states = [view(array) for array in arrays[1:]]
        self._updater.states[key] = nesting.rebuild(self.spec.row_states[key].form, states)
        self._updater.states_synced[key] = True
        self.apply([KeyUpdate(key, gradient, arrays[0], number, None)], learning_rate, scale)
        for state in states:
            wait_to_write(state)
        del self._updater.states[key]
