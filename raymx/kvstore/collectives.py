"""A rank's side of operations across ranks."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.kvstore.client import Client
from raymx.kvstore.errors import answers
from raymx.mxnet_private import gate
from raymx.mxnet_private.arrays import overwrite, view
from raymx.wire.packet import Packet

Ask = Callable[[Callable[[Packet], None], Sequence[np.ndarray]], None]  # Takes the answer's receiver, and the arrays.


def ask_server(client: Client, key: str, title: str, members: Sequence[int], call: m.Collective) -> Ask:
    """The key picks the server, so that calls are spread over all of them."""
    begin = client.begun.result()
    server = begin.servers[zlib.crc32(key.encode()) % len(begin.servers)]

    def request(ticket: int) -> m.Contribute:
        return m.Contribute(ticket, 0, key, title, list(members), begin.rank, call)

    return partial(client.ask, server.name, request)


class Collectives:
    """A rank's operations across ranks.

    A call meets the other members' calls that have the same name, and that have had as many before them.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._counts: Counter[tuple[tuple[int, ...], str | None]] = Counter()

    def _ask(self, members: tuple[int, ...], name: str | None, call: m.Collective) -> Ask:
        self._client.tick(members)
        self._counts[members, name] += 1
        count = self._counts[members, name]
        title = call.kind if name is None else f"{call.kind} {name!r}"
        return ask_server(self._client, f"{members} {name!r} {count}", title, members, call)

    def call(
        self, members: tuple[int, ...], name: str | None, call: m.Collective, arrays: Sequence[np.ndarray] = ()
    ) -> Sequence[np.ndarray]:
        """Waits for the result."""
        answer: Future[Packet] = Future()
        self._ask(members, name, call)(answer.set_result, arrays)
        return answers([answer])[0].arrays

    def check_later(self, members: tuple[int, ...], name: str | None, call: m.Collective) -> None:
        """If the members disagree, all that this rank waits for fails, now or later."""

        def receive(packet: Packet) -> None:
            if packet.message.error:
                self._client.fail(packet.message.error)

        self._ask(members, name, call)(receive, ())

    def queue(
        self,
        members: tuple[int, ...],
        name: str | None,
        call: m.Collective,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        priority: int,
    ) -> None:
        """Returns at once. MXNet's engine sends the inputs when they are ready, and holds back readers of the outputs.

        Both are NDArrays of the call's shapes. A rank that only gives, or only takes, has none of the other.
        """
        ask = self._ask(members, name, call)
        # With a spare value, since MXNet reads a length of 0 as "unknown".
        flats = [np.empty(math.prod(each.shape) or 1, each.dtype) for each in call.tensors]
        buffers = [flat[: math.prod(each.shape)].reshape(each.shape) for each, flat in zip(call.tensors, flats)]
        staged = [view(buffer if buffer.size and buffer.ndim else flat) for buffer, flat in zip(buffers, flats)]

        def receive(release: gate.Release, packet: Packet) -> None:
            for buffer, result in zip(buffers, packet.arrays):
                np.copyto(buffer, result)
            release(packet.message.error)

        with mx.autograd.pause():
            for array, stage in zip(inputs, staged):
                if array.size:
                    _shaped(array, stage.shape).copyto(stage)
            gate.hold(staged, priority, lambda release: ask(partial(receive, release), buffers if inputs else ()))
            for array, stage in zip(outputs, staged):
                if array.size:
                    overwrite(_shaped(array, stage.shape), stage)


def _shaped(array: Any, shape: tuple[int, ...]) -> Any:
    """A scalar becomes a vector on the same memory."""
    return array if array.shape == shape else array.as_nd_ndarray().reshape(shape)
