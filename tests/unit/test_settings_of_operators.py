"""Reading an operator's attributes."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

from raymx.network.operators import setting

KERNELS = [(size,) * 20 for size in range(400)]  # Each differs, so that each is parsed.


def test_threads_may_read_attributes_at_once():
    """A collection within Python's parser lets another thread in."""

    def let_others_in(phase, info):
        time.sleep(1e-5)

    def read_one(kernel):
        time.sleep(1e-4)
        return setting({"kernel": str(kernel)}, "kernel")

    def read(depth, kernels):
        return read(depth - 1, kernels) if depth else [read_one(each) for each in kernels]

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_others_in)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(2) as pool:
            halves = [KERNELS[:200], KERNELS[200:]]
            assert list(pool.map(read, [0, 3], halves)) == halves
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_others_in)
