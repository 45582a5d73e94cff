"""The real launcher's, ranks' and servers' sides of a script's snapshots, around stand-in scripts.

A seed decides every race and failure.
"""

import hashlib
import itertools
import random
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

from raymx import protocol as m
from raymx.runtime.members import Member
from raymx.runtime.peer_blobs import PeerBlobs
from raymx.script.launcher.snapshots import SnapshotCollector
from raymx.script.resumable import snapshots
from raymx.server.blobs import BlobStore
from raymx.wire.packet import Packet, from_frames

EPOCHS = 4
BATCHES = 25


@pytest.fixture(autouse=True)
def no_real_waits(monkeypatch):
    """The seed decides whether a rank waits for the launcher's order, or loses patience."""
    monkeypatch.setattr(snapshots, "_PROMISE_S", 0)


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Rank:
    """A script with two loops, whose steps are rounds of all ranks. It is its own Client and network."""

    def __init__(self, run, number):
        self.run = run
        self.number = number
        self.net = self
        self.handlers = {}
        self.clock = 0
        self.set_clocks = {}
        self.sender = snapshots.SnapshotSender(self)
        self.state = digest("set-up", number)
        self.answer = None
        self.script = self.train()

    def on(self, kind, handler):
        self.handlers[kind] = handler

    def send(self, to, message, arrays=()):
        self.run.links[self.number, to].append(Packet(str(self.number), message, arrays))

    tell = send

    def send_snapshot(self, message, arrays):
        self.run.links[self.number, "beside " + m.COORDINATOR].append(Packet(str(self.number), message, arrays))

    def wake(self, errand):
        errand()

    def hear(self, packet):
        if isinstance(packet.message, m.Answer):
            self.answer = from_frames(packet.arrays)
        else:
            self.handlers[type(packet.message)](packet.message)

    def mark(self, loop, step):
        """Each has a blob of its own, and one that never changes."""
        blobs = {name: np.frombuffer(name.encode(), np.uint8) for name in (self.state, "constant")}
        entry_clock = 0 if loop == "epochs" else step - step % BATCHES
        mark = m.Mark(loop, 0, step, False, step, step, entry_clock, self.clock, self.state, "", list(blobs), [])
        return snapshots.Saved(mark, blobs)

    def train(self):
        self.send(m.COORDINATOR, m.EnterLoops(0, seed=1))
        while self.answer is None:
            yield
        _, marks, _, blobs, _ = self.answer
        self.sender.resume_from(marks)
        self.sender.set_in_loop(True)
        first = 0
        if marks:
            assert all(blobs[name].tobytes().decode() == name for each in marks for name in each.blobs)
            epoch = snapshots.Saved(marks[0], {})
            first = marks[-1].step
            self.clock = marks[-1].clock
            self.state = blobs[marks[-1].variables].tobytes().decode()
        for step in range(first, EPOCHS * BATCHES):
            if step % BATCHES == 0 and (step > first or not marks):
                epoch = self.mark("epochs", step)
            while not self.sender._is_decided.is_set() and self.run.dice.random() < 0.95:
                yield
            if request := self.sender.due_request("batches"):
                self.sender.offer(request, [epoch, self.mark("batches", step)], 0.0)
            yield
            pushed = self.run.rounds[self.clock]
            pushed[self.number] = self.state
            self.clock += 1
            while len(pushed) < self.run.size:
                yield
            self.state = digest(self.state, sorted(pushed.items()))
            self.send(m.COORDINATOR, m.Fingerprint(step + 1, int(self.state, 16)))


