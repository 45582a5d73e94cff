"""What a Block and its loss hold in Python: their attributes, and the variables that their own code reads."""

import contextlib
import dis
import functools
import io
import itertools
import pickle
import re
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import mxnet as mx

from raymx import shipping
from raymx.errors import InputError
from raymx.mxnet_private import gluon_blocks, gluon_parameters
from raymx.shipping import sources

_SCALARS = (type(None), bool, int, float, str)
_GLUON = (mx.gluon.Block, mx.gluon.Parameter, mx.gluon.ParameterDict)
_BY_IDENTITY = (*_GLUON, type, FunctionType, ModuleType)
_CELL = "cell_contents"
_MOST_ITEMS = 256
# In local mode, a worker's copy of a Block shares its functions, and so their variables, with the user's.
_outer_variables = threading.RLock()
_THIS_PROCESS = uuid.uuid4()


def is_outside_the_block(name: str) -> bool:
    """Whether a pickle of the Block and its loss may not bring this value along."""
    return name.startswith(("variable ", "object "))


class Variables(NamedTuple):
    """Values that have changed since their modules were imported. Another process imports those anew."""

    exported: bytes = b""
    process: uuid.UUID | None = None  # The one that they are from.


class Absent:
    """Stands for the value of an attribute that is not there."""


def layers_of(block: Any, loss: Any = None) -> list[Any]:
    """Every Block within these two, once, in a fixed order. Then those of other Blocks that they hold or name."""
    layers: list[Any] = []
    for owner in (block, loss):
        if isinstance(owner, mx.gluon.Block):
            owner.apply(layers.append)
    seen = set(map(id, layers))
    for owner in [*layers, loss] if block is not None else ():
        is_gluons_own = type(owner).__module__.startswith("mxnet.") and "Lambda" not in type(owner).__name__
        for held in () if is_gluons_own else _held_by(owner):
            for found in gluon_objects_in(held, seen):
                if isinstance(found, mx.gluon.Block):
                    found.apply(layers.append)
    return list(dict.fromkeys(layers))


def gluon_objects_in(thing: Any, seen: set[int]) -> Iterator[Any]:
    """The Blocks and Parameters that it is, holds or names, but for those whose ids were `seen`."""
    if id(thing) not in seen and type(thing) not in _SCALARS:
        seen.add(id(thing))
        if isinstance(thing, mx.gluon.Block | mx.gluon.Parameter):
            yield thing
        else:
            for held in _held_by(thing):
                yield from gluon_objects_in(held, seen)


def names_array_elsewhere(thing: Any, seen: set[int] | None = None) -> bool:
    """Whether it is, holds or names an NDArray that is not on the current context."""
    seen = set() if seen is None else seen
    if id(thing) in seen or type(thing) in _SCALARS or isinstance(thing, _GLUON):
        return False
    seen.add(id(thing))
    if isinstance(thing, mx.nd.NDArray):
        return thing.ctx != mx.current_context()
    return any(names_array_elsewhere(held, seen) for held in _held_by(thing))


def copy_of_loss(loss: Any) -> Any:
    """For a Symbol's. The arrays that it holds or names are on the current context."""
    return shipping.clone(loss, "the loss", copies=names_array_elsewhere, shares_arrays=False)


def gluon_objects_held_by(thing: Any) -> list[Any]:
    seen = {id(thing)}
    return [found for held in _held_by(thing) for found in gluon_objects_in(held, seen)]


def _held_by(thing: Any) -> list[Any]:
    """Of a container it gives only the first few, since one may hold a whole dataset."""
    if isinstance(thing, FunctionType):
        variables = [value_of(owner, name) for _, owner, name in variables_of(thing)]
        return [*variables, *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__self__]
    if isinstance(thing, dict | mx.gluon.ParameterDict | list | tuple):
        return list(itertools.islice(thing if isinstance(thing, list | tuple) else thing.values(), _MOST_ITEMS))
    is_callable_object = callable(thing) and hasattr(thing, "__dict__") and not isinstance(thing, type)
    return list(_own_attributes(thing).values()) if is_callable_object else []


