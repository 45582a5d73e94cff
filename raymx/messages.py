"""The protocol: all that members and their driver say to each other. Arrays travel beside a message, never inside it.

A *generation* is one fixed set of members; a message of an earlier one is dropped. A *ticket* names one attempt at a
step, an evaluation, a snapshot or a request. Nothing is sent twice: a new attempt has a new ticket. In a script's
rounds, it is the round's number, or the rank if the store is async. A *group* is a set of tensors in one flat buffer.
A Trainer's model is group 0, and a script's groups count from 1.
"""

from collections.abc import Collection
from typing import Any

import msgspec

COORDINATOR = "coordinator"  # The driver's name on the wire, whether it is a Trainer or the launcher.
RANK_SUFFIX = ".rank"  # A rank's process is named after the worker that hosts it.
Key = int | str  # Of a script's store.


def set_name(ranks: tuple[int, ...]) -> str:
    return " ".join(map(str, ranks))


def ranks_in(name: str) -> list[int]:
    return list(map(int, name.split()))


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The base of all that may cross the wire."""


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """Where a member listens."""

    name: str
    node_id: str
    host: str = ""
    port: int = 0
    local: str = ""  # A Unix socket in the abstract namespace, for callers on the same node.


# Membership.


class Hello(Message, frozen=True):
    """Member to coordinator: I have started."""

    peer: Peer
    pid: int


class Beat(Message, frozen=True):
    """Member to coordinator: I live, and have been at `where` in my code for `busy_s`."""

    busy_s: float = 0.0
    where: str = ""
    is_sending: bool = False  # Something of mine waits for room on a link.


class Closed(Message, frozen=True):
    """The wire to its owner: the link to the sender is gone, with whatever was queued on it."""

    reason: str
    is_path_faulty: bool = False  # Some of the traffic got through, so a new link there would likely fail alike.


class Unreachable(Message, frozen=True):
    """Member to coordinator: my link to `peer` broke."""

    generation: int
    peer: str


class Failed(Message, frozen=True):
    """Member to coordinator: something raised."""

    job: int
    generation: int  # 0 while it loads the job.
    bad_input: bool
    text: str


class Load(Message, frozen=True):
    """Coordinator to member: take this job from the broadcasts, and forget the one before."""

    job: int


class JobLoaded(Message, frozen=True):
    """Member to coordinator: I can serve in this job."""

    job: int


# Groups, their weights and their snapshots.


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """Describes one array of a snapshot: part of a tensor's value (slot 0) or of its optimizer state."""

    key: int
    slot: int
    shape: tuple[int, ...]  # Of the whole.
    start: int


class Holdings(msgspec.Struct, frozen=True, array_like=True):
    """A server's share of a snapshot, less the arrays."""

    chunks: list[Chunk]
    forms: dict[int, Any]  # By key, how its state's arrays nest.
    counts: list[int]  # Updates so far, by key.


class KeySpec(msgspec.Struct, frozen=True, array_like=True):
    """One key of a script's store."""

    key: Key
    shape: tuple[int, ...]
    dtype: str
    is_sparse: bool  # Its gradients travel as rows.
    is_mirrored: bool  # Ranks keep a copy that each round refreshes. Otherwise they fetch what they pull.


class GroupSpec(msgspec.Struct, frozen=True, array_like=True):
    """Keys of a script's store that share flat buffers, and where the launcher has placed them."""

    number: int
    store: int
    keys: list[KeySpec]
    is_cut: bool  # Whether a tensor may lie on several servers.
    is_async: bool
    servers: list[Peer]  # Each owns one shard.
    threads: list[int]  # By server.
    homes: list[str]  # By rank.


class Draw(msgspec.Struct, frozen=True, array_like=True):
    """A table's first values."""

    kind: str  # "constant", "normal" or "uniform".
    scale: float
    seed: int = 0


FROM_DRIVER = -1
FROM_DRAW = -2


