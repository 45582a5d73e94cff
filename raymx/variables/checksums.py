"""Telling whether an object has changed, without keeping a copy of it."""

import itertools
import operator
import pickle
import types
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from raymx.variables import arrays

IsKnown = Callable[[Any], object]  # Whether an object is followed under a path of its own.
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_MOST_CHUNKS = 256
_MANY_LEAVES = 20_000


class _Hasher(pickle.Pickler):
    """Hashes an object and all that it holds.

    Pickle is the quickest walk there is. What it writes is only hashed.
    """

    def __init__(self, is_known: IsKnown) -> None:
        self.digest = xxhash.xxh3_64()
        self.has_met_resource = False  # A file, a lock or the like.
        self._is_known = is_known
        sink: Any = types.SimpleNamespace(write=self.digest.update)
        super().__init__(sink, 5, buffer_callback=lambda buffer: self.digest.update(buffer.raw()))

    def reducer_override(self, thing: Any) -> Any:
        if thing is int:
            return NotImplemented
        if issubclass(type(thing), _DEFINITIONS) or self._is_known(thing):
            return int, (id(thing),)
        if arrays.is_array(thing):
            return int, (arrays.checksum(thing),)
        try:
            reduced = thing.__reduce_ex__(5)
        except Exception:
            self.has_met_resource = True
            return int, (id(thing),)
        return (int, (id(thing),)) if isinstance(reduced, str) else reduced


def _hashed(thing: Any, is_known: IsKnown) -> _Hasher:
    hasher = _Hasher(is_known)
    try:
        hasher.dump(thing)
    except Exception:  # Too deep, or another thread is changing it.
        hasher.has_met_resource = True
    return hasher


def of(thing: Any, is_known: IsKnown) -> int:
    """Of all that it reaches. It means nothing in another process."""
    return _hashed(thing, lambda each: each is not thing and is_known(each)).digest.intdigest()


def holds_resource(thing: Any, is_known: IsKnown) -> bool:
    return _hashed(thing, lambda each: each is not thing and (arrays.is_array(each) or is_known(each))).has_met_resource


def _leaves(items: Sequence[Any]) -> list[Any]:
    """Those of the items that can change, and those within tuples."""
    kinds = set(map(type, items))
    changeable = {kind for kind in kinds if not issubclass(kind, (tuple, *_SCALARS))}
    found = [each for each in items if type(each) in changeable] if changeable else []
    if any(issubclass(kind, tuple) for kind in kinds):
        found += _leaves(list(itertools.chain.from_iterable(each for each in items if isinstance(each, tuple))))
    return found


class Bulk:
    """What a container held that is too long to give each item a path beforehand, as a data set is."""

    def __init__(self, container: Any, is_known: IsKnown) -> None:
        self.items = list(dict.values(container) if isinstance(container, dict) else container)
        self.leaves = _leaves(self.items)
        self._keys = list(dict.keys(container)) if isinstance(container, dict) else None
        self._is_known = is_known
        self._length = max(1, len(self.leaves) // _MOST_CHUNKS)
        self._checksums = {start: self._checksum(start) for start in range(0, len(self.leaves), self._length)}

    def _checksum(self, start: int) -> int:
        return of(self.leaves[start : start + self._length], self._is_known)

    @cached_property
    def places(self) -> dict[int, int]:
        """Of the leaves, by id."""
        return dict(zip(map(id, self.leaves), itertools.count()))

    def has_same_items(self, container: Any) -> bool:
        if len(container) != len(self.items):
            return False
        if self._keys is None:
            return all(map(operator.is_, self.items, container))
        return all(
            map(operator.is_, self._keys + self.items, itertools.chain(dict.keys(container), dict.values(container)))
        )

    def changed_leaves(self) -> list[Any]:
        """With some of their neighbours."""
        changed = [start for start, checksum in self._checksums.items() if self._checksum(start) != checksum]
        return [leaf for start in changed for leaf in self.leaves[start : start + self._length]]

    def can_serve_again(self, container: Any) -> bool:
        """For a loop within this one's, which should not read a large data set each time that it begins."""
        is_large = len(self.items) > _MANY_LEAVES and self.has_same_items(container)
        return is_large and all(
            self._checksum(start) == self._checksums[start] for start in list(self._checksums)[::32]
        )
