"""A `ray.data.Dataset`. The driver handles only the references of its blocks, and the numbers of their rows."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymx.batch import Batch, Input, Signature, check_arrays
from raymx.data.arrays import common_rows, name_inputs, numeric
from raymx.data.source import Schema
from raymx.data.streams import Stream
from raymx.errors import InputError, listing
from raymx.plan.rows import SHUFFLED_BATCHES, batches_in_order, derive_seed, evenly, shuffled_batches

Columns = dict[str, np.ndarray]
_SHUFFLED_BYTES = 16 << 20  # Rows are shuffled in pieces of so much, or of SHUFFLED_BATCHES if that is more.
_EVEN_PIECES = "even pieces"


def is_ray_dataset(value: Any) -> bool:
    return type(value).__module__.startswith("ray.data") and hasattr(value, "iter_batches")


def _blocks() -> Any:
    from raymx import blocks  # It imports Ray Data, which is an extra.

    return blocks


@dataclass(frozen=True)
class ColumnReader:
    """Turns a Ray Dataset's columns into a network's inputs.

    Columns named as the inputs are those inputs. Otherwise "label" is the label, and the rest are features.
    """

    signature: Signature
    columns: Sequence[str] = ()  # As the first block has them. Another's may come in another order.
    inputs: Sequence[Input] = ()  # To check the values against.

    @property
    def label_columns(self) -> list[str]:
        named = [name for name in self.signature.labels or () if name in self.columns]
        return named or [name for name in self.columns if name.endswith("label")]

    @property
    def data_columns(self) -> list[str]:
        others = [name for name in self.columns if name not in self.label_columns]
        named = list(self.signature.data or ["data"])
        return named if set(named) <= set(others) else others

    def named(self, columns: Columns) -> tuple[dict[str, Any], dict[str, Any]]:
        names = self.data_columns
        if missing := [name for name in names + self.label_columns if name not in columns]:
            raise InputError(f"a block of the dataset lacks the column {listing(missing)}, which the first has")
        stacked = _blocks().stacked
        labels = [stacked(columns[name]) for name in self.label_columns]
        data = [numeric(name, stacked(columns[name])) for name in names]
        if names != list(self.signature.data or ["data"]) and not (len(data) == 1 and data[0].ndim > 1):
            data = [np.column_stack(data)]
        return name_inputs(data, labels, self.signature)

    def read(self, columns: Columns) -> Batch:
        data, labels = self.named(columns)
        arrays = {name: numeric(name, array) for name, array in (data | labels).items()}
        common_rows(arrays)
        check_arrays(self.inputs, list(arrays.values()))
        return Batch(list(arrays.values()), [0] * len(arrays))


def gather(places: np.ndarray, rows: np.ndarray, take: Callable[[int, np.ndarray], Columns]) -> Columns:
    """Row `rows[i]` of block `places[i]`, for each i. `take(place, rows)` gives some rows of one block."""
    pieces = [take(place, rows[places == place]) for place in np.unique(places).tolist()]
    if len(pieces) == 1:
        return pieces[0]
    order = np.argsort(np.argsort(places, kind="stable"))
    return {
        name: _joined([piece[name] for piece in pieces])[order]
        for name in pieces[0]
        if all(name in each for each in pieces)
    }


def _joined(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """One block may hold a column's rows as an array, and another as objects."""
    if len({(piece.shape[1:], piece.dtype.kind == "O") for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return np.fromiter(itertools.chain(*pieces), object)


class Block:
    """One block of a Ray Dataset, by its reference."""

    def __init__(self, reference: Any, start: int, rows: int, nbytes: int) -> None:
        self.reference = reference
        self.start = start  # The position of its first row in the pass.
        self.rows = rows
        self.nbytes = nbytes
        self._columns: Columns | None = None
        self._hashing: Any = None
        self._hashes: np.ndarray | None = None

    def take_here(self, rows: np.ndarray) -> Columns:
        """Brings the whole block to this process."""
        self._columns = self._columns or _blocks().columns_of(_blocks().value_of(self.reference))
        return {name: column[rows] for name, column in self._columns.items()}

    def take_there(self, rows: np.ndarray) -> Columns:
        return _blocks().value_of(_blocks().run_beside(self.reference, _blocks().take, rows))

    def begin_hashing(self, columns: Sequence[str]) -> None:
        self._hashing = self._hashing or _blocks().run_beside(self.reference, _blocks().row_hashes, columns)

    def hashes(self, columns: Sequence[str]) -> np.ndarray:
        if self._hashes is None:
            self.begin_hashing(columns)
            self._hashes = _blocks().value_of(self._hashing)
        return self._hashes


@dataclass(frozen=True, eq=False)
class BlockRows:
    """A batch that has not been read: for each row, the place of its block and its number there."""

    blocks: Sequence[Block]
    places: np.ndarray
    numbers: np.ndarray
    coming: Sequence[Block]  # Those that the next batches will need.

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        return self.rows * self.blocks[0].nbytes // self.blocks[0].rows

    def gather(self, take: Callable[[Block, np.ndarray], Columns]) -> Columns:
        return gather(self.places, self.numbers, lambda place, rows: take(self.blocks[place], rows))


_open_stacks: ContextVar[contextlib.ExitStack] = ContextVar("raymx.open_stacks")


@contextlib.contextmanager
def ending_passes() -> Iterator[None]:
    """Ends the unfinished passes of the datasets that are opened within.

    Left to the garbage collector, Ray Data's executor may end after Ray has, and it then starts another Ray.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_open_stacks.reset, _open_stacks.set(stack))
        yield


class RayDataStream(Stream):
    """The batches of a Ray Dataset."""

    def __init__(self, dataset: Any, signature: Signature, schema: Schema, batch_size: int, seed: int | None) -> None:
        super().__init__(dataset, signature, schema)
        self.reader = ColumnReader(signature)
        self.has_fixed_batch_size = True
        self._batch_size = batch_size
        self._seed = seed
        self._hashed_columns: list[str] = []
        self._running: Any = None
        self._row_bytes = 0
        self._shuffles_by_block = False  # For the next pass only.
        _open_stacks.get().callback(self._end_pass)

    def _end_pass(self) -> None:
        if self._running:
            self._running.close()

    def batches(self, data_pass: int = 0) -> Iterator[Any]:
        """They are BlockRows."""
        if data_pass:
            self.forget_sample()  # It was shuffled for pass 0.
        return super().batches(data_pass)

    def save_state(self) -> str:
        return "" if self._shuffles_by_block else _EVEN_PIECES

    def restore_state(self, saved: str | None, data_pass: int, *, is_under_way: bool, is_wound: bool) -> None:
        """Release 0.1.0 shuffled each block as it came, and a pass that it began ends that way."""
        self._shuffles_by_block = is_under_way and saved != _EVEN_PIECES
        if self._shuffles_by_block:
            self.forget_sample()

    def _as_sample(self, first: Any) -> Batch:
        columns = first.gather(Block.take_there)
        self.reader = ColumnReader(self._signature, list(columns))
        self._hashed_columns = self.reader.label_columns or self.reader.data_columns[:1]
        self.data_names, self.label_names = map(tuple, self.reader.named(columns))
        return self.reader.read(columns)

    def read_here(self, rows: BlockRows) -> Batch:
        return self.reader.read(rows.gather(Block.take_here))

    def hashes_of(self, rows: BlockRows) -> np.ndarray:
        """A byte for each row, from its labels if there are any."""
        for block in rows.coming:
            block.begin_hashing(self._hashed_columns)
        return rows.gather(lambda block, some: {"": block.hashes(self._hashed_columns)[some]})[""]

    def _read(self, data_pass: int) -> Iterator[Any]:
        unused: dict[Block, int] = {}  # The rows that each block has left.
        coming: deque[Block] = deque()

        def sizes() -> Iterator[int]:
            start = 0
            self._end_pass()
            self._running = _blocks().references(self.iterable)
            for reference, rows, nbytes in self._running:
                coming.append(Block(reference, start, rows, nbytes))
                if self._seed is not None and not self._row_bytes:
                    self._row_bytes = _bytes_of(coming[-1].take_there(np.arange(1)))
                start += rows
                if len(coming) > 1:
                    yield next_size()
            if coming:
                yield next_size()

        def next_size() -> int:
            block = coming.popleft()
            unused[block] = block.rows
            return block.rows

        def pieces() -> Iterator[int]:
            blocks = sizes()
            if first := next(blocks, 0):
                size = max(SHUFFLED_BATCHES * self._batch_size, _SHUFFLED_BYTES // self._row_bytes)
                yield from evenly(itertools.chain([first], blocks), size)

        if self._seed is None:
            order = batches_in_order(sizes(), self._batch_size)
        else:
            seed = derive_seed(self._seed, "order", data_pass)
            order = shuffled_batches(sizes() if self._shuffles_by_block else pieces(), self._batch_size, seed)
        self._shuffles_by_block = False
        for positions in order:
            yield _locate(positions, unused, list(coming))


def _bytes_of(row: Columns) -> int:
    """One block may hold a column's values as an array, and another as objects."""
    return sum(np.asarray(column[0]).nbytes for column in row.values()) or 1


def _locate(positions: np.ndarray, unused: dict[Block, int], coming: Sequence[Block]) -> BlockRows:
    """Counts these rows as used, and forgets the blocks that have none left."""
    blocks = list(unused)
    starts = np.array([block.start for block in blocks])
    found = np.searchsorted(starts, positions, side="right") - 1
    needed, places, counts = np.unique(found, return_inverse=True, return_counts=True)
    for at, count in zip(needed.tolist(), counts.tolist()):
        unused[blocks[at]] -= count
        if not unused[blocks[at]]:
            del unused[blocks[at]]
    return BlockRows([blocks[at] for at in needed], places, positions - starts[found], coming)
