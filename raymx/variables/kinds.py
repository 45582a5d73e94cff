"""Which objects a snapshot looks into, and what their parts are."""

import argparse
import collections
import contextlib
import enum
import functools
import logging
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private import objects
from raymx.mxnet_private.objects import Field
from raymx.shipping import sources
from raymx.state import generators
from raymx.variables import arrays, checksums, definitions, natives, positions, values

LONG_ITEMS = 256  # A container with more may be a data set.
LONG_TEXT = 4096
SEQUENCES = (list, collections.deque, set)
_HEAVY_BYTES = 8 << 20  # So may one whose arrays have this much together.
_TOOLKITS = {"mxnet", "gluoncv", "gluonnlp", "gluonts", "d2l", "sockeye", "horovod"}
_PLAIN_CLASSES = (argparse.Namespace, types.SimpleNamespace, dict, *SEQUENCES)
_PLAIN_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter)
_STATELESS = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum, np.ufunc, str, bytes, tuple, frozenset)
_NOT_TRAINING = (
    logging.Logger,
    logging.Handler,
    argparse.ArgumentParser,
    mx.sym.Symbol,
    mx.nd.CachedOp,
    weakref.ref,
    type(os.environ),
)
_OF_THE_PROCESS = {"raymx", "ray", "matplotlib", "typing", "__future__"}  # Their objects pickle, but are no state.


def _package_of(module: Any) -> str:
    return str(module).partition(".")[0]


