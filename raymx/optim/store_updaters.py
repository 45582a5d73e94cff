"""The ways in which a script's store may change its values: an optimizer, a function, or storing the sum."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raymx.optim.spec import REPLACE, FusedOptimizer, KeyUpdate, OptimizerSpec
from raymx.plan.gradients import Rows
from raymx.protocol import GroupSpec


class FunctionUpdater:
    """Calls `function(key, summed, stored)`. Without a function, the sum replaces the value."""

    def __init__(self, function: Callable[[Any, Any, Any], None] | None) -> None:
        self.spec = OptimizerSpec(None if function else FusedOptimizer(REPLACE), None, "tensors", False, (), (), 0)
        self._function = function

    def apply(self, updates: Sequence[KeyUpdate], learning_rate: float, scale: float) -> None:
        for update in updates:
            if self._function:
                from raymx.optim.mx_updater import call_updater

                call_updater(self._function, update)
            elif isinstance(update.gradient, Rows):
                update.weight[...] = 0
                update.weight[update.gradient.ids] = update.gradient.values
            else:
                np.copyto(update.weight, update.gradient, casting="unsafe")

    def export(self, indices: Sequence[Any]) -> dict[Any, Any]:
        return {}


def shared_updater(installed: Any) -> Any:
    """The updater that serves all of a store's groups on one server."""
    if installed is None or callable(installed):
        return FunctionUpdater(installed)
    from raymx.optim import schedule
    from raymx.optim.mx_updater import MxUpdater

    spec = OptimizerSpec(
        schedule.fused_optimizer(installed), installed, "tensors", schedule.is_lazy(installed), (), (), 0
    )
    return MxUpdater(spec)


def spec_for(shared: Any, group: GroupSpec) -> OptimizerSpec:
    """The multipliers are placeholders: each round brings its own."""
    return dataclasses.replace(
        shared.spec,
        fused=shared.spec.fused if group.keys[0].dtype == "float32" else None,
        lr_mults=(1.0,) * len(group.keys),
        wds=(0.0,) * len(group.keys),
        indices=tuple(each.key for each in group.keys),
        shared_updater=shared,
    )
