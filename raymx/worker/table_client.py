"""A worker's link to the servers of its large tables: it fetches the rows of a pass, and pushes their gradients."""

from collections.abc import Callable, Collection, Mapping, Sequence

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.plan.layout import Layout
from raymx.tables.stripes import Stripes
from raymx.wire.packet import Network, Packet
from raymx.worker.home import Stack
from raymx.worker.rendezvous import Requests, tickets

Ask = Callable[[Requests], Mapping[str, Sequence[np.ndarray]]]  # It returns each server's answer.


class RowsLost(BaseException):
    """The generation has ended during a pass. It is no Exception, so that no code within the pass can swallow it."""


class TableClient:
    """Fetches a table's rows from the servers, and pushes their gradients."""

    def __init__(self, net: Network, layout: Layout) -> None:
        self.servers: list[str] = []
        self._net = net
        self._layout = layout
        self._stripes = {key: Stripes.of(layout.tensors[key].shape) for key in layout.tables}
        self._trained = [key for key in layout.tables if layout.tensors[key].kind == "sparse"]
        self._generation = 0
        self._step = 0
        self._owners: dict[int, np.ndarray] = {}  # By key, then stripe.
        self._holds = np.zeros((0, 0), bool)  # By server, whether it holds what each server owns.

    def attach(self, message: m.Attach) -> None:
        self._generation = message.generation
        self._owners = {key: np.array(owners) for key, owners in message.owners.items()}
        self.servers = [peer.name for peer in message.servers]
        self._holds = np.array([[place in each for each in message.holders] for place in range(len(self.servers))])
        for peer in message.servers:
            self._net.introduce(peer)

    def read_after(self, step: int) -> None:
        self._step = step

    def _owners_of(self, key: int, ids: np.ndarray) -> np.ndarray:
        return self._owners[key][ids // self._stripes[key].length]

    def fetch(self, wanted: Mapping[int, np.ndarray], ask: Ask | None = None) -> dict[int, np.ndarray]:
        """By key, the rows with these ids. It waits for them. A thread that must not use the wire gives an `ask`."""
        owners = {key: self._owners_of(key, ids) for key, ids in wanted.items()}
        places = {
            name: [np.flatnonzero(each == at) for each in owners.values()] for at, name in enumerate(self.servers)
        }
        requests = {
            name: (
                m.FetchRows(self._generation, next(tickets), self._step, list(wanted)),
                [ids[some] for ids, some in zip(wanted.values(), own)],
            )
            for name, own in places.items()
            if any(map(len, own))
        }
        tensors = self._layout.tensors
        rows = {key: np.empty((len(ids), *tensors[key].shape[1:]), tensors[key].dtype) for key, ids in wanted.items()}
        for name, arrays in (ask or self._ask)(requests).items():
            for target, some, values in zip(rows.values(), places[name], arrays):
                target[some] = values
        return rows

    def _ask(self, requests: Requests) -> dict[str, Sequence[np.ndarray]]:
        for name, (request, arrays) in requests.items():
            self._net.send(name, request, arrays)
        awaited = {request.ticket for request, _ in requests.values()}
        packets = [self.await_rows(awaited) for _ in requests]
        return {packet.sender: packet.arrays for packet in packets}

    def await_rows(self, awaited: Collection[int]) -> Packet:
        """The next answer that has one of these tickets. Raises RowsLost."""

        def is_answer(packet: Packet) -> bool:
            return isinstance(packet.message, m.FetchedRows) and packet.message.ticket in awaited

        def ends_wait(packet: Packet) -> bool:
            is_closed = isinstance(packet.message, m.Closed) and packet.sender in (*self.servers, m.COORDINATOR)
            return is_closed or isinstance(packet.message, m.Attach | m.Load)

        with mx.autograd.pause():  # In local mode, the servers run within this wait.
            packet = self._net.wait_for(is_answer, ends_wait)
        if packet is None:
            raise RowsLost
        return packet

    def push(self, order: m.Train, stack: Stack) -> None:
        """Every server gets a message, so that it knows when its sum is complete."""
        rows = [(key, part.sparse[key]) for _, part in stack for key in self._trained]
        owners = [self._owners_of(key, each.ids) for key, each in rows]
        push = m.PushRows(self._generation, order.ticket, order.total, [part.span for _, part in stack])
        for name, holds in zip(self.servers, self._holds) if rows else ():
            places = [np.flatnonzero(holds[each]) for each in owners]
            self._net.send(name, push, [array.take(some, 0) for (_, each), some in zip(rows, places) for array in each])
