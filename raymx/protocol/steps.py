"""One step: the orders to the workers, their gradients, and the commit."""

from typing import Any

import msgspec

from raymx.protocol.members import Message

Entry = tuple[int, int] | str  # In a Symbol's graph: a node and which of its outputs, or a variable.
BySlice = tuple[tuple[float, ...], ...]
Written = tuple[tuple[int, bytes], ...]  # The keys and new values of parameters that a pass has assigned to.


class RowRule(msgspec.Struct, frozen=True, array_like=True):
    """How a batch's array follows from those of its slices. See raymx.network.outputs."""

    kind: str = "rows"  # They are joined along `axis`. Or it is their "sum" or "mean", or the "same" as each.
    axis: int = 0
    run: int = 0  # If the axis has the rows several times over, as with time before them: a row's values each time.


class Halves(msgspec.Struct, frozen=True, array_like=True):
    """What the slices' forward passes give, for the loss to see joined."""

    rules: tuple[RowRule, ...]
    entries: tuple[Entry, ...] = ()  # For a Symbol with loss layers. Otherwise they are the network's outputs.
    # With a loss function, the traces may show that some work can be spared.
    network_may_draw: bool = True
    loss_may_draw: bool = True
    loss_may_read_weights: bool = True


class Slice(msgspec.Struct, frozen=True, array_like=True):
    """Some rows of a batch, which run as one pass."""

    index: int
    start: int  # Positions in the pass's order of rows, or in an iterator's batch.
    stop: int
    seed: int
    share: float  # Of the batch's rows.
    scales: list[float] = []  # For the gradient of each loss.


class Order(Message, frozen=True):
    """Work for a worker, to be done on the weights after `step`. Without a `source`, the rows come along."""

    generation: int
    ticket: int
    step: int
    source: int | None
    data_pass: int  # Each pass over the data has its own order of rows.
    slices: list[Slice]
    whole: tuple[int, int] | None  # Load this whole batch, and take the slices from it.


class Train(Order, frozen=True):
    """Coordinator to worker: push the gradient of these slices."""

    total: int  # Slices in the step.
    at_home: int  # How many of them this worker's home gets by Push, from all its workers.
    monitored: bool
    profiled: bool
    is_together: bool = False  # The step's slices wait for each other: for BatchNorm, or for one of the next two.
    halves: Halves | None = None
    counted: tuple[int, ...] = ()  # The loss layers that divide by a count of valid values.
    state: bytes = b""  # The Python state that the pass begins with, for a Block that keeps any.
    is_backup: bool = False  # Another attempt at this step is still open, and the servers may yet read its gradients.
    is_delegated: bool = False  # It has come through the worker's home, and the Report goes there.


class Origin(msgspec.Struct, frozen=True, array_like=True):
    """What turns the slices of a cut, which is the same for many steps, into those of one step."""

    start: int  # Of the batch.
    seed: int  # Of the run.
    number: int  # Of the batch.


class Delegate(Message, frozen=True):
    """Coordinator to home: give these workers this order, each with its slices. Send their Reports in your Ready."""

    generation: int
    order: Train
    origin: Origin
    assignments: dict[str, list[Slice]]


class Probe(Order, frozen=True):
    """Coordinator to worker: say where the outputs of the broadcast `scoring` have their rows. Try it on these."""

    scoring: int


class Evaluate(Order, frozen=True):
    """Coordinator to worker: score or predict these rows, as the broadcast `scoring` says."""

    evaluation: int
    scoring: int


class Report(Message, frozen=True, gc=False):
    """Worker to coordinator: an Order is done. Outputs and monitor lines come along where they are wanted.

    It holds nothing that Python's cycle collector tracks. With hundreds of workers, that would run in every step.
    """

    generation: int
    ticket: int
    sums: BySlice  # The metric's.
    shapes: tuple[tuple[tuple[int, ...], ...], ...]  # Each shape that a batchify_fn has given one row of the arrays.
    idle: tuple[int, ...]  # Keys that got no gradient.
    data_s: float
    compute_s: float
    state: bytes = b""  # The Python state that the pass has left.
    written: Written = ()


class UpdateSettings(msgspec.Struct, frozen=True, array_like=True):
    """What a rank says with its Push. It stands in for the Commit, which a script's rounds do not have."""

    rank: int
    version: int  # Of the store's optimizer or updater, as this rank has set it. 0: it has set none.
    learning_rate: float
    scale: float
    rates: list[tuple[int, float, float]]  # By key: the number of this update, lr_mult and wd.
    idle: list[int]  # The keys of the group that are not in this round.
    touched: dict[int, list[int]]  # For a dense key whose gradient is row-sparse this time, its rows.
    compression: Any


class Push(Message, frozen=True):
    """Worker to its home: the sums of these subtrees of slices, in my buffers `slots` or in the arrays."""

    generation: int
    ticket: int
    total: int
    at_home: int
    spans: list[tuple[int, int]]
    slots: list[int]
    shards: list[int] | None  # Those that have just become complete. None: all.
    group: int = 0
    terms: list[UpdateSettings] = []  # A rank's own.


class Relay(Message, frozen=True):
    """Server to server: one of your shards of the sums of these subtrees."""

    generation: int
    ticket: int
    total: int
    shard: int
    spans: list[tuple[int, int]]
    group: int = 0
    terms: list[UpdateSettings] = []  # Of the ranks in these sums.


class Ready(Message, frozen=True):
    """Server to coordinator: I have every slice. The squared norms of its blocks come along if the job clips."""

    generation: int
    ticket: int
    finite: bool
    busy_s: float  # Spent on checks and updates since my last Ready.
    reports: dict[str, Report] = {}  # By worker, if the step was delegated.


class Commit(Message, frozen=True):
    """Coordinator to server: this attempt is final, so apply it as step number `step`."""

    generation: int
    ticket: int
    step: int
    skip: bool
    learning_rate: float
    scale: float  # rescale_grad, times the clipping factor.
    idle: list[int]
    written: Written = ()  # They take their place before the update.
