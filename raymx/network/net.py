"""What Symbols and Blocks have in common as the `net` of a Model."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
import numpy as np

from raymx import limits, shipping
from raymx.batch import Input, Sample, is_sparse
from raymx.errors import InputError, listing, suggest
from raymx.mxnet_private import gluon_blocks, pickling
from raymx.network.losses import argument_counts
from raymx.network.program import Program, Target

_losses = mx.gluon.loss
_MOST_VALUES = (1 << 31) - 1  # In one array, unless MXNet is built for more.
_TRIED_ROWS = 8


@dataclass(frozen=True)
class ModelOptions:
    """A Model's settings. See `raymx.Model`."""

    loss: Any
    initializer: Any
    data_names: tuple[str, ...] | None
    label_names: tuple[str, ...] | None
    fixed_param_names: tuple[str, ...]
    allow_missing: bool
    allow_extra: bool
    default_bucket_key: Any
    sync_batch_norm: bool | None = None


def check_known(what: str, names: Collection[str], known: Collection[str], way_out: str = "") -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{what} has {name!r}, which the network lacks. {suggest(name, known)} {way_out}".strip())


def check_distinct(names: Sequence[str], what: str) -> None:
    if repeated := sorted({name for name in names if names.count(name) > 1} if len(set(names)) < len(names) else ()):
        raise InputError(f"{what} uses {listing(repeated)} more than once. Give each a name of its own.")


def checked_values(
    what: str, given: Mapping[str, Any] | None, known: Collection[str], options: ModelOptions
) -> dict[str, Any]:
    """Copies of the given parameters that the network has, as dense NDArrays."""
    if not isinstance(given or {}, Mapping):
        raise InputError(f"{what} must be a dict of arrays by name, not a {type(given).__name__}")
    if given and not options.allow_extra:
        check_known(what, given, known, "Pass allow_extra=True to ignore it.")
    values = {}
    for name, value in (given or {}).items():
        if name in known:
            check_dtype(name, getattr(value, "dtype", None))
            values[name] = on_host(value) if isinstance(value, mx.nd.NDArray) else mx.nd.array(value)
    return values


def on_host(value: Any) -> Any:
    """A dense copy, as a classic NDArray."""
    return value.as_nd_ndarray().tostype("default").as_in_context(mx.cpu())


def check_dtype(name: str, dtype: Any) -> None:
    if "bfloat16" in str(dtype):
        raise InputError(f"{name!r} is bfloat16, which raymx does not train or run. Cast the network to float32.")


def check_amp(*, is_block: bool) -> None:
    """`amp.init` changes the operators of the process that calls it. A Symbol keeps that, and a Block does not."""
    dtype = gluon_blocks.amp_dtype()
    if dtype == "bfloat16":
        raise InputError("amp.init('bfloat16') is on, and raymx does not train in bfloat16. Leave that call out.")
    if dtype and is_block:
        logging.getLogger("raymx").info("the workers compute in the Block's own dtypes, without amp.init's casts")


def check_complete(what: str, missing: Sequence[str], options: ModelOptions) -> None:
    if missing and not options.allow_missing:
        raise InputError(f"{what} lacks {listing(missing)}. Pass allow_missing=True to initialise what is missing.")


def check_sizes(parameters: Mapping[str, tuple[Sequence[int], Any]], tables: Collection[str] = ()) -> None:
    """Takes each parameter's shape and dtype, by name. The driver holds two copies of all but the `tables`."""
    if not parameters:
        return
    largest = max(parameters, key=lambda name: math.prod(parameters[name][0]))
    shape = tuple(parameters[largest][0])
    way_out = "Check the width of the data, such as a LibSVM file's largest index, and the sizes of the layers."
    if math.prod(shape) > _MOST_VALUES and not mx.runtime.Features().is_enabled("INT64_TENSOR_SIZE"):
        raise InputError(f"{largest!r} would have shape {shape}, and MXNet's arrays hold under 2**31 values. {way_out}")
    if any(name in parameters for name in tables):
        check_sizes({name: each for name, each in parameters.items() if name not in tables})
        return
    nbytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in parameters.values())
    limits.check_fits(2 * nbytes, f"two copies of the parameters, with {largest!r} of shape {shape},", way_out)


def check_widths(inputs: Sequence[Input], sample: Sample) -> None:
    """Sparse rows cost nothing, however wide, until an input needs them dense."""
    for each, array in zip(inputs, sample.batch.arrays):
        if is_sparse(array) and not each.sparse:
            rows = min(_TRIED_ROWS, array.shape[0])
            limits.check_fits(
                rows * array.shape[1] * array.dtype.itemsize,
                f"{rows} dense row(s) of {each.name!r}, which is {array.shape[1]} wide,",
                "Check the width of the data, such as a LibSVM file's largest index, or read it with a sparse dot.",
            )


def input_dtype(array: Any, readers: Collection[str], floating: str) -> str:
    """Ids that only an embedding reads stay integers, since float32 holds those up to 2**24 only."""
    return "int64" if array.dtype.kind in "iu" and readers and set(readers) <= {"Embedding"} else floating


def loss_target(loss: Any, labels: int) -> Target:
    """What a loss function is after, as far as its class tells."""
    options = gluon_blocks.loss_options(loss)
    mask = 1 if labels == 2 else None
    if isinstance(loss, _losses.SoftmaxCrossEntropyLoss) and options["sparse_label"]:
        return Target("loss", "classes", 0, axis=options["axis"], logits=True, mask=mask)
    if isinstance(loss, _losses.SigmoidBinaryCrossEntropyLoss):
        return Target("loss", "binary", 0, logits=not options["from_sigmoid"], mask=mask)
    if isinstance(loss, _losses.L2Loss | _losses.L1Loss | _losses.HuberLoss):
        return Target("loss", "regression", 0, mask=mask)
    return Target("loss", "loss", None)


def is_gluons_own(loss: Any) -> bool:
    return type(loss).__module__ == _losses.__name__


def labels_taken(loss: Any) -> int | None:
    """How many labels a loss function takes, if its signature says."""
    least, most = (1, 1) if loss is sum else argument_counts(loss)
    return least - 1 if least > 1 or most == 1 else None


def shippable_custom_ops(used: Collection[str] | None) -> dict[str, type]:
    """The registered CustomOps among `used`. If there is no telling which are, all those that pickle."""
    props = pickling.custom_ops()
    if used is not None:
        return pickling.CustomOps({name: prop for name, prop in props.items() if name in used})
    return pickling.CustomOps({name: prop for name, prop in props.items() if shipping.can_pack(prop)})


def as_numpy(value: Any) -> np.ndarray:
    return np.asarray(value.asnumpy(), order="C")


def limit_labels(program: Program, output_shapes: Sequence[tuple[int, ...]], label_shapes: Sequence[Any]) -> None:
    """Tell each label that names a class how many there are. One as large as the output holds probabilities."""
    first = len(program.inputs) - len(program.labels)
    for target in program.targets:
        if target.task in ("classes", "margins") and target.label < len(label_shapes):
            shape = output_shapes[target.output or 0]
            if shape and math.prod(shape) > math.prod(label_shapes[target.label]):
                classes = math.prod(shape[1:]) if target.axis is None else shape[target.axis]
                label = program.inputs[first + target.label]
                mask = None if target.mask is None else first + target.mask
                program.inputs[first + target.label] = replace(
                    label, classes=classes, ignored=target.ignored, mask=mask
                )
