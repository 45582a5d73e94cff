"""The state of MXNet's objects as named fields, for a script's snapshots. Any other object's are its attributes."""

import collections
import contextlib
import functools
from collections.abc import Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.mxnet_private import gluon_parameters, iterators, learners
from raymx.mxnet_private.arrays import overwrite

# How a field's arrays and containers are saved. Those of a USUAL field are saved if they have changed. Those of a
# SCRATCH field are written before they are read, so their values do not matter. Those of a WHOLE field are all saved.
USUAL, SCRATCH, WHOLE = range(3)

_never_made = [  # They are bound to memory or data that a snapshot lacks.
    mx.mod.BaseModule,
    mx.executor.Executor,
    mx.io.DataIter,
    mx.gluon.data.DataLoader,
    iterators.Pass,
    mx.gluon.SymbolBlock,
    mx.module.executor_group.DataParallelExecutorGroup,
]
_TRACE = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")
_FIXED_IN_A_BLOCK = ("_scope", "_forward_hooks", "_forward_pre_hooks", "_name", "_prefix", "_empty_prefix")
_OPTIMIZER_OF_A_MODULE = ("_optimizer", "_updater", "_kvstore", "_update_on_kvstore", "optimizer_initialized")


class Field(NamedTuple):
    """One named part of an object, and how a snapshot treats it."""

    value: Any
    mode: int = USUAL
    is_computed: bool = False  # Then `value` is a function, which is called only for a snapshot.


def _slots_of(kind: type) -> dict[str, Any]:
    classes = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    return {
        name: slot for each in classes for name, slot in vars(each).items() if isinstance(slot, MemberDescriptorType)
    }


def attributes(thing: Any, mode: int = USUAL) -> dict[str, Field]:
    own = vars(thing) if type(thing).__dictoffset__ else {}
    found = {name: Field(value, mode) for name, value in list(own.items()) if type(name) is str}
    for name, slot in _slots_of(type(thing)).items():
        with contextlib.suppress(AttributeError):  # It is empty.
            found[name] = Field(slot.__get__(thing), mode)
    return found


def is_same(left: Any, right: Any) -> bool:
    return left is right or (type(left) is type(right) and type(left) in (int, float, str) and left == right)


def set_attributes(thing: Any, values: Mapping[str, Any]) -> None:
    """No `__setattr__` of the class is called."""
    slots = _slots_of(type(thing))
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(thing, value)
        else:
            vars(thing)[name] = value


@functools.singledispatch
def fields(thing: Any, is_new: bool) -> dict[str, Field]:
    """Of an object that `is_new`, a restarted script has no counterpart, so it needs them all."""
    return attributes(thing)


@functools.singledispatch
def fill(thing: Any, values: dict[str, Any]) -> None:
    """`values` lacks the fields that could not be saved."""
    set_attributes(thing, values)


def is_described(kind: type) -> bool:
    return fields.dispatch(kind) is not fields.dispatch(object)


def is_opaque(thing: Any) -> bool:
    """Whether its state is in C++."""
    return issubclass(type(thing), mx.recordio.MXRecordIO | mx.module.executor_group.DataParallelExecutorGroup)


def can_make(kind: type) -> bool:
    return not issubclass(kind, tuple(_never_made))


def never_make(kind: type) -> None:
    _never_made.append(kind)


def base_of(kind: type) -> Any:
    """The built-in class that makes its objects."""
    bases = (
        collections.OrderedDict,
        collections.defaultdict,
        dict,
        list,
        set,
        tuple,
        collections.deque,
        SimpleNamespace,
    )
    return next((each for each in bases if issubclass(kind, each)), object)


def make(kind: type) -> Any:
    """An empty object, for `fill`."""
    thing = base_of(kind).__new__(kind)
    if isinstance(thing, mx.kv.KVStore):
        thing.handle = None  # Its finalizer reads that.
    return thing


def name_counters() -> dict[str, int]:
    """Where automatic names such as dense3_ come from. It is live."""
    return mx.name.NameManager.current._counter


# Gluon.


