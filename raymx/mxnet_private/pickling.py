"""How MXNet's arrays, Parameters and CustomOps are pickled for another process."""

import ctypes
import gc
from types import FunctionType
from typing import Any

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.numpy_mode import NumpyMode

OWN_CUSTOM_OPS = "raymx_"  # How their names begin.


def custom_ops() -> dict[str, type]:
    """The CustomOpProp classes that the user has registered. MXNet keeps them only inside a ctypes callback."""
    found = {}
    for holder in list(mx.operator._registry.ref_holder.values()):
        if isinstance(holder, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            for creator in gc.get_referents(*(holder._objects or {}).values()):
                if isinstance(creator, FunctionType) and "prop_cls" in creator.__code__.co_freevars:
                    cells = dict(zip(creator.__code__.co_freevars, creator.__closure__ or ()))
                    found[cells["reg_name"].cell_contents] = cells["prop_cls"].cell_contents
    return {name: prop for name, prop in found.items() if not name.startswith(OWN_CUSTOM_OPS)}


class CustomOps(dict[str, type]):
    """CustomOpProp classes by name. Unpickling them registers them."""

    def __reduce__(self) -> Any:
        return _register, (dict(self),)


def _register(props: dict[str, type]) -> CustomOps:
    known = custom_ops()
    for name, prop in props.items():
        if known.get(name) is not prop:
            mx.operator.register(name)(prop)
    return CustomOps(props)


def _reduce_parameter(parameter: Any) -> Any:
    """Values travel apart from the Block; pickled with it they would come back detached from autograd."""
    state = vars(parameter) | dict.fromkeys(("_data", "_grad", "_ctx_list", "_ctx_map", "_trainer"))
    if parameter._deferred_init:
        init, _, default_init, data = parameter._deferred_init
        state["_deferred_init"] = (init, [mx.cpu()], default_init, data)
    return object.__new__, (type(parameter),), state


def _reduce_array(array: Any) -> Any:
    """MXNet's own pickle of an array opens only in the NumPy mode that it was made in."""
    return _restore_array, (array.asnumpy(), isinstance(array, mx.np.ndarray))


def _restore_array(values: np.ndarray, is_numpys: bool) -> Any:
    mode = NumpyMode(is_numpys or not values.ndim or not values.size, is_numpys)
    with mode.active():
        return mode.convert(to_ndarray(values, ctx=mx.current_context()))


def _restore_numpy_symbol(symbol: Any) -> Any:
    return symbol.as_np_ndarray()


# MXNet's own pickle of one comes back as a classic Symbol.
shipping.reducers[mx.sym.np._Symbol] = lambda symbol: (_restore_numpy_symbol, (symbol.as_nd_ndarray(),))
shipping.reducers[mx.nd.NDArray] = _reduce_array
shipping.reducers[mx.np.ndarray] = _reduce_array
shipping.reducers[mx.gluon.Parameter] = _reduce_parameter
shipping.reducers[mx.gluon.Constant] = _reduce_parameter
shipping.reducers[mx.nd.CachedOp] = lambda op: (type(None), ())
