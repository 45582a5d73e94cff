"""A Ray Dataset's rows on their way to the workers, which fetch the blocks from Ray's object store."""

import contextlib
import dataclasses
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymx.batch import Batch, Input
from raymx.data.ray_data import Block, BlockRows, ColumnReader, RayDataStream, gather
from raymx.runtime.jobs import Broadcasts
from raymx.runtime.membership import Membership


def read_rows(broadcasts: Broadcasts, sent: Any) -> Batch:
    """What a worker makes of the rows that came with an order."""
    if isinstance(sent, Batch):
        return sent
    reader, keys, dtype, data = sent
    numbers, places = np.divmod(np.frombuffer(data, dtype).astype(np.int64), len(keys))

    def take(place: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: column[rows] for name, column in broadcasts.get(keys[place]).items()}

    return broadcasts.get(reader).read(gather(places, numbers, take))


@dataclass(frozen=True, eq=False)
class SharedRows:
    """A batch whose blocks are broadcast for as long as it lasts, which is until no replay can need it."""

    source: BlockRows
    reader: int  # Like the next, keys of broadcasts.
    keys: Sequence[int]

    @property
    def rows(self) -> int:
        return self.source.rows

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def pick(self, rows: slice | np.ndarray) -> tuple[int, Sequence[int], str, bytes]:
        """For `read_rows`. It takes a few bytes for each row."""
        codes = self.source.numbers[rows] * len(self.keys) + self.source.places[rows]
        codes = codes.astype(np.min_scalar_type(codes.max()))
        return self.reader, self.keys, codes.dtype.str, codes.tobytes()


class BlockSharing:
    """Keeps each block of a Ray Dataset broadcast for as long as some batch has rows in it."""

    def __init__(self, membership: Membership, reader: ColumnReader) -> None:
        self._membership = membership
        self._reader = next(membership.numbers)
        self._keys: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()
        self._unused: deque[int] = deque()  # The keys of blocks that are gone. Any thread may add to it.
        membership.fleet.share(self._reader, reader, "worker")

    def share(self, rows: BlockRows) -> SharedRows:
        self._withdraw_unused()
        for block in (*rows.blocks, *rows.coming):
            if block not in self._keys:
                self._keys[block] = next(self._membership.numbers)
                self._membership.fleet.share_block(self._keys[block], block.reference)
                weakref.finalize(block, self._unused.append, self._keys[block])
        return SharedRows(rows, self._reader, [self._keys[block] for block in rows.blocks])

    def _withdraw_unused(self) -> None:
        while self._unused:
            self._membership.fleet.unshare(self._unused.popleft())

    def close(self) -> None:
        self._unused.extend([self._reader, *self._keys.values()])
        self._withdraw_unused()


def sharing_blocks(
    membership: Membership, feed: RayDataStream, inputs: Sequence[Input]
) -> contextlib.AbstractContextManager[BlockSharing]:
    return contextlib.closing(BlockSharing(membership, dataclasses.replace(feed.reader, inputs=inputs)))
