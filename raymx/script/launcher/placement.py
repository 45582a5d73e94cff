"""The launcher's record of which group each key of a store lies in, and which servers hold that group."""

import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec

from raymx import protocol as m
from raymx.runtime.members import Generation
from raymx.tables.stripes import is_large

# A smaller group lies on one server. Between nodes, groups are filled to this size, so they travel during the passes.
LEAST_SPREAD_VALUES = 250_000


def _values(keys: Sequence[m.KeySpec]) -> int:
    return sum(math.prod(each.shape) for each in keys)


def form_groups(keys: Sequence[m.KeySpec], most_values: float) -> Iterator[list[m.KeySpec]]:
    """A sparse key is alone. Dense keys of one dtype share a group, until that has `most_values`."""
    filling: dict[str, list[m.KeySpec]] = {}
    for key in keys:
        if key.is_sparse:
            yield [key]
            continue
        filling.setdefault(key.dtype, []).append(key)
        if _values(filling[key.dtype]) >= most_values:
            yield filling.pop(key.dtype)
    yield from filling.values()


def cut_by_rows(key: m.KeySpec, servers: int) -> list[m.KeySpec]:
    rows, *rest = key.shape
    lengths = [rows // servers + (place < rows % servers) for place in range(min(rows, servers))]
    return [msgspec.structs.replace(key, shape=(length, *rest)) for length in lengths]


class Placement:
    """Puts the keys of a script's stores into groups, and those on servers.

    The first rank to push a key decides its group.
    """

    def __init__(self, generation: Generation, cpus: float) -> None:
        self._generation = generation
        self._cpus = cpus
        self._groups: dict[tuple[int, m.Key], list[m.GroupSpec]] = {}  # By store and key.
        self._numbers = itertools.count(1)

    def place(self, request: m.Place) -> list[tuple[list[m.GroupSpec], bool]]:
        """The groups of the request's keys, and whether they are new. Those in one list are the parts of a table."""
        found = {}
        homeless = []
        for key in request.keys:
            groups = self._groups.get((request.store, key.key))
            if groups and groups[0].number not in request.leaves:
                found[groups[0].number] = (groups, False)
            elif request.creates:
                homeless.append(key)
        # Over a network, a step is cut into several rounds, so that they travel while the passes run.
        members = self._generation.workers + self._generation.servers
        is_local = len(self._generation.servers) == 1 and len({each.node_id for each in members}) == 1
        for keys in form_groups(homeless, math.inf if is_local else LEAST_SPREAD_VALUES):
            is_cut = keys[0].is_sparse and request.may_cut_tables and is_large(keys[0].shape)
            parts = [[part] for part in cut_by_rows(keys[0], len(self._generation.servers))] if is_cut else [keys]
            groups = [self._new_group(request, part) for part in parts]  # In a row, so each gets another server.
            self._groups |= {(request.store, each.key): groups for each in keys}
            found[groups[0].number] = (groups, True)
        return list(found.values())

    def _new_group(self, request: m.Place, keys: list[m.KeySpec]) -> m.GroupSpec:
        generation = self._generation
        number = next(self._numbers)
        homes = [generation.homes[worker.name] for worker in generation.workers]
        if keys[0].is_sparse or not keys[0].is_mirrored or _values(keys) < LEAST_SPREAD_VALUES:
            homes = [generation.servers[number % len(generation.servers)]] * len(homes)
        servers = list(dict.fromkeys(homes))
        turn = number % len(servers)  # So that the first shard, which may be the only full one, moves round.
        servers = servers[turn:] + servers[:turn]
        return m.GroupSpec(
            number=number,
            store=request.store,
            keys=keys,
            is_cut=request.may_cut and len(servers) > 1 and keys[0].dtype == "float32",
            is_async=request.is_async,
            servers=[server.peer for server in servers if server.peer],
            threads=[generation.threads_of(server, self._cpus) for server in servers],
            homes=[home.name for home in homes],
        )
