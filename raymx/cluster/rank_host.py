"""The process that hosts a rank. The rank is its child, so it starts and ends as Python does.

The host passes on the rank's output, its files and its exit code, and vouches for it while it holds its own GIL.
"""

import contextlib
import itertools
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO, Any

import msgspec
import psutil

from raymx import protocol as m
from raymx.cluster.member_process import ActorConfig, RankTask, join_run, open_network, with_own_environment
from raymx.cluster.python_process import LAST_WORDS_S, PythonProcess, is_stopped
from raymx.script.files.workspace import Workspace
from raymx.wire.packet import Packet, from_frames, to_frames
from raymx.wire.sockets import SocketNetwork

_MOST_LINES = 256  # That wait here. When the launcher lags, the rank's next print blocks.
_MOST_LINE_CHARACTERS = 1 << 16
_SPARE_AFTER_S = 3.0  # From the start of a rank's process. Its own imports come first.
_FAMILY = "RAYMX_RANK_PROCESS"  # A variable that is the same in a rank and in all that it starts.
_PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}


class Spare:
    """Starts the processes of a host's ranks. It can keep the next one waiting, with its imports done."""

    def __init__(self) -> None:
        self._waiting: tuple[PythonProcess, dict[str, str], str] | None = None  # With its environment and family.
        self._family = ""  # Of the last rank.

    @staticmethod
    def _start(environment: dict[str, str], **how: Any) -> tuple[PythonProcess, dict[str, str], str]:
        family = secrets.token_hex(8)
        process = PythonProcess("raymx.cluster.rank_process", environment | {_FAMILY: family}, sys.path, **how)
        return process, environment, family

    def prepare(self, environment: dict[str, str]) -> None:
        self._waiting = self._waiting or self._start(environment, warms_up=True, **_PIPES)

    def take(self, environment: dict[str, str], task: RankTask, *, relays_output: bool) -> PythonProcess:
        waiting = self._waiting
        self._waiting = None
        if waiting and (waiting[1] != environment or not task.imports_mxnet_alone or waiting[0].process.poll()):
            waiting[0].process.kill()
            waiting = None
        if self._family:
            threading.Thread(target=_end_family, args=[self._family], name="raymx-orphans", daemon=True).start()
        process, _, self._family = waiting or self._start(environment, **_PIPES if relays_output else {})
        return process


