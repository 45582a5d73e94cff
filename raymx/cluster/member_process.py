"""How a member's process imports MXNet and joins its run. It needs no Ray, so a rank's own process can use it."""

import os
import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from raymx.protocol import COORDINATOR, Hello, Message, Peer
from raymx.settings import Store, Workers
from raymx.shipping import Pickled
from raymx.shipping.files import Places
from raymx.wire.sockets import SocketNetwork, WireSettings


@dataclass(frozen=True)
class ActorConfig:
    """All that a member's process must know to join its run."""

    name: str
    role: str  # "worker" or "server".
    coordinator: Peer
    wire: WireSettings
    environment: dict[str, str]


class RankTask(NamedTuple):
    """What a rank is to run, and where its files are."""

    pickled: Pickled  # The script or the function.
    imports_mxnet_alone: bool  # Without scikit-learn. Only a FeedForward can tell.
    places: Places


class OneDeviceSettings(NamedTuple):
    """What a one-device script's process needs in order to start its workers."""

    workers: Workers
    store: Store
    is_private: bool  # Whether the launcher has started a Ray of its own.
    is_resumed: bool = False


def open_network(config: ActorConfig, peer: Peer) -> SocketNetwork:
    os.environ.update(config.environment)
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
    try:
        import_module("mxnet")
    finally:
        for name in hidden:
            del sys.modules[name]
