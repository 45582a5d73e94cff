"""A network's tensors in one flat buffer, and the pieces in which they travel and are added up."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property

import numpy as np

from raymx.protocol.one_device import Piece

Form = tuple[tuple[int, ...], str]  # A shape and a dtype.
PIECE_BYTES = 1 << 20  # A home passes one on while the next is on its way.
_ALIGN = 64
_MOST_THREADS = 8


class FlatLayout:
    """Where each tensor lies in a flat buffer of weights or gradients."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self.forms = tuple(forms)
        self.spans: list[range] = []  # By tensor, its bytes.
        self.nbytes = 0
        for shape, dtype in forms:
            self.spans.append(range(self.nbytes, self.nbytes + math.prod(shape) * np.dtype(dtype).itemsize))
            self.nbytes = -(-self.spans[-1].stop // _ALIGN) * _ALIGN

    @cached_property
    def pieces(self) -> list[list[Piece]]:
        """By tensor."""
        return [
            [Piece(tensor, start, min(span.stop, start + PIECE_BYTES), dtype) for start in span[::PIECE_BYTES]]
            for tensor, (span, (_, dtype)) in enumerate(zip(self.spans, self.forms))
        ]

    def tensor_in(self, buffer: np.ndarray, tensor: int) -> np.ndarray:
        shape, dtype = self.forms[tensor]
        return buffer[self.spans[tensor].start : self.spans[tensor].stop].view(dtype).reshape(shape)


def piece_in(buffer: np.ndarray, piece: Piece) -> np.ndarray:
    return buffer[piece.start : piece.stop].view(piece.dtype)


def in_messages(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Small pieces travel together."""
    messages: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if room <= 0:
            messages.append([])
            room = PIECE_BYTES
        messages[-1].append(piece)
        room -= piece.stop - piece.start
    return messages


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """A forked child needs its own."""
    return ThreadPoolExecutor(_MOST_THREADS, "raymx-pieces")


def for_each(pieces: Sequence[Piece], action: Callable[[Piece], None]) -> None:
    """Large pieces are dealt to several threads: the workers wait meanwhile, so their cores are free."""

    def run(own: Iterable[Piece]) -> None:
        for piece in own:
            action(piece)

    large = [each for each in pieces if each.stop - each.start == PIECE_BYTES]
    threads = max(1, min(len(large) // 2, len(os.sched_getaffinity(0)), _MOST_THREADS))
    others = [_pool(os.getpid()).submit(run, large[at::threads]) for at in range(1, threads)]
    try:
        run(large[::threads])
        run(each for each in pieces if each.stop - each.start < PIECE_BYTES)
    finally:
        for other in others:
            other.result()


def add_up(terms: Sequence[np.ndarray], out: np.ndarray | None = None) -> np.ndarray:
    """From the last to the first, so the sum of the later ones may stand in for them, and no bit changes."""
    total = terms[-1]
    if out is not None and len(terms) == 1:
        np.copyto(out, total)
    with np.errstate(over="ignore", invalid="ignore"):  # That is for the script to notice, as loss scaling does.
        for term in terms[-2::-1]:
            out = np.add(term, total, out=out)
            total = out
    return total
