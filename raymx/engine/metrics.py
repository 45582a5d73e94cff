"""The driver's side of a metric: turning MXNet's into sums, and keeping the totals."""

import operator
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.batch import Batch
from raymx.engine import nesting
from raymx.engine.arrays import to_ndarray
from raymx.engine.measures import Measure, Meter
from raymx.engine.program import Outcome, Program, Target
from raymx.errors import InputError, gist, suggest

_metric = mx.metric
_SUMMED = {
    _metric.Accuracy: "accuracy",
    _metric.TopKAccuracy: "top_k",
    _metric.CrossEntropy: "cross_entropy",
    _metric.NegativeLogLikelihood: "cross_entropy",
    _metric.Perplexity: "perplexity",
    _metric.MAE: "mae",
    _metric.MSE: "mse",
    _metric.RMSE: "rmse",
    _metric.F1: "f1",
    _metric.MCC: "mcc",
    _metric.PearsonCorrelation: "pearson",
    _metric.Loss: "loss",
    _metric.Torch: "loss",
    _metric.Caffe: "loss",
}
_DEFAULTS = {
    "classes": {"accuracy": "class_accuracy", "cross-entropy": "cross_entropy"},
    "margins": {"accuracy": "class_accuracy"},
    "binary": {"accuracy": "binary_accuracy", "cross-entropy": "binary_cross_entropy"},
    "regression": {"rmse": "rmse"},
    "loss": {"loss": "loss"},
}
_ALIASES = {"cross-entropy": "ce", "cross_entropy": "ce", "nll-loss": "nll_loss"}


class Seen(NamedTuple):
    """The labels and outputs of some rows, for the metrics that run on the driver."""

    labels: list[np.ndarray]
    outputs: list[np.ndarray]
    axes: Sequence[int]  # Of the labels; the first input's if there is no label.
    rows: int

    @classmethod
    def of(cls, batch: Batch, outcome: Outcome, meter: Meter | None) -> "Seen":
        labels = meter.labels_of(batch) if meter else []
        return cls(labels, outcome.outputs, batch.axes[len(batch.axes) - len(labels) :] or batch.axes, batch.rows)


def join_rows(arrays: Sequence[np.ndarray], rows: Sequence[int], axis: int) -> np.ndarray:
    """The outputs of several slices as one batch's. Time-major outputs may have had time and rows flattened."""
    if axis and all(array.ndim > axis and array.shape[axis] == count for array, count in zip(arrays, rows)):
        return np.concatenate(arrays, axis)
    if axis and all(len(array) % count == 0 for array, count in zip(arrays, rows)):
        steps = [array.reshape(-1, count, *array.shape[1:]) for array, count in zip(arrays, rows)]
        return np.concatenate(steps, 1).reshape(-1, *arrays[0].shape[1:])
    return np.concatenate(arrays)


def create(metric: Any) -> Any:
    """An MXNet metric from whatever `mx.metric.create` takes."""
    if isinstance(metric, list | tuple):
        return _metric.CompositeEvalMetric([create(each) for each in metric])
    if isinstance(metric, _metric.EvalMetric):
        return metric
    known = mx.registry.get_registry(_metric.EvalMetric)
    if isinstance(metric, str):
        metric = _ALIASES.get(metric.lower(), metric.lower())
        if metric not in known:
            raise InputError(f"unknown metric {metric!r}. {suggest(metric, known)}")
        if metric == "perplexity":
            return _metric.Perplexity(None)
    try:
        return _metric.create(metric)
    except (AssertionError, TypeError) as error:
        raise InputError(f"cannot make a metric of {metric!r}: {gist(error)} Pass an mx.metric instance.") from error


def _leaves(metric: Any, outputs: Any = None, labels: Any = None) -> Iterator[tuple[Any, Any, Any]]:
    """Each simple metric, with the names of the outputs and labels that it is for; None for all."""
    outputs, labels = metric.output_names or outputs, metric.label_names or labels
    if type(metric) is _metric.CompositeEvalMetric:
        for child in metric.metrics:
            yield from _leaves(child, outputs, labels)
    else:
        yield metric, outputs, labels


def _places(metric: Any, wanted: Sequence[str] | None, names: list[str]) -> list[int]:
    for name in wanted or ():
        if name not in names:
            raise InputError(
                f"metric {metric.name!r} asks for {name!r}, which the network lacks. {suggest(name, names)}"
            )
    return [names.index(name) for name in wanted or names]


def _default_measures(targets: Sequence[Target]) -> list[Measure]:
    return [
        Measure(
            f"{target.name}-{name}" if len(targets) > 1 else name,
            kind,
            ((target.label, target.output),),
            target.axis,
            target.logits,
            target.ignored,
            float(target.summed) if kind == "loss" else 1e-12,
        )
        for target in targets
        for name, kind in _DEFAULTS[target.task].items()
    ]


