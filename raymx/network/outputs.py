"""How the arrays of several slices, or of several batches, make up one; and how its gradient is cut again."""

import math
from collections.abc import Sequence

import numpy as np

from raymx.protocol import RowRule

_TOLERANCE = 2e-3


def join(rule: RowRule, arrays: Sequence[np.ndarray], rows: Sequence[int]) -> np.ndarray:
    """The array of the batch whose slices gave these."""
    first = arrays[0]
    if len(arrays) == 1 or rule.kind == "same":
        return first
    if rule.kind == "rows":
        return concatenate(rule, arrays, rows)
    terms = [array * factor for array, factor in zip(arrays, factors_of(rule, rows))]
    return np.asarray(np.sum(terms, axis=0)).astype(first.dtype)


def factors_of(rule: RowRule, rows: Sequence[int]) -> list[float]:
    """What each slice's array counts for in the batch's."""
    if rule.kind == "same":
        return [float(place == 0) for place in range(len(rows))]
    return [own / sum(rows) if rule.kind == "mean" else 1.0 for own in rows]


def cut_gradient(rule: RowRule, gradient: np.ndarray, rows: Sequence[int]) -> list[np.ndarray]:
    """Each slice's part of the gradient of an array that `join` has made."""
    if rule.kind != "rows":
        return [np.asarray(gradient * factor, gradient.dtype) for factor in factors_of(rule, rows)]
    before = gradient.shape[: rule.axis]
    after = gradient.shape[rule.axis + 1 :]
    by_row = gradient.reshape(math.prod(before) * runs_of(rule, gradient, sum(rows)), sum(rows), -1)
    return [each.reshape(*before, -1, *after) for each in np.split(by_row, np.cumsum(rows[:-1]), axis=1)]


def runs_of(rule: RowRule, array: np.ndarray, rows: int) -> int:
    """How often the rows come round within their axis: once for each step, if time is flattened in before them."""
    runs, remainder = divmod(array.shape[rule.axis], rows * rule.run) if rule.run else (1, 0)
    return 1 if remainder else runs


def concatenate(rule: RowRule, arrays: Sequence[np.ndarray], rows: Sequence[int]) -> np.ndarray:
    """Arrays that have no rows, or whose runs differ in number, follow each other, as in `Module.predict`."""
    arrays = [np.atleast_1d(array) for array in arrays]
    runs = {runs_of(rule, array, count) for array, count in zip(arrays, rows)}
    if len(runs) > 1 or runs == {1}:
        return np.concatenate(arrays, rule.axis)
    before = arrays[0].shape[: rule.axis]
    after = arrays[0].shape[rule.axis + 1 :]
    split = [array.reshape(math.prod(before), max(runs), -1, *after) for array in arrays]
    return np.concatenate(split, 2).reshape(*before, -1, *after)


def measure_rule(whole: np.ndarray, pieces: Sequence[np.ndarray], rows: Sequence[int]) -> RowRule:
    """Where a prediction has its rows, from that of a few rows and those of their pieces."""
    if any(piece.ndim != whole.ndim for piece in pieces):
        return RowRule("same")
    changing = [axis for axis in range(whole.ndim) if any(piece.shape[axis] != whole.shape[axis] for piece in pieces)]
    if len(changing) != 1 or sum(piece.shape[changing[0]] for piece in pieces) != whole.shape[changing[0]]:
        return RowRule("same")
    (axis,) = changing
    per_row = whole.shape[axis] // sum(rows)
    rules = [RowRule("rows", axis)]
    if [piece.shape[axis] for piece in pieces] == [per_row * each for each in rows]:  # Unlike a boolean mask's.
        rules += [RowRule("rows", axis, run) for run in range(per_row - 1, 0, -1) if per_row % run == 0]
    whole = np.nan_to_num(whole.astype(np.float64))
    errors = [float(np.linalg.norm(np.nan_to_num(concatenate(rule, pieces, rows)) - whole)) for rule in rules]
    limit = max(min(errors), _TOLERANCE * float(np.linalg.norm(whole)))  # An output may have noise in it.
    return next(rule for rule, error in zip(rules, errors) if error <= limit)
