"""Reading an operator's attributes."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

from raymx.network.operators import setting

KERNEL = (3,) * 20


def test_threads_may_read_attributes_at_once():
    """A collection within Python's parser lets another thread in."""

    def let_others_in(phase, info):
        time.sleep(1e-5)

    def read_one():
        time.sleep(1e-4)
        return setting({"kernel": str(KERNEL)}, "kernel")

    def read(depth):
        return read(depth - 1) if depth else [read_one() for _ in range(200)]

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_others_in)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(read, [0, 3])) == [[KERNEL] * 200] * 2
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_others_in)
