"""A parameter server: it owns one shard, and is its node's gateway to the others.

It keeps a copy of all the weights, which its workers read, and adds up their gradients before it sends the other
servers their shards of them. So a node's link carries the model once each way, however many workers the node has.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from raymx import messages as m
from raymx.engine.gradients import Part, sparse_from_arrays
from raymx.engine.summing import Sum, Sweeper, subtree_sums
from raymx.engine.updater import ShardUpdater, warm_up
from raymx.messages import COORDINATOR
from raymx.plan.layout import Shard
from raymx.roles.job import ServerJob, Shelf
from raymx.roles.member import Member
from raymx.roles.transit import Transit
from raymx.wire.packet import Network, Packet
from raymx.wire.segment import Segment


@dataclass
class _Gathering:
    """The gradients of one attempt at a step."""

    pushed: list[Part] = field(default_factory=list)  # By our own workers, for every shard.
    parts: list[Part] = field(default_factory=list)  # For our shard, from anywhere.
    total: Sum | None = None


def _covered(parts: Sequence[Part]) -> int:
    return sum(part.span[1] - part.span[0] for part in parts)


def _cut(part: Part, shard: Shard) -> Part:
    return Part(part.span, part.flat[shard.span], {key: part.sparse[key] for key in shard.sparse})


class Server(Member):
    def __init__(self, net: Network, shelf: Shelf) -> None:
        super().__init__(net, shelf)
        self.handlers |= {
            m.Serve: self._on_serve,
            m.Pull: self._on_pull,
            m.Push: self._on_push,
            m.Relay: self._on_relay,
            m.Commit: self._on_commit,
            m.Update: self._on_update,
            m.Snap: self._on_snap,
            m.Closed: self._on_closed,
        }
        net.landing = self._landing
        self._servers: list[str] = []
        self._early: list[Packet] = []  # Updates of a generation that the coordinator has not told us of yet.
        self._begin([])

    def load(self, job: int) -> None:
        self._begin([])
        self._job: ServerJob = self.shelf.get(job)
        self._weights = Segment.create(self._job.layout.nbytes)
        self._transit = Transit(self._job.layout, self._job.recipe.split, self._job.compression)
        self._transit.use(self._weights.bytes)
        self._updater: ShardUpdater = None  # type: ignore[assignment]  # Until the first generation restores a shard.
        warm_up(self._job.layout.gradient_dtype, self._job.recipe)

    def _begin(self, servers: list[str]) -> None:
        """Forget all that belongs to a generation."""
        self.net.abandon_landings()
        self.net.drop(set(self._servers) - set(servers) if servers else ())
        self._servers = servers or self._servers
        self._steps = [-1] * len(servers)  # For each shard, the step that our copy of it is from.
        self._published = -1
        self._workers: dict[str, list[np.ndarray]] = {}  # With the gradient buffers of those on our node.
        self._gatherings: dict[int, _Gathering] = {}
        self._sweepers: dict[int, Sweeper] = {}
        self._busy_s = 0.0

    def _on_serve(self, message: m.Serve, packet: Packet) -> None:
        self.generation, self._threads = message.generation, message.threads
        self._begin([peer.name for peer in message.servers])
        for peer in message.servers:
            self.net.introduce(peer)
        self._index = self._servers.index(self.net.peer.name)
        self._shards = self._transit.shards(len(self._servers))
        if message.restore:
            del self._updater
            self._updater = ShardUpdater(
                self._job.layout, self._shards[self._index], self._job.recipe, self._weights.bytes
            )
            self._updater.restore(message.restore, packet.arrays)
        self._updater.sweeper.use_threads(message.threads)
        self._announce(message.step, whole=True, changed={})
        early, self._early = self._early, []
        for each in early:
            self._on_update(each.message, each)

    def _on_pull(self, message: m.Pull, packet: Packet) -> None:
        if message.generation != self.generation:
            return
        worker, near = packet.sender, self.net.is_near(packet.sender)
        self._workers[worker] = []
        if not near:
            everything = m.Update(self.generation, self._published, 0, 1, whole=True)
            self.net.send(worker, everything, self._transit.pack_update(everything, {}))
        self.net.send(worker, m.Weights(self.generation, self._published), segments=[self._weights] * near)

    def _on_push(self, message: m.Push, packet: Packet) -> None:
        if message.generation != self.generation:
            return
        everything = self._transit.shards(1)[0]
        if message.slots:
            if packet.segments:
                self._workers[packet.sender] = [
                    each.bytes.view(self._updater.sweeper.dtype) for each in packet.segments
                ]
            buffers, each = self._workers[packet.sender], 2 * len(everything.sparse)
            parts = [
                Part(span, buffers[slot], sparse_from_arrays(packet.arrays[place * each :], everything.sparse))
                for place, (span, slot) in enumerate(zip(message.spans, message.slots))
            ]
        else:
            parts = self._transit.unpack_parts(message.spans, packet.arrays, everything)
        gathering = self._gatherings.setdefault(message.ticket, _Gathering())
        gathering.pushed += parts
        if _covered(gathering.pushed) == message.at_home:
            for index in self._others():
                self._relay(index, message, gathering.pushed)
            self._gather(message, [_cut(part, self._shards[self._index]) for part in gathering.pushed])

    def _others(self) -> list[int]:
        """Each server starts with a different one, so that no link is everyone's first."""
        return [(self._index + ahead) % len(self._servers) for ahead in range(1, len(self._servers))]

    def _relay(self, index: int, push: m.Push, pushed: Sequence[Part]) -> None:
        shard, codec = self._shards[index], self._transit.codec
        parts = [_cut(part, shard) for part in pushed]
        if len(parts) > 1 and (codec is None or codec.adds_before_sending):
            if index not in self._sweepers:
                self._sweepers[index] = Sweeper(self._job.layout, shard, self._threads)
            sums = enumerate(subtree_sums(parts, push.total))
            parts = [Part(each.span, self._sweepers[index].add_up(each, slot), each.sparse) for slot, each in sums]
        relay = m.Relay(self.generation, push.ticket, push.total, [part.span for part in parts])
        self.net.send(self._servers[index], relay, self._transit.pack_parts(parts, shard))

    def _on_relay(self, message: m.Relay, packet: Packet) -> None:
        if message.generation == self.generation:
            self._gather(message, self._transit.unpack_parts(message.spans, packet.arrays, self._shards[self._index]))

    def _gather(self, message: m.Push | m.Relay, parts: Sequence[Part]) -> None:
        gathering = self._gatherings.setdefault(message.ticket, _Gathering())
        gathering.parts += parts
        if _covered(gathering.parts) == message.total:
            began = time.perf_counter()
            (gathering.total,) = subtree_sums(gathering.parts, message.total)
            finite, norms = self._updater.sweeper.inspect(gathering.total, self._job.clips)
            busy_s, self._busy_s = self._busy_s + time.perf_counter() - began, 0.0
            self.net.send(
                COORDINATOR, m.Ready(self.generation, message.ticket, finite, busy_s), [norms] * self._job.clips
            )

    def _on_commit(self, message: m.Commit, packet: Packet) -> None:
        began, total = time.perf_counter(), self._gatherings.pop(message.ticket).total
        assert total, "the coordinator commits only what every server has"
        if not message.skip:
            self._updater.apply(total, message.learning_rate, message.scale, message.idle)
        changed = {
            key: rows.ids if self._job.recipe.lazy else np.arange(self._job.layout.tensors[key].shape[0])
            for key, rows in total.sparse.items()
        }
        self._busy_s += time.perf_counter() - began
        self._announce(message.step, whole=False, changed=changed)

    def _announce(self, step: int, *, whole: bool, changed: dict[int, np.ndarray]) -> None:
        """Send our shard to everyone who cannot read our memory."""
        update = m.Update(self.generation, step, self._index, len(self._servers), whole)
        if listeners := [self._servers[index] for index in self._others()] + self._far_workers():
            arrays = self._transit.pack_update(update, changed)
            for name in listeners:
                self.net.send(name, update, arrays)
        self._note(update)

    def _far_workers(self) -> list[str]:
        return [name for name in self._workers if not self.net.is_near(name)]

    def _landing(self, message: m.Message) -> list[np.ndarray]:
        current = isinstance(message, m.Update) and message.generation == self.generation
        return self._transit.landing(message) if current else []  # type: ignore[arg-type]

    def _on_update(self, message: m.Update, packet: Packet) -> None:
        if message.generation > self.generation:
            self._early.append(packet)
        elif message.generation == self.generation:
            self._transit.absorb(message, packet.arrays)
            for name in self._far_workers():
                self.net.send(name, message, packet.arrays)
            self._note(message)

    def _note(self, update: m.Update) -> None:
        """Once every shard is of a later step, release the weights."""
        self._steps[update.shard] = update.step
        if (step := min(self._steps)) > self._published:
            if self._published < 0:
                self.net.send(COORDINATOR, m.Serving(self.generation))
            self._published = step
            for name in self._workers:
                self.net.send(name, m.Weights(self.generation, step))

    def _on_snap(self, message: m.Snap, packet: Packet) -> None:
        holdings, arrays = self._updater.export()
        self.net.hand_over(m.Snapped(message.ticket, holdings), arrays)

    def _on_closed(self, message: m.Closed, packet: Packet) -> None:
        if packet.sender in self._workers or packet.sender in self._servers:
            self.net.send(COORDINATOR, m.Unreachable(self.generation, packet.sender))
