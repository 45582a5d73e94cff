"""Follows the rows through a pass, by comparing its trace on a whole batch with its trace on one slice.

The shapes show which axis of each array has the rows. The table of operators says whether they were kept apart.
"""

import math
from collections.abc import Sequence, Set
from typing import Literal, NamedTuple

from raymx.network import operators as ops
from raymx.network.graph import may_draw
from raymx.protocol import RowRule
from raymx.splitting.tracer import ASSIGN, CONSTANT, DATA, FUNCTION, LABEL, OVERWRITE, Node

_SETS_A_SHAPE = ops.RESHAPES | ops.BROADCASTS | ops.FILLS | {"tile", "repeat"}
_SHAPE_ATTRIBUTES = {"shape", "newshape", "size", "target_shape", "reps", "repeats"}
_LINEAR = ops.COPIES | ops.RESHAPES | ops.SUMS | ops.MEANS | ops.SCALAR_PRODUCTS | ops.SCALAR_DIVISIONS
_LINEAR |= ops.OWN_LOSSES
_FLATTENING_LOSSES = ops.LOSSES - ops.OWN_LOSSES


class Flow(NamedTuple):
    """How the whole batch's array follows from those of its slices. "mixed": it does not."""

    kind: Literal["same", "rows", "sum", "mean", "mixed"]
    axis: int = 0
    # The axis may hold the rows flattened with something else. Each row then has runs of so many values in it.
    # None: the array is the same all along the axis, as zeros are, so it fits any.
    run: int | None = None
    reason: str = ""

    def as_rule(self, shape: Sequence[int] | None, rows: int) -> RowRule:
        is_interleaved = self.kind == "rows" and shape and self.run and self.run * rows < shape[self.axis]
        return RowRule(self.kind, self.axis, (self.run or 0) if is_interleaved else 0)


SAME = Flow("same")


def mixed(reason: str) -> Flow:
    return Flow("mixed", reason=reason)


class _Operand(NamedTuple):
    """An input of an operator that has rows."""

    place: int  # Among the operator's inputs.
    flow: Flow
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.shape[self.flow.axis]


