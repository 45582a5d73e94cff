"""Running a Gluon Block under autograd."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.batch import Batch
from raymx.engine import quirks
from raymx.engine.arrays import to_ndarray
from raymx.engine.binding import Binding
from raymx.engine.graph import Graph
from raymx.engine.program import Device, Handovers, Late, Outcome, Predictor, Program, Runner, as_list
from raymx.seeding import seeded


def parameters_of(block: Any, loss: Any) -> dict[str, Any]:
    owners = [each for each in (block, loss) if isinstance(each, mx.gluon.Block)]
    return {name: parameter for owner in owners for name, parameter in owner.collect_params().items()}


def blank_copy(block: Any, loss: Any) -> tuple[Any, Any, dict[str, Any]]:
    """A copy of a Block and its loss, and their parameters, which have no values."""
    block, loss = shipping.clone((block, loss), "the Block")
    parameters = parameters_of(block, loss)
    for parameter in parameters.values():
        quirks.densify(parameter)
    quirks.forget_graphs(block)
    quirks.forget_graphs(loss)
    return block, loss, parameters


def forward(block: Any, loss: Any, data: list[Any], labels: list[Any]) -> tuple[list[Any], Any]:
    """The outputs and the losses. A Block that is its own loss takes the labels too."""
    if loss is None:
        outputs = as_list(block(*data, *labels))
        return outputs, outputs[0]
    outputs = block(*data)
    return as_list(outputs), loss(outputs, *labels) if labels else None


@dataclass(kw_only=True)
class BlockProgram(Program):
    block: Any
    may_draw: bool
    calm: bool = False  # For the probe.

    is_gluon = True

    def runner(self, weights: np.ndarray, gradient: np.ndarray, device: Device, *, copy: bool = False) -> Runner:
        return BlockRunner(self, weights, gradient, device)

    def predictor(self, values: Sequence[np.ndarray], device: Device) -> Predictor:
        return BlockPredictor(self, values, device)

    def multipliers(self, kind: str) -> dict[str, float]:
        return {name: getattr(parameter, kind) for name, parameter in parameters_of(self.block, self.loss).items()}

    def fingerprint(self) -> str:
        if self.symbol is not None:
            return Graph(self.symbol).fingerprint()
        kinds: list[str] = []
        self.block.apply(lambda each: kinds.append(type(each).__name__))
        return hashlib.sha256(" ".join(kinds).encode()).hexdigest()


class _Copy:
    """A Block of one runner's or predictor's own."""

    def __init__(self, program: BlockProgram, device: Device) -> None:
        self._program, self._ctx = program, device.ctx
        self._block, self._loss, parameters = blank_copy(program.block, program.loss)
        self.parameters = [parameters[tensor.name] for tensor in program.layout.tensors]

    def forward(self, batch: Batch) -> tuple[list[Any], Any]:
        inputs: tuple[list[Any], list[Any]] = ([], [])
        for each, array in zip(self._program.inputs, batch.arrays):
            inputs[each.is_label].append(to_ndarray(each.cast(array), each.dtype, self._ctx))
        with self._ctx:
            return forward(self._block, self._loss, *inputs)


class BlockRunner:
    def __init__(self, program: BlockProgram, weights: np.ndarray, gradient: np.ndarray, device: Device) -> None:
        self._program, self._copy = program, _Copy(program, device)
        # Under autograd.pause(), a convolution reorders its weights in place. Nothing reorders an embedding.
        self._binding = Binding(
            program.layout, weights, gradient, lambda tensor: device.ctx, lambda tensor: tensor.kind != "sparse"
        )
        for key, parameter in enumerate(self._copy.parameters):
            quirks.adopt(parameter, self._binding.values[key], self._binding.gradients.get(key))
        self.refresh = self._binding.refresh

    def begin(self, batch: Batch, seed: int, scales: Sequence[float], late: Late) -> list[Callable[[], None]]:
        return []  # A Block's own code may read any value.

    def run(
        self, batch: Batch, seed: int, share: float, scales: Sequence[float], monitor: Any = None, early: Handovers = ()
    ) -> Outcome:
        program, binding = self._program, self._binding
        binding.begin_slice()
        with program.custom_op_errors(), seeded(seed if program.may_draw else None):
            with mx.autograd.record(train_mode=not program.calm):
                outputs, losses = self._copy.forward(batch)
            head = None if scales[0] == 1 else mx.nd.ones_like(losses) * scales[0]
            losses.backward(head, train_mode=not program.calm)
            idle = frozenset(key for key in binding.gradients if not quirks.take_freshness(binding.values[key]))
            sparse = binding.end_slice(share, idle, early)
        return Outcome([output.asnumpy() for output in outputs], losses.asnumpy(), sparse, idle)

    def count(self, batch: Batch, seed: int) -> list[float]:
        return []


class BlockPredictor:
    def __init__(self, program: BlockProgram, values: Sequence[np.ndarray], device: Device) -> None:
        self._program, self._copy = program, _Copy(program, device)
        for parameter, value in zip(self._copy.parameters, values):
            quirks.adopt(parameter, to_ndarray(value, ctx=device.ctx))

    def run(self, batch: Batch, seed: int) -> Outcome:
        with self._program.custom_op_errors(), seeded(seed if self._program.may_draw else None):
            outputs, losses = self._copy.forward(batch)
            return Outcome([output.asnumpy() for output in outputs], None if losses is None else losses.asnumpy())
