"""What a script with its own loop calls. Under plain `python`, it changes nothing."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn, Protocol, TypeVar

from raymx.errors import InputError

T = TypeVar("T")


class Rank(Protocol):
    """This process, as a rank of a run."""

    number: int
    size: int

    def resumable(self, iterable: Iterable[T], keep: Sequence[Any], caller: FrameType) -> Iterable[T]: ...

    def start_again_as_one(self) -> NoReturn:
        """The script has turned out to be for one device."""


_this_rank: Rank | None = None
_shard: Callable[[Any], Any] | None = None  # Within a one-device run.


def become(this_rank: Rank) -> None:
    global _this_rank
    _this_rank = this_rank


@contextlib.contextmanager
def sharding_with(shard: Callable[[Any], Any]) -> Iterator[None]:
    global _shard
    before = _shard
    _shard = shard
    try:
        yield
    finally:
        _shard = before


def rank() -> int:
    """This process's number among the ranks, from 0."""
    return _this_rank.number if _this_rank else 0


def size() -> int:
    """The number of ranks."""
    return _this_rank.size if _this_rank else 1


def resumable(iterable: Iterable[T], *, keep: Any = ()) -> Iterable[T]:
    """Wrap a training loop, so that a restarted script goes on from a snapshot of its variables.

    Args:
        iterable: What the loop goes over.
        keep: Objects to save by their `state_dict` and `load_state_dict`, and arrays to save even if they have not
            changed.
    """
    _check_iterable("resumable", iterable)
    kept = [keep] if not isinstance(keep, list | tuple) else keep
    for each in kept:
        is_stateful = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not (is_stateful or hasattr(each, "shape") or isinstance(each, list | tuple | dict)):
            raise InputError(
                "keep takes arrays, containers of them, and objects with state_dict and load_state_dict, not "
                f"{type(each).__name__} {each!r:.60}. Pass the object itself, as in keep=[average]."
            )
    return _this_rank.resumable(iterable, kept, sys._getframe(1)) if _this_rank else iterable


def shard(iterable: Iterable[T]) -> Iterable[T]:
    """Have the workers load a DataLoader's rows. It yields every batch, and implies `--data-parallel`.

    Args:
        iterable: The loader, or any other batches.
    """
    _check_iterable("shard", iterable)
    if _this_rank and not _shard:
        _this_rank.start_again_as_one()
    return _shard(iterable) if _shard else iterable


def _check_iterable(name: str, iterable: Any) -> None:
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise InputError(f"{name} takes what the loop goes over, such as range(epochs) or a loader, not {iterable!r}")
