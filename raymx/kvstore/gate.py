"""Holding NDArrays back inside MXNet's engine until the network answers.

It is how `push` and `pull` return at once: whatever reads a pulled array waits for it, as for any other operator.
This uses MXNet's C API as Horovod does, and relies on the layout of two of its structs.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from raymx.errors import DeadNodeError, RaymxError

Release = Callable[[str], None]


class StoreError(mx.MXNetError, RaymxError):
    """A bad call to a store, or ranks that disagree."""


class _OnComplete(ctypes.Structure):
    _fields_ = [
        ("callback", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)),
        ("engine", ctypes.c_void_p),
        ("parameter", ctypes.c_void_p),
    ]


_HOST = (ctypes.c_int * 2)(1, 0)  # mxnet::Context::CPU(0).
_make_runtime_error = ctypes.CDLL("libstdc++.so.6")._ZNSt13runtime_errorC1EPKc
_waiting: dict[int, Callable[[Release], None]] = {}
_numbers = itertools.count(1)


def error_of(text: str) -> Exception:
    kind, _, message = text.partition(": ")
    return DeadNodeError(message) if kind == "DeadNodeError" else StoreError(message)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_OnComplete), ctypes.c_void_p)
def _begin(run_context: int, on_complete: Any, number: int) -> None:
    complete = _OnComplete.from_buffer_copy(on_complete.contents)

    def release(error: str) -> None:
        exception = ctypes.create_string_buffer(64) if error else None
        if error:  # The engine raises it in whoever next reads one of the arrays.
            _make_runtime_error(exception, error.encode())
        complete.callback(complete.engine, complete.parameter, exception)

    try:
        _waiting.pop(number)(release)
    except Exception as error:
        release(f"StoreError: {error!r}")


def hold(arrays: Sequence[Any], priority: int, action: Callable[[Release], None]) -> None:
    """Once all earlier work on `arrays` is done, call `action(release)`. Later work waits for `release(error)`."""
    _waiting[number := next(_numbers)] = action
    handles = mx.base.c_handle_array(arrays)
    mx.base.check_call(
        mx.base._LIB.MXEnginePushAsyncND(
            _begin, ctypes.c_void_p(number), None, _HOST, None, 0, handles, len(arrays), None, priority, b"raymx", False
        )
    )


mx.error.register("DeadNodeError", error_of)
mx.error.register("StoreError", error_of)
