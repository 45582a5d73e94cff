"""How many workers a Ray cluster holds now, and how many it ever could."""

import json
import math
from collections.abc import Mapping

import ray
from ray.util.placement_group import PlacementGroup

from raymx.cluster import internals
from raymx.errors import ClusterError
from raymx.plan.membership import Node

UNLIMITED = 1 << 20
Resources = Mapping[str, float]


def slots(resources: Resources, demand: Resources) -> int:
    return min(
        (math.floor(resources.get(name, 0) / amount + 1e-9) for name, amount in demand.items()), default=UNLIMITED
    )


def survey(demand: Resources, first: str) -> list[Node]:
    """The live nodes, with the node `first` first. In a placement group, its bundles are all that there is."""
    draining = internals.draining_nodes()
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    free = internals.free_resources()
    return [
        Node(node_id, slots(totals[node_id], demand), slots(free.get(node_id, {}), demand), node_id in draining)
        for node_id in sorted(totals, key=lambda node_id: node_id != first)
    ]


def spare_bundles(group: PlacementGroup, demand: Resources) -> list[tuple[str, int]]:
    """(node, bundle) for each worker that fits. The first bundle is the caller's own, if it has taken anything."""
    is_first_taken = bool(ray.get_runtime_context().get_assigned_resources())
    table = ray.util.placement_group_table(group)
    return [
        (table["bundles_to_node_id"][index], index)
        for index, resources in sorted(table["bundles"].items())
        for _ in range(min(slots(resources, demand), 1024) if index or not is_first_taken else 0)
    ]


def most_ever(demand: Resources) -> int:
    """The workers that the autoscaler could make room for."""
    if kinds := internals.growth():
        return sum(slots(resources, demand) * (UNLIMITED if count < 0 else count) for resources, count in kinds)
    # The older autoscaler does not publish its limits. With no provider, it names a kind of node after each node.
    report = json.loads(internals.autoscaler_status() or "{}").get("autoscaler_report")
    is_real = report and not all(kind.startswith("node_") for kind in report["active_nodes"])
    return UNLIMITED if is_real or (report is None and internals.was_launched()) else 0


def no_room(workers: int, demand: Resources, room: int, where: str) -> ClusterError:
    totals = ray.cluster_resources()
    has = ", ".join(f"{totals.get(name, 0):g} {name}" for name in demand)
    needs = ", ".join(f"{amount:g} {name}" for name, amount in demand.items())
    return ClusterError(
        f"{workers} worker(s) need {needs} each, but {where} has room for {room} and cannot grow to that. "
        f"The cluster has {has} in all. Ask for fewer workers, change Workers(device=, cpus=, resources=), or add "
        "nodes."
    )
