"""One loop's marks: what its rank's state is between two iterations, and putting that back."""

import json
import sys
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.kvstore.client import Client
from raymx.kvstore.states import SavedKey, State
from raymx.kvstore.store import RayStore
from raymx.mxnet_private import learners, objects
from raymx.mxnet_private.objects import WHOLE, Field
from raymx.script.resumable import frames
from raymx.script.resumable.consumers import Pass
from raymx.script.resumable.wrappers import Wrapper
from raymx.variables import arrays
from raymx.variables.baseline import Baseline, Roots
from raymx.variables.capture import Capture
from raymx.variables.kinds import Kinds
from raymx.variables.restore import restore
from raymx.variables.values import Texts

Name = tuple[str, int]  # What it is, and how many such came before it.


class Registry:
    """Names for a rank's Trainers and Modules that are the same after a restart."""

    def __init__(self) -> None:
        self.learners: weakref.WeakValueDictionary[Name, Any] = weakref.WeakValueDictionary()
        self._counts: Counter[str] = Counter()

    def add_learner(self, owner: Any) -> None:
        if not any(owner is each for each in self.learners.values()):
            what = learners.signature_of(owner)
            self.learners[what, self._counts[what]] = owner
            self._counts[what] += 1


objects.fields.register(Wrapper, lambda wrapper, is_new: {"wrapped": Field(wrapper.wrapped)})


objects.fill.register(Wrapper, lambda wrapper, values: None)


objects.fields.register(RayStore, lambda store, is_new: {})  # A mark has the stores apart from the variables.


objects.fill.register(RayStore, lambda store, values: None)


objects.never_make(Wrapper)
objects.fields.register(Pass, lambda one_pass, is_new: {})  # A restart enters its loop again.
objects.fill.register(Pass, lambda one_pass, values: None)
objects.never_make(Pass)


class NotRestored(Exception):
    """A restarted script cannot be made what it was. The message says why."""


class Variables:
    """All that a loop and those around it can reach, as it was when the loop was entered."""

    def __init__(
        self,
        client: Client,
        registry: Registry,
        texts: Texts,
        holders: Sequence[FrameType],
        kept: Sequence[Any],
        outer: "Variables | None",
    ) -> None:
        self._client = client
        self._registry = registry
        self._texts = texts
        self._kept = kept
        self._scopes = frames.Scopes(holders, vars(sys.modules["__main__"]))
        known_kinds = Kinds(frames.packages_of(holders), kept)
        self._baseline: Baseline = Baseline(self._roots({}), known_kinds, outer._baseline if outer else None)

    def _roots(self, own: Mapping[str, Any]) -> Roots:
        """What no variable reaches may be reached from a library's own state."""
        stores = sorted(self._client.stores.items())
        others = {
            "names": objects.name_counters(),
            "stores": [(number, store.type, store, store.settings()) for number, store in stores],
        }
        return [
            {name: Field(value) for name, value in self._scopes.read().items()},
            {f"keep[{place}]": Field(each, WHOLE) for place, each in enumerate(self._kept)},
            {f"{name[0]} {name[1]}": Field(each) for name, each in self._registry.learners.items()},
            {name: Field(value, WHOLE) for name, value in (others | dict(own)).items()},
        ]

    def capture(self, own: Mapping[str, Any], looped: Sequence[Any]) -> Capture:
        """`own` has raymx's own state. The open loops go over the `looped` iterables."""
        return Capture(self._roots(own), self._baseline, self._texts, self._scopes.unread(), looped)

    def restore(self, mark: m.Mark, blobs: arrays.Blobs, *, takes_new: bool) -> dict[str, Any]:
        """Returns raymx's own state. A store that the script lacks is an empty object until `Stores.restore`."""
        restored = restore(mark.variables, blobs, self._baseline, self._texts, takes_new=takes_new)
        if restored.lost:
            raise NotRestored(f"it cannot have {', '.join(dict.fromkeys(restored.lost))} as it was".replace("'", ""))
        if restored.unmoved:
            text = f"release 0.1.0 has not stored how far {', '.join(restored.unmoved)} had got, so that begins anew."
            self._client.tell(m.COORDINATOR, m.Warn("InexactResumeWarning", text.replace("'", "")))
        if restored.overruled:
            text = f"the snapshot's values hold over those of the set-up: {'; '.join(restored.overruled[:5])}"
            self._client.tell(m.COORDINATOR, m.Warn("", text))
        variables, _, by_name, own = restored.variables
        self._scopes.write(variables)
        for owner in by_name.values():
            if learners.has_optimizer(owner):
                self._registry.add_learner(owner)
        return own


class Stores:
    """The servers' part of a mark. Rank 0 saves it, and every rank restores it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._restored_async: set[int] = set()

    def capture(self, blobs: arrays.Blobs) -> str:
        def save(array: np.ndarray) -> dict[str, Any]:
            return arrays.describe(array) | {"values": arrays.save_values(array, blobs, is_own=True)}

        def save_state(state: State | None) -> Any:
            return state and [state.forms, list(map(save, state.arrays)), save_state(state.shared)]

        stores = [
            [number, key, save(each.value), each.is_table, each.is_sparse, save_state(each.state)]
            for number, store in sorted(self._client.stores.items())
            for key, each in store.saved_keys().items()
        ]
        return arrays.add_blob(np.frombuffer(json.dumps(stores).encode(), np.uint8), blobs)

    def restore(self, own: Sequence[Any], mark: m.Mark, firsts: Sequence[m.Mark], blobs: arrays.Blobs) -> None:
        """`own` is the "stores" of this rank's roots, and `firsts` are rank 0's marks.

        An async store has no clock, so it is restored once, to its newest state.
        """
        for number, name, store, settings in own:
            is_new = number not in self._client.stores or self._client.stores[number] is not store
            if is_new:
                RayStore.__init__(store, self._client, name, number)
            if "async" in name:
                if number not in self._restored_async:
                    self._restored_async.add(number)
                    store.restore(settings, _keys_of(number, firsts[-1], blobs))
                    store.barrier()  # Only rank 0 may have an optimizer, and no push may come before that.
            elif is_new or mark.clock != mark.entry_clock:
                first = next((each for each in firsts if each.clock == mark.clock), firsts[-1])
                store.restore(settings, _keys_of(number, first, blobs))


def _keys_of(store: int, mark: m.Mark, blobs: arrays.Blobs) -> dict[m.Key, SavedKey]:
    def load_state(saved: Any) -> State | None:
        return saved and State(saved[0], [arrays.load(each, blobs) for each in saved[1]], load_state(saved[2]))

    return {
        key: SavedKey(arrays.load(value, blobs), is_table, is_sparse, load_state(state))
        for number, key, value, is_table, is_sparse, state in json.loads(bytes(blobs[mark.stores]))
        if number == store
    }
