"""Makes a restarted script's objects match a capture. Those that it has change in place, and the others are made."""

import functools
import json
import os
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.mxnet_private import objects
from raymx.state import generators
from raymx.variables import arrays, definitions, kinds, natives, positions, values
from raymx.variables.baseline import Baseline
from raymx.variables.values import Texts

_MISSING: Any = object()  # What was left out, and is not here either. Whatever has its place stays.
_FILLING_ORDER = (
    ("array", "opaque", "sequence", "mapping"),
    ("generator", "native", "cell", "namespace", "object"),
    ("stateful",),
)
_LEAST_WINDING_S = 10.0
_TIMES_FROM = 1e9  # A number this large may be the time of day.
Node = Mapping[str, Any]


class Restored(NamedTuple):
    """The values that a restore has made, and what it could not bring back."""

    variables: list[dict[str, Any]]  # For each mapping of the roots.
    lost: list[str]  # What the script needs, and has not got back.
    unmoved: list[str]  # Generators of which format 3 has no place.
    overruled: list[str]  # Numbers that the set-up has made otherwise this time.


def restore(
    description: str, blobs: arrays.Blobs, baseline: Baseline, texts: Texts, *, takes_new: bool = False
) -> Restored:
    """If it `takes_new`, what the loop has not changed stays as this script's set-up has made it."""
    saved = json.loads(bytes(blobs[description]))
    baseline.began -= saved.get("age_s", 0)
    with mx.autograd.pause():
        restorer = _Restorer(saved, blobs, baseline, texts, takes_new)
        restorer.run()
        befores = [*baseline.variables, *[{}] * len(saved["variables"])]
        variables = [restorer.fields(each, before) for each, before in zip(saved["variables"], befores)]
        return Restored(variables, restorer.lost(), restorer.unmoved, list(dict.fromkeys(restorer.overruled)))


def _nodes_in(form: Any) -> Iterator[int]:
    if isinstance(form, dict) and list(form) == ["node"]:
        yield form["node"]
    elif isinstance(form, dict | list):
        for each in form.values() if isinstance(form, dict) else form:
            yield from _nodes_in(each)


def _is_lost_path(saved: Any, now: Any) -> bool:
    """Format 3 has every string, also one that names a place on another machine or in a temporary folder."""
    if type(saved) is not type(now) or not isinstance(saved, str | Path) or not os.path.isabs(saved):
        return False
    return os.path.isabs(now) and not os.path.exists(os.path.dirname(saved) if os.path.splitext(saved)[1] else saved)


