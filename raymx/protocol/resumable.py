"""How the launcher and the ranks agree on a snapshot of their resumable loops.

A rank's *clock* counts what it has done together with all other ranks: rounds, barriers and collectives. States that
the ranks had at the same clock belong together, wherever in their loops they were. What only some ranks do together
is counted apart, in *set clocks*, each named by those ranks.
"""

import msgspec

from raymx.protocol.members import Message
from raymx.protocol.store import Request


def set_name(ranks: tuple[int, ...]) -> str:
    return " ".join(map(str, ranks))


def ranks_in(name: str) -> list[int]:
    return list(map(int, name.split()))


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
    seeds: tuple[int, int] | None = None  # For `random` and MXNet.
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
    """Rank to launcher: the answer to AskClock."""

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
    keepers: list[str] = []  # The servers to send them to, in place of the launcher.


class Fingerprint(Message, frozen=True):
    """Rank to launcher: a hash of what this step computed."""

    step: int
    value: int
