"""Partial sums of a gradient, and the fixed order in which those of the slices are added."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

Span = tuple[int, int]
ADD = -1
T = TypeVar("T")


def are_siblings(left: Span, right: Span, total: int) -> bool:
    size = left[1] - left[0]
    return left[0] % (2 * size) == 0 and right == (left[1], min(total, left[1] + size))


@lru_cache(maxsize=256)
def programs(spans: tuple[Span, ...], total: int) -> list[tuple[Span, tuple[int, ...]]]:
    """The largest subtrees that `spans` make up, each with its sum in postfix: an index into `spans`, or ADD."""
    stack: list[tuple[Span, tuple[int, ...]]] = []
    for index, span in sorted(enumerate(spans), key=lambda pair: pair[1]):
        program: tuple[int, ...] = (index,)
        while stack and are_siblings(stack[-1][0], span, total):
            left, before = stack.pop()
            span = (left[0], span[1])
            program = (*before, *program, ADD)
        stack.append((span, program))
    return stack


def run_program(program: Sequence[int], terms: Sequence[T], add: Callable[[T, T], T]) -> T:
    stack: list[T] = []
    for step in program:
        stack.append(add(stack.pop(-2), stack.pop()) if step == ADD else terms[step])
    return stack[0]


class Rows(NamedTuple):
    """Some rows of a matrix. The ids are sorted and distinct."""

    ids: np.ndarray
    values: np.ndarray


class Part(NamedTuple):
    """The sum over one subtree of slices."""

    span: Span
    flat: np.ndarray
    sparse: Mapping[int, Rows]


def no_rows(shape: Sequence[int], dtype: Any) -> Rows:
    return Rows(np.zeros(0, np.int64), np.zeros((0, *shape[1:]), dtype))


def add_rows(left: Rows, right: Rows) -> Rows:
    ids = np.union1d(left.ids, right.ids)
    values = np.zeros((len(ids), *left.values.shape[1:]), left.values.dtype)
    values[np.searchsorted(ids, left.ids)] = left.values
    values[np.searchsorted(ids, right.ids)] += right.values
    return Rows(ids, values)


def add_sparse(left: Mapping[int, Rows], right: Mapping[int, Rows]) -> Mapping[int, Rows]:
    return {key: add_rows(left[key], right[key]) for key in left}


def sparse_to_arrays(sparse: Mapping[int, Rows], keys: Sequence[int]) -> list[np.ndarray]:
    return [array for key in keys for array in sparse[key]]


def sparse_from_arrays(arrays: Sequence[np.ndarray], keys: Sequence[int]) -> dict[int, Rows]:
    return {key: Rows(arrays[2 * place], arrays[2 * place + 1]) for place, key in enumerate(keys)}
