"""MXNet's .params format, streamed from and viewed as NumPy arrays.

MXNet's own writer would copy every array first, and may not be called from a background thread.
"""

import math
import struct
from collections.abc import Iterator, Mapping

import numpy as np

from raymx.state.snapshot import Stored
from raymx.tables.array import TableArray

_LIST_MAGIC = 0x112
_ARRAY_MAGIC = 0xF993FAC9
_NUMPY_ARRAY_MAGIC = 0xF993FACA
_DTYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]


def encode(arrays: Mapping[str, Stored | TableArray], *, numpy_shapes: bool = False) -> Iterator[bytes | memoryview]:
    """Empty arrays are left out. Without `numpy_shapes`, MXNet has no scalars, so those become vectors of one."""
    magic = _NUMPY_ARRAY_MAGIC if numpy_shapes else _ARRAY_MAGIC
    arrays = {name: stored for name, stored in arrays.items() if math.prod(stored.shape)}
    yield struct.pack("<QQQ", _LIST_MAGIC, 0, len(arrays))
    for stored in arrays.values():
        shape = stored.shape if numpy_shapes else stored.shape or (1,)
        dtype = stored.dtype.name if stored.dtype.name in _DTYPES else "int64"
        # Dense storage, the shape, the context cpu(0), and the dtype.
        yield struct.pack(f"<Iii{len(shape)}qiii", magic, 0, len(shape), *shape, 1, 0, _DTYPES.index(dtype))
        for run in stored.in_order():
            yield run.astype(dtype, copy=False).view(np.uint8).data
    yield struct.pack("<Q", len(arrays))
    for name in arrays:
        yield struct.pack("<Q", len(name.encode())) + name.encode()


def decode(data: memoryview) -> dict[str, np.ndarray]:
    """What `encode` wrote. The caller has verified the checksum."""
    at = 0

    def take(form: str) -> tuple:
        nonlocal at
        values = struct.unpack_from(form, data, at)
        at += struct.calcsize(form)
        return values

    arrays = []
    for _ in range(take("<QQQ")[2]):
        shape = take(f"<{take('<Iii')[2]}q")
        arrays.append(np.frombuffer(data, _DTYPES[take("<iii")[2]], math.prod(shape), at).reshape(shape))
        at += arrays[-1].nbytes
    names = [take(f"<{take('<Q')[0]}s")[0].decode() for _ in range(take("<Q")[0])]
    return dict(zip(names, arrays))
