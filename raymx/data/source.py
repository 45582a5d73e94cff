"""Rows that any worker can load by their numbers, and what their columns and labels mean."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from raymx.errors import InputError, suggest


@dataclass(frozen=True)
class Schema:
    """How the training data were read. A model keeps it, so that other files are read the same way."""

    classes: tuple[str, ...] | None = None  # Text labels, in the order of their numbers.
    features: tuple[str, ...] | None = None  # Column names.
    label: str | None = None
    first_index: int | None = None  # Of a LibSVM file: 0 or 1.
    width: int | None = None  # The number of features.
    label_place: int | None = None  # Among a table's columns.
    fill: float | None = None  # What stands in for a table's blank cells.

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str, path: str) -> "Schema":
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise InputError(f"cannot read {path}: {error}") from error


class Source(ABC):
    """Rows that any worker can load by their numbers."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: np.ndarray, seed: int) -> tuple[Any, Any]:
        """(data, labels) of these rows. The result may depend on the row numbers and the seed, and nothing else."""


class Loaded:
    """What a reader has read into memory: `X`, and `y` or None."""

    def __init__(self, X: Any, y: Any, schema: Schema | None = None, scale: float | None = None) -> None:
        self.X = X
        self.y = y
        self.schema = schema or Schema()
        self.scale = scale  # What X is multiplied by as its rows are taken, so that images can stay bytes.

    def __len__(self) -> int:
        return self.X.shape[0]

    def features_for(self, trained: Schema) -> Any:
        """X with its columns where a model trained on other data expects them."""
        return self.X


def _plain(label: str) -> str:
    """Spreadsheets and web pages write spaces that nobody can tell from a plain one."""
    return re.sub(r"\s", " ", label)


def classes_of(labels: Iterable[object]) -> tuple[str, ...]:
    """In sorted order. Labels that differ only by the kind of space are one class, spelt as one of them is."""
    spellings: dict[str, str] = {}
    for label in sorted(set(map(str, labels))):
        if _plain(label) not in spellings or label == _plain(label):
            spellings[_plain(label)] = label
    return tuple(sorted(spellings.values()))


def class_numbers(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """An exact match comes first: release 0.1.0 made a class for each kind of space, and its models keep them."""
    exact = {name: number for number, name in enumerate(classes)}
    plain = {_plain(name): number for name, number in reversed(exact.items())}
    numbers = np.empty(labels.size, np.int32)
    for row, label in enumerate(labels.flat):
        if not isinstance(label, str) or (label not in exact and _plain(label) not in plain):
            raise InputError(f"the label {label!r} of row {row} is not one of the classes. {suggest(label, classes)}")
        numbers[row] = exact[label] if label in exact else plain[_plain(label)]
    return numbers
