"""How a member imports MXNet, joins its run and takes up a job. It needs no Ray, so a rank's process can use it."""

import gc
import os
import resource
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from raymx.one_device.chain import ChainServer
from raymx.protocol import COORDINATOR, Hello, Message, Peer
from raymx.protocol.one_device import PassJob
from raymx.runtime.jobs import Broadcasts, Handler, worker_key
from raymx.runtime.submitted import Link, Orders
from raymx.server.blobs import BlobStore
from raymx.settings import Store, Workers
from raymx.shipping import Pickled
from raymx.shipping.files import Places
from raymx.wire.packet import Network
from raymx.wire.sockets import SocketNetwork, WireSettings

_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


@dataclass(frozen=True)
class ActorConfig:
    """All that a member's process must know to join its run."""

    name: str
    role: str  # "worker" or "server".
    coordinator: Peer
    wire: WireSettings
    environment: dict[str, str] = field(repr=False)
    lasts: bool = False  # A submitted run's server keeps its blobs for the next driver.


class MemberSetup(NamedTuple):
    """What a launch says of its members' processes."""

    environment: Mapping[str, str] = {}
    server_environment: Mapping[str, str] = {}
    hosts: Mapping[str, int] = {}  # If not empty, the only hosts for workers, with the most that each may have.


class RankTask(NamedTuple):
    """What a rank is to run, and where its files are."""

    pickled: Pickled  # The script or the function.
    imports_mxnet_alone: bool  # Without scikit-learn, which only mx.model.FeedForward uses.
    places: Places
    may_restart: bool  # Then its host keeps a spare process ready.


class OneDeviceSettings(NamedTuple):
    """What a one-device script's process needs in order to start its workers."""

    workers: Workers
    store: Store
    setup: MemberSetup
    submitted: tuple[Link, Orders] | None
    is_resumed: bool = False


def with_own_environment(given: Mapping[str, str]) -> dict[str, str]:
    """This process's variables, with those that are given. A search path keeps this node's folders too, last."""
    merged = os.environ | given
    for name in _SEARCH_PATHS:
        if name in given and name in os.environ:
            folders = f"{given[name]}{os.pathsep}{os.environ[name]}".split(os.pathsep)
            merged[name] = os.pathsep.join(dict.fromkeys(folders))
    return merged


def open_network(config: ActorConfig, peer: Peer) -> SocketNetwork:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each link and each segment takes a descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return SocketNetwork(peer, config.wire, listen=config.role == "server")


def join_run(config: ActorConfig, net: SocketNetwork, beat: Callable[[], Message | None]) -> None:
    net.join(config.coordinator, beat)
    net.send(COORDINATOR, Hello(net.peer, os.getpid()))


class _ImportedOnUse(ModuleType):
    """Stands in for the module of its name."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


def import_mxnet_alone() -> None:
    """scikit-learn only gives FeedForward a base class. scipy.stats serves `mx.test_utils` and quantization."""
    stand_ins: dict[str, Any] = {"sklearn": None, "scipy.stats": _ImportedOnUse("scipy.stats")}
    hidden = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(hidden)
    gc.disable()  # The import makes many objects, and no garbage.
    try:
        import_module("mxnet")
    finally:
        gc.enable()
        for name in hidden:
            del sys.modules[name]


def worker_for_job(net: Network, broadcasts: Broadcasts, job: int, *, shares_engine: bool = False) -> Handler:
    if isinstance(found := broadcasts.get(worker_key(job)), PassJob):
        from raymx.one_device.worker import PassWorker

        return PassWorker(net, broadcasts, found)
    from raymx.worker.worker import Worker

    return Worker(net, broadcasts, job, shares_engine=shares_engine)


def server_for_job(blobs: BlobStore, net: Network, broadcasts: Broadcasts, job: int) -> Handler:
    """It imports no MXNet."""
    if isinstance(broadcasts.get(job), PassJob):
        return ChainServer(net)
    from raymx.server.server import Server

    return Server(net, broadcasts, job, blobs)
