"""The private state of Gluon's Parameters, and hooks on their initialisation and their use."""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mxnet as mx

from raymx.mxnet_private import patches
from raymx.mxnet_private.arrays import put_in_order

_LARGE_VALUES = 1 << 22
_first_value_actions: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()
_listeners: dict[int, Callable[[], None]] = {}  # By the id of a Parameter.


def value_of(parameter: Any) -> Any:
    """A Parameter's NDArray, or None before it has one."""
    return parameter._data[0] if parameter._data else None


def value_on(parameter: Any, ctx: Any) -> Any:
    """Its NDArray for this device, or None if it has none."""
    try:
        return parameter._check_and_get(parameter._data, ctx) if parameter._data else None
    except RuntimeError:
        return None


def is_deferred(parameter: Any) -> bool:
    return bool(parameter._deferred_init)


def cancel_initialisation(parameter: Any) -> None:
    """Using a deferred Parameter then raises."""
    parameter._deferred_init = ()


def before_allocation(parameter: Any, check: Callable[[], None]) -> None:
    """Has `check` called when this Parameter is about to get its memory, at once or in the first pass."""
    allocate = parameter._finish_deferred_init

    def checked() -> None:
        if parameter._deferred_init and math.prod(parameter.shape or ()) > _LARGE_VALUES:
            check()
        allocate()

    parameter._finish_deferred_init = checked


def after_first_value(parameter: Any, action: Callable[[Any], None]) -> None:
    """Has `action(parameter)` called when this deferred Parameter has been initialised, before anything reads it."""
    _hook_initialisation()
    _first_value_actions[parameter] = action


def forget_first_value_action(parameter: Any) -> None:
    _first_value_actions.pop(parameter, None)


@patches.once
def _hook_initialisation() -> None:
    def act(parameter: Any) -> None:
        if action := _first_value_actions.pop(parameter, None):
            action(parameter)

    patches.after(mx.gluon.Parameter, "_init_impl", act)


def is_statistic(parameter: Any) -> bool:
    return not parameter._differentiable


def has_sparse_gradient(parameter: Any) -> bool:
    return parameter._grad_stype == "row_sparse"


def assign(parameter: Any, value: Any) -> None:
    """Set a Parameter's value, whether it is initialised, deferred or neither."""
    if parameter._data and parameter.shape == () == value.shape:  # `set_data` cannot index a scalar.
        for held in parameter._data:
            value.copyto(held)
        return
    for held in parameter._data or () if parameter._stype == "default" else ():
        put_in_order(held)
    parameter._load_init(value, None, cast_dtype=True)


def densify(parameter: Any) -> None:
    """Let a row-sparse Parameter work without a gluon.Trainer to pull its rows from."""
    if parameter._stype != "default":
        parameter._stype = "default"
        parameter._var = None
        parameter.row_sparse_data = _AllRows(parameter)


class _AllRows:
    """Stands in for a Parameter's `row_sparse_data`, and gives every row."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter

    def __call__(self, row_id: Any) -> Any:
        return self.parameter.data(row_id.context)


def adopt(parameter: Any, data: Any, gradient: Any = None) -> None:
    """Make a Parameter use these very arrays."""
    ctx = data.context
    parameter._ctx_list = [ctx]
    parameter._ctx_map = [[], []]
    parameter._deferred_init = ()
    parameter._ctx_map[ctx.device_typeid & 1] = [None] * ctx.device_id + [0]
    parameter._shape = data.shape
    parameter._data = [data]
    parameter._grad = None if gradient is None else [gradient]
    if gradient is not None:
        mx.autograd.mark_variables([data], [gradient])


def assign_table(parameter: Any, value: Any) -> None:
    """Like `assign`, but without a copy if the Parameter is, or is yet to be, on the host alone."""
    if parameter._data and parameter._ctx_list != [value.context]:
        assign(parameter, value)
        return
    if parameter._data and parameter._stype == "default":  # The user may have kept that NDArray.
        held = parameter._data[0]
        held.handle, value.handle = value.handle, held.handle
        value = held
    densify(parameter)
    adopt(parameter, value)
    parameter._init_grad()


def initializer_of(parameter: Any, default: Any) -> tuple[Any, dict[str, Any]]:
    """The initializer that Gluon calls for a Parameter, and the attributes that it is given."""
    return mx.init.create(default), {"__init__": default if parameter.init is None else parameter.init}


def take_freshness(data: Any) -> bool:
    """Whether a backward pass has written this array's gradient since the last call."""
    fresh = data._fresh_grad
    data._fresh_grad = False
    return bool(fresh)


def set_freshness(data: Any, is_fresh: bool) -> None:
    data._fresh_grad = is_fresh


@contextlib.contextmanager
def before_each_use(parameters: Sequence[Any], listener: Callable[[], None]) -> Iterator[None]:
    """Every method that reads or sets a Parameter's values goes through its `_data`."""
    _install()
    _listeners.update(dict.fromkeys(map(id, parameters), listener))
    try:
        yield
    finally:
        for parameter in parameters:
            _listeners.pop(id(parameter), None)


@patches.once
def _install() -> None:
    def read(parameter: Any) -> Any:
        if listener := _listeners.get(id(parameter)):
            listener()
        return vars(parameter)["_data"]

    def write(parameter: Any, arrays: Any) -> None:
        vars(parameter)["_data"] = arrays

    patches.replace(mx.gluon.Parameter, "_data", property(read, write))


def is_held_elsewhere(parameter: Any) -> bool:
    """Whether anything but the Parameter refers to its NDArray, and so could use it unheard."""
    arrays = vars(parameter)["_data"]
    return bool(arrays) and sys.getrefcount(arrays[0]) > 2  # The list's reference, and that of this call.
