"""The private state of Gluon's Blocks."""

import sys
from functools import cache
from types import FrameType
from typing import Any

import mxnet as mx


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
