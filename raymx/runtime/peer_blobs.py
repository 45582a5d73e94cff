"""The driver's side of the snapshot store: which servers keep which blobs. Trainers and scripts share it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from raymx import protocol as m
from raymx.runtime.members import Member
from raymx.runtime.membership import Membership
from raymx.wire.packet import Packet

Blobs = dict[str, np.ndarray]


class _Fetch(NamedTuple):
    """Blobs that are on their way to the driver."""

    missing: set[str]
    blobs: Blobs
    receiver: Callable[[Blobs], None]


class PeerBlobs:
    """The manifest of the blobs that the servers keep."""

    def __init__(self, membership: Membership) -> None:
        self.extents: dict[str, m.Extent] = {}  # By name, the whole blob.
        self.handlers: dict[type, Callable[[Any, Packet], None]] = {
            m.KeptBlobs: self._on_kept,
            m.FetchedBlobs: self._on_fetched,
        }
        self._membership = membership
        self._keepers: dict[str, list[Member]] = defaultdict(list)
        self._fetches: dict[int, _Fetch] = {}  # By ticket.
        self._pinned: Callable[[], Iterable[str]] = tuple

    def pin(self, names: Callable[[], Iterable[str]]) -> None:
        """The blobs that `names()` lists are never dropped. A submitted run's next driver would need them."""
        self._pinned = names

    def _on_kept(self, message: m.KeptBlobs, packet: Packet) -> None:
        if server := self._membership.members.get(packet.sender):
            for extent in message.extents:
                self.extents[extent.name] = extent
                self._keepers[extent.name].append(server)

    def keepers_of(self, name: str) -> list[Member]:
        """Those that live."""
        return list(filter(self._membership.is_alive, self._keepers.get(name, ())))

    def has(self, names: Iterable[str], copies: int = 1) -> bool:
        return all(len(self.keepers_of(name)) >= copies for name in names)

    def by_keeper(self, names: Iterable[str]) -> dict[Member, list[str]]:
        found = defaultdict(list)
        for name in names:
            for keeper in self.keepers_of(name):
                found[keeper].append(name)
        return dict(found)

    def lasting_keepers(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Like `by_keeper`, with the names under which a submitted run's next driver finds the servers."""
        return {self._membership.fleet.lasting_name(each.name): own for each, own in self.by_keeper(names).items()}

    def keep_only(self, names: Iterable[str], open_tickets: Collection[int] = ()) -> None:
        """The blobs of the snapshots that are still being taken, under `open_tickets`, stay too."""
        needed = {*names, *self._pinned(), *(name for each in self._fetches.values() for name in each.missing)}
        unused = [name for name in self.extents if name not in needed and m.ticket_of(name) not in open_tickets]
        for keeper, own in self.by_keeper(unused).items():
            self._membership.net.send(keeper.name, m.DropBlobs(own))
        for name in unused:
            del self.extents[name]
            del self._keepers[name]

    def fetch(self, names: Collection[str], receiver: Callable[[Blobs], None], *, asks_all: bool) -> None:
        """`receiver` gets the blobs in the course of some later wait. After a failure, a keeper may be silently dead.

        So the caller then `asks_all` of them, and the first answers count.
        """
        ticket = next(self._membership.numbers)
        self._fetches[ticket] = _Fetch(set(names), {}, receiver)
        for keeper, own in self.by_keeper(names).items():
            wanted = [self.extents[name] for name in own if asks_all or self.keepers_of(name)[0] is keeper]
            self._membership.net.send(keeper.name, m.FetchBlobs(ticket, wanted))

    @property
    def is_fetching(self) -> bool:
        return any(self.has(each.missing) for each in self._fetches.values())

    def abandon_fetches(self) -> None:
        self._fetches.clear()

    def _on_fetched(self, message: m.FetchedBlobs, packet: Packet) -> None:
        if fetch := self._fetches.get(message.ticket):
            fetch.blobs.update((extent.name, array) for extent, array in zip(message.extents, packet.arrays))
            fetch.missing.difference_update(extent.name for extent in message.extents)
            if not fetch.missing:
                del self._fetches[message.ticket]
                fetch.receiver(fetch.blobs)
