"""Puts the synchronised operator in the place of MXNet's, on a thread that has a Participant.

It does so as operators are called, hybridized graphs are run and Symbols are bound, so no network is changed.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx

from raymx.errors import InputError
from raymx.mxnet_private import gluon_blocks, patches
from raymx.mxnet_private.library import IS_THREADED
from raymx.network import batch_norm, interception
from raymx.network.batch_norm import Participant, this_thread
from raymx.network.graph import Graph, attribute
from raymx.network.operators import setting

# Under the threaded engine, a CustomOp that is given an array in one of oneDNN's layouts reads a copy that MXNet has
# already freed. This operator puts the data in order before it, and its backward pass does so for the gradient.
# It swaps axis 0 with itself. An elementwise one would work in place, and keep the layout.
_IN_ORDER = "SwapAxis"
_tokens = itertools.count()
Layers = Mapping[str, str]  # Their names, by token.


class _Hybridized(NamedTuple):
    """A CachedOp that has layers to synchronise. Its twin is made when it first trains."""

    layers: Layers
    twin: Callable[[], Any]
    devices: Callable[[], int]


_hybridized: dict[int, _Hybridized] = {}  # By the id of the CachedOp, which takes no weak reference.


def join(participant: Participant) -> None:
    """From now on, this thread's layers are synchronised through `participant`."""
    _install()
    this_thread.participant = participant


def join_on_every_thread(participant: Participant) -> None:
    """But for those that join another."""
    _install()
    type(this_thread).participant = participant


@patches.once
def _install() -> None:
    interception.install()
    patches.wrap(mx.nd.register, "_imperative_invoke", _invoke)
    patches.wrap(mx.nd.CachedOp, "__init__", _make_cached_op)
    patches.wrap(mx.nd.CachedOp, "__call__", _call_cached_op)
    patches.wrap(mx.nd.CachedOp, "__del__", functools.partial(_forget_cached_op, _hybridized))
    patches.wrap(mx.sym.Symbol, "bind", _bind)
    patches.wrap(mx.sym.Symbol, "simple_bind", _bind)
    patches.wrap(mx.executor.Executor, "__init__", _make_executor)
    patches.wrap(mx.executor.Executor, "forward", _forward)


def _is_replaced(op: str, attrs: Mapping[str, Any], ops: Collection[str]) -> bool:
    return op in ops and not setting(attrs, "use_global_stats")


def _synchronised(symbol: Any, ops: Collection[str]) -> Any:
    """None if it has no such layer."""
    text = symbol.tojson(remove_amp_cast=False)
    if not any(f'"{op}"' in text for op in ops):
        return None
    graph = Graph(symbol)
    for at, node in enumerate(list(graph.nodes)):
        attrs = node.get("attrs", {})
        if _is_replaced(node["op"], attrs, ops):
            kept = {name: value for name, value in attrs.items() if name.startswith("__")}
            node["attrs"] = kept | batch_norm.attributes_for(node["op"], attrs, str(next(_tokens)))
            node["op"] = "Custom"
            if IS_THREADED:
                graph.surround(at, _IN_ORDER)
    graph.rewrite(functools.partial(_refuse_within_loop, ops))
    return graph.symbol().as_np_ndarray() if isinstance(symbol, mx.sym.np._Symbol) else graph.symbol()


def _refuse_within_loop(ops: Collection[str], op: str, attrs: dict[str, Any]) -> str:
    if _is_replaced(op, attrs, ops):
        raise InputError(
            "a BatchNorm within foreach, while_loop or cond cannot be synchronised. Unroll it, or do not hybridize."
        )
    return op


def _layers_in(symbol: Any) -> Layers:
    """Each is named for its running mean, since an operator's own name may be automatic."""
    if batch_norm.OP_TYPE not in symbol.tojson(remove_amp_cast=False):
        return {}
    nodes = Graph(symbol).nodes
    own = [node for node in nodes if attribute(node, "op_type") == batch_norm.OP_TYPE]
    return {attribute(node, "token"): nodes[node["inputs"][3][0]]["name"] for node in own}


