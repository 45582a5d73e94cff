"""A server's part of the snapshot store."""

from collections.abc import Sequence

import numpy as np

from raymx import protocol as m
from raymx.wire.packet import Network, Packet


class BlobStore:
    """The blobs that one server keeps. It outlasts the server's jobs, and in a submitted run its driver too."""

    def __init__(self) -> None:
        self.blobs: dict[str, np.ndarray] = {}

    def keep(self, net: Network, names: Sequence[str], arrays: Sequence[np.ndarray]) -> None:
        self.blobs.update(zip(names, arrays))
        net.send(m.COORDINATOR, m.KeptBlobs([m.Extent(name, 0, len(array)) for name, array in zip(names, arrays)]))

    def read(self, extent: m.Extent) -> np.ndarray:
        return self.blobs[extent.name][extent.start : extent.stop]

    def handle(self, net: Network, packet: Packet) -> None:
        match message := packet.message:
            case m.KeepBlobs():
                self.keep(net, message.names, packet.arrays)
            case m.FetchBlobs() if all(each.name in self.blobs for each in message.extents):
                answer = m.FetchedBlobs(message.ticket, message.extents)
                net.send(packet.sender, answer, list(map(self.read, message.extents)))
            case m.DropBlobs():
                for name in message.names:
                    self.blobs.pop(name, None)


class Restoration:
    """A server's wait for its share of a snapshot, which it fetches from the servers that keep it."""

    def __init__(self, net: Network, own: BlobStore, serve: m.Serve) -> None:
        self.serve = serve
        self.awaited = {source for source, _ in serve.blobs} - {net.peer.name}
        self._arrays = {extent: own.read(extent) for source, extent in serve.blobs if source == net.peer.name}
        for name in sorted(self.awaited):
            net.send(name, m.FetchBlobs(serve.generation, [extent for source, extent in serve.blobs if source == name]))

    def add(self, packet: Packet) -> None:
        if packet.message.ticket == self.serve.generation:
            self.awaited.discard(packet.sender)
            self._arrays.update(zip(packet.message.extents, packet.arrays))

    def arrays(self) -> list[np.ndarray]:
        return [self._arrays[extent] for _, extent in self.serve.blobs]