class TablePlan(msgspec.Struct, frozen=True, array_like=True):
    """Its lists are by stripe."""

    owners: list[int]  # Places among the servers.
    sources: list[int]  # For a server that lacks the stripe: a place among the givers, FROM_DRIVER or FROM_DRAW.
    draw: Draw | None


class Serve(Message, frozen=True):
    """Coordinator to server: a new generation begins. With `restore`, take your shards from the arrays.

    A rank sends one with a `spec`, to begin a new group.
    """

    generation: int
    step: int
    servers: list[Peer]
    shards: int  # In all. They go to the servers in turn.
    threads: int
    restore: Holdings | None
    spec: GroupSpec | None = None
    holders: list[list[int]] = []  # By server, the places of itself and its replica. A script's groups have none.
    tables: dict[int, TablePlan] = {}  # By key.
    givers: list[Peer] = []  # The servers that held the tables before.


class Serving(Message, frozen=True):
    """Server to coordinator: I have applied every earlier commit, and hold all the weights."""

    generation: int


class Attach(Message, frozen=True):
    """Coordinator to worker: in this generation, push to `home` and read its weights."""

    generation: int
    home: Peer
    shards: int  # If more than 1, let them travel one by one while a pass runs.
    adder: Peer  # The server that adds up the statistics of synchronised BatchNorms.
    servers: list[Peer] = []  # Like the next two, only if there are tables.
    holders: list[list[int]] = []
    owners: dict[int, list[int]] = {}


class Subscribe(Message, frozen=True):
    """Worker to its home: give me the weights, now and after each commit."""

    generation: int
    is_near: bool  # As shared memory.
    is_eager: bool  # And tell me as they arrive.
    group: int = 0


class Arriving(Message, frozen=True):
    """Home to eager worker: these shards are already those after `step`."""

    generation: int
    step: int
    shards: list[int]


class Weights(Message, frozen=True):
    """Home to worker: the weights are those after `step`. The first one brings their memory, if it is shared."""

    generation: int
    step: int
    group: int = 0


class Update(Message, frozen=True):
    """Server to server, or to a worker on another node: the new values of shard `shard`."""

    generation: int
    step: int
    shard: int
    shards: int
    whole: bool  # Every piece at full precision. Otherwise those that a step changes.
    group: int = 0


# A Trainer's orders.


class RowRule(msgspec.Struct, frozen=True, array_like=True):
    """How a batch's array follows from those of its slices. See raymx.network.outputs."""

    kind: str = "rows"  # They are joined along `axis`. Or it is their "sum" or "mean", or the "same" as each.
    axis: int = 0
    run: int = 0  # If the axis has the rows several times over, as with time before them: a row's values each time.


Entry = tuple[int, int] | str  # In a Symbol's graph: a node and which of its outputs, or a variable.


class Halves(msgspec.Struct, frozen=True, array_like=True):
    """What the slices' forward passes give, for the loss to see joined."""

    rules: tuple[RowRule, ...]
    entries: tuple[Entry, ...] = ()  # For a Symbol with loss layers. Otherwise they are the network's outputs.
    # With a loss function, the traces may show that some work can be spared.
    network_may_draw: bool = True
    loss_may_draw: bool = True
    loss_may_read_weights: bool = True


class Slice(msgspec.Struct, frozen=True, array_like=True):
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


BySlice = tuple[tuple[float, ...], ...]


Written = tuple[tuple[int, bytes], ...]  # The keys and new values of parameters that a pass has assigned to.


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


def idle_in_all(reports: Collection[Report]) -> list[int]:
    first = next(iter(reports)).idle
    return sorted(set(first).intersection(*(report.idle for report in reports))) if first else []


# Rounds.


class Terms(msgspec.Struct, frozen=True, array_like=True):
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
    terms: list[Terms] = []  # A rank's own.
    report: Report | None = None  # Of a granted step, which its home passes on.


class Relay(Message, frozen=True):
    """Server to server: one of your shards of the sums of these subtrees."""

    generation: int
    ticket: int
    total: int
    shard: int
    spans: list[tuple[int, int]]
    group: int = 0
    terms: list[Terms] = []  # Of the ranks in these sums.


