"""What the coordinator keeps so that it can rebuild failed servers: snapshots, and the commits since."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raymx import protocol as m
from raymx.coordinator.holders import Holders
from raymx.coordinator.snapshot_request import DriverRequest, PeerRequest
from raymx.coordinator.work import Recipe, Work
from raymx.plan import snapshots as plan
from raymx.runtime.members import Member
from raymx.runtime.membership import Membership
from raymx.runtime.peer_blobs import PeerBlobs
from raymx.state.snapshot import Snapshot
from raymx.tables.array import LayerMerger
from raymx.wire.packet import Packet

SHARE_OF_TIME = 0.02  # That snapshots may take in a calm run.
MOST_LOGGED_BYTES = 256 << 20
LEAST_INTERVAL_S = 1.0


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
    """The newest snapshot on the driver, every step committed since, and the newer snapshots that servers keep."""

    def __init__(self, membership: Membership, first: Snapshot) -> None:
        self.on_driver = first
        self.blobs = PeerBlobs(membership)
        self.handlers: dict[type, Callable[[Any, Packet], None]] = self.blobs.handlers | {
            m.KeptBlobs: self._on_kept,
            m.Snapped: self._on_snapped,
            m.SnappedRows: self._on_snapped_rows,
            m.WantStripe: self._on_want_stripe,
        }
        self._membership = membership
        self._on_peers: list[Snapshot] = []  # Oldest first.
        self._peer_snapshots = 0  # Since the last on the driver.
        self._log: list[LoggedStep] = []  # From the step after `on_driver`.
        self._logged_bytes = 0
        self._requests: dict[int, DriverRequest | PeerRequest] = {}  # By ticket.
        self._receivers: dict[int, list[Callable[[Snapshot], None]]] = {}  # By the step that they want.
        self._merger = LayerMerger()
        self._began = membership.fleet.now()
        self._latest_at: float | None = self._began  # None: the next snapshot is due at once.
        self._cost_s = 0.0  # Of the last snapshot.
        self._failures: list[float] = []  # The times of those that needed a replay.

    @property
    def latest(self) -> Snapshot:
        return self._on_peers[-1] if self._on_peers else self.on_driver

    def start_from(self, snapshot: Snapshot) -> None:
        """It takes the place of the driver's, which is of the same step."""
        self.on_driver = snapshot
        self._merger = LayerMerger()
        self.abandon_requests()

    def record(self, logged: LoggedStep) -> None:
        self._log.append(logged)
        self._logged_bytes += logged.nbytes

    def step_after(self, step: int) -> LoggedStep:
        return self._log[step - self.on_driver.step]

    def forget_lost(self) -> None:
        """Forgets the snapshots that have lost every copy of a blob. One that has lost any is soon taken again."""
        if not self.blobs.has(self.latest.peer_blobs, copies=2):
            self.hurry()
        self._on_peers = [each for each in self._on_peers if self.blobs.has(each.peer_blobs)]

    # Asking for snapshots.

    def want(self, step: int, receiver: Callable[[Snapshot], None]) -> None:
        """Asks for this step's snapshot on the driver. If servers die first, it is taken as the replay passes there."""
        if step == self.on_driver.step:
            receiver(self.on_driver)
        else:
            self._receivers.setdefault(step, []).append(receiver)

    @property
    def is_wanted(self) -> bool:
        return bool(self._receivers)

    def _under_way(self, step: int) -> list[DriverRequest | PeerRequest]:
        of_step = [each for each in self._requests.values() if each.step == step]
        return [each for each in of_step if each.can_complete(self._membership.is_alive)]

    def covers(self, step: int) -> bool:
        """Whether a snapshot of this step is here or under way."""
        return any(each.step == step for each in (self.on_driver, *self._on_peers)) or bool(self._under_way(step))

    def note_failure(self) -> None:
        self._failures.append(self._membership.fleet.now())

    def hurry(self) -> None:
        """The next snapshot is due at the next commit."""
        self._latest_at = None

    def is_due(self) -> bool:
        now = self._membership.fleet.now()
        calm_s = max(LEAST_INTERVAL_S, self._cost_s / SHARE_OF_TIME)
        between_failures_s = plan.time_between_failures(self._began, self._failures, now)
        interval_s = plan.snapshot_interval(self._cost_s, calm_s, between_failures_s)
        return self._latest_at is None or now >= self._latest_at + interval_s or self._is_log_full

    @property
    def _is_log_full(self) -> bool:
        return self._logged_bytes > MOST_LOGGED_BYTES

    def request_if_due(self, step: int, holders: Holders) -> None:
        """Asks the servers, which are at `step`, for a snapshot, if it is wanted or the time for one has come.

        A wanted one is asked of the replicas too, since by the time of a failure they may have moved on.
        """
        if step in self._receivers:
            living = holders.living(self._membership.is_alive)
            if not any(isinstance(each, DriverRequest) and each.asked == living for each in self._under_way(step)):
                self._ask_for_driver(step, holders, living)
        elif not self._requests and not self._receivers and step > self.latest.step and self.is_due():
            places = plan.choose_keepers([each.node_id for each in holders.servers])
            is_drivers_turn = self._is_log_full or self._peer_snapshots >= plan.PEER_SNAPSHOTS_IN_A_ROW
            if places and not is_drivers_turn and not self.on_driver.tables:
                self._ask_for_peers(step, [[holders.servers[at] for at in each] for each in places])
            else:
                self.request_for_driver(step, holders)

    def request_for_driver(self, step: int, holders: Holders) -> None:
        if not any(isinstance(each, DriverRequest) for each in self._under_way(step)):
            self._ask_for_driver(step, holders, self._first_living(holders))

    def request_for_move(self, step: int, holders: Holders) -> None:
        """For servers that are about to change: each keeps its own share, for the next ones to fetch."""
        if self.on_driver.tables or self.is_wanted:  # A new generation would abandon the one that is wanted.
            self.request_for_driver(step, holders)
        else:
            self._ask_for_peers(step, self._first_living(holders))

    def _first_living(self, holders: Holders) -> list[list[Member]]:
        return [each[:1] for each in holders.living(self._membership.is_alive)]

    def _ask_for_driver(self, step: int, holders: Holders, asked: list[list[Member]]) -> None:
        net = self._membership.net
        ticket = next(self._membership.numbers)
        self._requests[ticket] = DriverRequest(step, self.on_driver, asked, net.listened_s)
        for server in holders.servers:
            places = [place for place, servers in enumerate(asked) if server in servers]
            net.send(server.name, m.Snap(ticket, places=places, since=self.on_driver.step))

    def _ask_for_peers(self, step: int, keepers: list[list[Member]]) -> None:
        net = self._membership.net
        ticket = next(self._membership.numbers)
        self._requests[ticket] = PeerRequest(step, keepers, self.blobs, net.listened_s)
        for place, servers in enumerate(keepers):
            net.send(servers[0].name, m.Snap(ticket, places=[place], keepers=[[each.name for each in servers]]))

    def fetch_latest(self) -> None:
        """Has the newest snapshot brought from its keepers to the driver, in the course of some later wait."""
        snapshot = self.latest
        self.blobs.fetch(snapshot.peer_blobs, lambda blobs: self._add(snapshot.with_blobs(blobs)), asks_all=True)

    def abandon_requests(self) -> None:
        """The servers have changed, so the snapshots under way will never be whole."""
        self._requests.clear()
        self.blobs.abandon_fetches()

    def abandon_peer_requests(self) -> None:
        """A link between two servers may have broken, with a copy on it."""
        self._requests = {ticket: each for ticket, each in self._requests.items() if isinstance(each, DriverRequest)}

    # Receiving them.

    def _on_snapped_rows(self, message: m.SnappedRows, packet: Packet) -> None:
        if isinstance(request := self._requests.get(message.ticket), DriverRequest):
            request.add_rows(message, packet)

    def _on_snapped(self, message: m.Snapped, packet: Packet) -> None:
        if request := self._requests.get(message.ticket):
            request.add_share(message, packet)
            self._finish_if_complete(message.ticket)

    def _on_kept(self, message: m.KeptBlobs, packet: Packet) -> None:
        self.blobs.handlers[m.KeptBlobs](message, packet)
        if message.extents and (ticket := m.ticket_of(message.extents[0].name)) in self._requests:
            self._finish_if_complete(ticket)

    def _finish_if_complete(self, ticket: int) -> None:
        request = self._requests[ticket]
        if not request.is_complete:
            return
        del self._requests[ticket]
        waited_s = self._membership.net.listened_s - request.began
        self._latest_at = self._membership.fleet.now()
        if isinstance(request, DriverRequest):
            self._cost_s = request.cost_s(waited_s)
            self._add(request.finish(self._merger))
        else:
            self._cost_s = waited_s
            self._add(request.finish())

    def _add(self, snapshot: Snapshot) -> None:
        """Keeps an older snapshot too, until every blob of the new one has two copies."""
        if snapshot.peer_blobs and snapshot.step > self.latest.step:
            is_safe = self.blobs.has(snapshot.peer_blobs, copies=2)
            self._on_peers = [snapshot] if is_safe else [*self._on_peers[:1], snapshot]
            self._peer_snapshots += 1
        elif not snapshot.peer_blobs:
            self._add_on_driver(snapshot)
        self.blobs.keep_only((name for each in self._on_peers for name in each.peer_blobs), self._requests)

    def _add_on_driver(self, snapshot: Snapshot) -> None:
        if snapshot.step > self.on_driver.step:
            del self._log[: snapshot.step - self.on_driver.step]
            self.on_driver = snapshot
            self._on_peers = [each for each in self._on_peers if each.step > snapshot.step]
            self._peer_snapshots = 0
            self._logged_bytes = sum(logged.nbytes for logged in self._log)
        for receiver in self._receivers.pop(snapshot.step, ()):
            receiver(snapshot)

    def _on_want_stripe(self, message: m.WantStripe, packet: Packet) -> None:
        if message.generation == self._membership.generation.number:
            arrays = [array.read(message.stripe) for array in self.on_driver.tables[message.key]]
            self._membership.net.send(packet.sender, m.Stripe(message.generation, message.key, message.stripe), arrays)