def _end_family(family: str) -> None:
    """What a killed rank has left, such as a DataLoader's workers."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_FAMILY) == family:
                process.kill()


class RankHost:
    """The parent of one rank's process."""

    def __init__(self, spare: Spare) -> None:
        self._spare = spare
        self._rank: subprocess.Popen[str] | None = None
        self._lines: queue.Queue[tuple[int, str | None]] = queue.Queue(_MOST_LINES)  # None: the pipe has closed.
        self._open_pipes = 0
        self._is_cut_off = False
        self._tickets = itertools.count()
        self._unanswered: dict[int, Future[Packet]] = {}

    def run(
        self, config: ActorConfig, task: RankTask, peer: m.Peer, cluster: dict[str, str], *, relays_output: bool
    ) -> None:
        """Returns when the launcher closes its link. `cluster` is for the environment of a rank that uses Ray."""
        with contextlib.ExitStack() as stack:
            net = stack.enter_context(contextlib.closing(open_network(config, peer)))
            join_run(config, net, self._beat)
            workspace = None
            if task.places.is_far:
                workspace = stack.enter_context(contextlib.closing(Workspace(task.places, partial(self._ask, net))))
                task = task._replace(places=workspace.places)
            stack.callback(self._fail_requests)
            environment = with_own_environment(config.environment) | cluster
            process = self._spare.take(environment, task, relays_output=relays_output)
            rank = process.call(config, msgspec.structs.replace(peer, name=peer.name + m.RANK_SUFFIX), task)
            self._rank = rank
            stack.callback(rank.kill)
            for fd, pipe in ((1, rank.stdout), (2, rank.stderr)) if relays_output else ():
                self._open_pipes += 1
                threading.Thread(target=self._read, args=(net, fd, pipe), daemon=True).start()
            spare_at = time.monotonic() + _SPARE_AFTER_S
            with contextlib.suppress(ConnectionError):
                while rank.poll() is None:
                    self._relay(net)
                    if task.may_restart and time.monotonic() > spare_at:
                        self._spare.prepare(environment)
                self._see_off(net, workspace, rank.returncode)

    def _see_off(self, net: SocketNetwork, workspace: Workspace | None, code: int) -> None:
        deadline = time.monotonic() + LAST_WORDS_S
        while self._open_pipes and time.monotonic() < deadline:
            deadline += self._relay(net)
        if workspace:
            self._send_last_files(net, workspace)
        net.send(m.COORDINATOR, m.Exited(code))
        while True:
            self._relay(net)

    def _fail_requests(self) -> None:
        self._is_cut_off = True
        while self._unanswered:
            self._unanswered.popitem()[1].set_exception(ConnectionError("the launcher is gone"))

    def _ask(self, net: SocketNetwork, *request: Any) -> Any:
        """Of the launcher's FileServer. For any thread but the one that listens."""
        ticket = next(self._tickets)
        answer = self._unanswered.setdefault(ticket, Future())
        if self._is_cut_off:
            raise ConnectionError("the launcher is gone")
        net.wake(lambda: net.send(m.COORDINATOR, m.Files(ticket), to_frames(request)))
        if isinstance(result := from_frames(answer.result().arrays), OSError):
            raise result
        return result

    def _send_last_files(self, net: SocketNetwork, workspace: Workspace) -> None:
        sending = ThreadPoolExecutor(1).submit(workspace.send_changes)
        sending.add_done_callback(lambda _: net.wake(lambda: None))
        while not sending.done():
            self._relay(net)
        if error := sending.exception():
            net.send(m.COORDINATOR, m.Failed(0, 0, True, f"a file that a rank has written cannot be kept: {error}"))

    def _read(self, net: SocketNetwork, fd: int, pipe: IO[str]) -> None:
        try:
            while line := pipe.readline(_MOST_LINE_CHARACTERS):
                self._lines.put((fd, line.rstrip("\n")))
                net.wake(lambda: None)
        finally:
            self._lines.put((fd, None))
            net.wake(lambda: None)

    def _relay(self, net: SocketNetwork) -> float:
        """Sends the lines that are waiting. Returns the seconds for which the launcher kept it from reading more."""
        if lines := list(self._take_lines()):
            net.send(m.COORDINATOR, m.Output(lines))
        self._listen(net, 0 if lines else 0.1)
        began = time.monotonic()
        while net.is_sending:
            self._listen(net, 0.1)
        return time.monotonic() - began

    def _take_lines(self) -> Iterator[tuple[int, str]]:
        with contextlib.suppress(queue.Empty):
            for _ in range(_MOST_LINES):
                fd, line = self._lines.get_nowait()
                if line is None:
                    self._open_pipes -= 1
                else:
                    yield fd, line

    def _listen(self, net: SocketNetwork, timeout_s: float) -> None:
        for packet in net.poll(timeout_s):
            if isinstance(packet.message, m.Closed):
                raise ConnectionError(packet.message.reason)
            if isinstance(packet.message, m.Answer):
                self._unanswered.pop(packet.message.ticket).set_result(packet)
            if isinstance(packet.message, m.Load):
                net.send(m.COORDINATOR, m.JobLoaded(packet.message.job))
            if isinstance(packet.message, m.Interrupt) and self._rank:
                self._rank.send_signal(signal.SIGINT)

    def _beat(self) -> m.Heartbeat | None:
        """A rank that is stopped counts as silent."""
        return None if self._rank and is_stopped(self._rank.pid) else m.Heartbeat()


def main(config: ActorConfig, task: RankTask, peer: m.Peer, cluster: dict[str, str], relays_output: bool) -> None:
    """For a host that the launcher has started. The terminal's Ctrl-C is for the launcher and the script."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    RankHost(Spare()).run(config, task, peer, cluster, relays_output=relays_output)
