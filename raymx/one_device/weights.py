"""The workers' copy of a network's weights, as the script's process holds it.

The script may change its arrays in any way, so each pass begins by comparing them with this copy.
"""

import ctypes
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from raymx.mxnet_private.arrays import address_of
from raymx.one_device.buffers import FlatLayout, Form, for_each
from raymx.protocol.one_device import Piece
from raymx.wire.segment import Segment

_compare = ctypes.CDLL(None).memcmp
_compare.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Reader(Protocol):
    """A call whose forward pass may have to be done again."""

    earlier: dict[Piece, np.ndarray]  # What the pieces that have changed since then held.


class SharedWeights:
    """A copy of a network's weights in shared memory, which follows the script's own."""

    def __init__(self, number: int, forms: Sequence[Form]) -> None:
        self.number = number
        self.layout = FlatLayout(forms)
        self.segment = Segment.create(self.layout.nbytes)
        self.version = 0
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self._pieces = [piece for pieces in self.layout.pieces for piece in pieces]
        self._unsent: set[Piece] = set()
        self._sent_in = -1  # A generation.

    def follow(self, arrays: Sequence[Any], addresses: Sequence[int]) -> None:
        """Takes the present values of the script's arrays. `addresses` are from `addresses_of`."""
        base = self.segment.bytes.ctypes.data
        copies = {place: arrays[place].asnumpy() for place, address in enumerate(addresses) if not address}
        starts = [address or copies[place].ctypes.data for place, address in enumerate(addresses)]
        readers = list(self.readers)
        changed = []

        def follow_piece(piece: Piece) -> None:
            source = starts[piece.tensor] + piece.start - self.layout.spans[piece.tensor].start
            if _compare(source, base + piece.start, piece.stop - piece.start):
                changed.append(piece)
                for reader in readers:
                    if piece not in reader.earlier:
                        reader.earlier[piece] = self.segment.bytes[piece.start : piece.stop].copy()
                ctypes.memmove(base + piece.start, source, piece.stop - piece.start)

        try:
            for_each(self._pieces, follow_piece)
        finally:
            self._unsent.update(changed)
            self.version += len(changed)

    def exchange(self, values: Mapping[Piece, np.ndarray]) -> dict[Piece, np.ndarray]:
        """Puts these in for a while. Returns what to put back."""
        before = {piece: self.segment.bytes[piece.start : piece.stop].copy() for piece in values}
        for piece, each in values.items():
            self.segment.bytes[piece.start : piece.stop] = each
        self._unsent.update(values)
        self.version += len(values)
        return before

    def take_unsent(self, generation: int) -> Iterable[Piece]:
        """What the servers lack. In a new generation that is all."""
        unsent = sorted(self._unsent) if generation == self._sent_in else self._pieces
        self._unsent = set()
        self._sent_in = generation
        return unsent


def addresses_of(arrays: Sequence[Any]) -> list[int]:
    """Waits until they can be read there. Each is 0 if they are not on the host."""
    for array in arrays:
        array.wait_to_read()
    return list(map(address_of, arrays)) if arrays[0].ctx.device_type == "cpu" else [0] * len(arrays)
