"""Getting objects, and the user's code behind them, to another process."""

import io
import pickle
import weakref
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

from raymx.errors import InputError
from raymx.shipping import sources

reducers: dict[type, Callable[[Any], Any]] = {}  # For types that pickle badly or not at all.
_copied_functions = weakref.WeakSet[FunctionType]()


class _Packer(cloudpickle.Pickler):
    """cloudpickle's pickler, with raymx's reducers."""

    dispatch_table = ChainMap(reducers, cloudpickle.Pickler.dispatch_table)


@dataclass(frozen=True)
class Pickled:
    """A pickled object. Its arrays stay apart, so that Ray's object store shares them within a node."""

    head: np.ndarray
    buffers: list[np.ndarray]
    sources: sources.Sources

    def open(self, *, as_shipped: bool = False, before_import: Callable[[str], None] = lambda module: None) -> Any:
        """With `as_shipped`, the sources that came along go before this machine's files of the same modules."""

        class Unpacker(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                before_import(module)
                return super().find_class(module, name)

        sources.offer(self.sources)
        if as_shipped:
            sources.impose(self.sources)
        return Unpacker(io.BytesIO(self.head.data), buffers=[buffer.data for buffer in self.buffers]).load()


def pack(value: Any, what: str, *, is_stored: bool = False) -> Pickled:
    """One that `is_stored` may be passed on to others, so it holds only the sources that its value needs."""
    modules: set[str] = set()

    class NotingPacker(_Packer):
        def reducer_override(self, thing: Any) -> Any:
            modules.update(sources.imports_in(thing) if isinstance(thing, CodeType) else [sources.module_of(thing)])
            return super().reducer_override(thing)

    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _dump((NotingPacker if is_stored else _Packer)(file, protocol=5, buffer_callback=buffers.append), value, what)
    texts = sources.of_user_modules()
    return Pickled(
        np.frombuffer(file.getbuffer(), np.uint8),
        [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers],
        sources.needed_for(modules, texts) if is_stored else texts,
    )


def can_pack(value: Any) -> bool:
    try:
        _dump(_Packer(io.BytesIO(), protocol=5), value, "it")
    except InputError:
        return False
    return True


def dumps(value: Any, what: str) -> bytes:
    """For a process that has the user's code already."""
    file = io.BytesIO()
    _dump(_Packer(file, protocol=4), value, what)
    return file.getvalue()


def clone(
    value: Any,
    what: str = "an object",
    *,
    copies: Callable[[FunctionType], bool] = lambda function: False,
    shares_arrays: bool = True,
) -> Any:
    """What `pack(value).open()` would give elsewhere, except that code and NumPy's arrays are shared with the original.

    The functions that it `copies` get copies of their globals and of the other variables that they use. Such
    a copy belongs to the objects that were copied with it, so a clone of the clone copies it again.
    """
    shared: list[Any] = []

    def is_copied(function: FunctionType) -> bool:
        return function in _copied_functions or copies(function)

    class Packer(_Packer):
        def persistent_id(self, thing: Any) -> int | None:
            if isinstance(thing, type) or (isinstance(thing, FunctionType) and not is_copied(thing)):
                shared.append(thing)
                return len(shared) - 1
            return None

        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, FunctionType):  # Even one that could be imported.
                make, arguments, *rest = self._dynamic_function_reduce(thing)
                return _copy_function, (make, arguments), *rest
            return super().reducer_override(thing)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    file = io.BytesIO()
    buffers = list[pickle.PickleBuffer]()
    _dump(Packer(file, protocol=5, buffer_callback=buffers.append) if shares_arrays else Packer(file, 4), value, what)
    file.seek(0)
    return Unpacker(file, buffers=buffers).load()


def _copy_function(make: Callable[..., FunctionType], arguments: tuple[Any, ...]) -> FunctionType:
    function = make(*arguments)
    _copied_functions.add(function)
    return function


def duplicate(value: Any) -> Any:
    """A deep copy that shares with the original what cannot be copied, such as locks and open files."""
    shared: list[Any] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if _is_copyable(thing):
                return None
            shared.append(thing)
            return len(shared) - 1

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    file = io.BytesIO()
    Packer(file, protocol=4).dump(value)
    file.seek(0)
    return Unpacker(file).load()


def _is_copyable(thing: Any) -> bool:
    if thing is None or type(thing) in (bool, int, float, str, bytes, tuple, list, dict, set):
        return True
    if isinstance(thing, type | FunctionType):
        return False
    try:
        thing.__reduce_ex__(4)
    except Exception:
        return False
    return True


def _dump(packer: pickle.Pickler, value: Any, what: str) -> None:
    try:
        packer.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{what} cannot be sent to the workers, because it does not pickle: {error}. "
            "Open files, locks and bound Modules where they are used, instead of holding on to them."
        ) from error
