"""Tells when code is about to use a Gluon Parameter's values."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import mxnet as mx

_listeners: dict[int, Callable[[], None]] = {}  # By the id of a Parameter.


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


@cache
def _install() -> None:
    def read(parameter: Any) -> Any:
        if listener := _listeners.get(id(parameter)):
            listener()
        return vars(parameter)["_data"]

    def write(parameter: Any, arrays: Any) -> None:
        vars(parameter)["_data"] = arrays

    mx.gluon.Parameter._data = property(read, write)


def is_held_elsewhere(parameter: Any) -> bool:
    """Whether anything but the Parameter refers to its NDArray, and so could use it unheard."""
    arrays = vars(parameter)["_data"]
    return bool(arrays) and sys.getrefcount(arrays[0]) > 2  # The list's reference, and that of this call.
