"""Fused loops over a shard. Each block of gradients is summed while it is in the cache, and used at once.

A row of `blocks` is (piece, start in the gradient, start in the weights, length). The arithmetic is MXNet 1.9.1's.
"""

from typing import Any

import numpy as np
from numba import carray, types

from raymx.optim.spec import ADAGRAD, ADAM, ADD_CHANGE, IDLE, NAG, REPLACE, RMSPROP, SGD, SGD_MOMENTUM
from raymx.plan.gradients import ADD
from raymx.wire.jit import instruction, kernel

Array = np.ndarray
TINY = 1e-35  # See `_flushed`.
_LANES = 16


@instruction
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@kernel
def _summed(terms: Array, program: Array, start: int, length: int, scratch: Array, stack: Array) -> Array:
    """One block of the sum. `terms` are the addresses of the gradients, which a tuple would compile anew for."""
    depth = 0
    for step in program:
        if step == ADD:
            depth -= 1
            left = carray(_pointer(stack[depth - 1]), length, scratch.dtype)
            right = carray(_pointer(stack[depth]), length, scratch.dtype)
            # Two rows for each level, used in turn: a loop whose output is also its input is not vectorised.
            out = scratch[2 * depth - 1 if stack[depth - 1] == scratch[2 * depth - 2].ctypes.data else 2 * depth - 2]
            for at in range(length):
                out[at] = left[at] + right[at]
            stack[depth - 1] = out.ctypes.data
        else:
            stack[depth] = terms[step] + start * scratch.itemsize
            depth += 1
    return carray(_pointer(stack[0]), length, scratch.dtype)


@kernel
def add_up(blocks: Array, terms: Array, program: Array, scratch: Array, out: Array) -> None:
    stack = np.empty(len(scratch), np.int64)
    for row in range(len(blocks)):
        start = blocks[row, 1]
        length = blocks[row, 3]
        gradient = _summed(terms, program, start, length, scratch, stack)
        target = out[start : start + length]
        for at in range(length):
            target[at] = gradient[at]


@kernel
def _is_finite(values: Array, largest: float) -> bool:
    finite = True
    for at in range(len(values)):
        finite &= abs(values[at]) <= largest
    return finite


@kernel
def inspect(blocks: Array, terms: Array, program: Array, scratch: Array, measure: bool, norms: Array) -> None:
    """Each block's squared norm; without `measure`, just 0 for a finite block and infinity for any other."""
    stack = np.empty(len(scratch), np.int64)
    lanes = np.empty(_LANES)
    largest = np.finfo(scratch.dtype).max
    for row in range(len(blocks)):
        length = blocks[row, 3]
        gradient = _summed(terms, program, blocks[row, 1], length, scratch, stack)
        if measure:
            lanes[:] = 0.0
            for first in range(0, length, _LANES):
                for lane in range(min(_LANES, length - first)):
                    value = np.float64(gradient[first + lane])
                    lanes[lane] += value * value
            norms[row] = lanes.sum()
        else:
            norms[row] = 0.0 if _is_finite(gradient, largest) else np.inf


@kernel
def _clipped(value: float, limit: float) -> float:
    return limit if value > limit else -limit if value < -limit else value


@kernel
def _flushed(value: float, tiny: float) -> float:
    """The state of a dead unit decays into subnormal numbers, which are a hundred times slower."""
    return value - value if abs(value) < tiny else value


@kernel
def sgd_momentum(
    w: Array, g: Array, m: Array, lr: float, wd: float, scale: float, clip: float, decay: float, tiny: float
) -> None:
    for at in range(len(w)):
        moment = _flushed(decay * m[at] - lr * wd * w[at] - lr * _clipped(scale * g[at], clip), tiny)
        m[at] = moment
        w[at] += moment


@kernel
def adam(
    w: Array,
    g: Array,
    m: Array,
    v: Array,
    lr: float,
    wd: float,
    scale: float,
    clip: float,
    decay: float,
    decay2: float,
    epsilon: float,
    one: float,
    tiny: float,
) -> None:
    """The numbers have the arrays' dtype, so that nothing is widened."""
    for at in range(len(w)):
        step = _clipped(scale * g[at] + wd * w[at], clip)
        mean = _flushed(decay * m[at] + (one - decay) * step, tiny)
        square = _flushed(decay2 * v[at] + (one - decay2) * step * step, tiny)
        m[at] = mean
        v[at] = square
        w[at] -= lr * mean / (np.sqrt(square) + epsilon)


@kernel
def update(
    blocks: Array,
    terms: Array,
    program: Array,
    scratch: Array,
    codes: Array,
    rates: Array,
    constants: Array,
    weights: Array,
    states: Array,
) -> None:
    """`codes` and `rates` (learning rate, weight decay) are by piece; `states` lie as the gradient does."""
    stack = np.empty(len(scratch), np.int64)
    scale = constants[0]
    clip = constants[1]
    decay = constants[2]
    decay2 = constants[3]
    epsilon = constants[4]
    clip_weights = constants[5]
    one = constants[6]
    tiny = constants[7]
    for row in range(len(blocks)):
        piece = blocks[row, 0]
        start = blocks[row, 1]
        length = blocks[row, 3]
        code = codes[piece]
        lr = rates[piece, 0]
        wd = rates[piece, 1]
        if code == IDLE:
            continue
        g = _summed(terms, program, start, length, scratch, stack)
        w = weights[blocks[row, 2] : blocks[row, 2] + length]
        if code == ADD_CHANGE:
            for at in range(length):
                w[at] += g[at]
            continue
        if code == REPLACE:
            for at in range(length):
                w[at] = g[at]
            continue
        if code == SGD:
            for at in range(length):
                w[at] = (one - lr * wd) * w[at] - lr * _clipped(scale * g[at], clip)
            continue
        m = states[0][start : start + length]
        v = states[-1][start : start + length]
        if code == SGD_MOMENTUM:
            sgd_momentum(w, g, m, lr, wd, scale, clip, decay, tiny)
        elif code == NAG:
            for at in range(length):
                step = _clipped(scale * g[at], clip)
                moment = decay * m[at]
                new = w[at] - moment + (decay + one) * (moment - lr * (step + wd * w[at]))
                w[at] = new
                m[at] = _flushed(moment - lr * (step + wd * new), tiny)  # MXNet decays the new weight here.
        elif code == ADAM:
            adam(w, g, m, v, lr, wd, scale, clip, decay, decay2, epsilon, one, tiny)
        elif code == ADAGRAD:
            for at in range(length):
                step = _clipped(scale * g[at], clip)
                square = m[at] + step * step
                m[at] = square
                w[at] -= lr * (step / np.sqrt(square + epsilon) + wd * w[at])
        elif code == RMSPROP:
            for at in range(length):
                step = _clipped(scale * g[at] + wd * w[at], clip)
                square = _flushed((one - decay) * step * step + decay * m[at], tiny)
                m[at] = square
                w[at] = _clipped(w[at] - lr * (step / np.sqrt(square + epsilon)), clip_weights)
