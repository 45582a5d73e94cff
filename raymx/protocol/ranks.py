"""How the launcher starts, watches and ends the ranks of a script."""

import msgspec

from raymx.protocol.members import Message, Peer
from raymx.protocol.store import Request


class Done(Request, frozen=True):
    """Rank to launcher: the script has raised, or has ended with its threads. What a function returned comes along."""

    code: int
    error: str  # The name of what it raised.
    text: str
    lingers: bool  # The barrier before exit.
    rounds: dict[int, int]  # By group, those that it has pushed in.


class RankOptions(msgspec.Struct, frozen=True, array_like=True):
    """The launch's options that the ranks must know."""

    seed: int = 0  # The same for all of a run's restarts and resumes.
    fits_are_resumable: bool = False
    are_independent: bool = False  # The ranks may each train a model of their own.
    knows_of_ranks: bool = True  # The script's code names a dist store, Horovod, or its rank.
    has_checkpoint: bool = False  # Then Ctrl-C is the launcher's to handle.
    allows_changes: bool = False  # What the loops have not changed stays as the set-up makes it.
    gpus: int = 0  # Of each rank.
    one_device: bytes = b""  # For a one-device script, its pickled OneDeviceSettings.
    results: str = ""  # For `raymx check`, the folder that gets the digests of the script's variables.


class Begin(Message, frozen=True):
    """Launcher to rank: all members have started, so run the script."""

    generation: int
    rank: int
    size: int
    servers: list[Peer]
    environment: dict[str, str]
    options: RankOptions
    nodes: list[int]  # By rank, a number for the node that it was first on.
    logs: dict[str, int] | None = None  # If it is to go on from a snapshot, the sizes that its logs had.


class RankStatus(Message, frozen=True):
    """Rank to launcher, every so often. With `waits`, it can do nothing until it is answered."""

    answers: int
    waits: bool
    rounds: dict[int, int]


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
