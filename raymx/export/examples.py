"""The inputs that an exported network is checked on."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Batch, InputForm, Sample
from raymx.errors import InputError, listing
from raymx.network.graph import Graph, attribute

_ROWS = 3
_SIDES = (224, 32, 28, 299, *range(1, 513))  # The usual ones first.


def made_up(symbol: Any, forms: Sequence[InputForm]) -> Sample:
    """Random rows: ids for an embedding, and numbers from 0 to 1 for anything else."""
    graph = Graph(symbol) if symbol is not None else None
    generator = np.random.default_rng(0)
    arrays = []
    for form in forms:
        shape = [_ROWS if size is None else size for size in form.shape]
        values: np.ndarray
        if graph and "Embedding" in graph.final_readers(form.name):
            values = generator.integers(0, _fewest_ids(graph), shape)
        else:
            values = generator.random(shape) if np.dtype(form.dtype).kind == "f" else generator.integers(0, 2, shape)
        arrays.append(values.astype(form.dtype))
    batch = Batch(arrays, [form.shape.index(None) for form in forms])
    return Sample(tuple(form.name for form in forms), (), batch, _ROWS)


def _fewest_ids(graph: Graph) -> int:
    return min(int(attribute(node, "input_dim")) for node in graph.nodes if node["op"] == "Embedding")


def guess_forms(symbol: Any, weights: Mapping[str, Any], names: Sequence[str]) -> list[InputForm]:
    """The first shape that the weights admit, for a network that was loaded without its data."""
    if symbol is not None and len(names) == 1:
        graph = Graph(symbol)
        dtype = "int64" if graph.final_readers(names[0]) == {"Embedding"} else "float32"
        for row_shape in _candidates(graph, weights):
            if fits(symbol, weights, {names[0]: (_ROWS, *row_shape)}):
                return [InputForm(names[0], (None, *row_shape), dtype)]
    raise InputError(
        f"the shape of {listing(names)} does not follow from the weights. Pass a few rows as example=, or give "
        "raymx export a --shape for each input."
    )


def _candidates(graph: Graph, weights: Mapping[str, Any]) -> Iterator[tuple[int, ...]]:
    """By the first layer that has a weight."""
    layers = (node for node in graph.nodes if node["op"] in ("FullyConnected", "Convolution", "Embedding"))
    layer = next(layers, None)
    if layer is None or (weight := weights.get(graph.nodes[layer["inputs"][1][0]]["name"])) is None:
        return
    if layer["op"] == "Embedding":
        yield from ((side,) for side in (*range(8, 513), *range(1, 8)))
    elif layer["op"] == "FullyConnected":
        yield (weight.shape[1],)
    else:
        channels = weight.shape[1] * int(attribute(layer, "num_group", "1"))
        yield from ((channels, *[side] * (weight.ndim - 2)) for side in _SIDES)


def fits(symbol: Any, weights: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the network takes inputs of these shapes."""
    known = {name: weights[name].shape for name in symbol.list_inputs() if name in weights}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symbol.infer_shape_partial(**known, **shapes)
    except mx.MXNetError:
        return False
    return True


def with_rows(batch: Batch, rows: int) -> Batch:
    return batch.pick(np.arange(rows) % batch.rows)


def resized(batch: Batch) -> Iterator[tuple[list[tuple[int, int]], list[Batch]]]:
    """For each axis but the rows', the batch at three other sizes of it: twice as long first, and both odd and even.

    Inputs that have the same size there, such as tokens and their mask, change together. With the batches come the
    (input, axis) pairs that have changed.
    """
    groups: dict[tuple[int, int], list[int]] = {}
    for place, (array, row_axis) in enumerate(zip(batch.arrays, batch.axes)):
        for axis, size in enumerate(array.shape):
            if axis != row_axis:
                groups.setdefault((axis, size), []).append(place)
    for (axis, size), places in groups.items():
        batches = [_with_size(batch, places, axis, other) for other in (2 * size, size + 1, size + 2)]
        yield [(place, axis) for place in places], batches


def _with_size(batch: Batch, places: Sequence[int], axis: int, size: int) -> Batch:
    arrays = list(batch.arrays)
    for place in places:
        arrays[place] = arrays[place].take(np.arange(size), axis, mode="wrap")
    return Batch(arrays, batch.axes)
