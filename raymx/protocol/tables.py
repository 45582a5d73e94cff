"""A Trainer's tables. Their rows go straight between each worker and each server, and not through its home."""

from raymx.protocol.members import Message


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
    """Server to worker: the rows that FetchRows has asked for come along."""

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
