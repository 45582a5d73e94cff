"""Every use of a private MXNet name. The version is pinned, and is the last there will be."""

import ctypes
import gc
import math
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from types import FrameType, FunctionType
from typing import Any

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.numpy_mode import NumpyMode

LIBRARY = mx.base._LIB
OPTIMIZER_COUNTS = ("_index_update_count", "_all_index_update_counts")
OWN_CUSTOM_OPS = "raymx_"  # How their names begin.
_LARGE_VALUES = 1 << 22


def set_update_counts(optimizer: Any, counts: Mapping[int, int]) -> None:
    optimizer._set_current_context(0)
    optimizer._index_update_count.update(counts)
    optimizer.num_update = max(counts.values())


def count_update(optimizer: Any, key: Any) -> int:
    """Count an update that happens elsewhere, and say which of this key's it is."""
    optimizer._update_count(key)
    return optimizer._index_update_count[key]


def wait_to_write(array: Any) -> None:
    """Waits until no operator reads or writes this array."""
    mx.base.check_call(LIBRARY.MXNDArrayWaitToWrite(array.handle))


def around_optimizer_steps(batching: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Makes gluon.Trainer, Module and FeedForward do each step's pushes and pulls within `batching(their store)`."""
    allreduce = mx.gluon.Trainer._allreduce_grads
    update_on_store = mx.model._update_params_on_kvstore
    update_here = mx.model._update_params

    def batched_allreduce(trainer: Any) -> None:
        with batching(trainer._kvstore):
            allreduce(trainer)

    def batched_update_on_store(weights: Any, gradients: Any, kvstore: Any, param_names: Any) -> None:
        with batching(kvstore):
            update_on_store(weights, gradients, kvstore, param_names)

    def batched_update_here(
        weights: Any, gradients: Any, updater: Any, num_device: int, kvstore: Any = None, param_names: Any = None
    ) -> None:
        with batching(kvstore):  # The updater must not read the gradients before their pulls are queued.
            update_here(weights, gradients, lambda *arguments: None, num_device, kvstore, param_names)
        update_here(weights, gradients, updater, num_device)

    mx.gluon.Trainer._allreduce_grads = batched_allreduce
    for module in (mx.model, mx.module.module):
        module._update_params_on_kvstore = batched_update_on_store
        module._update_params = batched_update_here


def row_sparse(ids: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> Any:
    if not len(ids):  # MXNet reads a length of 0 as "unknown".
        return mx.nd.sparse.zeros("row_sparse", shape, dtype=values.dtype)
    return mx.nd.sparse.row_sparse_array((values, ids), shape=shape, dtype=values.dtype)


def rows_of(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids and values of a row-sparse NDArray."""
    ids = array.indices.asnumpy()
    return ids, array.data.asnumpy() if len(ids) else np.zeros((0, *array.shape[1:]), array.dtype)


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


def loss_options(loss: Any) -> dict[str, Any]:
    """The settings of a Gluon loss."""
    return {
        name: getattr(loss, f"_{name}", None)
        for name in ("axis", "sparse_label", "from_logits", "from_sigmoid", "batch_axis")
    }


def structural_names(block: Any) -> dict[str, str]:
    """For each parameter's name, the one that `save_parameters` would give it."""
    return {parameter.name: name for name, parameter in block._collect_params_with_prefix().items()}


def block_inputs(block: Any) -> tuple[str, ...] | None:
    """The names of a SymbolBlock's inputs."""
    return tuple(each.name for each in block._cached_graph[0]) if isinstance(block, mx.gluon.SymbolBlock) else None


def forget_graph(layer: Any) -> None:
    """Make a hybridized Block trace itself again; the trace depends on whether it is training."""
    if isinstance(layer, mx.gluon.HybridBlock):
        layer._clear_cached_op()


def calling_layer(frame: FrameType | None) -> tuple[str, int]:
    """The name of the Block whose code has led to this frame, and the number of devices that it or a Module is on."""
    while frame:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, mx.module.executor_group.DataParallelExecutorGroup):
            return "", len(owner.contexts)
        if isinstance(owner, mx.gluon.Block):
            parameters = owner._reg_params or owner.collect_params()
            return owner.name, max((len(each._ctx_list or ()) for each in parameters.values()), default=1)
        frame = frame.f_back
    return "", 1


def own_attributes(block: Any) -> dict[str, Any]:
    """A Block's attributes, less its layers, its parameters and Gluon's bookkeeping."""
    parts = (mx.gluon.Block, mx.gluon.Parameter, mx.gluon.ParameterDict)
    return {
        name: value
        for name, value in vars(block).items()
        if name not in _gluons_attributes() and not isinstance(value, parts)
    }


@cache
def _gluons_attributes() -> set[str]:
    return {*vars(mx.gluon.HybridBlock(prefix="")), "_cached_op_args", "_counter", "_init_counter"}


def amp_dtype() -> str | None:
    """What `amp.init` has made this process's operators cast to, if it was called."""
    amp = sys.modules.get("mxnet.contrib.amp.amp")
    if amp is None or not amp._amp_initialized:
        return None
    layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="layer")
    return "bfloat16" if "bfloat16" in layer.tojson(remove_amp_cast=False) else "float16"


def is_hybridized(block: Any) -> bool:
    return isinstance(block, mx.gluon.SymbolBlock) or getattr(block, "_active", False)


def has_hooks(block: Any) -> bool:
    return bool(block._forward_hooks or block._forward_pre_hooks or getattr(block, "_callback", None))


def runs_only_its_graph(block: Any) -> bool:
    """Whether a call of this Block runs no Python of its own, once it has traced itself."""
    hybrid = mx.gluon.HybridBlock
    is_plain = type(block).forward is hybrid.forward and type(block).__call__ is hybrid.__call__
    return is_plain and block._active and not block._backend and not has_hooks(block)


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


_first_value_actions: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


@cache
def _hook_initialisation() -> None:
    initialise = mx.gluon.Parameter._init_impl

    def hooked(parameter: Any, *arguments: Any) -> None:
        initialise(parameter, *arguments)
        if action := _first_value_actions.pop(parameter, None):
            action(parameter)

    mx.gluon.Parameter._init_impl = hooked


def update_operator(name: str) -> Callable[..., Any]:
    """What MXNet's optimizers call by this name."""
    return getattr(sys.modules["mxnet.optimizer.optimizer"], name)


def replace_update_operators(*operators: Callable[..., Any]) -> None:
    """MXNet's optimizers call each from now on, in place of the operator that has its name."""
    for operator in operators:
        setattr(sys.modules["mxnet.optimizer.optimizer"], operator.__name__, operator)


def _before_call(name: str, note: Callable[..., None]) -> None:
    plain = getattr(LIBRARY, name)

    def call(*arguments: Any) -> Any:
        note(*arguments)
        return plain(*arguments)

    setattr(LIBRARY, name, call)


def before_seeding(note: Callable[[int], None]) -> None:
    for name in ("MXRandomSeed", "MXRandomSeedContext"):
        _before_call(name, lambda seed, *rest: note(seed.value % (1 << 32)))


def before_file_access(note: Callable[[str, bool], None]) -> None:
    """`note(path, is_written)` hears of each file that MXNet is about to open in C++."""
    places = {"MXNDArrayLoad": 0, "MXSymbolCreateFromFile": 0, "MXRecordIOReaderCreate": 0, "MXLoadLib": 0}
    written = {"MXNDArraySave": 0, "MXSymbolSaveToFile": 1, "MXRecordIOWriterCreate": 0}
    for name, place in (places | written).items():
        _before_call(name, lambda *given, at=place, writes=name in written: note(os.fsdecode(given[at].value), writes))

    def note_iterator(kind: Any, count: Any, keys: Any, values: Any, made: Any) -> None:
        for key, value in zip(keys, values):
            is_path = (
                key.startswith(b"path_")
                or key.endswith((b"_csv", b"_libsvm"))
                or key in (b"image", b"label", b"mean_img")
            )
            for path in value.split(b";") if is_path and value else ():
                note(os.fsdecode(path), False)

    _before_call("MXDataIterCreateIter", note_iterator)
    read_image = mx.nd._internal._cvimread

    def noting_read_image(filename: Any, *arguments: Any, **options: Any) -> Any:
        note(os.fspath(filename), False)
        return read_image(filename, *arguments, **options)

    mx.nd._internal._cvimread = noting_read_image


def alias_gpu(number: int, actual: int) -> None:
    """From now on, `mx.gpu(number)` is GPU `actual`."""
    make = mx.Context.__init__

    def aliased(context: Any, device_type: Any, device_id: int = 0) -> None:
        is_aliased = isinstance(device_type, str) and (device_type, device_id) == ("gpu", number)
        make(context, device_type, actual if is_aliased else device_id)

    mx.Context.__init__ = aliased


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
        _put_in_order(held)
    parameter._load_init(value, None, cast_dtype=True)


def _put_in_order(array: Any) -> None:
    """A convolution may have reordered it, and MXNet cannot copy into that. Any operator's output is in order again."""
    mx.nd.zeros(array.shape, array.context, array.dtype, out=array.as_nd_ndarray())


def overwrite(array: Any, value: Any) -> None:
    """Copies a value into an NDArray, even one that a recorded pass or a convolution has used."""
    with mx.autograd.pause(), mx.np_shape(mx.is_np_shape() or isinstance(array, mx.np.ndarray)):
        if array.stype == "default" and len(array.shape) > 1:
            _put_in_order(array)
        value.as_nd_ndarray().copyto(array.as_nd_ndarray())


def memory_of(array: Any) -> np.ndarray:
    """The values of a dense NDArray, to be read at once. On the host they are not copied."""
    if array.ctx.device_type != "cpu":
        return array.asnumpy()
    array.wait_to_read()
    dtype = np.dtype(array.dtype)
    size = math.prod(array.shape) * dtype.itemsize
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address_of(array))), dtype)


