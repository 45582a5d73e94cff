"""Writes Fashion-MNIST as Parquet files, and trains from them through Ray Data. Needs the `data` extra."""

import argparse
from pathlib import Path

import mxnet as mx
import numpy as np
import pyarrow
import pyarrow.parquet
import ray
from fashion_mnist import mlp, read

import raymx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="the folder with Fashion-MNIST's idx files")
parser.add_argument("--out", type=Path, default="runs/parquet", help="where the Parquet files go")
parser.add_argument("--rows", type=int, default=60_000)
args = parser.parse_args()

rows = read(args.data, "train")
args.out.mkdir(parents=True, exist_ok=True)
for start in range(0, args.rows, 5000):
    pixels = pyarrow.FixedSizeListArray.from_arrays(rows.X[start : start + 5000].ravel(), 784)
    pyarrow.parquet.write_table(
        pyarrow.table({"pixels": pixels, "label": rows.y[start : start + 5000]}), args.out / f"{start}.parquet"
    )


def as_inputs(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"data": np.stack(batch["pixels"]).reshape(-1, 1, 28, 28) / np.float32(255), "softmax_label": batch["label"]}


dataset = ray.data.read_parquet(str(args.out.resolve())).map_batches(as_inputs)
with raymx.Trainer(raymx.Model(mlp(), initializer=mx.init.Xavier()), optimizer="adam", workers=2) as trainer:
    model = trainer.fit(dataset, num_epoch=2).model
print(f"accuracy {model.score(read(args.data, 't10k'))['accuracy']:.4f}")
