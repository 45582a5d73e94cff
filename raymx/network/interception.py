"""Steps in between Python code and the operators that it calls. It replaces three private MXNet functions.

Every imperative operator goes through `_imperative_invoke`, and every hybridized graph through `CachedOp`.
"""

import contextlib
import ctypes
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import mxnet as mx

from raymx.mxnet_private import patches
from raymx.mxnet_private.library import LIBRARY
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network.graph import Graph, Rewrite, is_random
from raymx.plan.rows import derive_seed

_plain_invoke = mx.nd.register._imperative_invoke
_plain_cached_op = mx.nd.CachedOp.__init__
_plain_call = mx.gluon.HybridBlock._call_cached_op
# Takes an operator's name, its inputs and its attributes. It may change the attributes, and returns the inputs to use.
Substitute = Callable[[str, Sequence[Any], dict[str, Any]], Sequence[Any]]


class _ThreadState(threading.local):
    """How this thread's operators are being changed."""

    rewrite: Rewrite | None = None
    substitute: Substitute | None = None
    invoke: Callable[..., Any] | None = None
    is_unhybridized = False


class _CustomOpDraws:
    """Seeds each random operator that a CustomOp calls.

    MXNet's generators belong to a thread, and its threaded engine runs CustomOps on any thread of a pool, in any order.
    So each draw runs on one thread of ours, seeded from the pass, the CustomOp's input and its draws so far.
    """

    current: "_CustomOpDraws | None" = None

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._drawn: Counter[tuple[object, ...]] = Counter()

    def invoke(self, callback: Any, arguments: Sequence[Any]) -> Any:
        inputs = callback.f_locals["tensors"][0]
        checksum = zlib.crc32(inputs[0].asnumpy().tobytes()) if inputs else 0
        caller = (type(callback.f_locals["op"]).__name__, callback.f_code.co_name, checksum)
        self._drawn[caller] += 1
        seed = derive_seed(self._seed, *caller, self._drawn[caller])
        mode = NumpyMode.current()

        def draw() -> Any:
            with mode.active():
                mx.random.seed(seed)
                return _plain_invoke(*arguments)

        return _drawing_thread().submit(draw).result()


_thread = _ThreadState()


@contextlib.contextmanager
def _on_this_thread(name: str, value: Any) -> Iterator[None]:
    if value:
        install()
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def rewritten(rewrite: Rewrite | None) -> AbstractContextManager[None]:
    """Applies `rewrite` to the operators that this thread calls, and to the graphs that it hybridizes."""
    return _on_this_thread("rewrite", rewrite)


def substituting(substitute: Substitute | None) -> AbstractContextManager[None]:
    """Applies `substitute` to the operators that this thread calls outside a hybridized graph."""
    return _on_this_thread("substitute", substitute)


def invoking(invoke: Callable[..., Any] | None) -> AbstractContextManager[None]:
    """Hands the operators that this thread calls to `invoke`, in place of MXNet."""
    install()
    return _on_this_thread("invoke", invoke)


def unhybridized() -> AbstractContextManager[None]:
    """Runs hybridized Blocks operator by operator, so that autograd sees which of their outputs follows from which."""
    return _on_this_thread("is_unhybridized", True)


@contextlib.contextmanager
def seeded_custom_ops(seed: int) -> Iterator[None]:
    install()
    _CustomOpDraws.current = _CustomOpDraws(seed)
    try:
        yield
    finally:
        _CustomOpDraws.current = None


def is_active() -> bool:
    """Whether this thread's operators are being traced or changed."""
    return bool(_thread.invoke or _thread.rewrite or _thread.substitute or _thread.is_unhybridized)


@patches.once
def install() -> None:
    patches.replace(mx.nd.register, "_imperative_invoke", _invoke)
    patches.replace(mx.nd.CachedOp, "__init__", _cached_op)
    patches.replace(mx.gluon.HybridBlock, "_call_cached_op", _call)


@cache
def _drawing_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "raymx-draws")


def _invoke(handle: int, inputs: Any, keys: Sequence[str], values: Sequence[Any], *rest: Any) -> Any:
    if _thread.invoke:
        return _thread.invoke(handle, inputs, keys, values, *rest)
    rewrite = _thread.rewrite
    substitute = _thread.substitute
    if rewrite or substitute:
        attrs = dict(zip(keys, values))
        handle = handle_of(rewrite(name_of(handle), attrs)) if rewrite else handle
        inputs = substitute(name_of(handle), inputs, attrs) if substitute else inputs
        keys = list(attrs)
        values = list(attrs.values())
    draws = _CustomOpDraws.current
    if draws and is_random(name_of(handle)) and (callback := _custom_op_frame()):
        return draws.invoke(callback, (handle, inputs, keys, values, *rest))
    return _plain_invoke(handle, inputs, keys, values, *rest)


def _cached_op(self: Any, symbol: Any, flags: Any = ()) -> None:
    if _thread.rewrite:
        graph = Graph(symbol)
        graph.rewrite(_thread.rewrite)
        is_numpy = isinstance(symbol, mx.sym.np._Symbol)
        symbol = graph.symbol().as_np_ndarray() if is_numpy else graph.symbol()
    _plain_cached_op(self, symbol, flags)


def _call(block: Any, *inputs: Any) -> Any:
    if not _thread.is_unhybridized or isinstance(block, mx.gluon.SymbolBlock):
        return _plain_call(block, *inputs)
    block._active = False
    try:
        return mx.gluon.HybridBlock.forward(block, *inputs)
    finally:
        block._active = True


def _custom_op_frame() -> Any:
    """The frame in which MXNet has called a CustomOp on this thread, if it has."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_globals is vars(mx.operator) and "op" in frame.f_code.co_freevars):
        frame = frame.f_back
    return frame


@cache
def name_of(handle: int) -> str:
    name = ctypes.c_char_p()
    mx.base.check_call(LIBRARY.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return (name.value or b"").decode()


@cache
def handle_of(name: str) -> int:
    handle = ctypes.c_void_p()
    mx.base.check_call(LIBRARY.NNGetOpHandle(name.encode(), ctypes.byref(handle)))
    return handle.value or 0
