"""What Symbols and Blocks have in common as the `net` of a Model."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
import numpy as np

from raymx import shipping
from raymx.engine import quirks
from raymx.engine.program import Program, Target, Weighting
from raymx.errors import InputError, listing, suggest

_losses = mx.gluon.loss


@dataclass(frozen=True)
class Options:
    """A Model's settings. See `raymx.Model`."""

    loss: Any
    initializer: Any
    data_names: tuple[str, ...] | None
    label_names: tuple[str, ...] | None
    fixed_param_names: tuple[str, ...]
    allow_missing: bool
    allow_extra: bool
    default_bucket_key: Any


def check_known(what: str, names: Collection[str], known: Collection[str], way_out: str = "") -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{what} has {name!r}, which the network lacks. {suggest(name, known)} {way_out}".strip())


def check_distinct(names: Sequence[str], what: str) -> None:
    if repeated := sorted({name for name in names if names.count(name) > 1} if len(set(names)) < len(names) else ()):
        raise InputError(f"{what} uses {listing(repeated)} more than once. Give each a name of its own.")


def checked_values(
    what: str, given: Mapping[str, Any] | None, known: Collection[str], options: Options
) -> dict[str, Any]:
    """Copies of the given parameters that the network has, as dense NDArrays."""
    if not isinstance(given or {}, Mapping):
        raise InputError(f"{what} must be a dict of arrays by name, not a {type(given).__name__}")
    if given and not options.allow_extra:
        check_known(what, given, known, "Pass allow_extra=True to ignore it.")
    values = {}
    for name, value in (given or {}).items():
        if name in known:
            dense = value.tostype("default").as_in_context(mx.cpu()) if isinstance(value, mx.nd.NDArray) else None
            values[name] = mx.nd.array(value) if dense is None else dense
    return values


def check_complete(what: str, missing: Sequence[str], options: Options) -> None:
    if missing and not options.allow_missing:
        raise InputError(f"{what} lacks {listing(missing)}. Pass allow_missing=True to initialise what is missing.")


def input_dtype(array: Any, readers: Collection[str], floating: str) -> str:
    """Ids that only an embedding reads stay integers, since float32 holds those up to 2**24 only."""
    return "int64" if array.dtype.kind in "iu" and readers and set(readers) <= {"Embedding"} else floating


def loss_target(loss: Any) -> Target:
    """What a loss function is after, as far as its class tells."""
    options = quirks.loss_options(loss)
    if isinstance(loss, _losses.SoftmaxCrossEntropyLoss) and options["sparse_label"]:
        return Target("loss", "classes", 0, axis=options["axis"], logits=True)
    if isinstance(loss, _losses.SigmoidBinaryCrossEntropyLoss):
        return Target("loss", "binary", 0, logits=not options["from_sigmoid"])
    if isinstance(loss, _losses.L2Loss | _losses.L1Loss | _losses.HuberLoss):
        return Target("loss", "regression", 0)
    return Target("loss", "loss", None)


def is_row_by_row(loss: Any) -> bool:
    return type(loss).__module__ == _losses.__name__ and quirks.loss_options(loss)["batch_axis"] == 0


def shippable_custom_ops(used: Collection[str] | None) -> dict[str, type]:
    """The registered CustomOps among `used`. If there is no telling which are, all those that pickle."""
    props = quirks.custom_ops()
    if used is not None:
        return quirks.CustomOps({name: prop for name, prop in props.items() if name in used})
    return quirks.CustomOps({name: prop for name, prop in props.items() if shipping.can_pack(prop)})


def as_numpy(value: Any) -> np.ndarray:
    return np.ascontiguousarray(value.asnumpy())


def limit_labels(program: Program, output_shapes: Sequence[tuple[int, ...]], label_shapes: Sequence[Any]) -> None:
    """Tell each label that names a class how many there are. One as large as the output holds probabilities."""
    first = len(program.inputs) - len(program.labels)
    for target in program.targets:
        if target.task in ("classes", "margins") and target.label < len(label_shapes):
            shape = output_shapes[target.output or 0]
            if shape and math.prod(shape) > math.prod(label_shapes[target.label]):
                classes = math.prod(shape[1:]) if target.axis is None else shape[target.axis]
                label = program.inputs[first + target.label]
                program.inputs[first + target.label] = replace(label, classes=classes, ignored=target.ignored)


def adopt_weightings(program: Program, weightings: list[Weighting]) -> None:
    program.weightings = weightings
    program.targets = [replace(target, summed=set(weightings) == {"sum"}) for target in program.targets]
