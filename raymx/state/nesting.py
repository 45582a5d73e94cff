"""Nested state as plain JSON and a list of arrays, so that saving it needs no pickle.

A form is a JSON scalar, or a one-entry dict that names the kind: nd, np, scalar, int, tuple, list, dict, set,
deque, generator (of random numbers), object or opaque.
Objects are not created on the way back: their fields are filled into those of a freshly made template.
"""

from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private.arrays import to_ndarray
from raymx.state import generators

_DEEPEST = 12


def flatten(value: Any) -> tuple[Any, list[np.ndarray]]:
    leaves: list[np.ndarray] = []

    def visit(item: Any, above: tuple[int, ...]) -> Any:
        if isinstance(item, np.generic) and item.dtype.kind in "biuf":
            return {"scalar": [item.dtype.name, item.item()]}
        if isinstance(item, int) and item.bit_length() > 63:  # As in a generator's state. No message can hold it.
            return {"int": str(item)}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, mx.nd.NDArray):
            leaves.append(item.asnumpy())
            return {"nd": [len(leaves) - 1, item.stype]}
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            leaves.append(item.copy())
            return {"np": len(leaves) - 1}
        if id(item) in above or len(above) > _DEEPEST:
            return {"opaque": None}
        above = (*above, id(item))
        if isinstance(item, tuple | list):
            return {"tuple" if isinstance(item, tuple) else "list": [visit(each, above) for each in item]}
        if isinstance(item, set):
            return {"set": [visit(each, above) for each in sorted(item, key=repr)]}
        if isinstance(item, deque):
            return {"deque": [item.maxlen, [visit(each, above) for each in item]]}
        if isinstance(item, generators.KINDS):
            return {"generator": visit(generators.state_of(item), above)}
        if isinstance(item, dict):
            return {"dict": [[visit(key, above), visit(each, above)] for key, each in item.items()]}
        if hasattr(item, "__dict__") and not callable(item) and not isinstance(item, ModuleType):
            return {"object": visit(vars(item), above)}
        return {"opaque": None}

    return visit(value, ()), leaves


def is_plain(form: Any) -> bool:
    """Whether it can be rebuilt with no template."""
    if isinstance(form, dict):
        return not {"opaque", "object", "generator"} & set(form) and all(map(is_plain, form.values()))
    return not isinstance(form, list) or all(map(is_plain, form))


def rebuild(form: Any, leaves: Sequence[Any], template: Any = None) -> Any:
    """Leaves are copied, unless they are NDArrays already."""
    if not isinstance(form, dict):
        return form
    ((kind, body),) = form.items()
    if kind == "scalar":
        return np.dtype(body[0]).type(body[1])
    if kind == "int":
        return int(body)
    if kind == "nd":
        leaf = leaves[body[0]]
        return leaf if isinstance(leaf, mx.nd.NDArray) else to_ndarray(leaf).tostype(body[1])
    if kind == "np":
        return leaves[body].copy()
    if kind in ("tuple", "list"):
        known = [*template] if isinstance(template, tuple | list) else []
        items = [rebuild(each, leaves, known[at] if at < len(known) else None) for at, each in enumerate(body)]
        if kind == "list":
            return items
        return template._make(items) if hasattr(template, "_make") else tuple(items)
    if kind == "set":
        return {rebuild(each, leaves) for each in body}
    if kind == "deque":
        return deque((rebuild(each, leaves) for each in body[1]), body[0])
    if kind == "generator" and template is not None:
        generators.set_state(template, rebuild(body, leaves))
    if kind == "dict":
        fields = template if isinstance(template, dict) else {}
        rebuilt = fields.copy()  # Keeps the kind of dict, such as a defaultdict.
        rebuilt.clear()
        for key_form, each in body:
            key = rebuild(key_form, leaves)
            rebuilt[key] = rebuild(each, leaves, fields.get(key))
        return rebuilt
    if kind == "object" and hasattr(template, "__dict__"):
        vars(template).update(rebuild(body, leaves, vars(template)))
    return template


def same(left: Any, right: Any) -> bool:
    (left_form, left_leaves) = flatten(left)
    (right_form, right_leaves) = flatten(right)
    return left_form == right_form and all(map(np.array_equal, left_leaves, right_leaves))
