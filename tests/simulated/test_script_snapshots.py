"""The real two sides of a script's snapshots, with stand-in ranks. A seed decides every race and failure."""

import hashlib
import random
from collections import defaultdict, deque

import numpy as np
import pytest

from raymx import protocol as m
from raymx.script.launcher.snapshots import SnapshotCollector
from raymx.script.resumable import snapshots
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

    def __init__(self, seed, size):
        self.dice = random.Random(seed)
        self.size = size
        self.now = 0.0
        self.told = []
        self.resumed_at = []
        self.collector = SnapshotCollector(size, lambda: self.now, None, self.told.append)
        self.start()

    def start(self):
        self.links = defaultdict(deque)
        self.rounds = defaultdict(dict)
        self.ranks = [Rank(self, number) for number in range(self.size)]
        self.running = list(range(self.size))
        self.collector.begin_attempt(self.send)

    def send(self, rank, message, arrays):
        self.links[m.COORDINATOR, rank].append(Packet(m.COORDINATOR, message, arrays))

    def deliver(self, link):
        sender, to = link
        packet = self.links[link].popleft()
        if sender == m.COORDINATOR:
            self.ranks[to].hear(packet)
        elif isinstance(packet.message, m.EnterLoops):
            self.collector.enter_loops(sender, packet)
        else:
            self.collector.handle(sender, packet)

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
                self.collector.note_failure()
                self.start()
        assert not failures
        return [rank.state for rank in self.ranks]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_random_failures_change_no_state_and_lose_few_steps(size, monkeypatch):
    monkeypatch.setattr("raymx.script.launcher.snapshots.LEAST_INTERVAL_S", 0.3)
    monkeypatch.setattr("time.monotonic", lambda: 0.0)  # Taking a snapshot costs nothing.
    calm = Run(0, size).to_its_end()
    lost = []
    for seed in range(60):
        run = Run(seed, size)
        assert run.to_its_end(run.dice.sample(range(90), 4)) == calm, seed
        assert not run.told, seed
        lost += [failed_at - resumed_at for failed_at, resumed_at in run.resumed_at]
    assert np.median(lost) < BATCHES  # Without snapshots it would be 45.
