"""What gluon.Trainers and Modules hold, and hooks on what they do."""

import functools
from collections.abc import Callable
from typing import Any

import mxnet as mx

Call = Callable[[], Any]


def _adds_up_gradients(thing: Any) -> bool:
    return getattr(thing, "adds_up_gradients", False)


class TrainerWithoutStore(mx.gluon.Trainer):
    """A subclass adds up the gradients, on each Parameter's first device. Each step multiplies them by `scale` too."""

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


def _hook(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a method by `hook(call, self, ...)`, where `call()` does what the method would have done."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(functools.partial(method, *arguments, **options), *arguments, **options)

    setattr(owner, name, hooked)


def on_new_learner(note: Callable[[Any], None]) -> None:
    """`note` gets each Trainer, and each Module once it has an optimizer."""

    def after(call: Call, owner: Any, *arguments: Any, **options: Any) -> None:
        call()
        note(owner)

    _hook(mx.gluon.Trainer, "__init__", after)
    _hook(mx.mod.Module, "init_optimizer", after)


def after_steps(note: Callable[[Any], None]) -> None:
    """`note` gets each Trainer that has made a step, and each Module that has made an update."""

    def after(call: Call, owner: Any, *arguments: Any, **options: Any) -> None:
        call()
        note(owner)

    _hook(mx.gluon.Trainer, "step", after)
    _hook(mx.gluon.Trainer, "update", after)
    _hook(mx.mod.Module, "update", after)


def before_keys_are_made(note: Callable[[], None]) -> None:
    """`note` hears when a Trainer is about to give its parameters to its store, which it does in its first step."""

    def before(call: Call, trainer: Any) -> None:
        note()
        call()

    _hook(mx.gluon.Trainer, "_init_params", before)


def on_local_update(note: Callable[[], None]) -> None:
    """`note` hears whenever an optimizer changes weights in this process."""

    def before(call: Call, *arguments: Any, **options: Any) -> None:
        note()
        call()

    _hook(mx.optimizer.Updater, "__call__", before)


def around_updates(update: Callable[[Call, Any, Any, Any], None]) -> None:
    """`update(call, optimizer, index, grad)` stands in for each call of an Updater, which may be for many keys."""

    def hook(call: Call, updater: Any, index: Any, grad: Any, weight: Any) -> None:
        update(call, updater.optimizer, index, grad)

    _hook(mx.optimizer.Updater, "__call__", hook)


def estimator_handlers(estimator: Any, val_data: Any, handlers: Any) -> tuple[list[Any], ...]:
    """With the default ones: those for the begin of training, an epoch and a batch, then for their ends, in reverse."""
    return estimator._categorize_handlers(estimator._prepare_default_handlers(val_data, handlers))
