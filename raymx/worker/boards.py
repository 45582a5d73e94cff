"""Sums between the slices of one node, through shared memory. Through a server, each would wake four threads.

A board lasts for one pass over one graph, whose layers make their sums in the same order in every slice.
"""

import struct
from collections.abc import Sequence

import numpy as np
import xxhash

from raymx.wire.segment import Segment

MOST_SLICES = 16  # Each maps all the boards, and adds up all their vectors.
BOARD_BYTES = 16 << 20  # Only the pages that are written take memory.
_HEADER = struct.Struct("<Q")


def _checksum(vector: np.ndarray, layer: int) -> int:
    """A reader knows by it that the whole vector is there, in whichever order the processor has written it."""
    return xxhash.xxh3_64_intdigest(vector.data, layer) | 1


class Boards:
    """A board for each slice. Its owner appends vectors of float64 to it, and the others read them."""

    def __init__(self, own: Segment, member: int, all_boards: Sequence[Segment]) -> None:
        self._boards = [own.bytes if at == member else each.bytes for at, each in enumerate(all_boards)]
        self._own = own.bytes
        self._layer = 0
        self._span = range(0)  # Of the latest vector.

    def has_room(self, vector: np.ndarray) -> bool:
        return self._span.stop + _HEADER.size + vector.nbytes <= len(self._own)

    def post(self, vector: np.ndarray, layer: int) -> None:
        start = self._span.stop + _HEADER.size
        self._span = range(start, start + vector.nbytes)
        self._layer = layer
        self._own[start : self._span.stop].view(np.float64)[:] = vector
        _HEADER.pack_into(self._own.data, start - _HEADER.size, _checksum(vector, layer))

    def vectors(self) -> list[np.ndarray] | None:
        """Every slice's counterpart of the latest that was posted, or None while one is missing."""
        span = self._span
        found = []
        for board in self._boards:
            (header,) = _HEADER.unpack_from(board.data, span.start - _HEADER.size)
            if not header or header != _checksum(vector := board[span.start : span.stop], self._layer):
                return None
            found.append(vector.view(np.float64))
        return found