class Kinds:
    """Decides which classes and functions a snapshot may name.

    The user's own code, MXNet with its toolkits, and `packages` are *owned*: a restart may use their functions.

    Another package's object is looked into as well, unless it holds something of the process, such as a socket.
    """

    def __init__(self, packages: Collection[str], kept: Collection[Any] = ()) -> None:
        self._packages = (_TOOLKITS | {"__main__", *packages}) - {"raymx"}
        self._stateful = {id(each) for each in kept if hasattr(each, "state_dict")}
        self._is_owned: dict[str, bool] = {}
        self._foreign: dict[type, str] = {}
        self._classes: dict[tuple[str, ...], type | None] = {}

    def owns(self, module: Any) -> bool:
        if not isinstance(module, str):
            return False
        if module not in self._is_owned:
            self._is_owned[module] = _package_of(module) in self._packages or sources.is_users(module)
        return self._is_owned[module]

    def _is_open(self, kind: type) -> bool:
        return kind in _PLAIN_CLASSES or objects.is_described(kind) or self.owns(kind.__module__)

    def is_own(self, thing: Any) -> bool:
        """Whether the script would know its parts by way of it. Those of a data set have other names, if any."""
        is_foreign = type(thing) in self._foreign or positions.is_generator(thing)
        return not is_foreign and not issubclass(type(thing), mx.gluon.data.Dataset)

    def of(self, thing: Any) -> str:
        kind = type(thing)
        if id(thing) in self._stateful:
            return "stateful"
        if arrays.is_array(thing):
            return "array"
        if issubclass(kind, dict):  # A module's namespace, and sys.modules, are Python's own.
            return "opaque" if thing is sys.modules or dict.__contains__(thing, "__builtins__") else "mapping"
        if issubclass(kind, SEQUENCES):
            return "sequence"
        if issubclass(kind, generators.KINDS) and kind is not random.SystemRandom:
            return "generator"
        if kind in (types.MethodType, functools.partial, types.FunctionType):
            return "callable"
        if _is_users_namespace(thing):
            return "namespace"
        if kind is types.CellType:
            return "cell"
        if issubclass(kind, (*_STATELESS, *_NOT_TRAINING)) or objects.is_opaque(thing) or positions.has_position(thing):
            return "opaque"
        if self._is_open(kind):
            return "object"
        if natives.tag_of(thing):
            return "native"
        if kind not in self._foreign:
            is_owned = lambda each: self._is_open(type(each))  # noqa: E731
            is_resource = _package_of(kind.__module__) in _OF_THE_PROCESS or checksums.holds_resource(thing, is_owned)
            self._foreign[kind] = "opaque" if is_resource else "native" if natives.is_native(kind) else "object"
        return self._foreign[kind]

    def fields(self, thing: Any, kind: str, *, is_new: bool) -> dict[str, Field]:
        """The named parts of a thing. A container's items are not among them."""
        if kind == "stateful":
            return {"state": Field(thing.state_dict, objects.WHOLE, is_computed=True)}
        if kind == "cell":
            with contextlib.suppress(ValueError):  # It is empty.
                return {"cell_contents": Field(thing.cell_contents)}
        if kind == "callable":
            return {name: Field(part) for name, part in self._bound_into(thing)}
        if kind == "namespace":
            return {name: Field(value) for name, value in vars(thing).items() if _is_variable(name, value)}
        if kind == "object":
            return objects.fields(thing, is_new)
        if kind in ("mapping", "sequence"):
            return objects.attributes(thing)
        return {name: Field(value) for name, value in positions.variables_of(thing).items()}

    def _bound_into(self, function: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(function, types.MethodType):
            yield "self", function.__self__
        elif isinstance(function, functools.partial):
            yield from {"func": function.func, "args": function.args, **function.keywords}.items()
        elif self.owns(function.__module__):
            yield from zip(function.__code__.co_freevars, function.__closure__ or ())

    def name_of(self, definition: Any) -> list[str] | None:
        """The name by which `find` gives this class or function, if there is one."""
        if not hasattr(definition, "__name__") or not self._may_use(definition):
            return None
        name = definitions.name_of(definition)
        return name if isinstance(definition, type) or definitions.find_by_name(name) is definition else None

    def find(self, name: list[str], is_known: Callable[[Any], object]) -> Any:
        """What a script may be given to call: the plain classes, NumPy's, and what is owned."""
        found = definitions.find(name, is_known)
        return found if found is not None and self._may_use(found) else None

    def _may_use(self, definition: Any) -> bool:
        is_plain = any(
            definition is each for each in (*_PLAIN_CLASSES, *_PLAIN_MAPPINGS, int, float, str, min, max, sum)
        )
        module = definitions.name_of(definition)[0]
        return is_plain or self.owns(module) or _package_of(module) in ("numpy", "math", "_operator")

    def _can_make(self, kind: type) -> bool:
        """No code of the class runs for that, then or when the object is freed."""
        if not objects.can_make(kind):
            return False
        base = objects.base_of(kind)
        is_harmless = self._is_open(kind) or not hasattr(kind, "__del__")
        return issubclass(kind, enum.Enum) or (is_harmless and (base is not object or not natives.is_native(kind)))

    def name_of_class(self, kind: type) -> list[str] | None:
        """For an object that the loop has made."""
        return definitions.name_of(kind) if self._can_make(kind) else None

    def find_class(self, name: list[str], is_known: Callable[[Any], object]) -> type | None:
        key = tuple(name)
        if key not in self._classes:
            found = definitions.find(name, is_known)
            self._classes[key] = found if isinstance(found, type) and self._can_make(found) else None
        return self._classes[key]

    def is_extension(self, kind: type) -> bool:
        """Whether it is a class in C of an installed package, whose objects can be given a state."""
        is_pythons = _package_of(kind.__module__) in sys.stdlib_module_names
        return not is_pythons and "__setstate__" in vars(kind) and "__dict__" not in dir(kind)


def _is_users_namespace(thing: Any) -> bool:
    """A module or a class, such as one that holds the settings."""
    if type(thing) is types.ModuleType:
        return sources.is_users(thing.__name__)
    is_class = issubclass(type(thing), type) and not issubclass(thing, enum.Enum)
    return is_class and (thing.__module__ == "__main__" or sources.is_users(thing.__module__))


def _is_variable(name: str, value: Any) -> bool:
    if name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"):
        return False
    return not issubclass(type(value), type | types.ModuleType) or _is_users_namespace(value)


def items_of(container: Any) -> Collection[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def is_bulky(container: Any) -> bool:
    """Whether a container is as large as a data set might be."""
    if len(container) > LONG_ITEMS:
        return True
    inner = (each for item in items_of(container) for each in (item[:8] if type(item) in (tuple, list) else (item,)))
    return sum(arrays.nbytes(each) for each in inner if arrays.is_array(each)) > _HEAVY_BYTES


def is_scalar(thing: Any) -> bool:
    kind = type(thing)
    return thing is None or kind in (bool, int, float) or (kind is str and len(thing) <= LONG_TEXT)


def is_constant(thing: Any) -> bool:
    return is_scalar(thing) or type(thing) in (str, tuple, frozenset) or values.is_value(thing)


def may_hold_state(thing: Any) -> bool:
    """Whether an object that a snapshot leaves out is worth naming, when a resumed run differs."""
    is_harmless = issubclass(type(thing), (*_STATELESS, *_NOT_TRAINING, types.FunctionType))
    return not is_harmless and _package_of(type(thing).__module__) not in _OF_THE_PROCESS