@fields.register(mx.gluon.Block)
def _block_fields(block: Any, is_new: bool) -> dict[str, Field]:
    found = attributes(block)
    for name in _TRACE if is_new else _TRACE + _FIXED_IN_A_BLOCK:
        found.pop(name, None)
    found |= {name: Field(getattr(block, name), WHOLE) for name in ("_children", "_reg_params")}
    graph = getattr(block, "_cached_graph", ())
    return found | {"graph": Field(graph[1] if graph else None, SCRATCH)}


@fill.register(mx.gluon.Block)
def _fill_block(block: Any, values: dict[str, Any]) -> None:
    graph = values.pop("graph", None)
    set_attributes(block, values)
    if isinstance(block, mx.gluon.HybridBlock):
        if not hasattr(block, "_cached_graph"):
            set_attributes(block, dict.fromkeys(_TRACE) | {"_cached_graph": ()})
        if not block._cached_graph or block._cached_graph[1] is not graph:  # It has been traced again since.
            block._clear_cached_op()


@fields.register(mx.gluon.Parameter)
def _parameter_fields(parameter: Any, is_new: bool) -> dict[str, Field]:
    found = attributes(parameter, WHOLE)
    del found["_var"]
    is_fresh = bool(parameter._data and parameter._grad and parameter._data[0]._fresh_grad)
    trainer = parameter._trainer
    is_owed = is_fresh and trainer is not None and not trainer._update_on_kvstore  # A store leaves them all fresh.
    found["_grad"] = Field(parameter._grad, WHOLE if is_owed or parameter._grad_req == "add" else SCRATCH)
    return found | {"is_fresh": Field(is_fresh)}


@fill.register(mx.gluon.Parameter)
def _fill_parameter(parameter: Any, values: dict[str, Any]) -> None:
    is_fresh = values.pop("is_fresh")
    set_attributes(parameter, {"_var": getattr(parameter, "_var", None)} | values)
    if parameter._data:
        gluon_parameters.forget_first_value_action(parameter)
    if parameter._data and parameter._grad:
        mx.autograd.mark_variables(parameter._data, parameter._grad, parameter._grad_req)
        for data in parameter._data:
            data._fresh_grad = is_fresh


@fields.register(mx.gluon.ParameterDict)
@fields.register(mx.gluon.Trainer)
@fields.register(mx.optimizer.Optimizer)
@fields.register(mx.optimizer.Updater)
@fields.register(mx.rnn.BucketSentenceIter)  # It shuffles its sentences in place.
def _all_whole(thing: Any, is_new: bool) -> dict[str, Field]:
    return attributes(thing, WHOLE)


@fields.register(mx.gluon.data.DataLoader)
def _loader_fields(loader: Any, is_new: bool) -> dict[str, Field]:
    return {"_batch_sampler": Field(loader._batch_sampler), "_dataset": Field(loader._dataset)}


@fields.register(iterators.Pass)
def _pass_fields(batches: Any, is_new: bool) -> dict[str, Field]:
    return {"_iter": Field(batches._iter), "ahead": Field(functools.partial(iterators.ahead_of, batches), WHOLE, True)}


@fill.register(iterators.Pass)
def _fill_pass(batches: Any, values: dict[str, Any]) -> None:
    if "ahead" in values:
        iterators.load_ahead(batches, *values["ahead"])


@fields.register(mx.gluon.data.BatchSampler)
def _sampler_fields(sampler: Any, is_new: bool) -> dict[str, Field]:
    return attributes(sampler) | {"_prev": Field(sampler._prev, WHOLE)}


# Modules.


@fields.register(mx.executor.Executor)
def _executor_fields(executor: Any, is_new: bool) -> dict[str, Field]:
    return {name: Field(getattr(executor, name), WHOLE) for name in ("arg_arrays", "aux_arrays", "grad_arrays")}


def _arrays_of(module: Any) -> dict[str, Any]:
    group = module._exec_group
    names = ("param_arrays", "aux_arrays", "state_arrays", "grad_arrays")
    return {name: [each for by_device in getattr(group, name) or () for each in by_device] for name in names}


