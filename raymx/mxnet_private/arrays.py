"""The memory of NDArrays: reading it, writing it, and moving it between NumPy and MXNet's devices."""

import ctypes
import math
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import is_sparse
from raymx.mxnet_private.library import LIBRARY

HOST = mx.cpu(0)

mx.nd.ndarray.DLDataType.TYPE_MAP.setdefault("int8", (0, 8, 1))  # from_numpy lacks only the table entry.


def dtype_of_code(code: int) -> np.dtype:
    """MXNet tells a CustomOp of dtypes by number."""
    return np.dtype(mx.nd.ndarray._DTYPE_MX_TO_NP[code])


def view(array: np.ndarray) -> Any:
    """An NDArray on the same memory."""
    return mx.nd.from_numpy(array.view(), zero_copy=True)  # It makes its argument read-only, hence the view.


def to_ndarray(array: Any, dtype: Any = None, ctx: Any = HOST) -> Any:
    """A copy that keeps the dtype and CSR storage, which `mx.nd.array` does not."""
    dtype = np.dtype(dtype or array.dtype).type
    if is_sparse(array):
        array = array if array.has_canonical_format else array.tocoo().tocsr()
        parts = (array.data, array.indices, array.indptr)
        return mx.nd.sparse.csr_matrix(parts, shape=array.shape, ctx=ctx, dtype=dtype)
    if not (isinstance(array, np.ndarray) and array.ndim and array.size):
        return mx.nd.array(array, ctx=ctx, dtype=dtype)
    copy = mx.nd.ndarray.empty(array.shape, ctx, dtype)
    copy._sync_copyfrom(array)  # What `mx.nd.array` comes to, in a tenth of its time.
    return copy


class Staged:
    """Host memory, and the NDArray `nd` that operators use in its place.

    On the host they are one, unless `private`. On any other device, copies go through a pinned buffer.
    """

    def __init__(self, host: np.ndarray, ctx: Any, *, private: bool = False) -> None:
        self.host = host
        self._path = [view(host)]
        if ctx != HOST:
            self._path.append(mx.nd.zeros(host.shape, mx.cpu_pinned(0), dtype=host.dtype))
        if ctx != HOST or private:
            self._path.append(mx.nd.zeros(host.shape, ctx, dtype=host.dtype))
        self.source = self._path[0]
        self.nd = self._path[-1]
        self.copies = len(self._path) > 1

    def upload(self) -> None:
        for source, target in zip(self._path, self._path[1:]):
            source.copyto(target)

    def download(self) -> None:
        """Start the copy. `host` holds it once `source` can be read."""
        for source, target in zip(self._path[::-1], self._path[-2::-1]):
            source.copyto(target)


def wait_to_write(array: Any) -> None:
    """Waits until no operator reads or writes this array."""
    mx.base.check_call(LIBRARY.MXNDArrayWaitToWrite(array.handle))


def row_sparse(ids: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> Any:
    if not len(ids):  # MXNet reads a length of 0 as "unknown".
        return mx.nd.sparse.zeros("row_sparse", shape, dtype=values.dtype)
    return mx.nd.sparse.row_sparse_array((values, ids), shape=shape, dtype=values.dtype)


def rows_of(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids and values of a row-sparse NDArray."""
    ids = array.indices.asnumpy()
    return ids, array.data.asnumpy() if len(ids) else np.zeros((0, *array.shape[1:]), array.dtype)


def put_in_order(array: Any) -> None:
    """A convolution may have reordered it, and MXNet cannot copy into that. Any operator's output is in order again."""
    mx.nd.zeros(array.shape, array.context, array.dtype, out=array.as_nd_ndarray())


def overwrite(array: Any, value: Any) -> None:
    """Copies a value into an NDArray, even one that a recorded pass or a convolution has used."""
    with mx.autograd.pause(), mx.np_shape(mx.is_np_shape() or isinstance(array, mx.np.ndarray)):
        if array.stype == "default" and len(array.shape) > 1:
            put_in_order(array)
        value.as_nd_ndarray().copyto(array.as_nd_ndarray())


def memory_of(array: Any) -> np.ndarray:
    """The values of a dense NDArray, to be read at once. On the host they are not copied."""
    if array.ctx.device_type != "cpu":
        return array.asnumpy()
    array.wait_to_read()
    return memory_as(array, (array.size,), np.dtype(array.dtype))


def memory_as(array: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The memory of a dense NDArray on the host. It asks MXNet for nothing but the address, and does not wait."""
    memory: Any = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address_of(array))
    return np.ndarray(shape, dtype, memory)


def write_values(array: Any, values: Any, request: str = "write") -> None:
    """As an operator writes its output. On the host, MXNet's engine does not hear of it."""
    if request == "null":
        return
    if array.ctx.device_type == "cpu" and isinstance(values, np.ndarray):
        target = memory_of(array).reshape(values.shape)
        target[...] = target + values if request == "add" else values
        return
    array = array.as_nd_ndarray()
    values = to_ndarray(values, ctx=array.ctx) if isinstance(values, np.ndarray) else values
    values = values.astype(array.dtype, copy=False).reshape(array.shape)
    (array + values if request == "add" else values).copyto(array)


def values_in_place(array: Any) -> np.ndarray:
    """An NDArray's values, which keep it alive. They are not copied if it is dense and on the host."""
    if array.stype != "default" or array.ctx.device_type != "cpu" or not array.size:
        return array.asnumpy()
    array.wait_to_read()
    memory: Any = (ctypes.c_uint8 * (array.size * np.dtype(array.dtype).itemsize)).from_address(address_of(array))
    memory.owner = array
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


def address_of(array: Any) -> int:
    """Where a dense NDArray's values begin, in its device's memory."""
    address = ctypes.c_void_p()
    mx.base.check_call(LIBRARY.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value or 0
