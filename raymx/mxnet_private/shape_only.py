"""NDArrays that have a shape and no memory, and the ways in which Python reaches an array without an operator."""

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private import patches

Form = tuple[tuple[int, ...], Any]  # A shape and a dtype.
# Takes a method's name, the method itself, and its arguments.
MethodHandler = Callable[..., Any]
_METHODS = {
    mx.nd.NDArray: ["__getitem__", "__setitem__", "reshape", "detach", "as_np_ndarray", "asnumpy", "_at", "_slice"],
    mx.np.ndarray: ["__getitem__", "__setitem__", "detach", "as_nd_ndarray"],
    mx.autograd.Function: ["__call__"],
}
_patching = threading.RLock()


def empty(shape: Sequence[int], dtype: Any, *, is_numpy: bool) -> Any:
    """MXNet allocates its memory only when something reads or writes it."""
    handle = mx.nd.ndarray._new_alloc_handle(shape, mx.cpu(), True, np.dtype(dtype).type)
    return (mx.np.ndarray if is_numpy else mx.nd.NDArray)(handle)


def is_known(shape: Any) -> bool:
    """Whether MXNet has inferred all of a shape. It has other marks for "unknown" in NumPy mode."""
    return shape is not None and -1 not in shape if mx.is_np_shape() else bool(shape) and 0 not in shape


@functools.lru_cache(maxsize=1 << 14)
def infer(handle: int, op: str, attrs: tuple[tuple[str, str], ...], inputs: tuple[Form, ...], mode: Any) -> list[Form]:
    """An operator's outputs. They depend on the NumPy `mode`, which must be the current one."""
    variables = [mx.sym.var(f"input{at}", shape=shape, dtype=dtype) for at, (shape, dtype) in enumerate(inputs)]
    if mx.base._is_np_op(op):
        variables = [each.as_np_ndarray() for each in variables]
    made = _symbol_function(handle, op)(*variables, **dict(attrs))
    symbol = mx.sym.Group([each.as_nd_ndarray() for each in made] if isinstance(made, list) else [made.as_nd_ndarray()])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shapes = symbol.infer_shape_partial()[1]
        dtypes = symbol.infer_type_partial()[1]
    if not shapes or not all(map(is_known, shapes)):
        raise mx.MXNetError(f"the shape of what {op} gives depends on values")
    return [(tuple(shape), dtype or np.float32) for shape, dtype in zip(shapes, dtypes)]


@functools.cache
def _symbol_function(handle: int, op: str) -> Any:
    return mx.sym.register._make_symbol_function(mx.base.OpHandle(handle), op, "operator")


@contextlib.contextmanager
def handling_methods(handler: MethodHandler) -> Iterator[None]:
    """Hands this thread's calls of the methods that make views or read values to `handler`."""
    thread = threading.get_ident()

    def handle(name: str, plain: Any, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return plain(*arguments, **options)
        return handler(name, plain, *arguments, **options)

    with _patching, contextlib.ExitStack() as stack:
        for kind, names in _METHODS.items():
            for name in names:
                stack.enter_context(patches.wrapped(kind, name, functools.partial(handle, name)))
        yield


class StandIn(mx.nd.NDArray):
    """An NDArray that has a shape and no values.

    Whatever reads values asks for the `handle`. It then gets that of `whole(key)`, which may raise instead.
    """

    stype = "default"
    writable = False

    def __init__(self, key: int, shape: tuple[int, ...], dtype: str, ctx: Any, whole: Callable[[int], Any]) -> None:
        self.key = key
        self._shape = shape
        self._dtype = np.dtype(dtype).type
        self._ctx = ctx
        self._whole = whole

    def __del__(self) -> None:
        """There is nothing to free."""

    @property
    def handle(self) -> Any:
        return self._whole(self.key).handle

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def dtype(self) -> Any:
        return self._dtype

    @property
    def context(self) -> Any:
        return self._ctx

    ctx = context


def replace_cached_op(layer: Any, make: Callable[[Any, Any], Any]) -> None:
    """Whenever this HybridBlock has traced itself, it runs `make(its Symbol, its CachedOp)` in place of that."""
    build = layer._build_cache

    def build_and_replace(*inputs: Any, **options: Any) -> None:
        build(*inputs, **options)
        layer._cached_op = make(layer._cached_graph[1], layer._cached_op)

    layer._build_cache = build_and_replace