def write_values(array: Any, values: Any, request: str = "write") -> None:
    """As an operator writes its output. On the host, MXNet's engine does not hear of it."""
    if request == "null":
        return
    if array.ctx.device_type == "cpu" and isinstance(values, np.ndarray):
        target = memory_of(array).reshape(values.shape)
        target[...] = target + values if request == "add" else values
        return
    array = array.as_nd_ndarray()
    values = to_ndarray(values, ctx=array.ctx) if isinstance(values, np.ndarray) else values
    values = values.astype(array.dtype, copy=False).reshape(array.shape)
    (array + values if request == "add" else values).copyto(array)


def values_in_place(array: Any) -> np.ndarray:
    """A table's values, which keep its NDArray alive. They are not copied if it is dense and on the host."""
    if array.stype != "default" or array.ctx.device_type != "cpu":
        return array.asnumpy()
    array.wait_to_read()
    memory: Any = (ctypes.c_uint8 * (array.size * np.dtype(array.dtype).itemsize)).from_address(address_of(array))
    memory.owner = array
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


def address_of(array: Any) -> int:
    """Where a dense NDArray's values begin, in its device's memory."""
    address = ctypes.c_void_p()
    mx.base.check_call(LIBRARY.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value or 0


def densify(parameter: Any) -> None:
    """Let a row-sparse Parameter work without a gluon.Trainer to pull its rows from."""
    if parameter._stype != "default":
        parameter._stype = "default"
        parameter._var = None
        parameter.row_sparse_data = _AllRows(parameter)


class _AllRows:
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
