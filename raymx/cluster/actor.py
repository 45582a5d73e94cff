"""The Ray actors that host members and ranks. They import MXNet only after they have set its environment."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray

from raymx.cluster import internals, member_process
from raymx.cluster.member_process import ActorConfig, RankTask
from raymx.cluster.rank_host import RankHost, Spare
from raymx.protocol import COORDINATOR, Closed, Heartbeat, Peer
from raymx.runtime.jobs import Broadcasts, Handler, MessageLoop, Withdrawn
from raymx.server.blobs import BlobStore
from raymx.shipping import Pickled, sources
from raymx.wire.packet import Network
from raymx.wire.sockets import SocketNetwork

NAMESPACE = "raymx"  # Of the actors that have names.
_LASTING_S = 3600.0  # For which a server keeps its blobs for a driver that does not come.
_BUSY_S = 0.25  # From when a heartbeat says where the member is.


def here(name: str) -> Peer:
    return Peer(name, ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


class _Broadcasts:
    """The values that the driver has shared with this actor, fetched from Ray's object store on first use."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._refs: dict[int, Any] = {}
        self._opened: dict[int, Any] = {}
        self._withdrawn: set[int] = set()

    def put(self, key: int, ref: Any) -> None:
        with self._changed:
            if ref is None:
                self._withdrawn.add(key)
                self._refs.pop(key, None)
                self._opened.pop(key, None)
            elif key not in self._withdrawn:
                self._refs[key] = ref
            self._changed.notify_all()

    def get(self, key: int) -> Any:
        with self._changed:
            if key in self._opened:
                return self._opened[key]
            self._changed.wait_for(lambda: key in self._refs or key in self._withdrawn)
            if key in self._withdrawn:
                raise Withdrawn
            ref = self._refs[key]
        value = ray.get(ref)
        if isinstance(value, Pickled):
            value = value.open(as_shipped=True)
        else:
            from raymx import blocks

            value = blocks.columns_of(value)
        with self._changed:
            if key not in self._withdrawn:
                self._opened[key] = value
        return value


class Host:
    """Hosts one member in a Ray actor.

    `run` never returns, so that its result tells the driver how the process ended.
    """

    def __init__(self) -> None:
        self._broadcasts = _Broadcasts()
        self._blobs = BlobStore()
        self._busy_since: float | None = None
        self._thread = 0

    def receive_broadcasts(self, refs: dict[int, Any]) -> None:
        """A reference of None withdraws that key."""
        for key, ref in refs.items():
            self._broadcasts.put(key, ref)
        if coming := [ref for ref in refs.values() if ref is not None]:
            ray.wait(coming, timeout=0, fetch_local=True)  # They are on their way before anyone waits for them.

    def read_blobs(self, names: list[str]) -> dict[str, np.ndarray]:
        """For a submitted run's next driver."""
        return {name: self._blobs.blobs[name] for name in names}

    def run(self, config: ActorConfig) -> None:
        self._thread = threading.get_ident()
        os.environ.update(member_process.with_own_environment(config.environment))
        try:
            with contextlib.closing(member_process.open_network(config, here(config.name))) as net:
                self._serve(config, net)
        except Exception:
            if config.lasts:  # Its driver may be gone, and then nobody else would end it.
                threading.Timer(_LASTING_S, os._exit, [1]).start()
            raise
        # We count as dead. Ray makes it so more quietly, if it can still reach us.
        time.sleep(_LASTING_S if config.lasts and self._blobs.blobs else 3)
        os._exit(0)

    def _serve(self, config: ActorConfig, net: SocketNetwork) -> None:
        """Until the link to the driver closes."""
        member_process.join_run(config, net, lambda: self._beat(net.is_sending))
        if config.role == "worker":
            member_process.import_mxnet_alone()
            # A worker that is woken must not push aside the server that is yet to wake the others.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        role = member_process.worker_for_job if config.role == "worker" else self._server
        loop = MessageLoop(net, self._broadcasts, role)
        while (packet := net.next_packet()).sender != COORDINATOR or not isinstance(packet.message, Closed):
            self._busy_since = time.monotonic()
            loop.handle(packet)
            self._busy_since = None
            del packet  # Its arrays must not stay in memory until the next one comes.

    def _server(self, net: Network, broadcasts: Broadcasts, job: int) -> Handler:
        if broadcasts.get(job) is None:  # A script starts, perhaps again. Its updater may have changed its module.
            sources.forget_user_modules()
        return member_process.server_for_job(self._blobs, net, broadcasts, job)

    def _beat(self, is_sending: bool) -> Heartbeat:
        since = self._busy_since
        if since is None or (busy_s := time.monotonic() - since) < _BUSY_S:
            return Heartbeat(is_sending=is_sending)
        # A CustomOp runs on a thread that Python did not start.
        frames = sys._current_frames()
        foreign = [frame for frame in frames.values() if _is_custom_op(frame)]
        stack = traceback.extract_stack(foreign[0] if foreign else frames[self._thread], 3)
        where = " < ".join(f"{each.name} ({each.filename}:{each.lineno})" for each in reversed(stack))
        return Heartbeat(busy_s, where, is_sending)


def _is_custom_op(frame: Any) -> bool:
    return any(each.f_code.co_filename.endswith("mxnet/operator.py") for each, _ in traceback.walk_stack(frame))


class RankActor:
    """The Ray actor whose child process is a rank. After a restart it hosts the next."""

    def __init__(self) -> None:
        self._spare = Spare()

    def run(self, config: ActorConfig, task: RankTask, shared_gpus: Sequence[int]) -> None:
        """A rank that doubles up has no GPUs from Ray. It shares those at these places among its node's."""
        if shared_gpus:
            own = internals.gpus_of_this_node()
            visible = ",".join(own[place] if own else str(place) for place in shared_gpus)
            config = dataclasses.replace(config, environment=config.environment | {"CUDA_VISIBLE_DEVICES": visible})
        RankHost(self._spare).run(config, task, here(config.name), ray_environment(), relays_output=True)


def ray_environment() -> dict[str, str]:
    """What leads another process to this Ray."""
    context = ray.get_runtime_context()
    return {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace}
