"""Describes variables as they are now. docs/formats.md has the format."""

import enum
import functools
import json
import time
import types
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private import objects
from raymx.mxnet_private.objects import SCRATCH, USUAL, WHOLE, Field
from raymx.state import generators
from raymx.variables import arrays, checksums, definitions, kinds, natives, positions, values
from raymx.variables.baseline import Baseline, Roots
from raymx.variables.values import Texts

_DEEPEST_TUPLE = 100
_TINY_BYTES = 4096  # An array of no more is saved whether or not it has changed, as a number is.
_ABSENT = object()


class Capture:
    """A description of variables as they are now.

    Each object that can change is one node, however many variables reach it.
    """

    def __init__(
        self, roots: Roots, baseline: Baseline, texts: Texts, unread: Collection[str] = (), looped: Sequence[Any] = ()
    ) -> None:
        """The script assigns the `unread` variables before it reads them. It is going over the `looped` iterables."""
        self.blobs: arrays.Blobs = {}
        self.unsaved: list[str] = []  # What the script needs, has changed or made, and a restart could not have.
        self.left_out: list[str] = []  # What belongs to the process, such as a connection.
        self._baseline = baseline
        self._kinds = baseline.kinds
        self._texts = texts
        self._looped = {id(part) for each in looped for part in positions.within(each)}
        self._nodes: list[dict[str, Any]] = []
        self._things: list[tuple[Any, str]] = []  # Like `_modes`, by node. With the name that it was first reached by.
        self._modes: list[int] = []
        self._numbers: dict[int, int] = {}  # By id.
        self._waiting: deque[int] = deque()
        self._is_needed = True  # Whether the script may read what is being described.
        self._postponed: list[tuple[dict[str, Any], Mapping[str, Field], str, Mapping[str, Any]]] = []
        self._unread = {id(roots[0][name].value) for name in unread if name in roots[0]}
        variables = [self._fields(each, "", before, unread) for each, before in zip(roots, baseline.variables)]
        self._drain()
        needed = len(self._nodes)
        self._is_needed = False
        while self._postponed:
            forms, fields, prefix, before = self._postponed.pop()
            forms |= self._fields(fields, prefix, before)
            self._drain()
        for number, node in enumerate(self._nodes):
            if node["kind"] == "array":  # Last, since any way of reaching one may say that it is state.
                self._describe_array(number, node)
        age_s = time.monotonic() - baseline.began
        description = {"variables": variables, "nodes": self._nodes, "needed": needed, "age_s": round(age_s)}
        self.description = self._add_text(json.dumps(description))

    def _drain(self) -> None:
        while self._waiting:
            self._describe(self._waiting.popleft())

    def _add_text(self, text: str) -> str:
        return arrays.add_blob(np.frombuffer(text.encode(errors="surrogatepass"), np.uint8), self.blobs)

    def _cannot_save(self, number: int) -> None:
        thing, name = self._things[number]
        self._nodes[number]["is_lost"] = True
        if self._is_needed:
            self.unsaved.append(f"{name} (a {type(thing).__name__})".replace("'", ""))

    def _fields(
        self, fields: Mapping[str, Field], prefix: str, before: Mapping[str, Any], unread: Collection[str] = ()
    ) -> dict[str, Any]:
        forms: dict[str, Any] = {}
        if later := {name: each for name, each in fields.items() if name in unread}:
            self._postponed.append((forms, later, prefix, before))
        for name, field in fields.items():
            if name not in later:
                value = field.value() if field.is_computed else field.value
                forms[name] = self._form(value, prefix + name, field.mode, before.get(name, _ABSENT))
        return forms

    def _form(self, thing: Any, name: str, mode: int, before: Any = _ABSENT, depth: int = 0) -> Any:
        """A text that is as it was `before` is not saved: it may be a key. A number is, since a set-up may vary."""
        is_same = objects.is_same(thing, before)
        if type(thing) is str or issubclass(type(thing), PurePath):
            if is_same:
                return {"same": thing} if mode == WHOLE and type(thing) is str else {"unchanged": None}
            form = self._texts.form(str(thing))
            if type(thing) is not str:
                return {"path": form}
            if isinstance(form, dict) or kinds.is_scalar(thing):
                return form
        elif kinds.is_scalar(thing) or values.is_value(thing):
            form = thing if kinds.is_scalar(thing) else values.encode(thing)
            return {"same": form} if is_same else form
        if type(thing) in (tuple, frozenset) and depth < _DEEPEST_TUPLE and not self._baseline.own_path_of(thing):
            if is_same and type(thing) is frozenset:
                return {"unchanged": None}
            items = [self._form(each, name, mode, each if is_same else _ABSENT, depth + 1) for each in thing]
            return {type(thing).__name__: items}
        if (number := self._numbers.get(id(thing))) is None:
            number = len(self._nodes)
            self._numbers[id(thing)] = number
            self._nodes.append({})
            self._things.append((thing, name))
            self._modes.append(mode)
            self._waiting.append(number)
        elif mode > self._modes[number]:
            self._modes[number] = mode
            if self._nodes[number].get("kind") in ("mapping", "sequence"):
                self._waiting.append(number)
        return {"node": number}

    def _describe(self, number: int) -> None:
        thing, name = self._things[number]
        path = self._baseline.path_of(thing)
        kind = self._kinds.of(thing)
        node: dict[str, Any] = {"kind": kind, "path": path}
        self._nodes[number] = node
        if kind == "opaque" or (kind == "namespace" and not path):
            self._describe_opaque(number, node)
            return
        if not path and kind in ("object", "mapping", "sequence", "stateful"):
            node["class"] = self._kinds.name_of_class(type(thing))
            if not node["class"]:
                self._cannot_save(number)
                if not positions.is_iterator(thing):  # A generator that is wound on may make such a one again.
                    return
        if kind == "generator":
            node["class"] = generators.class_of(thing)
            node["state"] = self._form(generators.state_of(thing), name, WHOLE)
        elif kind == "native":
            self._describe_native(number, node)
        elif kind == "callable" and not path:
            self._describe_callable(number, node)
            return
        elif kind in ("mapping", "sequence"):
            self._describe_items(number, node)
        fields = self._kinds.fields(thing, kind, is_new=not path)
        before = self._baseline.fields.get(path or "", {})
        if kind == "namespace":  # A module's constant may be about its process.
            fields = {
                key: each
                for key, each in fields.items()
                if not (kinds.is_scalar(each.value) and objects.is_same(each.value, before.get(key, _ABSENT)))
            }
        if fields:
            is_unread = kind == "cell" and self._is_needed and id(thing.cell_contents) in self._unread
            node["fields"] = self._fields(fields, f"{name}.", before, fields if is_unread else ())

    def _describe_native(self, number: int, node: dict[str, Any]) -> None:
        thing, name = self._things[number]
        before = self._baseline.checksums.get(node["path"])
        if before is not None and checksums.of(thing, self._baseline.own_path_of) == before:
            return
        try:
            if tag := natives.tag_of(thing):
                node |= {"codec": tag, "state": self._form(natives.state_of(tag, thing), name, USUAL)}
            elif self._kinds.is_extension(type(thing)) and (reduced := thing.__reduce__())[0] is type(thing):
                node |= {"class": definitions.name_of(type(thing)), "state": self._form(reduced[1:3], name, USUAL)}
        except (ValueError, TypeError, NotImplementedError):
            pass
        if "state" not in node:
            self._cannot_save(number)

    def _describe_callable(self, number: int, node: dict[str, Any]) -> None:
        thing, name = self._things[number]
        if isinstance(thing, types.MethodType):
            node["method"] = self._form((thing.__self__, thing.__name__), name, USUAL)
        elif isinstance(thing, functools.partial):
            node["partial"] = self._form((thing.func, thing.args, tuple(thing.keywords.items())), name, USUAL)
        elif found := self._kinds.name_of(thing):
            node["definition"] = found
        elif self._kinds.owns(module := thing.__globals__.get("__name__")):
            node["code"] = definitions.name_of_code(thing.__code__, module)
            bound = (thing.__defaults__, thing.__closure__, tuple((thing.__kwdefaults__ or {}).items()))
            node["bound"] = self._form(bound, name, USUAL)
        else:
            self._cannot_save(number)

    def _describe_opaque(self, number: int, node: dict[str, Any]) -> None:
        thing, name = self._things[number]
        kind = type(thing)
        path = node["path"]
        node["kind"] = "opaque"
        if path in self._baseline.bulks:
            self._describe_changed_leaves(number, node)
        elif issubclass(kind, tuple):
            node["items"] = [self._form(each, name, self._modes[number], each if path else _ABSENT) for each in thing]
            node["class"] = self._kinds.name_of_class(kind)
            node["fields"] = self._fields(objects.attributes(thing), f"{name}.", {})
        elif positions.has_position(thing):
            self._describe_iterator(number, node)
        elif path and positions.is_read_file(thing):
            self._describe_file(number, node)
        elif path:
            self.left_out += [name.replace("'", "")] * kinds.may_hold_state(thing)
        elif kind is str:
            node["text"] = self._add_text(thing)
        elif kind is bytes:
            node["bytes"] = arrays.add_blob(np.frombuffer(thing, np.uint8), self.blobs)
        elif issubclass(kind, mx.sym.Symbol):
            if self._modes[number] != SCRATCH:
                node["symbol"] = self._add_text(thing.tojson(remove_amp_cast=False))
                node["is_np"] = kind is not mx.sym.Symbol
        elif issubclass(kind, enum.Enum):
            node["class"] = definitions.name_of(kind)
            node["member"] = thing.name
        elif callable(thing) and (found := self._kinds.name_of(thing)):
            node["definition"] = found
        elif kinds.may_hold_state(thing) or callable(thing) or name.rstrip("'").isidentifier():
            self._cannot_save(number)

    def _describe_file(self, number: int, node: dict[str, Any]) -> None:
        file = self._things[number][0]
        if id(file) in self._looped:
            return
        try:
            node["offset"] = file.tell()
        except OSError:  # It is being read with `next`, which a generator that is wound on will do again.
            has_moved = file.buffer.tell() != self._baseline.positions.get(node["path"])
            iterators = (thing for thing, _ in self._things if positions.is_generator(thing))
            if has_moved and not any(part is file for each in iterators for part in positions.within(each)):
                self._cannot_save(number)

    def _describe_iterator(self, number: int, node: dict[str, Any]) -> None:
        iterator, name = self._things[number]
        if id(iterator) in self._looped and any(map(positions.is_generator, positions.within(iterator))):
            return  # A restart reads it up to the loop's iteration.
        node["place"] = positions.of(iterator)
        if "running" in node["place"]:
            del node["place"]
            return
        parts = {str(at): Field(each) for at, each in enumerate(positions.parts_of(iterator))}
        variables = {name: Field(each) for name, each in positions.variables_of(iterator).items()}
        # Winding it on makes again what cannot be saved of these.
        node["parts"] = self._fields(parts, f"{name}.part", {}, parts if self._is_needed else ())
        before = self._baseline.fields.get(node["path"], {})
        node["fields"] = self._fields(variables, f"{name}.", before, variables if self._is_needed else ())
        if node["path"]:
            return
        if not positions.is_generator(iterator) and (reduced := positions.reduced(iterator)):
            node["reduced"] = self._form(reduced, name, USUAL)
        elif node["place"] == positions.FINISHED:
            node["reduced"] = self._form(("iter", ((),)), name, USUAL)
        elif (
            positions.is_generator(iterator)
            and self._kinds.owns(module := iterator.gi_frame.f_globals.get("__name__"))
            and (arguments := positions.arguments_of(iterator)) is not None
        ):
            node["code"] = definitions.name_of_code(iterator.gi_code, module)
            node["arguments"] = self._form(arguments, name, USUAL)
        else:
            self._cannot_save(number)

    def _describe_changed_leaves(self, number: int, node: dict[str, Any]) -> None:
        name = self._things[number][1]
        leaves = self._baseline.bulks[node["path"]].changed_leaves()
        node["changed"] = [self._form(each, f"{name}[...]", USUAL) for each in leaves]

    def _describe_items(self, number: int, node: dict[str, Any]) -> None:
        container, name = self._things[number]
        mode = self._modes[number]
        items = kinds.items_of(container)
        before = self._baseline.items.get(node["path"], {})
        if mode == USUAL and (bulk := self._baseline.bulks.get(node["path"])):
            self._describe_changed_leaves(number, node)
            if bulk.has_same_items(container):
                return
            if not isinstance(container, set):  # Items that it had are given by the place that they had.
                places = {id(each): place for place, each in enumerate(bulk.items)}
                picks = np.array([places.get(id(each), -1) for each in items], np.int64)
                node["picks"] = arrays.add_blob(picks.view(np.uint8), self.blobs)
                items = [each for each in items if id(each) not in places]
        elif isinstance(container, set) and node["path"] in self._baseline.items:
            if len(before) == len(container) and container == set(before.values()):
                return
            before = {}
        if len(items) > kinds.LONG_ITEMS and set(map(type, items)) == {float}:
            node["floats"] = arrays.add_blob(np.array(list(items)).view(np.uint8), self.blobs)
        else:
            keys = dict.keys(container) if isinstance(container, dict) and before else range(len(items))
            earlier = (before.get(key, _ABSENT) if before and kinds.is_scalar(key) else _ABSENT for key in keys)
            node["items"] = [self._form(each, f"{name}[...]", mode, was) for each, was in zip(items, earlier)]
        if isinstance(container, dict):
            node["keys"] = [self._form(key, name, USUAL) for key in dict.keys(container)]
        if isinstance(container, defaultdict):
            node["factory"] = self._form(container.default_factory, name, USUAL)
        if isinstance(container, deque):
            node["maxlen"] = container.maxlen

    def _describe_array(self, number: int, node: dict[str, Any]) -> None:
        array = self._things[number][0]
        mode = self._modes[number]
        node |= arrays.describe(array)
        gradient = array.grad if isinstance(array, mx.nd.NDArray) and mode == USUAL else None
        before = self._baseline.checksums.get(node["path"])
        if gradient is not None:  # Weights that the script updates by itself.
            node["gradient"] = arrays.describe(gradient) | {"values": arrays.save_values(gradient, self.blobs)}
        elif mode == USUAL and before is not None and arrays.checksum(array) == before:
            if arrays.nbytes(array) > _TINY_BYTES:
                return
            node["is_same"] = True
        if mode != SCRATCH:
            node["values"] = arrays.save_values(array, self.blobs)
