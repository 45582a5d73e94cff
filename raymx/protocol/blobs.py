"""The snapshot store: named arrays that servers keep in memory for their driver.

A blob never changes. Its name begins with the ticket of the snapshot that made it, so no name is used twice.
"""

import msgspec

from raymx.protocol.members import Message


def blob_name(ticket: int, *parts: object) -> str:
    return ".".join(map(str, (ticket, *parts)))


def ticket_of(name: str) -> int:
    return int(name.partition(".")[0])


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """A run of a blob's values. It is measured and sliced like the flat array that it stands for."""

    name: str
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, within: slice) -> "Extent":
        return Extent(self.name, self.start + within.start, self.start + within.stop)


class KeepBlobs(Message, frozen=True):
    """Server or rank to server: keep the arrays that come along under these names."""

    names: list[str]


class KeptBlobs(Message, frozen=True):
    """Server to coordinator: I hold these blobs."""

    extents: list[Extent]


class FetchBlobs(Message, frozen=True):
    """Server or coordinator to server: send these parts of your blobs.

    If a blob has been dropped, the request is obsolete and gets no answer.
    """

    ticket: int
    extents: list[Extent]


class FetchedBlobs(Message, frozen=True):
    """The answer to FetchBlobs. The arrays come along."""

    ticket: int
    extents: list[Extent]


class DropBlobs(Message, frozen=True):
    """Coordinator to server: no snapshot needs these any more."""

    names: list[str]
