"""A rank's Party: it makes SyncBatchNorm layers span the ranks that train one model."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Literal

import numpy as np

from raymx import messages as m
from raymx.kvstore.client import Client
from raymx.kvstore.collectives import ask_server
from raymx.kvstore.failures import error_of
from raymx.network.batch_norm.operator import AddUp
from raymx.network.rewrites import SYNC_BATCH_NORM
from raymx.script.loop.averaging import Averaging
from raymx.script.loop.meeting import Meeting
from raymx.wire.packet import Packet


class RankParty:
    """Layers meet by their order among all those that the same ranks have queued."""

    ops = (SYNC_BATCH_NORM,)

    def __init__(self, client: Client, meeting: Meeting, averaging: Averaging) -> None:
        self._client = client
        self._meeting = meeting
        self._averaging = averaging
        self._counts: Counter[range] = Counter()

    def is_synchronising(self) -> bool:
        return (self._averaging.is_on or self._client.shares_steps) and not self._meeting.is_closed

    def note_several_devices(self) -> None:
        self._meeting.warn(
            "RaymxWarning",
            "a rank runs SyncBatchNorm on several devices, so its statistics span only those, and not the other ranks. "
            "Give each rank one device.",
        )

    @contextlib.contextmanager
    def forward(self, layers: Sequence[str]) -> Iterator[list[AddUp]]:
        members = range(self._averaging.busy_ranks)
        if len(members) == self._meeting.size:  # A rank that has no batch would fall behind.
            self._client.tick()
        self._counts[members] += 1
        key = f"{members} {self._counts[members]}"
        self._averaging.note_shared_statistics()
        yield [partial(self._add_up, members, f"{key} {place}", layer) for place, layer in enumerate(layers)]

    def backward(self, weight: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _add_up(
        self, members: range, key: str, layer: str, way: Literal["forward", "backward"], vector: np.ndarray
    ) -> np.ndarray:
        call = m.Collective("allreduce", {"op": "Sum", "the layer": layer}, [m.TensorForm("", "float64", vector.shape)])
        answer: Future[Packet] = Future()
        ask = ask_server(self._client, f"{key} {way}", f"SyncBatchNorm's {way} pass", members, call)
        ask(answer.set_result, [vector])
        packet = answer.result()
        if error := packet.message.error:
            self._client.net.wake(partial(self._client.fail, error))
            raise error_of(error)
        return packet.arrays[0]
