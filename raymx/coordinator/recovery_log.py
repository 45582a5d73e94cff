"""What the coordinator keeps so that it can rebuild failed servers: a snapshot, and the commits since."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raymx import protocol as m
from raymx.coordinator.holders import Holders
from raymx.coordinator.work import Recipe, Work
from raymx.plan.snapshots import snapshot_interval, time_between_failures
from raymx.runtime.members import Member
from raymx.runtime.membership import Membership
from raymx.state.snapshot import Snapshot
from raymx.tables.array import Layer, LayerMerger, Patch, places_by_stripe
from raymx.tables.scratch import ScratchFile
from raymx.wire.packet import Packet

Slot = tuple[int, int]  # A table's key, and the place of one of its arrays.
SHARE_OF_TIME = 0.02  # Under the 3% that is promised, since freeing the last snapshot costs something too.
MOST_LOGGED_BYTES = 256 << 20
LEAST_INTERVAL_S = 1.0
_COPIED_BYTES_PER_S = 2e9


class SnapshotRequest:
    """A table's changed rows go to disk as they come. They count once their sender's whole share is here."""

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

    def sizes(self) -> tuple[int, int]:
        """The bytes that were sent; and of those, the ones that a longer interval would not have made many more."""
        sent = self._snapshot.nbytes
        fixed = sent
        for (key, slot), patches in self._patches.items():
            nbytes = sum(patch.values.nbytes for patch in patches)
            sent += nbytes
            fixed += nbytes if 2 * nbytes > self._tables[key][slot].nbytes else 0
        return sent, fixed


@dataclass(frozen=True)
class LoggedStep:
    """Enough to compute a committed step again, to the bit."""

    work: Work
    recipe: Recipe
    learning_rate: float
    rescale: float

    @property
    def nbytes(self) -> int:
        return self.work.nbytes + len(self.recipe.state)


class RecoveryLog:
    """The latest snapshot, and every step that has been committed since."""

    def __init__(self, membership: Membership, first: Snapshot) -> None:
        self.latest = first
        self._membership = membership
        self._log: list[LoggedStep] = []  # From the step after `latest`.
        self._logged_bytes = 0
        self._requests: dict[int, SnapshotRequest] = {}  # By ticket.
        self._receivers: dict[int, list[Callable[[Snapshot], None]]] = {}  # By the step that they want.
        self._merger = LayerMerger()
        self._began = membership.fleet.now()
        self._latest_at = self._began
        self._cost_s = 0.0  # Of the last snapshot.
        self._failures: list[float] = []  # The times of those that needed a replay.

    def start_from(self, snapshot: Snapshot) -> None:
        """It takes the place of the latest, which is of the same step."""
        self.latest = snapshot
        self._merger = LayerMerger()
        self.abandon_requests()

    def record(self, logged: LoggedStep) -> None:
        self._log.append(logged)
        self._logged_bytes += logged.nbytes

    def step_after(self, step: int) -> LoggedStep:
        return self._log[step - self.latest.step]

    def want(self, step: int, receiver: Callable[[Snapshot], None]) -> None:
        """Asks for the snapshot of this step. If servers die first, it is taken as the replay passes that step."""
        if step == self.latest.step:
            receiver(self.latest)
        else:
            self._receivers.setdefault(step, []).append(receiver)

    @property
    def is_wanted(self) -> bool:
        return bool(self._receivers)

    def _under_way(self) -> list[SnapshotRequest]:
        return [each for each in self._requests.values() if each.can_complete(self._membership.is_alive)]

    def covers(self, step: int) -> bool:
        """Whether a snapshot of this step is here or under way."""
        return self.latest.step == step or any(each.step == step for each in self._under_way())

    def note_failure(self) -> None:
        self._failures.append(self._membership.fleet.now())

    def is_due(self) -> bool:
        now = self._membership.fleet.now()
        calm_s = max(LEAST_INTERVAL_S, self._cost_s / SHARE_OF_TIME)
        interval_s = snapshot_interval(self._cost_s, calm_s, time_between_failures(self._began, self._failures, now))
        return now >= self._latest_at + interval_s or self._logged_bytes > MOST_LOGGED_BYTES

    def request_if_due(self, step: int, holders: Holders) -> None:
        """Asks the servers, which are at `step`, for a snapshot, if it is wanted or the time for one has come.

        A wanted one is asked of the replicas too, since by the time of a failure they may have moved on.
        """
        if step in self._receivers:
            living = holders.living(self._membership.is_alive)
            if not any(each.step == step and each.asked == living for each in self._under_way()):
                self._request(step, holders, living)
        elif not self._requests and not self._receivers and step > self.latest.step and self.is_due():
            self.request(step, holders)

    def request(self, step: int, holders: Holders) -> None:
        if not self.covers(step):
            self._request(step, holders, [each[:1] for each in holders.living(self._membership.is_alive)])

    def _request(self, step: int, holders: Holders, asked: list[list[Member]]) -> None:
        net = self._membership.net
        ticket = next(self._membership.numbers)
        self._requests[ticket] = SnapshotRequest(step, self.latest, asked, net.listened_s)
        for server in holders.servers:
            places = [place for place, servers in enumerate(asked) if server in servers]
            net.send(server.name, m.Snap(ticket, places=places, since=self.latest.step))

    def abandon_requests(self) -> None:
        """The servers have changed, so the snapshots under way will never be whole."""
        self._requests.clear()

    def on_snapped_rows(self, message: m.SnappedRows, packet: Packet) -> None:
        if request := self._requests.get(message.ticket):
            request.add_rows(message, packet)

    def on_snapped(self, message: m.Snapped, packet: Packet) -> None:
        if not (request := self._requests.get(message.ticket)):
            return
        request.add_share(message, packet)
        if not request.is_complete:
            return
        del self._requests[message.ticket]
        sent, fixed = request.sizes()
        waited_s = self._membership.net.listened_s - request.began
        self._cost_s = max(waited_s * fixed / max(1, sent), fixed / _COPIED_BYTES_PER_S)
        snapshot = request.finish(self._merger)
        if snapshot.step > self.latest.step:
            del self._log[: snapshot.step - self.latest.step]
            self.latest = snapshot
            self._logged_bytes = sum(logged.nbytes for logged in self._log)
        self._latest_at = self._membership.fleet.now()
        for receiver in self._receivers.pop(snapshot.step, ()):
            receiver(snapshot)

    def on_want_stripe(self, message: m.WantStripe, packet: Packet) -> None:
        if message.generation == self._membership.generation.number:
            arrays = [array.read(message.stripe) for array in self.latest.tables[message.key]]
            self._membership.net.send(packet.sender, m.Stripe(message.generation, message.key, message.stripe), arrays)
