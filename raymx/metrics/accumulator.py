"""The driver's side of a metric: turning MXNet's into sums, and keeping the totals."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.batch import Batch
from raymx.errors import InputError, gist, suggest
from raymx.metrics.measures import Measure, Meter, higher_is_better
from raymx.metrics.own_metrics import Figures, OwnMetric
from raymx.network.outputs import factors_of, join
from raymx.network.program import Outcome, Program, Reading, Target
from raymx.plan.split import Split
from raymx.protocol import RowRule
from raymx.splitting.reductions import Reduction, Reductions, find_reductions
from raymx.state import nesting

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
_WHOLE = Split.whole()


class Seen(NamedTuple):
    """The labels and outputs of some rows, for the metrics that run on the driver."""

    labels: list[np.ndarray]
    outputs: list[np.ndarray]
    axes: Sequence[int]  # Of the labels' rows.
    rows: int

    @classmethod
    def of(cls, batch: Batch, outcome: Outcome, meter: Meter | None) -> "Seen":
        labels = meter.labels_of(batch) if meter else []
        return cls(labels, outcome.outputs, batch.axes[len(batch.axes) - len(labels) :], batch.rows)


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
    outputs = metric.output_names or outputs
    labels = metric.label_names or labels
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


def _default_measures(program: Program) -> list[Measure]:
    parts = program.parts
    if program.targets[0].output is None:
        reported = [place for place in range(len(parts.names)) if (place,) != parts.trained]
        each_part = [Measure(f"loss-{parts.names[place]}", "loss", ((place, None),)) for place in reported]
        return [_trained_loss("loss", program), *each_part]
    return [
        Measure(f"{target.name}-{name}" if len(program.targets) > 1 else name, kind, *_how_to_read(target))
        for target in program.targets
        for name, kind in ({"loss": target.error} if target.error else _DEFAULTS[target.task]).items()
    ]


def _how_to_read(target: Target) -> tuple[Any, ...]:
    return ((target.label, target.output),), target.axis, target.logits, target.ignored, 1e-12, target.mask


def _trained_loss(name: str, program: Program) -> Measure:
    return Measure(name, "loss", tuple((place, None) for place in program.parts.trained))


def _measure(metric: Any, outputs: list[int], labels: list[int], program: Program) -> Measure:
    kind = _SUMMED[type(metric)]
    target = program.targets[0]
    if kind == "loss" and program.has_loss_function and metric.output_names is None:
        return _trained_loss(metric.name, program)
    if kind == "loss":
        return Measure(metric.name, kind, tuple((0, output) for output in outputs))
    labels = [label for label in labels if label != target.mask] or [
        each.label for each in program.targets if each.error
    ]
    if len(outputs) != len(labels):
        raise InputError(
            f"metric {metric.name!r} pairs labels with outputs, but there are {len(labels)} and {len(outputs)}. "
            f"Give it output_names, of {program.output_names}, and label_names."
        )
    option = getattr(metric, "top_k", getattr(metric, "eps", 0))
    axis = getattr(metric, "axis", -1)
    ignored = getattr(metric, "ignore_label", None)
    return Measure(metric.name, kind, tuple(zip(labels, outputs)), axis, target.logits, ignored, option, target.mask)


def _parts_of(metric: Any, program: Program, *, copy: bool) -> Iterator[Measure | OwnMetric]:
    label_names = [each.name for each in program.labels]
    for leaf, wanted_outputs, wanted_labels in _leaves(create(metric)):
        outputs = _places(leaf, wanted_outputs, program.output_names)
        labels = _places(leaf, wanted_labels, label_names)
        if program.puts_loss_first and wanted_outputs is None:
            outputs = outputs[1:] or outputs
        if type(leaf) in _SUMMED:
            yield _measure(leaf, outputs, labels, program)
        else:
            yield OwnMetric(leaf, outputs, labels, program.mode, copy=copy)


def _rule(rules: Sequence[RowRule], place: int) -> RowRule:
    """There are none where one pass has had all the rows."""
    return rules[place] if rules else RowRule()


class MetricAccumulator(mx.metric.EvalMetric):
    """The running figures of an epoch or an evaluation.

    Callbacks get it as `eval_metric`. They may reset it, as Speedometer does, without touching `totals()`.
    """

    def __init__(self, metric: Any, program: Program, *, copy: bool = False, is_training: bool = False) -> None:
        """Without `copy`, a metric of the user's own is itself kept up to date."""
        self._parts = [*(_default_measures(program) if metric is None else _parts_of(metric, program, copy=copy))]
        self._measures = tuple(part for part in self._parts if isinstance(part, Measure))
        self._own = [part for part in self._parts if isinstance(part, OwnMetric)]
        self._has_losses = any(measure.kind == "loss" for measure in self._measures)
        self._total = np.zeros(sum(measure.width for measure in self._measures))
        self._before_window = self._total.copy()
        self._last_step = self._total.tolist()
        self._reductions = Reductions()
        if self._has_losses and not program.no_loss:
            self._reductions = find_reductions(
                program, is_training=is_training or getattr(program, "answers_differently", False)
            )
        self.meter = Meter(self._measures, len(program.labels), bool(self._own), self._reading(metric, program))
        super().__init__("composite", has_global_stats=True)

    def _reading(self, metric: Any, program: Program) -> Reading:
        if metric is not None and all(output is not None for each in self._measures for _, output in each.pairs):
            return "outputs"
        if program.no_loss:
            raise InputError(f"these data have no loss to report: {program.no_loss}. Pass a metric that suits them.")
        return "as_trained" if metric is None else "losses"

    def add(
        self, sums: Sequence[Sequence[float]], seen: Sequence[Seen], rows: Sequence[int], split: Split = _WHOLE
    ) -> None:
        """Count one batch, given in order the slices that have each computed a loss, and their `rows`."""
        counted = self._with_losses_counted(sums, rows, split) if self._has_losses else sums
        step = list(map(sum, zip(*counted)))
        self._last_step = step
        self._total += step
        for part in self._own:
            labels = [np.concatenate([each.labels[at] for each in seen], seen[0].axes[at]) for at in part.labels]
            outputs = [join(_rule(split.outputs, at), [each.outputs[at] for each in seen], rows) for at in part.outputs]
            part.add(labels, outputs)

    def _with_losses_counted(
        self, sums: Sequence[Sequence[float]], rows: Sequence[int], split: Split
    ) -> list[list[float]]:
        """The batch's sums as one list, in which each loss has become a total and a count."""
        step: list[float] = []
        at = 0
        for measure in self._measures:
            sent = [each[at : at + measure.sent_width] for each in sums]
            step += self._count_loss(measure, sent, rows, split) if measure.kind == "loss" else map(sum, zip(*sent))
            at += measure.sent_width
        return [step]

    def _count_loss(
        self, measure: Measure, sent: Sequence[Sequence[float]], slice_rows: Sequence[int], split: Split
    ) -> list[float]:
        """A loss is reported for each of its values, or for each row if it is a single sum or mean."""
        rows = sum(slice_rows)
        terms = []
        for pair, (part, output) in enumerate(measure.pairs):
            rule = _rule(split.losses, part) if output is None else _rule(split.outputs, output)
            known = self._reductions.parts if output is None else self._reductions.outputs
            reduction = known[part if output is None else output] if known else Reduction()
            total = sum(factor * each[2 * pair] for factor, each in zip(factors_of(rule, slice_rows), sent))
            size = sum(each[2 * pair + 1] for each in (sent if rule.kind == "rows" else sent[:1]))
            if reduction.has_rows or not size:
                terms.append((total, max(size, rows)))
            else:
                terms.append((total / size * (1 if reduction.is_sum else rows), rows))
        if len(terms) > 1 and measure.pairs[0][1] is None:  # The parts of one loss add up.
            return [sum(total / count for total, count in terms) * rows, rows]
        return [sum(column) for column in zip(*terms)]

    def clear(self) -> None:
        self._total[:] = 0
        for part in self._own:
            part.clear()
        self.reset()

    def reset(self) -> None:
        self._before_window = self._total.copy()
        for part in self._own:
            part.window.reset()

    reset_local = reset

    def _figures(self, sums: Sequence[float], own: Callable[[OwnMetric], Figures]) -> dict[str, float]:
        """A name that comes again gets a number."""
        figures: dict[str, float] = {}
        names: list[str] = []
        at = 0
        for part in self._parts:
            if isinstance(part, Measure):
                pairs = [(part.name, part.value(sums[at : at + part.width]))]
                at += part.width
            else:
                pairs = own(part)
            for name, value in pairs:
                names.append(name)
                figures[f"{name}-{names.count(name)}" if name in figures else name] = value
        return figures

    @staticmethod
    def _as_mxnet_does(figures: dict[str, float]) -> tuple[Any, Any]:
        return next(iter(figures.items())) if len(figures) == 1 else (list(figures), list(figures.values()))

    def get(self) -> tuple[Any, Any]:
        window = (self._total - self._before_window).tolist()
        return self._as_mxnet_does(self._figures(window, lambda part: part.figures(part.window)))

    def get_global(self) -> tuple[Any, Any]:
        return self._as_mxnet_does(self.totals())

    def totals(self, prefix: str = "") -> dict[str, float]:
        figures = self._figures(self._total.tolist(), lambda part: part.figures(part.total))
        return {prefix + name: value for name, value in figures.items()}

    def step_figures(self) -> dict[str, float]:
        """Those of the batch that was added last."""
        return self._figures(self._last_step, OwnMetric.step_figures)

    @property
    def knows_its_names(self) -> bool:
        return all(part.figures(part.total) for part in self._own)

    def directions(self, prefix: str) -> dict[str, bool]:
        """Whether higher is better, for the figures of MXNet's own metrics."""
        return {prefix + measure.name: higher_is_better(measure) for measure in reversed(self._measures)}

    def save(self) -> tuple[Any, list[np.ndarray]]:
        names = [part.name for part in self._parts]
        return nesting.flatten((names, self._total.tolist(), [part.total for part in self._own]))

    def restore(self, form: Any, leaves: Sequence[np.ndarray]) -> bool:
        """Take up saved sums, if they are of the same metrics."""
        if form["tuple"][0] != self.save()[0]["tuple"][0]:
            return False
        self._total[:] = nesting.rebuild(form, leaves, ([], [], [part.total for part in self._own]))[1]
        return True
