"""Reading and writing the variables of the functions that hold loops."""

import dis
import inspect
import os
from collections.abc import Mapping, Sequence
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

from raymx.shipping import sources
from raymx.shipping.digests import code_within
from raymx.variables import positions

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_VARIABLES = ("_FAST", "_NAME", "_GLOBAL", "_DEREF", "_CLOSURE")


def site_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_plumbing(frame: FrameType) -> bool:
    """Whether it is raymx's or tqdm's, and only passes items on."""
    is_iterator = frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"
    return bool(is_iterator) and _package_of(frame) in ("raymx", "tqdm")


def asking(frame: FrameType | None) -> list[FrameType]:
    """From a loop's own generator, through any others, to the function that is asking for its next item."""
    found = []
    while frame:
        found.append(frame)
        if not is_plumbing(frame) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
        frame = frame.f_back
    return found


def is_comprehension(frame: FrameType) -> bool:
    """What a comprehension has collected is in no variable. From Python 3.12 it has no frame, but begins with SWAP."""
    code = frame.f_code.co_code
    is_inlined = frame.f_lasti >= 2 and [dis.opname[code[frame.f_lasti + at]] for at in (-2, 0)] == ["SWAP", "FOR_ITER"]
    return is_inlined or frame.f_code.co_name in _COMPREHENSIONS


def packages_of(frames: Sequence[FrameType]) -> set[str]:
    return set(map(_package_of, frames))


class Scopes:
    """The locals of some frames, and the globals of their modules."""

    def __init__(self, frames: Sequence[FrameType], main: Mapping[str, Any]) -> None:
        """`main` is the script's own globals, which may hold a callback's state when the loop is a library's."""
        self._frames = list(dict.fromkeys(frames))
        self._functions = [each for each in dict.fromkeys(frames) if each.f_code.co_flags & inspect.CO_OPTIMIZED]
        modules = [each.f_globals for each in frames if _package_of(each) != "raymx"] + [main]
        self._modules: list[Any] = list({id(each): each for each in modules}.values())

    def _prefixed(self) -> list[tuple[str, Any, FrameType | None]]:
        """A variable is named as in the code, unless a scope before its own has that name too."""
        scopes = [(each.f_locals, each) for each in reversed(self._functions)] + [(it, None) for it in self._modules]
        return [("'" * place, variables, frame) for place, (variables, frame) in enumerate(scopes)]

    def read(self) -> dict[str, Any]:
        return {
            name + suffix: value
            for suffix, variables, _ in self._prefixed()
            for name, value in variables.items()
            if not name.startswith("__") and (type(value) is not ModuleType or sources.is_users(value.__name__))
        }

    def unread(self) -> set[str]:
        """The variables that the script will assign before it reads them, by their names in `read`."""
        found = set()
        for suffix, variables, function in self._prefixed():
            at_module_level = (
                each for each in self._frames if each.f_globals is variables and each not in self._functions
            )
            if frame := function or next(at_module_level, None):
                found |= {name + suffix for name in unread(frame.f_code, frame.f_lasti)}
        return found

    def write(self, values: Mapping[str, Any]) -> None:
        for suffix, _, frame in (scopes := self._prefixed()):
            own = {name.rstrip("'"): each for name, each in values.items() if name == name.rstrip("'") + suffix}
            if frame:
                positions.set_variables(frame, own)
            else:
                scopes[len(suffix)][1].update(own)


def _names(instruction: dis.Instruction, verb: str) -> set[str]:
    is_wanted = instruction.opname.startswith(verb) and any(each in instruction.opname for each in _VARIABLES)
    return {instruction.argval} if is_wanted and instruction.opname != "LOAD_FAST_AND_CLEAR" else set()


def _read_within(code: CodeType) -> set[str]:
    """The outer variables that a function or a class reads."""
    instructions = (each for inner in code_within(code) for each in dis.get_instructions(inner))
    return {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")} | set(code.co_freevars)


@cache
def unread(code: CodeType, offset: int) -> frozenset[str]:
    """From this instruction on. Naming a function that the code defines counts as reading what that reads."""
    instructions = list(dis.get_instructions(code))
    places = {each.offset: at for at, each in enumerate(instructions)}
    defined = {each.co_name: _read_within(each) for each in code.co_consts if isinstance(each, CodeType)}
    reads = []
    for each in instructions:
        names = _read_within(each.argval) if isinstance(each.argval, CodeType) else _names(each, "LOAD")
        while more := set().union(*(defined.get(name, ()) for name in names)) - names:
            names |= more
        reads.append(names)
    live: list[set[str]] = [set() for _ in range(len(instructions) + 1)]
    has_grown = True
    while has_grown:
        has_grown = False
        for at, each in reversed(list(enumerate(instructions))):
            after = set() if each.opname.startswith(_ENDS) else live[at + 1]
            if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
                after = after | live[places[each.argval]]
            before = reads[at] | (after - _names(each, "STORE"))
            has_grown |= before != live[at]
            live[at] = before
    assigned = set().union(*(_names(each, "STORE") for each in instructions))
    return frozenset(assigned - live[max(at for start, at in places.items() if start <= offset)])
