"""MXNet's RecordIO files of images, as `im2rec` writes them.

A record is one or more parts, each a magic number, 3 bits of flag, 29 of length, and data padded to 4 bytes. Its
data are a 24-byte header, any labels beyond the first, and an encoded image.
"""

import inspect
import os
import socket
import struct
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import mxnet as mx
import numpy as np

from raymx.data.dataset import DatasetSource
from raymx.data.files import PathLike, read_text
from raymx.data.source import Source
from raymx.errors import InputError, gist
from raymx.mxnet_private.arrays import view
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.mxnet_private.short_cuts import ImageDecoder

_MAGIC = 0xCED7230A
_PART = struct.Struct("<II")
_HEADER = struct.Struct("<IfQQ")
_UNDECODABLE = (struct.error, ValueError, mx.MXNetError)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


def read_recordio(
    path: PathLike, transform: Callable[..., Any] | None = None, *, path_imglist: PathLike | None = None
) -> Source:
    """Images that each worker decodes for itself. Records without a picture are left out.

    Args:
        path: The `.rec` file, which every node needs at this path. It needs no `.idx`.
        transform: `transform(image)` or `transform(image, label)` gets RGB bytes as (H, W, 3). Without one, images are
            (3, H, W), from 0 to 255.
        path_imglist: A `.lst` file whose labels replace the records' own.
    """
    records = RecordFile(path)
    labels = None if path_imglist is None else _listed_labels(path_imglist, records)
    images = _Images(records, transform, labels)
    return _PlainImages(images, may_draw=False) if transform is None else DatasetSource(images)


def _listed_labels(path: PathLike, records: "RecordFile") -> list[np.ndarray]:
    """Each picture's labels, from lines of an id, the labels and a file name, parted by tabs."""
    by_id = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            image_id, *labels = line.strip().split("\t")[:-1] or [""]
            try:
                by_id[int(image_id)] = np.array(labels or [""], np.float32).squeeze()
            except ValueError:
                raise InputError(
                    f"{path}, line {number}: a line is an id, labels and a file, parted by tabs."
                ) from None
    if missing := [image_id for image_id in records.ids.tolist() if image_id not in by_id]:
        raise InputError(f"{path} has no line for the id {missing[0]} of {records.path}. Are they of one set?")
    return [by_id[image_id] for image_id in records.ids.tolist()]


