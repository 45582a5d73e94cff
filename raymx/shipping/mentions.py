"""Which of raymx's functions a script calls, and whether it may have ranks or a FeedForward, by its code."""

import contextlib
import dis
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType

from raymx import loops
from raymx.shipping import sources
from raymx.shipping.digests import code_within

RANKS = "ranks"  # Stands for the name of a `dist` store, or an import of Horovod.


def in_words(words: Iterable[object]) -> set[str]:
    has_store = any(isinstance(each, str) and re.fullmatch(r"(\S+=)?dist_\w*sync\w*", each) for each in words)
    return {RANKS} if has_store else set()


def _in_code(code: CodeType) -> set[str]:
    """The names in `raymx.name` and `from raymx import name`. Gluon's data sets have a `shard` of their own."""
    names = {each.removeprefix("raymx.") for each in sources.imports_in(code) if each.startswith("raymx.")}
    if any(each.startswith("horovod") for each in sources.imports_in(code)):
        names.add(RANKS)
    for inner in code_within(code):
        names |= in_words(inner.co_consts)
        words = [each.argval for each in dis.get_instructions(inner) if each.opname.startswith("LOAD_")]
        names |= {name for owner, name in itertools.pairwise(words) if owner == "raymx"}
        names |= {"FeedForward"}.intersection(inner.co_names)
    return names


def in_script(name: str, texts: Mapping[str, bytes]) -> set[str]:
    """`texts` has the script and the modules beside it, by their paths. Only those that it imports count."""
    return {name for code in imported_code(name, texts) for name in _in_code(code)}


def imported_code(name: str, texts: Mapping[str, bytes]) -> Iterator[CodeType]:
    unread = dict(texts)
    waiting = [name]
    while waiting:
        if (path := waiting.pop()) in unread:
            with contextlib.suppress(SyntaxError, ValueError):  # The ranks will say so.
                code = compile(unread.pop(path), path, "exec", dont_inherit=True)
                yield code
                for module in sources.imports_in(code, path.rpartition("/")[0].replace("/", ".")):
                    waiting += [module.replace(".", "/") + end for end in (".py", "/__init__.py")]


def in_function(function: FunctionType) -> set[str]:
    """With the user's functions that it calls by a global name."""
    names = set()
    found = [function]
    for each in found:
        names |= _in_code(each.__code__)
        named = [each.__globals__.get(name) for code in code_within(each.__code__) for name in code.co_names]
        for called in filter(inspect.isfunction, named):
            if called.__module__ == loops.__name__:
                names.add(called.__name__)
            elif called not in found and sources.is_users(called.__module__):
                found.append(called)
    return names
