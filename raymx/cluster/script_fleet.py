"""The launcher's fleet for a one-device script, which runs on the launcher's node and starts its own workers."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable

import msgspec

from raymx.cluster.actor_config import ActorConfig, RankTask
from raymx.cluster.rank_actor import ray_environment
from raymx.cluster.rank_host import start_python
from raymx.cluster.ray_fleet import RayFleet
from raymx.plan.membership import Node, Role
from raymx.settings import Store, Workers


class ScriptFleet(RayFleet):
    """The script is a descendant of the launcher, and so has its environment, its folder and its terminal."""

    def __init__(self, workers: Workers, store: Store, rank_task: Callable[[bool], RankTask], hash_seed: int) -> None:
        self._hosts: dict[str, subprocess.Popen[str]] = {}
        super().__init__(workers, store, verbose=False, rank_task=rank_task, hash_seed=hash_seed)

    def nodes(self) -> list[Node]:
        self._check_connected()
        return [Node(self.net.peer.node_id, 1, 1)]

    def request(self, workers: int | None) -> None:
        pass

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        if role == "server":  # For a `dist` store or Horovod, in case the script uses one.
            super().spawn(name, role, node_id)
            return
        assert self._rank_task
        config = ActorConfig(name, role, self.net.peer, self._wire, self._rank_environment(role))
        peer = msgspec.structs.replace(self.net.peer, name=name, port=0, local="")
        # A notebook has replaced these streams, and would not show what goes to their descriptors.
        relays_output = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
        arguments = (config, self._rank_task(False), peer, ray_environment(), relays_output)
        self._hosts[name] = start_python("raymx.cluster.rank_host", arguments, dict(os.environ))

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
