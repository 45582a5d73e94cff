"""What gluon.Trainers, Modules, their optimizers and their local stores hold, and hooks on what they do."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import mxnet as mx

from raymx.mxnet_private import patches

Method = Callable[..., Any]
OPTIMIZER_COUNTS = ("_index_update_count", "_all_index_update_counts")
_FORMS = "_raymx_forms"  # On a store: by key, the shape, dtype and storage type.


def _adds_up_gradients(thing: Any) -> bool:
    return getattr(thing, "adds_up_gradients", False)


class TrainerWithoutStore(mx.gluon.Trainer):
    """The base of a gluon.Trainer that has no kvstore.

    A subclass adds up the gradients, on each Parameter's first device. Each step multiplies them by `scale` too.
    """

    def __init__(self, params: Any, optimizer: Any, optimizer_params: Any, scale: float) -> None:
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        self._scale *= scale

    def add_up(self, gradients: list[tuple[str, Any]]) -> None:
        raise NotImplementedError

    def _allreduce_grads(self) -> None:
        self.add_up([(each.name, each.list_grad()[0]) for each in self._params if each.grad_req != "null"])


def signature_of(owner: Any) -> str:
    """Snapshots know a Trainer or a Module by it."""
    optimizer = type(owner._optimizer).__name__
    if isinstance(owner, mx.gluon.Trainer):
        return f"Trainer of {len(owner._params)} parameters with {optimizer}"
    return f"Module of {len(owner._param_names)} parameters with {optimizer}"


def trained_arrays(owner: Any) -> list[Any]:
    """A Trainer's or a Module's weights, on its first device."""
    if isinstance(owner, mx.gluon.Trainer):
        return [each._data[0] for each in owner._params if each._data and each._grad]
    group = owner._exec_group
    return [own[0] for own, gradients in zip(group.param_arrays, group.grad_arrays or ()) if gradients[0] is not None]


def has_synchronous_store(owner: Any) -> bool:
    if _adds_up_gradients(owner) or _adds_up_gradients(owner._optimizer):  # Horovod's do that by themselves.
        return False
    store = owner._kvstore_params["kvstore"] if isinstance(owner, mx.gluon.Trainer) else owner._kvstore
    kind = store if isinstance(store, str) else getattr(store, "type", "")
    return "dist" in kind and "async" not in kind


def has_optimizer(owner: Any) -> bool:
    return getattr(owner, "_optimizer", None) is not None


def on_new_learner(note: Callable[[Any], None]) -> None:
    """`note` gets each Trainer, and each Module once it has an optimizer."""
    patches.after(mx.gluon.Trainer, "__init__", note)
    patches.after(mx.mod.Module, "init_optimizer", note)


def after_steps(note: Callable[[Any], None]) -> None:
    """`note` gets each Trainer that has made a step, and each Module that has made an update."""
    patches.after(mx.gluon.Trainer, "step", note)
    patches.after(mx.gluon.Trainer, "update", note)
    patches.after(mx.mod.Module, "update", note)


def before_keys_are_made(note: Callable[[], None]) -> None:
    """`note` hears when a Trainer is about to give its parameters to its store, which it does in its first step."""
    patches.before(mx.gluon.Trainer, "_init_params", lambda trainer: note())


def on_local_update(note: Callable[[], None]) -> None:
    """`note` hears whenever an optimizer changes weights in this process."""
    patches.before(mx.optimizer.Updater, "__call__", lambda *arguments: note())


def around_updates(update: Callable[[Callable[[], None], Any, Any, Any], None]) -> None:
    """`update(call, optimizer, index, grad)` stands in for each call of an Updater, which may be for many keys."""

    def hook(plain: Method, updater: Any, index: Any, grad: Any, weight: Any) -> None:
        update(functools.partial(plain, updater, index, grad, weight), updater.optimizer, index, grad)

    patches.wrap(mx.optimizer.Updater, "__call__", hook)


def estimator_handlers(estimator: Any, val_data: Any, handlers: Any) -> tuple[list[Any], ...]:
    """With the default ones: those for the begin of training, an epoch and a batch, then for their ends, in reverse."""
    return estimator._categorize_handlers(estimator._prepare_default_handlers(val_data, handlers))


def set_update_counts(optimizer: Any, counts: Mapping[int, int]) -> None:
    optimizer._set_current_context(0)
    optimizer._index_update_count.update(counts)
    optimizer.num_update = max(counts.values())


def count_update(optimizer: Any, key: Any) -> int:
    """Count an update that happens elsewhere, and say which of this key's it is."""
    optimizer._update_count(key)
    return optimizer._index_update_count[key]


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

    patches.replace(mx.gluon.Trainer, "_allreduce_grads", batched_allreduce)
    for module in (mx.model, mx.module.module):
        patches.replace(module, "_update_params_on_kvstore", batched_update_on_store)
        patches.replace(module, "_update_params", batched_update_here)


def update_operator(name: str) -> Callable[..., Any]:
    """What MXNet's optimizers call by this name."""
    return getattr(sys.modules["mxnet.optimizer.optimizer"], name)


def replace_update_operators(*operators: Callable[..., Any]) -> None:
    """MXNet's optimizers call each from now on, in place of the operator that has its name."""
    for operator in operators:
        patches.replace(sys.modules["mxnet.optimizer.optimizer"], operator.__name__, operator)


@patches.once
def track_keys() -> None:
    """From now on, each store notes the keys that it is given."""
    patches.wrap(mx.kv.KVStore, "init", _note_keys)
    patches.wrap(mx.kv.KVStore, "broadcast", _note_keys)


def _note_keys(method: Callable[..., None], store: Any, key: Any, value: Any, *arguments: Any, **options: Any) -> None:
    method(store, key, value, *arguments, **options)
    for name, arrays in zip(key, value) if isinstance(key, list | tuple) else [(key, value)]:
        array = arrays[0] if isinstance(arrays, list | tuple) else arrays
        vars(store).setdefault(_FORMS, {})[name] = (array.shape, array.dtype, array.stype)


def values_of(store: Any) -> dict[Any, Any]:
    values = {}
    for key, (shape, dtype, stype) in vars(store).get(_FORMS, {}).items():
        values[key] = mx.nd.zeros(shape, dtype=dtype, stype=stype)
        store.pull(key, values[key], ignore_sparse=False)
    return values


def assign(store: Any, values: Mapping[Any, Any]) -> None:
    """A store can be written only through its updater, so it gets one that copies for a moment."""
    known = vars(store).get(_FORMS, {})
    updater = store._updater
    if updater is not None:
        store._set_updater(lambda key, pushed, stored: pushed.copyto(stored))
    for key, value in values.items():
        (store.push if key in known else store.init)(key, value)
    if updater is not None:
        store._set_updater(updater)


def open_in_place(store: Any, name: str) -> None:
    """Makes an object that was never constructed a new store."""
    fresh = mx.kv.create(name)
    store.__dict__, fresh.__dict__ = fresh.__dict__, store.__dict__
