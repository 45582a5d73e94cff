"""NumPy's and MXNet's arrays, as bytes that are named by their hash."""

import math
import os
from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from raymx.mxnet_private import arrays as nd_memory
from raymx.mxnet_private.arrays import memory_of, row_sparse, rows_of, to_ndarray
from raymx.mxnet_private.numpy_mode import NumpyMode

Blobs = dict[str, np.ndarray]  # Bytes, by their hash.
_SAMPLED_VALUES = 2048
_CHUNK_BYTES = 1 << 24
_MOST_READ_BYTES = 1 << 28


def is_array(thing: Any) -> bool:
    if isinstance(thing, np.ndarray):
        return type(thing) in (np.ndarray, np.memmap) and not thing.dtype.hasobject
    return isinstance(thing, mx.nd.NDArray)


def nbytes(array: Any) -> int:
    return math.prod(array.shape) * np.dtype(array.dtype).itemsize


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def add_blob(data: np.ndarray, blobs: Blobs) -> str:
    name = xxhash.xxh3_128_hexdigest(data.data)
    blobs[name] = data
    return name


def _mapping_of(array: Any) -> Any:
    """The memory map of a file that it is a view of, or None."""
    while isinstance(array, np.ndarray) and getattr(array, "filename", None) is None:
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _parts_of(array: Any) -> list[np.ndarray]:
    if isinstance(array, np.ndarray):
        return [array]
    if array.stype == "row_sparse":
        return list(rows_of(array))
    if array.stype == "csr":
        matrix = array.asscipy()
        return [matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)]
    return [memory_of(array) if array.size else array.asnumpy()]


def checksum(array: Any) -> int:
    """Of all its values. A large file that is mapped is not read: it has changed if it has been written."""
    mapping = _mapping_of(array)
    if mapping is not None and (mapping.mode == "r" or (mapping.mode != "c" and array.nbytes > _MOST_READ_BYTES)):
        if mapping.mode == "r" or not os.path.exists(mapping.filename):
            return sampled_checksum(array)
        mapping.flush()  # The next write to any page then moves the file's time.
        return sampled_checksum(array) ^ os.stat(mapping.filename).st_mtime_ns
    digest = xxhash.xxh3_64()
    for part in _parts_of(array):
        rows = np.atleast_1d(part.T if part.flags.f_contiguous else part)
        step = max(1, len(rows) * _CHUNK_BYTES // max(1, rows.nbytes))
        for start in range(0, len(rows), step):
            digest.update(_as_bytes(rows[start : start + step]).data)
    return digest.intdigest()


def sampled_checksum(array: Any) -> int:
    """Of its ends, and of some values between them."""
    values = _parts_of(array)[-1]
    stride = max(1, values.size // _SAMPLED_VALUES) | 1
    sample = np.concatenate([values.flat[:_SAMPLED_VALUES], values.flat[::stride], values.flat[-_SAMPLED_VALUES:]])
    return xxhash.xxh3_64_intdigest(_as_bytes(sample).data)


def describe(array: Any) -> dict[str, Any]:
    """All but its values."""
    form = {"shape": list(array.shape), "dtype": dtype_to_descr(np.dtype(array.dtype))}
    if isinstance(array, np.ndarray):
        return form
    device = [array.ctx.device_type, array.ctx.device_id]
    return form | {"stype": array.stype, "device": device, "is_np": isinstance(array, mx.np.ndarray)}


def save_values(array: Any, blobs: Blobs, *, is_own: bool = False) -> list[str]:
    """A NumPy array that `is_own` will not be changed, and so is not copied."""
    if isinstance(array, np.ndarray):
        parts = [array if is_own else np.array(array, order="C")]
    else:
        parts = [array.asnumpy()] if array.stype == "default" else _parts_of(array)
    return [add_blob(_as_bytes(part), blobs) for part in parts]


def load(form: Mapping[str, Any], blobs: Blobs) -> Any:
    """A new array. One that was saved without its values is all zeros."""
    shape = tuple(form["shape"])
    dtype = descr_to_dtype(form["dtype"])
    parts = [blobs[name] for name in form.get("values", ())]
    stype = form.get("stype", "default")
    if stype == "default":
        values = np.frombuffer(parts[0], dtype).reshape(shape).copy() if parts else np.zeros(shape, dtype)
        if "device" not in form:
            return values
        mode = NumpyMode(form["is_np"] or not values.ndim or not values.size, form["is_np"])
        with mode.active():
            return mode.convert(to_ndarray(values, ctx=mx.Context(*form["device"])))
    if not parts or not len(parts[0]):
        array = mx.nd.sparse.zeros(stype, shape, dtype=dtype)
    elif stype == "row_sparse":
        array = row_sparse(parts[0].view(np.int64), parts[1].view(dtype).reshape(-1, *shape[1:]), shape)
    else:
        arrays = (parts[0].view(dtype), parts[1].view(np.int64), parts[2].view(np.int64))
        array = mx.nd.sparse.csr_matrix(arrays, shape=shape, dtype=dtype)
    return array.as_in_context(mx.Context(*form["device"]))


def overwrite(array: Any, value: Any) -> bool:
    """Gives `array` this value in place. Returns False if it cannot hold it."""
    if not is_array(array) or describe(array) != describe(value):
        return False
    if isinstance(array, mx.nd.NDArray):
        nd_memory.overwrite(array, value)
    elif array.flags.writeable:
        array[...] = value
    else:
        return np.array_equal(array, value)
    return True
