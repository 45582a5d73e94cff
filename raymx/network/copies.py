"""Copies of a Block and its loss, for a runner to give arrays of its own."""

from collections.abc import Collection
from types import FunctionType
from typing import Any

import mxnet as mx

from raymx import shipping
from raymx.mxnet_private import internals
from raymx.network.attributes import layers_of, value_of, variables_of


def parameters_of(block: Any, loss: Any) -> dict[str, Any]:
    owners = [each for each in (block, loss) if isinstance(each, mx.gluon.Block)]
    return {name: parameter for owner in owners for name, parameter in owner.collect_params().items()}


def blank_copy(block: Any, loss: Any) -> tuple[Any, Any, dict[str, Any]]:
    """A copy of both, and their parameters, which have no values. Either may be None.

    A function that names the Block, as a loss with a penalty on its weights does, is copied too, and names the copy.
    """
    layers = layers_of(block, loss)
    own = {id(each) for each in (*layers, *parameters_of(block, loss).values())}
    block, loss = shipping.clone(
        (block, loss), "the Block", copies=lambda function: _refers_to(function, own, set()), shares_arrays=False
    )
    parameters = parameters_of(block, loss)
    for parameter in parameters.values():
        internals.densify(parameter)
    internals.forget_graphs(block)
    internals.forget_graphs(loss)
    return block, loss, parameters


def _refers_to(thing: Any, wanted: Collection[int], seen: set[int]) -> bool:
    """`wanted` and `seen` are ids. It looks into a function's variables, and into containers of Gluon's objects."""
    if id(thing) in wanted:
        return True
    if id(thing) in seen:
        return False
    seen.add(id(thing))
    within: list[Any] = []
    if isinstance(thing, FunctionType):
        within = [value_of(owner, name) for _, owner, name in variables_of(thing)]
        within += [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    elif isinstance(thing, dict | mx.gluon.ParameterDict):
        within = list(thing.values())
    elif isinstance(thing, list | tuple):
        within = list(thing)
    return any(_refers_to(each, wanted, seen) for each in within)
