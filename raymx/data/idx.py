"""The idx format of MNIST and Fashion-MNIST."""

import math
import struct
from typing import IO

import numpy as np

from raymx import limits
from raymx.data.files import PathLike, opened
from raymx.data.source import Loaded
from raymx.errors import InputError

MOST_BYTES = 1 << 36
_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(images: PathLike, labels: PathLike | None = None) -> Loaded:
    """MNIST's format. As in MNISTIter, images of bytes become (1, H, W), from 0 to 1.

    Args:
        images, labels: The two files.
    """
    X = _read(images)
    y = None if labels is None else _read(labels)
    if y is not None and len(X) != len(y):
        raise InputError(f"{images} has {len(X)} records, but {labels} has {len(y)}. Are they of one set?")
    if y is not None and X.ndim < y.ndim:
        raise InputError(f"{images} seems to hold the labels and {labels} the images. Swap the two.")
    return Loaded(X[:, None] if X.ndim == 3 else X, y, scale=1 / 255 if X.dtype == np.uint8 else None)


def _read(path: PathLike) -> np.ndarray:
    with opened(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= 8:
            raise InputError(f"{path} is not an idx file: it starts with {magic!r}")
        sizes = file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise InputError(f"{path} ends inside its header. Fetch it again.")
        shape = struct.unpack(f">{magic[3]}I", sizes)
        dtype = np.dtype(_DTYPES[magic[2]])
        nbytes = math.prod(shape) * dtype.itemsize
        if not 0 < nbytes <= MOST_BYTES:
            raise InputError(
                f"the header of {path} claims the shape {shape}; the limit is 1 byte to {MOST_BYTES >> 30} GiB"
            )
        limits.check_fits(nbytes, f"the shape {shape} that the header of {path} claims", "Is the file damaged?")
        data = _read_up_to(file, nbytes + 1)
    if len(data) < nbytes:
        raise InputError(
            f"{path} is truncated in record {len(data) * shape[0] // nbytes} of {shape[0]}. Fetch it again."
        )
    if len(data) > nbytes:
        raise InputError(f"{path} goes on after the {shape[0]} records that its header claims. Fetch it again.")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_up_to(file: IO[bytes], nbytes: int) -> bytearray:
    """Memory grows with what is there, not with what the header claims."""
    data = bytearray()
    while chunk := file.read(min(1 << 20, nbytes - len(data))):
        data += chunk
    return data
