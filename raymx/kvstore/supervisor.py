"""The launcher's side of a run: barriers, exits, deaths, and noticing when every rank waits for another."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raymx import messages as m
from raymx.errors import ClusterError, listing
from raymx.kvstore import messages as k
from raymx.plan.membership import cause_of_death
from raymx.roles.fleet import Fleet
from raymx.settings import Workers
from raymx.wire.packet import Packet, disclose

_GRACE_S = 10.0  # For the other ranks to raise and end, after one has failed.


class Failure(NamedTuple):
    member: str
    code: int
    error: str  # The name of what it raised; "DeadNodeError" if it died.
    text: str


class Supervisor:
    def __init__(self, fleet: Fleet, settings: Workers, ranks: Sequence[str], servers: Sequence[str]) -> None:
        self.results: dict[str, Any] = {}
        self.failures: list[Failure] = []
        self._fleet, self._net, self._settings, self.ranks, self._servers = fleet, fleet.net, settings, ranks, servers
        self._heard = dict.fromkeys([*ranks, *servers], fleet.net.listened_s)  # Those that are alive.
        self._peers: dict[str, m.Peer] = {}
        self._running, self._dead = set(ranks), set[str]()
        self._at_barrier: list[Packet] = []
        self._pulses: dict[str, Any] = {}
        self._moved_at = self._failed_at = 0.0
        self._has_begun = False

    def run(self) -> None:
        began = self._fleet.now()
        while self._running and not (
            self.failures and (not self._has_begun or self._net.listened_s > self._failed_at + _GRACE_S)
        ):
            for packet in self._net.poll(0.1):
                if packet.sender in self._heard:
                    self._heard[packet.sender] = self._net.listened_s
                    self._handle(packet, packet.message)
            self._look_for_the_dead()
            self._look_for_deadlock()
            if not self._has_begun and self._fleet.now() - began > self._settings.start_timeout_s:
                late = listing(name for name in self._heard if name not in self._peers)
                raise ClusterError(f"{late} did not start within start_timeout_s={self._settings.start_timeout_s:g} s")

    def _handle(self, packet: Packet, message: Any) -> None:
        name = packet.sender
        if isinstance(message, k.Pulse | m.Beat):
            if self._pulses.get(name) != message:
                self._pulses[name], self._moved_at = message, self._net.listened_s
        elif isinstance(message, k.Output):
            print(
                f"[{self.ranks.index(name)}] {message.text}",
                file=sys.stdout if message.fd == 1 else sys.stderr,
                flush=True,
            )
        elif isinstance(message, m.Hello):
            self._on_hello(name, message.peer)
        elif isinstance(message, k.Arrive):
            self._at_barrier.append(packet)
            self._open_barrier()
        elif isinstance(message, k.Census):
            self._net.send(name, k.Answer(message.ticket), [np.array([self._count_dead(message)])])
        elif isinstance(message, k.Cutting):
            self._tell([rank for rank in self._running if rank != name], message)
        elif isinstance(message, k.Done):
            self._on_done(name, message, packet)
        elif isinstance(message, m.Closed):
            self._on_death(name, message.reason)

    def _tell(self, names: Any, message: m.Message) -> None:
        for name in names:
            self._net.send(name, message)

    def _on_hello(self, name: str, peer: m.Peer) -> None:
        self._peers[name] = peer
        if len(self._peers) < len(self.ranks) + len(self._servers):
            return
        self._has_begun, servers = True, [self._peers[server] for server in self._servers]
        ranks_on, servers_on = (
            Counter(self._peers[each].node_id for each in group) for group in (self.ranks, self._servers)
        )
        for server in servers:
            threads = max(1, ranks_on[server.node_id] // servers_on[server.node_id])
            self._net.send(server.name, k.Begin(threads, len(self.ranks), servers))
        for rank, each in enumerate(self.ranks):
            self._net.send(each, k.Begin(rank, len(self.ranks), servers))

    def _open_barrier(self, error: str = "") -> None:
        if exited := [rank for rank, name in enumerate(self.ranks) if name not in self._running]:
            error = f"DeadNodeError: rank {listing(exited)} has exited, so it will never reach this barrier"
        if error or len(self._at_barrier) == len(self.ranks):
            for packet in self._at_barrier:
                self._net.send(packet.sender, k.Answer(packet.message.ticket, error))
            self._at_barrier.clear()

    def _count_dead(self, census: k.Census) -> int:
        if census.node_id < 8:
            asked = [*(self._servers if census.node_id & 2 else ()), *(self.ranks if census.node_id & 4 else ())]
        else:
            place, is_rank = divmod(census.node_id - 8, 2)
            asked = list((self.ranks if is_rank else self._servers)[place : place + 1])
        now = self._net.listened_s
        return sum(name in self._dead or now - self._heard.get(name, now) > census.silent_s for name in asked)

    def _on_done(self, name: str, done: k.Done, packet: Packet) -> None:
        self._running.discard(name)
        if done.code:
            self._fail(
                Failure(name, done.code, done.error, done.text), f"it failed with {done.text.strip().splitlines()[-1]}"
            )
        else:
            parcel = disclose(packet.arrays)
            self.results[name] = parcel and parcel.open()
            self._tell(self._servers, k.Left(self.ranks.index(name)))
            self._open_barrier()
        if not done.lingers:
            self._end(name)

    def _on_death(self, name: str, reason: str) -> None:
        self._end(name)
        if name in self._running or name in self._servers:
            self._running.discard(name)
            self._fail(Failure(name, 1, "DeadNodeError", f"{self.title(name)} is dead: {reason}"), reason)

    def _end(self, name: str) -> None:
        del self._heard[name]
        self._net.drop([name])
        self._fleet.kill(name)

    def describe(self, failure: Failure) -> str:
        raised = f"{self.title(failure.member)} raised:\n" * failure.text.startswith("Traceback")
        return (
            f"{self.title(failure.member)} failed: {failure.text}"
            if failure.error == "SystemExit"
            else raised + failure.text
        )

    def title(self, name: str) -> str:
        return f"rank {self.ranks.index(name)}" if name in self.ranks else f"server {self._servers.index(name)}"

    def _fail(self, failure: Failure, reason: str) -> None:
        self._failed_at = self._failed_at if self.failures else self._net.listened_s
        self.failures.append(failure)
        self._dead.add(failure.member)
        self._tell(self._running, k.Died(f"{self.title(failure.member)} is dead: {reason}"))

    def _look_for_the_dead(self) -> None:
        ended = self._fleet.failures()
        for name, heard_at in list(self._heard.items()):
            silent_s = self._net.listened_s - heard_at if name in self._peers else 0.0
            silence = cause_of_death(
                silent_s=silent_s,
                busy_s=0,
                loaded=name in self._pulses and self._has_begun,
                timeout_s=self._settings.timeout_s,
                step_timeout_s=None,
            )
            if reason := ended.get(name) or silence:
                self._on_death(name, reason)

    def _look_for_deadlock(self) -> None:
        if self._net.listened_s - self._moved_at < self._settings.timeout_s or not self._running:
            return
        all_wait = all(getattr(self._pulses.get(name), "waits", False) for name in self._running)
        if all_wait and not any(getattr(self._pulses.get(name), "busy_s", 0) for name in self._servers):
            self._moved_at = self._net.listened_s
            self._tell(self._servers, k.Left(-1))
