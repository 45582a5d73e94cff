"""A metric of the user's own. It runs on the driver, and is given each batch whole, as on one device."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.numpy_mode import NumpyMode

Figures = list[tuple[str, float]]
_DETECTIONS = ["pred_bboxes", "pred_labels", "pred_scores"]


class OwnMetric:
    """A user's metric, which runs on the driver.

    `total` covers the epoch. `window` is the user's object, which a callback may reset.
    """

    def __init__(self, metric: Any, outputs: list[int], labels: list[int], mode: NumpyMode, *, copy: bool) -> None:
        """With `copy`, the user's object is left alone."""
        self.name = metric.name
        self.outputs = outputs
        self.labels = labels
        self.total = shipping.duplicate(metric)
        self.window = self.total if copy else metric
        self.total.reset()
        self.window.reset()
        self._mode = mode
        self._takes_detections = list(inspect.signature(metric.update).parameters)[:3] == _DETECTIONS
        self._is_plain_mean = type(metric).get is mx.metric.EvalMetric.get
        self._for_one_step: Any = None
        self._has_seen_rows = False
        self._step_start = (0.0, 0)
        self._step_labels: Sequence[np.ndarray] = ()
        self._step_outputs: Sequence[np.ndarray] = ()

    def add(self, labels: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Counts one batch."""
        self._step_start = (self.total.sum_metric, self.total.num_inst) if self._is_plain_mean else (0.0, 0)
        self._step_labels = labels
        self._step_outputs = outputs
        self._has_seen_rows = True
        self._update(self.total)
        if self.window is not self.total:
            self._update(self.window)

    def _update(self, metric: Any) -> None:
        with self._mode.active():
            labels = [self._mode.convert(mx.nd.array(array)) for array in self._step_labels]
            outputs = [self._mode.convert(to_ndarray(array)) for array in self._step_outputs]
            if self._takes_detections:
                metric.update(*_as_detections(labels[0], *outputs))
            else:
                metric.update(labels, outputs)

    def figures(self, metric: Any) -> Figures:
        """None before the first batch, if the metric cannot say even their names then, as GluonCV's mAP cannot."""
        try:
            return _named_values(metric)
        except Exception:
            if self._has_seen_rows and metric is self.total:
                raise
            return []

    def step_figures(self) -> Figures:
        if self._is_plain_mean and self.total.num_inst > self._step_start[1]:
            added = self.total.sum_metric - self._step_start[0]
            return [(self.name, _as_float(added / (self.total.num_inst - self._step_start[1])))]
        self._for_one_step = self._for_one_step or shipping.duplicate(self.total)
        self._for_one_step.reset()
        self._update(self._for_one_step)
        return self.figures(self._for_one_step)

    def clear(self) -> None:
        self.total.reset()
        self._has_seen_rows = False


def _as_detections(truth: Any, ids: Any, scores: Any, boxes: Any) -> tuple[Any, ...]:
    """GluonCV's detectors and labels, as its detection metrics take them. A label is a box, a class and a flag."""
    is_difficult = truth[:, :, 5:6] if truth.shape[-1] > 5 else None
    return boxes, ids, scores, truth[:, :, :4], truth[:, :, 4:5], is_difficult


def _named_values(metric: Any) -> Figures:
    pairs = metric.get_name_value()
    if len(pairs) == 1 and not isinstance(pairs[0][0], str):  # GluonCV's SegmentationMetric gives two bare values.
        names = [name.strip() for name in metric.name.split("&")]
        pairs = list(zip(names if len(names) == 2 else [metric.name] * 2, pairs[0]))
    return [(name, _as_float(value)) for name, value in pairs]


def _as_float(value: Any) -> float:
    if isinstance(value, mx.nd.NDArray):
        return float(value.asnumpy().item())
    return math.nan if value is None else float(value)
