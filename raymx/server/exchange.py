"""One group's rounds on one server, in one generation.

The server adds up the gradients of the workers whose home it is, and relays each shard of that sum to its owner. An
owner updates its shard and sends it to all. So the traffic on a node's link does not grow with its workers.
An owner's replica gets the same sums and the same commits, and so computes the same update.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from raymx import protocol as m
from raymx.optim.reducer import ShardReducer, Sum, subtree_sums
from raymx.plan.gradients import Part, sparse_from_arrays
from raymx.plan.layout import Shard
from raymx.protocol import Relay, UpdateSettings
from raymx.server.delegation import Delegation
from raymx.server.group import Group
from raymx.server.table_server import Inspection, TableServer
from raymx.wire.packet import Network, Packet

# For a script's group: prepares the updaters for the ranks' terms, and returns the terms that hold for the round.
Settle = Callable[[Sequence[m.UpdateSettings]], m.UpdateSettings]


def _covered(parts: Sequence[Part]) -> int:
    return sum([part.span[1] - part.span[0] for part in parts])


def form_of(relay: Relay) -> tuple:
    """Relays of a dense shard that have the same form carry arrays of the same shapes."""
    return relay.shard, *relay.spans, str(relay.terms[0].compression) if relay.terms else ""


class Round:
    """One sum of a group's gradients.

    The gradients of one attempt at a step, or of one push from each rank. Its dicts are by shard.
    """

    def __init__(self) -> None:
        self.totals: dict[int, Sum] = {}
        self.terms: dict[int, UpdateSettings] = {}  # By rank.
        self.received: dict[tuple, list[np.ndarray]] = {}  # The arrays that Relays brought, by their form.
        self._pushed: dict[int, list[Part]] = defaultdict(list)
        self._parts: dict[int, list[Part]] = defaultdict(list)

    def add_terms(self, terms: Sequence[UpdateSettings]) -> None:
        self.terms.update((each.rank, each) for each in terms)

    def add_push(self, at: int, shard: Shard, parts: Sequence[Part], at_home: int) -> list[Part]:
        """Takes one shard of one worker's sums. Returns those of all our workers once they are in, else nothing."""
        pushed = self._pushed[at]
        pushed += [Part(span, flat[shard.span], {key: rows[key] for key in shard.sparse}) for span, flat, rows in parts]
        return self._pushed.pop(at) if _covered(pushed) == at_home else []

    def add_sums(self, at: int, parts: Sequence[Part], slices: int) -> Sum | None:
        """Takes one home's sums for a shard that we own. Returns the whole sum once every slice is in."""
        self._parts[at] += parts
        if _covered(self._parts[at]) < slices:
            return None
        (self.totals[at],) = subtree_sums(self._parts.pop(at), slices)
        return self.totals[at]

    def keep_for_reuse(self, relay: Relay, arrays: Sequence[np.ndarray]) -> None:
        self.received[form_of(relay)] = list(arrays)


def holders_of(serve: m.Serve, shard: int) -> list[str]:
    """The shard's owner, and then its replica, if it has one."""
    owner = shard % len(serve.servers)
    return [serve.servers[place].name for place in (serve.holders[owner] if serve.holders else [owner])]