class RowFollower:
    """Finds how each array of a batch's pass follows from the arrays of its slices."""

    def __init__(self, whole: Sequence[Node], rows: int, part: Sequence[Node], part_rows: int) -> None:
        """`flows` has one for each node of `whole`."""
        self.flows: list[Flow] = []
        self._whole = whole
        self._rows = rows
        self._part_rows = part_rows
        for node, other in zip(whole, part):
            if (node.op, node.inputs) != (other.op, other.inputs):
                break
            self.flows.append(self._flow_of(node, other))
        self.alike = len(self.flows)  # So many operators are the same in both, from the first on.
        self.flows += [mixed(f"calls other operators on {part_rows} row(s) than on {rows}")] * (len(whole) - self.alike)

    def _flow_of(self, node: Node, other: Node) -> Flow:
        operands = [
            _Operand(place, self.flows[each], self._whole[each].shape or ())
            for place, each in enumerate(node.inputs)
            if place != ops.SHAPE_INPUTS.get(node.op)
        ]
        if earlier := next((each.flow for each in operands if each.flow.kind == "mixed"), None):
            return earlier
        if node.shape is None or other.shape is None:
            return mixed(f"has {node.op}, whose shape depends on values")
        if node.op == OVERWRITE:
            return mixed(f"has an {OVERWRITE}")
        if node.op in ("Custom", FUNCTION):  # Even on weights alone, its backward pass need not be linear.
            return mixed(f"has {node.op}, which may mix rows")
        if may_draw(node.op, node.attrs) and node.shape == other.shape:
            return mixed(f"draws random numbers that hold for all its rows ({node.op})")
        if len(node.shape) != len(other.shape):
            return mixed(f"has {node.op}, which gives another rank on {self._part_rows} row(s) than on {self._rows}")
        axes = [axis for axis, (one, another) in enumerate(zip(node.shape, other.shape)) if one != another]
        kinds = {each.flow.kind for each in operands}
        flow = None
        if _arguments_differ(node, other) and node.op != CONSTANT:
            flow = self._divided_by_rows(node, other, kinds)
        elif not axes:
            flow = self._without_rows(node, other, operands)
        elif len(axes) == 1 and node.shape[axes[0]] * self._part_rows == other.shape[axes[0]] * self._rows:
            flow = self._with_rows(node, axes[0], operands) if kinds <= {"rows", "same"} else None
        return flow or mixed(_blame(node, other, operands))

    def _divided_by_rows(self, node: Node, other: Node, kinds: Set[str]) -> Flow | None:
        if kinds != {"sum"} or node.op not in ops.SCALAR_DIVISIONS | ops.SCALAR_PRODUCTS:
            return None
        scalars = [float(each.attrs["scalar"]) for each in (node, other)]
        if node.op in ops.SCALAR_PRODUCTS:
            scalars.reverse()
        return Flow("mean") if math.isclose(scalars[0] * self._part_rows, scalars[1] * self._rows) else None

    def _without_rows(self, node: Node, other: Node, operands: Sequence[_Operand]) -> Flow | None:
        kinds = [each.flow.kind for each in operands]
        if set(kinds) <= {"same"}:
            return SAME if node.attrs == other.attrs else None
        if "rows" in kinds:
            return Flow("sum") if node.op in ops.SUMS else Flow("mean") if node.op in ops.MEANS else None
        (kind, *others) = set(kinds) - {"same"}
        # A slice's mean is weighted by its share, and the shares add up to 1. So a constant may be added to a mean.
        takes_constants = kind == "mean" or "same" not in kinds
        is_linear = (
            node.op in _LINEAR
            or (node.op in ops.ADDITIONS and takes_constants)
            or (node.op in ops.SCALAR_ADDITIONS | {ASSIGN} and kind == "mean")
            or (node.op in ops.PRODUCTS and "same" in kinds)
            or (node.op in ops.DIVISIONS and kinds[1] == "same")
        )
        is_copy = node.op in ops.BROADCASTS and node.attrs == other.attrs
        return Flow(kind) if (is_linear or is_copy) and not others else None

    def _with_rows(self, node: Node, axis: int, operands: Sequence[_Operand]) -> Flow | None:
        assert node.shape
        per_row, remainder = divmod(node.shape[axis], self._rows)
        with_rows = [each for each in operands if each.flow.kind == "rows"]
        if remainder:
            return None
        if node.op in (DATA, LABEL):
            return Flow("rows", axis, 1)
        if not with_rows:
            return Flow("rows", axis) if _is_even(node, axis, operands) else None
        if node.op in ops.RESHAPES:
            return self._reshaped(node.shape, axis, with_rows[0])
        if node.op not in ops.MIXED_AXES or any(_is_mixed_along_rows(node, each) for each in with_rows):
            return None
        if node.op in _FLATTENING_LOSSES:  # They pair scores with labels in the order of their values.
            orders = {self._runs(each) * math.prod(each.shape[: each.flow.axis]) for each in with_rows}
            return with_rows[0].flow if len(orders) == 1 else None
        runs = {each.flow.run for each in with_rows} - {None}
        if all(each.length == node.shape[axis] for each in with_rows):
            return Flow("rows", axis, next(iter(runs), None)) if len(runs) < 2 else None
        if node.op in ops.WIDENING and len(counts := set(map(self._runs, with_rows))) == 1:
            run, remainder = divmod(per_row, counts.pop())
            return None if remainder else Flow("rows", axis, run)
        if node.op in ops.CONCATENATIONS | {"tile", "SliceChannel"} and len(runs) < 2:  # They add or take whole runs.
            run = next(iter(runs), None) or 1
            is_aligned = all(each.length % (run * self._rows) == 0 for each in with_rows) and per_row % run == 0
            return Flow("rows", axis, run) if is_aligned and len(with_rows) == len(operands) else None
        return None

    def _runs(self, operand: _Operand) -> int:
        """How often the rows come round within its axis."""
        return operand.length // (self._rows * operand.flow.run) if operand.flow.run else 1

    def _reshaped(self, shape: tuple[int, ...], axis: int, operand: _Operand) -> Flow | None:
        before = operand.flow
        for old_run in [before.run] if before.run else [operand.length // self._rows, 1]:
            values = old_run * math.prod(operand.shape[before.axis + 1 :])
            run, remainder = divmod(values, max(1, math.prod(shape[axis + 1 :])))
            if run and not remainder and shape[axis] % (run * self._rows) == 0:
                return Flow("rows", axis, run)
        return None


def _arguments_differ(node: Node, other: Node) -> bool:
    """Apart from a shape that names the rows."""
    names = {name for name, _ in node.attrs.items() ^ other.attrs.items()}
    return bool(names - _SHAPE_ATTRIBUTES if node.op in _SETS_A_SHAPE else names)


def _is_mixed_along_rows(node: Node, operand: _Operand) -> bool:
    rank = len(operand.shape)
    axes = ops.MIXED_AXES[node.op](node.attrs, operand.place, rank)
    return operand.flow.axis in axes or operand.flow.axis - rank in axes


def _is_even(node: Node, axis: int, operands: Sequence[_Operand]) -> bool:
    """For an array that has the rows' shape and none of their values: whether it is the same for every row."""
    if node.op in ("tile", "repeat"):
        assert node.shape
        from_the_end = len(node.shape) - axis
        shape = operands[0].shape
        is_flattened = node.op == "repeat" and ops.setting(node.attrs, "axis") is None
        return math.prod(shape) == 1 if is_flattened else len(shape) < from_the_end or shape[-from_the_end] == 1
    return node.op in ops.FILLS | ops.BROADCASTS


def _blame(node: Node, other: Node, operands: Sequence[_Operand]) -> str:
    kinds = {each.flow.kind for each in operands}
    if kinds <= {"same"}:
        return f"has an array that depends on the number or the order of the rows ({node.op})"
    if _arguments_differ(node, other):
        return f"gives {node.op} an argument that depends on the number of rows"
    if kinds & {"sum", "mean"}:
        return f"uses a sum or a mean over the rows in {node.op}"
    if node.op in ops.MIXED_AXES or node.op in ops.RESHAPES:
        return f"mixes rows in {node.op}"
    return f"has {node.op}, which may mix rows"
