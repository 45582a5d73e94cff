"""Moving arrays between NumPy's memory and MXNet's devices."""

import os
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import is_sparse
from raymx.mxnet_private.stderr_filter import filtered_stderr

if "MXNET_ENGINE_TYPE" in os.environ:  # As in our actors. The engine then announces itself when it starts.
    with filtered_stderr():
        mx.nd.waitall()

HOST = mx.cpu(0)
IS_THREADED = os.environ.get("MXNET_ENGINE_TYPE") != "NaiveEngine"
mx.nd.ndarray.DLDataType.TYPE_MAP.setdefault("int8", (0, 8, 1))  # from_numpy lacks only the table entry.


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
