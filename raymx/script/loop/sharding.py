"""What `shard` returns in a one-device run: every batch, with a DataLoader's rows loaded by the workers."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from raymx.mxnet_private import iterators
from raymx.script.loop import skipping
from raymx.script.loop.wrappers import Wrapper, wrap

Load = Callable[[Any, Iterable[Any]], Iterator[Any]]  # A DataLoader's batches for these lists of rows.


def shard(iterable: Any, load: Load) -> Wrapper:
    return wrap(iterable, partial(iterate, iterable, load), partial(len, iterable))


def iterate(iterable: Any, load: Load) -> Iterator[Any]:
    is_loader = iterators.is_plain_loader(iterable) and not iterators.has_prefetched(iterable)
    items = _in_rounds(iterators.sampler_of(iterable) if is_loader else iterable)
    yield from skipping.load_unless_skipped(iterable, items, load) if is_loader else items


def _in_rounds(iterable: Iterable[Any]) -> Iterator[Any]:
    """In a checkpoint of release 0.1.0, each iteration that is skipped stands for a batch on every rank."""
    items = iter(iterable)
    for item in items:
        for _ in itertools.islice(items, skipping.stored_ranks() - 1):
            pass
        yield item
