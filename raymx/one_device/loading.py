"""Has the workers load a DataLoader's rows, as long as that gives what the script's process would load."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx import seeding, shipping
from raymx.errors import InputError, WorkerError, cause_in
from raymx.mxnet_private import iterators
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network import interception
from raymx.network.graph import may_draw
from raymx.one_device.members import Members
from raymx.plan.rows import derive_seed
from raymx.protocol import one_device as p

_IN_MEMORY = (mx.gluon.data.ArrayDataset, mx.gluon.data.SimpleDataset)
_SCALARS = (type(None), bool, int, float, str)
_DEEPEST = 8
_MOST_ITEMS = 32


class SharedDataSet(NamedTuple):
    """A DataLoader's data set, as the workers get it."""

    items: Any
    mode: NumpyMode


def _settings_of(thing: Any, depth: int = 0) -> Iterator[Any]:
    """The small values within a data set and its transforms, and the lengths of the large ones."""
    if isinstance(thing, _SCALARS):
        yield thing
    elif depth == _DEEPEST or isinstance(thing, type | ModuleType | mx.gluon.Block | mx.recordio.MXRecordIO):
        return
    elif isinstance(thing, list | tuple | dict):
        yield len(thing)
        for each in itertools.islice(thing.values() if isinstance(thing, dict) else thing, _MOST_ITEMS):
            yield from _settings_of(each, depth + 1)
    elif isinstance(thing, FunctionType):
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        yield from (each for each in named if isinstance(each, _SCALARS))
        yield from _settings_of([each.cell_contents for each in thing.__closure__ or ()], depth + 1)
    else:
        yield from _settings_of(getattr(thing, "__dict__", None), depth + 1)


def load_rows(data_set: SharedDataSet, order: p.LoadRows) -> bytes:
    """For a worker, on a thread whose generators are not the script's."""
    drawing = []

    def note(op: str, attrs: dict[str, Any]) -> str:
        drawing.append(may_draw(op, attrs))
        return op

    items = []
    before = repr(list(_settings_of(data_set.items)))
    with data_set.mode.active(), seeding.preserved(), interception.rewritten(note):
        generators = seeding.save_state()
        for rows, seed in itertools.zip_longest(order.rows, order.seeds):
            with seeding.seeded(seed):
                items += [data_set.items[row] for row in rows]
        if not order.seeds and (any(drawing) or seeding.save_state() != generators):
            raise InputError("loading them draws from the script's random numbers")
    if not order.seeds and repr(list(_settings_of(data_set.items))) != before:
        raise InputError("loading them changes the data set")
    return shipping.dumps(items, "an item of the data set")


class RowLoader:
    """One pass over a DataLoader."""

    def __init__(self, members: Members, loader: Any) -> None:
        self._members = members
        self._loader = loader
        self._data_set = iterators.data_set_of(loader)
        self._key = 0  # Of the broadcast.
        self._settings = ""

    @staticmethod
    def has_work(loader: Any) -> bool:
        """Whether its items are more than rows of arrays that are in memory."""
        data_set = iterators.data_set_of(loader)
        return not (type(data_set) in _IN_MEMORY or isinstance(data_set, np.ndarray | mx.nd.NDArray | list | tuple))

    def batches(
        self, sampled: Iterable[Sequence[Any]], load: Callable[[Callable[[int], Any]], Any], tell: Callable[[str], None]
    ) -> Iterator[Any]:
        """`load(action)` calls `action(step)` while no other thread uses the workers."""
        remaining = iter(sampled)
        try:
            for rows in remaining:
                try:
                    items = load(lambda step: self._items(rows, step))  # noqa: B023
                except (InputError, WorkerError, TypeError) as error:
                    tell(f"the script's process loads the rows itself: {cause_in(error)}")
                    yield from iterators.load(self._loader, itertools.chain([rows], remaining))
                    return
                yield iterators.make_batch(self._loader, items)
        finally:
            self._members.membership.fleet.unshare(self._key)

    def _share(self) -> None:
        """For each pass, and again if the script has changed the data set's settings."""
        settings = repr(list(_settings_of(self._data_set)))
        if self._key and settings == self._settings:
            return
        membership = self._members.membership
        membership.fleet.unshare(self._key)
        self._key = next(membership.numbers)
        self._settings = settings
        membership.fleet.share(self._key, SharedDataSet(self._data_set, NumpyMode.current()), "worker")

    def _items(self, rows: Sequence[Any], step: int) -> list[Any]:
        members = self._members
        members.take_in_changes()
        self._share()
        slices = [
            [int(row) for row in rows[each.start : each.stop]] for each in members.assigner.cut(len(rows), alone=False)
        ]
        # What a loader's own worker processes draw is no part of the script's streams, so any seed will do.
        seed = seeding.numpy_state_hash() if iterators.has_worker_processes(self._loader) else None
        seeds = [] if seed is None else [derive_seed(seed, step, *each) for each in slices]

        def once() -> list[bytes]:
            ticket = members.new_ticket()
            for name, places in members.assigner.assign_to(members.workers, [range(0)] * len(slices)).items():
                own = slice(places.start, places.stop)
                members.send(name, p.LoadRows(members.generation, ticket, self._key, slices[own], seeds[own]))
            return members.await_answers("the rows of a batch", is_new=True)

        answers = members.despite_failures(once, "loading a batch")
        return [item for each in answers for item in pickle.loads(each)]
