"""What a role sees of the wire, whether that is sockets or local mode's queues."""

import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from raymx.protocol import Message, Peer
from raymx.wire.segment import Segment


class Packet(NamedTuple):
    """A message as it has arrived, with its sender and its arrays."""

    sender: str
    message: Any
    arrays: Sequence[np.ndarray] = ()
    segments: Sequence[Segment] = ()


ReceiveBuffer = Callable[[Message], Sequence[np.ndarray]]


class Network(Protocol):
    """A member's way to send and receive messages.

    Messages to one name arrive in order, or the link closes and both ends get `Closed`.
    """

    peer: Peer  # Our own name and address.
    listened_s: float  # Time spent in `poll`. Silence is measured by it, so that our own delays blame nobody.

    def receive_into(self, buffers: ReceiveBuffer) -> None:
        """From now on, `buffers(message)` names the memory that a message's first arrays are received into."""

    def introduce(self, peer: Peer) -> None:
        """Learn an address. The link opens with the first message."""

    def send(
        self, to: str, message: Message, arrays: Sequence[np.ndarray] = (), segments: Sequence[Segment] = ()
    ) -> None:
        """Queue a message without waiting. The arrays are read as they leave, not copied."""

    def send_with_next(self, to: str, message: Message) -> None:
        """Saves a system call: the message waits for the next one to that name, or else for the next `poll`."""

    def send_snapshot(self, message: Message, arrays: Sequence[np.ndarray]) -> None:
        """Send the coordinator copies of large arrays, in a lane where they delay no other message."""

    def wake(self, errand: Callable[[], None]) -> None:
        """Have the polling thread run `errand`. Unlike the rest, this is for any thread."""

    @property
    def is_sending(self) -> bool:
        """Whether any message is still waiting for its link."""

    def poll(self, timeout_s: float) -> list[Packet]: ...

    def wait_for(self, is_wanted: Callable[[Packet], bool], ends_wait: Callable[[Packet], bool]) -> Packet | None:
        """For a member in the midst of a message. Takes the packet that is wanted, and leaves all others for later."""

    def is_near(self, name: str) -> bool:
        """Whether segments can be sent to `name`."""

    def abandon_receives(self) -> None:
        """Let the rest of any half-received array go to waste."""

    def drop(self, names: Collection[str]) -> None:
        """Close the links to these members."""

    def close(self) -> None: ...


def to_frames(value: Any) -> list[np.ndarray]:
    """Any value, as arrays to send. Its own arrays are not copied where they are contiguous."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [np.frombuffer(part, np.uint8) for part in (memoryview(head), *(buffer.raw() for buffer in buffers))]


def from_frames(arrays: Sequence[np.ndarray]) -> Any:
    return pickle.loads(arrays[0].data, buffers=[array.data for array in arrays[1:]])
