"""A table's values, or one array of its optimizer state, as they were after some step."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raymx.background import in_background
from raymx.protocol import Draw
from raymx.tables.scratch import FileArray, ScratchFile, unmapped
from raymx.tables.stripes import Stripes

MOST_LAYERS = 32
_MOST_COPIES = 2  # Of the table's rows, in all its layers together.


def draw_stripe(draw: Draw, stripe: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    generator = np.random.default_rng([draw.seed, stripe])
    if draw.kind == "constant":
        return np.full(shape, draw.scale, dtype)
    if draw.kind == "normal":
        values = generator.standard_normal(shape, np.float32)
    else:
        values = generator.random(shape, np.float32)
        values *= 2
        values -= 1
    values *= draw.scale
    return values.astype(dtype, copy=False)


class Patch(NamedTuple):
    """New values for some rows, in order of their ids."""

    ids: FileArray
    values: FileArray
    places: dict[int, slice]  # By stripe, where its rows are in the other two.


def places_by_stripe(ids: np.ndarray, stripes: Stripes) -> dict[int, slice]:
    edges = np.searchsorted(ids, np.arange(stripes.total + 1) * stripes.length)
    return {stripe: slice(edges[stripe], edges[stripe + 1]) for stripe in np.flatnonzero(np.diff(edges)).tolist()}


class Layer:
    """The rows that changed between two snapshots. No row is in two of its patches."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self.rows = sum(patch.ids.shape[0] for patch in patches)
        self.patches: dict[int, list[Patch]] = {}  # By stripe.
        for patch in patches:
            for stripe in patch.places:
                self.patches.setdefault(stripe, []).append(patch)

    def changes(self, stripe: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for patch in self.patches.get(stripe, ()):
            yield patch.ids[patch.places[stripe]], patch.values[patch.places[stripe]]


@dataclass(frozen=True, eq=False)
class TableArray:
    """A base with layers of changes on it. It never changes, so a checkpoint can be written while training goes on."""

    shape: tuple[int, ...]
    dtype: np.dtype
    stripes: Stripes
    base: "Draw | TableArray | FileArray | np.ndarray"
    layers: tuple[Layer, ...] = ()

    @classmethod
    def of(cls, array: np.ndarray, stripes: Stripes) -> "TableArray":
        """It reads `array` for as long as it lasts."""
        return cls(array.shape, array.dtype, stripes, unmapped(array))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def is_initial(self, stripe: int) -> bool:
        """Whether a server can make this stripe by itself."""
        is_changed = any(stripe in layer.patches for layer in self.layers)
        is_copy = isinstance(self.base, TableArray) and self.base.is_initial(stripe)
        return not is_changed and (is_copy or isinstance(self.base, Draw))

    def read(self, stripe: int) -> np.ndarray:
        span = self.stripes.span(stripe)
        if isinstance(self.base, Draw):
            values = draw_stripe(self.base, stripe, (span.stop - span.start, *self.shape[1:]), self.dtype)
        elif isinstance(self.base, TableArray):
            values = self.base.read(stripe).astype(self.dtype, copy=False)
        else:
            values = self.base[span].astype(self.dtype, copy=isinstance(self.base, np.ndarray))
        for layer in self.layers:
            for ids, rows in layer.changes(stripe):
                values[ids - span.start] = rows
        return values

    def in_order(self) -> Iterator[np.ndarray]:
        return (self.read(stripe).reshape(-1) for stripe in range(self.stripes.total))

    def _write(self) -> ScratchFile:
        file = ScratchFile()
        for run in self.in_order():
            file.append(run)
        return file

    def on_disk(self) -> "TableArray":
        """A copy that no longer depends on its base."""
        return TableArray(self.shape, self.dtype, self.stripes, FileArray(self._write(), 0, self.shape, self.dtype))

    def whole(self) -> np.ndarray:
        """A copy, mapped from a file of its own."""
        return self._write().mapped().view(self.dtype).reshape(self.shape)

    def with_layers(self, layers: Sequence[Layer]) -> "TableArray":
        return dataclasses.replace(self, layers=tuple(layers))

    def merge_layers(self) -> Layer:
        """One layer that does what all do."""
        file = ScratchFile()
        patches = []
        for stripe in sorted({stripe for layer in self.layers for stripe in layer.patches}):
            span = self.stripes.span(stripe)
            values = np.empty((span.stop - span.start, *self.shape[1:]), self.dtype)
            is_changed = np.zeros(len(values), bool)
            for layer in self.layers:
                for ids, rows in layer.changes(stripe):
                    values[ids - span.start] = rows
                    is_changed[ids - span.start] = True
            changed = np.flatnonzero(is_changed)
            places = {stripe: slice(0, len(changed))}
            patches.append(Patch(file.append(changed + span.start), file.append(values[changed]), places))
        return Layer(patches)


def _excess(array: TableArray) -> float:
    """From 1 on, its layers are to be merged."""
    rows = sum(layer.rows for layer in array.layers)
    return max(len(array.layers) / MOST_LAYERS, rows / (_MOST_COPIES * array.shape[0]))


class LayerMerger:
    """Keeps a table's layers few, so that their files stay small and quick to read.

    It merges one array at a time, on a thread of its own. Training waits only if that falls far behind.
    """

    def __init__(self) -> None:
        self._under_way: tuple[Hashable, tuple[Layer, ...], Future[Layer]] | None = None

    def add_layer(self, name: Hashable, array: TableArray, layer: Layer) -> TableArray:
        """`array` after one more snapshot. `name` is the same in each."""
        if layer.rows:
            array = array.with_layers([layer] if layer.rows == array.shape[0] else [*array.layers, layer])
        if self._under_way and self._under_way[0] == name:
            _, layers, merged = self._under_way
            if merged.done() or _excess(array) > 2:
                self._under_way = None
                if array.layers[: len(layers)] == layers:
                    array = array.with_layers([merged.result(), *array.layers[len(layers) :]])
        if _excess(array) > 2:
            return array.with_layers([array.merge_layers()])
        if _excess(array) > 1 and not self._under_way:
            self._under_way = (name, array.layers, in_background(array.merge_layers, "raymx-tables"))
        return array
