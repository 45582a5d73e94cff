"""What the coordinator keeps so that it can rebuild lost servers: a snapshot, and the commits since."""

from collections.abc import Callable
from dataclasses import dataclass

from raymx import messages as m
from raymx.plan.snapshots import snapshot_interval, time_between_losses
from raymx.runtime.generation import Member
from raymx.runtime.holders import Holders
from raymx.runtime.membership import Membership
from raymx.runtime.snapshot_request import SnapshotRequest
from raymx.runtime.work import Recipe, Work
from raymx.snapshot import Snapshot
from raymx.tables.merging import LayerMerger
from raymx.wire.packet import Packet

SHARE_OF_TIME = 0.02  # Under the 3% that is promised, since freeing the last snapshot costs something too.
MOST_LOGGED_BYTES = 256 << 20
LEAST_INTERVAL_S = 1.0
_COPIED_BYTES_PER_S = 2e9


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
        self._losses: list[float] = []  # The times of those that needed a replay.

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

    def note_loss(self) -> None:
        self._losses.append(self._membership.fleet.now())

    def is_due(self) -> bool:
        now = self._membership.fleet.now()
        calm_s = max(LEAST_INTERVAL_S, self._cost_s / SHARE_OF_TIME)
        interval_s = snapshot_interval(self._cost_s, calm_s, time_between_losses(self._began, self._losses, now))
        return now >= self._latest_at + interval_s or self._logged_bytes > MOST_LOGGED_BYTES

    def request_if_due(self, step: int, holders: Holders) -> None:
        """Asks the servers, which are at `step`, for a snapshot, if it is wanted or the time for one has come.

        A wanted one is asked of the replicas too, since by the time of a loss they may have moved on.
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