@functools.cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it and the functions within it use, and all their names."""
    used = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            used += _names_in(inner)[0]
            names += _names_in(inner)[1]
    return list(dict.fromkeys(used)), list(dict.fromkeys(names))


def _only_appends(code: CodeType, name: str) -> bool:
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        is_use = this.argval == name and this.opname not in ("LOAD_CONST", "LOAD_CLOSURE", "MAKE_CELL")
        if is_use and following.argval not in ("append", "extend"):
            return False
    return all(_only_appends(inner, name) for inner in code.co_consts if isinstance(inner, CodeType))


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any, str]]:
    """Those of a user's function, outside itself. Each has a name for people, an owner, and a name within that."""
    if not sources.is_users_file(function.__code__.co_filename):
        return
    used, names = _names_in(function.__code__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield f"{function.__qualname__}.{name}", cell, _CELL
    for name in filter(function.__globals__.__contains__, used):
        value = function.__globals__[name]
        yield name, function.__globals__, name
        if isinstance(value, ModuleType) and sources.is_users(value.__name__):
            yield from ((f"{name}.{each}", vars(value), each) for each in names if each in vars(value))


def value_of(owner: Any, name: str) -> Any:
    if isinstance(owner, CellType):
        with contextlib.suppress(ValueError):
            return owner.cell_contents
        return Absent
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, Absent)


class Saved(NamedTuple):
    """Copies of the values at one moment, by name. Each is a scalar or a pickle."""

    values: dict[str, Any]
    shared: dict[int, Any]  # What the pickles name by its id.

    def differences(self, other: "Saved") -> set[str]:
        if self.values == other.values:
            return set()
        pairs = {
            name: (self.values.get(name, Absent), other.values.get(name, Absent))
            for name in {*self.values, *other.values}
        }
        return {name for name, (ours, theirs) in pairs.items() if ours is not theirs and ours != theirs}

    def value(self, name: str) -> Any:
        saved = self.values.get(name, Absent)
        if not isinstance(saved, bytes):
            return saved
        unpickler = _Unpickler(io.BytesIO(saved))
        unpickler.shared = self.shared
        return unpickler.load()


class _Pickler(pickle.Pickler):
    """Pickles attributes, and leaves out the objects that both ends have."""

    dispatch_table = shipping.reducers
    shared: dict[int, Any]
    lacks_values: Callable[[Any], bool] | None

    def persistent_id(self, thing: Any) -> int | None:
        if isinstance(thing, _BY_IDENTITY) or id(thing) in self.shared:
            self.shared[id(thing)] = thing
            return id(thing)
        return 0 if self.lacks_values and self.lacks_values(thing) else None


class _Unpickler(pickle.Unpickler):
    """Reads what a _Pickler has written."""

    shared: dict[int, Any]

    def persistent_load(self, number: int) -> Any:
        return self.shared[number]


def save_values(values: Mapping[str, Any], lacks_values: Callable[[Any], bool] | None = None) -> Saved:
    """Arrays that `lacks_values` all count as equal. What does not pickle, such as an open file, counts by identity."""
    saved = Saved({}, {})

    def pickled(value: Any) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, protocol=4)
        pickler.shared = saved.shared
        pickler.lacks_values = lacks_values
        pickler.dump(value)
        return file.getvalue()

    for name, value in values.items():
        try:
            saved.values[name] = value if type(value) in _SCALARS else pickled(value)
        except (pickle.PicklingError, TypeError, ValueError, AttributeError):
            saved.shared[id(value)] = value
            saved.values[name] = pickled(value)
    return saved


