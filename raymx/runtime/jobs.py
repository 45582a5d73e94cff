"""Jobs: what the driver broadcasts to the members, and the loop in which a member loads and serves each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from raymx.optim.spec import OptimizerSpec
from raymx.plan import layout
from raymx.plan.layout import Layout

if TYPE_CHECKING:
    from raymx.metrics.measures import Meter
    from raymx.network.program import Device, Program

import traceback

import numpy as np

from raymx import protocol as m
from raymx.errors import InputError
from raymx.wire.packet import Network, Packet


class Withdrawn(Exception):
    """A broadcast has been taken back, so the work that needs it is stale."""


class Broadcasts(Protocol):
    """Large or complex values that reach each node once, through Ray's object store and not over the wire."""

    def get(self, key: int) -> Any:
        """Waits for it to arrive. Raises Withdrawn."""


@dataclass(frozen=True)
class ServerJob:
    """What the servers load for a job.

    Its key is the job's number. A script's job is None, since its ranks define their groups as they go.
    """

    layout: Layout
    optimizer_spec: OptimizerSpec
    compression: Any
    clips: bool


def worker_key(job: int) -> int:
    """A ServerJob is broadcast under the job's number, and a WorkerJob under this. No other broadcast's is negative."""
    return -job


@dataclass(frozen=True)
class WorkerJob:
    """What the workers load for a job."""

    program: "Program"
    device: "Device"
    sharding: layout.Sharding
    compression: Any
    is_async: bool
    meter: "Meter | None"  # None in a job that does not train.
    monitor: dict[str, Any] | None  # The arguments of an mx.monitor.Monitor.


@dataclass(frozen=True)
class Scoring:
    """What the workers need for an evaluation.

    Broadcast to the workers for the length of an evaluation. Its program may take other inputs than the job's.
    """

    program: "Program"
    meter: "Meter | None"  # None: the outputs are wanted.


class Handler(Protocol):
    """A worker or a server, for the length of one job."""

    generation: int

    def handle(self, packet: Packet) -> None: ...

    def receive_buffers(self, message: m.Message) -> Sequence[np.ndarray]:
        """The memory that this message's first arrays are to be received into, if any."""

    def close(self) -> None: ...


class MessageLoop:
    """Feeds a member's messages to the handler of its job.

    Whatever a message raises goes to the driver, and the member lives on.
    """

    def __init__(self, net: Network, broadcasts: Broadcasts, role: Callable[[Network, Broadcasts, int], Handler]):
        self._net = net
        self._broadcasts = broadcasts
        self._role = role
        self._job = 0
        self._handler: Handler | None = None
        self._gone: set[str] = set()
        net.receive_into(lambda message: self._handler.receive_buffers(message) if self._handler else ())

    def handle(self, packet: Packet) -> None:
        try:
            if isinstance(packet.message, m.Load):
                self._gone.update(packet.message.gone)
                self._load(packet.message.job)
            elif self._handler and packet.sender.removesuffix(m.RANK_SUFFIX) not in self._gone:
                self._handler.handle(packet)
        except Withdrawn:
            pass
        except Exception as error:
            is_bad_input = isinstance(error, InputError)
            text = str(error) if is_bad_input else traceback.format_exc()
            generation = self._handler.generation if self._handler else 0
            self._net.send(m.COORDINATOR, m.Failed(self._job, generation, is_bad_input, text))

    def _load(self, job: int) -> None:
        self._net.abandon_receives()
        if self._handler:
            self._handler.close()
        self._handler = None  # Frees the last job's memory first.
        self._job = job
        self._handler = self._role(self._net, self._broadcasts, job)
        self._net.send(m.COORDINATOR, m.JobLoaded(job))
