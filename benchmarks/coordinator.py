"""The driver's work for a step, as the cluster grows.

The driver is the real one, in `Trainer.fit`. Its members are stand-ins in one other process, each on a TCP connection
of its own, which speak the protocol and compute nothing. Each node has eight workers and a server.
A callback hears each step, and the links have no TLS.
"""

import multiprocessing
import selectors
import statistics
import time
from collections.abc import Sequence
from typing import Any

import raymx
from benchmarks import figures
from benchmarks.nets import NETS, WARM_UP
from benchmarks.timing import judged, print_table, spread, trainer_for
from raymx import protocol as m
from raymx.cluster.local import LocalFleet
from raymx.plan.membership import Node
from raymx.wire.link import Link
from raymx.wire.listener import dial
from raymx.wire.packet import Packet
from raymx.wire.sockets import SocketNetwork, WireSettings

SIZES = (8, 64, 256)  # Of workers.
STEPS = 300
ROUNDS = 5
PER_NODE = 8
TOKEN = b"benchmark"


class StandIns:
    def __init__(self, coordinator: m.Peer, members: Sequence[tuple[str, str]]) -> None:
        self._selector = selectors.DefaultSelector()
        self._shares = {}
        self._reports = {}
        self._trained = 0
        self._links = {}
        for name, node in members:
            peer = m.Peer(name, node)
            link = Link(dial(coordinator, peer, TOKEN, 10), name)
            self._links[name] = link
            self._selector.register(link.sock, selectors.EVENT_READ, link)
            self._send(link, m.Hello(peer, 0))

    def _send(self, link: Link, message: m.Message, arrays: Sequence[Any] = ()) -> None:
        link.queue(message, arrays, ())
        link.flush()

    def run(self) -> None:
        beat_at = 0.0
        while True:
            for key, _ in self._selector.select(0.5):
                key.data.receive(packets := [], None)
                for packet in packets:
                    self._answer(key.data, packet)
            if time.monotonic() > beat_at:
                beat_at = time.monotonic() + 0.5
                for link in self._links.values():
                    self._send(link, m.Heartbeat())

    def _answer(self, link: Link, packet: Packet) -> None:
        match message := packet.message:
            case m.Load():
                self._send(link, m.JobLoaded(message.job))
            case m.Serve():
                self._shares[link] = (message.restore, packet.arrays)
                self._send(link, m.Serving(message.generation))
            case m.Snap() if message.keepers:
                self._keep(link, message)
            case m.Snap():
                self._send(
                    link, m.Snapped(message.ticket, self._shares[link][0], *message.places), self._shares[link][1]
                )
            case m.Train():
                self._send(link, _report(message))
                self._note_trained(message, 1)
            case m.Delegate():
                self._reports[link] = dict.fromkeys(message.assignments, _report(message.order))
                self._note_trained(message.order, message.order.at_home)

    def _keep(self, link: Link, order: m.Snap) -> None:
        holdings, arrays = self._shares[link]
        (place,) = order.places
        self._send(link, m.Snapped(order.ticket, holdings, place))
        extents = [m.Extent(m.blob_name(order.ticket, place, at), 0, len(each)) for at, each in enumerate(arrays)]
        for keeper in order.keepers[0]:
            self._send(self._links[keeper], m.KeptBlobs(extents))

    def _note_trained(self, order: m.Train, slices: int) -> None:
        self._trained = (self._trained + slices) % order.total
        for server in () if self._trained else self._shares:
            self._send(server, m.Ready(order.generation, order.ticket, True, 0.0, self._reports.pop(server, {})))


def _report(order: m.Train) -> m.Report:
    return m.Report(order.generation, order.ticket, [[1.0] * 4], [], [], 0.0, 0.0)


def stand_in(coordinator: m.Peer, members: Sequence[tuple[str, str]]) -> None:
    StandIns(coordinator, members).run()


class Fleet(LocalFleet):
    def __init__(self, workers: int) -> None:
        super().__init__()
        settings = WireSettings(TOKEN, 10, encrypt=False)
        self.net = SocketNetwork(m.Peer(m.COORDINATOR, "head", "127.0.0.1"), settings, listen=True)
        self._nodes = [Node(f"node-{at}", PER_NODE, PER_NODE) for at in range(workers // PER_NODE)]
        self._size = workers + len(self._nodes)
        self._members = []

    def now(self) -> float:
        return time.monotonic()

    def nodes(self) -> list[Node]:
        return self._nodes

    def spawn(self, name: str, role: str, node_id: str) -> None:
        self._members.append((name, node_id))
        if len(self._members) == self._size:
            self._process = multiprocessing.get_context("spawn").Process(
                target=stand_in, args=(self.net.peer, self._members)
            )
            self._process.start()

    def close(self) -> None:
        self._process.kill()
        self.net.close()


def ms_a_step(workers: int) -> float:
    """The processor time of the driver's thread, its system calls included."""
    net = NETS["mlp"]
    clock = []
    with trainer_for(net, workers=workers, local_mode=Fleet(workers)) as trainer:
        trainer.fit(
            *net.rows(8 * workers),
            num_epoch=1,
            epoch_size=WARM_UP + STEPS,
            batch_size=8 * workers,
            callbacks=lambda event: (
                (isinstance(event, raymx.events.StepDone) and clock.append(time.thread_time())) or None
            ),
        )
    return 1000 * (clock[-1] - clock[WARM_UP - 1]) / STEPS


def main() -> None:
    rounds = list(zip(*([ms_a_step(size) for size in SIZES] for _ in range(ROUNDS))))
    ms = list(map(statistics.median, rounds))
    figures.save("coordinator", dict(zip(SIZES, ms)))
    rows = [["ms a step, median (range)", *map(spread, rounds)], ["Target", "", "", judged(ms[-1], most=2)]]
    print_table(["The driver's time, by workers", *map(str, SIZES)], rows)


if __name__ == "__main__":
    main()
