"""A parameter server. It holds groups, a Trainer's one or a script's many, and passes each message to the right one."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.optim.updater import warm_up
from raymx.runtime.jobs import Broadcasts, ServerJob
from raymx.server.blobs import BlobStore, Restoration
from raymx.server.collectives import Collectives
from raymx.server.exchange import Exchange, holders_of
from raymx.server.group import Group
from raymx.server.store_settings import StoreSettings
from raymx.server.table_server import TableServer
from raymx.state.snapshot import Snapshot
from raymx.wire.codec import WireCodec, codec_of
from raymx.wire.packet import Network, Packet, from_frames

_ROUND_HANDLERS: dict[type, Callable[[Exchange, Any, Packet], None]] = {
    m.Subscribe: Exchange.on_subscribe,
    m.Delegate: Exchange.on_delegate,
    m.Report: Exchange.on_report,
    m.Push: Exchange.on_push,
    m.Relay: Exchange.on_relay,
    m.Commit: Exchange.on_commit,
    m.Update: Exchange.on_update,
    m.PushRows: Exchange.on_push_rows,
}
_TABLE_HANDLERS: dict[type, Callable[[TableServer, Any, Packet], None]] = {
    m.FetchRows: TableServer.on_fetch_rows,
    m.WantStripe: TableServer.on_want_stripe,
    m.Stripe: TableServer.on_stripe,
}


class Server:
    """A parameter server, for the length of one job."""

    def __init__(self, net: Network, broadcasts: Broadcasts, job: int, blobs: BlobStore) -> None:
        self.generation = 0
        self._net = net
        self._blobs = blobs
        self._restoration: Restoration | None = None  # Until it has its shards for this generation.
        self._job: ServerJob | None = broadcasts.get(job)
        self._groups: dict[int, Group] = {}
        self._exchanges: dict[int, Exchange] = {}  # By group, for this generation.
        self._specs: dict[int, m.GroupSpec] = {}  # Of a script's groups.
        self._stores: dict[int, StoreSettings] = defaultdict(StoreSettings)
        self._early: list[Packet] = []  # Of a generation or a group whose Serve has not reached us yet.
        self._collectives = Collectives(net.send, "slice" if self._job else "rank")
        self._tables: TableServer | None = None
        if self._job:
            optimizer_spec = self._job.optimizer_spec
            if self._job.layout.tables:
                self._tables = TableServer(net, self._job.layout, optimizer_spec, clips=self._job.clips)
            codec = WireCodec(self._job.layout, optimizer_spec.sharding, self._job.compression)
            self._groups[0] = Group(codec, optimizer_spec)
            warm_up(self._job.layout.gradient_dtype, needs_mxnet=optimizer_spec.optimizer is not None)
        else:
            warm_up("float32", needs_mxnet=False)

    def handle(self, packet: Packet) -> None:
        message = packet.message
        number = getattr(message, "group", 0)
        if handler := _ROUND_HANDLERS.get(type(message)):
            if message.generation == self.generation and number in self._exchanges:
                handler(self._exchanges[number], message, packet)
            elif message.generation >= self.generation:
                self._early.append(packet)
        elif on_table := _TABLE_HANDLERS.get(type(message)):
            if message.generation == self.generation and self._tables:
                on_table(self._tables, message, packet)
            elif message.generation > self.generation:
                self._early.append(packet)
        elif isinstance(message, m.Contribute | m.Stalled | m.Stopped):
            self._collectives.handle(packet)
        elif isinstance(message, m.Serve):
            self._serve(message, packet)
        elif isinstance(message, m.KeepBlobs | m.FetchBlobs | m.DropBlobs):
            self._blobs.handle(self._net, packet)
        elif isinstance(message, m.FetchedBlobs):
            if self._restoration:
                self._restoration.add(packet)
                self._restore_if_fetched()
        elif isinstance(message, m.Closed):
            self._on_closed(packet.sender)
        elif number and number not in self._groups:
            self._early.append(packet)
        elif isinstance(message, m.Snap):
            self._snap(message, packet.sender)
        else:
            self._answer(message, packet)

    def receive_buffers(self, message: m.Message) -> list[np.ndarray]:
        is_current = isinstance(message, m.Update | m.Relay) and message.generation == self.generation
        exchange = self._exchanges.get(getattr(message, "group", 0)) if is_current else None
        return exchange.receive_buffers(message) if exchange else []  # type: ignore[arg-type]

    def close(self) -> None:
        pass

    def _on_closed(self, name: str) -> None:
        needed = {each for exchange in self._exchanges.values() for each in (*exchange.servers, *exchange.workers)}
        if self._tables:
            self._tables.on_closed(name)
            needed |= self._tables.workers
        if self._restoration:
            needed |= self._restoration.awaited
        if name in needed:
            self._net.send(m.COORDINATOR, m.Unreachable(self.generation, name))

    def _serve(self, message: m.Serve, packet: Packet) -> None:
        servers = [peer.name for peer in message.servers]
        if message.generation != self.generation:
            self._net.abandon_receives()
            before = {name for each in self._exchanges.values() for name in each.servers}
            self._net.drop(before.difference(servers, (peer.name for peer in message.previous_servers)))
            self._exchanges = {}
            self.generation = message.generation
        for peer in (*message.servers, *message.previous_servers):
            self._net.introduce(peer)
        if self._tables:
            self._tables.begin(message)
        self._restoration = Restoration(self._net, self._blobs, message) if message.blobs else None
        if self._restoration:
            self._restore_if_fetched()
            return
        if self._net.peer.name in servers:
            self._take_up_shards(message, packet.arrays)
        self._handle_early()

    def _restore_if_fetched(self) -> None:
        restoration = self._restoration
        if restoration and not restoration.awaited:
            self._restoration = None
            self._take_up_shards(restoration.serve, restoration.arrays())
            self._handle_early()

    def _handle_early(self) -> None:
        early = self._early
        self._early = []
        for each in early:
            self.handle(each)

    def _take_up_shards(self, message: m.Serve, arrays: Sequence[np.ndarray]) -> None:
        number = 0
        settle = None
        if spec := message.spec:
            number = spec.number
            store = self._stores[spec.store]
            self._specs[number] = spec
            self._groups[number] = Group(codec_of(spec), store.optimizer_spec(spec, 0))
            settle = partial(store.settle, spec, self._groups[number])
        group = self._groups[number]
        if message.restore:
            held = [at for at in range(message.shards) if self._net.peer.name in holders_of(message, at)]
            group.restore(held, message.shards, Snapshot.of(message.restore, arrays))
        group.use_threads(message.threads)
        clips = bool(self._job and self._job.clips)
        self._exchanges[number] = Exchange(self._net, group, message, clips=clips, settle=settle, tables=self._tables)

    def _snap(self, message: m.Snap, sender: str) -> None:
        group = self._groups[message.group]
        if message.places is None:
            holdings, arrays = group.export(group.updaters)
            self._net.send(sender, m.Snapped(message.ticket, holdings), [array.copy() for array in arrays])
            return
        count = len(self._exchanges[message.group].servers)
        if self._tables:
            self._tables.note_snapshot(message)
        for turn, place in enumerate(message.places):
            if self._tables:
                self._tables.send_changes(message, place)
            holdings, arrays = group.export([at for at in group.updaters if at % count == place])
            snapped = m.Snapped(message.ticket, holdings, place)
            if message.keepers:
                self._net.send(m.COORDINATOR, snapped)
                self._hand_to_keepers(snapped, [array.copy() for array in arrays], message.keepers[turn])
            else:
                self._net.send_snapshot(snapped, arrays)  # It copies them.

    def _hand_to_keepers(self, snapped: m.Snapped, arrays: Sequence[np.ndarray], keepers: Sequence[str]) -> None:
        names = [m.blob_name(snapped.ticket, snapped.place, at) for at in range(len(arrays))]
        for keeper in keepers:
            if keeper == self._net.peer.name:
                self._blobs.keep(self._net, names, arrays)
            else:
                self._net.send(keeper, m.KeepBlobs(names), arrays)

    def _answer(self, request: m.Request, packet: Packet) -> None:
        """Carries out a rank's request. What that raises is the rank's to handle."""
        try:
            self._net.send(packet.sender, m.Answer(request.ticket), self._carry_out(request, packet))
        except Exception:
            error = f"StoreError: {self._net.peer.name} raised:\n{traceback.format_exc()}"
            self._net.send(packet.sender, m.Answer(request.ticket, error))

    def _carry_out(self, request: m.Request, packet: Packet) -> Sequence[np.ndarray]:
        match request:
            case m.Fetch():
                group = self._groups[request.group]
                values = [group.layout.value(group.weights.bytes, key) for key in request.keys]
                return [value[packet.arrays[0]] if packet.arrays else value.copy() for value in values]
            case m.LoadStates():
                spec = self._specs[request.group]
                group = self._groups[request.group]
                group.use_optimizer(self._stores[spec.store].optimizer_spec(spec, request.version))
                (updater,) = group.updaters.values()
                updater.restore(request.holdings, packet.arrays)
            case m.Install():
                pickled, rank = from_frames(packet.arrays)
                self._stores[request.store].install(request.version, pickled.open(), rank)
            case m.Command():
                self._stores[request.store].command(request.head, request.body)
            case _:
                raise TypeError(f"a server has no handler for {request}")
        return ()
