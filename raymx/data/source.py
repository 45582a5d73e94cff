"""Rows that any worker can load by their numbers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from raymx.errors import InputError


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
