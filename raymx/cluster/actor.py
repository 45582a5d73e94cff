"""The Ray actors that host members and ranks. They import MXNet only after they have set its environment."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import ray

from raymx.cluster import roles
from raymx.cluster.member_process import ActorConfig, RankTask, import_mxnet_alone, join_run, open_network
from raymx.cluster.rank_host import RankHost
from raymx.protocol import COORDINATOR, Closed, Heartbeat, Peer
from raymx.runtime.jobs import Broadcasts, Handler, MessageLoop, Withdrawn
from raymx.shipping import Pickled, sources
from raymx.wire.packet import Network, Packet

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
    """`run` never returns, so that its result tells the driver how the process ended."""

    def __init__(self) -> None:
        self._broadcasts = _Broadcasts()
        self._busy_since: float | None = None
        self._thread = 0

    def receive_broadcasts(self, refs: dict[int, Any]) -> None:
        """A reference of None withdraws that key."""
        for key, ref in refs.items():
            self._broadcasts.put(key, ref)
        if coming := [ref for ref in refs.values() if ref is not None]:
            ray.wait(coming, timeout=0, fetch_local=True)  # They are on their way before anyone waits for them.

    def run(self, config: ActorConfig) -> None:
        self._thread = threading.get_ident()
        net = open_network(config, here(config.name))
        join_run(config, net, lambda: self._beat(net.is_sending))
        if config.role == "worker":
            import_mxnet_alone()
            # A worker that is woken must not push aside the server that is yet to wake the others.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        handle = MessageLoop(net, self._broadcasts, roles.worker if config.role == "worker" else _server).handle
        while True:
            self._handle(handle, net.next_packet())

    def _handle(self, handle: Callable[[Packet], None], packet: Packet) -> None:
        if packet.sender == COORDINATOR and isinstance(packet.message, Closed):
            time.sleep(3)  # We count as dead. Ray makes it so more quietly, if it can still reach us.
            os._exit(0)
        self._busy_since = time.monotonic()
        handle(packet)
        self._busy_since = None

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


def _server(net: Network, broadcasts: Broadcasts, job: int) -> Handler:
    if broadcasts.get(job) is None:  # A script starts, perhaps again. Its updater may have changed its module.
        sources.forget_user_modules()
    return roles.server(net, broadcasts, job)


def _is_custom_op(frame: Any) -> bool:
    return any(each.f_code.co_filename.endswith("mxnet/operator.py") for each, _ in traceback.walk_stack(frame))


class RankActor:
    """The Ray actor whose child process is a rank."""

    def run(self, config: ActorConfig, task: RankTask) -> None:
        RankHost().run(config, task, here(config.name), ray_environment(), relays_output=True)


def ray_environment() -> dict[str, str]:
    """What leads another process to this Ray."""
    context = ray.get_runtime_context()
    return {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace}
