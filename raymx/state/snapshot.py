"""The weights and optimizer state after one step, whatever the number of servers that held them; and a script's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raymx.plan.layout import Piece, Shard
from raymx.protocol import Chunk, Fingerprint, Holdings, Mark
from raymx.tables.array import TableArray

SHARED = -1  # The key of state that the optimizer keeps for all tensors together.


@dataclass
class Stored:
    """One array, as the flat runs that the shards cut it into."""

    shape: tuple[int, ...]
    runs: dict[int, Any] = field(default_factory=dict)  # By their start: arrays, or the Extents that stand for them.

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.runs.values())).dtype

    def in_order(self) -> list[np.ndarray]:
        return [self.runs[start] for start in sorted(self.runs)]

    def whole(self) -> np.ndarray:
        runs = self.in_order()
        return (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(self.shape)


@dataclass
class Snapshot:
    """The weights and the optimizer state after one step."""

    step: int
    counts: list[int]  # Updates so far, by key.
    arrays: dict[int, dict[int, Stored]] = field(default_factory=dict)  # By key, then slot; slot 0 is the value.
    tables: dict[int, list[TableArray]] = field(default_factory=dict)  # Likewise, for the keys that are tables.
    forms: dict[int, Any] = field(default_factory=dict)  # See raymx.state.nesting.
    peer_blobs: list[str] = field(default_factory=list)  # If servers keep its arrays, their names. Runs are Extents.

    @classmethod
    def of(cls, holdings: Holdings, arrays: Sequence[np.ndarray]) -> "Snapshot":
        """As much of one as one server's share holds."""
        snapshot = cls(0, [])
        snapshot.add(holdings, arrays)
        return snapshot

    def put(self, key: int, slot: int, array: np.ndarray) -> None:
        self.arrays.setdefault(key, {})[slot] = Stored(array.shape, {0: array.reshape(-1)})

    def slots(self, key: int) -> Mapping[int, Stored | TableArray]:
        return dict(enumerate(self.tables[key])) if key in self.tables else self.arrays.get(key, {})

    def add(self, holdings: Holdings, arrays: Sequence[Any]) -> None:
        self.counts = holdings.counts
        self.forms |= holdings.forms
        for chunk, array in zip(holdings.chunks, arrays):
            stored = self.arrays.setdefault(chunk.key, {}).setdefault(chunk.slot, Stored(chunk.shape))
            stored.runs[chunk.start] = array

    def with_blobs(self, blobs: Mapping[str, np.ndarray]) -> "Snapshot":
        """The same with its arrays in place of their Extents."""

        def filled(stored: Stored) -> Stored:
            return Stored(stored.shape, {start: blobs[extent.name] for start, extent in stored.runs.items()})

        arrays = {key: {slot: filled(each) for slot, each in slots.items()} for key, slots in self.arrays.items()}
        return replace(self, arrays=arrays, peer_blobs=[])

    def value(self, key: int) -> np.ndarray:
        """A table's is mapped from a new file."""
        return self.slots(key)[0].whole()

    @property
    def nbytes(self) -> int:
        """What it takes in memory."""
        arrays = (stored for slots in self.arrays.values() for stored in slots.values())
        return sum(run.nbytes for stored in arrays for run in stored.runs.values())

    def state(self, key: int) -> list[np.ndarray]:
        """The arrays of a key's optimizer state."""
        slots = self.arrays.get(key, {})
        return [slots[slot].whole() for slot in sorted(slots) if slot]

    def share_of(self, shards: Iterable[Shard]) -> tuple[Holdings, list[Any]]:
        """What the owner of these shards needs, as views."""
        pieces = [piece for shard in shards for piece in shard.pieces]
        chunks = []
        arrays = []
        forms = {}
        for key, first, last in [*pieces, Piece(SHARED, 0, 0)]:
            slots = self.arrays.get(key, {})
            cut = key != SHARED and last - first < math.prod(slots[0].shape)  # Only element-wise state is ever cut.
            if key in self.forms:
                forms[key] = self.forms[key]
            for slot, stored in slots.items():
                for start, run in stored.runs.items():
                    low, high = (max(start, first), min(start + len(run), last)) if cut else (start, start + len(run))
                    if low < high or not cut:
                        chunks.append(Chunk(key, slot, stored.shape, low))
                        arrays.append(run[low - start : high - start])
        return Holdings(chunks, forms, self.counts), arrays


@dataclass(frozen=True)
class ScriptSnapshot:
    """The marks of all of a script's ranks, with the bytes that they name. Its lists are by rank."""

    loop_seed: int
    marks: list[list[Mark]]
    blobs: dict[str, np.ndarray]  # Bytes, by their hash. What several ranks or marks have alike is here once.
    next_steps: list[Fingerprint | None]  # What the step after it computed.
    on_peers: dict[str, str] = field(default_factory=dict)  # By hash, the names of the blobs that servers keep.

    @property
    def step(self) -> int:
        return max(marks[-1].step for marks in self.marks)

    @property
    def peer_blobs(self) -> list[str]:
        return list(self.on_peers.values())

    def with_blobs(self, blobs: Mapping[str, np.ndarray]) -> "ScriptSnapshot":
        """The same with the bytes that the servers had."""
        return replace(self, blobs=self.blobs | {key: blobs[name] for key, name in self.on_peers.items()}, on_peers={})