class Run:
    """Keeps the order within each link and no other. At a failure, all that is on its way is lost."""

    def __init__(self, seed, size, servers=0):
        """With `servers`, those keep the blobs. To PeerBlobs, a Run is the membership."""
        self.dice = random.Random(seed)
        self.size = size
        self.now = 0.0
        self.told = []
        self.resumed_at = []
        self.numbers = itertools.count(1)
        self.net = self.network_of(m.COORDINATOR)
        self.members = {}
        self.stores = {}
        self.links = defaultdict(deque)
        self.collector = SnapshotCollector(size, lambda: self.now, None, self.told.append, PeerBlobs(self))
        self.servers = servers
        self.start()

    def is_alive(self, member):
        return member.name in self.members

    def network_of(self, name):
        def send(to, message, arrays=()):
            self.links[name, to].append(Packet(name, message, arrays))

        return SimpleNamespace(send=send)

    def start(self):
        while len(self.members) < self.servers:
            name = f"server-{next(self.numbers)}"
            self.members[name] = Member(name, "server", name, 0, 0, 0.0, 0.0)
            self.stores[name] = BlobStore()
        self.links = defaultdict(deque)
        self.rounds = defaultdict(dict)
        self.ranks = [Rank(self, number) for number in range(self.size)]
        self.running = list(range(self.size))
        names = list(self.members)
        keepers = [[names[at % len(names)], names[(at + 1) % len(names)]] for at in self.running] if names else []
        self.collector.begin_attempt(self.net.send, keepers)

    def deliver(self, link):
        sender, to = link
        packet = self.links[link].popleft()
        if to in self.stores:
            self.stores[to].handle(self.network_of(to), packet)
        elif sender == m.COORDINATOR:
            self.ranks[to].hear(packet)
        elif handler := self.collector.blobs.handlers.get(type(packet.message)):
            handler(packet.message, packet)
        elif isinstance(packet.message, m.EnterLoops):
            self.collector.enter_loops(sender, packet)
        else:
            self.collector.handle(sender, packet)

    def fail(self):
        """Half of the time a server dies too. The launcher fetches the snapshot from the others."""
        if self.members and self.dice.random() < 0.5:
            del self.members[self.dice.choice(list(self.members))]
        self.links = defaultdict(deque)
        self.collector.fetch_latest(asks_all=True)
        while self.collector.blobs.is_fetching:
            self.deliver(self.dice.choice([link for link, packets in self.links.items() if packets]))
        assert self.collector.latest is self.collector.on_driver
        self.collector.note_failure()
        self.start()

    def to_its_end(self, failures=()):
        """`failures` are the steps after which all ranks start again."""
        failures = sorted(failures)
        while self.running:
            self.now += self.dice.expovariate(self.size * 100)
            busy = [link for link, packets in self.links.items() if packets]
            if busy and self.dice.random() < 0.5:
                self.deliver(self.dice.choice(busy))
            elif next(self.ranks[rank := self.dice.choice(self.running)].script, "ended"):
                self.running.remove(rank)
            self.collector.tend(self.running)
            if latest := self.collector.latest:
                assert len({marks[-1].clock for marks in latest.marks}) == 1
            if failures and self.ranks[0].clock > failures[0] and self.dice.random() < 0.3:
                self.resumed_at.append((failures.pop(0), latest.step if latest else 0))
                self.fail()
        assert not failures
        return [rank.state for rank in self.ranks]


@pytest.mark.parametrize(("size", "servers"), [(1, 0), (2, 0), (5, 0), (2, 2), (5, 3)])
def test_random_failures_change_no_state_and_lose_few_steps(size, servers, monkeypatch):
    monkeypatch.setattr("raymx.script.launcher.snapshots.LEAST_INTERVAL_S", 0.3)
    monkeypatch.setattr("time.monotonic", lambda: 0.0)  # Taking a snapshot costs nothing.
    calm = Run(0, size).to_its_end()
    lost = []
    for seed in range(60):
        run = Run(seed, size, servers)
        assert run.to_its_end(run.dice.sample(range(90), 4)) == calm, seed
        assert not run.told, seed
        lost += [failed_at - resumed_at for failed_at, resumed_at in run.resumed_at]
    assert np.median(lost) < BATCHES  # Without snapshots it would be 45.
