"""Gives GluonCV's CIFAR-10 ResNet-20 a new head for Fashion-MNIST, and freezes all but its last stage."""

import argparse
from pathlib import Path

import mxnet as mx
import numpy as np
from fashion_mnist import read

import raymx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help="the prefix of cifar_resnet20_v1-symbol.json")
parser.add_argument("--data", type=Path, required=True, help="the folder with Fashion-MNIST's idx files")
parser.add_argument("--rows", type=int, default=10_000)
args = parser.parse_args()


def as_cifar(part: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    images = read(args.data, part)
    padded = np.pad(images.X[:rows], ((0, 0), (0, 0), (2, 2), (2, 2))).repeat(3, axis=1)
    return (padded / np.float32(255) - 0.3) / 0.35, images.y[:rows]


pretrained = raymx.Model.load(args.model)
layers = pretrained.symbol.get_internals()
features = layers[[name for name in layers.list_outputs() if "pool" in name][-1]]
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(features, num_hidden=10, name="head"), name="softmax")
frozen = [name for name in features.list_arguments() if name != "data" and "stage3" not in name]
model = raymx.Model(
    net,
    arg_params=pretrained.arg_params,
    aux_params=pretrained.aux_params,
    allow_missing=True,
    allow_extra=True,
    fixed_param_names=frozen,
)
with raymx.Trainer(model, optimizer="adam", optimizer_params={"learning_rate": 0.003}, workers=2) as trainer:
    result = trainer.fit(
        *as_cifar("train", args.rows), num_epoch=1, batch_size=32, eval_data=as_cifar("t10k", args.rows // 5)
    )
moved = sum(
    not np.array_equal(result.model.arg_params[name].asnumpy(), pretrained.arg_params[name].asnumpy())
    for name in frozen
)
print(f"{len(frozen)} frozen parameters, of which changed {moved}")
print(f"accuracy {result.history[-1]['val-accuracy']:.4f}")