def _measure(metric: Any, outputs: list[int], labels: list[int], program: Program) -> Measure:
    kind, target = _SUMMED[type(metric)], program.targets[0]
    if kind == "loss":
        own = (program.loss is not None or program.is_gluon) and metric.output_names is None
        pairs = ((0, None),) if own else tuple((0, output) for output in outputs)
        return Measure(metric.name, kind, pairs, option=float(target.summed))
    if len(outputs) != len(labels):
        raise InputError(
            f"metric {metric.name!r} pairs labels with outputs, but there are {len(labels)} and {len(outputs)}. "
            f"Give it output_names, of {program.output_names}, and label_names."
        )
    option = getattr(metric, "top_k", getattr(metric, "eps", 0))
    axis, ignored = getattr(metric, "axis", -1), getattr(metric, "ignore_label", None)
    return Measure(metric.name, kind, tuple(zip(labels, outputs)), axis, target.logits, ignored, option)


class _OnDriver:
    """A metric of the user's own. It is given each batch whole, as on one device."""

    def __init__(self, metric: Any, outputs: list[int], labels: list[int]) -> None:
        self.outputs, self.labels = outputs, labels
        self.total, self.window = deepcopy(metric), metric
        self.total.reset()
        self.window.reset()


class Tally(mx.metric.EvalMetric):
    """The running figures of an epoch or an evaluation.

    Callbacks get it as `eval_metric`. They may reset it, as Speedometer does, without touching `totals()`.
    """

    def __init__(self, metric: Any, program: Program, *, copy: bool = False) -> None:
        """Without `copy`, a metric of the user's own is itself kept up to date."""
        metric = deepcopy(metric) if copy else metric
        self._parts: list[Measure | _OnDriver] = [*_default_measures(program.targets)] if metric is None else []
        label_names = [each.name for each in program.labels]
        for leaf, wanted_outputs, wanted_labels in _leaves(create(metric)) if metric is not None else ():
            outputs, labels = (
                _places(leaf, wanted_outputs, program.output_names),
                _places(leaf, wanted_labels, label_names),
            )
            if program.is_gluon and program.loss is None and wanted_outputs is None:
                outputs = outputs[1:] or outputs  # The first is the loss.
            summed = type(leaf) in _SUMMED
            self._parts.append(_measure(leaf, outputs, labels, program) if summed else _OnDriver(leaf, outputs, labels))
        measures = tuple(part for part in self._parts if isinstance(part, Measure))
        self._own = [part for part in self._parts if isinstance(part, _OnDriver)]
        self.meter = Meter(measures, len(label_names), bool(self._own))
        self._total = np.zeros(sum(measure.width for measure in measures))
        super().__init__("composite", has_global_stats=True)

    def add(self, sums: Sequence[Sequence[float]], seen: Sequence[Seen]) -> None:
        """Count one batch, given its slices in order."""
        total = self._total.tolist()
        for each in sums:
            total = list(map(operator.add, total, each))
        self._total[:] = total
        if self._own:
            rows, axes = [each.rows for each in seen], seen[0].axes
            labels = [np.concatenate(arrays, axis) for arrays, axis in zip(zip(*(each.labels for each in seen)), axes)]
            outputs = [join_rows(arrays, rows, axes[0]) for arrays in zip(*(each.outputs for each in seen))]
            for part in self._own:
                for metric in (part.total, part.window):
                    metric.update(
                        [mx.nd.array(labels[at]) for at in part.labels],
                        [to_ndarray(outputs[at]) for at in part.outputs],
                    )

    def clear(self) -> None:
        self._total[:] = 0
        for part in self._own:
            part.total.reset()
        self.reset()

    def reset(self) -> None:
        self._before_window = self._total.copy()
        for part in self._own:
            part.window.reset()

    reset_local = reset

    def _figures(self, sums: np.ndarray, which: str) -> tuple[list[str], list[float]]:
        figures, at = [], 0
        for part in self._parts:
            if isinstance(part, Measure):
                figures.append((part.name, part.value(sums[at : at + part.width].tolist())))
                at += part.width
            else:
                figures += [(name, float(value)) for name, value in getattr(part, which).get_name_value()]
        names = [name for name, _ in figures]
        names = [name + f"-{names[:at].count(name) + 1}" * (name in names[:at]) for at, name in enumerate(names)]
        return names, [value for _, value in figures]

    def _as_mxnet_does(self, names: list[str], values: list[float]) -> tuple[Any, Any]:
        return (names[0], values[0]) if len(names) == 1 else (names, values)

    def get(self) -> tuple[Any, Any]:
        return self._as_mxnet_does(*self._figures(self._total - self._before_window, "window"))

    def get_global(self) -> tuple[Any, Any]:
        return self._as_mxnet_does(*self._figures(self._total, "total"))

    def totals(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: value for name, value in zip(*self._figures(self._total, "total"))}

    def save(self) -> tuple[Any, list[np.ndarray]]:
        names = [part.name if isinstance(part, Measure) else part.total.name for part in self._parts]
        return nesting.flatten((names, self._total.tolist(), [part.total for part in self._own]))

    def restore(self, form: Any, leaves: Sequence[np.ndarray]) -> bool:
        """Take up saved sums, if they are of the same metrics."""
        if form["tuple"][0] != self.save()[0]["tuple"][0]:
            return False
        self._total[:] = nesting.rebuild(form, leaves, ([], [], [part.total for part in self._own]))[1]
        return True
