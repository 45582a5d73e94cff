"""Writes an exported network. A file is left only once it has been run, and has given what `predict` gives."""

import json
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Batch
from raymx.data.source import Schema
from raymx.errors import InputError, gist, import_extra
from raymx.export import examples
from raymx.export.inference import Network, difference
from raymx.mxnet_private.arrays import to_ndarray
from raymx.mxnet_private.library import filtered_stderr

_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3  # Of the largest value in an output.
_HALF_TOLERANCE = 2e-2
Run = Callable[[Batch], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Export:
    """A network, with what its files are checked against."""

    network: Network
    input_names: Sequence[str]
    example: Batch
    is_guessed: bool  # Whether the example's shape is only one that fits.
    predict: Run
    schema: Schema


def write(export: Export, path: str) -> None:
    folder = Path(path).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".raymx-", dir=folder) as trial:
            tried = os.path.join(trial, Path(path).name)
            if path.lower().endswith(".onnx"):
                _write_onnx(export, tried)
            else:
                _write_mxnet(export, tried)
                Path(f"{path}-schema.json").unlink(missing_ok=True)
            for name in os.listdir(trial):
                os.replace(os.path.join(trial, name), folder / name)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _write_mxnet(export: Export, prefix: str) -> None:
    network = export.network
    aux = network.symbol.list_auxiliary_states()
    params = {f"{'aux' if name in aux else 'arg'}:{name}": to_ndarray(each) for name, each in network.weights.items()}
    network.symbol.save(f"{prefix}-symbol.json", remove_amp_cast=False)
    mx.nd.save(f"{prefix}-0000.params", params)
    if export.schema != Schema():
        Path(f"{prefix}-schema.json").write_text(export.schema.to_json(), "utf-8")
    symbol = mx.sym.load(f"{prefix}-symbol.json")
    saved = {key.partition(":")[2]: each for key, each in dict(mx.nd.load(f"{prefix}-0000.params")).items()}

    def run(batch: Batch) -> list[np.ndarray]:
        arrays = saved | {name: to_ndarray(each) for name, each in zip(export.input_names, batch.arrays)}
        arguments = [arrays[name].copy() for name in symbol.list_arguments()]  # Inference reorders weights in place.
        with filtered_stderr():
            executor = symbol.bind(mx.cpu(), arguments, aux_states=[arrays[name] for name in aux], grad_req="null")
        return [each.asnumpy() for each in executor.forward()]

    _check(export, run, "MXNet")


def _write_onnx(export: Export, path: str) -> None:
    onnxruntime = import_extra("onnxruntime", "onnx")
    import_extra("onnx", "onnx")
    from raymx.export import onnx_graph

    def open_session() -> Run:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised too.
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base class of their own.
            raise InputError(f"ONNX Runtime cannot load the exported network: {gist(error)}") from error
        return lambda batch: session.run(None, dict(zip(export.input_names, batch.arrays)))

    described = {"classes": export.schema.classes, "features": export.schema.features}
    metadata = {name: json.dumps(each, ensure_ascii=False) for name, each in described.items() if each}
    model = onnx_graph.convert(export.network, dict(zip(export.input_names, export.example.arrays)), metadata)
    onnx_graph.declare_axes(model, _declared_shapes(export, open_session()))
    _check(export, open_session(), "ONNX Runtime")
    Path(path).write_bytes(model.SerializeToString())


def _declared_shapes(export: Export, run: Run) -> list[list[int | str]]:
    """An axis is left free if it may vary, or its size is a guess, and the file is right at other sizes of it."""
    example = export.example
    shapes: list[list[int | str]] = [list(array.shape) for array in example.arrays]
    for shape, row_axis in zip(shapes, example.axes):
        shape[row_axis] = "batch"
    for axes, batches in examples.resized(examples.with_rows(example, 1)):
        taken = [each for each in batches if _takes(export, each)]
        may_vary = _takes(export, batches[0]) or (export.is_guessed and axes[0][1] > 1)
        if may_vary and not any(_fault(export, run, each) for each in taken):
            for place, axis in axes:
                shapes[place][axis] = f"axis{axis}"
    return shapes


def _takes(export: Export, batch: Batch) -> bool:
    shapes = {name: array.shape for name, array in zip(export.input_names, batch.arrays)}
    return examples.fits(export.network.symbol, export.network.weights, shapes)


def _check(export: Export, run: Run, runtime: str) -> None:
    for rows in _BATCH_SIZES:
        if fault := _fault(export, run, examples.with_rows(export.example, rows)):
            raise InputError(f"nothing was exported: in {runtime}, with a batch of {rows}, {fault}")


def _fault(export: Export, run: Run, batch: Batch) -> str | None:
    """How the exported network's answer differs from `predict`'s, if it does."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            predicted: Sequence[Any] = export.predict(batch)
            found = run(batch)
    except Exception as error:
        return f"the network fails: {gist(error)}"
    has_halves = any(each.dtype == np.float16 for each in export.network.weights.values())
    for place, (output, source) in enumerate(zip(found, export.network.outputs)):
        expected = predicted[source]
        if output.shape != expected.shape:
            return f"output {place} has shape {output.shape}, where predict gives {expected.shape}"
        if (error_share := difference(output, expected)) > (_HALF_TOLERANCE if has_halves else _TOLERANCE):
            return (
                f"output {place} differs from predict's by {error_share:.2g} of its largest value. The network may "
                "draw random numbers, or have a layer that is not converted rightly."
            )
    return None
