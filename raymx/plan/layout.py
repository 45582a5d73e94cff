"""Where each tensor lies in the flat buffers, and which server owns which part of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

BLOCK = 2048  # Norms add up blocks of this many values, and shards are cut on their edges.
_ALIGN = 64

Kind = Literal["dense", "sparse", "aux", "fixed"]
Sharding = Literal["anywhere", "tensors", "never"]


@dataclass(frozen=True)
class Tensor:
    """A parameter or an aux state. Its *key* is its place in the Layout.

    "dense" and "sparse" name its gradient; an "aux" tensor is changed by the pass itself; a "fixed" one by nothing.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: Kind
    saved_as: Literal["arg", "aux"] = "arg"
    is_table: bool = False  # It is cut into stripes, and lies in no flat buffer. Passes fetch the rows that they use.
    is_frozen: bool = False  # It has been trained, and gets no gradient for now. Its optimizer state is kept.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Piece(NamedTuple):
    """A run of one tensor's values."""

    key: int
    start: int
    stop: int


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


class Layout:
    """The weights are one buffer of bytes. A gradient is one flat array: dense gradients, then the change of aux."""

    def __init__(self, tensors: Sequence[Tensor], gradient_dtype: str | None = None) -> None:
        self.tensors = tuple(tensors)
        self.tables = [key for key, tensor in enumerate(tensors) if tensor.is_table]
        self.offsets: list[int] = []
        self.nbytes = 0
        for tensor in tensors:
            self.offsets.append(self.nbytes)
            self.nbytes += 0 if tensor.is_table else _aligned(tensor.size * np.dtype(tensor.dtype).itemsize)
        # float16 gradients are widened, so that their sum cannot overflow.
        has_doubles = any(tensor.dtype == "float64" for tensor in tensors)
        self.gradient_dtype = gradient_dtype or ("float64" if has_doubles else "float32")
        self.gradient_offsets: dict[int, int] = {}
        self.gradient_size = 0
        self.dense_size = 0
        for key in self.keys("dense", "aux"):
            self.gradient_offsets[key] = self.gradient_size
            self.gradient_size += _aligned(tensors[key].size)
            if tensors[key].kind == "dense":
                self.dense_size = self.gradient_size

    def keys(self, *kinds: Kind) -> list[int]:
        """Tables are left out."""
        flat = [(key, tensor) for key, tensor in enumerate(self.tensors) if not tensor.is_table]
        return [key for kind in kinds for key, tensor in flat if tensor.kind == kind]

    def value(self, weights: np.ndarray, key: int) -> np.ndarray:
        """A table's has no rows."""
        tensor = self.tensors[key]
        shape = (0, *tensor.shape[1:]) if tensor.is_table else tensor.shape
        return np.ndarray(shape, tensor.dtype, weights.data, self.offsets[key])

    def values(self, weights: np.ndarray) -> list[np.ndarray]:
        return [self.value(weights, key) for key in range(len(self.tensors))]

    def piece(self, weights: np.ndarray, piece: Piece) -> np.ndarray:
        return self.value(weights, piece.key).reshape(-1)[piece.start : piece.stop]

    def gradient(self, flat: np.ndarray, key: int) -> np.ndarray:
        tensor = self.tensors[key]
        offset = self.gradient_offsets[key]
        return flat[offset : offset + tensor.size].reshape(tensor.shape)


class Shard:
    """Pieces that one server owns, and that travel together. Their gradients are one run of the flat array, `span`."""

    def __init__(self, layout: Layout, pieces: Sequence[Piece]) -> None:
        self.pieces = list(pieces)
        self.moving = [piece for piece in pieces if piece.key in layout.gradient_offsets]
        self.sparse = [piece.key for piece in pieces if layout.tensors[piece.key].kind == "sparse"]
        starts = [layout.gradient_offsets[piece.key] + piece.start for piece in self.moving]
        stop = starts[-1] + self.moving[-1].stop - self.moving[-1].start if starts else 0
        self.span = slice(starts[0] if starts else 0, stop)
        self.starts = [start - self.span.start for start in starts]  # Of each moving piece, within the span.
        self.size = stop - self.span.start
        self.dense_size = max(0, min(stop, layout.dense_size) - self.span.start)


def cut_shards(layout: Layout, count: int, sharding: Sharding) -> list[Shard]:
    """Even shards, as far as the optimizer lets tensors be cut and parted."""
    pieces: list[list[Piece]] = [[] for _ in range(count)]
    owners = 1 if sharding == "never" else count
    moving = layout.keys("dense", "aux")
    quota = sum(layout.tensors[key].size for key in moving) / owners
    done = 0
    for key in moving:
        tensor = layout.tensors[key]
        start = 0
        while start < tensor.size:
            stop = tensor.size
            cut = sharding == "anywhere" and tensor.dtype == layout.gradient_dtype
            owner = min(owners - 1, int((done + (0 if cut else stop / 2)) / quota))
            if cut and owner < owners - 1:
                stop = min(stop, start + BLOCK * max(1, math.ceil(((owner + 1) * quota - done) / BLOCK)))
            pieces[owner].append(Piece(key, start, stop))
            done = done + stop - start
            start = stop
    for turn, key in enumerate(layout.keys("sparse", "fixed")):
        pieces[turn % owners].append(Piece(key, 0, layout.tensors[key].size))
    return [Shard(layout, owned) for owned in pieces]
