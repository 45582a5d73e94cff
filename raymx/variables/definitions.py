"""Names for classes and code, by which a restarted script finds its own again. Nothing is imported for that."""

import gc
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raymx.shipping import digests


def name_of(definition: Any) -> list[str]:
    return [str(getattr(definition, "__module__", "numpy")), getattr(definition, "__qualname__", definition.__name__)]


def _all_classes() -> list[type]:
    found: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        new = [each for each in subclasses if id(each) not in found]
        found |= {id(each): each for each in new}
        waiting += new
    return list(found.values())


def find_by_name(name: Sequence[str]) -> Any:
    found: Any = sys.modules.get(name[0])
    for part in str(name[1]).split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if callable(found) and hasattr(found, "__name__") and name_of(found) == list(name) else None


def find(name: Sequence[str], is_known: Callable[[Any], object]) -> Any:
    """A class may be local to a function, or have been shipped by value. Of several, one that `is_known` is taken."""
    if (found := find_by_name(name)) is not None:
        return found
    classes = [each for each in _all_classes() if each.__qualname__ == name[1] and name_of(each) == list(name)]
    return next(filter(is_known, classes), classes[-1] if classes else None)


def name_of_code(code: types.CodeType, module: Any) -> list[str]:
    parts = []
    for each in digests.code_within(code):
        constants = [it for it in each.co_consts if not isinstance(it, types.CodeType | frozenset)]
        parts += [each.co_code, ascii((each.co_names, each.co_freevars, constants)).encode()]
    return [str(module), code.co_name, digests.of_bytes(parts)]


def _all_code(module: str) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == module:
            yield frame.f_code, frame.f_globals
    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__globals__.get("__name__") == module:
            yield each.__code__, each.__globals__


def find_code(name: Sequence[str]) -> tuple[types.CodeType, dict[str, Any]] | None:
    """With its globals."""
    for outer, variables in _all_code(name[0]):
        for code in digests.code_within(outer):
            if code.co_name == name[1] and name_of_code(code, name[0]) == list(name):
                return code, variables
    return None
