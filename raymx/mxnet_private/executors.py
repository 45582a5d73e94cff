"""An executor's training pass, through MXNet's C API. Its Python methods take a tenth of a small network's step."""

import ctypes
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private.arrays import LIBRARY

_check = mx.base.check_call


class Passes:
    """The training passes of one executor."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._handle = executor.handle
        self._outputs: list[tuple[Any, tuple[int, ...], Any, ctypes.c_size_t]] = []

    def forward_and_backward(self) -> None:
        """For a graph whose outputs all send their own gradients back, and have shapes that are known beforehand."""
        _check(LIBRARY.MXExecutorForward(self._handle, 1) or LIBRARY.MXExecutorBackwardEx(self._handle, 0, None, 1))

    def outputs(self) -> list[np.ndarray]:
        """Copies, once the pass has made them."""
        if not self._outputs:
            arrays = self._executor.outputs
            self._outputs = [(each, each.shape, each.dtype, ctypes.c_size_t(each.size)) for each in arrays]
        copies = []
        for array, shape, dtype, size in self._outputs:
            copies.append(copy := np.empty(shape, dtype))
            _check(
                LIBRARY.MXNDArraySyncCopyToCPU(array.handle, ctypes.c_void_p(copy.__array_interface__["data"][0]), size)
            )
        return copies
