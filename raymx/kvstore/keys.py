"""A store's keys on one rank, and the groups that they lie in.

A key joins a group at its first push, with the other keys of that optimizer step. Until then each rank holds its value.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.errors import listing, suggest
from raymx.kvstore.client import Client
from raymx.kvstore.errors import StoreError, answers
from raymx.kvstore.rank_group import CutTable, RankGroup
from raymx.state.snapshot import Snapshot
from raymx.wire.codec import codec_of
from raymx.wire.packet import from_frames, to_frames

Group = RankGroup | CutTable


@dataclass(frozen=True)
class KeyForm:
    """A key's shape and dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_table: bool  # It was initialised as row-sparse, so only the servers hold it.


class Keys:
    """The keys of one store, and the group that each is in."""

    def __init__(self, client: Client, store: int, *, is_async: bool) -> None:
        self.forms: dict[m.Key, KeyForm] = {}
        self.unplaced: dict[m.Key, np.ndarray] = {}  # The values of the keys that are in no group.
        self.places: dict[m.Key, tuple[Group, int]] = {}
        self.residuals: dict[m.Key, np.ndarray] = {}  # What two-bit compression has yet to send.
        self._were_sparse: dict[m.Key, bool] = {}  # For keys that were in a group before a restart.
        self._client = client
        self._store = store
        self._is_async = is_async

    def form_of(self, key: m.Key) -> KeyForm:
        if key not in self.forms:
            raise StoreError(f"key {key!r} has not been initialised. {suggest(str(key), map(str, self.forms))}")
        return self.forms[key]

    @property
    def groups(self) -> set[Group]:
        return {group for group, _ in self.places.values()}

    def init(self, arrays: Mapping[m.Key, Any]) -> None:
        """Every rank gets rank 0's values. It is also a barrier."""
        forms = {
            key: KeyForm(each.shape, np.dtype(each.dtype), each.stype == "row_sparse") for key, each in arrays.items()
        }
        tables = [key for key, form in forms.items() if form.is_table]
        if self._client.begun.result().rank == 0:
            self.forms |= forms
            self.unplaced |= {key: array.asnumpy() for key, array in arrays.items()}
            self.place(tables)
            values = {key: self.unplaced[key] for key in arrays if key not in tables}
            answers([self._client.barrier(to_frames((forms, values)))])
            return
        (packet,) = answers([self._client.barrier()])
        if not packet.arrays:
            raise StoreError(f"rank 0 is at a barrier, while this rank initialises key {listing(arrays)}")
        first_forms, values = from_frames(packet.arrays)
        for key, form in forms.items():
            if key not in first_forms:
                raise StoreError(f"rank 0 never initialised key {key!r} as this rank did")
            if (first := first_forms[key]).shape != form.shape or first.dtype != form.dtype:
                raise StoreError(
                    f"key {key!r} is {first.dtype} {first.shape} on rank 0, but {form.dtype} {form.shape} here"
                )
        self.forms |= first_forms
        self.unplaced |= values
        self.place([key for key, form in first_forms.items() if form.is_table], creates=False)

    def adopt(self, key: m.Key, value: np.ndarray, *, is_table: bool = False, is_sparse: bool | None = None) -> None:
        """Like `init`, for a value that every rank has. A saved state fits only a key that is as sparse as it was."""
        self.forms[key] = KeyForm(value.shape, value.dtype, is_table)
        self.unplaced[key] = value
        if is_sparse is not None:
            self._were_sparse[key] = is_sparse

    def place(self, keys: Collection[m.Key], sparse: Collection[m.Key] = (), *, creates: bool = True) -> None:
        """Finds the groups of these keys. With `creates`, those that have none are grouped together.

        `sparse` names the keys whose gradients are row-sparse.
        """
        self._ask_launcher([key for key in keys if key not in self.places], sparse, [], creates)
        if (creates or self._is_async) and self._store in self._client.whole_stores:
            outdated = {key: self.places[key] for key in keys if key in self.places and self.places[key][0].is_outdated}
            self.unplaced |= {key: group.rows(place) for key, (group, place) in outdated.items()}
            were_sparse = [key for key, (group, place) in outdated.items() if group.spec.keys[place].is_sparse]
            leaves = [group.spec.number for group, _ in outdated.values()]
            self._ask_launcher(list(outdated), [*sparse, *were_sparse], leaves, True)

    def _ask_launcher(self, keys: list[m.Key], sparse: Collection[m.Key], leaves: list[int], creates: bool) -> None:
        if not keys:
            return
        specs = []
        for key in keys:
            form = self.forms[key]
            is_mirrored = not (form.is_table or self._is_async)
            is_sparse = self._were_sparse.get(key, form.is_table or key in sparse)
            specs.append(m.KeySpec(key, form.shape, form.dtype.name, is_sparse, is_mirrored))
        may_cut = self._store not in self._client.whole_stores
        may_cut_tables = self._store not in self._client.whole_tables

        def request(ticket: int) -> m.Place:
            return m.Place(ticket, self._store, specs, leaves, may_cut, may_cut_tables, self._is_async, creates)

        (packet,) = answers([self._client.call(m.COORDINATOR, request)])
        for specs, is_new in from_frames(packet.arrays):
            group = self._join(specs, is_new)
            for place, each in enumerate(group.spec.keys):
                self.places[each.key] = (group, place)
                self.unplaced.pop(each.key, None)

    def _join(self, specs: list[m.GroupSpec], is_new: bool) -> Group:
        """Several groups are the parts of one table."""
        first_row = 0
        for spec in specs if is_new else ():
            values = [self.unplaced[each.key] for each in spec.keys]
            if len(specs) > 1:
                values = [values[0][first_row : first_row + spec.keys[0].shape[0]]]
                first_row += len(values[0])
            self._serve(spec, values)
        parts = [RankGroup(self._client, spec, self.residuals) for spec in specs]
        for part in parts:
            part.subscribe()
        return CutTable(self._client, parts) if len(parts) > 1 else parts[0]

    def _serve(self, spec: m.GroupSpec, values: list[np.ndarray]) -> None:
        """Sends a new group's values to its servers, as a snapshot."""
        snapshot = Snapshot(0, [0] * len(spec.keys))
        for place, value in enumerate(values):
            snapshot.put(place, 0, value)
        generation = self._client.begun.result().generation
        shards = codec_of(spec).shards(len(spec.servers))
        for server, shard, threads in zip(spec.servers, shards, spec.threads):
            holdings, arrays = snapshot.share_of([shard])
            serve = m.Serve(generation, 0, spec.servers, len(shards), threads, holdings, spec)
            self._client.tell(server.name, serve, arrays)

    def by_group(self, values: Mapping[m.Key, Any]) -> dict[Group, dict[int, Any]]:
        """The values of those keys that are in a group, by group and place."""
        grouped: dict[Group, dict[int, Any]] = {}
        for key, value in values.items():
            if key in self.places:
                group, place = self.places[key]
                grouped.setdefault(group, {})[place] = value
        return grouped
