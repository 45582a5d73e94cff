"""Rows that count their uses, and files that hold them."""

import io
import struct

import mxnet as mx
import numpy as np
from PIL import Image

ROWS = 103  # In batches of 5, more than MXNet's iterators read ahead.
ONE_HOT = np.eye(ROWS, dtype="float32")
ZEROS = np.zeros(ROWS, "float32")


def counter():
    """Row i is the unit vector i, so weight i counts the row's uses."""
    weight = mx.sym.var("uses_weight", init=mx.init.Zero())
    scores = mx.sym.FullyConnected(mx.sym.var("data"), weight, num_hidden=1, no_bias=True)
    return mx.sym.MakeLoss(mx.sym.var("softmax_label") - mx.sym.reshape(scores, -1))


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def idx_bytes(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def png(row):
    Image.fromarray(row[None].astype("uint8")).save(file := io.BytesIO(), "png")
    return file.getvalue()


def rec_file(folder, payloads=None):
    """Row i is a 1 x 103 grey image whose pixel i is 1."""
    writer = mx.recordio.MXIndexedRecordIO(str(folder / "rows.idx"), str(folder / "rows.rec"), "w")
    for row, payload in enumerate(payloads or [png(each) for each in ONE_HOT]):
        writer.write_idx(row, mx.recordio.pack(mx.recordio.IRHeader(0, 0.0, row, 0), payload))
    writer.close()
    return str(folder / "rows.rec")