class Ready(Message, frozen=True):
    """Server to coordinator: I have every slice. The squared norms of its blocks come along if the job clips."""

    generation: int
    ticket: int
    finite: bool
    busy_s: float  # Spent on checks and updates since my last Ready.
    reports: dict[str, Report] = {}  # By worker, if the step was delegated or granted.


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


class Grant(Message, frozen=True):
    """Coordinator to the only server: apply each of these commits as soon as its attempt is complete and finite."""

    generation: int
    ticket: int
    commits: list[Commit]
    inspects: bool  # Otherwise check each sum as you apply it, which saves a pass and risks the state.


class TrainGranted(Message, frozen=True):
    """Coordinator to worker: the orders of a Grant. Send each Report with its Push."""

    generation: int
    orders: list[Train]


class Revoke(Message, frozen=True):
    """Coordinator to server: apply no more of the Grant. It is ignored if that has ended."""

    generation: int


class Taken(Message, frozen=True):
    """Server to coordinator: the Grant has ended, with these steps applied. They are final once you hear."""

    ticket: int
    steps: list[Ready]
    is_spoilt: bool  # A sum that is not finite has been applied in part.


class Snap(Message, frozen=True):
    """Coordinator or rank to server: copy shards as they are now, and tables' rows that changed after step `since`."""

    ticket: int
    group: int = 0
    places: list[int] | None = None  # Of the servers that own them. None: your own.
    since: int = 0


class Snapped(Message, frozen=True):
    """Server to whoever asked: the copy of what the server at `place` owns."""

    ticket: int
    holdings: Holdings
    place: int = 0


# A Trainer's tables. Their rows go straight between each worker and each server, and not through its home.


class WantStripe(Message, frozen=True):
    """Server to server or coordinator: send this stripe, as it was when the generation began."""

    generation: int
    key: int
    stripe: int


class Stripe(Message, frozen=True):
    """The answer. Its values and state come along, if the sender has them."""

    generation: int
    key: int
    stripe: int


class StripesHeld(Message, frozen=True):
    """Server to coordinator: I have all my stripes."""

    generation: int


class FetchRows(Message, frozen=True):
    """Worker to server: send the rows whose ids come along, once you have applied `step`."""

    generation: int
    ticket: int
    step: int
    keys: list[int]


class FetchedRows(Message, frozen=True):
    generation: int
    ticket: int


class PushRows(Message, frozen=True):
    """Worker to server: of the sums of these subtrees of slices, the rows that you hold come along."""

    generation: int
    ticket: int
    total: int
    spans: list[tuple[int, int]]


class SnappedRows(Message, frozen=True):
    """Server to coordinator, before its Snapped: the ids, values and state of some rows that have changed."""

    ticket: int
    place: int
    key: int


# A rank's requests. Each gets an Answer with its ticket.


class Request(Message, frozen=True):
    ticket: int


class Answer(Message, frozen=True):
    ticket: int
    error: str = ""  # "DeadNodeError: ..." or "StoreError: ...".


class Place(Request, frozen=True):
    """Rank to launcher: which groups hold these keys? With `creates`, make groups for those that have none.

    The answer has each GroupSpec, and whether this rank is the one to send its Serve. A table that is cut has several.
    """

    store: int
    keys: list[KeySpec]
    leaves: list[int]  # Groups that these keys are to move out of.
    may_cut: bool
    may_cut_tables: bool
    is_async: bool
    creates: bool


class Fetch(Request, frozen=True):
    """Rank to server: send these keys' values; of one key, only the rows whose ids come along, if any do."""

    group: int
    keys: list[int]


class LoadStates(Request, frozen=True):
    """Rank to server: take this state for the optimizer of this version."""

    group: int
    version: int
    holdings: Holdings


class Install(Request, frozen=True):
    """Rank to server: my store's optimizer or updater of this version comes along. Version 0 is its controller."""

    store: int
    version: int


