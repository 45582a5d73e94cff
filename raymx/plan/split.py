"""How one batch is computed, and how the gradients of its slices add up to its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from raymx.protocol import Halves, RowRule

# What a loss on a slice divides by: nothing, the slice's rows, or the values that a loss layer counts as valid.
Weighting = Literal["sum", "rows", "valid"]


@dataclass(frozen=True)
class Split:
    """How one batch is computed.

    Each slice computes its own loss, unless there are `halves` or the batch `is_whole`.
    """

    is_whole: bool = False
    halves: Halves | None = None
    weightings: tuple[Weighting, ...] = ()  # By head. Like the next two, only where each slice has its own loss.
    outputs: tuple[RowRule, ...] = ()
    losses: tuple[RowRule, ...] = ()
    has_batch_norm: bool = False  # One that takes its statistics from all slices.
    reason: str = field(default="", compare=False)  # Why the batch is whole, or has halves.

    @classmethod
    def whole(cls, reason: str = "") -> "Split":
        return cls(is_whole=True, reason=reason)

    @property
    def counted(self) -> tuple[int, ...]:
        """The heads whose scales the slices work out among themselves."""
        return tuple(head for head, each in enumerate(self.weightings) if each == "valid")

    @property
    def is_together(self) -> bool:
        """Whether the slices wait for each other within their passes."""
        return self.has_batch_norm or self.halves is not None or "valid" in self.weightings

    def scales(self, heads: int, rows: Sequence[int]) -> list[list[float]]:
        """For slices of so many rows, the factor for the gradient of each head."""
        total = sum(rows)
        weightings = self.weightings or ("sum",) * heads
        return [[own / total if each == "rows" else 1.0 for each in weightings] for own in rows]
