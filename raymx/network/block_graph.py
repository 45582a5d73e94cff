"""A hybridized Block of common layers, trained as a Symbol. That spares each pass Gluon's Python."""

import dataclasses
from typing import Any

import mxnet as mx

from raymx.mxnet_private import internals
from raymx.network.attributes import gluon_objects_held_by, layers_of
from raymx.network.graph import Graph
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
    """None unless the Symbol is sure to compute what Gluon would. A plain loss becomes its last output."""
    tensors = program.layout.tensors
    if not (
        loss is not None
        and _has_no_parameters(loss)
        and internals.runs_only_its_graph(block)
        and not (program.mode.shapes or any(each.sparse for each in program.inputs))
        and all(each.dtype == "float32" and each.kind != "sparse" for each in tensors)
        and not any(each.is_table for each in tensors)
        and [each.dtype for each in program.labels] == ["float32"]
    ):
        return None
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(Program)}
    with mx.autograd.record():
        output = block(*(mx.sym.var(each.name) for each in program.inputs if not each.is_label))
        if not isinstance(output, mx.sym.Symbol) or len(output) != 1 or not _is_plain(output, program):
            return None
        if type(loss) not in _PLAIN_LOSSES or internals.has_hooks(loss):
            fields.update(symbol=output, loss=loss)
            return SymbolProgram(**fields, sym_gen=None, loss_may_draw=True)
        value = mx.sym.MakeLoss(loss(output, mx.sym.var(program.labels[0].name)))
    fields.update(symbol=mx.sym.Group([output, value]), loss=None)
    return SymbolProgram(**fields, sym_gen=None, has_static_shapes=True)


def _has_no_parameters(loss: Any) -> bool:
    """Neither its own, nor those of a Block that it holds or names."""
    held = [loss] if isinstance(loss, mx.gluon.Block) else []
    named = [each for layer in [loss, *layers_of(None, loss)] for each in gluon_objects_held_by(layer)]
    return not any(isinstance(each, mx.gluon.Parameter) or each.collect_params().keys() for each in held + named)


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
        if self._loss is not None:
            return outcome
        return outcome._replace(outputs=outcome.outputs[:1], losses=outcome.outputs[1:])
