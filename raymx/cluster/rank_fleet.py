"""The fleets of `raymx launch`, whose workers each host a rank."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import ray

from raymx.cluster.actor import RankActor, ray_environment
from raymx.cluster.member_process import ActorConfig, MemberSetup, RankTask
from raymx.cluster.python_process import PythonProcess
from raymx.cluster.ray_fleet import RayFleet
from raymx.kvstore import ROLE_VARIABLE
from raymx.plan.membership import Node, Role
from raymx.settings import Store, Workers

_IDLE_S = 20.0


class _IdleHost(NamedTuple):
    """An actor whose rank has ended. It holds a spare process for the next."""

    actor: Any
    node_id: str
    reserves: bool
    since: float


class RankFleet(RayFleet):
    """The fleet of a script with ranks."""

    def __init__(
        self, workers: Workers, store: Store, setup: MemberSetup, task: Callable[[bool], RankTask], hash_seed: int
    ) -> None:
        """`task` is told whether its rank is on another node than the launcher.

        Ranks get `hash_seed` as PYTHONHASHSEED, so that a set has the same order after a restart.
        """
        self._task = task
        self._hash_seed = hash_seed
        self._doubled: set[str] = set()  # The workers that share another's place, and reserve nothing.
        self._idle: list[_IdleHost] = []
        self._idle_lock = threading.Lock()
        super().__init__(workers, store, verbose=False, setup=setup, overlaps=False)

    def nodes(self) -> list[Node]:
        idle = Counter(each.node_id for each in self._idle if each.reserves)
        return [dataclasses.replace(node, free=node.free + idle[node.id]) for node in super().nodes()]

    def _engine_settings(self, role: Role) -> dict[str, str]:
        settings = super()._engine_settings(role)
        if role == "worker":  # A rank computes while its arrays travel.
            settings.pop("MXNET_ENGINE_TYPE", None)
        return settings | self._rank_variables(role)

    def _rank_variables(self, role: Role) -> dict[str, str]:
        return {ROLE_VARIABLE: role, "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(self._hash_seed)}

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        if role == "server":
            super().spawn(name, role, node_id)
            return
        neighbours = list(self._worker_nodes.values()).count(node_id)
        slots = next((node.slots for node in self._nodes if node.id == node_id), 0)
        reserves = not slots or neighbours < slots
        shared_gpus = range(0)
        if not reserves:
            self._doubled.add(name)
            gpus = int(self._workers.demand.get("GPU", 0))
            shared_gpus = range(neighbours % slots * gpus, (neighbours % slots + 1) * gpus)
        actor = self._take_idle(node_id, reserves) or self._start(name, RankActor, node_id, reserves=reserves)
        task = self._task(node_id != self.net.peer.node_id)
        self._note_start(name, role, node_id, actor, actor.run.remote(self._config(name, role), task, shared_gpus))

    def _take_idle(self, node_id: str, reserves: bool) -> Any:
        with self._idle_lock:
            host = next((each for each in self._idle if (each.node_id, each.reserves) == (node_id, reserves)), None)
            self._idle = [each for each in self._idle if each is not host]
        return host.actor if host else None

    def release(self, name: str) -> None:
        if self._group or name not in self._worker_nodes:
            self.kill(name)
            return
        node_id = self._worker_nodes[name]
        with self._idle_lock:
            self._idle.append(_IdleHost(self._forget(name), node_id, name not in self._doubled, time.monotonic()))

    def _tend(self) -> None:
        super()._tend()
        self._end_idle(before=time.monotonic() - _IDLE_S)

    def _end_idle(self, before: float) -> None:
        with self._idle_lock:
            for host in [each for each in self._idle if each.since <= before]:
                self._idle.remove(host)
                ray.kill(host.actor)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(super().close)
            if self._connection.is_up:
                self._end_idle(before=time.monotonic())


class OneDeviceFleet(RankFleet):
    """The fleet of a one-device script.

    The script is a descendant of the launcher, and so has its environment, its folder and its terminal.
    """

    def __init__(
        self, workers: Workers, store: Store, setup: MemberSetup, task: Callable[[bool], RankTask], hash_seed: int
    ) -> None:
        self._hosts: dict[str, subprocess.Popen[Any]] = {}
        super().__init__(workers, store, setup, task, hash_seed)

    def nodes(self) -> list[Node]:
        self._check_connected()
        return [Node(self.net.peer.node_id, 1, 1)]

    def request(self, least: int, most: int | None) -> None:
        pass

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        if role == "server":  # For a `dist` store or Horovod, in case the script uses one.
            super().spawn(name, role, node_id)
            return
        variables = self._rank_variables(role) | dict(self._setup.environment)
        config = ActorConfig(name, role, self.net.peer, self._wire, variables)
        peer = msgspec.structs.replace(self.net.peer, name=name, port=0, local="")
        # A notebook has replaced these streams, and would not show what goes to their descriptors.
        relays_output = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
        task = self._task(False)._replace(may_restart=False)  # Its host ends with it.
        host = PythonProcess("raymx.cluster.rank_host", os.environ, sys.path)
        self._hosts[name] = host.call(config, task, peer, ray_environment(), relays_output)

    def kill(self, name: str) -> None:
        if host := self._hosts.pop(name, None):
            host.kill()
            host.wait()
        else:
            super().kill(name)

    def failures(self) -> dict[str, str]:
        ended = {
            name: f"its host has exited with {code}" for name, each in self._hosts.items() if (code := each.poll())
        }
        return super().failures() | ended

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(super().close)
            for name in list(self._hosts):
                self.kill(name)
