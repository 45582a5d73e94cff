"""A cheap hash of what each step has computed, to compare a step that is done again with its first time."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
import xxhash

from raymx import protocol as m
from raymx.kvstore.client import Client
from raymx.mxnet_private.learners import trained_arrays
from raymx.variables import arrays

_MOST_VALUES = 1 << 14  # Of an array that is copied.
_MOST_VARIABLES = 6


class Fingerprints:
    """Hashes what each step has computed, and tells the launcher.

    It covers the small arrays that the step has bound to variables, such as its loss, and a few of its weights.

    Their copies are read a step later, so that the script does not wait for MXNet's engine.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._stepped: dict[Any, None] = {}
        self._samples: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()  # Places, by learner.
        self._before: dict[str, Any] = {}
        self._unsent: tuple[int, list[Any]] | None = None

    def note_step(self, owner: Any) -> None:
        self._stepped[owner] = None

    def begin_iteration(self, variables: Mapping[str, Any]) -> None:
        self._stepped = {}
        self._before = {name: each for name, each in variables.items() if _is_small(each)}

    def end_step(self, step: int, variables: Mapping[str, Any], *, is_awaited: bool) -> None:
        self.flush()
        bound = [
            each for name, each in sorted(variables.items()) if _is_small(each) and each is not self._before.get(name)
        ]
        with mx.autograd.pause():
            values = [each.copy() for each in _smallest([each for each in bound if isinstance(each, mx.nd.NDArray)])]
            values += [each for owner in self._stepped for each in self._weights(owner)]
        # Numbers and NumPy's arrays may be timings, so they count only for a loop that has nothing else.
        self._unsent = (step, values or [np.array(each) for each in _smallest(bound)])
        if is_awaited:
            self.flush()

    def _weights(self, owner: Any) -> list[Any]:
        weights = trained_arrays(owner)
        if owner not in self._samples:
            dense = [place for place, each in enumerate(weights) if each.stype == "default"]
            self._samples[owner] = sorted(dense, key=lambda place: weights[place].size)[:2]
        values = [weights[place] for place in self._samples[owner] if place < len(weights)]
        return [each.copy() if each.size <= _MOST_VALUES else each.sum() for each in values]

    def flush(self) -> None:
        if self._unsent:
            step, values = self._unsent
            self._unsent = None
            digest = xxhash.xxh3_64()
            is_async = any("async" in store.type for store in self._client.stores.values())  # It never repeats.
            for each in () if is_async else values:
                digest.update((each if isinstance(each, np.ndarray) else each.asnumpy()).tobytes())
            self._client.tell(m.COORDINATOR, m.Fingerprint(step, digest.intdigest()))


def _is_small(thing: Any) -> bool:
    if type(thing) is int:
        return abs(thing) < 1 << 30  # A larger one may be a time.
    return arrays.is_array(thing) and getattr(thing, "stype", "default") == "default" and thing.size <= _MOST_VALUES


def _smallest(things: Sequence[Any]) -> list[Any]:
    return sorted(things, key=lambda each: getattr(each, "size", _MOST_VALUES))[:_MOST_VARIABLES]
