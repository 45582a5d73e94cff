"""What Horovod's functions share in one rank's process: its world, and the subsets of its ranks."""

import itertools
import operator
from collections.abc import Iterable

from raymx import protocol as m
from raymx.errors import InputError
from raymx.kvstore.client import Client
from raymx.kvstore.collectives import Collectives
from raymx.kvstore.store import RayStore


class World:
    """This rank's place among the others, and its links to them."""

    def __init__(self, client: Client) -> None:
        begin = client.begun.result()
        self.client = client
        self.rank = begin.rank
        self.nodes = begin.nodes  # By rank.
        self.gpus = begin.options.gpus
        self.everyone = tuple(range(begin.size))
        self.collectives = Collectives(client)
        self.is_initialized = False
        self.process_sets: dict[int, tuple[int, ...]] = {}  # Their ranks, by id.
        self.stores: dict[bool, RayStore] = {}  # They add up gradients. By whether those travel as float16.


_worlds: list[World] = []


def begin(client: Client) -> None:
    _worlds[:] = [World(client)]


def is_in_rank() -> bool:
    return bool(_worlds)


def any_world() -> World:
    if not _worlds:
        raise InputError(
            "raymx's horovod.mxnet works only in a rank's own process, under `raymx launch` or `raymx.run`"
        )
    return _worlds[0]


def world() -> World:
    if not any_world().is_initialized:
        raise InputError("call hvd.init() before any other of Horovod's functions")
    return any_world()


class ProcessSet:
    """Horovod's set of ranks that operations may be limited to.

    Every rank passes it to `init` or `add_process_set`, whether it is a member or not.
    """

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise InputError(
                f"raymx uses no MPI, so a ProcessSet takes a list of ranks, not {ranks_or_comm!r}"
            ) from None
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(_registered(self))

    def rank(self) -> int | None:
        """This rank's place among the members."""
        return None if self.process_set_id is None else members_of(self).index(world().rank)

    def included(self) -> bool:
        return world().rank in self.ranks

    def __str__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def _registered(process_set: ProcessSet) -> tuple[int, ...]:
    if process_set.process_set_id is None:
        raise InputError(f"{process_set} is not registered. Pass it to hvd.init or hvd.add_process_set on every rank.")
    return world().everyone if process_set.process_set_id == 0 else tuple(process_set.ranks)


def members_of(process_set: ProcessSet) -> tuple[int, ...]:
    """For a call of one of them."""
    members = _registered(process_set)
    if world().rank not in members:
        raise InputError(f"rank {world().rank} is not a member of {process_set}. Ask its included() first.")
    return members


def _agree(kind: str, ranks: list[int]) -> None:
    world().collectives.call(world().everyone, "process sets", m.Collective(kind, {"the ranks": ranks}, []))


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    known = world().process_sets
    ranks = tuple(added.ranks)
    if not ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(world().everyone):
        raise InputError(f"a process set takes distinct ranks from 0 to {world().everyone[-1]}, not {added.ranks}")
    if ranks in known.values():
        raise InputError(f"{added} is a duplicate: a process set with these ranks exists")
    _agree("add_process_set", added.ranks)
    added.process_set_id = next(number for number in itertools.count(1) if number not in known)
    known[added.process_set_id] = ranks
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Returns whether it was registered. The global one stays."""
    if not process_set.process_set_id or process_set.process_set_id not in world().process_sets:
        return False
    _agree("remove_process_set", process_set.ranks)
    del world().process_sets[process_set.process_set_id]
    process_set.process_set_id = None
    return True
