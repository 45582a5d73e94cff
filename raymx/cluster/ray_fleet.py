"""Members as Ray actors. Ray places them, ships code and data, and asks for nodes; the steps bypass it."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent import futures
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raymx import shipping
from raymx.cluster import capacity, environment, internals
from raymx.cluster.actor import NAMESPACE, Host, here
from raymx.cluster.connection import Connection
from raymx.cluster.demand import Demand
from raymx.cluster.member_process import ActorConfig, MemberSetup
from raymx.errors import ClusterError, gist, listing
from raymx.plan.membership import Node, Role
from raymx.plan.sharing import Claim, Share
from raymx.protocol import COORDINATOR
from raymx.runtime import submitted
from raymx.settings import Store, Workers
from raymx.wire.sockets import SocketNetwork, WireSettings

_SURVEY_S = 0.5
_FULL_DISK_BYTES = 1 << 20
# Autotuning picks other kernels from run to run, and some of cuDNN's add in any order.
_REPEATABLE_ON_A_GPU = {"MXNET_CUDNN_AUTOTUNE_DEFAULT": "0", "MXNET_ENFORCE_DETERMINISM": "1"}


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
        setup: MemberSetup | None = None,
        overlaps: bool = True,
    ) -> None:
        """With `leave_cpus`, workers are placed by their CPUs but reserve none, so that Ray Data's tasks can run.

        Workers that `overlaps` may send while they compute.
        """
        run = submitted.current()
        self._setup = setup or MemberSetup()
        self._overlaps = overlaps
        self._workers = workers
        self._title = f"the run {run.orders.name!r}" if run else f"{os.path.basename(sys.argv[0])} (pid {os.getpid()})"
        self._lasting_prefix = f"{run.orders.actor_prefix}{secrets.token_hex(4)}/" if run else ""
        self._worker_nodes: dict[str, str] = {}  # By worker, its node.
        self._started_workers = 0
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
            self.is_private = self._connection.is_private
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
        nodes = self._room()
        if not self._setup.hosts:
            return nodes
        found = {self._node_of(host, nodes): most for host, most in self._setup.hosts.items()}
        nodes.sort(key=lambda node: [*found, node.id].index(node.id))
        return [dataclasses.replace(node, slots=min(node.slots, found.get(node.id, 0))) for node in nodes]

    def _node_of(self, host: str, nodes: list[Node]) -> str | None:
        if host in ("localhost", "127.0.0.1"):
            return self.net.peer.node_id
        return next((node.id for node in nodes if host in node.names), None)

    def _room(self) -> list[Node]:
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
                self._tend()
        except Exception as error:  # `nodes` tells of it.
            self._watch_error = f" ({gist(error)})"

    def _tend(self) -> None:
        """On the watcher's thread."""
        self._demand.renew(self._started_workers)

    def check_room(self, workers: int) -> None:
        most = self._most
        self._most = self._most and max(self._most, workers)
        room = sum(node.slots for node in self._survey())
        self._most = most
        fixed = self.is_private or self._group
        if room < workers and (fixed or not capacity.can_grow()):
            if unknown := [host for host in self._setup.hosts if not self._node_of(host, self._nodes)]:
                known = listing(name for node in self._nodes for name in node.names)
                raise ClusterError(
                    f"the hosts {listing(unknown)} are not nodes of this Ray, which has {known}. raymx starts nothing "
                    "by ssh: bring them up with `ray up` first."
                )
            where = "its placement group" if self._group else "this machine" if fixed else "the cluster"
            raise capacity.no_room(workers, self._workers.demand, room, where)

    def request(self, least: int, most: int | None) -> None:
        self._check_connected()
        self._most = most
        self._nodes = self._survey()
        if not self.is_private and not self._group:
            claim = Claim(self._title, self._reserved(), least, most, self._started_workers)
            self._demand.ask_for(self._workers.demand, claim)

    def _reserved(self) -> dict[str, float]:
        return {name: each for name, each in self._workers.demand.items() if name != "CPU" or not self.leaves_cpus}

    def share_of_cluster(self, workers: int) -> Share:
        self._started_workers = workers
        return self._demand.share

    def withdraw(self) -> None:
        if self._connection.is_up:
            self._demand.withdraw()

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        config = self._config(name, role)
        options: dict[str, Any] = {"max_concurrency": 2}
        if config.lasts:
            options |= {"name": self.lasting_name(name), "namespace": NAMESPACE, "lifetime": "detached"}
        actor = self._start(name, Host, node_id, reserves=role == "worker", **options)
        self._roles[name] = role
        self._note_start(name, role, node_id, actor, actor.run.remote(config))
        actor.receive_broadcasts.remote({key: ref for key, (reader, ref) in self._shared.items() if reader == role})

    def lasting_name(self, name: str) -> str:
        return self._lasting_prefix + name

    def _note_start(self, name: str, role: Role, node_id: str, actor: Any, ending: Any) -> None:
        self._actors[name] = actor
        self._endings[name] = ending.future()
        if role == "worker":
            self._worker_nodes[name] = node_id
        for old in [each for each in self._endings if each not in self._actors][:-64]:
            del self._endings[old]

    def _config(self, name: str, role: Role) -> ActorConfig:
        lasts = role == "server" and bool(self._lasting_prefix)
        return ActorConfig(name, role, self.net.peer, self._wire, self._environment(role), lasts)

    def _environment(self, role: Role) -> dict[str, str]:
        given = self._setup.environment if role == "worker" else self._setup.server_environment
        own = {name: value for name, value in os.environ.items() if name.startswith("MXNET_")}
        own |= {environment.THREADS: environment.threads_for(self._workers.cpus), "MXNET_SUBGRAPH_VERBOSE": "0"}
        return self._engine_settings(role) | own | dict(given)

    def _engine_settings(self, role: Role) -> dict[str, str]:
        """The user's own settings go before these."""
        if self._workers.device == "gpu":
            return dict(_REPEATABLE_ON_A_GPU)
        if role == "worker" and self._overlaps and self._may_span_nodes():
            # It computes while its arrays travel, on the threaded engine. Operators in a bulk wait and end together.
            return {"MXNET_EXEC_BULK_EXEC_TRAIN": "0"}
        # The naive engine is a quarter faster on small networks.
        return {} if self._workers.group2ctx else {"MXNET_ENGINE_TYPE": "NaiveEngine"}

    def _may_span_nodes(self) -> bool:
        slots = [node.slots for node in self._nodes if node.slots]
        return self._most > max(slots, default=0) if self._most else len(slots) > 1

    def _start(self, name: str, kind: type, node_id: str, /, *, reserves: bool, **options: Any) -> Any:
        demand = self._workers.demand if reserves else {}
        strategy: Any = NodeAffinitySchedulingStrategy(node_id, soft=False)
        if self._group and reserves:
            spare = Counter(capacity.spare_bundles(self._group, demand)) - Counter(self._bundles.values())
            self._bundles[name] = next(place for place in spare if place[0] == node_id)
            strategy = PlacementGroupSchedulingStrategy(self._group, self._bundles[name][1])
        cpus = demand.pop("CPU", 0)
        gpus = demand.pop("GPU", 0)
        options |= {"num_cpus": 0 if self.leaves_cpus else cpus, "num_gpus": gpus, "resources": demand}
        remote: Any = ray.remote(kind)
        return remote.options(**options, scheduling_strategy=strategy).remote()

    def _forget(self, name: str) -> Any:
        """Returns its actor, if it has one."""
        self._bundles.pop(name, None)
        self._roles.pop(name, None)
        self._worker_nodes.pop(name, None)
        return self._actors.pop(name, None)

    def kill(self, name: str) -> None:
        if (actor := self._forget(name)) is not None and self._connection.is_up:
            ray.kill(actor)

    def release(self, name: str) -> None:
        self.kill(name)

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
