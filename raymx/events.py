"""What a run tells its `callbacks`. `str(event)` is the event's log line."""

import math
import re
import time
from dataclasses import dataclass, field
from typing import Any

_RISING = re.compile(
    r"(acc|accuracy|mcc|pcc|pearsonr?|auc|auroc|precision|recall|iou|bleu|dice|psnr|ssim)\d*$|f1(score)?$|^(r2(score)?|m?ap\d*)$"
)
_FALLING = re.compile(r"(loss|err|error|mse|mae|entropy|perplexity)\d*$")


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that has happened in a run, after `step` steps."""

    step: int  # Steps committed so far.
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class FitStarted(Event):
    """Training begins, or goes on from a checkpoint."""

    epoch: int
    nbatch: int  # Steps of that epoch that were done before a resume.
    num_epoch: int
    steps_per_epoch: int | None  # None for an iterator of unknown length.
    workers: int
    servers: int
    hosts: tuple[str, ...] = ()  # The members' addresses. Local mode has none.
    settings: dict[str, Any] = field(default_factory=dict)  # A Trainer's optimizer, batch size and so on.

    def __str__(self) -> str:
        if not self.workers:
            return "training in the script's process, until a call needs the workers"
        return f"training on {self.workers} worker(s) and {self.servers} server(s)"


@dataclass(frozen=True, kw_only=True)
class StepDone(Event):
    """A step is complete. `metrics` are those of its own rows, `phases` and `spans` say where its time went, and
    `gradient_norm` needs `clip_global_norm`.
    """

    epoch: int
    nbatch: int  # The step's place in its epoch, from 0.
    rows: int
    workers: int
    learning_rate: float  # As applied. NaN for a one-device script, which applies its own.
    seconds: float
    phases: dict[str, float]  # The seconds, split into data, compute, waiting, wire, update and callbacks, or script.
    spans: dict[str, dict[str, float]]  # By member, the seconds of each phase that it took part in.
    staleness: int = 0  # In async mode, the steps committed while this one computed.
    metrics: dict[str, float] = field(default_factory=dict)  # Of this step's rows alone. Empty if it was skipped.
    gradient_norm: float | None = None  # Before clipping. It is computed only for clip_global_norm.

    def __str__(self) -> str:
        rate = "" if math.isnan(self.learning_rate) else f" at learning rate {self.learning_rate:g}"
        return f"step {self.step}: {self.rows} rows{rate}"


@dataclass(frozen=True, kw_only=True)
class StepSkipped(Event):
    """A step's gradient was not finite, so the weights stay as they were."""

    def __str__(self) -> str:
        return f"step {self.step} was skipped: its gradient is not finite"


@dataclass(frozen=True, kw_only=True)
class EpochDone(Event):
    """An epoch has ended, with its validation."""

    epoch: int
    seconds: float
    rows: int
    learning_rate: float
    metrics: dict[str, float]  # train-<metric>, val-<metric>, and in async mode the mean staleness.

    def __str__(self) -> str:
        figures = "".join(f"{name}={value:.4g}  " for name, value in self.metrics.items())
        pace = f"{self.seconds:.1f} s  {self.rows / max(self.seconds, 1e-9):,.0f} rows/s"
        return f"epoch {self.epoch}  {figures}lr={self.learning_rate:.4g}  {pace}"


@dataclass(frozen=True, kw_only=True)
class MemberEvent(Event):
    """Something that has happened to a worker or a server."""

    member: str
    role: str  # "worker" or "server".
    node_id: str
    pid: int
    workers: int  # In service afterwards.
    host: str = ""  # Its node's address.

    @property
    def who(self) -> str:
        return f"{self.member} (pid {self.pid}, node {self.node_id[:8]})"


@dataclass(frozen=True, kw_only=True)
class MemberJoined(MemberEvent):
    """A member has begun to serve."""

    seconds: float  # From being asked for to being in service.

    def __str__(self) -> str:
        return f"{self.who} joined at step {self.step}, {self.seconds:.1f} s after it was asked for"


@dataclass(frozen=True, kw_only=True)
class MemberLeft(MemberEvent):
    """A member has left between two steps, so no work was lost."""

    reason: str

    def __str__(self) -> str:
        return f"{self.who} left at step {self.step}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class MemberLost(MemberEvent):
    """A member has failed, and the run has recovered."""

    reason: str
    seconds: float  # From its last sign of life to the run going on.
    replayed: int  # Steps computed again.

    def __str__(self) -> str:
        return (
            f"lost {self.who} at step {self.step}: {self.reason}. "
            f"Paused for {self.seconds:.2f} s and replayed {self.replayed} step(s)"
        )


@dataclass(frozen=True, kw_only=True)
class Waiting(Event):
    """The run stands still, for `what`."""

    what: str
    seconds: float

    def __str__(self) -> str:
        return f"waiting for {self.what} ({self.seconds:.0f} s so far)"


@dataclass(frozen=True, kw_only=True)
class Notice(Event):
    """A choice that raymx has made for the run, such as not to cut its batches, and the reason."""

    text: str
    warning: str = ""  # If it is also issued as a Python warning, the name of that class.

    def __str__(self) -> str:
        return f"warning: {self.text}" if self.warning else self.text


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint is whole in storage."""

    path: str
    seconds: float

    def __str__(self) -> str:
        return f"saved {self.path} in {self.seconds:.2f} s"


@dataclass(frozen=True, kw_only=True)
class CheckpointFailed(Event):
    """Storage has refused a checkpoint. Training goes on, and the write is tried again."""

    reason: str

    def __str__(self) -> str:
        return f"the checkpoint of step {self.step} is not written yet and will be tried again: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Profiled(Event):
    """A worker's trace of one step, from MXNet's profiler."""

    member: str
    trace: list[dict[str, Any]]  # MXNet's profiler's events, in Chrome's trace format.

    def __str__(self) -> str:
        return f"profiled step {self.step} on {self.member}"


@dataclass(frozen=True, kw_only=True)
class Resumed(Event):
    """The run goes on from a checkpoint."""

    path: str
    epoch: int
    finished: bool
    notes: tuple[str, ...] = ()
    has_epochs: bool = True  # raymx does not know those of a script with its own loop.

    def __str__(self) -> str:
        if not self.has_epochs:
            return "; ".join([f"resumed from {self.path} at step {self.step}", *self.notes])
        if self.finished:
            return f"the run in {self.path} is finished, after {self.epoch} epoch(s) and {self.step} step(s)"
        return "; ".join([f"resumed from {self.path} at epoch {self.epoch}, step {self.step}", *self.notes])


@dataclass(frozen=True, kw_only=True)
class FitEnded(Event):
    """The run is over."""

    reason: str  # "finished", "stopped", "interrupted" or "failed".
    cause: str = ""  # Who has stopped it, or what has gone wrong.

    def __str__(self) -> str:
        ending = f"{self.reason} at step {self.step}"
        return f"{ending}: {self.cause}" if self.cause else ending


def higher_is_better(figure: str, mode: str = "auto") -> bool:
    """Which way a figure of an epoch improves. Under "auto", the last word of its name that says so decides."""
    if mode != "auto":
        return mode == "max"
    for word in reversed(re.findall(r"[a-z0-9]+", figure.lower())):
        if _FALLING.search(word) or _RISING.search(word):
            return not _FALLING.search(word)
    return False
