"""The process that hosts a rank. The rank is its child, so it starts and ends as Python does.

The host passes on the rank's output, its files and its exit code, and vouches for it while it holds its own GIL.
"""

import contextlib
import itertools
import os
import pickle
import queue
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
from raymx.cluster.member_process import ActorConfig, RankTask, join_run, open_network
from raymx.script.files.workspace import Workspace
from raymx.wire.packet import Packet, from_frames, to_frames
from raymx.wire.sockets import SocketNetwork

_START = (
    "import pickle, sys; _, fd, *sys.path[:] = sys.argv; del sys.argv[1:]; from {} import main; "
    "file = open(int(fd), 'rb'); arguments = pickle.load(file); file.close(); main(*arguments)"
)
_MOST_LINES = 256  # That wait here. When the launcher lags, the rank's next print blocks.
_MOST_LINE_CHARACTERS = 1 << 16
_LAST_WORDS_S = 1.0  # A process that the rank has started may hold its pipes open for good.


class RankHost:
    """The parent of one rank's process."""

    def __init__(self) -> None:
        self._rank: subprocess.Popen[str] | None = None
        self._lines: queue.Queue[tuple[int, str | None]] = queue.Queue(_MOST_LINES)  # None: the pipe has closed.
        self._open_pipes = 0
        self._tickets = itertools.count()
        self._unanswered: dict[int, Future[Packet]] = {}

    def run(
        self, config: ActorConfig, task: RankTask, peer: m.Peer, cluster: dict[str, str], *, relays_output: bool
    ) -> None:
        """Returns only when the launcher is gone. `cluster` is for the environment of a rank that uses Ray."""
        net = open_network(config, peer)
        join_run(config, net, self._beat)
        workspace = Workspace(task.places, partial(self._ask, net)) if task.places.is_far else None
        task = task._replace(places=workspace.places) if workspace else task
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        arguments = (config, msgspec.structs.replace(peer, name=peer.name + m.RANK_SUFFIX), task)
        environment = os.environ | cluster
        rank = start_python("raymx.cluster.rank_process", arguments, environment, **streams if relays_output else {})
        self._rank = rank
        for fd, pipe in ((1, rank.stdout), (2, rank.stderr)) if relays_output else ():
            self._open_pipes += 1
            threading.Thread(target=self._read, args=(net, fd, pipe), daemon=True).start()
        with contextlib.suppress(ConnectionError):
            while rank.poll() is None:
                self._relay(net)
            deadline = time.monotonic() + _LAST_WORDS_S
            while self._open_pipes and time.monotonic() < deadline:
                deadline += self._relay(net)
            if workspace:
                self._send_last_files(net, workspace)
            net.send(m.COORDINATOR, m.Exited(rank.returncode))
            while True:
                self._relay(net)
        rank.kill()

    def _ask(self, net: SocketNetwork, *request: Any) -> Any:
        """Of the launcher's FileServer. For any thread but the one that listens."""
        ticket = next(self._tickets)
        answer = self._unanswered.setdefault(ticket, Future())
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
        with contextlib.suppress(psutil.Error):
            if self._rank and psutil.Process(self._rank.pid).status() == psutil.STATUS_STOPPED:
                return None
        return m.Heartbeat()


def start_python(
    module: str, arguments: tuple[Any, ...], environment: dict[str, str], **streams: Any
) -> "subprocess.Popen[str]":
    """Calls the module's `main`. Its arguments hold the run's token, so they go by a descriptor."""
    with open(os.memfd_create("raymx-rank"), "w+b") as file:
        pickle.dump(arguments, file, protocol=5)
        file.seek(0)
        command = [sys.executable, "-c", _START.format(module), str(file.fileno()), *sys.path]
        return subprocess.Popen(command, pass_fds=[file.fileno()], env=environment, errors="replace", **streams)


def main(config: ActorConfig, task: RankTask, peer: m.Peer, cluster: dict[str, str], relays_output: bool) -> None:
    """For a host that the launcher has started. The terminal's Ctrl-C is for the launcher and the script."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    RankHost().run(config, task, peer, cluster, relays_output=relays_output)
