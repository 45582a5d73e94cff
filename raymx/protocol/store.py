"""The requests of a rank's kvstore, and operations across ranks or slices. Each request gets an Answer."""

from typing import Any

import msgspec

from raymx.protocol.members import Message
from raymx.protocol.weights import Holdings, KeySpec


class Request(Message, frozen=True):
    """The base of the messages that get an Answer."""

    ticket: int


class Answer(Message, frozen=True):
    """The reply to the Request with this ticket. Its results come along."""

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


class TensorForm(msgspec.Struct, frozen=True, array_like=True):
    """The dtype and shape of one tensor of a collective."""

    name: str  # For errors only.
    dtype: str
    shape: tuple[int, ...]


class Collective(msgspec.Struct, frozen=True, array_like=True):
    """An operation across ranks or slices, as one of them has called it."""

    kind: str  # See raymx.plan.collectives.
    settings: dict[str, Any]  # All must give the same.
    tensors: list[TensorForm]


class Contribute(Request, frozen=True):
    """Rank or worker to server: one member's arrays come along. Answer when all members' are here under this key.

    A slice may offer a board, as a segment. If all do, all the boards come with the answer.
    """

    attempt: int  # The ticket of a Trainer's order. 0 in a script.
    key: str
    title: str  # For errors.
    members: list[int]  # Ranks, or the slices of a step.
    member: int
    call: Collective


class Stalled(Message, frozen=True):
    """Worker to server: this slice is finished or blocked, and sends nothing until it gets a further answer."""

    attempt: int
    member: int
    total: int
    answers: int


class CountDead(Request, frozen=True):
    """Rank to launcher: how many of these nodes are dead, or have been silent for this long?"""

    node_id: int
    silent_s: float


class KeepWhole(Message, frozen=True):
    """Rank to launcher to ranks: this store's optimizer needs whole tensors. Only one rank need set an optimizer."""

    store: int
    rounds: dict[int, int]  # By group, those that come before it. A slower rank may have yet to push in them.
    tables_too: bool  # It does not even work row by row.
