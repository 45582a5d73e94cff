"""One snapshot of a Trainer's servers, while its shares come in."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from raymx import protocol as m
from raymx.runtime.members import Member
from raymx.runtime.peer_blobs import PeerBlobs
from raymx.state.snapshot import Snapshot
from raymx.tables.array import Layer, LayerMerger, Patch, places_by_stripe
from raymx.tables.scratch import ScratchFile
from raymx.wire.packet import Packet

Slot = tuple[int, int]  # A table's key, and the place of one of its arrays.
_COPIED_BYTES_PER_S = 2e9


class DriverRequest:
    """A snapshot that the driver takes.

    A table's changed rows go to disk as they come. They count once their sender's whole share is here.
    """

    def __init__(self, step: int, before: Snapshot, asked: Sequence[Sequence[Member]], began: float) -> None:
        """`asked` has, by owner, the servers that were asked for its share."""
        self.step = step
        self.asked = asked
        self.began = began
        self._snapshot = Snapshot(step, [])
        self._tables = before.tables
        self._table_forms = {key: form for key, form in before.forms.items() if key in self._tables}
        self._missing = dict(enumerate(asked))
        self._file: ScratchFile | None = None
        self._arriving: dict[tuple[str, int], list[tuple[Slot, Patch]]] = defaultdict(list)  # By sender and owner.
        self._patches: dict[Slot, list[Patch]] = defaultdict(list)

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def can_complete(self, is_alive: Callable[[Member], bool]) -> bool:
        return all(any(map(is_alive, servers)) for servers in self._missing.values())

    def add_rows(self, message: m.SnappedRows, packet: Packet) -> None:
        if message.place not in self._missing:
            return
        self._file = self._file or ScratchFile()
        ids, *arrays = packet.arrays
        places = places_by_stripe(ids, self._tables[message.key][0].stripes)
        stored_ids = self._file.append(ids)
        for slot, array in enumerate(arrays):
            patch = Patch(stored_ids, self._file.append(array), places)
            self._arriving[packet.sender, message.place].append(((message.key, slot), patch))

    def add_share(self, message: m.Snapped, packet: Packet) -> None:
        if message.place in self._missing:
            del self._missing[message.place]
            self._snapshot.add(message.holdings, packet.arrays)
            for slot, patch in self._arriving.pop((packet.sender, message.place), ()):
                self._patches[slot].append(patch)

    def finish(self, merger: LayerMerger) -> Snapshot:
        self._snapshot.forms |= self._table_forms
        for key, arrays in self._tables.items():
            self._snapshot.tables[key] = [
                merger.add_layer((key, slot), array, Layer(self._patches[key, slot]))
                for slot, array in enumerate(arrays)
            ]
        return self._snapshot

    def _sizes(self) -> tuple[int, int]:
        """The bytes that were sent; and of those, the ones that a longer interval would not have made many more."""
        sent = self._snapshot.nbytes
        fixed = sent
        for (key, slot), patches in self._patches.items():
            nbytes = sum(patch.values.nbytes for patch in patches)
            sent += nbytes
            fixed += nbytes if 2 * nbytes > self._tables[key][slot].nbytes else 0
        return sent, fixed

    def cost_s(self, waited_s: float) -> float:
        sent, fixed = self._sizes()
        return max(waited_s * fixed / max(1, sent), fixed / _COPIED_BYTES_PER_S)


class PeerRequest:
    """A snapshot that the servers keep. The driver gets only its manifest."""

    def __init__(self, step: int, keepers: Sequence[Sequence[Member]], blobs: PeerBlobs, began: float) -> None:
        """`keepers` are by owner. The first of each is asked for the share."""
        self.step = step
        self.keepers = keepers
        self.began = began
        self._blobs = blobs
        self._shares: dict[int, tuple[m.Holdings, list[str]]] = {}  # By owner, with the names of its blobs.

    @property
    def is_complete(self) -> bool:
        if len(self._shares) < len(self.keepers):
            return False
        # A keeper gets all of a share's blobs in one message.
        return all(self._blobs.has(names[:1], len(self.keepers[at])) for at, (_, names) in self._shares.items())

    def can_complete(self, is_alive: Callable[[Member], bool]) -> bool:
        return all(is_alive(each) for keepers in self.keepers for each in keepers)

    def add_share(self, message: m.Snapped, packet: Packet) -> None:
        names = [m.blob_name(message.ticket, message.place, at) for at in range(len(message.holdings.chunks))]
        self._shares[message.place] = (message.holdings, names)

    def finish(self) -> Snapshot:
        snapshot = Snapshot(self.step, [])
        for holdings, names in self._shares.values():
            snapshot.add(holdings, [self._blobs.extents[name] for name in names])
            snapshot.peer_blobs += names
        return snapshot