@contextlib.contextmanager
def _queueing(participant: Participant, layers: Layers) -> Iterator[None]:
    with participant.forward(list(layers.values())) as sums:
        for token, add_up in zip(layers, sums):
            batch_norm.expect(token, add_up)
        yield


def _training_participant() -> Participant | None:
    participant = this_thread.participant
    return participant if participant and mx.autograd.is_training() and participant.is_synchronising() else None


def _has_one_device(participant: Participant, devices: int) -> bool:
    """One thread queues all its devices' passes, and on a CPU the later would wait behind the earlier for ever."""
    if devices > 1:
        participant.note_several_devices()
    return devices <= 1


# Imperative calls.


def _invoke(plain: Any, handle: int, inputs: Any, keys: Sequence[str], values: Sequence[Any], *rest: Any) -> Any:
    participant = this_thread.participant
    if participant and (op := interception.name_of(handle)) in participant.ops and _training_participant():
        attrs = dict(zip(keys, values))
        name, devices = gluon_blocks.calling_layer(sys._getframe())
        if _is_replaced(op, attrs, participant.ops) and _has_one_device(participant, devices):
            token = str(next(_tokens))
            attrs = batch_norm.attributes_for(op, attrs, token)
            out, is_numpy, _ = rest

            def in_order(array: Any, out: Any = None) -> Any:
                return plain(interception.handle_of(_IN_ORDER), [array], [], [], out, is_numpy, False)

            inputs = [in_order(inputs[0]), *inputs[1:]]
            with _queueing(participant, {token: name}):
                custom = interception.handle_of("Custom")
                output = plain(custom, inputs, list(attrs), list(attrs.values()), None, is_numpy, False)
            return in_order(output, out)
    return plain(handle, inputs, keys, values, *rest)


# Hybridized Blocks.


def _make_cached_op(plain: Any, self: Any, symbol: Any, flags: Any = ()) -> None:
    plain(self, symbol, flags)
    participant = this_thread.participant
    if (
        participant
        and (changed := _synchronised(symbol, participant.ops)) is not None
        and (layers := _layers_in(changed))
    ):
        twin = functools.cache(lambda: mx.nd.CachedOp(changed, flags))
        devices = functools.cache(lambda: gluon_blocks.calling_layer(sys._getframe())[1])
        _hybridized[id(self)] = _Hybridized(layers, twin, devices)


def _call_cached_op(plain: Any, self: Any, *arguments: Any, **options: Any) -> Any:
    if (found := _hybridized.get(id(self))) and (participant := _training_participant()):  # noqa: SIM102
        if _has_one_device(participant, found.devices()):
            twin = found.twin()
            with _queueing(participant, found.layers):
                return plain(twin, *arguments, **options)
    return plain(self, *arguments, **options)


def _forget_cached_op(known: dict[int, _Hybridized], plain: Any, self: Any) -> None:
    """It is given `known`, since this module's globals are gone while Python exits."""
    known.pop(id(self), None)
    plain(self)


# Executors.


def _bind(plain: Any, symbol: Any, *arguments: Any, **options: Any) -> Any:
    """A Module is bound before it is known whether the ranks train one model."""
    participant = this_thread.participant
    if participant and (changed := _synchronised(symbol, participant.ops)) is not None:  # noqa: SIM102
        if _has_one_device(participant, gluon_blocks.calling_layer(sys._getframe())[1]):
            symbol = changed
    return plain(symbol, *arguments, **options)


def _make_executor(plain: Any, self: Any, handle: Any, symbol: Any, *arguments: Any) -> None:
    """A reshape makes one too."""
    plain(self, handle, symbol, *arguments)
    self.synchronised_layers = _layers_in(symbol) if this_thread.participant else {}


def _forward(plain: Any, self: Any, is_train: bool = False, **inputs: Any) -> Any:
    layers = getattr(self, "synchronised_layers", {})
    if layers and is_train and (participant := this_thread.participant) and participant.is_synchronising():
        with _queueing(participant, layers):
            return plain(self, is_train, **inputs)
    for token in layers:
        batch_norm.expect(token, batch_norm.alone if is_train else None)
    return plain(self, is_train, **inputs)
