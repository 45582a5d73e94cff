"""A live progress bar, for terminals only."""

import sys
import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from raymx import events

_REFRESH_S = 0.2


def is_terminal() -> bool:
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty() and "ipykernel" not in sys.modules


class ProgressBar:
    """A progress bar.

    It is drawn from the training loop, not by a thread that would take the GIL from the coordinator.
    """

    def __init__(self, figures: Callable[[], dict[str, float]]) -> None:
        self._figures = figures
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=14),
            TaskProgressColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[details]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=None, details="")
        self._drawn_at = 0.0
        self._rows = 0
        self._per_epoch = 0
        self._epochs = 0
        self._nbatch = 0

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.FitStarted):
            self._per_epoch = event.steps_per_epoch or 0
            self._epochs = event.num_epoch
            self._drawn_at = time.monotonic()
            self._bar.start()
        elif isinstance(event, events.EpochDone):
            self._per_epoch = self._nbatch + 1  # An iterator's length shows at the end of its first pass.
        elif isinstance(event, events.StepDone):
            self._rows = self._rows + event.rows
            self._nbatch = event.nbatch
            if (now := time.monotonic()) - self._drawn_at >= _REFRESH_S or event.nbatch == 0:
                self._draw(event, self._rows / (now - self._drawn_at))
                self._drawn_at = now
                self._rows = 0

    def _draw(self, step: events.StepDone, rows_per_s: float) -> None:
        figures = "  ".join(f"{name} {value:.4g}" for name, value in self._figures().items())
        self._bar.update(
            self._task,
            description=f"epoch {step.epoch}" if self._epochs else f"step {step.step}",
            total=self._per_epoch * self._epochs or None,
            completed=self._per_epoch * step.epoch + step.nbatch + 1,
            details=f"{rows_per_s:,.0f} rows/s  {step.workers} worker(s)  {figures}",
            refresh=True,
        )

    def close(self) -> None:
        self._bar.stop()
