"""Arrays in memory, of whatever library, matched with a network's inputs."""

import mmap
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Signature, is_sparse
from raymx.data.source import Source
from raymx.errors import InputError, listing, suggest

MOST_SHIPPED_MAP_BYTES = 1 << 30
Named = dict[str, Any]


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "ndim")


def to_numpy(value: Any) -> Any:
    """A NumPy array or a SciPy CSR matrix, with the values' own dtype."""
    if isinstance(value, mx.nd.NDArray):
        return value.asscipy() if value.stype == "csr" else value.asnumpy()
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if hasattr(value, "columns") and hasattr(value, "dtypes") and value.shape[1] > 1:
        if texts := [name for name, dtype in value.dtypes.items() if dtype.kind not in "biuf"]:
            raise InputError(f"column {listing(texts)} is not numeric. Encode it as numbers, or drop it.")
        if (array := value.to_numpy()).dtype.kind != "O":
            return array
        return value.to_numpy(np.float64, na_value=np.nan)
    try:
        return np.asanyarray(value) if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"the rows differ in length. Pad them, or pass batches from an iterator ({error})") from error


def numeric(name: str, array: Any) -> Any:
    if array.ndim == 0:
        raise InputError(f"input {name!r} must be an array with a row for each example, not {array!r}")
    if array.dtype.kind in "biuf":
        return array
    try:
        if array.dtype.kind == "O":
            return np.array(array.tolist(), np.float64)
    except (TypeError, ValueError):
        pass
    raise InputError(f"input {name!r} must hold numbers, but it holds {array.dtype} such as {array.flat[0]!r}")


def name_inputs(data: Any, labels: Any, signature: Signature) -> tuple[Named, Named]:
    """The data and the labels by name, in the network's order. Each may be an array, a list or a dict."""
    if isinstance(data, Mapping) and labels is None:
        if signature.labels is not None and not (signature.trained_on and signature.data):
            wanted = set(signature.labels)
        else:
            wanted = {
                name for name in data if (name not in signature.data if signature.data else name.endswith("label"))
            }
        labels = {name: array for name, array in data.items() if name in wanted} or None
        data = {name: array for name, array in data.items() if name not in wanted}
    named = _name(data, signature.data, "data", signature)
    absent = labels is None or (isinstance(labels, list | tuple | Mapping) and not labels)
    is_unwanted = signature.labels == () and not signature.trained_on
    return named, {} if absent or is_unwanted else _name(labels, signature.labels, "label", signature)


def _is_several(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and all(is_array(each) and each.ndim for each in given)


def _count(given: Any) -> int:
    return len(given) if isinstance(given, Mapping) or _is_several(given) else 1


def _name(given: Any, names: Sequence[str] | None, kind: str, signature: Signature) -> Named:
    if signature.trained_on and names is not None and _count(given) != len(names):
        names = names[: _count(given)] if kind == "data" and _count(given) < len(names) else None
    if isinstance(given, Mapping):
        for name in given:
            if names is not None and name not in names:
                known = [*(signature.data or ()), *(signature.labels or ())]
                raise InputError(f"the network has no {kind} input {name!r}. {suggest(name, known)}")
        if missing := [name for name in names or () if name not in given]:
            raise InputError(f"the data lack the network's {kind} input {listing(missing)}")
        return {name: to_numpy(given[name]) for name in names or given}
    arrays = list(given) if _is_several(given) else [given]
    names = names or ([kind] if len(arrays) == 1 else [f"{kind}{place}" for place in range(len(arrays))])
    if len(arrays) != len(names):
        raise InputError(f"the network's {kind} inputs are {listing(names)}, but {len(arrays)} array(s) were given")
    return {name: to_numpy(array) for name, array in zip(names, arrays)}


def rows_last(array: Any) -> Any:
    """A column-major array with its rows first."""
    return array.T.tocsr() if is_sparse(array) else np.moveaxis(array, -1, 0)


def orient(data: Named, labels: Named, layout: str) -> tuple[Named, Named]:
    """Put the rows first. Under "auto", they lie where the first input agrees with the first label."""
    if layout == "auto" and labels:
        X = next(iter(data.values()))
        y = next(iter(labels.values()))
        by_rows = X.shape[0] == y.shape[0]
        by_columns = X.ndim > 1 and X.shape[-1] == y.shape[-1]
        if by_rows and by_columns and X.ndim == 2 and y.ndim == 1 and X.shape[0] > 1:
            raise InputError(
                f"X has shape {X.shape}, so either axis could be its {y.shape[0]} rows. "
                'Pass layout="rowmajor" or layout="colmajor".'
            )
        layout = "colmajor" if by_columns and not by_rows and y.shape[-1] > 1 else "rowmajor"
    if layout != "colmajor":
        return data, labels
    data = {name: rows_last(array) for name, array in data.items()}
    rows = next(iter(data.values())).shape[0]
    return data, {name: rows_last(array) if array.shape[-1] == rows else array for name, array in labels.items()}


def common_rows(arrays: Named, axes: Sequence[int] | None = None) -> int:
    counts = {name: array.shape[axis] for (name, array), axis in zip(arrays.items(), axes or [0] * len(arrays))}
    if len(set(counts.values())) > 1:
        shapes = ", ".join(f"{name!r} has {counts[name]} (shape {array.shape})" for name, array in arrays.items())
        raise InputError(f"the inputs differ in their number of rows: {shapes}")
    return next(iter(counts.values()))


class ArraySource(Source):
    """Rows that lie in arrays in memory."""

    def __init__(self, data: Named, labels: Named, scale: float | None = None) -> None:
        self._rows = common_rows(data | labels)
        self._scale = scale
        self._inputs = len(data)
        self._arrays = [_for_shipping(array) for array in (data | labels).values()]

    def __len__(self) -> int:
        return self._rows

    @property
    def arrays(self) -> list[Any]:
        return [array.open() if isinstance(array, _MappedFile) else array for array in self._arrays]

    def take(self, rows: np.ndarray, seed: int) -> tuple[Any, Any]:
        arrays = [array[rows] if is_sparse(array) else array.take(rows, 0) for array in self.arrays]
        if self._scale is not None:
            arrays[0] = np.multiply(arrays[0], self._scale, dtype=np.float32)
        return arrays[: self._inputs], arrays[self._inputs :]


def _for_shipping(array: Any) -> Any:
    """Only a contiguous array is shared through the object store; any other would be copied for each worker."""
    if is_sparse(array):
        return array
    whole_file = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.flags.c_contiguous
    if whole_file and array.mode != "c" and array.nbytes > MOST_SHIPPED_MAP_BYTES:
        return _MappedFile(array)
    return np.ascontiguousarray(array)


class _MappedFile:
    """A memory-mapped array too large to ship. Each worker maps the file itself."""

    def __init__(self, array: Any) -> None:
        self._form = (os.fspath(array.filename), array.dtype, "r", array.offset, array.shape)
        self._array: np.ndarray | None = np.asarray(array)

    def __getstate__(self) -> dict[str, Any]:
        return {"_form": self._form, "_array": None}

    def open(self) -> np.ndarray:
        if self._array is None:
            try:
                self._array = np.asarray(np.memmap(*self._form))  # type: ignore[call-overload]
            except (OSError, ValueError) as error:
                raise InputError(
                    f"cannot map {self._form[0]} on {socket.gethostname()}: {error}. A memory-mapped array of over "
                    f"{MOST_SHIPPED_MAP_BYTES >> 30} GiB is not shipped: put the file at that path on every node."
                ) from error
        return self._array
