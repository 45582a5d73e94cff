"""The driver's record of which servers hold which part of the state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from raymx import protocol as m
from raymx.plan.membership import choose_holders
from raymx.runtime.members import Member
from raymx.state.snapshot import Snapshot
from raymx.tables import stripes


@dataclass(frozen=True)
class Holders:
    """Which servers hold each part of the state.

    A server owns shards and stripes. Its replica, if it has one, holds them too.
    """

    servers: tuple[Member, ...] = ()
    places: list[list[int]] = field(default_factory=list)  # By owner, the places of their holders.
    owners: dict[int, list[int]] = field(default_factory=dict)  # By a table's key, each stripe's owner.

    def living(self, is_alive: Callable[[Member], bool]) -> list[list[Member]]:
        """By owner, those that can still give its part."""
        return [[self.servers[at] for at in places if is_alive(self.servers[at])] for places in self.places]

    def moved_to(self, servers: Sequence[Member], replicas: int, snapshot: Snapshot) -> "Holders":
        new_places = [servers.index(each) if each in servers else None for each in self.servers]
        owners = {}
        for key, (values, *_) in snapshot.tables.items():
            before = [new_places[owner] for owner in self.owners.get(key, ())] or [None] * values.stripes.total
            owners[key] = stripes.deal(before, len(servers), first=key)
        return Holders(tuple(servers), choose_holders([each.node_id for each in servers], replicas), owners)

    def plans_for(
        self, successor: "Holders", previous_servers: Sequence[Member], snapshot: Snapshot
    ) -> dict[int, m.TablePlan]:
        """Where the successor finds each stripe as the snapshot has it. `previous_servers` are our living ones."""
        sources = [
            previous_servers.index(each[0]) if each else m.FROM_DRIVER
            for each in self.living(previous_servers.__contains__)
        ]
        plans = {}
        for key, arrays in snapshot.tables.items():
            found = [sources[owner] for owner in self.owners.get(key, ())] or [m.FROM_DRIVER] * arrays[0].stripes.total
            for stripe, source in enumerate(found):
                if source == m.FROM_DRIVER and all(array.is_initial(stripe) for array in arrays):
                    found[stripe] = m.FROM_DRAW
            draw = arrays[0].base if isinstance(arrays[0].base, m.Draw) else None
            plans[key] = m.TablePlan(successor.owners[key], found, draw)
        return plans
