"""Ready-made `callbacks` for `fit`.

Any function of one event is a callback. An object may also have `begin(trainer)`, which is called before the first
event, and `state_dict()` with `load_state_dict(state)`, whose JSON is kept in checkpoints.
"""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymx import events
from raymx.errors import InputError, import_extra
from raymx.report.timeline import Tracks
from raymx.settings import check_choice, check_count

if TYPE_CHECKING:
    from raymx.trainer import Trainer

__all__ = ["EarlyStopping", "RayMetrics", "ReduceOnPlateau", "TensorBoard", "Timeline"]


class _Patience:
    """Counts the epochs since a figure last improved by more than `min_delta`."""

    def __init__(self, watches: str, patience: int, min_delta: float, mode: str) -> None:
        check_count("patience", patience)
        check_choice("mode", mode, ["auto", "min", "max"])
        self.watches = watches
        self.patience = patience
        self.min_delta = min_delta
        self._mode = mode
        self._sign = 1 if events.higher_is_better(watches, mode) else -1
        self.best: float | None = None
        self.waited = 0
        self._trainer: Trainer | None = None

    def begin(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.best = None
        self.waited = 0

    def use_direction(self, higher_is_better: bool) -> None:
        """`fit` calls this where the metric itself says which way is better."""
        if self._mode == "auto":
            self._sign = 1 if higher_is_better else -1

    def _has_run_out(self, event: events.Event) -> bool:
        if isinstance(event, events.EpochDone) and self.watches in event.metrics:
            value = event.metrics[self.watches]
            improved = not math.isnan(value) and (
                self.best is None or self._sign * (value - self.best) > self.min_delta
            )
            if improved:
                self.best = value
                self.waited = 0
            else:
                self.waited += 1
        return self.waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self.waited = state["waited"]


class EarlyStopping(_Patience):
    """Stops the run when a figure no longer improves.

    Args:
        watches: A figure of the history, such as `"val-accuracy"`.
        patience: The epochs to wait for an improvement.
        min_delta: The least change that counts as one.
        mode: As in `Checkpoints`.
    """

    def __init__(self, watches: str, *, patience: int = 3, min_delta: float = 0.0, mode: str = "auto") -> None:
        super().__init__(watches, patience, min_delta, mode)

    @property
    def stop_cause(self) -> str:
        """What the run's FitEnded event and its report say."""
        return f"early stopping, since {self.watches} has not improved for {self.waited} epoch(s)"

    def __call__(self, event: events.Event) -> bool:
        return not self._has_run_out(event)


class ReduceOnPlateau(_Patience):
    """Lowers the learning rate when a figure no longer improves.

    Args:
        watches, patience, min_delta, mode: As in `EarlyStopping`.
        factor: What the rate is multiplied by.
        min_lr: The lowest rate.
    """

    def __init__(
        self,
        watches: str,
        *,
        factor: float = 0.1,
        patience: int = 2,
        min_delta: float = 0.0,
        min_lr: float = 0.0,
        mode: str = "auto",
    ) -> None:
        super().__init__(watches, patience, min_delta, mode)
        if not 0 < factor < 1:
            raise InputError(f"factor must lie between 0 and 1, not {factor!r}")
        self.factor = factor
        self.min_lr = min_lr

    def __call__(self, event: events.Event) -> None:
        if self._has_run_out(event):
            assert self._trainer
            rate = self._trainer.learning_rate
            self._trainer.learning_rate = min(rate, max(self.min_lr, rate * self.factor))
            self.waited = 0


class TensorBoard:
    """Writes each epoch's figures for TensorBoard. It needs the `tensorboard` extra.

    Args:
        log_dir: The folder.
        every_steps: How often to write the learning rate, the speed and the number of workers too.
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, every_steps: int = 50) -> None:
        check_count("every_steps", every_steps)
        self._library = import_extra("tensorboardX", "tensorboard")
        self._log_dir = os.fspath(log_dir)
        self._every_steps = every_steps
        self._writer: Any = None

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.FitStarted):  # What a dead run logged past its checkpoint is dropped.
            self._writer = self._library.SummaryWriter(self._log_dir, purge_step=event.step + 1 if event.step else None)
        elif self._writer and isinstance(event, events.FitEnded):
            self._writer.close()
            self._writer = None
        elif isinstance(event, events.EpochDone) or (
            isinstance(event, events.StepDone) and event.step % self._every_steps == 0
        ):
            for name, value in _figures(event).items():
                self._writer.add_scalar(name.replace("train-", "train/").replace("val-", "val/"), value, event.step)


def _figures(event: events.StepDone | events.EpochDone) -> dict[str, float]:
    if isinstance(event, events.EpochDone):
        return event.metrics
    return {
        "learning_rate": event.learning_rate,
        "rows_per_second": event.rows / event.seconds,
        "workers": event.workers,
    }


class RayMetrics:
    """Sets gauges named `raymx_*`, which a Ray cluster serves to Prometheus.

    Args:
        run: The gauges' tag.
        every_s: How often they are set.
    """

    def __init__(self, run: str = "default", *, every_s: float = 1.0) -> None:
        from raymx.cluster.gauges import Gauges

        self._gauges = Gauges(run)
        self._every_s = every_s
        self._set_at = 0.0
        self._lost = 0

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.MemberLost):
            self._lost += 1
        elif isinstance(event, events.EpochDone):
            self._gauges.set({"epoch": event.epoch, **event.metrics})
        elif isinstance(event, events.StepDone) and event.time - self._set_at >= self._every_s:
            self._set_at = event.time
            self._gauges.set({"step": event.step, "members_lost": self._lost, **_figures(event)})


class Timeline:
    """Writes a trace for Perfetto, with a track for each worker and server.

    Args:
        path: The file.
        profile_steps: The steps, counted from 1, in which each of MXNet's operators is shown.
        most_steps: Later steps are left out.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, profile_steps: Iterable[int] = (), most_steps: int = 10_000
    ) -> None:
        self.profile_steps = frozenset(profile_steps)
        self._path = Path(path)
        self._most_steps = most_steps
        self._tracks = Tracks()
        self._steps = 0

    def begin(self, trainer: "Trainer") -> None:
        self._tracks = Tracks()
        self._steps = 0
        self._write()

    def __call__(self, event: events.Event) -> None:
        self._steps += isinstance(event, events.StepDone)
        if (
            not isinstance(event, events.StepDone)
            or self._steps <= self._most_steps
            or event.step in self.profile_steps
        ):
            self._tracks.add(event)
        if isinstance(event, events.FitEnded):
            self._write()

    def _write(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps({"traceEvents": self._tracks.trace}))
        except OSError as error:
            raise InputError(f"cannot write the timeline to {self._path}: {error.strerror}") from error
