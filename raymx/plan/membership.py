"""Who should run where, which server is whose replica, and what a failure means."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_MOST_REPLACEMENTS = 3  # Of one member, that may die on the same work. Then the run gives up.
_MOST_GENERATIONS = 32  # That deaths may end while the run gets no further.
Role = Literal["worker", "server"]
RESIZED = "the run was resized"
SLOWEST_START_S = 60.0
LEAST_PATIENCE_S = 5.0
FIRST_PATIENCE_S = 30.0
_SLOWEST_LOAD_S = 30.0  # Loading libraries can hold the GIL, and with it the heartbeat.


@dataclass(frozen=True)
class Node:
    """A machine of the cluster, and how many workers it holds."""

    id: str
    slots: int  # Workers that it could hold.
    free: int  # Of those, how many nobody uses. Ray's figure lags, so it is only a preference.
    draining: bool = False
    suspect: bool = False  # All our members there were lost, and Ray may not know yet that it is dead.
    names: tuple[str, ...] = ()  # Its address and its host name.


class PlacedMember(NamedTuple):
    """A member, and the node that it is on."""

    name: str
    role: Role
    node_id: str
    started: bool
    queued: bool = False


@dataclass
class Staffing:
    """The members to start, and those to retire."""

    start: list[tuple[Role, str]] = field(default_factory=list)
    retire: dict[str, str] = field(default_factory=dict)  # Name and reason.


def staff(
    nodes: Sequence[Node],
    members: Sequence[PlacedMember],
    workers: int | None,
    servers: int | None,
    *,
    replicas: int = 1,
    doubles_up: bool = False,
) -> Staffing:
    """What to start and to retire, to have `workers` (None: all that fit) and `servers` (None: one for each node).

    With `doubles_up`, workers that do not fit share the places of others. `replicas` need as many servers, which go to
    a node without workers rather than share one.
    """
    plan = Staffing()
    usable = {node.id: node for node in nodes if not node.draining}
    for member in members:
        if member.node_id not in usable:
            plan.retire[member.name] = "its node is being drained"
    staying = [member for member in members if member.name not in plan.retire]
    placed = _staff_workers(
        plan, usable, [member for member in staying if member.role == "worker"], workers, doubles_up
    )
    hosts = [node.id for node in usable.values() if placed[node.id]]
    hosts = [host for host in hosts if not usable[host].suspect] or hosts
    running = [member for member in staying if member.role == "server"]
    if 0 < len(hosts) < replicas:
        others = [node.id for node in usable.values() if node.id not in hosts and not node.suspect]
        others.sort(key=lambda node_id: not any(member.node_id == node_id for member in running))
        hosts += others[: replicas - len(hosts)]
    if hosts:
        _staff_servers(
            plan, usable, running, hosts, servers or max(len(hosts), replicas), is_movable=replicas > 1 or not servers
        )
    return plan


def _staff_workers(
    plan: Staffing, nodes: Mapping[str, Node], members: list[PlacedMember], most: int | None, doubles_up: bool
) -> Counter[str]:
    members = sorted(members, key=lambda member: not member.started)
    for member in members[len(members) if most is None else most :]:
        plan.retire[member.name] = RESIZED
    members = members[:most]
    placed = Counter(member.node_id for member in members)
    free = {node.id: node.free for node in nodes.values()}
    for member in members:
        free[member.node_id] -= not member.started

    def best() -> Node | None:
        roomy = [node for node in nodes.values() if placed[node.id] < node.slots]
        if doubles_up and all(node.suspect for node in roomy):
            able = [node for node in nodes.values() if node.slots]
            return min(able, key=lambda node: (node.suspect, (placed[node.id] + 1) / node.slots), default=None)
        return min(roomy, key=lambda node: (node.suspect, free[node.id] <= 0, -placed[node.id]), default=None)

    def start(node: Node) -> None:
        plan.start.append(("worker", node.id))
        placed[node.id] += 1
        free[node.id] -= 1

    while (most is None or placed.total() < most) and (node := best()):
        start(node)
    for member in members:
        is_on_suspect = nodes[member.node_id].suspect
        if member.started or not (is_on_suspect or member.queued) or not (node := best()) or node.suspect:
            continue
        if is_on_suspect or (free[node.id] > 0 and node.id != member.node_id):
            plan.retire[member.name] = "its node seems dead" if is_on_suspect else "another node has room for it"
            placed[member.node_id] -= 1
            start(node)
    return placed


def _staff_servers(
    plan: Staffing,
    nodes: Mapping[str, Node],
    members: list[PlacedMember],
    hosts: list[str],
    count: int,
    *,
    is_movable: bool,
) -> None:
    wanted = Counter(hosts[turn % len(hosts)] for turn in range(count))
    misplaced = []
    for member in members:
        if wanted[member.node_id] > 0:
            wanted[member.node_id] -= 1
        else:
            misplaced.append(member)
    missing = list(wanted.elements())
    for member in misplaced:
        if not is_movable and missing and member.node_id in hosts and not nodes[member.node_id].suspect:
            missing.pop()  # Moving it would cost more than it gains.
        else:
            is_surplus = member.node_id in hosts
            plan.retire[member.name] = "the servers are spread anew" if is_surplus else "its node has no workers"
    plan.start += [("server", host) for host in missing]


def reason_to_move(nodes: Sequence[Node], members: Sequence[PlacedMember]) -> str:
    """Why a script's ranks should start again elsewhere. Empty if they are well placed."""
    placed = Counter(member.node_id for member in members if member.role == "worker")
    used = {member.node_id for member in members}
    usable = [node for node in nodes if node.slots and not node.draining and not node.suspect]
    if usable and any(node.draining and node.id in used for node in nodes):
        return "a node of theirs is being drained"
    is_crowded = any(placed[node.id] > node.slots for node in nodes)
    if is_crowded and any(placed[node.id] < node.slots and node.free for node in usable):
        return "there is room for those that have doubled up"
    return ""