class Command(Request, frozen=True):
    """Rank to server: call the store's controller."""

    store: int
    head: int
    body: str


class Barrier(Request, frozen=True):
    """Rank to launcher: answer when all ranks are here, with the arrays that rank 0 has sent."""


class TensorForm(msgspec.Struct, frozen=True, array_like=True):
    name: str  # For errors only.
    dtype: str
    shape: tuple[int, ...]


class Collective(msgspec.Struct, frozen=True, array_like=True):
    """An operation across ranks or slices, as one of them has called it."""

    kind: str  # See raymx.plan.collectives.
    settings: dict[str, Any]  # All must give the same.
    tensors: list[TensorForm]


class Contribute(Request, frozen=True):
    """Rank or worker to server: one member's arrays come along. Answer when all members' are here under this key."""

    attempt: int  # The ticket of a Trainer's order. 0 in a script.
    key: str
    title: str  # For errors.
    members: list[int]  # Ranks, or the slices of a step.
    member: int
    call: Collective


class Stalled(Message, frozen=True):
    """Worker to server: this slice of `total` contributes no more, unless it gets more answers than it has had."""

    attempt: int
    member: int
    total: int
    answers: int


class CountDead(Request, frozen=True):
    """Rank to launcher: how many of these nodes are dead, or have been silent for this long?"""

    node_id: int
    silent_s: float


class Done(Request, frozen=True):
    """Rank to launcher: the script has raised, or has ended with its threads. What a function returned comes along."""

    code: int
    error: str  # The name of what it raised.
    text: str
    lingers: bool  # The barrier before exit.
    rounds: dict[int, int]  # By group, those that it has pushed in.


# A script's run.


class RankOptions(msgspec.Struct, frozen=True, array_like=True):
    seed: int = 0  # The same for all of a run's restarts and resumes.
    fits_are_resumable: bool = False
    are_independent: bool = False  # The ranks may each train a model of their own.
    has_checkpoint: bool = False  # Then Ctrl-C is the launcher's to handle.
    allows_changes: bool = False  # What the loops have not changed stays as the set-up makes it.
    one_device: bytes = b""  # For a one-device script, its pickled OneDeviceSettings.


class Begin(Message, frozen=True):
    """Launcher to rank: all members have started, so run the script."""

    generation: int
    rank: int
    size: int
    servers: list[Peer]
    environment: dict[str, str]
    options: RankOptions
    nodes: list[int]  # By rank, a number for its node.
    logs: dict[str, int] | None = None  # If it is to go on from a snapshot, the sizes that its logs had.


class Pulse(Message, frozen=True):
    """Rank to launcher, every so often. With `waits`, it can do nothing until it is answered."""

    answers: int
    waits: bool
    rounds: dict[int, int]


class KeepWhole(Message, frozen=True):
    """Rank to launcher to ranks: this store's optimizer needs whole tensors. Only one rank need set an optimizer."""

    store: int
    rounds: dict[int, int]  # By group, those that come before it. A slower rank may have yet to push in them.
    tables_too: bool  # It does not even work row by row.


class Stopped(Message, frozen=True):
    """Launcher to ranks and servers: this rank has exited or waits, so it pushes no more than `rounds`."""

    rank: int
    rounds: dict[int, int]
    has_exited: bool


class Died(Message, frozen=True):
    """Launcher to ranks: a member is gone, so nothing will be answered any more."""

    text: str


class Output(Message, frozen=True):
    """Worker to launcher: lines that my rank wrote, each with its descriptor."""

    lines: list[tuple[int, str]]


class Exited(Message, frozen=True):
    """Worker to launcher: my rank's process has ended, and its output is sent. A negative code is a signal's."""

    code: int


class Interrupt(Message, frozen=True):
    """Launcher to worker or rank: the run is over, so the script gets a KeyboardInterrupt, and can close its files."""


