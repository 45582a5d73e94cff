"""MXNet's converter to ONNX, one layer at a time, with what it needs of an `onnx` that has since changed."""

import logging
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph
from mxnet.onnx.mx2onnx._op_translations import _op_translations_opset12

from raymx.mxnet_private import patches

OPSET = 13  # The newest that MXNet writes.


class Value(NamedTuple):
    """One output of a layer, as the converter looks it up."""

    name: str
    dtype: np.dtype


@patches.once
def _prepare() -> None:
    """onnx 1.19 dropped `onnx.mapping`. The converter's warnings are of mistakes that an export's check would find."""
    import onnx

    dtypes = map(np.dtype, "?bhilBHILefd")  # Booleans, integers and floats, of each size.
    codes = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes}
    mapping = types.SimpleNamespace(
        NP_TYPE_TO_TENSOR_TYPE=codes, TENSOR_TYPE_TO_NP_TYPE={code: dtype for dtype, code in codes.items()}
    )
    patches.replace(onnx, "mapping", mapping)
    patches.replace(_op_translations_opset12, "logging", logging.Logger("mxnet.onnx", logging.ERROR))


def is_known(op: str) -> bool:
    return any(op in converters for converters in MXNetGraph.registry_.values())


def convert(
    nodes: Sequence[dict[str, Any]], at: int, values: Sequence[Sequence[Value]], constants: list[Any]
) -> list[Any]:
    """The ONNX nodes of `nodes[at]`, given the `values` of those before. The constants that they read are appended."""
    _prepare()
    converted, _ = MXNetGraph.convert_layer(
        nodes[at],
        is_input=False,
        mx_graph=nodes,
        weights={},
        proc_nodes=[],
        initializer=constants,
        outputs_lookup=values,
        idx=at,
        opset_version=OPSET,
    )
    return [each for each in converted if hasattr(each, "op_type")]  # It describes some constants too.
