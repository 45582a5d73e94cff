"""Fewer bytes on the wire: half precision, and MXNet's two-bit scheme."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from raymx.settings import two_bit_threshold
from raymx.wire.jit import instruction, kernel

Array = np.ndarray


@instruction
def _half_bits(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


@instruction
def _half_value(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


@kernel
def _narrow(values: Array, scale: float, out: Array) -> None:
    for at in range(len(values)):
        out[at] = _half_bits(np.float32(values[at] * scale))


@kernel
def _widen(bits: Array, scale: float, out: Array) -> None:
    for at in range(len(bits)):
        out[at] = _half_value(bits[at]) * scale


@kernel
def _quantize(values: Array, residual: Array, threshold: float) -> None:
    zero = threshold - threshold
    for at in range(len(values)):
        total = residual[at] + values[at]
        sent = threshold if total >= threshold else -threshold if total <= -threshold else zero
        finite = total - total == zero
        values[at] = sent if finite else total - total  # NaN, so that the step is skipped.
        residual[at] = total - sent if finite else residual[at]


@kernel
def _code(value: float) -> int:
    return np.uint8(np.uint8(not value <= 0) | np.uint8(not value >= 0) << 1)  # type: ignore[return-value]


@kernel
def _pack(values: Array, out: Array) -> None:
    whole = len(values) // 4
    for at in range(whole):
        low = _code(values[4 * at]) | _code(values[4 * at + 1]) << 2
        out[at] = low | _code(values[4 * at + 2]) << 4 | _code(values[4 * at + 3]) << 6
    for at in range(4 * whole, len(values)):
        out[whole] |= _code(values[at]) << 2 * (at - 4 * whole)


class Half:
    """float16, scaled by a power of two so that the largest value neither overflows nor wastes the range."""

    parts = 2  # Arrays on the wire for each one encoded.
    quantizes = False

    def encode(self, values: Array) -> list[Array]:
        largest = max(float(values.max()), -float(values.min())) if len(values) else 0.0
        exponent = 15 - math.frexp(largest)[1] if 0 < largest < math.inf else 0
        scale = np.float32(2.0 ** max(-100, min(100, exponent)))
        bits = np.empty(len(values), np.uint16)
        _narrow(values, scale, bits)
        return [bits, np.array([1 / scale], np.float32)]

    def decode(self, arrays: Sequence[Array], out: Array) -> None:
        _widen(arrays[0], arrays[1][0], out)


class TwoBit:
    """MXNet's two-bit compression.

    Each value is sent as +threshold, -threshold or 0, and the rest is kept for later steps.
    """

    parts = 1
    quantizes = True  # On each worker. A sum of such values no longer fits two bits, so they travel one by one.

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        codes = np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3
        self._table = np.array([0, threshold, -threshold, np.nan], np.float32)[codes]

    def quantize(self, values: Array, residual: Array) -> None:
        _quantize(values, residual, values.dtype.type(self.threshold))

    def encode(self, values: Array) -> list[Array]:
        packed = np.zeros(-(-len(values) // 4), np.uint8)
        _pack(values, packed)
        return [packed]

    def decode(self, arrays: Sequence[Array], out: Array) -> None:
        out[:] = self._table.take(arrays[0], axis=0).reshape(-1)[: len(out)]


def codec_for(compression: Any) -> Half | TwoBit:
    threshold = two_bit_threshold(compression)
    return Half() if threshold is None else TwoBit(threshold)
