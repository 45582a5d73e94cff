"""What an operation across ranks or slices gives each of them, and when their calls do not fit together."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from raymx.errors import listing
from raymx.plan.gradients import programs, run_program
from raymx.protocol import Collective

Arrays = Sequence[np.ndarray]
_REDUCTIONS: dict[str, np.ufunc] = {
    "Sum": np.add,
    "Average": np.add,
    "Min": np.minimum,
    "Max": np.maximum,
    "Product": np.multiply,
}
_ANY_FIRST_AXIS = ("allgather", "alltoall")


def disagreement(calls: Mapping[int, Collective], noun: str) -> str:
    """`calls` are by member, and `noun` says what a member is. Returns "" if they all fit."""
    (first_member, first), *others = sorted(calls.items())
    for _, other in others:
        if difference := _difference(first, other):
            alike = [member for member, each in sorted(calls.items()) if _difference(first, each) == difference]
            what, ours, theirs = difference
            return (
                f"the {noun}s disagree on {what}: {noun} {first_member} has {ours}, but {noun} {listing(alike)} has "
                f"{theirs}"
            )
    return ""


def _difference(one: Collective, other: Collective) -> tuple[str, object, object] | None:
    """What differs, and how it is in each."""
    if one.kind != other.kind:
        return "the operation", one.kind, other.kind
    for name, value in one.settings.items():
        if value != other.settings[name]:
            return name, value, other.settings[name]
    if len(one.tensors) != len(other.tensors):
        return "the number of tensors", len(one.tensors), len(other.tensors)
    fixed = slice(1 if one.kind in _ANY_FIRST_AXIS else 0, None)
    for ours, theirs in zip(one.tensors, other.tensors):
        of = f" of {ours.name!r}" if ours.name else ""
        if ours.dtype != theirs.dtype:
            return f"the dtype{of}", ours.dtype, theirs.dtype
        if ours.shape[fixed] != theirs.shape[fixed]:
            return f"the shape{of}", ours.shape, theirs.shape
    return None


def results(calls: Mapping[int, Collective], arrays: Mapping[int, Arrays]) -> dict[int, Arrays]:
    """Like its arguments, by member. None of it depends on the order in which the members came."""
    members = sorted(calls)
    call = calls[members[0]]
    by_tensor = list(zip(*(arrays[member] for member in members)))
    match call.kind:
        case "allreduce":
            return dict.fromkeys(members, [_reduced(each, call) for each in by_tensor])  # noqa: RUF024
        case "reducescatter":
            pieces = [np.array_split(_reduced(each, call), len(members)) for each in by_tensor]
            return {member: [each[place] for each in pieces] for place, member in enumerate(members)}
        case "allgather":
            return dict.fromkeys(members, [np.concatenate(each) for each in by_tensor])  # noqa: RUF024
        case "allgather_object":
            return dict.fromkeys(members, by_tensor[0])
        case "gather":
            return dict.fromkeys(members, ()) | {members[0]: by_tensor[0]}
        case "scatter":
            return {member: [array] for member, array in zip(members, arrays[members[0]])}
        case "broadcast" | "broadcast_object" | "barrier":
            root = call.settings.get("root_rank", members[0])
            return {member: () if member == root else arrays[root] for member in members}
        case "alltoall":
            pieces = [np.split(tensor, np.cumsum(splits)[:-1]) for tensor, splits in zip(*by_tensor)]
            received = {member: [each[place] for each in pieces] for place, member in enumerate(members)}
            return {member: [np.concatenate(own), np.array(list(map(len, own)))] for member, own in received.items()}
    return dict.fromkeys(members, ())  # The call only checks that they agree.


def scaled(array: np.ndarray, factor: float) -> np.ndarray:
    """Integers are rounded towards zero."""
    return array if factor == 1 else np.asarray(array * factor).astype(array.dtype, copy=False)


def added(terms: Arrays) -> np.ndarray:
    """What an allreduce gives for the plain sum of float64 arrays."""
    return run_program(_program(len(terms)), terms, np.add)


def _reduced(terms: Arrays, call: Collective) -> np.ndarray:
    """In the order of the tree that gradients are added in. float16 is widened meanwhile."""
    settings = call.settings
    dtype = terms[0].dtype
    count = len(terms)
    with np.errstate(over="ignore", invalid="ignore"):
        terms = [each.astype(np.float32) if dtype == np.float16 else each for each in terms]
        terms = [scaled(each, settings.get("prescale_factor", 1)) for each in terms]
        total = run_program(_program(count), terms, _REDUCTIONS[settings["op"]])
        total = scaled(total, settings.get("postscale_factor", 1))
        if settings["op"] == "Average":
            total = total / count if total.dtype.kind == "f" else np.sign(total) * (np.abs(total) // count)
        return np.asarray(total).astype(dtype, copy=False)


@functools.cache
def _program(count: int) -> tuple[int, ...]:
    return programs(tuple((place, place + 1) for place in range(count)), count)[0][1]
