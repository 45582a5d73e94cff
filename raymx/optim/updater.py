"""Applies the optimizer to one shard, and owns that shard's optimizer state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from raymx.optim import kernels
from raymx.optim.reducer import ShardReducer, Sum
from raymx.optim.spec import ADAM, ADD_CHANGE, IDLE, STATES, FusedOptimizer, KeyUpdate, OptimizerSpec
from raymx.plan.gradients import Part, Rows
from raymx.plan.layout import Layout, Shard
from raymx.protocol import Chunk, Holdings, Written
from raymx.state.snapshot import SHARED, Snapshot


class ShardUpdater:
    """Applies the optimizer to one shard, and holds its state.

    Fused kernels update what they can. MXNet's updater, or a script's own, gets the rest.
    """

    def __init__(self, layout: Layout, shard: Shard, spec: OptimizerSpec, weights: np.ndarray, threads: int = 1):
        self.reducer = ShardReducer(layout, shard, threads)
        self._layout = layout
        self._shard = shard
        self._spec = spec
        self._weights = weights
        self._fused = spec.fused or FusedOptimizer(IDLE)
        self._indices = spec.indices or range(len(layout.tensors))
        self._is_trained = np.array([tensor.kind in ("dense", "sparse") for tensor in layout.tensors])
        self._counts = np.zeros(len(layout.tensors), np.int64)  # Like the next two, by key.
        self._lr_mults = np.array(spec.lr_mults)
        self._wds = np.array(spec.wds)
        dtype = self.reducer.dtype
        self._keys = np.array([piece.key for piece in shard.moving], np.int64)  # Like `_codes`, by piece.
        tensors = [layout.tensors[key] for key in self._keys]
        codes = [ADD_CHANGE if each.kind == "aux" else self._fused.code for each in tensors]
        self._codes = np.array([code if each.dtype == dtype else IDLE for code, each in zip(codes, tensors)], np.int64)
        self._states = np.zeros((STATES[self._fused.code], shard.dense_size), dtype)
        self._unfused = [place for place, code in enumerate(self._codes) if code == IDLE]
        self._other: Any = None
        if shard.sparse or any(tensors[place].kind == "dense" for place in self._unfused):
            from raymx.optim.mx_updater import MxUpdater  # A server of fused kernels imports no MXNet.

            self._other = spec.shared_updater or MxUpdater(spec)

    @property
    def counts(self) -> list[int]:
        """Updates so far, by key."""
        return self._counts.tolist()

    def set_rates(self, rates: Sequence[tuple[int, float, float]], *, never_back: bool) -> None:
        """By key: the number of the next update, lr_mult and wd. With `never_back`, a lower number is ignored."""
        numbers, self._lr_mults, self._wds = np.array(rates).T
        self._counts[:] = np.maximum(self._counts if never_back else 0, numbers - 1)

    def overwrite(self, written: Written) -> None:
        """Takes this shard's pieces of those values."""
        for key, raw in written:
            values = np.frombuffer(raw, self._layout.tensors[key].dtype)
            for piece in (each for each in self._shard.pieces if each.key == key):
                self._layout.piece(self._weights, piece)[:] = values[piece.start : piece.stop]

    def apply(
        self,
        total: Sum,
        learning_rate: float,
        scale: float,
        idle: Collection[int] = (),
        touched: Mapping[int, list[int]] | None = None,
    ) -> None:
        """`idle` keys got no gradient, so like gluon.Trainer we leave them alone.

        `touched` has the rows of the dense keys whose gradient was row-sparse. A lazy optimizer updates only those.
        """
        self._counts += self._is_trained
        if idle:
            self._counts[list(idle)] -= 1
        if len(self._unfused) < len(self._keys):
            self._apply_fused(total, learning_rate, scale, idle, touched if self._spec.lazy else None)
        if self._unfused or self._other:
            self._apply_unfused(total, learning_rate, scale, idle, touched or {})

    def _apply_fused(
        self, total: Sum, learning_rate: float, scale: float, idle: Collection[int], touched: Mapping | None
    ) -> None:
        fused = self._fused
        dtype = self.reducer.dtype
        codes = np.where(np.isin(self._keys, list(idle)), IDLE, self._codes) if idle else self._codes
        learning_rates = learning_rate * self._lr_mults[self._keys]
        if fused.code == ADAM:
            updates = np.maximum(1, self._spec.first_update + self._counts[self._keys]).tolist()
            factors = {t: (1 - fused.decay2**t) ** 0.5 / (1 - fused.decay**t) for t in set(updates)}
            learning_rates *= [factors[t] for t in updates]
        rates = np.empty((len(codes), 2), dtype)
        rates[:, 0] = learning_rates
        rates[:, 1] = self._wds[self._keys]
        constants = [scale, fused.clip, fused.decay, fused.decay2, fused.epsilon, fused.clip_weights, 1, kernels.TINY]
        arguments = (codes, rates, np.array(constants, dtype), self._weights.view(dtype), self._states)
        blocks = self.reducer.blocks_of_rows(touched) if touched else self.reducer.blocks
        self.reducer.sweep(
            lambda some, scratch: kernels.update(blocks[some], total.terms, total.program, scratch, *arguments),
            in_one_piece=bool(touched),
        )

    def _apply_unfused(
        self, total: Sum, learning_rate: float, scale: float, idle: Collection[int], touched: Mapping[int, list[int]]
    ) -> None:
        flat = self.reducer.add_up(total) if self._unfused else np.empty(0)
        pairs: dict[int, tuple[Any, np.ndarray]] = {
            key: (rows, self._layout.value(self._weights, key)) for key, rows in total.sparse.items()
        }
        for place in self._unfused:
            piece = self._shard.moving[place]
            tensor = self._layout.tensors[piece.key]
            weight = self._layout.piece(self._weights, piece)
            is_whole = weight.size == tensor.size  # Only a store without an optimizer has pieces here.
            weight = weight.reshape(tensor.shape) if is_whole else weight
            gradient = flat[self._shard.starts[place] :][: weight.size].reshape(weight.shape)
            if tensor.kind == "aux":
                weight += gradient
            elif piece.key in touched and is_whole:
                ids = np.array(touched[piece.key], np.int64)
                pairs[piece.key] = (Rows(ids, gradient[ids]), weight)
            else:
                pairs[piece.key] = (gradient, weight)
        if self._other:
            updates = [self._update_of(key, *pairs[key]) for key in sorted(pairs) if key not in idle]
            self._other.apply(updates, learning_rate, scale)

    def _update_of(self, key: int, gradient: Any, weight: np.ndarray) -> KeyUpdate:
        rates = (float(self._lr_mults[key]), float(self._wds[key])) if self._spec.shared_updater else None
        return KeyUpdate(self._indices[key], gradient, weight, int(self._counts[key]), rates)

    def export(self) -> tuple[Holdings, list[np.ndarray]]:
        """The shard and its state. The arrays are live: copy them before the next step."""
        chunks = []
        arrays = []
        for piece in self._shard.pieces:
            chunks.append(Chunk(piece.key, 0, self._layout.tensors[piece.key].shape, piece.start))
            arrays.append(self._layout.piece(self._weights, piece))
        for chunk, state in self._fused_states():
            chunks.append(chunk)
            arrays.append(state)
        forms = {}
        keys = {self._indices[piece.key]: piece.key for piece in self._shard.pieces}
        for index, (form, leaves) in self._other.export(list(keys)).items() if self._other else ():
            key = keys.get(index, SHARED)
            forms[key] = form
            chunks += [Chunk(key, slot, leaf.shape, 0) for slot, leaf in enumerate(leaves, 1)]
            arrays += [leaf.reshape(-1) for leaf in leaves]
        return Holdings(chunks, forms, self.counts), arrays

    def restore(self, holdings: Holdings, arrays: Sequence[np.ndarray]) -> None:
        """Takes values and state from a snapshot. What it lacks stays as it is."""
        self._counts[:] = holdings.counts
        fused = {(chunk.key, chunk.slot): (chunk.start, state) for chunk, state in self._fused_states()}
        forms = dict(holdings.forms)
        if self._spec.shared_updater:  # A script's file of states has a form for every key, and a kernel needs none.
            forms = {key: form for key, form in forms.items() if key not in self._keys[self._codes != IDLE]}
        for chunk, array in zip(holdings.chunks, arrays):
            if chunk.slot == 0:
                self._layout.value(self._weights, chunk.key).reshape(-1)[chunk.start : chunk.start + len(array)] = array
            elif (chunk.key, chunk.slot) in fused and chunk.key not in forms:
                first, state = fused[chunk.key, chunk.slot]
                state[chunk.start - first : chunk.start - first + len(array)] = array
        saved = Snapshot.of(holdings, arrays)
        for key, form in forms.items() if self._other else ():
            if key == SHARED:
                self._other.restore(key, form, saved.state(key), None)
            else:
                self._other.restore(self._indices[key], form, saved.state(key), self._layout.value(self._weights, key))

    def _fused_states(self) -> list[tuple[Chunk, np.ndarray]]:
        return [
            (Chunk(key, slot, self._layout.tensors[key].shape, first), state[start : start + last - first])
            for (key, first, last), start, code in zip(self._shard.moving, self._shard.starts, self._codes)
            if code not in (IDLE, ADD_CHANGE)
            for slot, state in enumerate(self._states, 1)
        ]


def warm_up(dtype: str, *, needs_mxnet: bool) -> None:
    """Loads or compiles the kernels now, while nobody is waiting for a step."""
    no_blocks = np.zeros((0, 4), np.int64)
    scratch = np.zeros((2, 1), dtype)
    flat = np.zeros(8, dtype)
    total = Sum([Part((0, 1), np.zeros(1, dtype), {})], (0, 1), (0,))
    head = (no_blocks, total.terms, total.program, scratch)
    kernels.inspect(*head, False, np.zeros(0))
    kernels.add_up(*head, flat)
    kernels.update(*head, np.zeros(0, np.int64), scratch, flat, flat, scratch)
    if needs_mxnet:
        import raymx.optim.mx_updater  # noqa: F401
