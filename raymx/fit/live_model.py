"""The user's Model while it trains: callbacks read its newest weights, and what they change is noticed."""

import contextlib
from collections.abc import Callable
from typing import Any

import xxhash

from raymx.data.source import Schema
from raymx.fit.trainer_state import Turns
from raymx.model import Model
from raymx.mxnet_private import arrays, gluon_parameters
from raymx.network.net import as_numpy
from raymx.network.program import Program
from raymx.network.tables import kept_values
from raymx.state.snapshot import Snapshot
from raymx.tables.array import TableArray
from raymx.tables.stripes import Stripes, is_large
from raymx.wire.segment import raw_bytes


class LiveModel:
    """The Model of a running `fit`. It fetches the weights only when somebody reads them."""

    def __init__(
        self, model: Model, turns: Turns, latest: Callable[[], tuple[Program, Snapshot, Schema]], *, is_watched: bool
    ) -> None:
        """`latest` gives the state after the last commit. Unless it `is_watched`, no change is looked for."""
        self._model = model
        self._turns = turns
        self._latest = latest
        self._is_watched = is_watched
        self._step: int | None = None  # That of its weights. None if they are of no step of this run.
        self._checksums = _checksums(model) if is_watched else {}
        self._is_lent = True  # Whether anyone may have used its weights since they were last compared.
        self._parameters = model._net.gluon_parameters() if is_watched else []
        self._has_new_parameters = False

    def current(self) -> Model:
        """With the weights after the last commit."""
        program, state, schema = self._latest()
        self._is_lent = True
        return self._model if self._step == state.step else self.of(program, state, schema)

    def of(self, program: Program, state: Snapshot, schema: Schema) -> Model:
        values = (state.value(key) for key in range(len(program.layout.tensors)))
        self._model = self._model._with_values(program, values, schema)
        self._step = state.step
        self._checksums = _checksums(self._model) if self._is_watched else {}
        return self._model

    def outdate(self) -> None:
        """The state has changed, though its step may not have."""
        self._step = None
        if self._is_watched:
            self._has_new_parameters = not set(self._parameters).issuperset(self._model._net.gluon_parameters())

    def fetching_on_use(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a Block gets the newest weights as soon as a callback touches one of its Parameters."""

        def fetch() -> None:
            if self._turns.is_in_callback:
                with self._turns.taken():
                    self.current()

        return (
            gluon_parameters.before_each_use(self._parameters, fetch) if self._parameters else contextlib.nullcontext()
        )

    def fetch_if_held(self) -> None:
        """A callback may have kept a Parameter's NDArray, or have added a layer. Nobody hears of their use."""
        if self._has_new_parameters or any(map(gluon_parameters.is_held_elsewhere, self._parameters)):
            self.current()

    def take_changed_weights(self, program: Program) -> dict[str, Any]:
        """By name, those that somebody has set since the last call, as a snapshot takes them."""
        if not (self._is_watched and self._is_lent):
            return {}
        self._is_lent = False
        before = self._checksums
        self._checksums = _checksums(self._model)
        held = self._model._net.held_values()
        changed = [
            each
            for each in program.layout.tensors
            if self._checksums.get(each.name) != before.get(each.name) and each.name in held
        ]
        values = {each: held[each.name].astype(each.dtype, copy=False) for each in changed}
        return {each.name: kept_values(value) if each.is_table else as_numpy(value) for each, value in values.items()}


def _checksums(model: Model) -> dict[str, int]:
    return {name: _checksum(value) for name, value in model._net.held_values().items()}


def _checksum(value: Any) -> int:
    """A large matrix, such as a table, is not brought into memory whole."""
    values = arrays.values_in_place(value)
    checksum = xxhash.xxh3_64()
    for run in TableArray.of(values, Stripes.of(value.shape)).in_order() if is_large(value.shape) else [values]:
        checksum.update(raw_bytes(run))
    return checksum.intdigest()