class Exchange:
    """Takes one group's gradients, adds them up with the other servers, and applies the sum."""

    def __init__(
        self,
        net: Network,
        group: Group,
        serve: m.Serve,
        *,
        clips: bool = False,
        settle: Settle | None = None,
        tables: TableServer | None = None,
    ) -> None:
        """With `settle`, a round is applied as soon as it is complete. Otherwise it waits for its Commit."""
        self.servers = [peer.name for peer in serve.servers]
        self.workers: dict[str, list[np.ndarray]] = {}  # Those whose home we are, with the buffers that they share.
        self._net = net
        self._group = group
        self._serve = serve
        self._number = serve.spec.number if serve.spec else 0
        self._clips = clips
        self._settle = settle
        self._tables = tables
        self._shards = group.codec.shards(serve.shards)
        holders = [holders_of(serve, at) for at in range(serve.shards)]
        self._owned = {at for at, names in enumerate(holders) if names[0] == net.peer.name}
        self._other_holders = [[name for name in names if name != net.peer.name] for names in holders]
        # Each server starts with a different peer, so that no link is everyone's first, and ends with itself.
        place = self.servers.index(net.peer.name)
        self._peers = self.servers[place + 1 :] + self.servers[:place]
        self._relay_order = sorted(range(serve.shards), key=lambda at: (at - place - 1) % len(self.servers))
        self._far_workers: list[str] = []
        self._eager_workers: list[str] = []
        self._steps = [-1] * serve.shards  # For each shard, the step that our copy of it is from.
        self._published = -1  # The step that our workers have been told of.
        self._rounds: dict[int, Round] = defaultdict(Round)  # By ticket.
        self._inspections: dict[int, list[Inspection]] = defaultdict(list)  # By ticket.
        self._inspections_needed = len(group.updaters) + bool(tables and tables.is_trained)
        self._reducers: dict[int, ShardReducer] = {}  # For the shards that we relay.
        self._spare: dict[tuple, list[np.ndarray]] = {}  # The next Relays reuse these, which saves their page faults.
        self._busy_s = 0.0
        self._delegation = Delegation(net)
        # Each server begins by sending its own shards to the others. One that has them all reports Serving.
        for at in group.updaters:
            self._send_update(at, serve.step, {}, whole=True)
        self._publish()

    def receive_buffers(self, message: m.Update | m.Relay) -> list[np.ndarray]:
        if isinstance(message, m.Update):
            return self._group.codec.receive_buffers(message)
        return self._spare.pop(form_of(message), [])

    def on_subscribe(self, message: m.Subscribe, packet: Packet) -> None:
        worker = packet.sender
        spec = self._serve.spec
        self.workers[worker] = []
        if not message.is_near and (spec is None or spec.keys[0].is_mirrored):
            self._far_workers.append(worker)
            everything = m.Update(message.generation, self._published, 0, 1, True, self._number)
            self._net.send(worker, everything, self._group.codec.pack_update(everything, {}))
        if message.is_eager:
            self._eager_workers.append(worker)
        weights = m.Weights(message.generation, self._published, self._number)
        self._net.send(worker, weights, segments=[self._group.weights] if message.is_near else [])
        self._delegation.note_subscriber(worker)

    def on_delegate(self, message: m.Delegate, packet: Packet) -> None:
        self._delegation.hand_out(message)

    def on_report(self, message: m.Report, packet: Packet) -> None:
        self._delegation.add_report(packet.sender, message)

    # Gradients.

    def on_push(self, message: m.Push, packet: Packet) -> None:
        current = self._round_of(message)
        parts = self._parts_of(message, packet)
        for at in self._relay_order if message.shards is None else message.shards:
            pushed = current.add_push(at, self._shards[at], parts, message.at_home)
            if pushed and self._other_holders[at]:
                pushed = self._relay(at, message, pushed, list(current.terms.values()))
            if pushed and at in self._group.updaters:
                self._add(at, message, pushed)
        if self._serve.spec and self._serve.spec.is_async:  # The round was this rank's alone, and is over.
            self._net.send(packet.sender, m.Weights(message.generation, self._published, self._number))

    def _round_of(self, message: m.Push | m.Relay) -> Round:
        current = self._rounds[message.ticket]
        if message.terms:
            current.add_terms(message.terms)
            self._group.codec.compress_gradients(message.terms[0].compression)
        return current

    def _parts_of(self, push: m.Push, packet: Packet) -> list[Part]:
        everything = self._group.codec.shards(1)[0]
        if not push.slots:
            return self._group.codec.unpack_parts(push.spans, packet.arrays, everything)
        if packet.segments:
            dtype = self._group.layout.gradient_dtype
            self.workers[packet.sender] = [segment.bytes.view(dtype) for segment in packet.segments]
        buffers = self.workers[packet.sender]
        keys = everything.sparse if packet.arrays else []
        return [
            Part(span, buffers[slot], sparse_from_arrays(packet.arrays[2 * len(keys) * place :], keys))
            for place, (span, slot) in enumerate(zip(push.spans, push.slots))
        ]

    def _relay(self, at: int, push: m.Push, parts: list[Part], terms: list[m.UpdateSettings]) -> list[Part]:
        """Returns the sums as the others get them, if we hold the shard too."""
        codec = self._group.codec
        if len(parts) > 1 and not codec.quantizes:
            reducers = self._reducers if len(self._rounds) == 1 else {}  # Another round may still need their memory.
            if at not in reducers:
                reducers[at] = ShardReducer(self._group.layout, self._shards[at], self._serve.threads)
            sums = enumerate(subtree_sums(parts, push.total))
            parts = [Part(each.span, reducers[at].add_up(each, slot), each.sparse) for slot, each in sums]
        spans = [part.span for part in parts]
        relay = m.Relay(push.generation, push.ticket, push.total, at, spans, self._number, terms)
        arrays = codec.pack_parts(parts, self._shards[at])
        for name in self._other_holders[at]:
            self._net.send(name, relay, arrays)
        return codec.unpack_parts(spans, arrays, self._shards[at]) if at in self._group.updaters else []

    def on_relay(self, message: m.Relay, packet: Packet) -> None:
        current = self._round_of(message)
        shard = self._shards[message.shard]
        if not shard.sparse:
            current.keep_for_reuse(message, packet.arrays)
        self._add(message.shard, message, self._group.codec.unpack_parts(message.spans, packet.arrays, shard))

    def _add(self, at: int, message: m.Push | m.Relay, parts: Sequence[Part]) -> None:
        """Takes sums for a shard that we hold."""
        began = time.perf_counter()
        current = self._rounds[message.ticket]
        if not (total := current.add_sums(at, parts, message.total)):
            return
        if self._settle:  # A script's group has one shard on each server, so the round is complete.
            terms = self._settle([current.terms[rank] for rank in sorted(current.terms)])
            step = self._steps[at] + 1
            commit = m.Commit(  # It is never sent: each server makes the same one.
                message.generation, message.ticket, step, False, terms.learning_rate, terms.scale, terms.idle
            )
            self._apply(commit, terms.touched)
            return
        is_ours = at in self._owned  # Otherwise its owner inspects it.
        inspection = self._group.updaters[at].reducer.inspect(total, self._clips) if is_ours else (True, np.zeros(0))
        self._busy_s += time.perf_counter() - began
        self._note_inspection(message, inspection)

    def on_push_rows(self, message: m.PushRows, packet: Packet) -> None:
        assert self._tables
        began = time.perf_counter()
        inspection = self._tables.add(message, packet)
        self._busy_s += time.perf_counter() - began
        if inspection:
            self._note_inspection(message, inspection)

    def _note_inspection(self, message: m.Push | m.Relay | m.PushRows, inspection: Inspection) -> None:
        inspections = self._inspections[message.ticket]
        inspections.append(inspection)
        if len(inspections) == self._inspections_needed:
            del self._inspections[message.ticket]
            ready = m.Ready(message.generation, message.ticket, all(finite for finite, _ in inspections), self._busy_s)
            self._busy_s = 0.0
            self._delegation.send_ready(ready, [norms for _, norms in inspections] if self._clips else ())

    # Weights.

    def on_commit(self, message: m.Commit, packet: Packet) -> None:
        self._apply(message, {})

    def _apply(self, commit: m.Commit, touched: Mapping[int, list[int]]) -> None:
        began = time.perf_counter()
        group = self._group
        current = self._rounds.pop(commit.ticket)
        self._spare = current.received
        for at, updater in group.updaters.items():
            if not commit.skip:
                updater.overwrite(commit.written)
                updater.apply(current.totals[at], commit.learning_rate, commit.scale, commit.idle, touched)
            sparse = current.totals[at].sparse
            changed = {key: rows.ids if group.optimizer_spec.lazy else None for key, rows in sparse.items()}
            self._send_update(at, commit.step, changed, whole=bool(commit.written))
        if self._tables:
            self._tables.apply(commit, group.counts)
        self._busy_s += time.perf_counter() - began
        self._publish()

    def _send_update(self, at: int, step: int, changed: Mapping[int, np.ndarray | None], *, whole: bool) -> None:
        """Sends a shard that we hold to our workers that cannot read our memory. Its owner sends it to the servers."""
        self._steps[at] = step
        peers = [name for name in self._peers if name not in self._other_holders[at]] if at in self._owned else []
        if listeners := peers + self._far_workers:
            update = m.Update(self._serve.generation, step, at, len(self._shards), whole, self._number)
            arrays = self._group.codec.pack_update(update, changed)
            for name in listeners:
                self._net.send(name, update, arrays)

    def on_update(self, message: m.Update, packet: Packet) -> None:
        self._group.codec.absorb(message, packet.arrays)
        for name in self._far_workers:
            self._net.send(name, message, packet.arrays)
        self._steps[message.shard] = message.step
        self._publish()

    def _publish(self) -> None:
        """Tells our workers when every shard is of a later step, and the eager ones when some are."""
        generation = self._serve.generation
        if (step := min(self._steps)) > self._published:
            if self._published < 0:  # For the first time in this generation.
                self._net.send(m.COORDINATOR, m.Serving(generation))
            self._published = step
            for name in () if self._serve.spec and self._serve.spec.is_async else self.workers:
                self._net.send(name, m.Weights(generation, step, self._number))
        elif self._eager_workers and all(self._steps[at] > step for at in self._group.updaters):
            # Not before our own update, which reads the buffers that their next pass will write.
            arrived = [at for at, each in enumerate(self._steps) if each > step]
            for name in self._eager_workers:
                self._net.send(name, m.Arriving(generation, step + 1, arrived))
