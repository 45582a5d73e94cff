"""What the ranks of a script have set for one of their stores, as a server keeps it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from raymx import protocol as m
from raymx.errors import InputError
from raymx.optim import store_updaters
from raymx.optim.spec import OptimizerSpec
from raymx.server.group import Group


class StoreSettings:
    """The optimizers, updaters and controller of one store."""

    def __init__(self) -> None:
        self._installed: dict[int, Any] = {}  # By version, an optimizer or an updater function. 0 is the controller.
        self._shared: dict[int, Any] = {}  # By version, one updater for all groups, as it may keep state across keys.
        self._specs: dict[tuple[int, int], OptimizerSpec] = {}  # By group and version.
        self._last_terms: dict[int, m.UpdateSettings] = {}  # By group, the last of a rank that has set an optimizer.

    def install(self, version: int, value: Any, rank: int) -> None:
        """Every rank may set the same version. Rank 0's wins, unless another's is already in use."""
        if not version or version not in self._installed or (rank == 0 and version not in self._shared):
            self._installed[version] = value

    def command(self, head: int, body: str) -> None:
        if 0 not in self._installed:
            raise LookupError("the servers have no controller. Call set_controller(function) first.")
        self._installed[0](head, body)

    def optimizer_spec(self, group: m.GroupSpec, version: int) -> OptimizerSpec:
        """Version 0 stores the sum in place of the value."""
        if (group.number, version) not in self._specs:
            if version not in self._shared:
                self._shared[version] = store_updaters.shared_updater(self._installed[version] if version else None)
            self._specs[group.number, version] = store_updaters.spec_for(self._shared[version], group)
        return self._specs[group.number, version]

    def settle(self, spec: m.GroupSpec, group: Group, terms: Sequence[m.UpdateSettings]) -> m.UpdateSettings:
        """Readies a group for a complete round. The settings of the first rank that has an optimizer hold for all."""
        if any(each.idle != terms[0].idle for each in terms):
            keys = [[key.key for at, key in enumerate(spec.keys) if at not in each.idle] for each in terms]
            raise InputError(f"keys that share a step must be pushed alike, but the ranks pushed {keys}")
        leader = next((each for each in terms if each.version), None)
        if spec.is_async:  # Another rank may have set the optimizer for all.
            leader = leader or self._last_terms.get(spec.number) or self._default_terms(spec, terms[0])
        leader = leader or terms[0]
        if leader.version:
            self._last_terms[spec.number] = leader
        group.use_optimizer(self.optimizer_spec(spec, leader.version))
        for updater in group.updaters.values() if leader.rates else ():
            updater.set_rates(leader.rates, never_back=spec.is_async)
        sparse_on_all = set(terms[0].touched).intersection(*(each.touched for each in terms))
        touched = {key: sorted({row for each in terms for row in each.touched[key]}) for key in sparse_on_all}
        return msgspec.structs.replace(leader, idle=terms[0].idle, touched=touched)

    def _default_terms(self, spec: m.GroupSpec, terms: m.UpdateSettings) -> m.UpdateSettings | None:
        if not (version := max(self._installed, default=0)):
            return None
        optimizer = self._installed[version]
        rates = [(0, 1.0, getattr(optimizer, "wd", 0.0))] * len(spec.keys)
        learning_rate = getattr(optimizer, "lr", None) or 0.0
        scale = getattr(optimizer, "rescale_grad", 1.0)
        return msgspec.structs.replace(terms, version=version, learning_rate=learning_rate, scale=scale, rates=rates)
