"""Gets past the items that a resumed loop has had already, without loading them where that is possible."""

import contextlib
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from raymx.mxnet_private import iterators, loaders
from raymx.script.loop.wrappers import Wrapper

_PASSING_ON = (enumerate, zip, itertools.islice, tuple)  # They never look at an item. A zip keeps a tuple of iterators.
_is_skipping = [False]
_stored_ranks = [1]


def is_skipping() -> bool:
    """Whether the item that is being fetched will be thrown away unseen, so that None will do."""
    return _is_skipping[0]


def stored_ranks() -> int:
    """While items are skipped, the ranks of the snapshot that is being resumed. Otherwise 1."""
    return _stored_ranks[0]


@contextlib.contextmanager
def skipping(is_unseen: bool, ranks: int) -> Iterator[None]:
    _is_skipping[0] = is_unseen
    _stored_ranks[0] = ranks
    try:
        yield
    finally:
        _is_skipping[0] = False
        _stored_ranks[0] = 1


def load_unless_skipped(loader: Any, batches: Iterable[Any], load: Any = iterators.load) -> Iterator[Any]:
    """What a DataLoader gives for these lists of rows."""
    seeds = loaders.draw_seeds(loader)
    remaining = iter(batches)
    for skipped, rows in enumerate(remaining):
        if not is_skipping():
            with loaders.going_on(seeds, skipped):
                rest = load(loader, itertools.chain([rows], remaining))
                first = [next(rest)]
            yield first.pop()
            yield from rest
            return
        yield None


def prepare(iterable: Any, own_codes: set[types.CodeType]) -> bool:
    """Lets the DataLoaders behind an iterable skip. Returns whether its items reach the loop with no code seeing them.

    `own_codes` are those of our generators that heed `is_skipping` by themselves.
    """
    sources = list(_sources(iterable, own_codes))
    for loader in filter(iterators.is_plain_loader, sources):
        iterators.use_for_next_pass(loader, load_unless_skipped(loader, iterators.sampler_of(loader)))
    return not any(each is None for each in sources)


def _sources(iterable: Any, own_codes: set[types.CodeType]) -> Iterator[Any]:
    """None stands for one that is not known."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", ())
    if type(iterable) in _PASSING_ON:
        for part in gc.get_referents(iterable):
            if hasattr(part, "__next__") or type(part) is tuple:
                yield from _sources(part, own_codes)
    elif isinstance(iterable, tqdm):
        yield from _sources(iterable.iterable, own_codes)
    elif isinstance(iterable, types.GeneratorType):
        owner = iterable.gi_frame and iterable.gi_frame.f_locals.get("self")
        if isinstance(owner, tqdm):
            yield from _sources(owner, own_codes)
        elif iterable.gi_code not in own_codes:
            yield iterators.loader_behind(iterable)
    elif iterators.is_plain_loader(iterable):
        yield iterable
    elif not issubclass(type(iterable), Wrapper | range | list | type(iter(range(0))) | type(iter([]))):
        yield None
