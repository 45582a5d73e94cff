"""What a rank runs: a function with its arguments, or a script with the files beside it."""

import argparse
import contextlib
import dataclasses
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.abc import InspectLoader
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from raymx.errors import InputError
from raymx.shipping import digests, mentions, sources
from raymx.shipping.files import Places, is_within

_DEEPEST_ARGUMENT = 4
_MOST_WORDS = 64


@dataclass(frozen=True)
class Call:
    """A function with its arguments, for each rank to call."""

    function: Any
    arguments: Sequence[Any]

    def _unwrapped(self) -> Any:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return inspect.unwrap(function)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint knows it by."""
        code = getattr(self._unwrapped(), "__code__", None)
        name = code.co_name if code else type(self.function).__name__
        text = b"".join(each.co_code for each in digests.code_within(code)) if code else name.encode()
        with contextlib.suppress(OSError, TypeError):  # Its source, if that is at hand, outlasts a version of Python.
            text = inspect.getsource(code).encode()  # type: ignore[arg-type]
        code_digests = digests.of_code([self.function, *self.arguments])
        return {"name": name, "sha256": hashlib.sha256(text).hexdigest(), "code": code_digests}

    def words(self) -> list[str]:
        """Its arguments, as a command line would have them."""
        function = self.function
        bound = [*function.args, function.keywords] if isinstance(function, partial) else []
        names = getattr(getattr(function, "__code__", None), "co_varnames", ())[: len(self.arguments)]
        named = dict(zip(names, self.arguments)) if len(names) == len(self.arguments) else list(self.arguments)
        return [word for each in (*bound, named) for word in _words_of(each, 0)]

    def places(self) -> Places:
        code = getattr(self._unwrapped(), "__code__", None)
        return Places(os.getcwd(), "", _named_files([code] if code else [], self.words(), [os.getcwd()]))

    def mentioned(self) -> set[str]:
        function = self._unwrapped()
        in_code = mentions.in_function(function) if hasattr(function, "__code__") else set()
        return in_code | mentions.in_words(self.words())

    def __call__(self, places: Places) -> Any:
        return self.function(*self.arguments)


@dataclass(frozen=True, eq=False)
class Script:
    """A script or a module, with its code and its arguments.

    On the launcher's node it runs where it lies. Elsewhere it runs in a copy of the files that it touches.
    """

    folder: Path
    name: str  # Its path within the folder. Empty for a module that is installed.
    arguments: Sequence[str]
    code: Mapping[str, bytes]  # By path within the folder: the script and the modules beside it, as the run began.
    module: str = ""  # If it is run as by `python -m`.

    @classmethod
    def read(cls, path: Path, arguments: Sequence[str]) -> "Script":
        if not path.is_file():
            raise InputError(f"there is no script {path}")
        path = path.resolve()
        return cls(path.parent, path.name, list(arguments), _code_in(path.parent, path.name))

    @classmethod
    def of_module(cls, module: str, arguments: Sequence[str]) -> "Script":
        if not all(part.isidentifier() for part in module.split(".")):
            raise InputError(f"-m takes the name of a module, such as package.train, not {module!r}")
        stem = module.replace(".", "/")
        for folder in map(Path, [os.getcwd(), *import_folders(os.environ)]):
            for name in (f"{stem}/__main__.py", f"{stem}.py"):
                if (folder / name).is_file():
                    return cls(folder, name, list(arguments), _code_in(folder, name), module)
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            raise InputError(f"there is no module {module} in this folder, on PYTHONPATH or among the installed ones")
        return cls(Path.cwd(), "", list(arguments), {}, module)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint knows it by."""
        digest = hashlib.sha256(self.code.get(self.name, self.module.encode())).hexdigest()
        return {"name": self.module or self.name, "sha256": digest}

    def words(self) -> list[str]:
        return list(self.arguments)

    def places(self) -> Places:
        folders = [os.getcwd(), str(self.folder)]
        codes = list(mentions.imported_code(self.name, self.code))
        named = _named_files(codes, self.arguments, folders)
        return Places(folders[0], folders[1], (str(self.folder / self.name), *named))

    def mentioned(self) -> set[str]:
        return mentions.in_script(self.name, self.code) | mentions.in_words(self.arguments)

    def __call__(self, places: Places) -> None:
        folder = Path(places.to_here(str(self.folder)))
        sys.path[:0] = dict.fromkeys([os.getcwd(), str(folder)] if self.module else [str(folder)])
        sources.keep_files({str(folder / name): text for name, text in self.code.items()})
        # runpy would take the module away again before the script's threads and exit handlers have run.
        main = ModuleType("__main__")
        sys.modules["__main__"] = main
        sys.argv = [str(folder / self.name), *self.arguments]
        if self.module:
            code = _code_of_module(self.module, main)
        else:
            code = compile(self.code[self.name], folder / self.name, "exec", dont_inherit=True)
        main.__file__ = code.co_filename
        sys.argv[0] = code.co_filename
        exec(code, vars(main))


def import_folders(environment: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each)


def _code_in(folder: Path, name: str) -> dict[str, bytes]:
    try:
        code = {name: (folder / name).read_bytes()}
    except OSError as error:
        raise InputError(f"cannot read the script {folder / name}: {error.strerror}") from error
    modules = {str(each.relative_to(folder)): sources.read(str(each)) for each in _modules_in(folder)}
    return code | {name: text for name, text in modules.items() if text is not None}


def _code_of_module(name: str, main: ModuleType) -> CodeType:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not spec or not isinstance(spec.loader, InspectLoader) or not (code := spec.loader.get_code(spec.name)):
        raise InputError(f"there is no module {name} that can be run")
    vars(main).update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
    return code


def _named_files(codes: Sequence[CodeType], words: Sequence[str], folders: Sequence[str]) -> tuple[str, ...]:
    """Those that a string in this code, or one of these words, names. A library may open them unseen, in C."""
    texts = {
        each for outer in codes for code in digests.code_within(outer) for each in code.co_consts if type(each) is str
    }
    texts |= {each.rpartition("=")[2] for each in words}
    paths = {
        os.path.normpath(os.path.join(folder, each))
        for folder in folders
        for each in texts
        if each and not os.path.isabs(each)
    }
    return tuple(
        sorted(
            each
            for each in paths
            if any(is_within(each, it) for it in folders) and os.path.isfile(each) and os.path.basename(each)[0] != "."
        )
    )


def _words_of(value: Any, depth: int) -> Iterator[str]:
    """Of an object that is no plain value, only the class counts."""
    fields = value if isinstance(value, Mapping) else vars(value) if _is_settings(value) else None
    if value is None or isinstance(value, int | float | str | os.PathLike | np.generic):
        yield str(value)
    elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        yield digests.of_rows(value)
    elif fields is not None and depth < _DEEPEST_ARGUMENT:
        for name, each in fields.items():
            yield f"--{name}"
            yield from _words_of(each, depth + 1)
    elif isinstance(value, list | tuple) and depth < _DEEPEST_ARGUMENT:
        words = [word for each in value for word in _words_of(each, depth + 1)]
        yield from words if len(words) < _MOST_WORDS else [digests.of_bytes(ascii(each).encode() for each in words)]
    else:
        yield type(value).__name__


def _is_settings(value: Any) -> bool:
    is_plain = isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    return is_plain and hasattr(value, "__dict__")


def _modules_in(folder: Path) -> Iterator[Path]:
    yield from folder.glob("*.py")
    for marker in folder.glob("*/__init__.py"):
        if not marker.parent.is_symlink():
            yield from _modules_in(marker.parent)
