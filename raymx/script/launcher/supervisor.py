"""The launcher's side of one attempt at a run: exits, deaths, and ranks that all wait for each other."""

import itertools
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from raymx import events
from raymx import protocol as m
from raymx.plan.snapshots import choose_keepers
from raymx.runtime.members import Generation, Member
from raymx.runtime.membership import Membership
from raymx.runtime.waiter import Abandoned, Waiter
from raymx.script.files.server import FileServer
from raymx.script.launcher.deadlock import DeadlockWatch
from raymx.script.launcher.placement import Placement
from raymx.script.launcher.rank_variables import variables_of
from raymx.script.launcher.snapshots import SnapshotCollector
from raymx.wire.packet import Packet, from_frames, to_frames

_GRACE_S = 10.0  # For the other ranks to raise and end, after one has failed.
_CLEAN_UP_S = 5.0  # For a rank to end, after it has been interrupted.
_SLOWEST_EXIT_S = 60.0  # From a rank's last exit handler to the end of its process.
_DYING_S = 0.2  # A member that is heard so long after another's death has not died with it.
_SEEDLESS_S = 2.0  # For rank 0 to reach its loops, while all ranks wait.
_ANSWER_S = 1.5  # For a member that is in doubt to be heard from: three heartbeats.


class Failure(NamedTuple):
    """Why a run has not succeeded, with the exit code for it."""

    code: int
    error: str  # The name of what was raised; "DeadNodeError" if a member died.
    text: str


class IsForOneDevice(Exception):
    """A rank has called `shard`, which the launcher had not seen in the script's code."""


def title_of(member: Member, options: m.RankOptions) -> str:
    if options.one_device:
        return "the script" if member.role == "worker" else "the script's store"
    return f"{'rank' if member.role == 'worker' else 'server'} {member.index}"


class Run(Protocol):
    """What lasts through the attempts."""

    @property
    def is_resumable(self) -> bool: ...

    def warn(self, message: m.Warn) -> None: ...

    def report_wait(self, what: str, seconds: float) -> None: ...

    def pass_on(self, happened: Sequence[events.Event]) -> None: ...

    def wants_stop(self) -> bool: ...

    def layout_of(self, node_ids: list[str]) -> list[int]: ...


