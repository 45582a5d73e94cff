"""How servers take up groups of tensors, hand out their weights, and give snapshots of them."""

from typing import Any

import msgspec

from raymx.protocol.blobs import Extent
from raymx.protocol.members import Message, Peer

Key = int | str  # Of a script's store.
FROM_DRIVER = -1
FROM_DRAW = -2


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


class TablePlan(msgspec.Struct, frozen=True, array_like=True):
    """Who owns each stripe of a table, and where to get it. Its lists are by stripe."""

    owners: list[int]  # Places among the servers.
    # For a server that lacks the stripe: a place among the previous servers, FROM_DRIVER or FROM_DRAW.
    sources: list[int]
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
    previous_servers: list[Peer] = []  # The servers that the tables or the snapshot's blobs are fetched from.
    blobs: list[tuple[str, Extent]] = []  # In place of the arrays: whom to fetch each from, and which part of a blob.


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


class Snap(Message, frozen=True):
    """Coordinator or rank to server: copy shards as they are now, and tables' rows that changed after step `since`."""

    ticket: int
    group: int = 0
    places: list[int] | None = None  # Of the servers that own them. None: your own.
    since: int = 0
    keepers: list[list[str]] = []  # For each of the places, the servers that are to keep its copy. Empty: send it.


class Snapped(Message, frozen=True):
    """Server to whoever asked: the copy of what the server at `place` owns. With keepers, they get the arrays."""

    ticket: int
    holdings: Holdings
    place: int = 0
