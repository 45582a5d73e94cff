"""Values that never change, as something that JSON can hold. A string is stored without the keys that are in it."""

import datetime
import decimal
import fractions
import pathlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr


class _Codec(NamedTuple):
    """How values of one type are written and read."""

    kind: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _index(value: Any) -> int | None:
    return None if value is None else int(value)


_CODECS = {
    "numpy": _Codec(
        np.generic,
        lambda value: [dtype_to_descr(value.dtype), value.tobytes().hex()],
        lambda body: np.ndarray((), descr_to_dtype(body[0]), bytes.fromhex(body[1]).ljust(4, b"\0"))[()],
    ),
    "dtype": _Codec(np.dtype, dtype_to_descr, descr_to_dtype),
    "context": _Codec(mx.Context, lambda ctx: [ctx.device_type, ctx.device_id], lambda body: mx.Context(*body)),
    "range": _Codec(range, lambda value: [value.start, value.stop, value.step], lambda body: range(*body)),
    "complex": _Codec(complex, str, complex),
    "decimal": _Codec(decimal.Decimal, str, decimal.Decimal),
    "fraction": _Codec(fractions.Fraction, str, fractions.Fraction),
    "slice": _Codec(
        slice, lambda value: [_index(each) for each in (value.start, value.stop, value.step)], lambda body: slice(*body)
    ),
    "pattern": _Codec(re.Pattern, lambda value: [value.pattern, value.flags], lambda body: re.compile(*body)),
    "datetime": _Codec(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": _Codec(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _Codec(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": _Codec(
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda body: datetime.timedelta(*body),
    ),
}
_KINDS = tuple(codec.kind for codec in _CODECS.values())


def is_value(thing: Any) -> bool:
    """A path is one too, though it is saved as a text is."""
    is_of_bytes = type(thing) is re.Pattern and isinstance(thing.pattern, bytes)
    return issubclass(type(thing), (*_KINDS, pathlib.PurePath)) and not is_of_bytes


def encode(value: Any) -> dict[str, Any]:
    return next({tag: codec.encode(value)} for tag, codec in _CODECS.items() if isinstance(value, codec.kind))


def decode(tag: str, body: Any) -> Any:
    return _CODECS[tag].decode(body)


def _as_it_is(text: str) -> str:
    return text


@dataclass(frozen=True)
class Texts:
    """Takes the keys and the local paths out of strings, and puts them back."""

    secrets: Mapping[str, str] = field(default_factory=dict)  # By where they come from.
    to_launcher: Callable[[str], str] = _as_it_is  # Like the next, for paths.
    to_here: Callable[[str], str] = _as_it_is

    def form(self, text: str) -> Any:
        """The text, or `{"joined": parts}`, in which every second part says where a secret comes from."""
        text = self.to_launcher(text)
        found = {secret: source for source, secret in self.secrets.items() if secret in text}
        if not found:
            return text
        parts = re.split(f"({'|'.join(map(re.escape, sorted(found, key=len, reverse=True)))})", text)
        return {"joined": [found[part] if at % 2 else part for at, part in enumerate(parts)]}

    def join(self, parts: list[str]) -> str | None:
        """None if this process lacks one of the secrets."""
        if not self.secrets.keys() >= set(parts[1::2]):
            return None
        return self.to_here("".join(self.secrets[part] if at % 2 else part for at, part in enumerate(parts)))
