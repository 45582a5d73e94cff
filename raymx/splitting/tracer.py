"""Notes the operators that some code calls, on arrays that have shapes and no values.

Nothing is computed, so a pass can be traced at its real batch size, on the driver, whatever device it is for.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
import xxhash

from raymx.mxnet_private import shape_only
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network import interception
from raymx.network.graph import Graph
from raymx.network.operators import BATCH_NORMS, INDEX, setting

# These stand where a Node has its operator, and are none of MXNet's.
DATA = "data"
LABEL = "label"
WEIGHT = "weight"
CONSTANT = "constant"  # An array that was made from NumPy's, or before the pass.
ASSIGN = "assignment to a parameter"
OVERWRITE = "assignment to an array that has views"
FUNCTION = "autograd.Function"
BOOLEAN_MASK = "_contrib_boolean_mask"
_VIEWS = {"reshape": "Reshape", "detach": "BlockGrad", "as_np_ndarray": "_copy", "as_nd_ndarray": "_copy"}
_MOST_NUMBERS_READ = 1000  # A loop that waits for a made-up number to change would never end.


class ReadsValues(BaseException):
    """The code needs an array's values. It is no Exception, so that the code cannot swallow it."""


class Node(NamedTuple):
    """One array of a pass, and the operator that gave it."""

    op: str
    attrs: Mapping[str, str]
    inputs: tuple[int, ...]  # Places of earlier nodes.
    shape: tuple[int, ...] | None  # None if it depends on values.
    entry: tuple[int, int] | None = None  # In a Symbol's graph, its node and which output of that.


