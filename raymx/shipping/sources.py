"""The text of the user's own modules: those that are imported but not installed, such as a script's siblings.

It travels with whatever is shipped, so that a member runs the code that the run began with, on any node.
"""

import contextlib
import dis
import io
import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name, spec_from_loader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

MOST_BYTES = 1 << 20
Sources = dict[str, tuple[str, bytes]]  # By module name, its path and its text.
_first_read: dict[str, tuple[ModuleSpec | None, bytes | None]] = {}  # By module name. A reload makes a new spec.
_installed: dict[str, ModuleType] = {}  # Thousands, which need no second look.


@cache
def _installed_roots() -> tuple[str, ...]:
    roots: list[str] = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),  # raymx itself.
    ]
    return tuple({os.path.join(form(root), "") for root in roots for form in (os.path.abspath, os.path.realpath)})


def is_users(module: str) -> bool:
    """Whether this module is imported, and not installed."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return isinstance(path, str) and is_users_file(path)


@lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    if path.startswith(_installed_roots()):
        return False
    file = Path(path)
    return not any(file.relative_to(each).parts[0] in _installed_in(each) for each in file.parents)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The packages and modules that `pip install --target` has put there."""
    names = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            with io.FileIO(record) as file:  # A rank's `open` would ask again whose file this is.
                lines = file.readall().decode(errors="replace").splitlines()
            names |= {re.split("[/,]", line)[0] for line in lines}
    return frozenset(names)


def read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MOST_BYTES:
            return Path(path).read_bytes()
    return None


def of_user_modules() -> Sources:
    """Each module's text as it was when this function first saw the module, whatever the file holds now."""
    sources = {}
    for name, module in list(sys.modules.items()):
        if _installed.get(name) is module:
            continue
        path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(path, str):
            continue
        if not path.endswith(".py") or path.startswith(_installed_roots()):
            _installed[name] = module
            continue
        spec = vars(module).get("__spec__")
        if name not in _first_read or _first_read[name][0] is not spec:
            loader = getattr(spec, "loader", None)
            _first_read[name] = (spec, loader.text if isinstance(loader, _Loader) else read(path))
        if (text := _first_read[name][1]) is not None and not name.startswith("__"):
            sources[name] = (path, text)
    return sources


def forget_user_modules() -> None:
    """Unloads the user's modules, so that the next import runs them afresh."""
    for name in of_user_modules():
        del sys.modules[name]


def needed_for(names: Iterable[str], sources: Sources) -> Sources:
    """Of `sources`, these modules, their packages, and whatever those import."""
    needed: Sources = {}
    seen = set()
    waiting = list(names)
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if name in sources:
            needed[name] = sources[name]
            path, text = sources[name]
            fields = vars(sys.modules[name])
            waiting += map(module_of, list(fields.values()))  # What it has imported by other means than a statement.
            with contextlib.suppress(SyntaxError):
                waiting += imports_in(compile(text, path, "exec", dont_inherit=True), fields.get("__package__"))
    return needed


def module_of(thing: Any) -> str:
    """The name of the module that unpickling this would import."""
    if issubclass(type(thing), ModuleType):
        return str(vars(thing).get("__name__"))
    return str((thing if issubclass(type(thing), type | FunctionType) else type(thing)).__module__)


def imports_in(code: CodeType, package: str | None = None) -> Iterator[str]:
    """Whatever its import statements may load, those within its functions too."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, names, instruction in zip(instructions, instructions[1:], instructions[2:]):
        if instruction.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                module = resolve_name("." * level.argval + instruction.argval, package)
                yield from [module, *(f"{module}.{name}" for name in names.argval or ())]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from imports_in(inner, package)


class _Loader(SourceLoader):
    """Loads a module from the text that was shipped."""

    def __init__(self, path: str, text: bytes) -> None:
        self.path = path
        self.text = text

    def get_filename(self, name: str) -> str:
        return self.path

    def get_data(self, path: str) -> bytes:
        return self.text if path == self.path else Path(path).read_bytes()


class _FirstFinder(MetaPathFinder):
    """Finds a module where Python would, and gives it the text that was shipped in place of the file's."""

    def __init__(self) -> None:
        self.by_name: dict[str, bytes] = {}
        self.by_path: dict[str, bytes] = {}
        self.kept_at = 0.0

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        stem = name.rpartition(".")[2]
        if name not in self.by_name and not any(stem in each for each in self.by_path):
            return None
        spec = PathFinder.find_spec(name, path)
        if not spec or not spec.origin or not isinstance(spec.loader, SourceFileLoader):
            return None
        text = self.by_name.get(name)
        if spec.origin in self.by_path and os.path.getmtime(spec.origin) < self.kept_at:  # Else the script wrote it.
            text = self.by_path[spec.origin]
        if text is None:
            return None
        spec.loader = _Loader(spec.origin, text)
        return spec


class _LastFinder(MetaPathFinder):
    """The last resort of `import`, on a node that lacks the driver's files."""

    def __init__(self) -> None:
        self.sources: Sources = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self.sources:
            return spec_from_loader(name, _Loader(*self.sources[name]))
        is_namespace = any(known.startswith(f"{name}.") for known in self.sources)
        return ModuleSpec(name, None, is_package=True) if is_namespace else None


_first = _FirstFinder()
_last = _LastFinder()


def offer(sources: Sources) -> None:
    """Lets `import` fall back on these."""
    _last.sources |= sources
    if _last not in sys.meta_path:
        sys.meta_path.append(_last)


def impose(sources: Sources) -> None:
    """Makes `import` use these, even where a file of that module is at hand."""
    for name, (_, text) in sources.items():
        if _first.by_name.get(name, text) != text:  # The driver has reloaded it.
            sys.modules.pop(name, None)
        _first.by_name[name] = text
    _install_first()


def keep_files(texts: Mapping[str, bytes]) -> None:
    """Makes `import` use these texts for these paths, unless a file is written from now on."""
    _first.by_path |= texts
    _first.kept_at = time.time() - 0.02  # The clock that stamps files lags by a tick.
    _install_first()


def _install_first() -> None:
    if _first not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _first)
