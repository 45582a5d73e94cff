"""Packs Fashion-MNIST as RecordIO, and trains from that file with random shifts and flips made on the workers."""

import argparse
import io
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from fashion_mnist import mlp, read
from PIL import Image

import raymx


def png(image: np.ndarray) -> bytes:
    Image.fromarray(image).save(file := io.BytesIO(), "png")
    return file.getvalue()


def pack(rows: Any, count: int, path: Path) -> str:
    """As MXNet's im2rec would."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = mx.recordio.MXRecordIO(str(path), "w")
    for number, (image, label) in enumerate(zip(rows.X[:count], rows.y)):
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, float(label), number, 0), png(image[0])))
    writer.close()
    return str(path)


def plain(image: Any) -> np.ndarray:
    return image.asnumpy()[None, :, :, 0] / np.float32(255)


def augmented(image: Any) -> np.ndarray:
    """raymx seeds NumPy for each row and epoch, so a replayed step sees the same pixels."""
    shifted = np.roll(plain(image), np.random.randint(-1, 2, size=2), axis=(1, 2))
    return shifted[:, :, ::-1] if np.random.rand() < 0.5 else shifted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with Fashion-MNIST's idx files")
    parser.add_argument("--out", type=Path, default="runs/recordio", help="where the .rec files go")
    parser.add_argument("--rows", type=int, default=60_000)
    args = parser.parse_args()
    train = raymx.data.read_recordio(pack(read(args.data, "train"), args.rows, args.out / "train.rec"), augmented)
    test = raymx.data.read_recordio(pack(read(args.data, "t10k"), args.rows // 6, args.out / "test.rec"), plain)
    with raymx.Trainer(raymx.Model(mlp(), initializer=mx.init.Xavier()), optimizer="adam", workers=2) as trainer:
        print(f"accuracy {trainer.fit(train, num_epoch=3, eval_data=test).history[-1]['val-accuracy']:.4f}")


if __name__ == "__main__":
    main()
