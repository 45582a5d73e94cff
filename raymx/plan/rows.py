"""Which rows and random numbers a step uses. All of it follows from the seed."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

SHUFFLED_BATCHES = 16


def derive_seed(seed: int, *purpose: object) -> int:
    """A 31-bit seed of its own for each purpose, such as ("slice", step, index)."""
    digest = hashlib.blake2b(" ".join(map(str, (seed, *purpose))).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def row_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    """The order of one pass over the data."""
    # RandomState's stream is frozen, so a run resumed under another NumPy has the same order.
    return np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(rows)


def batches_per_pass(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def batch_span(rows: int, batch_size: int, number: int) -> tuple[int, int, int]:
    """(pass, start, stop) of the batch with this number, counted on through the passes."""
    data_pass, place = divmod(number, batches_per_pass(rows, batch_size))
    return data_pass, place * batch_size, min(rows, (place + 1) * batch_size)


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
