"""The driver's waits. Each handles messages meanwhile, and is reported when it grows long."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from raymx import protocol as m
from raymx.errors import ClusterError
from raymx.runtime.membership import Membership
from raymx.wire.packet import Packet

Handlers = Mapping[type, Callable[[Any, Packet], None]]
_LEAST_LATE_S = 2.0
_QUEUED_S = 5.0  # A worker that has room has said Hello by then.
_FIRST_LATE_S = 30.0  # Before there is a usual time for a step.


class Disrupted(Exception):
    """The generation has lost a member or a link."""


class Abandoned(Exception):
    """The run was stopped while it was waiting."""


class Waiter:
    """Waits for a condition while it handles the members' messages."""

    def __init__(
        self,
        membership: Membership,
        handlers: Handlers,
        report: Callable[[str, float], None],
        on_slow: Callable[[], None] = lambda: None,
    ) -> None:
        """`report(what, seconds)` is called at doubling intervals during a long wait, and `on_slow` all through it."""
        self.is_reporting = False  # User code that runs in `report` must not start another wait.
        self._membership = membership
        self._handlers = handlers
        self._report = report
        self._on_slow = on_slow
        self._usual_s: float | None = None

    def note_step_time(self, seconds: float) -> None:
        self._usual_s = seconds if self._usual_s is None else 0.9 * self._usual_s + 0.1 * seconds

    def listen(self) -> None:
        """Handles what has arrived, and then raises what a member has raised, if one has."""
        failures = []
        for packet in self._membership.poll():
            if handler := self._handlers.get(type(packet.message)):
                handler(packet.message, packet)
            elif isinstance(packet.message, m.Failed):
                failures.append(packet)
        for packet in failures:
            self._membership.raise_if_current(packet.sender, packet.message)

    def until(self, is_done: Callable[[], object], what: str) -> None:
        """Raises Disrupted at any failure."""
        membership = self._membership
        disruptions = membership.disruptions
        began = membership.net.listened_s
        late_s = _FIRST_LATE_S if self._usual_s is None else max(_LEAST_LATE_S, 10 * self._usual_s)
        while not is_done():
            self.listen()
            if (waited_s := membership.net.listened_s - began) > late_s:
                late_s *= 2
                self._report_wait(f"{what}: {self._who_is_late()}", waited_s)
            if membership.disruptions != disruptions:
                raise Disrupted
            if waited_s > _LEAST_LATE_S:
                self._on_slow()

    def for_members(self, gives_up: Callable[[], object]) -> None:
        """Returns when enough are ready, or when there is no hope of that."""
        try:
            self._await_members(gives_up)
        finally:
            self._membership.note_shortfall("")

    def _await_members(self, gives_up: Callable[[], object]) -> None:
        membership = self._membership
        fleet = membership.fleet
        began = fleet.now()
        report_at_s = 0.0 if membership.failed else 10.0
        while self.is_short() and not membership.is_hopeless:
            if gives_up():
                raise Abandoned
            waited_s = fleet.now() - began
            if waited_s > (limit_s := membership.settings.start_timeout_s):
                failure = membership.last_failure
                raise ClusterError(
                    f"gave up after start_timeout_s={limit_s:g} s of waiting for {self._shortfall()}. "
                    + (f"The last failure was {failure[0].name}: {failure[1]}. " if failure else "")
                    + (fleet.known_trouble() or "Add nodes, ask for fewer workers, or raise start_timeout_s.")
                )
            if waited_s > _QUEUED_S:
                membership.note_shortfall(self._shortfall())
            if waited_s >= report_at_s:
                report_at_s = max(10.0, 2 * report_at_s)
                self._report_wait(self._shortfall(), waited_s)
            self.listen()

    def is_short(self) -> bool:
        membership = self._membership
        starting_servers = membership.starting("server")
        if any(member.has_served for member in membership.starting("worker") + starting_servers):
            return True  # A running member is loading the next job, so wait for it.
        if len(membership.workers) < self._workers_needed() or not membership.servers:
            return True
        nodes = {worker.node_id for worker in membership.workers}
        awaited = [each for each in starting_servers if each.node_id in nodes or membership.store.replicas > 1]
        return not membership.has_started and bool(awaited)

    def _workers_needed(self) -> int:
        membership = self._membership
        settings = membership.settings
        if membership.has_started:
            return settings.least if isinstance(settings.count, tuple) else 1
        if settings.count is not None:
            return settings.least
        # One for each device that is free now. A worker that is asked for where there is no room may never come.
        free = Counter({node.id: node.free for node in membership.fleet.nodes()})
        needed = len(membership.workers)
        for member in membership.starting("worker"):
            free[member.node_id] -= member.peer is None
            if member.peer or free[member.node_id] >= 0 or membership.fleet.now() - member.asked_at < _QUEUED_S:
                needed += 1
        return max(1, needed)

    def _shortfall(self) -> str:
        membership = self._membership
        needed = self._workers_needed()
        if len(membership.workers) >= needed:
            return "a server to start"
        nodes = membership.fleet.nodes()
        room = sum(node.slots for node in nodes if not node.draining)
        lack = f", and the cluster's {len(nodes)} node(s) can hold {room}" if room < needed else ""
        starting = membership.starting("worker")
        queued = [each for each in starting if each.is_queued and membership.fleet.now() > each.asked_at + _QUEUED_S]
        held = f", and {len(queued)} have no free place: {self._who_holds_the_room()}" if queued else ""
        return (
            f"{needed} worker(s) of {membership.settings.demand}: {len(membership.workers)} are here, "
            f"{len(starting) - len(queued)} starting{held}{lack}"
        )

    def _who_holds_the_room(self) -> str:
        others = [each for each in self._membership.share_of_cluster().others if each.workers and each.demand]
        held = [f"{each.run} holds {each.workers} worker(s) of {dict(each.demand)}" for each in others]
        return ", ".join(held) or "another job holds it. `ray status` shows what is in use"

    def _who_is_late(self) -> str:
        generation = self._membership.generation
        members = generation.workers + generation.servers
        now = self._membership.net.listened_s
        silent = [f"{each.name} has sent no heartbeat" for each in members if now - each.heard_at > 1.5]
        busy = [
            f"{each.name} (pid {each.pid}) has been busy for {each.beat.busy_s:.0f} s, now at {each.beat.where}"
            for each in members
            if each.beat.where
        ]
        return "; ".join(silent + busy) or "every member is idle, so it is on the wire"

    def _report_wait(self, what: str, seconds: float) -> None:
        self.is_reporting = True
        try:
            self._report(what, seconds)
        finally:
            self.is_reporting = False
