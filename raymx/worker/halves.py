"""One slice's pass in two halves. Between them, the first slice computes the loss of the whole batch."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raymx import protocol as m
from raymx.batch import Batch, is_sparse
from raymx.network.outputs import cut_gradient, join
from raymx.network.program import Gradients, Outcome, Runner
from raymx.plan.rows import derive_seed
from raymx.worker.rendezvous import SliceLink


class SliceResult(NamedTuple):
    """What one slice's pass has given."""

    outcome: Outcome
    scored: Batch | None  # The rows that the outcome's outputs and losses are of. None if it has none.


def run_in_halves(
    runner: Runner, link: SliceLink, halves: m.Halves, piece: m.Slice, batch: Batch, labels: int, monitor: Any
) -> SliceResult:
    """The last so many of the batch's arrays are `labels`."""
    arrays = runner.forward(batch, piece.seed, halves, monitor)
    if piece.index:  # The first slice's copy stands for all.
        arrays = [array[:0] if rule.kind == "same" else array for rule, array in zip(halves.rules, arrays)]
    slices = link.gather(_packed((arrays, _labels_only(batch, labels))))
    if piece.index:
        gradients = pickle.loads(link.await_scatter().data)
        return SliceResult(runner.backward(gradients, piece.seed, piece.share), None)
    by_slice, batches = zip(*(pickle.loads(each.data) for each in slices))
    rows = [each.rows for each in batches]
    joined = [join(rule, own, rows) for rule, *own in zip(halves.rules, *by_slice)]
    whole = Batch(
        [np.concatenate(own, axis) for axis, *own in zip(batches[0].axes, *(each.arrays for each in batches))],
        batches[0].axes,
    )
    gradients, scored = runner.loss(joined, whole, derive_seed(piece.seed, "loss"))
    own, *others = _cut(halves.rules, gradients, rows)
    link.scatter(list(map(_packed, others)))
    ended = runner.backward(own, piece.seed, piece.share)
    return SliceResult(
        ended._replace(outputs=scored.outputs, losses=scored.losses, computed_labels=scored.computed_labels), whole
    )


def _packed(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, protocol=5), np.uint8)


def _labels_only(batch: Batch, labels: int) -> Batch:
    """Its data keep their places and their rows, and have no columns."""
    data = len(batch.arrays) - labels
    arrays = [array.toarray() if is_sparse(array) else array for array in batch.arrays[data:]]
    return Batch([np.zeros((batch.rows, 0))] * data + arrays, [0] * data + list(batch.axes[data:]))


def _cut(rules: Sequence[m.RowRule], gradients: Gradients, rows: Sequence[int]) -> list[Gradients]:
    """By slice, and then by array."""
    by_array = [
        [None] * len(rows) if gradient is None else cut_gradient(rule, gradient, rows)
        for rule, gradient in zip(rules, gradients)
    ]
    return list(zip(*by_array))
