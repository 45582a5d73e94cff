"""What a Trainer keeps from one `fit` to the next, and the lock by which threads share it."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from raymx.coordinator.assigner import SliceAssigner
from raymx.errors import RaymxError
from raymx.fit.position import Position
from raymx.model import Model
from raymx.optim.schedule import Schedule
from raymx.report.event_bus import EventBus
from raymx.settings import Checkpoints, Store, Workers
from raymx.state.snapshot import Snapshot

LONGEST_WAIT_S = 60.0


class Turns:
    """A lock that `fit` holds throughout, except while it calls callbacks: what they may do, another thread may."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue = threading.Lock()  # Held by the next in line, so that `fit` cannot push in before it.
        self._holder: int | None = None
        self._fitting: int | None = None
        self._is_offered = False

    @contextlib.contextmanager
    def taken(self, *, for_fit: bool = False) -> Iterator[None]:
        thread = threading.get_ident()
        if self._holder == thread:
            yield
            return
        if not self._acquire(-1 if self._fitting in (thread, None) else LONGEST_WAIT_S):
            raise RaymxError(
                f"fit is running on another thread, and has ended no step for {LONGEST_WAIT_S:g} s. Try again later, "
                "or do this in a callback. status() and stop() never wait."
            )
        if for_fit:
            self._fitting = thread
        try:
            yield
        finally:
            if for_fit:
                self._fitting = None
            self._release()

    @property
    def is_in_callback(self) -> bool:
        """Whether this thread runs a callback of `fit` just now, and not raymx's own code on its behalf."""
        thread = threading.get_ident()
        return self._is_offered and self._fitting == thread and self._holder != thread

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        if self._is_offered or self._fitting != threading.get_ident():
            yield
            return
        self._is_offered = True
        self._release()
        try:
            yield
        finally:
            self._acquire(-1)
            self._is_offered = False

    def _acquire(self, timeout_s: float) -> bool:
        if not self._queue.acquire(timeout=timeout_s):
            return False
        try:
            if is_acquired := self._lock.acquire(timeout=timeout_s):
                self._holder = threading.get_ident()
            return is_acquired
        finally:
            self._queue.release()

    def _release(self) -> None:
        if self._holder == threading.get_ident():  # Ctrl-C may have cut `_acquire` short.
            self._holder = None
            self._lock.release()


@dataclass
class TrainerState:
    """A Trainer's settings, and its model and optimizer state between two calls of `fit`."""

    model: Model
    schedule: Schedule
    workers: Workers
    store: Store
    checkpoints: Checkpoints | None
    seed: int
    verbose: bool
    turns: Turns = field(default_factory=Turns)
    snapshot: Snapshot | None = None  # After the last fit.
    position: Position | None = None
    changed: set[str] = field(default_factory=set)  # The settings that callbacks or passes have changed, by name.

    def __post_init__(self) -> None:
        self.event_bus = EventBus(verbose=self.verbose, around_callbacks=self.turns.offered)
        self.assigner = SliceAssigner(self.workers, self.event_bus.note)

    def keep(self, model: Model, snapshot: Snapshot, position: Position) -> None:
        self.model = model
        self.snapshot = snapshot
        self.position = position

    def resize(self, workers: Workers) -> None:
        self.workers = workers
        self.assigner.resize(workers)