class Warn(Message, frozen=True):
    """Rank to launcher: give the user this warning, unless another rank has."""

    category: str  # The name of its class. Empty for a line in the log.
    text: str


class RunOnce(Message, frozen=True):
    """Rank to launcher: the script has called `shard`, so end the ranks and run it as a one-device script."""


class Happened(Message, frozen=True):
    """A one-device script to its launcher: pass on these events, which come along pickled."""


class Files(Request, frozen=True):
    """A rank's host to launcher: the name of a FileServer's method, and its arguments, come along."""


class StartOver(Message, frozen=True):
    """Rank to launcher: I cannot get back to the snapshot, so start all ranks again without it."""

    reason: str


# A script's snapshots. A rank's *clock* counts what it has done together with all other ranks: rounds, barriers and
# collectives. States that the ranks had at the same clock belong together, wherever in their loops they were. What only
# some ranks do together is counted apart, in *set clocks*, each named by those ranks.


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """A rank's state between two iterations of a loop, or at its end."""

    loop: str  # Where the loop is in the code, after the loops and iterations that it is in.
    ordinal: int  # How many loops came before it in that iteration.
    index: int  # Of the next iteration.
    is_end: bool
    serial: int  # Orders a rank's marks.
    step: int  # The iterations so far that had no other in them.
    entry_clock: int  # When the loop was entered.
    clock: int
    variables: str  # Like the next two, names of blobs.
    stores: str  # The servers' state. Only rank 0 has it.
    blobs: list[str]  # All that it needs.
    left_out: list[str]  # The variables that belong to the process, such as connections.
    entry_set_clocks: dict[str, int] = {}
    set_clocks: dict[str, int] = {}
    seeds: tuple[int, int] | None = None  # For `random` and MXNet. In format 3 they are NumPy's.
    beginnings: dict[str, list[int]] = {}  # For each open loop, by name: a range, or the numbers of its first item.
    logs: dict[str, int] = {}  # Their sizes, by name.
    inputs: dict[str, str] = {}  # The digests of its modules, and of the files that its set-up has read.
    # The rest is for a one-device script. By index, the state of NumPy's and Python's generators before some fetches.
    streams: dict[int, str] | None = None  # None if they were seeded for each, as a rank's are.
    # So many ranks had a batch of `shard` in each of the loop's first so many iterations, as under release 0.1.0.
    on_ranks: tuple[int, int] | None = None


class EnterLoops(Request, frozen=True):
    """Rank to launcher: this is my first resumable loop. The answer has the loops' seed, and where to resume."""

    seed: int  # From my NumPy state. Rank 0's holds for all.


class AskClock(Message, frozen=True):
    """Launcher to rank: say your clock, and wait for my TakeSnapshot before your next iteration.

    A new ticket cancels the snapshot before it. A repeat only asks for the clock again.
    """

    ticket: int
    adopted: int  # The ticket of the snapshot that the launcher holds.


class Clock(Message, frozen=True):
    ticket: int
    clock: int
    set_clocks: dict[str, int]
    is_in_loop: bool


class TakeSnapshot(Message, frozen=True):
    """Launcher to rank: take one before the first iteration at which your clock is this or later."""

    ticket: int
    clock: int
    set_clocks: dict[str, int]  # Likewise, for the sets that you are in.
    halts: bool  # Stop after one more step, until you hear again.
    avoids: list[str] = []  # The sites of the loops in which some rank cannot take one.


class Offer(Message, frozen=True):
    """Rank to launcher: these marks lead a restarted script to where I am."""

    ticket: int
    marks: list[Mark]
    seconds: float  # That it has cost.


class Decline(Message, frozen=True):
    """Rank to launcher: in the loop at this site I have state that cannot be saved."""

    ticket: int
    site: str


class Blobs(Message, frozen=True):
    """Launcher to rank: send these blobs of your offer. Rank to launcher: they come along."""

    ticket: int
    names: list[str]


class Fingerprint(Message, frozen=True):
    """Rank to launcher: a hash of what this step computed."""

    step: int
    value: int
