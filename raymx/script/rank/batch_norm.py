"""A rank's Participant: it makes SyncBatchNorm layers span the ranks that train one model."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Literal

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.kvstore.client import Client
from raymx.kvstore.collectives import ask_server
from raymx.kvstore.errors import error_of
from raymx.network.batch_norm import AddUp
from raymx.network.graph import SYNC_BATCH_NORM
from raymx.wire.packet import Packet


class RankParticipant:
    """A rank's part in synchronised BatchNorm.

    Layers meet by their order among all those that the ranks have queued.
    """

    ops = (SYNC_BATCH_NORM,)

    def __init__(self, client: Client) -> None:
        self._client = client
        self._is_closed = False
        self._count = 0

    def close(self) -> None:
        self._is_closed = True

    def await_statistics(self) -> None:
        """MXNet's engine does not know that a backward pass writes the running ones."""
        if self._count:
            mx.nd.waitall()

    def is_synchronising(self) -> bool:
        return self._client.shares_steps and not self._is_closed

    def note_several_devices(self) -> None:
        text = (
            "a rank runs SyncBatchNorm on several devices, so its statistics span only those, and not the other ranks. "
            "Give each rank one device."
        )
        self._client.tell(m.COORDINATOR, m.Warn("RaymxWarning", text))

    @contextlib.contextmanager
    def forward(self, layers: Sequence[str]) -> Iterator[list[AddUp]]:
        self._client.tick()
        self._count += 1
        yield [partial(self._add_up, f"{self._count} {place}", layer) for place, layer in enumerate(layers)]

    def backward(self, weight: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _add_up(self, key: str, layer: str, way: Literal["forward", "backward"], vector: np.ndarray) -> np.ndarray:
        call = m.Collective("allreduce", {"op": "Sum", "the layer": layer}, [m.TensorForm("", "float64", vector.shape)])
        answer: Future[Packet] = Future()
        members = range(self._client.begun.result().size)
        ask = ask_server(self._client, f"{key} {way}", f"SyncBatchNorm's {way} pass", members, call)
        ask(answer.set_result, [vector])
        packet = answer.result()
        if error := packet.message.error:
            self._client.net.wake(partial(self._client.fail, error))
            raise error_of(error)
        return packet.arrays[0]