def choose_homes(workers: Mapping[str, str], servers: Mapping[str, str]) -> dict[str, str]:
    """Each worker's home: a server on its node if there is one. Both arguments map names to nodes."""
    homes: dict[str, str] = {}
    for node_id in dict.fromkeys(workers.values()):
        here = [name for name in workers if workers[name] == node_id]
        near = [name for name in servers if servers[name] == node_id]
        if not near:
            workers_at = Counter(homes.values())
            near = [min(servers, key=workers_at.__getitem__)]
        homes |= {name: near[place * len(near) // len(here)] for place, name in enumerate(here)}
    return homes


def cause_of_death(
    *, silent_s: float, busy_s: float, loaded: bool, timeout_s: float, step_timeout_s: float | None, where: str = ""
) -> str | None:
    """Why a member that has said hello counts as dead, or None while it does not."""
    if silent_s > (timeout_s if loaded else max(timeout_s, _SLOWEST_LOAD_S)):
        return f"no heartbeat for {silent_s:.1f} s (timeout_s={timeout_s:g})"
    if loaded and step_timeout_s is not None and busy_s > step_timeout_s:
        return f"stuck for {busy_s:.1f} s (step_timeout_s={step_timeout_s:g})" + f", at {where}" * bool(where)
    return None


def patience_s(usual_s: float, *, is_first: bool) -> float:
    """How long a worker may be busy before it counts as hung. Its first work of a kind also binds and tunes."""
    return max(FIRST_PATIENCE_S if is_first else LEAST_PATIENCE_S, 10 * usual_s)


def explain_death(reason: str, last_words: str) -> str:
    """What to add to the reason for a death that keeps coming back. Memory is blamed only if nothing else is known."""
    if reason.startswith("stuck for"):
        return "If a step may rightly take that long, raise step_timeout_s."
    if reason.startswith("no heartbeat"):
        return "Its process was frozen, cut off, or held Python's GIL. If that may take so long, raise timeout_s."
    if last_words.startswith("it raised") or not reason.startswith(("its connection closed", "Connection reset")):
        return "" if last_words in reason else last_words
    return (
        f"{last_words} A process that ends without a word was most likely killed for memory; Workers(slices=...) cuts "
        "a batch into smaller pieces."
    ).strip()


class Death(NamedTuple):
    """One of the deaths since the run last moved."""

    predecessors: int  # How many died in a row, each the replacement of the last, before this member was started.
    generation: int


def is_hopeless(deaths: Sequence[Death]) -> bool:
    """Whether the current work kills whoever takes it up.

    Any number of members may die together by bad luck; not so their replacements, again and again.
    """
    generations = {death.generation for death in deaths}
    return any(death.predecessors >= _MOST_REPLACEMENTS for death in deaths) or len(generations) >= _MOST_GENERATIONS


def choose_holders(nodes: Sequence[str], replicas: int) -> list[list[int]]:
    """Given each server's node, the places of the servers that hold what it owns: itself, and then its replica."""
    count = len(nodes)
    holders = [[place] for place in range(count)]
    copies: Counter[int] = Counter()
    for place in range(count) if replicas > 1 and count > 1 else ():
        others = [(place + ahead) % count for ahead in range(1, count)]
        apart = [other for other in others if nodes[other] != nodes[place]]
        replica = min(apart or others, key=copies.__getitem__)
        copies[replica] += 1
        holders[place].append(replica)
    return holders
