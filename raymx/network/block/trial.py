"""A Block's first passes, on the driver's CPU and a few rows. They show what only running its code can show."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx.batch import Sample
from raymx.errors import InputError, RaymxError, gist
from raymx.network import graph, losses
from raymx.network.attributes import Attributes, forget_graphs, layers_of
from raymx.network.block.lookup import BlockLookups
from raymx.network.block.runner import call_block, call_loss
from raymx.network.interception import rewritten, unhybridized
from raymx.network.losses import LossParts, as_list
from raymx.network.program import Program

_FEW_ROWS = (2, 6)  # The second is for code that needs more, such as a loss over triplets. A whole batch comes last.


class Tried(NamedTuple):
    """What a Block's first pass has shown of its outputs and its loss."""

    outputs: list[Any]
    label_shapes: list[tuple[int, ...]]
    rows: int
    parts: LossParts | None  # None if the loss was not asked for.

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [getattr(output, "shape", ()) for output in self.outputs]


class Trial:
    """A Block's first passes, on a few rows."""

    def __init__(
        self, block: Any, loss: Any, program: Program, sample: Sample, lookups: BlockLookups, *, is_for_gpu: bool
    ) -> None:
        self.operators: set[str] = set()  # Those that have been called.
        self.attributes = Attributes(block, loss)
        self._block = block
        self._loss = loss
        self._program = program
        self._sample = sample
        self._lookups = lookups
        self._is_for_gpu = is_for_gpu
        self._rows: Sequence[int] = sorted({*(min(rows, sample.batch.rows) for rows in _FEW_ROWS), sample.batch_size})

    def run(self, *, training: bool, with_loss: bool, with_labels: bool = True, as_it_is: bool = False) -> Tried:
        """One pass, which finishes deferred initialisation. Unless `as_it_is`, it changes no statistics."""
        rewrite = graph.as_in_inference if training and not as_it_is else graph.without_barrier

        def noting(op: str, attrs: dict[str, Any]) -> str:
            self.operators.add(op)
            return rewrite(op, attrs)

        errors = []
        for place, rows in enumerate(self._rows):
            forget_graphs(layers_of(self._block, self._loss))
            try:
                with rewritten(noting), self._lookups.active():
                    tried = self._pass(rows, training, with_loss, with_labels)
                    has_several = self._loss is None and training and len(tried.outputs) > 1
                    if tried.parts and (has_several or len(tried.parts.names) > 1):
                        with unhybridized():
                            tried = self._pass(rows, training, with_loss, with_labels)
            except RaymxError:
                raise
            except Exception as error:
                errors.append(error)
                with contextlib.suppress(mx.MXNetError):  # The engine would raise it again in the next wait.
                    mx.nd.waitall()
            else:
                self._rows = self._rows[place:]
                return tried
        raise self._refusal(errors[-1]) from errors[-1]

    def _pass(self, rows: int, training: bool, with_loss: bool, with_labels: bool) -> Tried:
        batch = self._sample.batch.pick(np.arange(rows) % self._sample.batch.rows)
        data = self._program.arguments(batch, mx.cpu(), are_labels=False)
        labels = self._program.arguments(batch, mx.cpu(), are_labels=True)
        self._lookups.begin_pass()
        with mx.autograd.record() if training else contextlib.nullcontext():
            outputs = call_block(self._block, self._loss, data, labels if with_labels else [])
        self._wait(outputs)
        parts = None
        if with_loss:
            for output in as_list(outputs) if not training else ():
                if isinstance(output, mx.nd.NDArray):
                    output.attach_grad()
            with mx.autograd.record(train_mode=training):
                value = call_loss(self._loss, outputs, labels)
            self._wait(value)
            parts = losses.find_parts(value)
        return Tried(as_list(outputs), [label.shape for label in labels], rows, parts)

    def _wait(self, outputs: Any) -> None:
        """Raises what the pass has raised, unless the network is for a GPU.

        float16 products and NHWC convolutions run only on a GPU. On a CPU they fail within the engine, after their
        shapes are inferred and their parameters initialised, which is all that is needed here.
        """
        try:
            mx.nd.waitall()
        except mx.MXNetError:
            if not self._is_for_gpu:
                raise
            for output in as_list(outputs):  # A loss that reads its input must find something there.
                with contextlib.suppress(mx.MXNetError), mx.autograd.pause():
                    mx.nd.ones(output.shape, dtype=output.dtype, out=output.as_nd_ndarray()).wait_to_read()

    def _refusal(self, error: Exception) -> InputError:
        sample = self._sample
        shapes = dict(zip(sample.names, sample.shapes(sample.batch_size)))
        is_own_loss = self._loss is None and bool(sample.label_names)
        hint = " Without loss=, the Block is given the labels too, and must return the loss." * is_own_loss
        return InputError(f"the Block or its loss fails on a batch of the data, {shapes}: {gist(error)}.{hint}")
