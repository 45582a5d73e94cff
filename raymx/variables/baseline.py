"""What a loop's variables reach when it is entered. Each object gets a path, the same in a restarted script."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raymx.mxnet_private.objects import USUAL, WHOLE, Field
from raymx.variables import arrays, checksums, kinds, positions, values
from raymx.variables.checksums import Bulk
from raymx.variables.kinds import Kinds

Roots = Sequence[Mapping[str, Field]]  # Variables by name. What an earlier mapping reaches gets its path from there.
_HUGE_BYTES = 32 << 20


def _constants(values_by_name: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: each for name, each in values_by_name.items() if kinds.is_constant(each)}


class Baseline:
    """The objects that a loop's variables reached when it was entered. Its dicts are by path."""

    def __init__(self, roots: Roots, known_kinds: Kinds, outer: "Baseline | None" = None) -> None:
        """`outer` is that of the loop around this one."""
        self.kinds = known_kinds
        self.began = time.monotonic()  # A restore moves it back by the age of the loop.
        self.variables = [_constants({name: each.value for name, each in fields.items()}) for fields in roots]
        self.fields: dict[str, dict[str, Any]] = {}  # Like the next, only the numbers, strings and tuples.
        self.items: dict[str, dict[Any, Any]] = {}  # By key or by place.
        self.checksums: dict[str, int] = {}
        self.bulks: dict[str, Bulk] = {}
        self.positions: dict[str, Any] = {}
        self._samples: dict[str, int] = {}  # Of huge arrays.
        self._paths: dict[int, str] = {}  # By id.
        self._things: dict[str, Callable[[], Any]] = {}
        self._modes: dict[str, int] = {}
        self._waiting: deque[tuple[str, Any, int]] = deque()
        self._later: deque[tuple[str, Any, int]] = deque()  # The script's own names for a thing go first.
        self._unread: dict[str, tuple[Any, str]] = {}  # With its kind, what needs a checksum.
        for variables in roots:
            self._waiting += [(name, field.value, field.mode) for name, field in sorted(variables.items())]
            while self._waiting:
                self._visit(*self._waiting.popleft())
        while self._waiting or self._later:
            self._visit(*(self._waiting or self._later).popleft())
        for path, (thing, kind) in self._unread.items():
            if self._modes[path] == USUAL or kind == "native":
                self._read(path, thing, kind, outer)
        self._unread.clear()

    def _read(self, path: str, thing: Any, kind: str, outer: "Baseline | None") -> None:
        outer_path = (outer and outer.own_path_of(thing)) or ""
        if kind == "native":
            self.checksums[path] = checksums.of(thing, self.own_path_of)
        elif kind != "array":
            bulk = outer.bulks.get(outer_path) if outer else None
            self.bulks[path] = bulk if bulk and bulk.can_serve_again(thing) else Bulk(thing, self.own_path_of)
        elif arrays.nbytes(thing) < _HUGE_BYTES:
            self.checksums[path] = arrays.checksum(thing)
        else:  # An inner loop does not read it all each time that it begins.
            self._samples[path] = arrays.sampled_checksum(thing)
            is_known = outer and outer._samples.get(outer_path) == self._samples[path]
            self.checksums[path] = outer.checksums[outer_path] if outer and is_known else arrays.checksum(thing)

    def own_path_of(self, thing: Any) -> str | None:
        path = self._paths.get(id(thing))
        return path if path and self._things[path]() is thing else None

    def path_of(self, thing: Any) -> str | None:
        """An item of a long container has one too."""
        if path := self.own_path_of(thing):
            return path
        within = ((path, bulk.places.get(id(thing))) for path, bulk in self.bulks.items() if bulk.leaves)
        return next((f"{path}#{place}" for path, place in within if place is not None), None)

    def find(self, path: str | None) -> Any:
        """None if there is no such object."""
        if path in self._things:
            return self._things[path]()
        container, _, place = (path or "").rpartition("#")
        leaves = self.bulks[container].leaves if container in self.bulks else ()
        return leaves[int(place)] if place.isdigit() and int(place) < len(leaves) else None

    def _visit(self, path: str, thing: Any, mode: int) -> None:
        if kinds.is_scalar(thing) or values.is_value(thing):
            return
        is_bulk = isinstance(thing, tuple) and mode != WHOLE and kinds.is_bulky(thing)
        if isinstance(thing, tuple) and not is_bulk:
            self._waiting += [(f"{path}[{place}]", each, mode) for place, each in enumerate(thing)]
            if type(thing) is tuple:
                return
        kind = self.kinds.of(thing)
        if earlier := self.own_path_of(thing):
            if mode <= self._modes[earlier] or kind == "object":
                return
            path = earlier
        else:
            while path in self._things:  # Two keys may print alike.
                path += "'"
            self._paths[id(thing)] = path
            # A data set that the loop lets go of is freed. An NDArray has no weak reference, so it is held.
            self._things[path] = weakref.ref(thing) if isinstance(thing, np.ndarray) else lambda: thing
        self._modes[path] = mode
        if is_bulk or kind in ("array", "native"):
            self._unread[path] = (thing, kind)
        elif kind in ("mapping", "sequence"):
            self._visit_items(path, thing, kind, mode)
        elif positions.has_position(thing):
            self._later += [(f"{path}.part{at}", each, USUAL) for at, each in enumerate(positions.parts_of(thing))]
        elif positions.is_read_file(thing):
            self.positions[path] = getattr(thing, "buffer", thing).tell()
        fields = {
            name: each for name, each in self.kinds.fields(thing, kind, is_new=False).items() if not each.is_computed
        }
        self.fields[path] = _constants({name: each.value for name, each in fields.items()})
        queue = self._waiting if self.kinds.is_own(thing) else self._later
        queue += [
            (f"{path}.{name}", each.value, each.mode)
            for name, each in fields.items()
            if not kinds.is_scalar(each.value)
        ]

    def _visit_items(self, path: str, container: Any, kind: str, mode: int) -> None:
        if mode == USUAL and kinds.is_bulky(container):
            self._unread[path] = (container, kind)
        elif isinstance(container, dict):
            self.items[path] = _constants({key: each for key, each in dict.items(container) if kinds.is_scalar(key)})
            for place, (key, each) in enumerate(dict.items(container)):
                self._waiting.append((f"{path}[{key if kinds.is_scalar(key) else place!r}]", each, mode))
                self._waiting.append((f"{path}.key{place}", key, USUAL))
        else:
            self.items[path] = _constants(dict(enumerate(container)))
            self._waiting += [(f"{path}[{place}]", each, mode) for place, each in enumerate(container)]