class Supervisor:
    """Watches one start of the ranks to its end. Each worker hosts one rank, whose number is the worker's index."""

    def __init__(
        self,
        membership: Membership,
        snapshots: SnapshotCollector,
        run: Run,
        attempt: int,
        options: m.RankOptions,
        files: FileServer,
    ) -> None:
        self.results: dict[int, Any] = {}  # By rank.
        self.failures: list[Failure] = []
        self.deaths: list[tuple[Member, str]] = []  # With the reason. Only those before the script has raised.
        self._is_abandoned = False  # The run was stopped before the ranks began, or they must start over.
        self._membership = membership
        self._snapshots = snapshots
        self._run = run
        self._options = options
        self._files = files
        self._net = membership.net
        self._attempt = attempt
        self._generation = Generation()  # Until all members have started.
        self._placement = Placement(self._generation, 0)
        self._greeted: set[Member] = set()  # Like the next four, a set of workers. Their rank has said Hello.
        self._running: set[Member] = set()
        self._unexited: set[Member] = set()
        self._lingering: set[Member] = set()
        self._dead: set[Member] = set()  # Servers too.
        self._exit_due: dict[Member, tuple[float, str]] = {}  # When a rank's process must have ended, and why.
        self._deadlock = DeadlockWatch(membership.settings.timeout_s)
        # A one-device script rarely has a store, so a server's death counts only once it reports a broken link.
        self._needs_servers = not options.one_device
        self._unneeded: list[tuple[Member, str]] = []  # The servers that have died, with the reason.
        self._failed_at = 0.0
        self._handlers: dict[type, Callable[[Member, Any, Packet], None]] = {
            m.Hello: self._on_hello,
            m.RankStatus: self._on_status,
            m.Place: self._on_place,
            m.EnterLoops: self._on_enter_loops,
            **dict.fromkeys((m.Clock, m.Offer, m.Decline, m.Blobs, m.Fingerprint), self._on_snapshot),
            m.Warn: lambda member, message, packet: run.warn(message),
            m.Happened: lambda member, message, packet: run.pass_on(from_frames(packet.arrays)),
            m.RunOnce: self._on_run_once,
            m.StartOver: self._on_start_over,
            m.Files: self._on_files,
            m.CountDead: self._on_count_dead,
            m.KeepWhole: lambda member, message, packet: self._tell_ranks(self._running, message),
            m.Output: self._on_output,
            m.Done: self._on_done,
            m.Exited: self._on_exited,
            m.Closed: self._on_closed,
            m.Failed: self._on_failed,
            m.Unreachable: self._on_unreachable,
        }
        handlers = dict.fromkeys(self._handlers, self._handle) | snapshots.blobs.handlers
        self._waiter = Waiter(membership, handlers, run.report_wait)

    def await_members(self) -> None:
        """Starts new workers, beside the servers that the last attempt has left."""
        membership = self._membership
        servers_left = list(membership.members.values())
        membership.load(None, None)
        self._files.begin_attempt()
        if servers_left:
            self._replace_stuck_servers(servers_left)
        try:
            self._waiter.for_members(gives_up=self._gives_up_waiting)
        except Abandoned:
            self._is_abandoned = True
            return
        if membership.is_hopeless:
            raise membership.hopeless_error("starting up")

    def _gives_up_waiting(self) -> bool:
        return bool(self.failures) or self._run.wants_stop()

    def begin(self) -> None:
        """Forms the generation, and has the ranks run the script from the latest snapshot."""
        membership = self._membership
        membership.stop_staffing()
        generation = membership.form_generation(keeps_order=True)
        self._generation = generation
        self._placement = Placement(generation, membership.settings.cpus)
        self._running = set(generation.workers)
        self._unexited = set(self._running)
        pairs = choose_keepers([server.node_id for server in generation.servers])
        homes = [generation.servers.index(generation.homes[worker.name]) for worker in generation.workers]
        keepers = [[generation.servers[at].name for at in pairs[home]] for home in homes] if pairs else []
        self._snapshots.begin_attempt(self._send_to_rank, keepers)
        for worker in self._running & self._greeted:
            self._send_begin(worker)

    def watch(self, until: Callable[[], bool]) -> None:
        """Returns when the attempt is over, or `until()` holds while no rank has failed."""
        while not self.is_over:
            if not self.failures:
                self._snapshots.tend([worker.index for worker in self._running])
                if until():
                    return
            self._listen()
            self._look_for_deadlock()

    @property
    def has_begun(self) -> bool:
        return bool(self._generation.workers)

    @property
    def is_over(self) -> bool:
        """Whether every rank has ended, or the others have had their time after a failure."""
        if self._is_abandoned or (self.has_begun and not self._unexited):
            return True
        return bool(self.failures) and (self._is_lost or self._net.listened_s > self._failed_at + _GRACE_S)

    @property
    def is_finished(self) -> bool:
        return self.has_begun and not (self._unexited or self.failures)

    @property
    def _is_lost(self) -> bool:
        return bool(self.deaths) and self._run.is_resumable

    def end(self, *, needs_snapshot: bool) -> None:
        """Ends the ranks that are left. Only the servers stay."""
        if self._is_lost:
            self._lose_the_silent()
        if needs_snapshot:
            self._fetch_snapshot()
        # Ranks that will start again must not wind up their work.
        if not self._is_lost and (self._run.wants_stop() or self.failures):
            self.interrupt_ranks()
        self._membership.end_workers()

    def _fetch_snapshot(self) -> None:
        """The next attempt may have other servers. One that is stuck in the script's optimizer never answers."""
        membership = self._membership
        self._snapshots.fetch_latest(asks_all=True)
        while self._snapshots.blobs.is_fetching:
            self._listen()
            for server in membership.servers:
                if server.beat.busy_s > membership.settings.timeout_s:
                    membership.declare_failed(server, f"it is stuck at {server.beat.where}")

    def _lose_the_silent(self) -> None:
        """A node's members die together, but are not found out together. The next attempt must avoid that node."""
        membership = self._membership
        nodes = {member.node_id for member, _ in self.deaths} - {self._net.peer.node_id}
        lost_at = self._net.listened_s

        def unheard() -> list[Member]:
            there = [each for each in membership.members.values() if each.node_id in nodes]
            return [each for each in there if each.heard_at < lost_at + _DYING_S]

        self._fail_after_waiting(unheard, "it has fallen silent with its node")
        for member, reason in membership.take_failures():
            self._on_death(member, reason)

    def _replace_stuck_servers(self, servers: Sequence[Member]) -> None:
        """A server of the last attempt may be frozen, or stuck in the script's optimizer. It then loads no new job."""
        membership = self._membership

        def unloaded() -> list[Member]:
            return [each for each in servers if membership.is_alive(each) and each.job != membership.job]

        self._fail_after_waiting(unloaded, "it has not answered since the ranks ended")
        self._listen()  # This starts their replacements, so that `await_members` waits for them.

    def _fail_after_waiting(self, silent: Callable[[], list[Member]], reason: str) -> None:
        """Listens briefly, and declares failed the members that `silent` still lists then."""
        deadline = self._net.listened_s + _ANSWER_S
        while silent() and self._net.listened_s < deadline:
            self._listen()
        for member in silent():
            self._membership.declare_failed(member, reason)

    def _listen(self) -> None:
        self._waiter.listen()
        for member, (due_at, reason) in list(self._exit_due.items()):
            if self._net.listened_s > due_at and self._membership.is_alive(member):
                self._membership.declare_failed(member, reason)
        for member, reason in self._membership.take_failures():
            self._on_death(member, reason)

    def interrupt_ranks(self) -> None:
        for worker in self._running:
            self._net.send(worker.name + m.RANK_SUFFIX * self._options.has_checkpoint, m.Interrupt())
        deadline = self._net.listened_s + _CLEAN_UP_S
        while self._unexited and self._net.listened_s < deadline:
            self._listen()

    def _handle(self, message: Any, packet: Packet) -> None:
        if member := self._membership.members.get(packet.sender.removesuffix(m.RANK_SUFFIX)):
            self._handlers[type(message)](member, message, packet)

    def _title(self, member: Member) -> str:
        return title_of(member, self._options)

    def _tell_ranks(self, workers: Iterable[Member], message: m.Message) -> None:
        for worker in workers:
            self._net.send(worker.name + m.RANK_SUFFIX, message)

    def _send_to_rank(self, rank: int, message: m.Message, arrays: Sequence[np.ndarray]) -> None:
        self._net.send(self._generation.workers[rank].name + m.RANK_SUFFIX, message, arrays)

    def _answer(self, packet: Packet, arrays: Any = (), error: str = "") -> None:
        self._net.send(packet.sender, m.Answer(packet.message.ticket, error), arrays)

    # A running script.

    def _on_hello(self, worker: Member, message: m.Hello, packet: Packet) -> None:
        self._greeted.add(worker)
        self._membership.note_pid(worker, message.pid)
        if worker in self._running:
            self._send_begin(worker)

    def _send_begin(self, worker: Member) -> None:
        generation = self._generation
        servers = [server.peer for server in generation.servers if server.peer]
        nodes = self._run.layout_of([each.node_id for each in generation.workers])
        environment = variables_of(worker.index, nodes, len(servers), self._attempt, self._net.peer)
        logs = self._snapshots.logs_of(worker.index)
        begin = m.Begin(generation.number, worker.index, len(nodes), servers, environment, self._options, nodes, logs)
        self._tell_ranks([worker], begin)

    def _on_run_once(self, worker: Member, message: m.RunOnce, packet: Packet) -> None:
        raise IsForOneDevice

    def _on_place(self, worker: Member, message: m.Place, packet: Packet) -> None:
        self._answer(packet, to_frames(self._placement.place(message)))

    def _on_enter_loops(self, worker: Member, message: m.EnterLoops, packet: Packet) -> None:
        if not self.failures:  # Otherwise the ranks are told of that.
            self._snapshots.enter_loops(worker.index, packet)

    def _on_snapshot(self, worker: Member, message: m.Message, packet: Packet) -> None:
        self._snapshots.handle(worker.index, packet)

    def _on_start_over(self, worker: Member, message: m.StartOver, packet: Packet) -> None:
        self._is_abandoned = True
        self._snapshots.start_over()
        text = f"{self._title(worker)} cannot get back to its snapshot, so the script starts over: {message.reason}"
        self._run.warn(m.Warn("InexactResumeWarning", text))

    def _on_files(self, worker: Member, message: m.Files, packet: Packet) -> None:
        name, *arguments = from_frames(packet.arrays)
        if worker in self._exit_due:  # Its host is sending its last files.
            self._exit_due[worker] = (self._net.listened_s + _SLOWEST_EXIT_S, self._exit_due[worker][1])
        self._failed_at = self._net.listened_s if name == "append" else self._failed_at
        try:
            result = getattr(self._files, name)(worker.index, *arguments)
        except OSError as error:
            result = error
        self._answer(packet, to_frames(result))

    def _on_count_dead(self, worker: Member, message: m.CountDead, packet: Packet) -> None:
        workers = self._generation.workers
        servers = self._generation.servers
        if message.node_id < 8:
            asked = (servers if message.node_id & 2 else ()) + (workers if message.node_id & 4 else ())
        else:
            place, is_rank = divmod(message.node_id - 8, 2)
            asked = (workers if is_rank else servers)[place : place + 1]
        silent = {
            each
            for each in self._membership.members.values()
            if self._net.listened_s - each.heard_at > message.silent_s
        }
        self._answer(packet, [np.array([len((self._dead | silent).intersection(asked))])])

    def _on_output(self, worker: Member, message: m.Output, packet: Packet) -> None:
        for fd, lines in itertools.groupby(message.lines, key=lambda line: line[0]):
            prefix = "" if self._options.one_device else f"[{worker.index}] "
            text = "\n".join(prefix + line for _, line in lines)
            print(text, file=sys.stdout if fd == 1 else sys.stderr, flush=True)

    def _on_status(self, worker: Member, message: m.RankStatus, packet: Packet) -> None:
        self._deadlock.hear(self._net.listened_s, worker.index, message)

    def _look_for_deadlock(self) -> None:
        running = [worker.index for worker in self._running]
        beats = [server.beat for server in self._generation.servers]
        if self._deadlock.standstill_s(self._net.listened_s, running, beats) > _SEEDLESS_S and not self.failures:
            self._snapshots.open_loops()  # Rank 0 may be waiting for those that wait for its seed.
        for message in self._deadlock.look(self._net.listened_s, running, beats):
            self._tell_of_stop(message)

    def _tell_of_stop(self, message: m.Stopped) -> None:
        self._tell_ranks(self._running, message)
        for server in self._generation.servers:
            self._net.send(server.name, message)

    # Endings.

    def _on_done(self, worker: Member, done: m.Done, packet: Packet) -> None:
        self._answer(packet)
        self._running.discard(worker)
        if done.lingers:
            self._lingering.add(worker)
        if done.code:
            heading = (
                f"{self._title(worker)} failed: " if done.error == "SystemExit" else f"{self._title(worker)} raised:\n"
            )
            reason = f"it failed with {done.text.strip().splitlines()[-1]}"
            self._fail(worker, Failure(done.code, done.error, heading + done.text), reason)
            return
        pickled = from_frames(packet.arrays)
        self.results[worker.index] = pickled and pickled.open()
        self._deadlock.statuses.pop(worker.index, None)
        self._tell_of_stop(m.Stopped(worker.index, done.rounds, has_exited=True))
        reason = f"its process has not ended {_SLOWEST_EXIT_S:g} s after its last exit handler"
        self._exit_due[worker] = (self._net.listened_s + _SLOWEST_EXIT_S, reason)

    def _on_closed(self, worker: Member, message: m.Closed, packet: Packet) -> None:
        """The rank's own link has closed, so its worker should be about to say how it ended."""
        if worker in self._running:
            self._exit_due.setdefault(
                worker, (self._net.listened_s + self._membership.settings.timeout_s, message.reason)
            )

    def _on_exited(self, worker: Member, message: m.Exited, packet: Packet) -> None:
        _, last_reason = self._exit_due.pop(worker, (0.0, ""))
        if message.code < 0:
            is_crash = last_reason.startswith("it crashed")
            self._on_death(worker, last_reason if is_crash else _killed_by(-message.code), 128 - message.code)
        elif message.code or not self._generation.workers:
            self._on_death(worker, f"it exited with {message.code}", message.code or 1)
        elif worker in self._running:  # By os._exit(0). Its last RankStatus says how many rounds it has pushed in.
            self._running.discard(worker)
            self.results[worker.index] = None
        self._unexited.discard(worker)
        if worker not in self._lingering:
            self._membership.remove(worker, is_reusable=bool(message.code))

    def _on_failed(self, member: Member, message: m.Failed, packet: Packet) -> None:
        if member.role == "server" and message.job != self._membership.job:
            return  # It is about the last attempt.
        text = message.text if message.bad_input else f"{self._title(member)} raised:\n{message.text}"
        self._note_failure(Failure(1, "StoreError", text), f"StoreError: {text}")

    def _on_unreachable(self, member: Member, message: m.Unreachable, packet: Packet) -> None:
        if member.role == "server" and message.generation != self._generation.number:
            return  # It is about the last attempt.
        if peer := self._membership.members.get(message.peer):
            self._membership.declare_failed(peer, f"{self._title(member)} cannot reach it")
        self._needs_servers = True
        for server, reason in self._unneeded:
            self._on_death(server, reason)

    def _on_death(self, member: Member, reason: str, code: int = 1) -> None:
        if member.role == "server" and not self._needs_servers:
            self._unneeded.append((member, reason))
            return
        has_ended = member.role == "worker" and member not in self._unexited and member.has_served
        self._running.discard(member)
        self._unexited.discard(member)
        if not has_ended and member not in self._dead:
            reason = f"{reason}. {trouble}" if (trouble := self._membership.fleet.known_trouble()) else reason
            if not self.failures or self.failures[0].error == "DeadNodeError":
                self.deaths.append((member, reason))
            self._fail(member, Failure(code, "DeadNodeError", f"{self._title(member)} is dead: {reason}"), reason)

    def _fail(self, member: Member, failure: Failure, reason: str) -> None:
        self._dead.add(member)
        self._note_failure(failure, f"DeadNodeError: {self._title(member)} is dead: {reason}")

    def _note_failure(self, failure: Failure, error_for_ranks: str) -> None:
        if not self.failures:
            self._failed_at = self._net.listened_s
        self.failures.append(failure)
        if not self._is_lost:
            self._tell_ranks(self._running, m.Died(error_for_ranks))


def _killed_by(number: int) -> str:
    if number == signal.SIGKILL:
        return "it was killed by SIGKILL, which is also how the kernel ends a process that is out of memory"
    return f"it was killed by {next((each.name for each in signal.Signals if each == number), f'signal {number}')}"
