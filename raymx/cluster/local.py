"""Local mode: the same roles, taking turns in the calling process."""

import os
import time
from functools import partial
from typing import Any

from raymx import shipping
from raymx.cluster.member_process import server_for_job, worker_for_job
from raymx.plan.membership import Node, Role
from raymx.plan.sharing import Share
from raymx.protocol import COORDINATOR, Hello, Peer
from raymx.runtime.jobs import Broadcasts, Handler, MessageLoop, Withdrawn
from raymx.server.blobs import BlobStore
from raymx.settings import check_count
from raymx.wire.memory import Switchboard
from raymx.wire.packet import Network

NODE = "local"
_MOST_WORKERS = 1 << 12


class _Broadcasts:
    """The shared values as one member sees them: copies of its own, as in a process of its own."""

    def __init__(self, shared: dict[int, Any]) -> None:
        self._shared = shared
        self._copies: dict[int, Any] = {}

    def get(self, key: int) -> Any:
        if key not in self._shared:
            raise Withdrawn
        if key not in self._copies:
            self._copies = {known: copy for known, copy in self._copies.items() if known in self._shared}
            self._copies[key] = shipping.clone(self._shared[key])
        return self._copies[key]


class LocalFleet:
    """The fleet of local mode, whose members take turns in this process."""

    shares_process = True

    def __init__(self, board: Switchboard | None = None) -> None:
        self.board = board or Switchboard()
        self.net: Network = self.board.connect(Peer(COORDINATOR, NODE))
        self._shared: dict[int, Any] = {}
        self.blob_stores: dict[str, BlobStore] = {}  # By member.
        self._slots = 1

    def worker(self, net: Network, broadcasts: Broadcasts, job: int) -> Handler:
        return worker_for_job(net, broadcasts, job, shares_engine=True)

    def now(self) -> float:
        return time.monotonic() + self.net.listened_s

    def nodes(self) -> list[Node]:
        return [Node(NODE, self._slots, self._slots)]

    def check_room(self, workers: int) -> None:
        pass

    def request(self, least: int, most: int | None) -> None:
        check_count("in local mode, workers", most or 1, most=_MOST_WORKERS)
        self._slots = most or 1

    def share_of_cluster(self, workers: int) -> Share:
        return Share()

    def withdraw(self) -> None:
        pass

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        net = self.board.connect(Peer(name, node_id))
        broadcasts = _Broadcasts(self._shared)
        self.blob_stores[name] = BlobStore()
        make = self.worker if role == "worker" else partial(server_for_job, self.blob_stores[name])
        self.board.add_handler(name, MessageLoop(net, broadcasts, make).handle)
        net.send(COORDINATOR, Hello(net.peer, os.getpid()))

    def kill(self, name: str) -> None:
        self.board.disconnect(name)
        self.blob_stores.pop(name, None)

    def release(self, name: str) -> None:
        self.kill(name)

    def lasting_name(self, name: str) -> str:
        return name

    def failures(self) -> dict[str, str]:
        return {}

    def last_words(self, name: str) -> str:
        return ""

    def known_trouble(self) -> str:
        return ""

    def share(self, key: int, value: Any, role: Role) -> None:
        self._shared[key] = value

    def share_block(self, key: int, reference: Any) -> None:
        from raymx import blocks

        self._shared[key] = blocks.columns_of(blocks.value_of(reference))

    def unshare(self, key: int) -> None:
        self._shared.pop(key, None)

    def close(self) -> None:
        self.board.close()
        self._shared.clear()
