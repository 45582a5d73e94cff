"""A batch to be trained on or evaluated, one attempt at it, and the job that it belongs to."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raymx import protocol as m
from raymx.batch import Batch
from raymx.coordinator.shared_rows import SharedRows
from raymx.plan.slices import Cut
from raymx.plan.split import Split
from raymx.wire.packet import Packet, from_frames, to_frames

if TYPE_CHECKING:
    from raymx.plan.split import Split

from raymx.runtime.jobs import ServerJob, WorkerJob


@dataclass(frozen=True, eq=False)
class Work:
    """One batch: positions `start` to `stop` of a pass over the broadcast `source`, or else an iterator's `batch`."""

    number: int  # Its random seeds follow from this.
    start: int
    stop: int
    source: int | None = None
    data_pass: int = 0
    batch: Batch | SharedRows | None = None
    monitored: bool = False
    profiled: bool = False
    whole_batch: bool = False  # Each worker makes the whole batch, and takes its slices from it.

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def whole_span(self) -> tuple[int, int] | None:
        return (self.start, self.stop) if self.whole_batch else None

    @property
    def nbytes(self) -> int:
        return self.batch.nbytes if self.batch else 0

    def payload(self, slices: Sequence[m.Slice]) -> list[np.ndarray]:
        if self.batch is None:
            return []
        return to_frames([self.batch.pick(slice(each.start, each.stop)) for each in slices])


class Recipe(NamedTuple):
    """The slices and the Python state of a step. With its Work and the weights, they fix its gradient's bits."""

    slice_ranges: list[range]  # The rows of each slice, if the batch can be cut.
    split: Split
    state: bytes  # See Train.

    @property
    def row_ranges(self) -> list[range]:
        """The rows of each pass."""
        return [range(self.slice_ranges[-1].stop)] if self.split.is_whole else self.slice_ranges


class Extras(NamedTuple):
    """What comes along with a Report, where it is wanted."""

    seen: list[Any]  # For each slice, its labels and outputs.
    monitored: list[tuple[str, str]]
    profiles: dict[str, list[dict[str, Any]]]


@dataclass(frozen=True, eq=False)
class Attempt:
    """Work as it was sent out once, with the answers so far. In a new generation the same work is sent afresh.

    What follows from the answers may be read only once it `is_complete`.
    """

    work: Work
    ticket: int
    step: int  # It is computed on the weights after this one.
    cut: Cut
    servers: int  # How many must say Ready.
    recipe: Recipe | None  # None for one that does not train.
    reports: dict[str, m.Report] = field(default_factory=dict)
    attached: dict[str, Sequence[np.ndarray]] = field(default_factory=dict)  # To the reports that have arrays.
    readies: dict[str, Packet] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return self.recipe is not None

    def add(self, packet: Packet) -> None:
        if isinstance(packet.message, m.Ready):
            self.readies[packet.sender] = packet
            self.reports.update(packet.message.reports)
            return
        self.reports[packet.sender] = packet.message
        if packet.arrays:
            self.attached[packet.sender] = packet.arrays

    @property
    def is_complete(self) -> bool:
        return len(self.reports) == len(self.cut.assignments) and len(self.readies) == self.servers

    @cached_property
    def _in_order(self) -> list[m.Report]:
        return [self.reports[name] for name in self.cut.assignments]

    @property
    def sums(self) -> list[tuple[float, ...]]:
        return [sums for report in self._in_order for sums in report.sums]

    @property
    def slices(self) -> list[m.Slice]:
        return self.cut.slices

    @property
    def scored_rows(self) -> list[int]:
        """The rows that each of `sums` is of."""
        is_joined = self.recipe is None or self.recipe.split.halves is not None
        return [self.work.rows] if is_joined else list(map(len, self.cut.row_ranges))

    @cached_property
    def shapes(self) -> set[tuple[tuple[int, ...], ...]]:
        return {shapes for report in self._in_order for shapes in report.shapes}

    @property
    def state(self) -> bytes:
        return self._in_order[0].state

    @property
    def written(self) -> m.Written:
        return self._in_order[0].written

    @property
    def extras(self) -> Extras:
        joined = Extras([], [], {})
        for arrays in filter(None, map(self.attached.get, self.cut.assignments if self.attached else ())):
            seen, monitored, profiles = from_frames(arrays)
            joined.seen.extend(seen)
            joined.monitored.extend(monitored)
            joined.profiles.update(profiles)
        return joined

    @property
    def idle(self) -> list[int]:
        """The keys that got no gradient from any worker."""
        first, *others = (report.idle for report in self._in_order)
        return sorted(set(first).intersection(*others))

    @cached_property
    def is_finite(self) -> bool:
        return all(packet.message.finite for packet in self.readies.values())

    @property
    def norm(self) -> float:
        """fsum rounds once, so the order in which the servers answered cannot matter."""
        arrays = [array for packet in self.readies.values() for array in packet.arrays]
        return math.sqrt(math.fsum(np.concatenate(arrays).tolist()))

    def timings(self) -> dict[str, dict[str, float]]:
        """By member, the seconds of each phase that it took part in."""
        spans = {name: {"data": each.data_s, "compute": each.compute_s} for name, each in self.reports.items()}
        return spans | {name: {"update": packet.message.busy_s} for name, packet in self.readies.items()}

    def phases(self, seconds: float, callbacks_s: float) -> dict[str, float]:
        """Where the average worker's time went. "waiting" is for the slowest worker, and "wire" is all the rest.

        Callbacks run while the workers compute, so only the time by which they take longer counts.
        """
        loading = [report.data_s for report in self._in_order]
        computing = [report.compute_s for report in self._in_order]
        data = sum(loading) / len(loading)
        compute = sum(computing) / len(computing)
        slowest = max(map(operator.add, loading, computing))
        update = max([packet.message.busy_s for packet in self.readies.values()])
        rest = max(0.0, seconds - slowest - update)
        callbacks = min(rest, max(0.0, callbacks_s - slowest - update))
        return {
            "data": data,
            "compute": compute,
            "waiting": max(0.0, slowest - data - compute),
            "wire": rest - callbacks,
            "update": update,
            "callbacks": callbacks,
        }


@dataclass(frozen=True)
class Job:
    """What the servers and the workers load for one `fit`, with what only the coordinator needs."""

    server: ServerJob
    worker: WorkerJob
    seed: int
    clip_global_norm: float | None
    split_for: "Callable[[Work, Sequence[range]], Split]"  # Given the rows of the slices that a work is to have.
    python_state: bytes = b""  # What its first pass begins with. See Train.
