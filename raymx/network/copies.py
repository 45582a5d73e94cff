"""Copies of a Block and its loss, for a runner to give arrays of its own."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

import mxnet as mx

from raymx import shipping
from raymx.errors import InputError
from raymx.mxnet_private import internals
from raymx.network.attributes import gluon_objects_in, layers_of


def own_parameters_of(block: Any, loss: Any) -> dict[str, Any]:
    owners = [each for each in (block, loss) if isinstance(each, mx.gluon.Block)]
    return {name: parameter for owner in owners for name, parameter in owner.collect_params().items()}


def parameters_of(block: Any, loss: Any) -> dict[str, Any]:
    """Their own, and then those of other Blocks that they call."""
    parameters = own_parameters_of(block, loss)
    for layer in layers_of(block, loss):
        parameters |= {name: each for name, each in layer.params.items() if name not in parameters}
    return parameters


def check_distinct_names(block: Any, loss: Any) -> None:
    parameters = parameters_of(block, loss)
    for layer in layers_of(block, loss):
        for name in (name for name, each in layer.params.items() if parameters[name] is not each):
            raise InputError(
                f"the Block and its loss use two parameters that are both named {name!r}. Give one of their Blocks "
                "another prefix."
            )


def forget_graphs(layers: Iterable[Any]) -> None:
    for layer in layers:
        internals.forget_graph(layer)


def blank_copy(block: Any, loss: Any, *, keeps_graphs: bool = False) -> tuple[Any, Any, dict[str, Any]]:
    """A copy of both, and their parameters, which have no values. Either may be None.

    A function that names one of their Blocks, as a loss with a penalty on weights does, is copied and names the copy.
    Unless it `keeps_graphs`, hybridized layers trace themselves anew.
    """
    copied = {id(each) for each in (*layers_of(block, loss), *parameters_of(block, loss).values())}

    def names_one(function: FunctionType) -> bool:
        return any(id(each) in copied for each in gluon_objects_in(function, set()))

    block, loss = shipping.clone((block, loss), "the Block", copies=names_one, shares_arrays=False)
    parameters = parameters_of(block, loss)
    for parameter in parameters.values():
        internals.densify(parameter)
    if not keeps_graphs:
        forget_graphs(layers_of(block, loss))
    return block, loss, parameters
