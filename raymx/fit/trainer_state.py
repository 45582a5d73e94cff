"""What a Trainer keeps from one `fit` to the next."""

from dataclasses import dataclass, field

from raymx.fit.position import Position
from raymx.fit.turns import Turns
from raymx.model import Model
from raymx.optim.schedule import Schedule
from raymx.report.event_bus import EventBus
from raymx.runtime.assigner import SliceAssigner
from raymx.settings import Checkpoints, Store, Workers
from raymx.snapshot import Snapshot


@dataclass
class TrainerState:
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
