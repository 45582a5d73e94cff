"""Objects that keep their state in C, and so not in attributes. Each is saved as values that a snapshot can hold."""

import array
import io
import sys
import types
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class _Codec(NamedTuple):
    """How objects of one kind are saved and made again."""

    matches: Callable[[Any], bool]
    state_of: Callable[[Any], Any]
    make: Callable[[Any], Any]  # From a state.
    assign: Callable[[Any, Any], None]  # Gives the first the value of the second.


def _assign_items(target: Any, value: Any) -> None:
    target[:] = value


def _assign_array(target: np.ndarray, value: np.ndarray) -> None:
    target[...] = value


def _assign_stream(target: Any, value: Any) -> None:
    target.seek(0)
    target.truncate()
    target.write(value.getvalue())
    target.seek(value.tell())


def _make_stream(state: tuple[Any, int]) -> Any:
    stream = io.StringIO(state[0], newline="") if isinstance(state[0], str) else io.BytesIO(state[0])
    stream.seek(state[1])
    return stream


def _make_objects(state: tuple[tuple[int, ...], list[Any]]) -> np.ndarray:
    return np.fromiter(state[1], object, len(state[1])).reshape(state[0])


def _is_of_pandas(thing: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (type(thing) in (pandas.DataFrame, pandas.Series) or isinstance(thing, pandas.Index))


def _state_of_pandas(thing: Any) -> tuple[str, Any, list[Any], bytes]:
    """Raises ValueError if Arrow would not give it back as it is."""
    pyarrow = import_module("pyarrow")
    kind = "Index" if not hasattr(thing, "iloc") else type(thing).__name__
    frame = thing if kind == "DataFrame" else thing.to_frame() if kind == "Series" else thing.to_frame()[[]]
    table = pyarrow.Table.from_pandas(frame.set_axis(list(map(str, range(frame.shape[1]))), axis=1))
    stream = io.BytesIO()
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    has_objects = [at for at, dtype in enumerate(frame.dtypes) if dtype == np.dtype(object)]
    state = (kind, thing.name if kind == "Series" else frame.columns.tolist(), has_objects, stream.getvalue())
    if not _make_pandas(state).equals(thing):
        raise ValueError("it does not fit in an Arrow table")
    return state


def _make_pandas(state: tuple[str, Any, list[int], bytes]) -> Any:
    kind, names, has_objects, data = state
    frame = import_module("pyarrow").ipc.open_stream(data).read_pandas().copy()
    frame = frame.astype({str(at): object for at in has_objects})
    if kind == "DataFrame":
        return frame.set_axis(import_module("pandas").Index(names), axis=1)
    return frame["0"].rename(names) if kind == "Series" else frame.index


_CODECS = {
    "bytearray": _Codec(lambda thing: type(thing) is bytearray, bytes, bytearray, _assign_items),
    "array": _Codec(
        lambda thing: type(thing) is array.array,
        lambda thing: (thing.typecode, thing.tobytes()),
        lambda state: array.array(*state),
        _assign_items,
    ),
    "stream": _Codec(
        lambda thing: type(thing) in (io.StringIO, io.BytesIO) and not thing.closed,
        lambda thing: (thing.getvalue(), thing.tell()),
        _make_stream,
        _assign_stream,
    ),
    "objects": _Codec(
        lambda thing: type(thing) is np.ndarray and thing.dtype == object,
        lambda thing: (thing.shape, list(thing.flat)),
        _make_objects,
        _assign_array,
    ),
    "masked": _Codec(
        lambda thing: type(thing) is np.ma.MaskedArray,
        lambda thing: (np.asarray(thing), np.ma.getmaskarray(thing)),
        lambda state: np.ma.MaskedArray(*state),
        _assign_array,
    ),
    "matrix": _Codec(lambda thing: type(thing) is np.matrix, np.asarray, np.asmatrix, _assign_array),
    "pandas": _Codec(_is_of_pandas, _state_of_pandas, _make_pandas, lambda target, value: target.__init__(value)),
}


def is_native(kind: type) -> bool:
    """Whether one of its bases is written in C."""
    makers = [vars(each).get("__new__") for each in kind.__mro__[:-1]]
    is_static = any(not each.__flags__ & (1 << 9) for each in kind.__mro__[:-1])  # Py_TPFLAGS_HEAPTYPE.
    return is_static or any(isinstance(each, types.BuiltinFunctionType) for each in makers)


def tag_of(thing: Any) -> str | None:
    return next((tag for tag, codec in _CODECS.items() if codec.matches(thing)), None)


def state_of(tag: str, thing: Any) -> Any:
    return _CODECS[tag].state_of(thing)


def make(tag: str, state: Any) -> Any:
    return _CODECS[tag].make(state)


def assign(tag: str, target: Any, value: Any) -> None:
    _CODECS[tag].assign(target, value)
