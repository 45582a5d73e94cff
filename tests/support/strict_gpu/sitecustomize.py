"""A stand-in for GPUs, for every Python that has this folder on its PYTHONPATH. It refuses what real ones refuse.

GPU n is the CPU context FIRST + n, which calls itself a GPU. A process has those that CUDA_VISIBLE_DEVICES names.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder

FIRST = 32


def visible():
    return len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))


def pose_as_gpus(mx):
    make = mx.Context.__init__

    def take_state(context, state):
        vars(context).update(state)
        if context.device_typeid == mx.Context.devstr2type["gpu"]:
            context.device_typeid = mx.Context.devstr2type["cpu"]
            context.device_id = FIRST + context.device_id % FIRST

    def init(context, *arguments, **options):
        make(context, *arguments, **options)
        take_state(context, {})

    mx.Context.__init__ = init
    mx.Context.__setstate__ = take_state
    kind = mx.Context.device_type.fget
    mx.Context.device_type = property(lambda context: "gpu" if context.device_id >= FIRST else kind(context))
    mx.Context.__str__ = lambda context: f"{kind(context)}({context.device_id})"  # MXNet's operators parse it.
    mx.context.num_gpus = visible
    is_enabled = mx.runtime.Features.is_enabled
    mx.runtime.Features.is_enabled = lambda features, name: name == "CUDA" or is_enabled(features, name)


def refuse_like_gpus(mx):
    def check(what, arrays, contexts=()):
        numbers = {max(-1, each.device_id - FIRST) for each in [*(array.ctx for array in arrays), *contexts]}
        if max(numbers, default=-1) >= visible():
            raise mx.MXNetError(f"CUDA: invalid device ordinal in {what}")
        if len(numbers) > 1 and "copyto" not in what:
            raise mx.MXNetError(f"the arrays of {what} must all be on one device, not on {sorted(numbers)}")

    invoke = mx.nd.register._imperative_invoke

    def invoke_strictly(handle, inputs, keys, values, out, *rest):
        name = ctypes.c_char_p()
        mx.base._LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name))
        outputs = [] if out is None else out if isinstance(out, list | tuple) else [out]
        made_on = [value for key, value in zip(keys, values) if key == "ctx" and isinstance(value, mx.Context)]
        check(name.value.decode(), [*inputs, *outputs], [] if inputs else made_on)
        return invoke(handle, inputs, keys, values, out, *rest)

    call = mx.nd.CachedOp.__call__

    def call_strictly(graph, *arrays, **options):
        check("a hybridized Block", arrays)
        return call(graph, *arrays, **options)

    def share_strictly(plain):
        def share(array, *rest):
            if array.ctx.device_type == "gpu":
                raise mx.MXNetError("the host cannot read a GPU's memory")
            return plain(array, *rest)

        return share

    mx.nd.register._imperative_invoke = invoke_strictly
    mx.nd.CachedOp.__call__ = call_strictly
    for name in ("to_dlpack_for_read", "to_dlpack_for_write"):
        setattr(mx.nd.NDArray, name, share_strictly(getattr(mx.nd.NDArray, name)))


class AfterMxnet:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "mxnet":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), pose_as_gpus(module), refuse_like_gpus(module))
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), AfterMxnet)
