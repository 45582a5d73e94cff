"""The built-in iterators that a script has put around a loop, as in `enumerate(resumable(loader))`.

Their state is in no variable. An `enumerate` can be moved on by the iterations that a restart skips; no other can.
"""

import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raymx.mxnet_private import patches
from raymx.script.resumable import frames
from raymx.script.resumable.wrappers import Wrapper
from raymx.variables import positions

_DEEPEST = 4


class Pass:
    """One pass over a resumable loop. Unlike its generator, it can be asked for an item while it is fetching one."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self.generator = generator
        self._blanks = 0

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self._blanks:
            self._blanks -= 1
            return None
        return next(self.generator)

    def count_on(self, around: Iterator[Any], count: int) -> None:
        """Has an `enumerate` around it count so many items, without fetching any."""
        self._blanks = count
        for _ in range(count):
            next(around)


def see_through_tqdm() -> None:
    """Its own generator would stand between a loop and an `enumerate` around both."""
    if hasattr(sys.modules.get("tqdm"), "tqdm"):
        _wrap_tqdm()


@patches.once
def _wrap_tqdm() -> None:
    def iterate(plain: Callable[[Any], Iterator[Any]], bar: Any) -> Iterator[Any]:
        is_around_loop = issubclass(type(bar.iterable), Wrapper) and bar.iterable.is_resumable
        return Pass(plain(bar)) if is_around_loop else plain(bar)

    patches.wrap(sys.modules["tqdm"].tqdm, "__iter__", iterate)


def _frames_behind(iterator: Any, depth: int = 0) -> Iterator[types.FrameType]:
    for part in gc.get_referents(iterator) if depth < _DEEPEST else ():
        part = part.generator if type(part) is Pass else part
        if type(part) is types.GeneratorType and part.gi_frame:
            yield part.gi_frame
        elif type(part) is tuple or positions.is_composed(part):  # A zip keeps a tuple of iterators.
            yield from _frames_behind(part, depth + 1)


def _around(asking: Sequence[types.FrameType]) -> list[Any]:
    """It looks at every object, which takes some milliseconds."""
    iterators = list(filter(positions.is_composed, gc.get_objects()))
    return [each for each in iterators if any(frame in asking for frame in _frames_behind(each))]


def name_of_fixed(asking: Sequence[types.FrameType]) -> str:
    """The name of one that a restart could not move on, if there is one. `asking` is from `frames.asking`."""
    one_for_one = list(itertools.takewhile(frames.is_plumbing, asking))
    for each in _around(asking):
        if not _pass_within(each) or not any(frame in one_for_one for frame in _frames_behind(each)):
            return type(each).__name__
    return ""


def _pass_within(iterator: Any) -> Pass | None:
    """If it is an `enumerate` directly around one."""
    parts = gc.get_referents(iterator) if type(iterator) is enumerate else []
    return next((part for part in parts if type(part) is Pass), None)


def move_on(asking: Sequence[types.FrameType], count: int) -> None:
    for each in _around(asking):
        if within := _pass_within(each):
            within.count_on(each, count)
