"""The NDArrays of a training pass, tied to the flat buffers of weights and gradients."""

from collections.abc import Callable, Collection

import mxnet as mx
import numpy as np

from raymx.engine import quirks
from raymx.engine.arrays import HOST, Staged
from raymx.engine.gradients import Rows
from raymx.plan.layout import Layout, Tensor


class Binding:
    """MXNet writes into weights that it is only meant to read, so any that it might touch are `private` copies."""

    def __init__(
        self,
        layout: Layout,
        weights: np.ndarray,
        gradient: np.ndarray,
        place: Callable[[Tensor], object],
        private: Callable[[Tensor], bool],
    ) -> None:
        self._layout, self._flat = layout, gradient
        self._copied: list[Staged] = []
        self._mirrored: list[tuple[np.ndarray, np.ndarray]] = []
        self._aux: list[tuple[Staged, np.ndarray, np.ndarray]] = []
        self._fetched: list[tuple[Staged, np.ndarray]] = []
        self.values, self.gradients = [], {}
        for key, (tensor, shared) in enumerate(zip(layout.tensors, layout.values(weights))):
            ctx = place(tensor)
            if tensor.kind == "aux":
                staged = Staged(shared.copy(), ctx)
                self._mirrored.append((start := shared.copy(), shared))
                self._aux.append((staged, start, layout.gradient(gradient, key)))
            elif (
                private(tensor) and ctx == HOST and shared.ndim < 2
            ):  # NumPy copies sooner, and no vector is reordered.
                staged = Staged(shared.copy(), ctx)
                self._mirrored.append((staged.host, shared))
            elif (staged := Staged(shared, ctx, private=private(tensor))).copies:
                self._copied.append(staged)
            self.values.append(staged.nd)
            if tensor.kind == "sparse":
                self.gradients[key] = mx.nd.sparse.zeros("row_sparse", tensor.shape, ctx, dtype=tensor.dtype)
            elif tensor.kind == "dense":
                target = layout.gradient(gradient, key)
                staged = Staged(target if target.dtype == tensor.dtype else np.zeros_like(shared), ctx)
                self.gradients[key] = staged.nd
                if staged.copies or staged.host is not target:
                    self._fetched.append((staged, target))
        self._sparse = layout.keys("sparse")

    def refresh(self) -> None:
        for staged in self._copied:
            staged.upload()
        for own, shared in self._mirrored:
            np.copyto(own, shared)

    def begin_slice(self) -> None:
        """Every slice starts from the same aux states."""
        for staged, start, _ in self._aux:
            np.copyto(staged.host, start)
            staged.upload()

    def end_slice(self, share: float, idle: Collection[int]) -> dict[int, Rows]:
        """Wait for the pass, complete the flat gradient, and give the row-sparse ones."""
        if self._aux:
            mx.nd.waitall()  # BatchNorm's backward pass writes aux states without telling the engine.
        for staged in [each[0] for each in self._aux] + [each[0] for each in self._fetched]:
            staged.download()
        mx.nd.waitall()
        for staged, start, change in self._aux:
            np.subtract(staged.host, start, out=change)
            change *= share
        for staged, target in self._fetched:
            if staged.host is not target:
                np.copyto(target, staged.host)
        for key in idle:
            if key not in self._sparse:  # It still holds an earlier slice's gradient.
                self._layout.gradient(self._flat, key).fill(0)
        sparse = {}
        for key in self._sparse:
            ids, values = quirks.rows_of(self.gradients[key])
            kept = 0 if key in idle else len(ids)
            sparse[key] = Rows(ids[:kept], values[:kept].astype(self._flat.dtype, copy=False))
        return sparse
