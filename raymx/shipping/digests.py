"""Short names for code and for rows, by which a checkpoint tells whether they are still the same."""

import ast
import contextlib
import dis
import functools
import inspect
import sys
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from raymx.shipping import sources

MOST_VALUES = 1 << 24  # Of an array, that are read.
_SAMPLED_ROWS = 4096
_MOST_OBJECTS = 200_000
_MOST_ITEMS = 64  # A longer container holds data, and its first items stand for the others.


def of_bytes(parts: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]


def of_rows(array: Any) -> str:
    """Of a NumPy array or a CSR matrix, whatever its dtype. Of a large one, rows at even distances count."""
    is_sparse = hasattr(array, "indptr")
    if array.size > MOST_VALUES:
        count = max(1, min(_SAMPLED_ROWS, array.shape[0] * MOST_VALUES // array.size))
        array = array[np.linspace(0, array.shape[0] - 1, count).astype(int)]
    with np.errstate(all="ignore"):
        parts = [array.data, array.indices, array.indptr] if is_sparse else [array]
        return of_bytes([str(array.shape).encode(), *(np.ascontiguousarray(each, np.float32) for each in parts)])


def of_source(text: str | bytes) -> str:
    """Comments and layout do not count."""
    with contextlib.suppress(SyntaxError, ValueError):
        text = ast.unparse(ast.parse(text))
    return of_bytes([text.encode(errors="replace") if isinstance(text, str) else text])


def code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def _of_function(function: FunctionType) -> str:
    """From its source if that is at hand, which outlasts a version of Python."""
    with contextlib.suppress(OSError, TypeError):
        return of_source(textwrap.dedent(inspect.getsource(function.__code__)))
    codes = list(code_within(function.__code__))
    constants = [each for code in codes for each in code.co_consts if type(each) in (int, float, str)]
    return of_bytes([*(each.co_code for each in codes), ascii([constants, [each.co_names for each in codes]]).encode()])


def of_code(things: Iterable[Any]) -> dict[str, str]:
    """By name, the user's code that these objects lead to.

    A module counts whole, unless it is running, as the script is: that also holds settings which may change.
    """
    running = {"__main__", *(each.f_globals.get("__name__") for each, _ in traceback.walk_stack(sys._getframe()))}
    texts = sources.of_user_modules()
    functions: dict[str, set[str]] = {}
    modules = set()
    seen: dict[int, Any] = {}
    waiting = list(things)
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(thing := waiting.pop()) in seen or type(thing) in (type(None), bool, int, float, str, bytes):
            continue
        seen[id(thing)] = thing
        module = sources.module_of(thing)
        is_definition = issubclass(type(thing), type | FunctionType | ModuleType)
        if not is_definition:
            waiting += [type(thing), *_parts_of(thing)]
        elif module in running and (module == "__main__" or sources.is_users(module)):
            waiting += _named_by(thing)
            if isinstance(thing, FunctionType):
                functions.setdefault(thing.__qualname__.replace("<locals>.", ""), set()).add(_of_function(thing))
        elif sources.is_users(module):
            modules.add(module)
    needed = sources.needed_for(modules, {name: each for name, each in texts.items() if name not in running})
    found = {name: of_source(text) for name, (path, text) in needed.items() if sources.is_users_file(path)}
    return found | {name: of_bytes(each.encode() for each in sorted(own)) for name, own in functions.items()}


def _parts_of(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind is MethodType:
        return [thing.__func__, thing.__self__]
    if kind is functools.partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if kind in (staticmethod, classmethod, property):
        return [thing.fget if kind is property else thing.__func__]
    parts = list(dict.values(thing)) if issubclass(kind, dict) else thing if issubclass(kind, list | tuple) else []
    module = str(kind.__module__)
    is_open = module.partition(".")[0] in ("mxnet", "raymx", "__main__") or sources.is_users(module)
    return [*parts[:_MOST_ITEMS], *(getattr(thing, "__dict__", {}).values() if is_open else ())]


def _named_by(definition: Any) -> list[Any]:
    if isinstance(definition, type):
        return [*definition.__bases__, *vars(definition).values()]
    if not isinstance(definition, FunctionType):
        return []
    instructions = (each for code in code_within(definition.__code__) for each in dis.get_instructions(code))
    named = [definition.__globals__.get(each.argval) for each in instructions if each.opname == "LOAD_GLOBAL"]
    for cell in definition.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            named.append(cell.cell_contents)
    return [each for each in named if callable(each) or isinstance(each, ModuleType)]
