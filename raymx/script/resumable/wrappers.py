"""What `resumable` and `shard` return, and how a resumed loop gets past its earlier items without loading them."""

import contextlib
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from raymx.mxnet_private import iterators

_PASSING_ON = (enumerate, zip, itertools.islice, tuple)  # They never look at an item. A zip keeps a tuple of iterators.
_is_skipping = [False]
_stored_ranks = [1]
Load = Callable[[Any, Iterable[Any]], Iterator[Any]]  # A DataLoader's batches for these lists of rows.


class Wrapper:
    """An iterable that passes for the one that it wraps, and has its own way to iterate."""

    def __init__(self, wrapped: Any, iterate: Callable[[], Iterator[Any]], is_resumable: bool) -> None:
        self.wrapped = wrapped
        self.is_resumable = is_resumable  # Otherwise it is `shard`'s.
        self._iterate = iterate
        self._pass: Iterator[Any] | None = None  # For a caller of `next`.

    def __iter__(self) -> Iterator[Any]:
        begun = self._pass
        self._pass = None
        return begun or self._iterate()

    def __next__(self) -> Any:
        self._pass = self._pass or self._iterate()
        try:
            return next(self._pass)
        except StopIteration:
            self._pass = None
            raise

    next = __next__

    def __getattr__(self, name: str) -> Any:
        """Such as a DataIter's `reset` and `provide_data`."""
        if name.startswith("__") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)


class _Sized(Wrapper):
    """A Wrapper of something that has a length."""

    def __len__(self) -> int:
        return len(self.wrapped)


class _Loader(_Sized):
    """A Wrapper of a DataLoader."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Gluon's Estimator takes only a DataLoader."""
        return self.wrapped.__class__


def wrap(wrapped: Any, iterate: Callable[[], Iterator[Any]], *, is_resumable: bool) -> Wrapper:
    is_loader = iterators.is_plain_loader(wrapped) or type(wrapped) is _Loader
    kind = _Loader if is_loader else _Sized if hasattr(wrapped, "__len__") else Wrapper
    return kind(wrapped, iterate, is_resumable)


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
    seeds = iterators.draw_seeds(loader)
    remaining = iter(batches)
    for skipped, rows in enumerate(remaining):
        if not is_skipping():
            with iterators.going_on(seeds, skipped):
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


def shard(iterable: Any, load: Load) -> Wrapper:
    return wrap(iterable, partial(iterate, iterable, load), is_resumable=False)


def iterate(iterable: Any, load: Load) -> Iterator[Any]:
    is_loader = iterators.is_plain_loader(iterable) and not iterators.has_prefetched(iterable)
    items = _in_rounds(iterators.sampler_of(iterable) if is_loader else iterable)
    yield from load_unless_skipped(iterable, items, load) if is_loader else items


def _in_rounds(iterable: Iterable[Any]) -> Iterator[Any]:
    """In a checkpoint of release 0.1.0, each iteration that is skipped stands for a batch on every rank."""
    items = iter(iterable)
    for item in items:
        for _ in itertools.islice(items, stored_ranks() - 1):
            pass
        yield item
