"""BatchNorm's arithmetic by channel: fused loops on the host, and MXNet's operators on any other device.

Both see an array as a matrix in which each channel is a run of `width` columns. Vectors by channel are float64.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raymx.mxnet_private import arrays
from raymx.wire.jit import kernel

Array = np.ndarray
TILE = 1024  # Columns at a time, so that their sums and factors stay in the cache.


@kernel
def _sums(left: Array, right: Array, centre: Array, width: int, tile: int) -> Array:
    totals = np.zeros((2, len(centre)))
    for first in range(0, left.shape[1], tile):
        size = min(tile, left.shape[1] - first)
        channels = np.arange(first, first + size) // width
        centres = centre[channels]
        plain = np.zeros(size)
        products = np.zeros(size)
        for row in range(len(left)):
            lefts = left[row, first : first + size]
            rights = right[row, first : first + size]
            for at in range(size):
                plain[at] += lefts[at]
                products[at] += lefts[at] * (rights[at] - centres[at])
        for at in range(size):
            totals[0, channels[at]] += plain[at]
            totals[1, channels[at]] += products[at]
    return totals


@kernel
def _combine(out: Array, data: Array, extra: Array, factors: Array, width: int, tile: int) -> None:
    """`factors` has the centre, the scale, the shift and, if there is an `extra`, its scale."""
    spread = np.zeros((4, tile), out.dtype)
    centre = spread[0]
    scale = spread[1]
    shift = spread[2]
    extra_scale = spread[3]
    for first in range(0, data.shape[1], tile):
        size = min(tile, data.shape[1] - first)
        for at in range(size):
            channel = (first + at) // width
            for kind in range(len(factors)):
                spread[kind, at] = factors[kind, channel]
            # This makes up for the rounding of the centre.
            shift[at] = factors[2, channel] + factors[1, channel] * (centre[at] - factors[0, channel])
        for row in range(len(data)):
            values = data[row, first : first + size]
            results = out[row, first : first + size]
            if len(factors) == 3:
                for at in range(size):
                    results[at] = (values[at] - centre[at]) * scale[at] + shift[at]
            else:
                extras = extra[row, first : first + size]
                for at in range(size):
                    results[at] = (values[at] - centre[at]) * scale[at] + shift[at] + extras[at] * extra_scale[at]


class Channels:
    """The channels of NDArrays of one shape and dtype, on any device."""

    def __init__(self, shape: Sequence[int], dtype: Any, axis: int) -> None:
        axis %= len(shape)
        self.number = shape[axis]
        self.count = math.prod(shape) // self.number  # Values in each channel.
        self._width = math.prod(shape[axis + 1 :])
        self._shape = (self.count // self._width, self.number * self._width)
        self._given_dtype = np.dtype(dtype)
        self._dtype = np.promote_types(dtype, np.float32)

    def matrix(self, array: Any) -> Any:
        return array.as_nd_ndarray().reshape(self._shape).astype(self._dtype, copy=False)

    def read(self, vector: Any) -> Array:
        return vector.asnumpy().astype(np.float64)

    def write(self, vector: Any, values: Array, request: str) -> None:
        arrays.write_values(vector, values, request)

    def _row(self, by_channel: Array, like: Any) -> Any:
        return arrays.to_ndarray(by_channel.astype(self._dtype).repeat(self._width)[None], ctx=like.ctx)

    def _by_channel(self, matrix: Any) -> Array:
        return matrix.sum(0).asnumpy().reshape(self.number, self._width).sum(1, np.float64)

    def moments(self, data: Any) -> Array:
        """The sums of the values and of their squares. Those are taken about the mean, which keeps their precision."""
        centre = (self._by_channel(data) / self.count).astype(self._dtype).astype(np.float64)
        centred = data - self._row(centre, data)
        return np.array([self.count * centre, self._by_channel(centred * centred) + self.count * centre**2])

    def sums(self, gradient: Any, data: Any, centre: Array) -> Array:
        """Those of `gradient`, and of `gradient * (data - centre)`."""
        return np.array([self._by_channel(gradient), self._by_channel(gradient * (data - self._row(centre, data)))])

    def combine(self, out: Any, request: str, data: Any, extra: Any, factors: Array, *, relu: bool = False) -> None:
        """Writes `(data - centre) * scale + shift`, plus `extra * its scale` if `factors` has that fourth row."""
        centre, scale, shift, *extra_scale = factors
        shift = shift + scale * (centre.astype(self._dtype) - centre)
        values = (data - self._row(centre, data)) * self._row(scale, data) + self._row(shift, data)
        if extra_scale:
            values = values + extra * self._row(extra_scale[0], data)
        arrays.write_values(out, values.clip(0, math.inf) if relu else values, request)


class HostChannels(Channels):
    """Channels in the host's memory, for use within a CustomOp. MXNet's broadcasts and sums are slow there."""

    def matrix(self, array: Any) -> Array:
        return arrays.memory_as(array, self._shape, self._given_dtype).astype(self._dtype, copy=False)

    def read(self, vector: Any) -> Array:
        return arrays.memory_as(vector, (self.number,), self._dtype).astype(np.float64)

    def write(self, vector: Any, values: Array, request: str) -> None:
        if request != "null":
            target = arrays.memory_as(vector, (self.number,), self._dtype)
            target[:] = target + values if request == "add" else values

    def moments(self, data: Array) -> Array:
        return self.sums(data, data, np.zeros(self.number))

    def sums(self, gradient: Array, data: Array, centre: Array) -> Array:
        return _sums(gradient, data, centre, self._width, TILE)

    def combine(self, out: Any, request: str, data: Array, extra: Array, factors: Array, *, relu: bool = False) -> None:
        if request == "null":
            return
        is_direct = request != "add" and self._given_dtype == self._dtype
        values = self.matrix(out) if is_direct else np.empty_like(data)
        _combine(values, data, extra, factors, self._width, TILE)
        if relu:
            np.maximum(values, 0, out=values)
        if not is_direct:
            arrays.write_values(out, values, request)
