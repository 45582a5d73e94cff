"""Horovod's trainer and optimizer. Each adds up a step's gradients in one round, and then updates on the rank.

As in Horovod on CPUs, a gradient holds the sum afterwards, and the division by the ranks is part of `rescale_grad`.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.errors import InputError
from raymx.kvstore.store import RayStore
from raymx.mxnet_private import gluon_parameters, learners
from raymx.script.horovod.operations import Sum, broadcast, broadcast_, forms_of, grouped_allreduce_
from raymx.script.horovod.world import ProcessSet, global_process_set, world


class Compressor:
    """The base of the forms in which a gradient may travel.

    It leaves a tensor as it is. A script may derive its own.
    """

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns what is to be added up, and what `decompress` needs."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class NoneCompressor(Compressor):
    """Sends gradients as they are."""


class FP16Compressor(Compressor):
    """Sends gradients as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        is_floating = np.dtype(tensor.dtype).kind == "f"
        return tensor.astype("float16", copy=False) if is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx, copy=False)


class Compression:
    """The compressors, by the names that Horovod gives them."""

    none = NoneCompressor
    fp16 = FP16Compressor


def _add_up(
    gradients: Sequence[tuple[Any, Any]],
    prefix: str,
    process_set: ProcessSet,
    predivide_factor: float,
    compression: Any,
) -> None:
    """Each gradient comes after its name, which another may have too."""
    if process_set.size() == 1 or not process_set.included() or not gradients:
        return
    name = f"{prefix}gradients"
    names, arrays = zip(*gradients)
    forms = forms_of(arrays, names)
    with mx.autograd.pause():
        compressed = [compression.compress(each) for each in arrays]
        sums = [each.as_nd_ndarray() for each, _ in compressed]
        for each in sums if predivide_factor != 1 else ():
            each /= predivide_factor
        if process_set.process_set_id:
            grouped_allreduce_(sums, name=name, process_set=process_set, op=Sum)
        else:
            _add_up_everywhere(name, forms, sums, is_halved=compression is Compression.fp16)
        for array, (total, context) in zip(arrays, compressed):
            if (result := compression.decompress(total, context)) is not array:
                result.as_nd_ndarray().copyto(array.as_nd_ndarray())


def _add_up_everywhere(name: str, forms: list[m.TensorForm], arrays: Sequence[Any], *, is_halved: bool) -> None:
    """Through a store's flat buffers, which share memory within a node and spread over all servers."""
    this = world()
    if is_halved not in this.stores:
        this.stores[is_halved] = RayStore(this.client, "dist_sync", this.client.new_own_store_number())
        if is_halved:
            this.stores[is_halved].set_gradient_compression({"type": "fp16"})
    store = this.stores[is_halved]
    keyed = {
        f"{name} {place} {each.dtype} {each.shape}": array for place, (each, array) in enumerate(zip(forms, arrays))
    }
    check = m.Collective("the sum of", {"compression": "fp16" if is_halved else "none"}, forms)
    if store.has_keys(keyed):
        this.collectives.check_later(this.everyone, name, check)
    else:  # The first rank to push a key decides its shape for all.
        this.collectives.call(this.everyone, name, check)
    store.add_up(keyed)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Wraps an optimizer, which keeps all the settings and the counts."""

    adds_up_gradients = True
    _OWN = ("_optimizer", "_predivide_factor", "_process_set", "_is_added_up")

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._optimizer = optimizer
        self._predivide_factor = gradient_predivide_factor
        self._process_set = process_set
        self._is_added_up = False
        optimizer.rescale_grad *= gradient_predivide_factor / _size_of(process_set)
        world().client.note_sharing(of_steps=process_set.process_set_id == 0)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN:  # While it is being unpickled.
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "param_dict"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: Any) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Any) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._add_up(index, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._add_up(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _add_up(self, index: Any, grad: Any) -> None:
        if not self._is_added_up:
            gradients = list(zip(index, grad)) if isinstance(index, list | tuple) else [(index, grad)]
            prefix = "" if len(gradients) > 1 else f"key {gradients[0][0]}'s "
            _add_up(gradients, prefix, self._process_set, self._predivide_factor, Compression.none)

    def update_together(self, update: Callable[[], None], index: Any, grad: Any) -> None:
        """An Updater calls `update` for a few keys at a time. Their gradients are all added up before."""
        self._add_up(index, grad)
        self._is_added_up = True
        try:
            update()
        finally:
            self._is_added_up = False


def around_update(update: Callable[[], None], optimizer: Any, index: Any, grad: Any) -> None:
    if isinstance(optimizer, DistributedOptimizer):
        optimizer.update_together(update, index, grad)
    else:
        update()


def _size_of(process_set: ProcessSet) -> int:
    if not (size := process_set.size()):
        raise InputError(f"{process_set} is not registered. Pass it to hvd.init or hvd.add_process_set on every rank.")
    return size


class DistributedTrainer(learners.TrainerWithoutStore):
    """Horovod's Trainer, which adds up the gradients over the ranks.

    `num_groups` changes nothing, since the gradients always travel together.
    """

    adds_up_gradients = True

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Any = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn("a DistributedTrainer takes the optimizer that a DistributedOptimizer wraps", stacklevel=2)
            optimizer = optimizer._optimizer
        super().__init__(params, optimizer, optimizer_params, gradient_predivide_factor / _size_of(process_set))
        self._compression = compression
        self._predivide_factor = gradient_predivide_factor
        self._prefix = prefix or ""
        self._process_set = process_set
        world().client.note_sharing(of_steps=process_set.process_set_id == 0)

    def add_up(self, gradients: list[tuple[str, Any]]) -> None:
        _add_up(gradients, self._prefix, self._process_set, self._predivide_factor, self._compression)


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """A Parameter whose initialisation is deferred is broadcast when it gets its value."""
    if not isinstance(params, Mapping | mx.gluon.ParameterDict):
        raise InputError(f"broadcast_parameters takes a dict or a ParameterDict, not a {type(params).__name__}")
    if len(world().everyone) == 1:
        return
    for key, each in sorted(params.items()):  # A call for each, since one may be deferred on only some ranks.
        name = f"{prefix or ''}{key}"
        if not isinstance(each, mx.gluon.Parameter):
            broadcast_(each, root_rank, name)
        elif gluon_parameters.is_deferred(each):
            gluon_parameters.after_first_value(each, partial(_broadcast_first_value, name=name, root_rank=root_rank))
        else:
            broadcast_(each.data(), root_rank, name)


def _broadcast_first_value(parameter: Any, name: str, root_rank: int) -> None:
    """The root does not wait for the others."""
    send = broadcast if world().rank == root_rank else broadcast_
    send(parameter.data(), root_rank, name)
