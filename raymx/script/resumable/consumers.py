"""The built-in iterators that a script has put around a loop, as in `enumerate(resumable(loader))`.

Their state is in no variable. An `enumerate` can be moved on by the iterations that a restart skips; no other can.
"""

import ctypes
import gc
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from raymx.script.resumable import frames
from raymx.variables import positions

_DEEPEST = 4


def _frames_behind(iterator: Any, depth: int = 0) -> Iterator[types.FrameType]:
    for part in gc.get_referents(iterator) if depth < _DEEPEST else ():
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
        if type(each) is not enumerate or not any(frame in one_for_one for frame in _frames_behind(each)):
            return type(each).__name__
    return ""


def move_on(asking: Sequence[types.FrameType], count: int) -> None:
    """CPython keeps an enumerate's count right after the object's head, and reads it after the fetch."""
    for each in _around(asking):
        if type(each) is enumerate:
            ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__).value += count