class _Restorer:
    """Turns the nodes of one capture into objects."""

    def __init__(self, saved: Node, blobs: arrays.Blobs, baseline: Baseline, texts: Texts, takes_new: bool) -> None:
        self.unmoved: list[str] = []
        self.overruled: list[str] = []
        self._nodes: list[Node] = saved["nodes"]
        self._needed = saved.get("needed", 0)  # The first so many nodes.
        self._is_format_3 = "needed" not in saved
        self._winding_s = _LEAST_WINDING_S + 2 * saved.get("age_s", 0)
        self._blobs = blobs
        self._baseline = baseline
        self._texts = texts
        self._takes_new = takes_new
        self._things: dict[int, Any] = {}  # By node.
        self._filled: set[int] = set()
        self._lost: list[str] = []

    def run(self) -> None:
        """Iterators come first, since winding them on runs the script's code."""
        iterators = [number for number, node in enumerate(self._nodes) if "place" in node or "position" in node]
        for number in sorted(iterators, key=lambda number: -len(self._nodes[number].get("place", ()))):
            if self._nodes[number]["path"] and (iterator := self._thing(number)) is not _MISSING:
                self._wind(number, iterator)
        self._fill_all()
        made = len(self._things)
        for number in iterators:
            self._make_iterator(number)
        if len(self._things) > made:
            self._fill_all()

    def lost(self) -> list[str]:
        needed = enumerate(self._nodes[: self._needed])
        unmade = [
            node for number, node in needed if not node["path"] and self._things.get(number, _MISSING) is _MISSING
        ]
        names = [node.get("class") or node.get("code") or node.get("definition") for node in unmade]
        return self._lost + [f"a {name[1]}" for name in names if name]

    def _fill_all(self) -> None:
        """Containers come first, and an object after its parts, so that MXNet's objects can use what they are given."""
        self._filled = set()
        last_first = list(enumerate(self._nodes))[::-1]
        for some_kinds in _FILLING_ORDER:
            for number, node in last_first:
                if node["kind"] in some_kinds:
                    self._fill(number)

    # Iterators.

    def _wind(self, number: int, iterator: Any) -> None:
        node = self._nodes[number]
        if "position" in node:
            if "begun" in node["position"]:
                self.unmoved.append(node["path"])
            elif positions.has_position(iterator) and not any(isinstance(each, str) for each in node["position"]):
                positions.wind(iterator, node["position"], self._winding_s, of=positions.numbers_of)
        elif positions.wind(iterator, node["place"], self._winding_s):
            self._adopt_parts(node, iterator)
        elif number < self._needed:
            self._lost.append(node["path"] or f"a {node['code'][1]}")

    def _adopt_parts(self, node: Node, iterator: Any) -> None:
        """What an iterator holds cannot be replaced, so it stands for the part that was saved."""
        forms = list(node["parts"].values()) if "parts" in node else [node.get("fields", {}).get("_iter")]
        for form, part in zip(forms, positions.parts_of(iterator)):
            number = next(_nodes_in(form), None)
            if number is None or self._nodes[number]["kind"] != self._baseline.kinds.of(part):
                continue
            own = self._nodes[number]
            if not own["path"] and not self._baseline.path_of(part):
                self._things[number] = self._array(own, part) if own["kind"] == "array" else part
                if positions.is_iterator(part):
                    self._adopt_parts(own, part)

    def _make_iterator(self, number: int) -> None:
        node = self._nodes[number]
        if number in self._things or node["path"]:
            return
        for inner in _nodes_in([node.get("reduced"), node.get("arguments")]):
            if "place" in self._nodes[inner]:
                self._make_iterator(inner)
        if "reduced" in node and (reduced := self._value(node["reduced"])) is not _MISSING:
            self._things[number] = positions.MAKERS[reduced[0]](*reduced[1])
            if len(reduced) > 2 and reduced[2] is not None:
                self._things[number].__setstate__(reduced[2])
        elif "code" in node and (found := self._find_code(node)):
            arguments = self._value(node["arguments"])
            if arguments is not _MISSING:
                self._things[number] = positions.call_again(*found, dict(arguments))
                self._wind(number, self._things[number])

    def _find_code(self, node: Node) -> tuple[types.CodeType, dict[str, Any]] | None:
        return definitions.find_code(node["code"]) if self._baseline.kinds.owns(node["code"][0]) else None

    # Values.

    def fields(self, forms: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, form in forms.items():
            now = before.get(name, _MISSING)
            value = self._value(form, now)
            if self._is_format_3 and _is_lost_path(value, now):
                value = now
            is_number = type(value) in (int, float) and type(now) in (int, float) and abs(value) < _TIMES_FROM
            if is_number and isinstance(form, dict) and value != now:
                self.overruled.append(f"{name.rstrip(chr(39))} is {value}, and not {now}")
            if value is not _MISSING:
                found[name] = value
        return found

    def _value(self, form: Any, before: Any = _MISSING) -> Any:
        """`before` is what this script had in its place when the loop began."""
        if not isinstance(form, dict):
            return self._texts.to_here(form) if isinstance(form, str) else form
        ((tag, body),) = form.items()
        if tag == "node":
            return self._thing(body)
        if tag == "unchanged" or (tag == "same" and self._takes_new and before is not _MISSING):
            return before
        if tag == "same":
            return self._value(body)
        if tag in ("tuple", "frozenset"):
            is_alike = type(before) is tuple and len(before) == len(body)
            items = [self._value(each, before[at] if is_alike else _MISSING) for at, each in enumerate(body)]
            is_whole = not any(each is _MISSING for each in items)
            return (tuple(items) if tag == "tuple" else frozenset(items)) if is_whole else _MISSING
        if tag == "path":
            return _MISSING if (text := self._value(body)) is _MISSING else Path(text)
        if tag == "joined":
            if (text := self._texts.join(body)) is None:
                self._lost.append(f"a string that holds {body[1]}")
            return _MISSING if text is None else text
        return values.decode(tag, body)

    def _whole(self, form: Any) -> Any:
        """A value with all its new parts filled, as a key must be before it is hashed."""
        for number in _nodes_in(form):
            if number not in self._filled and not self._nodes[number]["path"]:
                self._fill(number, with_parts=True)
        return self._value(form)

    def _thing(self, number: int) -> Any:
        node = self._nodes[number]
        if number not in self._things:
            known = self._baseline.find(node["path"])
            if known is not None and node["kind"] not in ("opaque", self._baseline.kinds.of(known)):
                known = None
            if "place" in node and known is None:  # `_make_iterator` may yet make it.
                return _MISSING
            if node["kind"] == "array":
                self._things[number] = self._array(node, known)
            else:
                self._things[number] = self._make(node) if known is None else known
        return self._things[number]

    def _array(self, node: Node, known: Any) -> Any:
        if node["path"] and ("values" not in node or (node.get("is_same") and self._takes_new)):
            return _MISSING if known is None else known
        array = arrays.load(node, self._blobs)
        if known is not None and arrays.overwrite(known, array):
            array = known
        if gradient := node.get("gradient"):
            if array.grad is None:
                array.attach_grad(**({} if node["is_np"] else {"stype": gradient["stype"]}))
            arrays.overwrite(array.grad, arrays.load(gradient, self._blobs))
        return array

    # Making.

    def _make(self, node: Node) -> Any:
        """No constructor of the user's is called."""
        known_kinds = self._baseline.kinds
        if node.get("is_lost"):
            return _MISSING
        if node["kind"] == "generator":
            return generators.make(node["class"], self._whole(node["state"]))
        if node["kind"] == "native":
            return self._make_native(node)
        if node["kind"] == "cell":
            return _MISSING if node["path"] else types.CellType()
        if "text" in node:
            return bytes(self._blobs[node["text"]]).decode(errors="surrogatepass")
        if "bytes" in node:
            return bytes(self._blobs[node["bytes"]])
        if "symbol" in node:
            symbol = mx.sym.load_json(bytes(self._blobs[node["symbol"]]).decode())
            return symbol.as_np_ndarray() if node["is_np"] else symbol
        if "definition" in node:
            return known_kinds.find(node["definition"], self._baseline.own_path_of) or _MISSING
        if node["kind"] == "callable":
            return self._make_callable(node)
        kind = node.get("class") and known_kinds.find_class(node["class"], self._baseline.own_path_of)
        if node["kind"] in ("mapping", "sequence"):
            if "picks" in node or not {"items", "floats"} & node.keys():
                return _MISSING
            made = objects.make(kind or (deque if "maxlen" in node else dict if node["kind"] == "mapping" else list))
            if "maxlen" in node:
                deque.__init__(made, maxlen=node["maxlen"])
            return made
        if not kind:
            return _MISSING
        if "member" in node:
            return getattr(kind, node["member"], _MISSING)
        if issubclass(kind, tuple):
            items = self._value({"tuple": node["items"]})
            return items if items is _MISSING else tuple.__new__(kind, items)
        return objects.make(kind)

    def _make_native(self, node: Node) -> Any:
        if "state" not in node or (state := self._whole(node["state"])) is _MISSING:
            return _MISSING
        if "codec" in node:
            return natives.make(node["codec"], state)
        kind = definitions.find(node["class"], self._baseline.own_path_of)
        if not isinstance(kind, type) or not self._baseline.kinds.is_extension(kind):
            return _MISSING
        made = kind(*state[0])
        if len(state) > 1 and state[1] is not None:
            made.__setstate__(state[1])
        return made

    def _make_callable(self, node: Node) -> Any:
        tag = next((each for each in ("method", "partial", "bound") if each in node), None)
        if tag is None or (parts := self._value(node[tag])) is _MISSING:
            return _MISSING
        if tag == "method":
            method = getattr(parts[0], parts[1], None)
            return method if isinstance(method, types.MethodType) else _MISSING
        if tag == "partial":
            return functools.partial(parts[0], *parts[1], **dict(parts[2]))
        if not (found := self._find_code(node)):
            return _MISSING
        function = types.FunctionType(*found, None, parts[0], parts[1])
        function.__kwdefaults__ = dict(parts[2]) or None
        return function

    # Filling.

    def _fill(self, number: int, *, with_parts: bool = False) -> None:
        if number in self._filled:
            return
        self._filled.add(number)
        node = self._nodes[number]
        if with_parts:
            self._whole({"tuple": [*node.get("items", ()), *node.get("fields", {}).values()]})
        if (thing := self._thing(number)) is _MISSING:
            return
        kind = node["kind"]
        fields = self.fields(node.get("fields", {}), self._baseline.fields.get(node["path"], {}))
        if kind in ("mapping", "sequence") and {"items", "floats"} & node.keys():
            self._fill_container(thing, node)
        if kind == "generator":
            generators.set_state(thing, self._whole(node["state"]))
        elif kind == "native":
            self._fill_native(thing, node)
        elif "offset" in node and positions.is_read_file(thing):
            thing.seek(node["offset"])
        elif positions.is_generator(thing):
            if positions.variables_of(thing):
                positions.set_variables(thing.gi_frame, fields)
        elif kind == "stateful" and fields:
            thing.load_state_dict(fields["state"])
        elif kind == "cell" and fields:
            thing.cell_contents = fields["cell_contents"]
        elif kind == "namespace":
            for name, value in fields.items():
                if value is not vars(thing).get(name, _MISSING):
                    setattr(thing, name, value)
        elif kind == "object":
            objects.fill(thing, fields)
        elif fields and kind != "callable":
            objects.set_attributes(thing, fields)

    def _fill_native(self, thing: Any, node: Node) -> None:
        if "state" not in node or thing is not self._baseline.find(node["path"]):
            return
        if (value := self._make_native(node)) is _MISSING:
            self._lost.append(node["path"])
        elif "codec" in node:
            natives.assign(node["codec"], thing, value)
        else:
            thing.__setstate__(value.__reduce__()[2])

    def _fill_container(self, container: Any, node: Node) -> None:
        before = self._baseline.items.get(node["path"], {})
        keys = [self._whole(each) for each in node["keys"]] if "keys" in node else None
        if "floats" in node:
            items = self._blobs[node["floats"]].view(np.float64).tolist()
        elif isinstance(container, set):
            items = [self._whole(each) for each in node["items"]]
        else:
            places = keys if keys and before else range(len(node["items"]))
            earlier = (before.get(key, _MISSING) if kinds.is_scalar(key) else _MISSING for key in places)
            items = [self._value(each, was) for each, was in zip(node["items"], earlier)]
        if "picks" in node:
            bulk = self._baseline.bulks.get(node["path"])
            first = bulk.items if bulk else []
            others = iter(items)
            picks = self._blobs[node["picks"]].view(np.int64).tolist()
            items = [next(others) if at < 0 else first[at] if at < len(first) else _MISSING for at in picks]
        if keys is not None:
            self._fill_mapping(container, node, keys, items)
            return
        present = list(container)
        items = [(present[at] if at < len(present) else None) if it is _MISSING else it for at, it in enumerate(items)]
        base: Any = next(each for each in kinds.SEQUENCES if isinstance(container, each))
        base.clear(container)
        (set.update if base is set else base.extend)(container, items)

    def _fill_mapping(self, mapping: dict[Any, Any], node: Node, keys: list[Any], items: list[Any]) -> None:
        pairs = [(key, dict.get(mapping, key, item) if item is _MISSING else item) for key, item in zip(keys, items)]
        pairs = [(key, item) for key, item in pairs if key is not _MISSING and item is not _MISSING]
        if isinstance(mapping, defaultdict) and (factory := self._value(node["factory"])) is not _MISSING:
            mapping.default_factory = factory
        base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict  # A subclass may check or refuse writes.
        if list(base.keys(mapping)) != [key for key, _ in pairs]:
            base.clear(mapping)
        for key, item in pairs:
            base.__setitem__(mapping, key, item)
