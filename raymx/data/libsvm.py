"""The LibSVM format: a label, then index:value pairs, on each line."""

import math
from array import array
from importlib import import_module
from typing import Any

import numpy as np

from raymx.data.files import PathLike, read_text
from raymx.data.source import Loaded, Schema
from raymx.errors import InputError
from raymx.settings import check_count

MOST_INDEX = (1 << 31) - 2


def read_libsvm(path: PathLike, num_features: int | None = None, *, zero_based: bool | None = None) -> Loaded:
    """Sparse rows and their labels. Labels stay as they are, so map -1 to 0 yourself.

    Args:
        path: The file.
        num_features: The width of a row. By default the largest index says.
        zero_based: Whether indices begin at 0. By default they do if the file has a 0.
    """
    if num_features is not None:
        check_count("num_features", num_features)
    labels = array("d")
    indices = array("q")
    values = array("d")
    ends = array("q", [0])
    lines = array("q")
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := line.partition("#")[0].split():
            try:
                label, row = _parse(words)
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: {error}. A line is a label, then index:value pairs."
                ) from None
            labels.append(label)
            indices.extend(row)
            values.extend(row.values())
            ends.append(len(indices))
            lines.append(number)
    if not labels:
        raise InputError(f"{path} has no rows")
    return _SparseRows(path, *map(np.array, (labels, indices, values, ends, lines)), num_features, zero_based)


def _parse(words: list[str]) -> tuple[float, dict[int, float]]:
    row: dict[int, float] = {}
    for word in words[1:]:
        index, colon, value = word.partition(":")
        if index == "qid":
            continue
        if not (colon and index.isascii() and index.isdigit() and len(index) < 20):
            raise ValueError(f"cannot read {word[:40]!r}")
        if int(index) > MOST_INDEX or int(index) in row:
            raise ValueError(f"index {index} " + ("comes twice" if int(index) in row else f"is past {MOST_INDEX}"))
        row[int(index)] = _number(value, word)
    return _number(words[0], words[0]), dict(sorted(row.items()))


def _number(text: str, word: str) -> float:
    try:
        if "_" not in text and math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError(f"cannot read {word[:40]!r} as a finite number")


class _SparseRows(Loaded):
    """The rows of a LibSVM file. Their width may follow from the network."""

    def __init__(self, path: PathLike, labels: np.ndarray, *parsed: Any) -> None:
        self._path = path
        self._indices, self._values, self._ends, self._lines, self._width, self._zero_based = parsed
        zero_based = bool((self._indices == 0).any()) if self._zero_based is None else self._zero_based
        first = 0 if zero_based else 1
        width = self._width or int(self._indices.max(initial=first)) + 1 - first
        super().__init__(self._matrix(first, width), labels, Schema(first_index=first, width=width))

    def features_for(self, trained: Schema) -> Any:
        first = self.schema.first_index if self._zero_based is not None else trained.first_index
        return self.X if first is None or trained.width is None else self._matrix(first, self._width or trained.width)

    def _matrix(self, first: int, width: int) -> Any:
        if (outside := (self._indices < first) | (self._indices >= first + width)).any():
            at = int(outside.argmax())
            raise InputError(
                f"{self._path}, line {self._lines[np.searchsorted(self._ends, at, side='right') - 1]}: index "
                f"{self._indices[at]} is outside {first} to {first + width - 1}. Check num_features and zero_based."
            )
        parts = (self._values, self._indices - first, self._ends)
        return import_module("scipy.sparse").csr_matrix(parts, shape=(len(self._lines), width))
