"""A GAN on scikit-learn's digits, with a loop of its own: `raymx launch -n 2:4 loop_gan.py`, or plain `python`.

Only the two `for` lines know of raymx. Kill a worker or the script's own process, and the digest stays the same.
"""

import argparse
import hashlib
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from sklearn.datasets import load_digits

import raymx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--num-epoch", type=int, default=40)
args = parser.parse_args()
mx.random.seed(0)
np.random.seed(0)

NOISE = 16
images = (load_digits().data / 8 - 1).astype("float32")
loader = gluon.data.DataLoader(images, batch_size=256, shuffle=True)

generator = nn.HybridSequential()
generator.add(nn.Dense(512, "relu"), nn.Dense(512), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(64, "tanh"))
critic = nn.HybridSequential()
critic.add(nn.Dense(512), nn.LeakyReLU(0.2), nn.Dense(512), nn.LeakyReLU(0.2), nn.Dropout(0.2), nn.Dense(1))
generator.initialize(mx.init.Xavier())
critic.initialize(mx.init.Xavier())
adam = {"learning_rate": 0.0005, "beta1": 0.5}
generator_trainer = gluon.Trainer(generator.collect_params(), "adam", adam)
critic_trainer = gluon.Trainer(critic.collect_params(), "adam", adam)
loss = gluon.loss.SigmoidBinaryCrossEntropyLoss()

for epoch in raymx.resumable(range(args.num_epoch)):
    for real in raymx.resumable(loader):
        ones = mx.nd.ones(len(real))
        with autograd.record():
            fake = generator(mx.nd.random.normal(shape=(len(real), NOISE)))
            critic_loss = loss(critic(real), ones) + loss(critic(fake.detach()), 0 * ones)
        critic_loss.backward()
        critic_trainer.step(len(real))
        with autograd.record():
            generator_loss = loss(critic(fake), ones)
        generator_loss.backward()
        generator_trainer.step(len(real))
    print(f"epoch {epoch}: the critic's loss is {critic_loss.mean().asscalar():.3f}")

drawn = generator(mx.nd.random.normal(shape=(1000, NOISE))).asnumpy()
print("error of the mean image", np.abs(drawn.mean(0) - images.mean(0)).mean())
generator.save_parameters("generator.params")
print("digest", hashlib.sha256(Path("generator.params").read_bytes()).hexdigest())
