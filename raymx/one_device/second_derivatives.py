"""Whether the code that calls a network may go on to ask for a second derivative.

Autograd cannot differentiate the backward pass of a call that was cut, and by then it is too late not to cut it.
"""

import inspect
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from raymx import sources

_KEYWORD = "create_graph"
_known: weakref.WeakKeyDictionary[CodeType, bool] = weakref.WeakKeyDictionary()


def may_be_asked_for(frame: FrameType | None) -> bool:
    while frame:
        code = frame.f_code
        if code not in _known:
            is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("mxnet", "raymx")
            own = list(frame.f_locals.values()) if code.co_flags & inspect.CO_NEWLOCALS else []
            _known[code] = not is_ours and _is_named(code, frame.f_globals, own)
        if _known[code]:
            return True
        frame = frame.f_back
    return False


def _is_named(first: CodeType, variables: Mapping[str, Any], own: list[Any]) -> bool:
    """In this code, or in any of the user's that it leads to."""
    seen: set[CodeType] = set()
    waiting = [(first, variables), *((each.__code__, each.__globals__) for it in own for each in _functions_of(it, ()))]
    while waiting:
        code, variables = waiting.pop()
        if code in seen:
            continue
        seen.add(code)
        for constant in code.co_consts:
            if constant == _KEYWORD or (isinstance(constant, tuple) and _KEYWORD in constant):
                return True
            if isinstance(constant, CodeType):
                waiting.append((constant, variables))
        named = [each for name in code.co_names for each in _functions_of(variables.get(name), code.co_names)]
        waiting += [(each.__code__, each.__globals__) for each in named]
    return False


def _functions_of(thing: Any, names: tuple[str, ...]) -> Iterator[FunctionType]:
    """The user's: itself, its methods, or those of these names in a module."""
    if isinstance(thing, FunctionType):
        if sources.is_users_file(thing.__code__.co_filename):
            yield thing
    elif isinstance(thing, ModuleType):
        for each in [vars(thing).get(name) for name in names] if sources.is_users(thing.__name__) else ():
            yield from _functions_of(each, tuple(name for name in names if vars(thing).get(name) is not each))
    else:
        for kind in (thing if isinstance(thing, type) else type(thing)).__mro__:
            for each in (
                vars(kind).values() if sources.is_users(kind.__module__) or kind.__module__ == "__main__" else ()
            ):
                if isinstance(function := getattr(each, "__func__", each), FunctionType):
                    yield from _functions_of(function, ())
