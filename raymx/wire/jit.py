"""How kernels are compiled: once for each machine, without the GIL, and never with `fastmath`.

`fastmath` lets a loop's vector body and its scalar tail round differently, so the bits would depend on the sharding.
"""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending


def instruction(function: Callable[..., Any]) -> Any:
    """For what Numba has no words for: `function` gives a signature, and writes the LLVM for it."""
    return numba.extending.intrinsic(function)


def kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return numba.njit(function, nogil=True, error_model="numpy")