class Attributes:
    """The Python attributes of a Block and its loss, by name.

    A value has the same name in every copy of the Block, such as "layer 3.temperature" or "variable beta".
    """

    def __init__(self, block: Any, loss: Any) -> None:
        self._owners = (block, loss)
        self._objects = {f"layer {place}": layer for place, layer in enumerate(layers_of(block, loss))}
        self._outer: dict[str, list[tuple[Any, str]]] = {}  # Owners, with the name that each has for it.
        self._seen: set[int] = set()
        self.code: list[CodeType] = []  # The user's.
        self._named: list[Any] = []  # The Blocks and Parameters that this code has in variables.
        for root in [*self._objects.values(), loss]:
            self._follow(root)

    def _follow(self, thing: Any) -> None:
        """Finds the code that calling this may run."""
        if not callable(thing) or isinstance(thing, type) or id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        further: list[Any] = []
        if isinstance(thing, FunctionType):
            if sources.is_users_file(thing.__code__.co_filename):
                self.code.append(thing.__code__)
                for name in vars(thing):
                    self._add_outer(f"{thing.__qualname__}.{name}", vars(thing), name)
            for title, owner, name in variables_of(thing):
                further.append(value_of(owner, name))
                self._add_outer(title, owner, name)
        elif isinstance(thing, functools.partial):
            further = [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, MethodType):
            further = [thing.__func__, *self._add_object(thing.__self__)]
        elif not isinstance(thing, mx.gluon.Block) or thing in self._objects.values():
            further = self._add_object(thing)
        for each in further:
            self._follow(each)

    def _add_object(self, thing: Any) -> list[Any]:
        """Returns its methods and attributes."""
        if not hasattr(thing, "__dict__") or isinstance(thing, type):
            return []
        if not any(thing is each for each in self._objects.values()):
            self._objects[f"object {len(self._objects)}"] = thing
        found = list(_own_attributes(thing).values())
        for kind in type(thing).__mro__:
            if not kind.__module__.startswith(("mxnet.", "builtins")):
                found += [value for name, value in vars(kind).items() if name != "__init__"]
                for name in [name for name in vars(kind) if not name.startswith("__")]:
                    self._add_outer(f"{kind.__name__}.{name}", kind, name)
        return found

    def _add_outer(self, title: str, owner: Any, name: str) -> None:
        value = value_of(owner, name)
        is_code = callable(value) or isinstance(value, (*_GLUON, ModuleType)) or hasattr(type(value), "__get__")
        if isinstance(value, _GLUON):
            self._named.append(value)
        owners = self._outer.get(f"variable {title}", [])
        if not is_code and not any(owner is each for each, _ in owners):
            self._outer[f"variable {title}"] = [*owners, (owner, name)]

    def present_layers(self) -> list[Any]:
        """They may differ from those that it was made with."""
        return layers_of(*self._owners)

    def names_other_parameters(self, own: Iterable[Any]) -> bool:
        """Whether its code or its values lead to any Parameter but these."""
        found = [each for each in [*self._named, *self.save().shared.values()] if isinstance(each, _GLUON)]
        holders = [each.collect_params() if isinstance(each, mx.gluon.Block) else each for each in found]
        lists = [[each] if isinstance(each, mx.gluon.Parameter) else each.values() for each in holders]
        return not set(map(id, itertools.chain(*lists))) <= set(map(id, own))

    def is_log(self, name: str) -> bool:
        """Whether it is a list outside the Block, to which the code does nothing but append."""
        is_list = name in self._outer and isinstance(value_of(*self._outer[name][0]), list)
        return is_list and all(_only_appends(code, re.split("[ .]", name)[-1]) for code in self.code)

    def read(self) -> dict[str, Any]:
        values = {name: value_of(*owners[0]) for name, owners in self._outer.items()}
        for title, owner in self._objects.items():
            values |= {f"{title}.{name}": value for name, value in _own_attributes(owner).items()}
        return values

    def write(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            title, _, attribute = name.partition(".")
            for owner, own_name in (
                [(self._objects[title], attribute)] if title in self._objects else self._outer.get(name, ())
            ):
                _assign(owner, own_name, value)

    def save(self, lacks_values: Callable[[Any], bool] | None = None) -> Saved:
        return save_values(self.read(), lacks_values)

    def restore(self, saved: Saved, names: Collection[str]) -> None:
        self.write({name: saved.value(name) for name in names})

    @contextlib.contextmanager
    def preserved(self, lacks_values: Callable[[Any], bool] | None = None) -> Iterator[Saved]:
        """Undoes what is changed within. It yields the values as they were."""
        with _outer_variables:
            before = self.save()
            try:
                yield before
            finally:
                self.restore(before, self.save(lacks_values).differences(before))

    def export(self, names: Collection[str]) -> bytes:
        """These values, for `take` in another copy."""
        values = self.read()
        return (
            shipping.dumps({name: values.get(name, Absent) for name in sorted(names)}, "the Block's state")
            if names
            else b""
        )

    def take(self, exported: bytes) -> set[str]:
        """Returns the names that were in it."""
        values = pickle.loads(exported) if exported else {}
        self.write(values)
        return set(values)

    def export_variables(self, changed: Collection[str]) -> Variables:
        return Variables(self.export(list(filter(is_outside_the_block, changed))), _THIS_PROCESS)

    def take_variables(self, variables: Variables) -> None:
        """Those that hold arrays follow a worker to its GPU, which is the current context."""
        if variables.process != _THIS_PROCESS:
            self.take(variables.exported)
        if variables.process != _THIS_PROCESS and mx.current_context().device_type != "cpu":
            elsewhere = {name: value for name, value in self.read().items() if names_array_elsewhere(value)}
            self.write(shipping.clone(elsewhere, "a variable", shares_arrays=False))


def _own_attributes(owner: Any) -> dict[str, Any]:
    return gluon_blocks.own_attributes(owner) if isinstance(owner, mx.gluon.Block) else dict(vars(owner))


def _assign(owner: Any, name: str, value: Any) -> None:
    """A list, a dict or a plain object changes in place, since others may refer to it."""
    held = value_of(owner, name)
    is_alike = type(held) is type(value) and held is not value
    if is_alike and isinstance(held, list):
        held[:] = value
    elif is_alike and isinstance(held, dict | set):
        held.clear()
        held.update(value)
    elif is_alike and hasattr(held, "__dict__") and not callable(held) and not isinstance(held, mx.nd.NDArray):
        vars(held).clear()
        vars(held).update(vars(value))
    elif isinstance(owner, CellType | type):
        setattr(owner, name, value)
    elif value is Absent:
        (owner if isinstance(owner, dict) else vars(owner)).pop(name, None)
    else:
        (owner if isinstance(owner, dict) else vars(owner))[name] = value


def own_parameters_of(block: Any, loss: Any) -> dict[str, Any]:
    owners = [each for each in (block, loss) if isinstance(each, mx.gluon.Block)]
    return {name: parameter for owner in owners for name, parameter in owner.collect_params().items()}


def parameters_of(block: Any, loss: Any) -> dict[str, Any]:
    """Their own, and then those of other Blocks that they call."""
    parameters = own_parameters_of(block, loss)
    for layer in layers_of(block, loss):
        parameters |= {name: each for name, each in layer.params.items() if name not in parameters}
    return parameters


def check_distinct_names(block: Any, loss: Any) -> None:
    parameters = parameters_of(block, loss)
    for layer in layers_of(block, loss):
        for name in (name for name, each in layer.params.items() if parameters[name] is not each):
            raise InputError(
                f"the Block and its loss use two parameters that are both named {name!r}. Give one of their Blocks "
                "another prefix."
            )


def forget_graphs(layers: Iterable[Any]) -> None:
    for layer in layers:
        gluon_blocks.forget_graph(layer)


def blank_copy(block: Any, loss: Any, *, keeps_graphs: bool = False) -> tuple[Any, Any, dict[str, Any]]:
    """A copy of both, and their parameters, which have no values. Either may be None.

    A function that names one of their Blocks, as a loss with a penalty on weights does, is copied and names the copy.
    The arrays that they hold or name are on the current context. Unless it `keeps_graphs`,
    hybridized layers trace themselves anew.
    """
    copied = {id(each) for each in (*layers_of(block, loss), *parameters_of(block, loss).values())}

    def names_one(function: FunctionType) -> bool:
        return any(id(each) in copied for each in gluon_objects_in(function, set()))

    def is_copied(function: FunctionType) -> bool:
        return names_one(function) or names_array_elsewhere(function)

    block, loss = shipping.clone((block, loss), "the Block", copies=is_copied, shares_arrays=False)
    parameters = parameters_of(block, loss)
    for parameter in parameters.values():
        gluon_parameters.densify(parameter)
    if not keeps_graphs:
        forget_graphs(layers_of(block, loss))
    return block, loss, parameters
