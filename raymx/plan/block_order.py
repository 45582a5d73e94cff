"""Which rows of a stream of blocks make up each batch. It follows from the seed and the sizes that it is given."""

from collections.abc import Iterable, Iterator

import numpy as np

SHUFFLED_BATCHES = 16


def batches_in_order(sizes: Iterable[int], batch_size: int) -> Iterator[np.ndarray]:
    """Each batch's rows, as positions in the stream."""
    start = 0
    total = 0
    for size in sizes:
        total += size
        while total - start >= batch_size:
            yield np.arange(start, start + batch_size)
            start += batch_size
    if start < total:
        yield np.arange(start, total)


def evenly(sizes: Iterable[int], size: int) -> Iterator[int]:
    """The same rows in pieces of one size. Ray Data cuts its blocks by the cluster's CPUs, which must not matter."""
    for piece in batches_in_order(sizes, size):
        yield len(piece)


def shuffled_batches(sizes: Iterable[int], batch_size: int, seed: int) -> Iterator[np.ndarray]:
    """The order that Ray Data gives with a local shuffle buffer of SHUFFLED_BATCHES, on which checkpoints rely."""
    generator = np.random.default_rng(seed)
    least_shuffled = SHUFFLED_BATCHES * batch_size // 2
    enough = SHUFFLED_BATCHES * batch_size * 3 // 2 + batch_size
    blocks = iter(sizes)
    shuffled = np.arange(0)
    start = 0  # From here to `total`, rows have come and are not shuffled in yet.
    total = 0
    is_over = False
    while not is_over or len(shuffled) or start < total:
        if not is_over and len(shuffled) < least_shuffled and len(shuffled) + total - start < enough:
            size = next(blocks, None)
            is_over = size is None
            total += size or 0
            continue
        if start < total and (is_over or len(shuffled) <= least_shuffled):
            rows = np.concatenate([np.arange(start, total), shuffled])
            shuffled = rows[generator.permutation(len(rows))]
            start = total
        yield shuffled[:batch_size]
        shuffled = shuffled[batch_size:]
