"""A hybridized Block of common layers, trained with its loss as one Symbol. That spares each pass Gluon's Python."""

import dataclasses
from typing import Any

import mxnet as mx

from raymx.mxnet_private import internals
from raymx.network.graph import Graph
from raymx.network.losses import as_list
from raymx.network.program import Outcome, Program
from raymx.network.symbol_runner import SymbolProgram, SymbolRunner

_losses = mx.gluon.loss
_PLAIN_LOSSES = (
    _losses.SoftmaxCrossEntropyLoss,
    _losses.SigmoidBinaryCrossEntropyLoss,
    _losses.L1Loss,
    _losses.L2Loss,
    _losses.HuberLoss,
)


def as_symbol_program(program: Program, block: Any, loss: Any) -> SymbolProgram | None:
    """None unless the Symbol is sure to compute what Gluon would. Its last output is the loss."""
    tensors = program.layout.tensors
    if not (
        type(loss) in _PLAIN_LOSSES
        and internals.runs_only_its_graph(block)
        and not internals.has_hooks(loss)
        and not (program.mode.shapes or any(each.sparse for each in program.inputs))
        and all(each.dtype == "float32" and each.kind != "sparse" for each in tensors)
        and not any(each.is_table for each in tensors)
        and [each.dtype for each in program.labels] == ["float32"]
    ):
        return None
    with mx.autograd.record():
        outputs = as_list(block(*(mx.sym.var(each.name) for each in program.inputs if not each.is_label)))
        if len(outputs) != 1 or len(outputs[0]) != 1 or not _is_plain(outputs[0], program):
            return None
        value = mx.sym.MakeLoss(loss(outputs[0], mx.sym.var(program.labels[0].name)))
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(Program)}
    fields.update(symbol=mx.sym.Group([outputs[0], value]), loss=None)
    return SymbolProgram(**fields, sym_gen=None, has_static_shapes=True)


def _is_plain(symbol: Any, program: Program) -> bool:
    graph = Graph(symbol)
    names = symbol.list_inputs()
    changing = {each.name for each in program.layout.tensors if each.kind == "aux"}
    is_alike = len(set(names)) == len(names) and changing == set(symbol.list_auxiliary_states())
    is_named_apart = {each.name for each in program.inputs}.isdisjoint(each.name for each in program.layout.tensors)
    return graph.is_row_by_row() and not graph.heads and not graph.may_be_sparse() and is_alike and is_named_apart


class BlockGraphRunner(SymbolRunner):
    def _outcome(self, *arguments: Any) -> Outcome:
        outcome = super()._outcome(*arguments)
        return outcome._replace(outputs=outcome.outputs[:1], losses=outcome.outputs[1:])
