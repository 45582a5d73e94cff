"""Which variables a function will assign before it reads them, as far as its code tells."""

import dis
from functools import cache
from types import CodeType

from raymx.digests import code_within

_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_VARIABLES = ("_FAST", "_NAME", "_GLOBAL", "_DEREF", "_CLOSURE")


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
