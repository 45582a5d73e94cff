"""Members as Ray actors. Ray places them, ships code and data, and asks for nodes; the steps bypass it."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raymx import shipping
from raymx.cluster import capacity, internals, threads
from raymx.cluster.actor import Host, RankActor, here, ray_environment
from raymx.cluster.connection import Connection
from raymx.cluster.demand import Demand
from raymx.cluster.member_process import ActorConfig, RankTask
from raymx.cluster.rank_host import start_python
from raymx.errors import ClusterError, gist
from raymx.kvstore import role as kvstore_role
from raymx.plan.membership import Node, Role
from raymx.protocol import COORDINATOR
from raymx.settings import Store, Workers
from raymx.wire.sockets import SocketNetwork, WireSettings

_SURVEY_S = 0.5
_FULL_DISK_BYTES = 1 << 20


class RayFleet:
    """The fleet whose members are Ray actors."""

    shares_process = False

    def __init__(
        self,
        workers: Workers,
        store: Store,
        *,
        verbose: bool,
        leave_cpus: bool = False,
        rank_task: Callable[[bool], RankTask] | None = None,
        hash_seed: int = 0,
        is_private: bool = False,
        overlaps: bool = True,
    ) -> None:
        """With `leave_cpus`, workers are placed by their CPUs but reserve none, so that Ray Data's tasks can run.

        With `rank_task`, each worker hosts a script's rank. It is told whether that is on another node than the driver.
        Ranks get `hash_seed` as PYTHONHASHSEED, so that a set has the same order after a restart. A Ray that
        `is_private` is one that this process's launcher has started. Workers that `overlaps` may send while
        they compute.
        """
        self._rank_task = rank_task
        self._hash_seed = hash_seed
        self._overlaps = overlaps
        self._workers = workers
        self._rank_nodes: dict[str, str] = {}  # By worker.
        self._actors: dict[str, Any] = {}
        self._endings: dict[str, futures.Future[Any]] = {}  # By name, the result of its `run`.
        self._shared: dict[int, tuple[Role, Any]] = {}
        self._roles: dict[str, Role] = {}  # Of the actors that take broadcasts.
        self._bundles: dict[str, tuple[str, int]] = {}
        self._most = workers.most
        self._demand = Demand()
        self._watch_error = ""
        self._closing = threading.Event()
        with contextlib.ExitStack() as stack:
            self._connection = Connection(verbose=verbose)
            stack.callback(self._connection.close)
            self.is_private = is_private or self._connection.is_private
            self._group = ray.util.get_current_placement_group()
            self._group = self._group if self._group and capacity.spare_bundles(self._group, workers.demand) else None
            self.leaves_cpus = leave_cpus or self.is_private
            self._wire = WireSettings(secrets.token_bytes(32), workers.timeout_s, store.ports, store.encrypt)
            self.net = SocketNetwork(here(COORDINATOR), self._wire, listen=True)
            stack.callback(self.net.close)
            self._nodes = self._survey()
            self._undo = stack.pop_all()
        self._watcher = threading.Thread(target=self._watch, name="raymx-watcher", daemon=True)
        self._watcher.start()

    def now(self) -> float:
        return time.monotonic()

    def nodes(self) -> list[Node]:
        self._check_connected()
        return self._nodes

    def _check_connected(self) -> None:
        """Many of Ray's calls would quietly start a new Ray if this one were gone."""
        if not self._watcher.is_alive() or not self._connection.is_up:
            raise ClusterError(
                f"the connection to Ray is gone{self._watch_error}. Start the cluster again, and resume from a "
                "checkpoint."
            )

    def _survey(self) -> list[Node]:
        demand = self._workers.demand
        if self.is_private and self._most:  # A private Ray makes room for any count that fits in memory.
            demand.pop("CPU", None)
        nodes = capacity.survey(demand or ({} if self._most else {"CPU": 1}), self.net.peer.node_id)
        if self.is_private:
            room_in_memory = capacity.members_that_fit_in_memory()
            return [dataclasses.replace(node, slots=min(node.slots, room_in_memory)) for node in nodes]
        if self._group:
            room = Counter(node_id for node_id, _ in capacity.spare_bundles(self._group, demand))
            return [dataclasses.replace(node, slots=room[node.id], free=room[node.id]) for node in nodes]
        return nodes

    def _watch(self) -> None:
        try:
            while not self._closing.wait(_SURVEY_S) and self._connection.is_up:
                self._nodes = self._survey()
                self._demand.renew()
        except Exception as error:  # `nodes` tells of it.
            self._watch_error = f" ({gist(error)})"

    def check_room(self, workers: int) -> None:
        most = self._most
        self._most = self._most and max(self._most, workers)
        room = sum(node.slots for node in self._survey())
        self._most = most
        fixed = self.is_private or self._group
        if room < workers and (fixed or not capacity.can_grow()):
            where = "its placement group" if self._group else "this machine" if fixed else "the cluster"
            raise capacity.no_room(workers, self._workers.demand, room, where)

    def request(self, workers: int | None) -> None:
        self._check_connected()
        self._most = workers
        self._nodes = self._survey()
        if not self.is_private and not self._group:
            self._demand.ask_for(self._workers.demand, workers or 0)

    def withdraw(self) -> None:
        if self._connection.is_up:
            self._demand.withdraw()

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        config = ActorConfig(name, role, self.net.peer, self._wire, self._environment(role))
        if role == "worker" and self._rank_task:
            neighbours = list(self._rank_nodes.values()).count(node_id)
            slots = next((node.slots for node in self._nodes if node.id == node_id), 0)
            reserves = not slots or neighbours < slots  # Otherwise it doubles up.
            if not reserves and self._workers.device == "gpu":
                config.environment["CUDA_VISIBLE_DEVICES"] = str(neighbours % slots)
            self._rank_nodes[name] = node_id
            task = self._rank_task(node_id != self.net.peer.node_id)
            actor = self._start(name, reserves, node_id, RankActor, 1)
            self._endings[name] = actor.run.remote(config, task).future()
        else:
            actor = self._start(name, role == "worker", node_id, Host, 2)
            self._roles[name] = role
            self._endings[name] = actor.run.remote(config).future()
            actor.receive_broadcasts.remote({key: ref for key, (reader, ref) in self._shared.items() if reader == role})
        for old in [each for each in self._endings if each not in self._actors][:-64]:
            del self._endings[old]

    def _environment(self, role: Role) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if name.startswith("MXNET_")}
        environment |= {threads.VARIABLE: threads.for_members(self._workers.cpus), "MXNET_SUBGRAPH_VERBOSE": "0"}
        environment |= self._rank_environment(role) if self._rank_task else {}
        # A worker that computes while its arrays travel needs MXNet's threaded engine.
        is_rank = role == "worker" and self._rank_task is not None
        overlaps = is_rank or (role == "worker" and self._overlaps and self._may_span_nodes())
        if self._workers.device == "cpu" and not self._workers.group2ctx and not overlaps:
            environment.setdefault("MXNET_ENGINE_TYPE", "NaiveEngine")  # A quarter faster on small networks.
        if self._workers.device == "cpu" and overlaps and not is_rank:
            environment.setdefault("MXNET_EXEC_BULK_EXEC_TRAIN", "0")  # Operators run in bulk wait, and end, together.
        return environment

    def _rank_environment(self, role: Role) -> dict[str, str]:
        return {kvstore_role.VARIABLE: role, "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(self._hash_seed)}

    def _may_span_nodes(self) -> bool:
        slots = [node.slots for node in self._nodes if node.slots]
        return self._most > max(slots, default=0) if self._most else len(slots) > 1

    def _start(self, name: str, reserves: bool, node_id: str, kind: type, concurrency: int) -> Any:
        demand = self._workers.demand if reserves else {}
        strategy: Any = NodeAffinitySchedulingStrategy(node_id, soft=False)
        if self._group and reserves:
            spare = Counter(capacity.spare_bundles(self._group, demand)) - Counter(self._bundles.values())
            self._bundles[name] = next(place for place in spare if place[0] == node_id)
            strategy = PlacementGroupSchedulingStrategy(self._group, self._bundles[name][1])
        cpus = demand.pop("CPU", 0)
        gpus = demand.pop("GPU", 0)
        options = {"num_cpus": 0 if self.leaves_cpus else cpus, "num_gpus": gpus, "resources": demand}
        remote: Any = ray.remote(kind)
        self._actors[name] = remote.options(
            **options, scheduling_strategy=strategy, max_concurrency=concurrency
        ).remote()
        return self._actors[name]

    def kill(self, name: str) -> None:
        self._bundles.pop(name, None)
        self._roles.pop(name, None)
        self._rank_nodes.pop(name, None)
        if (actor := self._actors.pop(name, None)) is not None and self._connection.is_up:
            ray.kill(actor)

    def failures(self) -> dict[str, str]:
        return {name: _ending(self._endings[name]) for name in self._actors if self._endings[name].done()}

    def last_words(self, name: str) -> str:
        ending = self._endings.get(name)
        words = _ending(ending) if ending and futures.wait([ending], timeout=3).done else ""
        return "" if "ray.kill" in words else words  # Our own tidying up came first.

    def known_trouble(self) -> str:
        with contextlib.suppress(OSError, AttributeError):
            if shutil.disk_usage(folder := internals.session_folder()).free < _FULL_DISK_BYTES:
                return f"The disk of {folder} is full, and Ray can start no process without it. Free some space there."
        return ""

    def share(self, key: int, value: Any, role: Role) -> None:
        self._check_connected()
        self._shared[key] = (role, ref := ray.put(shipping.pack(value, "the model, the optimizer or the data")))
        self._broadcast(role, key, ref)

    def share_block(self, key: int, reference: Any) -> None:
        self._check_connected()
        self._shared[key] = ("worker", reference)
        self._broadcast("worker", key, reference)

    def unshare(self, key: int) -> None:
        if key in self._shared and self._connection.is_up:
            self._broadcast(self._shared.pop(key)[0], key, None)

    def _broadcast(self, role: Role, key: int, ref: Any) -> None:
        for name, own_role in self._roles.items():
            if own_role == role:
                self._actors[name].receive_broadcasts.remote({key: ref})

    def close(self) -> None:
        self._closing.set()
        if self._watcher is not threading.current_thread():  # The garbage collector may call this on any.
            self._watcher.join(10)
        with self._undo:
            if self._connection.is_up:
                endings = [self._endings[name] for name in self._actors]
                for name in list(self._actors):
                    self.kill(name)
                self.withdraw()
                futures.wait(endings, timeout=3)
            self._shared.clear()
            self._endings.clear()


def _ending(ending: "futures.Future[Any]") -> str:
    try:
        ending.result()
    except ray.exceptions.RayTaskError as error:
        return f"it raised {type(error.cause).__name__}: {gist(error.cause)}"
    except ray.exceptions.RayError as error:
        text = gist(error)
        return "Ray says: " + text[max(text.find("The actor is dead because"), 0) :][:600]
    return "it has exited"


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
