"""Putting work of our own on autograd's tape, and stepping in around a backward pass.

`autograd.Function` would not do: it drops gradients that are to be added, and all after one that is not needed.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx

from raymx.mxnet_private import patches
from raymx.mxnet_private.library import LIBRARY

# Takes the outputs' gradients, the arrays for the inputs' gradients, and the request for each of those.
Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[str]], None]
_REQUESTS = ("null", "write", "write", "add")
_Callback = ctypes.CFUNCTYPE(ctypes.c_int)
_nodes: dict[int, tuple[Backward, Any]] = {}  # With the structure that MXNet points to.
_numbers = itertools.count(1)


@mx.autograd.Function._bwd_functype
def _run(outputs: int, inputs: int, handles: Any, requests: Any, is_training: int, number: int) -> bool:
    arrays = [mx.nd.NDArray(ctypes.cast(each, mx.base.NDArrayHandle)) for each in handles[: outputs + inputs]]
    _nodes[number][0](arrays[:outputs], arrays[outputs:], [_REQUESTS[each] for each in requests[:inputs]])
    return True


@mx.autograd.Function._del_functype
def _forget(number: int, nodes: dict[int, Any] = _nodes) -> bool:  # The globals are gone while Python exits.
    del nodes[number]
    return True


_CALLBACKS = (_Callback * 2)(ctypes.cast(_run, _Callback), ctypes.cast(_forget, _Callback))
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_run, _forget)))  # An array may outlive this module.


def record(inputs: Sequence[Any], outputs: Sequence[Any], backward: Backward) -> None:
    """Under the threaded engine, `backward` is called later, on one of MXNet's threads. It must not raise."""
    number = next(_numbers)
    callbacks = mx.base.MXCallbackList(2, _CALLBACKS, (ctypes.c_void_p * 2)(number, number))
    _nodes[number] = (backward, callbacks)
    handles = mx.base.c_handle_array
    mx.base.check_call(
        LIBRARY.MXCustomFunctionRecord(
            len(inputs), handles(inputs), len(outputs), handles(outputs), ctypes.byref(callbacks)
        )
    )


def may_need_gradient(array: Any) -> bool:
    """Whether it has a gradient attached, or autograd has recorded how it was computed."""
    if array.grad is not None:
        return True
    try:
        return mx.autograd.get_symbol(array).get_children() is not None
    except mx.MXNetError:
        return False


class BackwardOptions(NamedTuple):
    """The arguments of one backward pass."""

    retain_graph: bool
    create_graph: bool
    is_training: bool
    has_variables: bool  # It is `autograd.grad`, which leaves the attached gradients alone.


def around_backward(hook: Callable[[Callable[[], None], BackwardOptions], None]) -> None:
    """`hook(run, options)` stands in for each backward pass of autograd."""
    plain = LIBRARY.MXAutogradBackwardEx

    def backward(*arguments: Any) -> int:
        variables, _, *flags = (getattr(each, "value", each) for each in arguments[3:8])
        retain_graph, create_graph, is_training = map(bool, flags)
        options = BackwardOptions(retain_graph, create_graph, is_training, bool(variables))
        hook(lambda: mx.base.check_call(plain(*arguments)), options)
        return 0

    patches.replace(LIBRARY, "MXAutogradBackwardEx", backward)
