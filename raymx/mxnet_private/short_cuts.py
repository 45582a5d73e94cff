"""Short cuts through MXNet's C API, where its Python wrappers would take much of the time."""

import ctypes
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private.arrays import view
from raymx.mxnet_private.library import LIBRARY

_check = mx.base.check_call


def _is_cut_short(encoded: bytes) -> bool:
    """Given a size but no pixels, MXNet raises nothing, and hands out memory that was never written."""
    if encoded.startswith(b"\x89PNG"):
        return encoded.rfind(b"IEND") < 0
    if encoded.startswith(b"\xff\xd8"):  # A JPEG needs a start of scan, and after it an end of image.
        return not 0 < encoded.find(b"\xff\xda") < encoded.rfind(b"\xff\xd9")
    return not encoded


class ImageDecoder:
    """Decodes JPEGs and PNGs, in buffers that it keeps. `mx.image.imdecode` takes four times as long on small ones."""

    def __init__(self) -> None:
        self._operator = ctypes.c_void_p()
        _check(LIBRARY.NNGetOpHandle(b"_cvimdecode", ctypes.byref(self._operator)))
        self._image = mx.nd.empty(1, mx.cpu(), np.uint8)  # The operator puts a new array behind this handle.
        self._outputs = ctypes.pointer(ctypes.pointer(self._image.handle))
        self._bytes = np.empty(1, np.uint8)
        self._buffer = view(self._bytes)
        # The arguments of the C calls are made once: over a small image, making them takes as long as decoding.
        self._exact = ctypes.c_void_p()  # Just the encoded bytes. With padding, a cut JPEG would decode.
        self._exact_pointer = ctypes.pointer(self._exact)
        self._one = ctypes.pointer(ctypes.c_int(1))
        self._rank = ctypes.pointer(ctypes.c_int())
        self._lengths = ctypes.POINTER(ctypes.c_int)()
        self._lengths_pointer = ctypes.pointer(self._lengths)

    def decode(self, encoded: bytes) -> np.ndarray:
        """RGB bytes, (H, W, 3). Raises ValueError or MXNetError."""
        pixels = np.empty(self.load(encoded), np.uint8)
        self.copy_to(pixels.ctypes.data, pixels.size)
        return pixels

    def load(self, encoded: bytes) -> tuple[int, ...]:
        """The same in two steps, for a caller that has the memory. Returns the shape."""
        if _is_cut_short(encoded):
            raise ValueError("it is cut short")
        if len(encoded) > len(self._bytes):
            self._bytes = np.empty(2 * len(encoded), np.uint8)
            self._buffer = view(self._bytes)
        self._bytes.data[: len(encoded)] = encoded
        _check(LIBRARY.MXNDArraySlice(self._buffer.handle, 0, len(encoded), self._exact_pointer))
        try:
            _check(
                LIBRARY.MXImperativeInvoke(
                    self._operator, 1, self._exact_pointer, self._one, self._outputs, 0, None, None
                )
            )
        finally:
            LIBRARY.MXNDArrayFree(self._exact)
        _check(LIBRARY.MXNDArrayGetShapeEx(self._image.handle, self._rank, self._lengths_pointer))
        return tuple(self._lengths[:3])

    def copy_to(self, address: int, nbytes: int) -> None:
        _check(LIBRARY.MXNDArraySyncCopyToCPU(self._image.handle, ctypes.c_void_p(address), ctypes.c_size_t(nbytes)))


class Passes:
    """The training passes of one executor, whose Python methods would take a tenth of a small network's step."""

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
