"""The launcher's side of one attempt at a run: exits, deaths, and ranks that all wait for each other."""

import contextlib
import itertools
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from raymx import events
from raymx import protocol as m
from raymx.runtime.members import Generation, Member
from raymx.runtime.membership import Membership
from raymx.runtime.waiter import Abandoned, Waiter
from raymx.script.files.server import FileServer
from raymx.script.launcher.placement import Placement
from raymx.script.launcher.snapshots import SnapshotCollector
from raymx.script.launcher.waits import DeadlockWatch, Meetings
from raymx.wire.packet import Packet, from_frames, to_frames

_GRACE_S = 10.0  # For the other ranks to raise and end, after one has failed.
_CLEAN_UP_S = 5.0  # For a rank to end, after it has been interrupted.
_SLOWEST_EXIT_S = 60.0  # From a rank's last exit handler to the end of its process.
_DYING_S = 0.2  # A member that is heard so long after another's death has not died with it.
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

    def should_end_attempt(self) -> bool: ...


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
        self.deaths: list[tuple[Member, str]] = []  # With the reason. None counts after the script has raised.
        self.is_finished = False
        self._starts_over = False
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
        self._meetings = Meetings(self._net, membership.settings.least, snapshots.enter_loops)
        self._deadlock = DeadlockWatch(membership.settings.timeout_s)
        self._needs_servers = not options.one_device  # Few such scripts make a store. One that does will miss it.
        self._unneeded: list[tuple[Member, str]] = []  # The servers that have died, with the reason.
        self._failed_at = 0.0
        self._handlers: dict[type, Callable[[Member, Any, Packet], None]] = {
            m.Hello: self._on_hello,
            m.RankStatus: self._on_status,
            m.Place: self._on_place,
            **dict.fromkeys((m.Barrier, m.EnterLoops), self._on_meeting),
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
        self._waiter = Waiter(membership, dict.fromkeys(self._handlers, self._handle), run.report_wait)

    def run(self) -> None:
        """Returns when every rank has ended, or soon after the first failure. Only the servers are left."""
        membership = self._membership
        servers_left = list(membership.members.values())
        membership.load(None, None)
        self._snapshots.begin_attempt(self._send_to_rank)
        self._files.begin_attempt()
        try:
            with contextlib.suppress(Abandoned):
                if servers_left:
                    self._replace_stuck_servers(servers_left)
                self._begin()
            while self._unexited and not self._is_over():
                self._listen()
                self._look_for_deadlock()
            self.is_finished = bool(self._generation.workers) and not (self._unexited or self.failures)
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(Exception):  # The signal may have cut a message in two, or ended Ray.
                self._interrupt_ranks()
            raise
        if self._is_lost:
            self._lose_the_silent()
        elif self._run.wants_stop() or self.failures:  # Ranks that will start again must not wind up their work.
            self._interrupt_ranks()
        membership.end_workers()

    @property
    def _is_lost(self) -> bool:
        return bool(self.deaths) and self._run.is_resumable

    def _is_over(self) -> bool:
        if self.failures:
            return self._is_lost or self._net.listened_s > self._failed_at + _GRACE_S
        if self._starts_over:
            return True
        self._snapshots.tend([worker.index for worker in self._running])
        return self._run.should_end_attempt()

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
        self._listen()  # This starts their replacements, so that `_begin` waits for them.

    def _fail_after_waiting(self, silent: Callable[[], list[Member]], reason: str) -> None:
        """Listens briefly, and declares failed the members that `silent` still lists then."""
        deadline = self._net.listened_s + _ANSWER_S
        while silent() and self._net.listened_s < deadline:
            self._listen()
        for member in silent():
            self._membership.declare_failed(member, reason)

    def _begin(self) -> None:
        membership = self._membership
        self._waiter.for_members(gives_up=lambda: self.failures or self._run.wants_stop())
        if membership.is_hopeless:
            raise membership.hopeless_error("starting up")
        membership.stop_staffing()
        self._generation = membership.form_generation(keeps_order=True)
        self._placement = Placement(self._generation, membership.settings.cpus)
        self._running = set(self._generation.workers)
        self._unexited = set(self._running)
        for worker in self._running & self._greeted:
            self._send_begin(worker)

    def _listen(self) -> None:
        self._waiter.listen()
        for member, (due_at, reason) in list(self._exit_due.items()):
            if self._net.listened_s > due_at and self._membership.is_alive(member):
                self._membership.declare_failed(member, reason)
        for member, reason in self._membership.take_failures():
            self._on_death(member, reason)

    def _interrupt_ranks(self) -> None:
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
        nodes_before = Counter(each.node_id for each in generation.workers[: worker.index])
        variables = {
            "DMLC_ROLE": "worker",
            "DMLC_NUM_WORKER": len(generation.workers),
            "DMLC_NUM_SERVER": len(generation.servers),
            "DMLC_WORKER_ID": worker.index,
            "DMLC_TASK_ID": worker.index,
            "DMLC_LOCAL_RANK": nodes_before[worker.node_id],
            "DMLC_NUM_ATTEMPT": self._attempt,
            "DMLC_PS_ROOT_URI": self._net.peer.host,
            "DMLC_PS_ROOT_PORT": self._net.peer.port,
        }
        environment = {name: str(value) for name, value in variables.items()}
        servers = [server.peer for server in generation.servers if server.peer]
        node_ids = [each.node_id for each in generation.workers]
        nodes = list(map(node_ids.index, node_ids))
        logs = self._snapshots.logs_of(worker.index)
        begin = m.Begin(generation.number, worker.index, len(nodes), servers, environment, self._options, nodes, logs)
        self._tell_ranks([worker], begin)

    def _on_run_once(self, worker: Member, message: m.RunOnce, packet: Packet) -> None:
        raise IsForOneDevice

    def _on_place(self, worker: Member, message: m.Place, packet: Packet) -> None:
        self._answer(packet, to_frames(self._placement.place(message)))

    def _on_meeting(self, worker: Member, message: m.Request, packet: Packet) -> None:
        self._meetings.add(worker.index, packet)
        self._answer_meetings()

    def _answer_meetings(self) -> None:
        if not self.failures:  # Otherwise the ranks are told of that.
            self._meetings.answer_ready({worker.index for worker in self._running})

    def _on_snapshot(self, worker: Member, message: m.Message, packet: Packet) -> None:
        self._snapshots.handle(worker.index, packet)

    def _on_start_over(self, worker: Member, message: m.StartOver, packet: Packet) -> None:
        self._starts_over = True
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
        self._answer_meetings()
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
            self._answer_meetings()
        self._unexited.discard(worker)
        if worker not in self._lingering:
            self._membership.remove(worker)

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
