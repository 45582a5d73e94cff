"""How a loss is reduced over its rows: not at all, to their sum, or to their mean.

It is traced on a prime number of rows, so that each length or scalar that counts the rows is a multiple of that.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from raymx.network import operators as ops
from raymx.network.program import Program
from raymx.splitting.passes import Passes, Trace
from raymx.splitting.tracer import DATA, LABEL, Node

_PRIMES = (163, 167, 173, 179, 181)
_OTHER_ROWS = 331
_FILL_VALUES = {"_full": "value", "_npi_full": "value", "_npi_full_like": "fill_value"}


class Growth(NamedTuple):
    """How an array's values depend on the number of rows."""

    power: int = 0  # They grow as this power of it: 1 for a sum over the rows, 0 for one row's value or for a mean.
    has_data: bool = False  # They follow from the batch, and not from weights alone.
    is_divided: bool = False  # On the way, something was divided by the rows, or by a sum over them.


class Reduction(NamedTuple):
    """What a loss gives: a value for each row, their sum, or their mean."""

    has_rows: bool = True
    is_sum: bool = False  # Of one that has no rows.
    is_mean: bool | None = None  # Whether its total is divided by the rows already. None for one that is of no rows.


class Reductions(NamedTuple):
    """How each output and each part of the loss is reduced over its rows.

    Both are empty if the pass cannot be traced.
    """

    outputs: Sequence[Reduction] = ()
    parts: Sequence[Reduction] = ()


class _Growths:
    """Follows how each array of a pass grows with the number of rows."""

    def __init__(self, rows: int, batch_size: int, other: Trace | None = None) -> None:
        """`other` is a trace on another number of rows."""
        self._rows = rows
        self._batch_size = batch_size
        self._other = other
        self._known: list[Growth] = []

    def of(self, nodes: Sequence[Node], place: int) -> Growth:
        while len(self._known) <= place:
            self._known.append(self._next(nodes, nodes[len(self._known)]))
        return self._known[place]

    def make_up(self, nodes: Sequence[Node], place: int) -> float:
        """A count that the code reads, and then divides by, still shows as one."""
        return float(self._rows ** self.of(nodes, place).power)

    def axes_of_rows(self, node: Node) -> int:
        return sum(length % self._rows == 0 for length in node.shape or ())

    def _power_of_argument(self, node: Node, name: str) -> int:
        """For the node that comes next. The other trace shows a number such as `rows // 2` for what it is."""
        number = float(node.attrs[name])
        place = len(self._known)
        other = self._other
        if other and place < len(other.nodes) and other.nodes[place].op == node.op and number:
            ratio = float(other.nodes[place].attrs[name]) / number
            if 0 < ratio < math.inf:
                return round(math.log(ratio, other.rows / self._rows))
        return self._power_of(number)

    def _is_written_out_mean(self, nodes: Sequence[Node], node: Node) -> bool:
        """Whether it divides one sum by a constant that is the batch size, or the number of the terms."""
        total = nodes[node.inputs[0]]
        if total.op not in ops.SUMS or math.prod(total.shape or ()) != 1:
            return False
        terms = math.prod(nodes[total.inputs[0]].shape or ())
        scalar = float(node.attrs["scalar"])
        counts = [count if node.op in ops.SCALAR_DIVISIONS else 1 / count for count in (self._batch_size, terms)]
        return scalar != 1 and any(math.isclose(scalar, count, rel_tol=1e-6) for count in counts)

    def _power_of(self, number: float) -> int:
        """1 for a short decimal times the rows, and 2 for one such as n * (n - 1)."""
        if not math.isfinite(number) or number == 0:
            return 0
        if abs(number) < 1:
            return -self._power_of(1 / number)
        power = 0
        while _is_short_decimal(number / self._rows):
            number /= self._rows
            power += 1
        return power + (round(number) == self._rows - 1)

    def _next(self, nodes: Sequence[Node], node: Node) -> Growth:
        if node.op in (DATA, LABEL):
            return Growth(has_data=True)
        if (name := _FILL_VALUES.get(node.op)) and (power := self._power_of_argument(node, name)):
            return Growth(power, True, power < 0)
        inputs = [self._known[place] for place in node.inputs]
        counted = [each for each in inputs if each.has_data]
        if not counted:
            return Growth(has_data=self.axes_of_rows(node) > 0)
        power = max(each.power for each in counted)
        is_divided = any(each.is_divided for each in counted)
        lost_axes = max(self.axes_of_rows(nodes[place]) for place in node.inputs) - self.axes_of_rows(node)
        if node.op in ops.SUMS | {"nansum", "dot", "_np_dot", "softmax_cross_entropy"}:
            power += max(0, lost_axes)
        elif node.op in ops.MEANS | {"_npi_average"}:
            is_divided |= lost_axes > 0 or math.prod(node.shape or ()) == 1
        elif node.op in ops.PRODUCTS:
            power = sum(each.power for each in inputs)
        elif node.op in ops.RECIPROCALS:
            is_divided |= power > 0
            power = -power
        elif node.op in ops.DIVISIONS:
            power = inputs[0].power - inputs[1].power
            is_divided |= inputs[1].power > 0
        elif node.op in ops.SCALAR_PRODUCTS | ops.SCALAR_DIVISIONS:
            if self._is_written_out_mean(nodes, node):
                return Growth(0, True, True)
            change = self._power_of_argument(node, "scalar") * (1 if node.op in ops.SCALAR_PRODUCTS else -1)
            power += change
            is_divided |= change < 0
        elif "log" in node.op and "logical" not in node.op:
            power = 0
        return Growth(power, True, is_divided)

    def reduction(self, trace: Trace, place: int | str) -> Reduction:
        if isinstance(place, str):
            return Reduction(has_rows=False)
        growth = self.of(trace.nodes, place)
        axes = self.axes_of_rows(trace.nodes[place])
        is_mean = growth.is_divided and growth.power + axes <= 0
        return Reduction(axes > 0, growth.power > 0, is_mean if growth.has_data else None)


def _is_short_decimal(number: float) -> bool:
    thousandths = abs(number) * 1000
    return 0.5 < thousandths < 1e11 and abs(thousandths - round(thousandths)) < 1e-4


def find_reductions(program: Program, *, is_training: bool) -> Reductions:
    """A network that takes one batch size only is traced on that."""
    passes = Passes(program, is_training=is_training)
    shape = program.batch_shape
    lengths = {length for each in (*shape.row_shapes, *(t.shape for t in program.layout.tensors)) for length in each}
    prime = next((each for each in _PRIMES if all(length % each for length in lengths)), _PRIMES[0])
    other = passes.trace(shape._replace(rows=_OTHER_ROWS), _Growths(_OTHER_ROWS, shape.rows).make_up)
    for rows in (prime, shape.rows) if shape.rows > 1 else (prime,):
        growths = _Growths(rows, shape.rows, other if other.is_complete and rows == prime else None)
        trace = passes.trace(shape._replace(rows=rows), growths.make_up)
        if trace.is_complete:
            return Reductions(*([growths.reduction(trace, at) for at in each] for each in (trace.outputs, trace.parts)))
    return Reductions()
