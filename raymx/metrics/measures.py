"""Metrics as sums. A worker adds up its own rows, so no output travels and the slicing cannot matter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymx.batch import Batch, is_sparse, used_labels
from raymx.network.program import Outcome, Reading

Sums = Sequence[float]


@dataclass(frozen=True)
class Measure:
    """One figure. `pairs` are (label, output). In a "loss", they are (loss function's part, None) or (0, output)."""

    name: str
    kind: str
    pairs: tuple[tuple[int, int | None], ...]
    axis: int | None = -1
    logits: bool = False
    ignored: float | None = None
    option: float = 0  # The k of top-k, or a cross-entropy's epsilon.
    mask: int | None = None  # The label that holds a sample_weight. What it gives no weight is left out.

    @property
    def width(self) -> int:
        return _KINDS[self.kind][0]

    @property
    def sent_width(self) -> int:
        """For a loss, a worker sends the total and the size of each array. The driver knows what they come to."""
        return 2 * len(self.pairs) if self.kind == "loss" else self.width

    def value(self, sums: Sums) -> float:
        return float(_KINDS[self.kind][2](*sums)) if sums[-1] else math.nan


@dataclass(frozen=True)
class Meter:
    """What workers compute for a metric. With `wants_outputs`, some part of it runs on the driver."""

    measures: tuple[Measure, ...]
    labels: int
    wants_outputs: bool
    reading: Reading

    def labels_of(self, batch: Batch) -> list[np.ndarray]:
        arrays = batch.arrays[len(batch.arrays) - self.labels :]
        return [array.toarray() if is_sparse(array) else array for array in arrays]

    def sums(self, batch: Batch, outcome: Outcome) -> tuple[float, ...]:
        labels = [*self.labels_of(batch), *outcome.computed_labels]
        sums: list[float] = []
        for measure in self.measures:
            if measure.kind == "loss":
                for part, output in measure.pairs:
                    values = outcome.losses[part] if output is None else outcome.outputs[output]
                    sums += [float(values.sum(dtype=np.float64)), float(values.size)]
                continue
            width, add, _ = _KINDS[measure.kind]
            totals = [0.0] * width
            for label, output in measure.pairs:
                assert output is not None
                is_used = None if measure.mask is None else used_labels(labels[label], labels[measure.mask])
                masked = labels[label] if is_used is None else np.where(is_used, labels[label], np.nan)
                totals = [
                    total + float(term) for total, term in zip(totals, add(measure, masked, outcome.outputs[output]))
                ]
            sums += totals
        return tuple(sums)


def _by_class(measure: Measure, label: np.ndarray, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Class numbers, and a row of scores for each, less the ignored ones."""
    if measure.axis is None:
        scores = output.reshape(len(output), -1)
    else:
        last = measure.axis in (-1, output.ndim - 1)
        scores = (output if last else np.moveaxis(output, measure.axis, -1)).reshape(-1, output.shape[measure.axis])
    classes = label.reshape(-1)
    if len(classes) == scores.size and scores.shape[1] > 1:  # The labels are probabilities.
        classes = classes.reshape(scores.shape).argmax(1)
    if len(classes) != len(scores):
        raise ValueError(
            f"metric {measure.name!r} got labels of shape {label.shape} for outputs of shape {output.shape}"
        )
    if measure.ignored is not None or measure.mask is not None:
        kept = (classes != measure.ignored) & ~np.isnan(classes)
        classes = classes[kept]
        scores = scores[kept]
    return classes.astype(np.intp), scores


def _hits(measure: Measure, label: np.ndarray, output: np.ndarray) -> Sums:
    if measure.kind == "accuracy" and label.shape == output.shape:  # As in MXNet, the output is the class itself.
        label, output = _paired(label, output)
        return np.count_nonzero(label.astype(np.int32) == output.astype(np.int32)), label.size
    classes, scores = _by_class(measure, label, output)
    if measure.kind != "top_k":
        return np.count_nonzero(scores.argmax(1) == classes), len(classes)
    k = min(int(measure.option), scores.shape[1])
    return np.count_nonzero(np.argpartition(scores, -k)[:, -k:] == classes[:, None]), len(classes)


def _surprise(measure: Measure, label: np.ndarray, output: np.ndarray) -> Sums:
    classes, scores = _by_class(measure, label, output)
    picked = scores[np.arange(len(classes)), classes].astype(np.float64)
    if measure.logits:
        top = scores.max(1, keepdims=True)
        return (np.log(np.exp(scores - top).sum(1, dtype=np.float64)) + top[:, 0] - picked).sum(), len(classes)
    floored = np.maximum(picked, 1e-10) if measure.kind == "perplexity" else picked + measure.option
    return -np.log(floored).sum(), len(classes)


def _paired(label: np.ndarray, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    label = label.astype(np.float64)
    output = output.astype(np.float64)
    if label.size != output.size:
        label, output = np.broadcast_arrays(label.reshape(len(label), -1), output.reshape(len(output), -1))
    label = label.reshape(-1)
    output = output.reshape(-1)
    is_masked = np.isnan(label)
    return (label[~is_masked], output[~is_masked]) if is_masked.any() else (label, output)


def _binary(measure: Measure, label: np.ndarray, output: np.ndarray) -> Sums:
    label, output = _paired(label, output)
    if measure.kind == "binary_accuracy":
        return np.count_nonzero((output > (0 if measure.logits else 0.5)) == (label > 0.5)), len(label)
    if measure.logits:
        return (np.logaddexp(0, output) - label * output).sum(), len(label)
    return -(label * np.log(output + 1e-12) + (1 - label) * np.log(1 - output + 1e-12)).sum(), len(label)


def _errors(measure: Measure, label: np.ndarray, output: np.ndarray) -> Sums:
    errors = np.subtract(*_paired(label, output))
    return (np.abs(errors) if measure.kind == "mae" else np.square(errors)).sum(), len(errors)


def _confusion(measure: Measure, label: np.ndarray, output: np.ndarray) -> Sums:
    classes, scores = _by_class(measure, label, output)
    if classes.max(initial=0) > 1:
        raise ValueError(f"metric {measure.name!r} is for two classes, but there is a label {classes.max()}")
    said = scores.argmax(1) == 1
    is_so = classes == 1
    return (said & is_so).sum(), (said & ~is_so).sum(), (~said & is_so).sum(), len(classes)


def _mcc(tp: float, fp: float, fn: float, count: float) -> float:
    tn = count - tp - fp - fn
    return (tp * tn - fp * fn) / math.sqrt(math.prod(each for each in (tp + fp, tp + fn, tn + fp, tn + fn) if each))


def _moments(measure: Measure, label: np.ndarray, output: np.ndarray) -> Sums:
    x, y = _paired(label, output)
    return x.sum(), y.sum(), (x * x).sum(), (y * y).sum(), (x * y).sum(), len(x)


def _pearson(x: float, y: float, xx: float, yy: float, xy: float, count: float) -> float:
    spread = (xx - x * x / count) * (yy - y * y / count)
    return (xy - x * y / count) / math.sqrt(spread) if spread > 0 else math.nan


def higher_is_better(measure: Measure) -> bool:
    return _KINDS[measure.kind][1] in (_hits, _confusion, _moments) or measure.kind == "binary_accuracy"


def _mean(total: float, count: float) -> float:
    return total / count


# The number of sums, how to get them, and the figure that they make. The last sum is always a count.
_KINDS: dict[str, tuple[int, Callable[[Measure, Any, Any], Sums], Callable[..., float]]] = {
    "accuracy": (2, _hits, _mean),
    "class_accuracy": (2, _hits, _mean),
    "top_k": (2, _hits, _mean),
    "cross_entropy": (2, _surprise, _mean),
    "perplexity": (2, _surprise, lambda total, count: math.exp(min(total / count, 700))),
    "binary_accuracy": (2, _binary, _mean),
    "binary_cross_entropy": (2, _binary, _mean),
    "mae": (2, _errors, _mean),
    "mse": (2, _errors, _mean),
    "rmse": (2, _errors, lambda total, count: math.sqrt(total / count)),
    "f1": (4, _confusion, lambda tp, fp, fn, count: 2 * tp / (2 * tp + fp + fn) if tp else 0.0),
    "mcc": (4, _confusion, _mcc),
    "pearson": (6, _moments, _pearson),
    "loss": (2, lambda *_: (), _mean),  # See Meter.sums.
}
