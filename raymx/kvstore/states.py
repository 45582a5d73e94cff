"""A group's values and optimizer state, to and from the servers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.kvstore.client import Client
from raymx.kvstore.errors import answers
from raymx.kvstore.rank_group import CutTable, RankGroup
from raymx.state import nesting
from raymx.state.snapshot import SHARED, Snapshot, Stored


class State(NamedTuple):
    """One key's optimizer state."""

    forms: list[Any]  # How the arrays nest, as in raymx.state.nesting. A fused kernel's state has no form.
    arrays: list[np.ndarray]
    shared: "State | None" = None  # What the optimizer on its server keeps for all keys.

    @classmethod
    def of(cls, state: Any) -> "State":
        """From the form that MXNet's updater keeps."""
        form, leaves = nesting.flatten(state)
        return cls([form], leaves)


class SavedKey(NamedTuple):
    """A key's value and optimizer state, as the servers held them."""

    value: np.ndarray
    is_table: bool
    is_sparse: bool | None  # None if it has never been pushed.
    state: State | None


def fetch_keys(client: Client, group: RankGroup | CutTable) -> dict[m.Key, SavedKey]:
    """As they are after this rank's pushes so far."""
    if isinstance(group, CutTable):
        key = group.spec.keys[0].key
        return {key: _joined([fetch_keys(client, part)[key] for part in group.parts])}
    group.wait()
    snapshot = Snapshot(0, [])
    snap = partial(m.Snap, group=group.spec.number)
    for packet in answers(client.call(server.name, snap) for server in group.spec.servers):
        snapshot.add(packet.message.holdings, packet.arrays)

    def state_of(place: int, shared: State | None = None) -> State:
        return State([snapshot.forms[place]] if place in snapshot.forms else [], snapshot.state(place), shared)

    shared = state_of(SHARED) if SHARED in snapshot.forms else None
    return {
        each.key: SavedKey(snapshot.value(place), False, each.is_sparse, state_of(place, shared))
        for place, each in enumerate(group.spec.keys)
    }


def _joined(parts: Sequence[SavedKey]) -> SavedKey:
    """In an async store, the first push may have reached only some parts. The others' state is as good as zeros."""
    state = max((part.state for part in parts if part.state), key=lambda each: len(each.arrays))
    by_part = [
        (part.state and part.state.arrays)
        or [np.zeros((len(part.value), *each.shape[1:]), each.dtype) for each in state.arrays]
        for part in parts
    ]
    value = np.concatenate([part.value for part in parts])
    return parts[0]._replace(value=value, state=state._replace(arrays=list(map(np.concatenate, zip(*by_part)))))


def for_updater(keys: Mapping[m.Key, SavedKey], optimizer: Any) -> dict[m.Key, Any]:
    """The states in the form that MXNet's updater keeps."""
    states = {}
    for key, (value, _, _, state) in keys.items():
        if state:
            fresh = optimizer.create_state_multi_precision(key, mx.nd.zeros(value.shape, dtype=value.dtype))
            fresh_form, fresh_leaves = nesting.flatten(fresh)
            if state.forms or len(state.arrays) == len(fresh_leaves):
                states[key] = nesting.rebuild(state.forms[0] if state.forms else fresh_form, state.arrays, fresh)
    return states


def send_states(client: Client, group: RankGroup | CutTable, version: int, states: Mapping[int, State]) -> None:
    """`states` are by place in the group."""
    if isinstance(group, CutTable):
        for part, span in zip(group.parts, group.spans):
            send_states(
                client, part, version, {0: states[0]._replace(arrays=[each[span] for each in states[0].arrays])}
            )
        return
    group.wait()
    snapshot = Snapshot(0, [0] * len(group.spec.keys))
    for place, each in enumerate(group.spec.keys):
        snapshot.arrays[place] = {0: Stored(each.shape)}  # No values: the servers keep theirs.
    shared = [(SHARED, state.shared) for state in states.values() if state.shared]
    for place, state in [*states.items(), *shared[:1]]:
        snapshot.forms |= dict(zip([place], state.forms))
        for slot, leaf in enumerate(state.arrays, 1):
            snapshot.put(place, slot, leaf)
    calls = []
    for server, shard in zip(group.spec.servers, group.codec.shards(len(group.spec.servers))):
        holdings, arrays = snapshot.share_of([shard])
        load = partial(m.LoadStates, group=group.spec.number, version=version, holdings=holdings)
        calls.append(client.call(server.name, load, arrays))
    answers(calls)