@fields.register(mx.mod.Module)
def _module_fields(module: Any, is_new: bool) -> dict[str, Field]:
    """A reshape replaces the executors, so their arrays are saved apart from them."""
    found = {name: each for name, each in attributes(module).items() if name in _OPTIMIZER_OF_A_MODULE}
    found |= {name: each for name, each in attributes(module).items() if not name.startswith("_") or "raymx" in name}
    found |= {name: Field(getattr(module, name), WHOLE) for name in ("_arg_params", "_aux_params", "_params_dirty")}
    found.pop("binded")
    if module.binded:
        group = module._exec_group
        found |= {name: Field(arrays, WHOLE) for name, arrays in _arrays_of(module).items()}
        if "add" not in group.grad_req.values():
            found["grad_arrays"] = Field(found["grad_arrays"].value, SCRATCH)
    return found


@fill.register(mx.mod.Module)
def _fill_module(module: Any, values: dict[str, Any]) -> None:
    saved = {name: values.pop(name) for name in list(values) if name.endswith("_arrays")}
    set_attributes(module, values)
    for name, arrays in _arrays_of(module).items() if module.binded else ():
        for array, value in zip(arrays, saved.get(name, ())):
            if array is not value and array is not None and value is not None and array.shape == value.shape:
                overwrite(array, value)


@fields.register(mx.mod.BucketingModule)
def _bucketing_fields(module: Any, is_new: bool) -> dict[str, Field]:
    """The other buckets share the default one's arrays, and are bound again when they are needed."""
    found = {name: each for name, each in attributes(module).items() if not name.startswith("_")}
    default = module._buckets.get(module._default_bucket_key)
    return found | {"default": Field(default)}


@fill.register(mx.mod.BucketingModule)
def _fill_bucketing(module: Any, values: dict[str, Any]) -> None:
    values.pop("default", None)
    set_attributes(module, values | {"_params_dirty": module.binded})


# Iterators and stores.


@fields.register(mx.io.NDArrayIter)
def _array_iterator_fields(iterator: Any, is_new: bool) -> dict[str, Field]:
    found = {name: Field(getattr(iterator, name), WHOLE) for name in ("cursor", "_cache_data", "_cache_label")}
    if iterator.shuffle:
        found["idx"] = Field(iterator.idx, WHOLE)
        found["order"] = Field(functools.partial(iterators.order_of, iterator), WHOLE, is_computed=True)
    return found


@fill.register(mx.io.NDArrayIter)
def _fill_array_iterator(iterator: Any, values: dict[str, Any]) -> None:
    if isinstance(order := values.pop("order", None), np.ndarray):
        iterators.reorder(iterator, order)
    set_attributes(iterator, values)


@fields.register(mx.io.MXDataIter)
def _native_iterator_fields(iterator: Any, is_new: bool) -> dict[str, Field]:
    return {"position": Field(iterators.position_of(iterator))}


@fill.register(mx.io.MXDataIter)
def _fill_native_iterator(iterator: Any, values: dict[str, Any]) -> None:
    iterators.advance(iterator, values["position"])


@fields.register(mx.io.PrefetchingIter)
def _prefetching_fields(iterator: Any, is_new: bool) -> dict[str, Field]:
    for ready in iterator.data_ready:  # Its threads now stand still until the next batch is taken.
        ready.wait()
    return {name: Field(getattr(iterator, name), WHOLE) for name in ("iters", "next_batch", "current_batch")}


@fields.register(mx.kv.KVStore)
def _store_fields(store: Any, is_new: bool) -> dict[str, Field]:
    return {
        "type": Field(store.type),
        "updater": Field(store._updater),
        "values": Field(functools.partial(learners.values_of, store), WHOLE, is_computed=True),
    }


@fill.register(mx.kv.KVStore)
def _fill_store(store: Any, values: dict[str, Any]) -> None:
    if store.handle is None:
        learners.open_in_place(store, values["type"])
    learners.assign(store, values["values"])
    with contextlib.suppress(KeyError):  # A function that could not be saved.
        if values["updater"] is not None:
            store._set_updater(values["updater"])
