"""Who is alive: starts members, hears from them, finds the dead, and forms generations."""

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from raymx import events
from raymx import protocol as m
from raymx.errors import ClusterError, InputError, WorkerError
from raymx.plan import membership as plan
from raymx.plan.membership import Death, PlacedMember, Role
from raymx.plan.sharing import Share
from raymx.runtime.jobs import worker_key
from raymx.runtime.members import Fleet, Generation, Member
from raymx.settings import Store, Workers
from raymx.wire.packet import Packet

_TICK_S = 0.1
_BARRED_S = 20.0
_SUSPECTED_S = 90.0  # Ray finds out a dead node within 60.
_ABOUT_MEMBERSHIP = {m.Heartbeat, m.Hello, m.JobLoaded, m.Closed}


class Membership:
    """The driver's record of its workers and servers. It lasts as long as its fleet, through any number of jobs."""

    def __init__(self, fleet: Fleet, settings: Workers, store: Store, *, has_started: bool = False) -> None:
        self.fleet = fleet
        self.net = fleet.net
        self.settings = settings
        self.store = store
        self.members: dict[str, Member] = {}
        self.workers: tuple[Member, ...] = ()  # Like `servers`, those that could serve now.
        self.servers: tuple[Member, ...] = ()
        self.generation = Generation()
        self.is_intact = False  # Whether the generation may still be used.
        self.disruptions = 0  # Counts the members and links that generations have lost.
        self.has_started = has_started  # Whether the full count of workers has been there once.
        self.failed: list[tuple[Member, str]] = []  # With the reason, until they are taken.
        self.last_failure: tuple[Member, str] | None = None
        self.shortfall = ""  # What a long wait for members is for.
        self.job = 0
        self.numbers = itertools.count(1)  # For jobs, broadcasts and tickets, so that none is used twice.
        self._is_staffing = False
        self._next_size: tuple[Workers, Callable[[Workers], None]] | None = None
        self._formed_from: tuple[tuple[Member, ...], ...] = ((), ())
        self._come_and_gone: list[tuple[Member, str | None]] = []  # With the reason of those that left.
        self._names = {"worker": itertools.count(), "server": itertools.count()}
        self._deaths: list[Death] = []  # Since the run last made progress.
        self._gone: list[str] = []  # The members that have been removed since the last job was loaded.
        self._doubles_up = False
        self._suspect_nodes: dict[str, float] = {}  # Since when.
        self._barred_nodes: dict[str, tuple[float, float]] = {}  # Until when, and for how long it was.
        self._cut_links: dict[frozenset[str], tuple[int, float]] = {}  # By nodes, the generation and time of a cut.
        self._tended_at = -_TICK_S

    def load(self, server_job: Any, worker_job: Any) -> None:
        """Has every member, present and future, load a new job."""
        self.unload()
        self.job = next(self.numbers)
        self.fleet.share(self.job, server_job, "server")
        self.fleet.share(worker_key(self.job), worker_job, "worker")
        self.fleet.request(self.settings.least, self.settings.most)
        self._is_staffing = True
        self.note_progress()
        for member in self.members.values():
            member.heard_at = self.net.listened_s
            if member.peer:
                self.net.send(member.name, m.Load(self.job, self._gone))
        self._gone = []
        self._tend()

    def unload(self) -> None:
        """The members stay, for the next job."""
        self.fleet.unshare(self.job)
        self.fleet.unshare(worker_key(self.job))
        self.stop_staffing()
        self.end_generation()

    def end_workers(self) -> None:
        """The servers stay and count as new, so one that dies before the next generation is simply replaced."""
        self.unload()
        for member in list(self.members.values()):
            if member.role == "worker":
                self.remove(member, is_reusable=True)
            else:
                member.has_served = False
                member.leaving = None
        self.resize(self.settings)  # The next generation waits for all its workers again.

    def stop_staffing(self) -> None:
        """No member is started or retired until the next job."""
        self._is_staffing = False

    def resize(self, settings: Workers) -> None:
        """The next generation waits for the new count, as the first did."""
        self.settings = settings
        self.has_started = False
        self.end_generation()
        if self._is_staffing:
            self.fleet.request(settings.least, settings.most)
            self._tend()

    def resize_soon(self, settings: Workers, on_resize: Callable[[Workers], None]) -> None:
        """For any thread. The one that listens resizes, and calls `on_resize`."""
        self._next_size = (settings, on_resize)

    @property
    def state(self) -> str:
        """As `raymx status` names it."""
        if self.is_intact or not self._is_staffing:
            return "running"
        return "waiting" if self.shortfall or not self.generation.number else "recovering"

    def note_shortfall(self, shortfall: str) -> None:
        self.shortfall = shortfall

    def note_progress(self) -> None:
        """Resets the count of deaths that leads to giving up."""
        if self._deaths or self._cut_links:
            self._deaths = []
            self._cut_links = {}
            for member in self.members.values():
                member.predecessors = 0

    def is_alive(self, member: Member) -> bool:
        return member.name in self.members

    def starting(self, role: Role) -> list[Member]:
        """Those that are expected soon."""
        waiting = [each for each in self.members.values() if each.role == role and each.job != self.job]
        return [each for each in waiting if each.node_id not in self._suspect_nodes and not each.leaving]

    # Generations.

    @property
    def has_changed(self) -> bool:
        return self._formed_from != (self.workers, self.servers)

    def form_generation(self, *, keeps_order: bool) -> Generation:
        """Unless it `keeps_order`, workers are ordered by their home, which can then add up neighbouring slices."""
        workers = self.workers
        places = {server.name: place for place, server in enumerate(self.servers)}
        homes = plan.choose_homes(*({each.name: each.node_id for each in group} for group in (workers, self.servers)))
        if not keeps_order:
            workers = tuple(sorted(workers, key=lambda worker: places[homes[worker.name]]))
        home_members = {worker: self.members[home] for worker, home in homes.items()}
        self.generation = Generation(self.generation.number + 1, workers, self.servers, home_members)
        self._formed_from = (self.workers, self.servers)
        self.is_intact = True
        self.has_started = True
        for member in workers + self.servers:
            if not member.has_served:
                member.has_served = True
                self._come_and_gone.append((member, None))
        return self.generation

    def end_generation(self) -> None:
        self.is_intact = False

    def dismiss_leavers(self, staying: Collection[Member]) -> None:
        for member in [each for each in self.members.values() if each.leaving and each not in staying]:
            self._come_and_gone.append((member, member.leaving))
            self.remove(member)

    def take_failures(self) -> list[tuple[Member, str]]:
        failed = self.failed
        self.failed = []
        return failed

    def start_event(self, step: int, **more: Any) -> events.FitStarted:
        """`more` has the fields about epochs, which only a Trainer knows."""
        generation = self.generation
        fields: dict[str, Any] = {"epoch": 0, "nbatch": 0, "num_epoch": 0, "steps_per_epoch": None} | more
        hosts = tuple(dict.fromkeys(each.host for each in generation.workers + generation.servers if each.host))
        workers = len(generation.workers)
        return events.FitStarted(step=step, workers=workers, servers=len(generation.servers), hosts=hosts, **fields)

    def take_events(self, step: int, replayed: int) -> list[events.Event]:
        """Who has gone and come since the last call."""
        now = self.fleet.now()
        common = {"step": step, "workers": len(self.generation.workers), "time": time.time()}

        def about(member: Member) -> dict[str, Any]:
            return common | member.described | {"member": member.name}

        taken: list[events.Event] = [
            events.MemberLost(**about(member), reason=reason, seconds=now - member.seen_at, replayed=replayed)
            for member, reason in self.take_failures()
        ]
        for member, leaving in self._come_and_gone:
            if leaving:
                taken.append(events.MemberLeft(**about(member), reason=leaving))
            else:
                taken.append(events.MemberJoined(**about(member), seconds=now - member.asked_at))
        self._come_and_gone = []
        return taken

    # Hearing from members.

    def poll(self) -> list[Packet]:
        """Listens once, and returns the packets that are not about membership. Those of the dead are dropped."""
        packets = self.net.poll(_TICK_S)
        now = self.fleet.now()
        others = []
        for packet in packets:
            if member := self.members.get(packet.sender):
                member.heard_at = self.net.listened_s
                member.seen_at = now
                if type(packet.message) in _ABOUT_MEMBERSHIP:
                    self._hear(member, packet.message)
                else:
                    others.append(packet)
            elif packet.sender.removesuffix(m.RANK_SUFFIX) in self.members:
                others.append(packet)
        if now - self._tended_at >= _TICK_S:
            self._tend()
        return others

    def _hear(self, member: Member, message: m.Message) -> None:
        if isinstance(message, m.Heartbeat):
            member.beat = message
        elif isinstance(message, m.Hello):
            member.peer = message.peer
            member.pid = message.pid
            member.is_queued = False
            self._suspect_nodes.pop(member.node_id, None)
            self.net.send(member.name, m.Load(self.job))
        elif isinstance(message, m.JobLoaded):
            member.job = message.job
            member.beat = m.Heartbeat()
            self._list_ready()
        elif isinstance(message, m.Closed) and message.is_path_faulty and member.node_id != self.net.peer.node_id:
            self._bar(member.node_id, message.reason)
        elif isinstance(message, m.Closed):
            self.declare_failed(member, message.reason)

    def raise_if_current(self, sender: str, failed: m.Failed) -> None:
        """Raises what a member has raised. The generation's number moves on, so the same from others is ignored."""
        if failed.job != self.job or failed.generation not in (0, self.generation.number):
            return
        self.generation = dataclasses.replace(self.generation, number=self.generation.number + 1)
        self.end_generation()
        if failed.generation and sender in self.members and self.members[sender].role == "server":
            # Its shard may be half updated, and so may the replica's.
            for server in self.servers if self.store.replicas > 1 else [self.members[sender]]:
                self.declare_failed(server, "it raised" if server.name == sender else f"{sender} raised")
        raise InputError(failed.text) if failed.bad_input else WorkerError(f"{sender} raised:\n{failed.text}")

    def on_unreachable(self, message: m.Unreachable, packet: Packet) -> None:
        """If two nodes cannot reach each other in two generations running, the smaller is left out for a time."""
        ends = [self.members[name] for name in (packet.sender, message.peer) if name in self.members]
        if message.generation != self.generation.number or len(ends) < 2:
            return
        self.disruptions += 1
        self.end_generation()
        nodes = frozenset(end.node_id for end in ends)
        generation, first_at = self._cut_links.setdefault(nodes, (message.generation, self.fleet.now()))
        if generation == message.generation:
            return
        del self._cut_links[nodes]
        sizes = Counter(member.node_id for member in self.members.values())
        here = self.net.peer.node_id
        # One that has been silent since may simply be dead, and must not take a healthy node with it.
        ends.sort(key=lambda end: (end.node_id == here, end.seen_at > first_at, sizes[end.node_id], -end.asked_at))
        victim, spared = ends
        reason = f"its node cannot reach {spared.name} on {spared.peer and spared.peer.host}"
        if victim.node_id == spared.node_id:
            self.declare_failed(victim, reason)
        else:
            self._bar(victim.node_id, reason)

    # Starting and ending members.

    def _tend(self) -> None:
        now = self.fleet.now()
        self._tended_at = now
        if self._next_size:
            settings, on_resize = self._next_size
            self._next_size = None
            on_resize(settings)
            self.resize(settings)
        failures = self.fleet.failures()
        nodes = {node.id: node for node in self.fleet.nodes()}
        for member in list(self.members.values()):
            gone = None if member.node_id in nodes else "its node has left the cluster"
            if reason := failures.get(member.name) or gone or self._cause_of_death(member):
                self.declare_failed(member, reason)
            elif member.is_queued and now > member.asked_at + plan.SLOWEST_START_S:
                self.remove(member)  # Nobody is to blame, and it is asked for again.
        allowed = self.share_of_cluster().allowed
        if self._is_staffing:
            self._staff(self._usable_nodes(), allowed)
        self._list_ready()

    def _usable_nodes(self) -> list[plan.Node]:
        now = self.fleet.now()
        if self._doubles_up:  # No member would ever be tried on a suspect node, and so clear it.
            self._suspect_nodes = {each: at for each, at in self._suspect_nodes.items() if now < at + _SUSPECTED_S}
        usable = [node for node in self.fleet.nodes() if self._barred_nodes.get(node.id, (now, 0))[0] <= now]
        return [dataclasses.replace(node, suspect=node.id in self._suspect_nodes) for node in usable]

    def _placed_members(self) -> list[PlacedMember]:
        staying = [each for each in self.members.values() if not each.leaving]
        return [
            PlacedMember(each.name, each.role, each.node_id, each.peer is not None, each.is_queued) for each in staying
        ]

    def allow_doubling(self) -> None:
        """From now on, workers that the nodes have no room for are started all the same."""
        self._doubles_up = True

    def share_of_cluster(self) -> Share:
        started = [each for each in self.members.values() if each.role == "worker" and each.peer]
        return self.fleet.share_of_cluster(len(started))

    def reason_to_move(self) -> str:
        return plan.reason_to_move(self._usable_nodes(), self._placed_members())

    def note_pid(self, member: Member, pid: int) -> None:
        """A worker that hosts a rank goes by the rank's."""
        member.pid = pid

    def _cause_of_death(self, member: Member) -> str | None:
        silent_s = self.net.listened_s - member.heard_at
        if member.peer is None:
            is_late = silent_s > plan.SLOWEST_START_S and not member.is_queued
            return f"it did not start within {silent_s:.0f} s" if is_late else None
        return plan.cause_of_death(
            silent_s=silent_s,
            busy_s=member.beat.busy_s,
            loaded=member.job == self.job,
            timeout_s=self.settings.timeout_s,
            step_timeout_s=self.settings.step_timeout_s,
            where=member.beat.where,
        )

    def _staff(self, nodes: list[plan.Node], allowed: int | None) -> None:
        most = self.settings.most
        gives_way = allowed is not None and (most is None or allowed < most)
        counts = (max(allowed or 0, self.settings.least) if gives_way else most, self.store.servers)
        staffing = plan.staff(
            nodes, self._placed_members(), *counts, replicas=self.store.replicas, doubles_up=self._doubles_up
        )
        for name, reason in staffing.retire.items():
            self.members[name].leaving = (
                "another run needs its place" if gives_way and reason == plan.RESIZED else reason
            )
            if not self.members[name].has_served:
                self.remove(self.members[name])
        free = Counter({node.id: node.free for node in nodes})
        for role, node_id in () if self.is_hopeless else staffing.start:
            free[node_id] -= role == "worker"
            self._spawn(role, node_id, is_queued=role == "worker" and free[node_id] < 0)

    def _spawn(self, role: Role, node_id: str, *, is_queued: bool) -> None:
        name = f"{role}-{next(self._names[role])}"
        taken = {member.index for member in self.members.values() if member.role == role and not member.leaving}
        index = next(index for index in itertools.count() if index not in taken)
        predecessors = max((death.predecessors + 1 for death in self._deaths), default=0)
        clocks = (self.fleet.now(), self.net.listened_s)
        self.members[name] = Member(name, role, node_id, index, predecessors, *clocks, is_queued=is_queued)
        self.fleet.spawn(name, role, node_id)

    def _list_ready(self) -> None:
        ready = [member for member in self.members.values() if member.job == self.job]
        workers = [member for member in ready if member.role == "worker" and not member.leaving]
        servers = [member for member in ready if member.role == "server"]
        self.workers = tuple(sorted(workers, key=lambda member: member.index))
        self.servers = tuple([member for member in servers if not member.leaving] or servers)

    def remove(self, member: Member, *, is_reusable: bool = False) -> None:
        """Ends a member that is no longer needed."""
        del self.members[member.name]
        self._gone.append(member.name)
        self.net.drop([member.name, member.name + m.RANK_SUFFIX])
        if is_reusable and member.peer:
            self.fleet.release(member.name)
        else:
            self.fleet.kill(member.name)
        self._list_ready()

    def declare_failed(self, member: Member, reason: str) -> None:
        self.remove(member)
        self.last_failure = (member, reason)
        self._cut_links.pop(frozenset([member.node_id]), None)  # Its death explains a link that broke within its node.
        is_here = member.node_id == self.net.peer.node_id
        if member.peer or is_here:  # Otherwise the node is to blame, not the work.
            self._deaths.append(Death(member.predecessors, self.generation.number))
        if member.has_served:
            self.failed.append((member, reason))
            self.disruptions += 1
            self.end_generation()
        if not is_here and not any(each.node_id == member.node_id and each.peer for each in self.members.values()):
            self._suspect_nodes[member.node_id] = self.fleet.now()
        self._tended_at = -_TICK_S

    def _bar(self, node_id: str, reason: str) -> None:
        """Leaves a node out for a time, twice as long as the last."""
        barred_s = 2 * self._barred_nodes.get(node_id, (0, _BARRED_S / 2))[1]
        self._barred_nodes[node_id] = (self.fleet.now() + barred_s, barred_s)
        for member in [each for each in self.members.values() if each.node_id == node_id]:
            self.declare_failed(member, reason)

    @property
    def is_hopeless(self) -> bool:
        return plan.is_hopeless(self._deaths)

    def hopeless_error(self, doing: str, advice: str = "") -> ClusterError:
        assert self.last_failure
        member, reason = self.last_failure
        who = f"{member.name} (pid {member.pid})" if member.pid else member.name
        cause = self.fleet.known_trouble() or plan.explain_death(reason, self.fleet.last_words(member.name))
        deaths = f"{doing} keeps killing its members: {len(self._deaths)} have died on it, replacements too."
        return ClusterError(" ".join(filter(None, [deaths, f"The last was {who}: {reason}.", cause, advice])))