class RecordFile:
    """A RecordIO file, with the place of each record.

    The records are found by walking the file, which also proves it whole; an .idx beside it is not needed.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._fd: int | None = None
        try:
            self._size = os.path.getsize(self.path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        offsets = array("q")
        pictures = array("q")
        ids = array("Q")
        label_counts = set()
        offset = 0
        while offset < self._size:
            offsets.append(offset)
            spans, offset = self._parts(offset, len(offsets) - 1)
            header = self._read(spans, _HEADER.size)
            label_count, _, image_id, _ = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if len(spans) > 1 or spans[0][1] != _HEADER.size + 4 * label_count:
                pictures.append(len(offsets) - 1)
                ids.append(image_id)
                label_counts.add(label_count)
        if not pictures:
            raise InputError(f"{path} has no records" + " with a picture" * bool(offsets))
        self._offsets = np.append(offsets, self._size)
        self.pictures = np.array(pictures)  # The records that hold one. InsightFace's files have others, as an index.
        self.ids = np.array(ids)
        self.has_plain_labels = 0 in label_counts  # A header may hold one label itself, or say how many follow it.

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fd": None}

    def __getitem__(self, record: int) -> bytes:
        """A record of one part, as nearly all are, takes one read."""
        offset, end = self._offsets[record : record + 2].tolist()
        data = os.pread(self._open(), end - offset, offset)
        magic, word = _PART.unpack_from(data.ljust(_PART.size))
        if magic == _MAGIC and word >> 29 == _WHOLE and _PART.size + word <= len(data):
            return data[_PART.size : _PART.size + word]
        return self._read(self._parts(offset, record)[0], 1 << 40)

    def _read(self, spans: list[tuple[int, int]], most_bytes: int) -> bytes:
        parts = (os.pread(self._open(), min(length, most_bytes), start) for start, length in spans)
        return struct.pack("<I", _MAGIC).join(parts)[:most_bytes]

    def _open(self) -> int:
        if self._fd is None:
            try:
                if (size := os.path.getsize(self.path)) != self._size:
                    raise OSError(0, f"it has {size} bytes there, and {self._size} on the driver")
                self._fd = os.open(self.path, os.O_RDONLY)
            except OSError as error:
                raise InputError(
                    f"cannot read {self.path} on {socket.gethostname()}: {error.strerror}. Copy it to that path on "
                    "every node (file_mounts in cluster.yaml does), or put it on a shared disk."
                ) from error
            weakref.finalize(self, os.close, self._fd)
        return self._fd

    def _parts(self, offset: int, record: int) -> tuple[list[tuple[int, int]], int]:
        """The start and length of each part of the record at `offset`, and where the next record starts."""
        spans: list[tuple[int, int]] = []
        while True:
            head = os.pread(self._open(), _PART.size, offset)
            magic, word = _PART.unpack(head) if len(head) == _PART.size else (_MAGIC, (1 << 29) - 1)
            flag = word >> 29
            length = word & ((1 << 29) - 1)
            if magic == _MAGIC and offset + _PART.size + length > self._size:
                raise InputError(f"{self.path} is truncated in record {record}. Copy or pack it again.")
            if magic != _MAGIC or flag not in ((_MIDDLE, _LAST) if spans else (_WHOLE, _FIRST)):
                raise InputError(f"{self.path} is damaged at record {record}, byte {offset}, or is no RecordIO file")
            spans.append((offset + _PART.size, length))
            offset += _PART.size + length + -length % 4
            if flag in (_WHOLE, _LAST):
                return spans, offset


class _Images:
    """The images of a RecordIO file, each decoded when it is asked for."""

    def __init__(
        self, records: RecordFile, transform: Callable[..., Any] | None, labels: list[np.ndarray] | None
    ) -> None:
        self._records = records
        self._pictures = records.pictures
        self._transform = transform
        self._labels = labels
        self._takes_label = transform is not None and _required_arguments(transform) >= 2

    def __len__(self) -> int:
        return len(self._pictures)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_decoder"}

    @cached_property
    def _decoder(self) -> ImageDecoder:
        return ImageDecoder()

    def _split(self, row: int) -> tuple[bytes, Any]:
        """The encoded image, and the label: a number or an array."""
        data = self._records[self._pictures[row]]
        count, label, _, _ = _HEADER.unpack_from(data)
        if self._labels is not None:
            label = self._labels[row]
        elif count:
            label = np.frombuffer(data, np.float32, count, _HEADER.size)
            label = label.squeeze() if count == 1 and self._records.has_plain_labels else label
        return data[_HEADER.size + 4 * count :], label

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        try:
            encoded, label = self._split(row)
            pixels = self._decoder.decode(encoded)
        except _UNDECODABLE as error:
            raise InputError(
                f"record {self._pictures[row]} of {self._records.path} is no image that decodes: {gist(error)}"
            ) from error
        label = np.float32(label) if isinstance(label, float) else label
        if self._transform is None:
            return pixels.transpose(2, 0, 1), label
        image = NumpyMode.current().convert(view(pixels))
        return self._transform(image, label) if self._takes_label else (self._transform(image), label)

    def as_batch(self, rows: Sequence[int]) -> list[np.ndarray] | None:
        """The images, untransformed and decoded in place, and their labels. None if any is unlike the first, or bad."""
        decoder = self._decoder
        try:
            images, labels = zip(*map(self._split, rows))
            shape = decoder.load(images[0])
            pixels = np.empty((len(rows), *shape), np.uint8)
            address = pixels.ctypes.data
            nbytes = pixels[0].size
            for place, encoded in enumerate(images):
                if place and decoder.load(encoded) != shape:
                    return None
                decoder.copy_to(address + place * nbytes, nbytes)
            are_alike = len({getattr(label, "shape", ()) for label in labels}) == 1
            return [pixels.transpose(0, 3, 1, 2), np.array(labels, np.float32)] if are_alike else None
        except _UNDECODABLE:
            return None


class _PlainImages(DatasetSource):
    """Images with no transform. A batch that has something wrong is read again row by row, which names it."""

    def _arrays(self, rows: np.ndarray, seed: int) -> list[np.ndarray]:
        batch = None if self.batchify_fn else self.dataset.as_batch(rows.tolist())
        return batch or super()._arrays(rows, seed)


def _required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
