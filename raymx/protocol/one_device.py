"""What a one-device script says to its members. The script's process is their coordinator.

A worker's *home* holds the weights for it, and takes its gradients: on the script's node that is the script, and
elsewhere a server. The homes form a *chain* that begins with the script. Weights go down it and sums come up it, so the
script's link carries the model once each way, however many nodes there are.
"""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from raymx.protocol.members import Message, Peer


@dataclass(frozen=True)
class PassJob:
    """What the members of such a run load, in place of a Trainer's job."""

    device: str


class Piece(NamedTuple):
    """Some values of one tensor, within a buffer that has those of a whole network."""

    tensor: int
    start: int  # In bytes, as is the next.
    stop: int
    dtype: str


class JoinChain(Message, frozen=True):
    """Script to server: these are your neighbours in this generation. Answer with Serving."""

    generation: int
    upper: Peer
    lower: Peer | None


class Values(Message, frozen=True):
    """Home to the next: these pieces of a network's weights have changed, and come along."""

    generation: int
    weights: int  # The number of the buffer.
    nbytes: int  # Of all of it.
    pieces: list[Piece]
    version: int | None  # Of the whole buffer, if no more pieces follow.


class WantWeights(Message, frozen=True):
    """Worker to server: tell me when you have this version."""

    generation: int
    weights: int
    version: int
    wants_memory: bool


class HaveWeights(Message, frozen=True):
    """Home to worker: the buffer has this version. Its memory comes along, if the worker lacks it."""

    generation: int
    weights: int
    version: int


class PassSlice(msgspec.Struct, frozen=True, array_like=True):
    """One slice of a call."""

    index: int
    seed: int
    check: int  # The hash of what the script has traced for it. 0 for a graph, which is the same everywhere.


class Pass(Message, frozen=True):
    """Script to worker: one half of a call. Each slice's arrays come along. Answer with Passed."""

    generation: int
    ticket: int
    call: int
    weights: int
    version: int
    slices: list[PassSlice]
    total: int  # Slices in the call.


class Forward(Pass, frozen=True):
    """Script to worker: run these slices forward."""

    program: int  # The key of its broadcast.
    marked: list[int]  # The inputs whose gradients the backward pass will be asked for.


class Backward(Pass, frozen=True):
    """Script to worker: run these slices backward.

    The worker forgets the call afterwards.
    """

    is_training: bool
    inputs: list[int]  # Those whose gradients are wanted.
    pieces: list[Piece]  # Of the dense weights whose gradients are wanted. They go to the home.
    at_home: tuple[int, int]  # The slices of all its workers.


class LoadRows(Message, frozen=True):
    """Script to worker: answer with these items of the broadcast data set."""

    generation: int
    ticket: int
    data_set: int
    rows: list[list[int]]  # By slice.
    seeds: list[int]  # Likewise. If there are none, loading must not draw random numbers.


class Passed(Message, frozen=True):
    """Worker to script: an order is done, and its results come along."""

    generation: int
    ticket: int
    seconds: float


class Gradients(Message, frozen=True):
    """Worker to its home: my buffers have the gradients of these slices. Those that you lack come along."""

    generation: int
    ticket: int
    weights: int
    slices: list[int]
    total: int
    at_home: tuple[int, int]
    pieces: list[Piece]


class PartialSum(Message, frozen=True):
    """Server to the home above: the next few pieces of the sum of all slices from mine on."""

    generation: int
    ticket: int


class Forget(Message, frozen=True):
    """Script to member: these are needed no more."""

    generation: int
    calls: list[int]
    programs: list[int]
    weights: list[int]
