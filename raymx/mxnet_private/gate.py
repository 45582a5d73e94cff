"""Holding NDArrays back inside MXNet's engine until the network answers.

Whatever reads a held array waits for it, as for any other operator. It is how a kvstore's `pull` returns at once, and
how a pass begins before its last weights are there.
This uses MXNet's C API as Horovod does, and relies on the layout of two of its structs.
"""

import contextlib
import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import mxnet as mx

from raymx.mxnet_private.library import LIBRARY

Release = Callable[[str], None]


class _OnComplete(ctypes.Structure):
    """The struct by which an asynchronous operator tells MXNet's engine that it is done."""

    _fields_ = [
        ("callback", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)),
        ("engine", ctypes.c_void_p),
        ("parameter", ctypes.c_void_p),
    ]


_HOST = (ctypes.c_int * 2)(1, 0)  # mxnet::Context::CPU(0).
_make_runtime_error = ctypes.CDLL("libstdc++.so.6")._ZNSt13runtime_errorC1EPKc
_waiting: dict[int, Callable[[Release], None]] = {}
_numbers = itertools.count(1)
_forking = threading.RLock()  # No thread may begin a hold between a fork's wait and the fork itself.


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
        release(f"MXNetError: {error!r}")


def hold(arrays: Sequence[Any], priority: int, action: Callable[[Release], None]) -> None:
    """Once all earlier work on `arrays` is done, call `action(release)`. Later work waits for `release(error)`."""
    _waiting[number := next(_numbers)] = action
    handles = mx.base.c_handle_array(arrays)
    how = (None, priority, b"raymx", False)
    with _forking:
        mx.base.check_call(
            LIBRARY.MXEnginePushAsyncND(
                _begin, ctypes.c_void_p(number), None, _HOST, None, 0, handles, len(arrays), *how
            )
        )


def finish_before_forks() -> None:
    """Inside `fork()`, MXNet waits for all its operators with the GIL held. Ours need it in order to end."""

    def finish() -> None:
        _forking.acquire()
        with contextlib.suppress(Exception):  # A store raises its failure again at its next use.
            mx.nd.waitall()

    os.register_at_fork(before=finish, after_in_parent=_forking.release, after_in_child=_forking.release)


def hold_until(arrays: Sequence[Any], moment: "Future[None]") -> None:
    hold(arrays, 0, lambda release: moment.add_done_callback(lambda _: release("")))
