"""MXNet's NumPy mode. `npx.set_np()` holds for the calling thread only, so a network carries its mode with it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mxnet as mx


@dataclass(frozen=True)
class NumpyMode:
    """The two switches that `npx.set_np()` sets."""

    shapes: bool = False  # Scalars and empty arrays exist, and .params files have version 3.
    arrays: bool = False  # Gluon works on mx.np arrays.

    @classmethod
    def current(cls) -> "NumpyMode":
        return cls(mx.is_np_shape(), mx.util.is_np_array())

    def active(self) -> contextlib.AbstractContextManager[None]:
        is_active = self.shapes == mx.is_np_shape() and self.arrays == mx.util.is_np_array()
        return contextlib.nullcontext() if is_active else self._switched()

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        # MXNet refuses to turn shapes off while arrays are on.
        with mx.util.np_array(False), mx.np_shape(self.shapes), mx.util.np_array(self.arrays):
            yield

    def convert(self, value: Any) -> Any:
        """An NDArray or a Symbol as the kind that Gluon takes in this mode. It shares its memory."""
        return value.as_np_ndarray() if self.arrays else value


def with_numpy_shapes() -> contextlib.AbstractContextManager[None]:
    """For raymx's own use. MXNet would announce it on the root logger, after which `basicConfig` does nothing."""
    vars(mx.util)["_set_np_shape_logged"] = True
    return mx.np_shape(True)
