"""Stepping in where a network is called: a Block's `forward`, its hybridized graph, and a Module's executors."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mxnet as mx

from raymx.mxnet_private import patches

_INPUT_NAMES = "_raymx_input_names"


def around_forward(hook: Callable[[Any, tuple[Any, ...]], Any]) -> None:
    """`hook(block, arguments)` stands in for `block.forward(*arguments)`, between the Block's own hooks."""

    @functools.wraps(mx.gluon.Block.__call__)
    def call(block: Any, *arguments: Any) -> Any:
        for each in block._forward_pre_hooks.values():
            each(block, arguments)
        results = hook(block, arguments)
        for each in block._forward_hooks.values():
            each(block, arguments, results)
        if mx.util.is_np_array():
            mx.gluon.utils._check_all_np_ndarrays(results)
        return results

    patches.replace(mx.gluon.Block, "__call__", call)


def is_only_a_graph(block: Any) -> bool:
    forward = type(block).forward
    return forward is mx.gluon.SymbolBlock.forward or (forward is mx.gluon.HybridBlock.forward and block._active)


def layer_count(block: Any) -> int:
    return len(block._children)


def graph_of(layer: Any) -> Any:
    """The Symbol that a layer runs in place of its code, if it has traced itself."""
    graph = getattr(layer, "_cached_graph", ())
    return graph[1] if graph else None


def is_numpys(symbol: Any) -> bool:
    return isinstance(symbol, mx.sym.np._Symbol)


def share_graphs(sources: Sequence[Any], targets: Sequence[Any]) -> None:
    """A hybridized layer keeps its first trace for good, so the original takes over that of its copy."""
    for source, target in zip(sources, targets):
        if graph_of(source) is not None and graph_of(target) is None:
            target._cached_graph = source._cached_graph
            target._in_format = source._in_format
            target._out_format = source._out_format


@contextlib.contextmanager
def without_hooks(block: Any) -> Iterator[None]:
    hooks = {name: getattr(block, name) for name in ("_forward_hooks", "_forward_pre_hooks")}
    vars(block).update({name: OrderedDict() for name in hooks})
    try:
        yield
    finally:
        vars(block).update(hooks)


class GraphCall(NamedTuple):
    """One call of a hybridized Block's graph."""

    block: Any
    symbol: Any
    arrays: Sequence[Any]  # For `symbol.list_inputs()`.
    parameters: Sequence[Any]  # For each of those, its Parameter, or None if it is an input.
    is_static: bool
    run: Callable[[], Any]


def around_graphs(is_wanted: Callable[[], object], hook: Callable[[GraphCall], Any]) -> None:
    """`hook` stands in for the CachedOp of a hybridized Block."""
    plain = mx.gluon.HybridBlock._call_cached_op

    def call(block: Any, *arguments: Any) -> Any:
        if not is_wanted() or block._callback or block._backend:
            return plain(block, *arguments)
        if block._cached_op is None:
            block._build_cache(*arguments)
        operator = block._cached_op

        def stand_in(*arrays: Any) -> Any:
            block._cached_op = operator
            parameters = [None if is_input else each for is_input, each in block._cached_op_args]
            is_static = bool(dict(block._flags).get("static_alloc"))
            return hook(GraphCall(block, graph_of(block), arrays, parameters, is_static, lambda: operator(*arrays)))

        block._cached_op = stand_in
        try:
            return plain(block, *arguments)
        finally:
            block._cached_op = operator

    patches.replace(mx.gluon.HybridBlock, "_call_cached_op", call)


def _note_inputs(
    owner: Any, method: str, executors_and_weights: Callable[[Any], tuple[Any, Any]], before: bool
) -> None:
    plain = getattr(owner, method)

    def note(holder: Any) -> None:
        executors, weights = executors_and_weights(holder)
        for executor in executors:
            if not hasattr(executor, _INPUT_NAMES):
                setattr(executor, _INPUT_NAMES, [name for name in executor.arg_dict if name not in weights])

    @functools.wraps(plain)
    def noting(holder: Any, *arguments: Any, **options: Any) -> None:
        if before:
            note(holder)
        plain(holder, *arguments, **options)
        note(holder)

    patches.replace(owner, method, noting)


def around_executors(forward: Callable[[Any, bool], bool], backward: Callable[[Any, Any, bool], bool]) -> None:
    """For those of Modules and FeedForward. Each hook returns whether it has done the pass.

    They are called as `forward(executor, is_train)` and `backward(executor, out_grads, is_train)`.
    """
    groups = (mx.module.executor_group.DataParallelExecutorGroup, mx.executor_manager.DataParallelExecutorGroup)
    _note_inputs(groups[0], "forward", lambda group: (group.execs, group.param_names), before=True)
    _note_inputs(groups[1], "forward", lambda group: (group.train_execs, group.param_names), before=True)
    _note_inputs(mx.model.FeedForward, "_init_predictor", lambda it: ([it._pred_exec], it.arg_params), before=False)
    plain_forward = mx.executor.Executor.forward
    plain_backward = mx.executor.Executor.backward

    @functools.wraps(plain_forward)
    def hooked_forward(executor: Any, is_train: bool = False, **inputs: Any) -> Any:
        if hasattr(executor, _INPUT_NAMES) and not inputs and forward(executor, bool(is_train)):
            return executor.outputs
        return plain_forward(executor, is_train, **inputs)

    @functools.wraps(plain_backward)
    def hooked_backward(executor: Any, out_grads: Any = None, is_train: bool = True) -> None:
        if not (hasattr(executor, _INPUT_NAMES) and backward(executor, out_grads, bool(is_train))):
            plain_backward(executor, out_grads, is_train)

    patches.replace(mx.executor.Executor, "forward", hooked_forward)
    patches.replace(mx.executor.Executor, "backward", hooked_backward)


def input_names(executor: Any) -> list[str]:
    return getattr(executor, _INPUT_NAMES)


def symbol_of(executor: Any) -> Any:
    return executor._symbol


def is_watched_or_placed(executor: Any) -> bool:
    """Whether it has a Monitor, or layers on several devices."""
    return bool(executor._monitor_callback or executor._group2ctx)


def gradient_requests(executor: Any) -> dict[str, str]:
    """For each argument that has an array for its gradient."""
    given = executor._grad_req
    names = list(executor.arg_dict)
    requests = dict.fromkeys(names, given) if isinstance(given, str) else given
    requests = requests if isinstance(requests, dict) else dict(zip(names, given))
    return {name: requests[name] for name, each in executor.grad_dict.items() if each is not None and name in requests}
