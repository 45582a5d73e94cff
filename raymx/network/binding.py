"""The NDArrays of a training pass, tied to the flat buffers of weights and gradients."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private import arrays, gate
from raymx.mxnet_private.arrays import HOST, Staged
from raymx.network.program import GradientHooks, PendingKeys
from raymx.plan.gradients import Rows, no_rows
from raymx.plan.layout import Layout, Tensor


class Binding:
    """Ties a pass's NDArrays to the flat buffers of weights and gradients.

    MXNet writes into weights that it is only meant to read, so any that it might touch are `private` copies.
    """

    def __init__(
        self,
        layout: Layout,
        weights: np.ndarray,
        gradient: np.ndarray,
        place: Callable[[Tensor], object],
        private: Callable[[Tensor], bool],
    ) -> None:
        self._layout = layout
        self._flat = gradient
        self._copied: dict[int, Staged] = {}
        self._mirrored: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._aux: list[tuple[Staged, np.ndarray, np.ndarray]] = []
        self._fetched: dict[int, tuple[Staged, np.ndarray]] = {}
        self.values: list[Any] = []  # By key. None for a table.
        self.gradients = {}
        for key, (tensor, shared) in enumerate(zip(layout.tensors, layout.values(weights))):
            if tensor.is_table:
                self.values.append(None)
                continue
            ctx = place(tensor)
            if tensor.kind == "aux":
                staged = Staged(shared.copy(), ctx)
                self._mirrored[key] = (start := shared.copy(), shared)
                self._aux.append((staged, start, layout.gradient(gradient, key)))
            elif private(tensor) and ctx == HOST and shared.ndim < 2:
                staged = Staged(shared.copy(), ctx)  # NumPy copies sooner, and no vector is reordered.
                self._mirrored[key] = (staged.host, shared)
            elif (staged := Staged(shared, ctx, private=private(tensor))).copies:
                self._copied[key] = staged
            self.values.append(staged.nd)
            if tensor.kind == "sparse":
                self.gradients[key] = mx.nd.sparse.zeros("row_sparse", tensor.shape, ctx, dtype=tensor.dtype)
            elif tensor.kind == "dense":
                target = layout.gradient(gradient, key)
                staged = Staged(target if target.dtype == tensor.dtype else np.zeros_like(shared), ctx)
                self.gradients[key] = staged.nd
                if staged.copies or staged.host is not target:
                    self._fetched[key] = (staged, target)
        self._sparse = layout.keys("sparse")
        self._tables = [key for key in layout.tables if layout.tensors[key].kind == "sparse"]

    def refresh(self) -> None:
        for staged in self._copied.values():
            staged.upload()
        for own, shared in self._mirrored.values():
            np.copyto(own, shared)

    def refresh_as_they_come(self, late: PendingKeys) -> list[Callable[[], None]]:
        """Until its function is called, a group of tensors holds back every operator that reads one of them."""
        arrivals: list[Future[None]] = [Future() for _ in late]
        for keys, arrival in zip(late, arrivals):
            gate.hold_until([self._copied[k].source if k in self._copied else self.values[k] for k in keys], arrival)
        self.refresh()
        return [partial(self._let_in, keys, arrival) for keys, arrival in zip(late, arrivals)]

    def _let_in(self, keys: Sequence[int], arrival: Future[None]) -> None:
        """The copies come first: once `arrival` is done, the engine's thread may go on at any moment."""
        for key in self._mirrored.keys() & keys:
            np.copyto(*self._mirrored[key])
        arrival.set_result(None)

    def begin_slice(self) -> None:
        """Every slice starts from the same aux states."""
        for staged, start, _ in self._aux:
            np.copyto(staged.host, start)
            staged.upload()

    def end_slice(
        self, share: float, idle: Collection[int], early: GradientHooks, scale: float = 1.0
    ) -> dict[int, Rows]:
        """Waits for the pass, completes the flat gradient, and returns the row-sparse ones. All are times `scale`.

        Those of tables are empty, for the caller to replace.
        """
        for staged, _ in self._fetched.values():
            staged.download()
        done: set[int] = set()  # Once handed over, a gradient must not be written again.
        for keys, push in early:
            for key in set(keys) - done:
                (self._fetched[key][0].source if key in self._fetched else self.gradients[key]).wait_to_read()
                self._complete(key, idle, scale)
            done.update(keys)
            push()
        mx.nd.waitall()
        for key in {*(self._fetched if scale == 1 else self.gradients), *idle} - done:
            self._complete(key, idle, scale)
        if self._aux:
            self._measure_aux(share)
        sparse = {key: no_rows(self._layout.tensors[key].shape, self._flat.dtype) for key in self._tables}
        for key in self._sparse:
            ids, values = arrays.rows_of(self.gradients[key])
            kept = 0 if key in idle else len(ids)
            sparse[key] = Rows(ids[:kept], values[:kept].astype(self._flat.dtype, copy=False) * scale)
        return sparse

    def _complete(self, key: int, idle: Collection[int], scale: float) -> None:
        if key in self._sparse or key in self._tables:
            return
        target = self._layout.gradient(self._flat, key)
        if key in idle:  # It still holds an earlier slice's gradient.
            target.fill(0)
            return
        if key in self._fetched and self._fetched[key][0].host is not self._fetched[key][1]:
            np.copyto(target, self._fetched[key][0].host)
        if scale != 1:
            with np.errstate(over="ignore", invalid="ignore"):  # The servers notice, and the step is skipped.
                target *= scale

    def _measure_aux(self, share: float) -> None:
        """Only when the pass is over: BatchNorm's backward pass writes aux states without telling the engine."""
        for staged, _, _ in self._aux:
            staged.download()
        mx.nd.waitall()
        for staged, start, change in self._aux:
            np.subtract(staged.host, start, out=change)
            change *= share
