"""How far an iterator has got, such as an `itertools.count` or a generator, and winding another one on to there.

A generator's frame cannot be made, but it can be wound on to the same `yield` of the same loops. Its variables and
the lists that its loops go over are then set, so it does not matter what it has drawn at random on the way.
"""

import contextlib
import ctypes
import dis
import gc
import inspect
import io
import itertools
import operator
import time
import types
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import xxhash

from raymx.mxnet_private import iterators

_COMPOSED = {enumerate, zip, map, filter, *(each for each in vars(itertools).values() if isinstance(each, type))}
MAKERS: dict[str, Any] = {"iter": iter, "reversed": reversed} | {each.__name__: each for each in _COMPOSED}
FINISHED = ["finished"]
_DEEPEST = 12
_RANGES = type(iter(range(0)))


def is_composed(thing: Any) -> bool:
    """Whether it is one of the built-in iterators that may draw from others."""
    return type(thing) in _COMPOSED


def _is_sized(thing: Any) -> bool:
    return type(thing).__module__ in ("builtins", "_collections") and hasattr(thing, "__length_hint__")


def is_generator(thing: Any) -> bool:
    return type(thing) is types.GeneratorType


def has_position(thing: Any) -> bool:
    return is_composed(thing) or _is_sized(thing) or is_generator(thing)


def is_iterator(thing: Any) -> bool:
    return hasattr(type(thing), "__next__")


def is_read_file(thing: Any) -> bool:
    is_file = type(thing) in (io.TextIOWrapper, io.BufferedReader, io.FileIO)
    return is_file and not thing.closed and not thing.writable() and thing.seekable()


def variables_of(thing: Any) -> dict[str, Any]:
    """Those of a generator that is waiting."""
    return dict(thing.gi_frame.f_locals) if is_generator(thing) and thing.gi_frame and not thing.gi_running else {}


def set_variables(frame: types.FrameType, values: Mapping[str, Any]) -> None:
    frame.f_locals.update(values)
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def parts_of(iterator: Any) -> list[Any]:
    """The iterators that it draws from, and the lists and arrays that it goes over."""
    if is_generator(iterator):
        frame = iterator.gi_frame
        held = [*variables_of(iterator).values(), *gc.get_referents(iterator, frame)] if frame else []
        return list({id(each): each for each in held if is_iterator(each) and each is not iterator}.values())
    if iterators.is_pass(iterator):
        return [iterators.sampler_pass_of(iterator)]
    if hasattr(iterator, "__dict__"):
        return []
    found: list[Any] = []
    for part in gc.get_referents(iterator):
        if type(part) is tuple and is_composed(iterator):  # A zip keeps a tuple of iterators.
            found += filter(is_iterator, part)
        elif is_iterator(part) or isinstance(part, list | np.ndarray) or hasattr(type(part), "asnumpy"):
            found.append(part)
    return found


def within(iterable: Any, depth: int = 0) -> Iterator[Any]:
    """It, and every iterator that it draws from."""
    yield iterable
    for part in parts_of(iterable) if is_iterator(iterable) and depth < _DEEPEST else ():
        yield from within(part, depth + 1)


@contextlib.contextmanager
def _reducing() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 says that itertools will stop pickling.
        yield


def reduced(iterator: Any) -> tuple[Any, ...] | None:
    """For a built-in iterator: the name of one of MAKERS, its arguments, and perhaps a state."""
    with _reducing(), contextlib.suppress(TypeError):
        maker, *rest = iterator.__reduce__()
        return (maker.__name__, *rest) if maker.__name__ in MAKERS else None
    return None


def of(iterator: Any) -> list[Any]:
    """Numbers and words, which are equal for two iterators of one origin only if they have got equally far."""
    with _reducing():
        return list(_position(iterator, 0))


def numbers_of(iterator: Any) -> list[Any]:
    """Its position, as format 3 has it."""
    return [each for each in of(iterator) if not isinstance(each, str)]


def _position(thing: Any, depth: int) -> Iterator[Any]:
    if type(thing) in (int, float):
        yield thing
    elif _is_sized(thing):
        yield (left := operator.length_hint(thing))
        if type(thing) is _RANGES and left:
            whole: Any = thing.__reduce__()[1][0]
            yield f"to {whole[-1]} by {whole.step}"
    elif depth == _DEEPEST:
        return
    elif is_generator(thing):
        yield from _generator_position(thing, depth)
    elif iterators.is_pass(thing):
        yield iterators.batches_taken(thing)
    elif type(thing) is tuple or is_composed(thing):
        for part in thing[:8] if type(thing) is tuple else (reduced(thing) or ())[1:]:
            yield from _position(part, depth + 1)


@cache
def _yields(code: types.CodeType) -> list[int]:
    return [each.offset for each in dis.get_instructions(code) if each.opname.startswith("YIELD_")]


def _generator_position(generator: Any, depth: int) -> Iterator[Any]:
    frame = generator.gi_frame
    if not frame or generator.gi_running:  # One that is running holds the loop.
        yield "running" if frame else FINISHED[0]
        return
    yield f"yield {sum(offset <= frame.f_lasti + 2 for offset in _yields(frame.f_code))}"
    for part in parts_of(generator):
        yield from _position(part, depth + 1)
        if files := list(filter(is_read_file, within(part))):
            # A file tells only how much of it has been buffered. The lines that the generator holds tell the rest.
            lines = [each for each in frame.f_locals.values() if _is_line(each)]
            yield from (getattr(each, "buffer", each).tell() for each in files)
            yield xxhash.xxh3_64_hexdigest(ascii(lines).encode())


def _is_line(thing: Any) -> bool:
    fields = thing if type(thing) is list and thing else [thing]
    return all(type(each) in (int, str, bytes) for each in fields[:64]) and len(fields) < 4096


def wind(iterator: Any, position: list[Any], limit_s: float, *, of: Any = of) -> bool:
    """Returns False if it stays somewhere else. `limit_s` is for the time that its items take."""
    if position == FINISHED and is_generator(iterator):
        iterator.close()
    deadline = time.monotonic() + 20 * limit_s
    with contextlib.suppress(Exception):
        while "running" not in (now := of(iterator)) and now != position:
            began = time.monotonic()
            if limit_s < 0 or began > deadline or next(iterator, iterator) is iterator:
                return bool(of(iterator) == position)
            limit_s -= time.monotonic() - began
        return True
    return False


def arguments_of(generator: Any) -> tuple[tuple[str, Any], ...] | None:
    """By name, with the variables of its closure. None if an iterator is among them, which winding would read on."""
    arguments = inspect.getargs(generator.gi_code)
    names = [*arguments.args, *filter(None, arguments[1:]), *generator.gi_code.co_freevars]
    variables = variables_of(generator)
    if any(name not in variables or has_position(variables[name]) for name in names):
        return None
    return tuple((name, variables[name]) for name in names)


def call_again(code: types.CodeType, variables: dict[str, Any], arguments: Mapping[str, Any]) -> Any:
    """A new generator, from its code, its globals and `arguments_of` another."""
    closure = tuple(types.CellType(arguments[name]) for name in code.co_freevars)
    names = inspect.getargs(code)
    given = [*(arguments[name] for name in names.args[: code.co_argcount]), *arguments.get(names.varargs or "", ())]
    named = {name: arguments[name] for name in names.args[code.co_argcount :]} | arguments.get(names.varkw or "", {})
    return types.FunctionType(code, variables, closure=closure)(*given, **named)
