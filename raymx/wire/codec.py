"""The form in which gradients and weights cross a socket."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.plan.gradients import Part, Rows, Span, sparse_from_arrays, sparse_to_arrays
from raymx.plan.layout import Layout, Piece, Shard, Sharding, Tensor, cut_shards
from raymx.protocol import Update


class WireCodec:
    """Packs a group's gradients and weights for the wire, and unpacks them.

    A `compression` of "fp16" covers the weights too. One that `compress_gradients` sets never does.
    """

    def __init__(self, layout: Layout, sharding: Sharding, compression: Any = None) -> None:
        self.layout = layout
        self.compressor: Any = None
        self.quantizes = False
        self._compression = None
        self.compress_gradients(compression)
        self._sharding = sharding
        self._halves = None if self.quantizes else self.compressor
        self._shards: dict[int, list[Shard]] = {}
        self._views: dict[tuple[int, int, bool], list[np.ndarray]] = {}
        self._weights = np.empty(0, np.uint8)

    def compress_gradients(self, compression: Any) -> None:
        if compression != self._compression:
            self._compression = compression
            self.compressor = None
            if compression:
                from raymx.wire.compression import codec_for  # Numba takes half a second.

                self.compressor = codec_for(compression)
            self.quantizes = bool(compression and self.compressor.quantizes)

    def shards(self, count: int) -> list[Shard]:
        if count not in self._shards:
            self._shards[count] = cut_shards(self.layout, count, self._sharding)
        return self._shards[count]

    def pack_parts(self, parts: Sequence[Part], shard: Shard) -> list[np.ndarray]:
        """Each part's `flat` covers `shard`. The changes of aux states are never compressed."""
        arrays = []
        for _, flat, sparse in parts:
            dense = self.compressor.encode(flat[: shard.dense_size]) if self.compressor else []
            arrays += [*dense, flat[shard.dense_size * bool(dense) :], *sparse_to_arrays(sparse, shard.sparse)]
        return arrays

    def unpack_parts(self, spans: Sequence[Span], arrays: Sequence[np.ndarray], shard: Shard) -> list[Part]:
        parts = []
        each = len(arrays) // len(spans)
        encoded = self.compressor.parts if self.compressor else 0
        for place, span in enumerate(spans):
            own = arrays[place * each : (place + 1) * each]
            flat = own[encoded]
            if self.compressor:
                flat = np.empty(shard.size, self.layout.gradient_dtype)
                self.compressor.decode(own, flat[: shard.dense_size])
                flat[shard.dense_size :] = own[encoded]
            parts.append(Part(span, flat, sparse_from_arrays(own[encoded + 1 :], shard.sparse)))
        return parts

    def use(self, weights: np.ndarray) -> None:
        """The buffer that updates are taken from and put into."""
        self._weights = weights
        self._views = {}

    def _pieces(self, update: Update) -> list[Piece]:
        shard = self.shards(update.shards)[update.shard]
        return shard.pieces if update.whole else shard.moving

    def _values(self, update: Update) -> list[np.ndarray]:
        key = (update.shard, update.shards, update.whole)
        if key not in self._views:
            self._views[key] = [self.layout.piece(self._weights, piece) for piece in self._pieces(update)]
        return self._views[key]

    def _is_halved(self, piece: Piece) -> bool:
        tensor = self.layout.tensors[piece.key]
        return tensor.kind == "dense" and tensor.dtype != "float16"

    def receive_buffers(self, update: Update) -> list[np.ndarray]:
        return [] if self._halves and not update.whole else self._values(update)

    def pack_update(self, update: Update, changed: Mapping[int, np.ndarray | None]) -> list[np.ndarray]:
        """`changed` has the ids of the changed rows of each row-sparse tensor. None: all of them."""
        arrays = self._values(update)
        if self._halves and not update.whole:
            pairs = zip(self._pieces(update), arrays)
            arrays = [
                part
                for piece, each in pairs
                for part in (self._halves.encode(each) if self._is_halved(piece) else [each])
            ]
        rows = {}
        for key, ids in changed.items():
            value = self.layout.value(self._weights, key)
            rows[key] = Rows(np.arange(len(value)), value) if ids is None else Rows(ids, value[ids])
        return arrays + sparse_to_arrays(rows, sorted(rows))

    def absorb(self, update: Update, arrays: Sequence[np.ndarray]) -> None:
        at = 0
        for piece, target in zip(self._pieces(update), self._values(update)):
            if self._halves and not update.whole and self._is_halved(piece):
                self._halves.decode(arrays[at : at + 2], target)
                at += 1
            elif arrays[at] is not target:
                np.copyto(target, arrays[at])
            at += 1
        keys = [] if update.whole else sorted(self.shards(update.shards)[update.shard].sparse)
        for key, (ids, values) in sparse_from_arrays(arrays[at:], keys).items():
            self.layout.value(self._weights, key)[ids] = values


def codec_of(spec: m.GroupSpec) -> WireCodec:
    """The layout and the shards of a script's group. Its tensors have one dtype, and integers are added exactly."""
    tensors = [
        Tensor(str(each.key), each.shape, each.dtype, "sparse" if each.is_sparse else "dense") for each in spec.keys
    ]
    dtype = tensors[0].dtype
    sharding: Sharding = "anywhere" if spec.is_cut else "tensors"
    return WireCodec(Layout(tensors, "float32" if dtype == "float16" else dtype), sharding)
