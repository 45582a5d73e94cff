"""Horovod's operations on tensors and objects. Those whose result has a known shape return before it is there."""

import pickle
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import cloudpickle
import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.errors import InputError
from raymx.kvstore.errors import StoreError
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.numpy_mode import with_numpy_shapes
from raymx.script.horovod.world import ProcessSet, global_process_set, members_of, world

Average, Sum, Adasum, Min, Max, Product = range(6)
_OPS = {Average: "Average", Sum: "Sum", Min: "Min", Max: "Max", Product: "Product"}


def forms_of(tensors: Sequence[Any], names: Sequence[object] = ()) -> list[m.TensorForm]:
    """Without `names`, the tensors of a group are known by their places."""
    forms = []
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, mx.nd.NDArray):
            raise InputError(f"Horovod's operations take NDArrays, not a {type(tensor).__name__}")
        name = str(names[place]) if names else f"tensor {place}" * (len(tensors) > 1)
        if tensor.stype != "default":
            raise InputError(
                f"Horovod's operations take dense arrays, and {name or 'this one'} is {tensor.stype}. Make it dense, "
                "as with sparse_grad=False, or a plain gluon.Trainer with raymx launch --data-parallel."
            )
        forms.append(m.TensorForm(name, np.dtype(tensor.dtype).name, tensor.shape))
    return forms


def _empty_like(tensor: Any) -> Any:
    with with_numpy_shapes():
        return _as_kind_of(tensor, mx.nd.empty(tensor.shape, tensor.context, tensor.dtype))


def _array_like(tensor: Any, values: np.ndarray) -> Any:
    with with_numpy_shapes(), mx.autograd.pause():
        return _as_kind_of(tensor, to_ndarray(values, ctx=tensor.context))


def _as_kind_of(tensor: Any, array: Any) -> Any:
    return array.as_np_ndarray() if isinstance(tensor, mx.np.ndarray) else array


def _reduction(op: int | None, average: bool | None, prescale: float, postscale: float) -> dict[str, Any]:
    if op is not None and average is not None:
        raise InputError("pass either op or average, not both")
    if op is None:
        op = Average if average is None or average else Sum
    if op not in _OPS:
        given = "Adasum" if op == Adasum else repr(op)
        raise InputError(f"raymx has no op {given}. Pass hvd.Average, hvd.Sum, hvd.Min, hvd.Max or hvd.Product.")
    return {"op": _OPS[op], "prescale_factor": float(prescale), "postscale_factor": float(postscale)}


def _allreduce(
    inputs: Sequence[Any],
    is_in_place: bool,
    settings: dict[str, Any],
    name: str | None,
    priority: int,
    process_set: ProcessSet,
) -> Any:
    call = m.Collective("allreduce", settings, forms_of(inputs))
    outputs = inputs if is_in_place else list(map(_empty_like, inputs))
    if inputs:
        world().collectives.queue(members_of(process_set), name, call, inputs, outputs, priority)
        world().client.note_sharing()
    return outputs


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    settings = _reduction(op, average, prescale_factor, postscale_factor)
    return _allreduce([tensor], False, settings, name, priority, process_set)[0]


def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    settings = _reduction(op, average, prescale_factor, postscale_factor)
    return _allreduce([tensor], True, settings, name, priority, process_set)[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    settings = _reduction(op, average, prescale_factor, postscale_factor)
    return _allreduce(tensors, False, settings, name, priority, process_set)


def grouped_allreduce_(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    settings = _reduction(op, average, prescale_factor, postscale_factor)
    return _allreduce(tensors, True, settings, name, priority, process_set)


def _root(root_rank: int, members: tuple[int, ...]) -> dict[str, Any]:
    if not isinstance(root_rank, Integral) or root_rank not in members:
        raise InputError(f"root_rank must be one of the ranks {list(members)}, not {root_rank!r}")
    return {"root_rank": int(root_rank)}


def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    members = members_of(process_set)
    call = m.Collective("broadcast", _root(root_rank, members), forms_of([tensor]))
    inputs = [tensor] if world().rank == root_rank else []
    world().collectives.queue(members, name, call, inputs, [tensor], priority)
    return tensor


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    forms_of([tensor])
    with mx.autograd.pause():
        return broadcast_(tensor.copy(), root_rank, name, priority, process_set)


def _exchange(
    kind: str, settings: dict[str, Any], tensors: Sequence[Any], name: str | None, process_set: ProcessSet
) -> list[Any]:
    """Waits, since the shape of the result is not known before. A scalar counts as one row."""
    forms_of(tensors)
    arrays = [np.atleast_1d(each.asnumpy()) for each in tensors]
    forms = [m.TensorForm(form.name, form.dtype, each.shape) for form, each in zip(forms_of(tensors), arrays)]
    results = world().collectives.call(members_of(process_set), name, m.Collective(kind, settings, forms), arrays)
    return list(map(_array_like, tensors, results))


def grouped_allgather(
    tensors: Sequence[Any], name: str | None = None, priority: int = 0, process_set: ProcessSet = global_process_set
) -> list[Any]:
    return _exchange("allgather", {}, tensors, name, process_set)


def allgather(
    tensor: Any, name: str | None = None, priority: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    return grouped_allgather([tensor], name, priority, process_set)[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    if any(not form.shape for form in forms_of(tensors)):
        raise InputError("reducescatter cuts a tensor along its first axis, and a scalar has none")
    return _exchange(
        "reducescatter", _reduction(op, None, prescale_factor, postscale_factor), tensors, name, process_set
    )


def reducescatter(
    tensor: Any,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    return grouped_reducescatter([tensor], op, name, priority, process_set, prescale_factor, postscale_factor)[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """With `splits`, it also returns how many rows came from each rank."""
    members = members_of(process_set)
    call = m.Collective("alltoall", {}, forms_of([tensor]))
    rows = tensor.shape[0] if tensor.shape else -1
    given = splits.asnumpy() if isinstance(splits, mx.nd.NDArray) else splits
    counts = np.full(len(members), rows // len(members)) if splits is None else np.asarray(given)
    if counts.dtype.kind not in "iu" or counts.shape != (len(members),) or counts.min() < 0 or counts.sum() != rows:
        raise StoreError(
            f"alltoall cannot cut a tensor of shape {tensor.shape} into {counts.tolist()}. Pass splits: an integer "
            f"for each of the {len(members)} ranks, which together make its first axis."
        )
    received, received_counts = world().collectives.call(members, name, call, [tensor.asnumpy(), counts])
    output = _array_like(tensor, received)
    return output if splits is None else (output, _as_kind_of(tensor, to_ndarray(received_counts, np.int32)))


def _pickled(obj: Any) -> np.ndarray:
    return np.frombuffer(cloudpickle.dumps(obj), np.uint8)


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    this = world()
    call = m.Collective("broadcast_object", _root(root_rank, this.everyone), [])
    is_root = this.rank == root_rank
    arrays = this.collectives.call(this.everyone, name, call, [_pickled(obj)] if is_root else [])
    return obj if is_root else pickle.loads(arrays[0].data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    this = world()
    arrays = this.collectives.call(this.everyone, name, m.Collective("allgather_object", {}, []), [_pickled(obj)])
    return [pickle.loads(each.data) for each in arrays]
