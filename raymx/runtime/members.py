"""A member as the driver knows it, the generation that it serves in, and the fleet that it runs on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from raymx import protocol as m
from raymx.plan.membership import Node, Role
from raymx.plan.sharing import Share
from raymx.wire.packet import Network


@dataclass(eq=False)
class Member:
    """Membership's record of one worker or server."""

    name: str
    role: Role
    node_id: str
    index: int  # A worker's place in work_load_list, or its rank. Its replacement takes it over.
    predecessors: int  # How many died in a row, each the replacement of the last, before this one was started.
    asked_at: float  # On the fleet's clock, as is `seen_at`.
    heard_at: float  # On the clock of time spent listening.
    seen_at: float = 0.0
    peer: m.Peer | None = None  # None until it says Hello.
    pid: int = 0
    job: int = 0  # The last one that it has loaded.
    beat: m.Heartbeat = field(default_factory=m.Heartbeat)
    has_served: bool = False
    is_queued: bool = False  # It was asked for on a node where others held all the room, and has not started.
    leaving: str | None = None  # Why it is to go between two steps.

    @property
    def host(self) -> str:
        return self.peer.host if self.peer else ""

    @property
    def described(self) -> dict[str, Any]:
        """For an event about it."""
        return {"role": self.role, "node_id": self.node_id, "host": self.host, "pid": self.pid}


@dataclass(frozen=True)
class Generation:
    """One fixed set of members, with each worker's home.

    A new one has a higher number. It follows any change of members, and any work that must be discarded.
    """

    number: int = 0
    workers: tuple[Member, ...] = ()  # In the order in which they get slices.
    servers: tuple[Member, ...] = ()
    homes: Mapping[str, Member] = field(default_factory=dict)  # By worker, the server that it pushes to.

    def threads_of(self, server: Member, cpus: float) -> int:
        """A server may use the CPUs of its own workers on its node, since they are idle while it updates."""
        near = [each for each in self.workers if self.homes[each.name] is server and each.node_id == server.node_id]
        return max(1, int(len(near) * cpus))


class Fleet(Protocol):
    """The place where members run: a Ray cluster, or this process."""

    shares_process: bool  # Its members take turns on the driver's thread.

    @property
    def net(self) -> Network:
        """The coordinator's."""

    def now(self) -> float:
        """Seconds on a clock that never goes back."""

    def nodes(self) -> list[Node]:
        """The live nodes, as last seen. Never waits."""

    def check_room(self, workers: int) -> None:
        """Raise ClusterError if the cluster can never hold this many."""

    def request(self, least: int, most: int | None) -> None:
        """Say how many workers are wanted, so that an autoscaler can add nodes and other runs can give way."""

    def share_of_cluster(self, workers: int) -> Share:
        """As last heard, for a run that has so many workers just now. Never waits."""

    def withdraw(self) -> None:
        """Take that request back. The members stay."""

    def spawn(self, name: str, role: Role, node_id: str) -> None:
        """Start a member without waiting. It says Hello when it is up."""

    def kill(self, name: str) -> None: ...

    def release(self, name: str) -> None:
        """Like `kill`, for a rank's host that is in good health, and may host the next rank."""

    def lasting_name(self, name: str) -> str:
        """By which a submitted run's next driver finds this server."""

    def failures(self) -> dict[str, str]:
        """The members known to have ended, and how."""

    def last_words(self, name: str) -> str:
        """How a dead member ended, if that can be found out within a moment."""

    def known_trouble(self) -> str:
        """What is seen to keep members from starting, such as a full disk. Empty if nothing is."""

    def share(self, key: int, value: Any, role: Role) -> None:
        """Broadcast a value to every member of this role, present and future."""

    def share_block(self, key: int, reference: Any) -> None:
        """Likewise for a block of a Ray Dataset, which the workers get as columns. It stays away from the driver."""

    def unshare(self, key: int) -> None: ...

    def close(self) -> None: ...
