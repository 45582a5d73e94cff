"""What the driver broadcasts to the members for the length of a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from raymx.optim.spec import OptimizerSpec
from raymx.plan import layout
from raymx.plan.layout import Layout

if TYPE_CHECKING:
    from raymx.metrics.measures import Meter
    from raymx.network.program import Device, Program
    from raymx.plan.split import Split
    from raymx.runtime.work import Work


class Withdrawn(Exception):
    """A broadcast has been taken back, so the work that needs it is stale."""


class Broadcasts(Protocol):
    """Large or complex values that reach each node once, through Ray's object store and not over the wire."""

    def get(self, key: int) -> Any:
        """Waits for it to arrive. Raises Withdrawn."""


@dataclass(frozen=True)
class ServerJob:
    """Its key is the job's number. A script's job is None, since its ranks define their groups as they go."""

    layout: Layout
    optimizer_spec: OptimizerSpec
    compression: Any
    clips: bool


def worker_key(job: int) -> int:
    """A ServerJob is broadcast under the job's number, and a WorkerJob under this. No other broadcast's is negative."""
    return -job


@dataclass(frozen=True)
class WorkerJob:
    program: "Program"
    device: "Device"
    split: layout.Split
    compression: Any
    is_async: bool
    meter: "Meter | None"  # None in a job that does not train.
    monitor: dict[str, Any] | None  # The arguments of an mx.monitor.Monitor.


@dataclass(frozen=True)
class Job:
    server: ServerJob
    worker: WorkerJob
    seed: int
    clip_global_norm: float | None
    split_for: "Callable[[Work, Sequence[range]], Split]"  # Given the rows of the slices that a work is to have.
    python_state: bytes = b""  # What its first pass begins with. See Train.


@dataclass(frozen=True)
class Scoring:
    """Broadcast to the workers for the length of an evaluation. Its program may take other inputs than the job's."""

    program: "Program"
    meter: "Meter | None"  # None: the outputs are wanted.
