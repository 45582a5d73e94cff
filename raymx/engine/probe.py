"""Finds out how slices add up, by running a few rows whole and in two uneven pieces."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from raymx.batch import Batch
from raymx.engine.blocks import BlockProgram
from raymx.engine.program import Device, Weighting, valid_shares
from raymx.engine.symbols import SymbolProgram

ROWS = 6
_TOLERANCE = 2e-3
_SKETCH = 1 << 16


class UnfaithfulSplitWarning(UserWarning):
    """Training on slices will not give the one-device answer."""


def probe(
    program: SymbolProgram | BlockProgram, values: Sequence[np.ndarray], batch: Batch, losses: Sequence[str]
) -> list[Weighting]:
    """The weighting of each of the named `losses`. Where none is faithful it warns, and weights by rows."""
    whole = batch.pick(slice(0, ROWS))
    cut = max(1, whole.rows // 3)
    pieces = [whole.pick(slice(0, cut)), whole.pick(slice(cut, None))]
    if whole.rows < 2:
        return program.weightings
    scaled: list[Weighting] = ["valid" if each == "valid" else "rows" for each in program.weightings]
    bench = _Bench(dataclasses.replace(program, weightings=scaled, calm=True), values)
    valid = iter(zip(*valid_shares([bench.runner.count(piece, 0) for piece in pieces]))) if "valid" in scaled else None
    found = []
    for head, (name, declared) in enumerate(zip(losses, program.weightings)):
        factors: dict[Weighting, Sequence[float]] = {"sum": (1, 1), "rows": [each.rows / whole.rows for each in pieces]}
        if valid and declared == "valid":
            factors["valid"] = next(valid)
        expected, parts = bench.gradient(whole, head, 0), [bench.gradient(piece, head, 0) for piece in pieces]
        errors = {each: _error(np.dot(factors[each], parts), expected) for each in (declared, *factors)}
        best = declared if errors[declared] <= _TOLERANCE else min(errors, key=errors.__getitem__)
        if errors[best] > _TOLERANCE and _error(bench.gradient(whole, head, 1), expected) <= _TOLERANCE:
            _warn(name, errors[best])  # The second condition: random operators differ by slice by nature.
            best = "rows"
        found.append("valid" if declared == "valid" else best)
    return found


def _warn(name: str, error: float) -> None:
    warnings.warn(
        f"the gradient of {name} is not a sum or a mean over rows: computed in slices, it is {error:.0%} off. The "
        "usual "
        "causes are a weight penalty added to a summed loss, an operator that mixes rows, a batch size written into "
        "a Reshape, and time-major data that does not say so in its layout. Its slices will be weighted by their "
        "rows. For the one-device answer, give a penalty a loss layer of its own, or pass Workers(..., slices=1).",
        UnfaithfulSplitWarning,
        stacklevel=2,
    )


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    size = float(np.linalg.norm(expected))
    return float(np.linalg.norm(got - expected)) / size if 0 < size < np.inf else 0.0


class _Bench:
    def __init__(self, program: SymbolProgram | BlockProgram, values: Sequence[np.ndarray]) -> None:
        self._layout, self._heads = program.layout, len(program.weightings)
        weights = np.zeros(self._layout.nbytes, np.uint8)
        for target, value in zip(self._layout.values(weights), values):
            target[...] = value
        self._flat = np.zeros(self._layout.gradient_size, self._layout.gradient_dtype)
        self.runner = program.runner(weights, self._flat, Device())
        self.runner.refresh()

    def gradient(self, batch: Batch, head: int, seed: int) -> np.ndarray:
        """One loss's gradient, folded to a size that does not grow with the network. Folding is linear."""
        outcome = self.runner.run(batch, seed, 1.0, np.eye(self._heads)[head].tolist())
        dense, sketch = self._flat[: self._layout.dense_size], np.zeros(_SKETCH)
        for start in range(0, len(dense), _SKETCH):
            sketch[: len(dense) - start] += dense[start : start + _SKETCH]
        for ids, values in outcome.sparse.values():
            width = int(np.prod(values.shape[1:]))
            np.add.at(sketch, (ids[:, None] * width + np.arange(width)).ravel() % _SKETCH, values.ravel())
        return sketch