class Tracer:
    """Notes each operator that is called while it is active."""

    def __init__(self, make_up: Callable[[Sequence[Node], int], float] | None = None) -> None:
        """`make_up(nodes, place)` gives code a number that it reads. Without it, any reading raises ReadsValues."""
        self.nodes: list[Node] = []
        self.numbers_read = 0
        self.has_training = False  # Whether any operator was called in training mode, and any outside it.
        self.has_inference = False
        self._gradient_inputs: dict[int, Sequence[int]] = {}  # By place, if autograd does not follow its inputs.
        self._make_up = make_up
        self._known: dict[int, tuple[Any, int]] = {}  # By handle, the array and its node. So no handle is used again.
        self._with_views: set[int] = set()  # Handles.
        self._weights: dict[int, str] = {}  # Names, by handle.
        self._is_noting = True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with interception.invoking(self._invoke), shape_only.handling_methods(self._call_method):
            yield

    def _add(self, op: str, attrs: Mapping[str, str], inputs: Sequence[int], array: Any) -> Any:
        self.nodes.append(Node(op, attrs, tuple(inputs), array.shape))
        self._known[array.handle.value] = (array, len(self.nodes) - 1)
        if not mx.autograd.is_recording():
            self._gradient_inputs[len(self.nodes) - 1] = ()
        self.has_training |= mx.autograd.is_training()
        self.has_inference |= not mx.autograd.is_training()
        return array

    def gradient_path(self, place: int) -> set[int]:
        """The nodes that autograd's backward pass from this one would come to."""
        seen = {place}
        waiting = [place]
        while waiting:
            at = waiting.pop()
            earlier = set(self._gradient_inputs.get(at, self.nodes[at].inputs)) - seen
            seen |= earlier
            waiting += earlier
        return seen

    def new_array(
        self,
        op: str,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        inputs: Sequence[int] = (),
        *,
        is_numpy: bool | None = None,
    ) -> Any:
        array = shape_only.empty(shape, dtype, is_numpy=NumpyMode.current().arrays if is_numpy is None else is_numpy)
        if op == WEIGHT:
            self._weights[array.handle.value] = name
        return self._add(op, {"name": name}, inputs, array)

    def lacks_values(self, thing: Any) -> bool:
        known = self._known.get(thing.handle.value) if isinstance(thing, mx.nd.NDArray) else None
        return known is not None and self.nodes[known[1]].op != CONSTANT

    def place_of(self, array: Any) -> int:
        if array.handle.value not in self._known:
            self._add(CONSTANT, {"values": xxhash.xxh3_64_hexdigest(array.asnumpy().tobytes())}, (), array)
        return self._known[array.handle.value][1]

    def _write(self, op: str, attrs: Mapping[str, str], inputs: Sequence[int], target: Any) -> None:
        self._add(op, attrs, inputs, target)
        handle = target.handle.value
        if handle in self._weights:
            self._add(ASSIGN, {"name": self._weights[handle]}, [len(self.nodes) - 1], target)
        elif handle in self._with_views:
            self._add(OVERWRITE, {}, [len(self.nodes) - 1], target)

    # Imperative code.

    def _invoke(
        self, handle: int, inputs: Any, keys: Sequence[str], values: Any, out: Any, is_numpy: bool, is_list: bool
    ) -> Any:
        op = interception.name_of(handle)
        attrs = dict(zip(keys, map(str, values)))
        places = [self.place_of(each) for each in inputs] if self._is_noting else []
        if out is not None:
            for target in [out] if isinstance(out, mx.nd.NDArray) else out:
                self._write(op, attrs, places, target)
            return out
        given = tuple((each.shape, each.dtype) for each in inputs)
        if op == BOOLEAN_MASK:  # As if it kept every row.
            forms = [given[0]]
        else:
            forms = shape_only.infer(handle, op, tuple(attrs.items()), given, NumpyMode.current())
        arrays = [shape_only.empty(shape, dtype, is_numpy=is_numpy) for shape, dtype in forms]
        if self._is_noting:
            for array in arrays:
                self._add(_as_run(op, attrs), attrs, places, array)
        return arrays if is_list or len(arrays) > 1 else arrays[0]

    @contextlib.contextmanager
    def _as_one_operator(self) -> Iterator[None]:
        self._is_noting = False
        try:
            yield
        finally:
            self._is_noting = True

    def _call_method(self, name: str, plain: Any, owner: Any, *arguments: Any, **options: Any) -> Any:
        if name == "asnumpy":
            return self._read(owner) if self.lacks_values(owner) else plain(owner)
        if not self._is_noting:
            return plain(owner, *arguments, **options)
        if name == "__setitem__":
            return self._set_item(plain, owner, *arguments)
        if name == "__call__":
            return self._call_function(owner, arguments)
        op = _VIEWS.get(name, name)
        attrs: dict[str, str] = {}
        inputs = [self.place_of(owner)]
        if name == "__getitem__":
            op, attrs, indices = _describe_key(arguments[0], owner.shape)
            inputs += map(self.place_of, indices)
        with self._as_one_operator():
            view = plain(owner, *arguments, **options)
        if view is owner:
            return view
        self._with_views |= {owner.handle.value, view.handle.value}
        if owner.handle.value in self._weights and len(inputs) == 1:  # Indices would make a copy.
            self._weights[view.handle.value] = self._weights[owner.handle.value]
        if name == "detach":
            self._gradient_inputs[len(self.nodes)] = ()
        return self._add(op, attrs, inputs, view)

    def _set_item(self, plain: Any, target: Any, key: Any, value: Any) -> None:
        op, attrs, indices = _describe_key(key, target.shape)
        if attrs["axis"] == "()" and isinstance(value, Real):
            self._write("_full", {"value": str(float(value))}, [], target)
            return
        if not any(map(self.lacks_values, [target, value, *indices])):  # As when NumPy's array becomes MXNet's.
            with self._as_one_operator(), interception.invoking(None):
                plain(target, key, value)
            self._known.pop(target.handle.value, None)
            return
        if isinstance(value, mx.nd.NDArray):
            inputs = [self.place_of(value)]
        else:
            inputs = []
            attrs["value"] = xxhash.xxh3_64_hexdigest(np.asarray(value).tobytes())
        if attrs["axis"] != "()":
            self._write(op, attrs, [self.place_of(target), *inputs, *map(self.place_of, indices)], target)
        elif inputs:
            self._write("broadcast_to", attrs, inputs, target)
        else:
            self._write("assignment from NumPy", attrs, inputs, target)

    def _call_function(self, function: Any, inputs: Sequence[Any]) -> Any:
        """Its backward pass is Python that no trace shows."""
        with mx.autograd.pause():
            outputs = function.forward(*inputs)
        places = [self.place_of(each) for each in inputs]
        for output in [outputs] if isinstance(outputs, mx.nd.NDArray) else outputs:
            self._add(FUNCTION, {}, [self.place_of(output), *places], output)
        return outputs

    def _read(self, array: Any) -> np.ndarray:
        if self._make_up is None or math.prod(array.shape) != 1 or self.numbers_read >= _MOST_NUMBERS_READ:
            raise ReadsValues
        self.numbers_read += 1
        return np.full(array.shape, self._make_up(self.nodes, self.place_of(array)), array.dtype)

    # Graphs.

    def add_graph(self, graph: Graph, arrays: Mapping[str, Any]) -> dict[tuple[int, int], int]:
        """Notes a Symbol's operators, given its variables by name. Returns the place of each entry of the graph."""
        places = {
            (at, 0): self.place_of(arrays[node["name"]]) for at, node in enumerate(graph.nodes) if node["op"] == "null"
        }
        used = [*graph.outputs, *(entry for node in graph.nodes for entry in node["inputs"])]
        entries = sorted({(entry[0], entry[1]) for entry in used} - places.keys())
        for entry, shape in zip(entries, _shapes_of(graph, entries, arrays)):
            node = graph.nodes[entry[0]]
            attrs = {name: str(value) for name, value in node.get("attrs", {}).items() if not name.startswith("__")}
            inputs = tuple(places[each[0], each[1]] for each in node["inputs"])
            places[entry] = len(self.nodes)
            self.nodes.append(Node(_as_run(node["op"], attrs), attrs, inputs, shape, entry))
        return places

    def call_graph(self, graph: Graph, arrays: Mapping[str, Any]) -> list[Any]:
        """Likewise, and returns its outputs."""
        places = self.add_graph(graph, arrays)
        symbol = graph.symbol()
        dtypes = symbol.infer_type_partial(**{name: arrays[name].dtype for name in symbol.list_arguments()})[1]
        outputs = []
        for entry, dtype in zip(graph.outputs, dtypes):
            place = places[entry[0], entry[1]]
            if (shape := self.nodes[place].shape) is None:
                raise ReadsValues
            outputs.append(self.new_array("_copy", "", shape, dtype or np.float32, [place]))
            # To autograd the graph is one operator, so each of its inputs gets a gradient, if only of 0.
            self._gradient_inputs.setdefault(len(self.nodes) - 1, list(map(self.place_of, arrays.values())))
        return outputs


