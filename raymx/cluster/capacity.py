"""How many workers a Ray cluster holds now, and whether it can grow."""

import json
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raymx import limits
from raymx.cluster import internals
from raymx.cluster.connection import PRIVATE_MARK
from raymx.errors import ClusterError
from raymx.plan.membership import Node
from raymx.plan.sharing import Resources, slots

_LEAST_MEMBER_BYTES = 150 << 20  # A process that has imported Ray and MXNet.


def survey(demand: Resources, first: str) -> list[Node]:
    """The live nodes, with the node `first` first. In a placement group, its bundles are all that there is."""
    draining = internals.draining_nodes()
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != first)
    free = internals.free_resources()

    def described(node: dict[str, Any]) -> Node:
        node_id = node["NodeID"]
        room = (slots(node["Resources"], demand), slots(free.get(node_id, {}), demand))
        return Node(
            node_id, *room, node_id in draining, names=(node["NodeManagerAddress"], node["NodeManagerHostname"])
        )

    return list(map(described, alive))


def spare_bundles(group: PlacementGroup, demand: Resources) -> list[tuple[str, int]]:
    """(node, bundle) for each worker that fits. The first bundle is the caller's own, if it has taken anything."""
    is_first_taken = bool(ray.get_runtime_context().get_assigned_resources())
    table = ray.util.placement_group_table(group)
    return [
        (table["bundles_to_node_id"][index], index)
        for index, resources in sorted(table["bundles"].items())
        for _ in range(min(slots(resources, demand), 1024) if index or not is_first_taken else 0)
    ]


def can_grow() -> bool:
    """Whether an autoscaler may add nodes. None of Ray's publishes its limits."""
    if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ or internals.has_launched_nodes():
        return True  # Under KubeRay the autoscaler is a sidecar, of which the head shows no sign.
    # With no provider, the older autoscaler names a kind of node after each node.
    report = json.loads(internals.autoscaler_status() or "{}").get("autoscaler_report")
    return not all(kind.startswith("node_") for kind in report["active_nodes"]) if report else internals.was_launched()


def members_that_fit_in_memory() -> int:
    return max(1, limits.memory_bytes() // _LEAST_MEMBER_BYTES)


def check_room_for(workers: int, demand: Resources) -> None:
    """For a run that is resized from outside."""
    is_private = PRIVATE_MARK in ray.cluster_resources()
    if is_private:
        demand = {name: amount for name, amount in demand.items() if name != "CPU"}
    room = sum(node.slots for node in survey(demand, ""))
    room = min(room, members_that_fit_in_memory()) if is_private else room
    if room < workers and (is_private or not can_grow()):
        raise no_room(workers, demand, room, "this machine" if is_private else "the cluster")


def no_room(workers: int, demand: Resources, room: int, where: str) -> ClusterError:
    totals = ray.cluster_resources()
    has = ", ".join(f"{totals.get(name, 0):g} {name}" for name in demand)
    needs = ", ".join(f"{amount:g} {name}" for name, amount in demand.items())
    return ClusterError(
        f"{workers} worker(s) need {needs} each, but {where} has room for {room} and cannot grow to that. "
        f"The cluster has {has} in all. Ask for fewer workers, change Workers(device=, cpus=, resources=), or add "
        "nodes."
    )
