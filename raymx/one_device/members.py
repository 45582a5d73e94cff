"""The script's side of its members: forms them into a chain, sends orders, and waits for the answers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from raymx import protocol as m
from raymx.coordinator.assigner import SliceAssigner
from raymx.errors import RaymxError, WorkerError
from raymx.one_device.buffers import in_messages, piece_in
from raymx.one_device.chain import Summands
from raymx.one_device.weights import SharedWeights
from raymx.plan.membership import patience_s
from raymx.protocol import one_device as p
from raymx.runtime.members import Member
from raymx.runtime.membership import Membership
from raymx.runtime.waiter import Abandoned, Disrupted, Waiter
from raymx.wire.packet import Packet, from_frames

T = TypeVar("T")
_LOOK_S = 0.5  # Between two looks for new members, while no call is cut.
_TRIES = 3  # Of work in which a member raises.


class Members:
    """The workers and servers of a one-device script."""

    def __init__(
        self, membership: Membership, tell: Callable[[str], None], report_wait: Callable[[str, float], None]
    ) -> None:
        self.membership = membership
        self.assigner = SliceAssigner(membership.settings, tell)
        self.workers: list[Member] = []  # In the order of the chain.
        self.homes: dict[str, str] = {}  # By worker.
        self.summands = Summands()
        self.is_giving_up = False  # Ends any wait in Abandoned. It is for any thread.
        self.compute_s = 0.0  # Of the slowest worker in each order, so far.
        self._net = membership.net
        self._first_server = ""
        self._serving = 0
        self._ticket = 0
        self._owing: set[str] = set()
        self._have_answered: set[str] = set()  # A worker's first pass may take long.
        self._answers: dict[str, Packet] = {}
        self._shown: set[tuple[str, int]] = set()  # Workers, with the weights whose memory they have got from us.
        self._is_new_work = False
        self._began_s = 0.0  # Like the next, on the clock of time spent listening.
        self._all_busy_s = 0.0
        self._assigned: list[Member] = []
        self._looked_at = 0.0
        handlers: dict[type, Callable[[Any, Packet], None]] = {
            m.Serving: self._on_serving,
            m.Unreachable: membership.on_unreachable,
            p.Passed: self._on_passed,
            p.Gradients: self._on_summand,
            p.PartialSum: self._on_summand,
        }
        self._waiter = Waiter(membership, handlers, report_wait, self._replace_hung_workers)
        job = p.PassJob(membership.settings.device)
        membership.load(job, job)

    @property
    def generation(self) -> int:
        return self.membership.generation.number

    # Forming generations.

    def take_in_changes(self) -> None:
        """Between two calls: lets members join and leave."""
        if (now := self.membership.fleet.now()) > self._looked_at + _LOOK_S:
            self._looked_at = now
            self._net.wake(lambda: None)  # So that it does not wait.
            self._waiter.listen()
        if self.membership.has_changed:
            self.membership.end_generation()
        self.despite_failures(lambda: None, "starting up")

    def despite_failures(self, action: Callable[[], T], doing: str) -> T:
        """Calls `action` on a working generation, and again on a new one whenever a failure cuts it short.

        A member's exception counts only if it keeps coming. The script's process then takes the work over and rounds
        differently, which one that passes, such as a MemoryError, must not bring about.
        """
        membership = self.membership
        if self._waiter.is_reporting:
            raise RaymxError("the run is waiting for its workers, so a callback cannot call a network just now")
        tries_left = _TRIES
        while True:
            try:
                while not membership.is_intact:
                    self._regroup(doing)
                return action()
            except Disrupted:
                continue
            except WorkerError:
                membership.end_generation()
                tries_left -= 1
                if not tries_left:
                    raise
            except BaseException:
                membership.end_generation()  # A new one clears what is half done.
                raise

    def _regroup(self, doing: str) -> None:
        membership = self.membership
        membership.dismiss_leavers(staying=())
        self._waiter.for_members(lambda: self.is_giving_up)
        if membership.is_hopeless:
            raise membership.hopeless_error(doing)
        if any(each.leaving for each in membership.members.values()):
            return
        generation = membership.form_generation(keeps_order=False)
        here = self._net.peer.node_id
        near = [each for each in generation.workers if each.node_id == here]
        far = [each for each in generation.workers if here != each.node_id == generation.homes[each.name].node_id]
        if not near + far:
            self._wait(lambda: membership.has_changed, "a server to start beside the workers")
            membership.end_generation()
            return
        self.workers = near + far
        self.homes = {each.name: m.COORDINATOR for each in near}
        self.homes |= {each.name: generation.homes[each.name].name for each in far}
        self.summands = Summands()
        self._shown = set()
        self._form_chain({each.name: each.peer for each in generation.servers if each.peer})
        self.assigner.use_workers(self.workers)

    def _form_chain(self, servers: dict[str, m.Peer]) -> None:
        chain = [servers[name] for name in dict.fromkeys(self.homes.values()) if name != m.COORDINATOR]
        self._first_server = chain[0].name if chain else ""
        self._serving = 0
        for upper, server, lower in zip([self._net.peer, *chain], chain, [*chain[1:], None]):
            self._net.send(server.name, p.JoinChain(self.generation, upper, lower))
        self._wait(lambda: self._serving == len(chain), "the servers")
        adder = next(iter(servers.values()))
        for name, home in self.homes.items():
            self._net.send(name, m.Attach(self.generation, servers.get(home, self._net.peer), 1, adder))

    def _on_serving(self, message: m.Serving, packet: Packet) -> None:
        self._serving += message.generation == self.generation

    def _wait(self, is_done: Callable[[], object], what: str) -> None:
        self._waiter.until(lambda: is_done() or self.is_giving_up, what)
        if self.is_giving_up:
            raise Abandoned

    # Orders.

    def forget(self, calls: list[int], programs: list[int], weights: list[int]) -> None:
        message = p.Forget(self.generation, calls, programs, weights)
        for member in self.membership.workers + (self.membership.servers if weights else ()):
            self._net.send_with_next(member.name, message)
        for key in programs:
            self.membership.fleet.unshare(key)
        self.summands.forget(weights)
        self._shown = {each for each in self._shown if each[1] not in weights}

    def publish(self, weights: SharedWeights, workers: Sequence[str]) -> None:
        """Lets these workers read the weights as they are now."""
        for name in workers:
            if self.homes[name] == m.COORDINATOR and (name, weights.number) not in self._shown:
                self._shown.add((name, weights.number))
                self._net.send(name, p.HaveWeights(self.generation, weights.number, 0), segments=[weights.segment])
        if all(self.homes[name] == m.COORDINATOR for name in workers):
            return
        messages = in_messages(weights.take_unsent(self.generation))
        for pieces in messages:
            version = weights.version if pieces is messages[-1] else None
            values = p.Values(self.generation, weights.number, weights.layout.nbytes, pieces, version)
            self._net.send(self._first_server, values, [piece_in(weights.segment.bytes, each) for each in pieces])

    def new_ticket(self) -> int:
        self._ticket = next(self.membership.numbers)
        self._owing = set()
        self._answers = {}
        self.summands.begin(self._ticket)
        return self._ticket

    def send(self, worker: str, order: m.Message, arrays: Sequence[Any] = ()) -> None:
        self._owing.add(worker)
        self._net.send(worker, order, arrays)

    def await_answers(self, what: str, *, is_new: bool, and_until: Callable[[], object] = lambda: True) -> list[Any]:
        """The results of each worker, in their order. Work that `is_new` may have to import the script's modules."""
        self._assigned = [each for each in self.workers if each.name in self._owing]
        self._is_new_work = is_new
        self._began_s = self._net.listened_s
        self._all_busy_s = 0.0
        try:
            self._wait(lambda: not self._owing and and_until(), what)
            answers = [self._answers[each.name] for each in self._assigned]
        finally:
            self._assigned = []
        self.compute_s += max(each.message.seconds for each in answers)
        return [from_frames(each.arrays) for each in answers]

    def _on_passed(self, message: p.Passed, packet: Packet) -> None:
        if message.ticket == self._ticket:
            self._owing.discard(packet.sender)
            self._answers[packet.sender] = packet
            self._have_answered.add(packet.sender)

    def _on_summand(self, message: p.Gradients | p.PartialSum, packet: Packet) -> None:
        if message.generation == self.generation:
            self.summands.add(packet)

    def _replace_hung_workers(self) -> None:
        """Their slices are alike, so a worker hangs if it takes ten times as long as another has taken."""
        busy = [each for each in self._assigned if each.name in self._owing and each.beat.where]
        if len(busy) == len(self._assigned):
            self._all_busy_s = self._net.listened_s - self._began_s
        for worker in busy:
            is_first = self._is_new_work or worker.name not in self._have_answered
            if worker.beat.busy_s > patience_s(self._all_busy_s, is_first=is_first):
                where = f"{worker.beat.busy_s:.0f} s at {worker.beat.where}"
                self.membership.declare_failed(worker, f"it hung for {where}, so the others do its work")
