"""Fused kernels behind the signatures of MXNet's update operators, for scripts that update their own weights.

MXNet's loops are not vectorised. Unlike them, these run on the caller's thread.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.mxnet_private.arrays import memory_of, wait_to_write

LEAST_VALUES = 1 << 18  # A smaller tensor is not worth the wait for its gradient.


def adam_update(weight: Any, grad: Any, mean: Any, var: Any, *, out: Any, **settings: Any) -> Any:
    arrays = (weight, grad, mean, var)
    if not _suits_a_kernel(arrays, out):
        return mx.nd.adam_update(*arrays, out=out, **settings)
    numbers = [settings["lr"], settings["wd"], settings["rescale_grad"], _clip_of(settings)]
    _run("adam", arrays, [*numbers, settings["beta1"], settings["beta2"], settings["epsilon"], 1])
    return out


def multi_sgd_mom_update(
    *arrays: Any, out: Sequence[Any], num_weights: int, lrs: Sequence[float], wds: Sequence[float], **settings: Any
) -> Any:
    """`arrays` holds a weight, its gradient and its momentum, and then those of the next weight."""
    triples = [arrays[3 * at : 3 * at + 3] for at in range(num_weights)]
    fused = [at for at in range(num_weights) if _suits_a_kernel(triples[at], out[at])]
    if others := [at for at in range(num_weights) if at not in fused]:
        mx.nd.multi_sgd_mom_update(
            *itertools.chain.from_iterable(triples[at] for at in others),
            out=[out[at] for at in others],
            num_weights=len(others),
            lrs=[lrs[at] for at in others],
            wds=[wds[at] for at in others],
            **settings,
        )
    for at in fused:
        numbers = [lrs[at], wds[at], settings["rescale_grad"], _clip_of(settings), settings["momentum"]]
        _run("sgd_momentum", triples[at], numbers)
    return out


def _suits_a_kernel(arrays: Sequence[Any], out: Any) -> bool:
    return out is arrays[0] and out.size >= LEAST_VALUES and all(map(_is_plain, arrays))


def _is_plain(array: Any) -> bool:
    return array.stype == "default" and array.dtype == np.float32 and array.ctx.device_type == "cpu"


def _clip_of(settings: Mapping[str, Any]) -> float:
    clip = settings.get("clip_gradient", -1)
    return clip if clip >= 0 else math.inf


def _run(kernel: str, arrays: Sequence[Any], numbers: Sequence[float]) -> None:
    weight, _, *states = arrays
    for array in (weight, *states):
        wait_to_write(array)
    from raymx.optim import kernels  # Numba takes half a second.

    getattr(kernels, kernel)(*map(memory_of, arrays), *np.array([*numbers, kernels.TINY], np.float32))