def _as_run(op: str, attrs: Mapping[str, str]) -> str:
    """In predict mode, BatchNorm uses its running statistics, but its backward pass still sums over the batch."""
    is_odd = op in BATCH_NORMS and mx.autograd.is_recording() and not mx.autograd.is_training()
    return f"{op} in predict mode" if is_odd and not setting(attrs, "use_global_stats") else op


def _shapes_of(
    graph: Graph, entries: Sequence[tuple[int, int]], arrays: Mapping[str, Any]
) -> list[tuple[int, ...] | None]:
    if not entries:
        return []
    symbol = graph.part(*([*entry, 0] for entry in entries))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shapes = symbol.infer_shape_partial(**{name: arrays[name].shape for name in symbol.list_arguments()})[1]
    return [tuple(shape) if shape_only.is_known(shape) else None for shape in shapes]


def _describe_key(key: Any, shape: Sequence[int]) -> tuple[str, dict[str, str], list[Any]]:
    """An index as an operator, its attributes and its further inputs. "axis" has the axes that it picks along."""
    items = [each for each in (key if isinstance(key, tuple) else [key]) if each is not None]
    arrays = [each for each in items if isinstance(each, mx.nd.NDArray)]
    picks = {}
    axis = 0
    for item in items:
        if item is Ellipsis:
            axis += len(shape) - len(items) + 1
            continue
        if isinstance(item, mx.nd.NDArray):
            picks[axis] = "array"
        elif not isinstance(item, slice):
            picks[axis] = str(np.asarray(item).tolist())
        elif item.indices(shape[axis]) != (0, shape[axis], 1):
            picks[axis] = str(item)
        axis += 1
    op = BOOLEAN_MASK if any(each.dtype == np.bool_ for each in arrays) else INDEX
    return op, {"axis": str(tuple(picks)), "picks": str(picks)}, arrays
