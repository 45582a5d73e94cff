"""Faults for scripts with their own loop, and small scripts with every kind of state. Each returns its weights."""

import argparse
import os
import random
import signal
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import psutil
from mxnet import autograd, gluon

import raymx
from tests.support import habits, nets


class Faults:
    """Kills a process the first time that a rank gets to a place, and notes every place that rank 0 gets to."""

    def __init__(self, folder, *plan, pause_s=0.01):
        """Each fault is (victim, rank, *place). The victim is "rank", "server" or a one-device script's "worker"."""
        self.folder = str(folder)
        self.plan = plan
        self.pause_s = pause_s if plan else 0
        os.makedirs(folder, exist_ok=True)

    def __call__(self, *place):
        time.sleep(self.pause_s)  # So that there is time for snapshots.
        if raymx.rank() == 0:
            with open(f"{self.folder}/places", "a") as log:
                print(*place, file=log)
        for number, (victim, *where) in enumerate(self.plan):
            if where == [raymx.rank(), *place] and not (marker := Path(self.folder, f"fired-{number}")).exists():
                marker.touch()
                os.kill({"rank": psutil.Process, "server": a_server, "worker": a_worker}[victim]().pid, signal.SIGKILL)
                time.sleep(0 if victim == "worker" else 60)

    @property
    def have_all_fired(self):
        return len(list(Path(self.folder).glob("fired-*"))) == len(self.plan)

    def visits(self, *place):
        return Path(self.folder, "places").read_text().splitlines().count(" ".join(map(str, place)))


def a_server():
    """Of the Ray node that this rank is on."""
    raylet = next(each for each in psutil.Process().parents() if each.name() == "raylet")
    return next(each for each in raylet.children() if "".join(each.cmdline()[:1]).startswith("ray::Host"))


def actors_of(launcher):
    """The workers of its one-device script, and the servers."""
    hosts = [each for each in launcher.children(recursive=True) if "".join(each.cmdline()[:1]).startswith("ray::Host")]
    workers = [each for each in hosts if "libmxnet" in Path(f"/proc/{each.pid}/maps").read_text()]
    return workers, [each for each in hosts if each not in workers]


def a_worker():
    return actors_of(psutil.Process().parents()[1])[0][0]


def own_batches(kvstore, batches):
    """With a `dist` store each rank draws its own. Any other script runs once, and its tiny calls are cut."""
    if "dist" in kvstore:
        return batches
    habits.all_calls_pay().start()
    return raymx.shard(batches)


def seed_all():
    mx.random.seed(1)
    np.random.seed(1)
    random.seed(1)


def weights_of(*blocks):
    parameters = [each for block in blocks for each in block.collect_params().values()]
    return {place: each._reduce().asnumpy() for place, each in enumerate(parameters)}


def dense_net(*, deferred=True):
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(8, "tanh", in_units=0 if deferred else 6), gluon.nn.Dense(3, in_units=0 if deferred else 8))
    net.initialize(mx.init.Xavier())
    return net


def noisy(rows, label):
    return (rows + np.random.normal(0, 0.1, rows.shape) + random.random() / 10).astype("float32"), label


class Meter:
    def __init__(self):
        self.total = 0.0

    def add(self, value):
        self.total += value


def gluon_habits(faults, kvstore="device", on_store=None):
    """Hand-made schedules, accumulation, a new optimizer half way, early ends, and loops in several functions."""
    seed_all()
    X, y = nets.blobs(150)
    dataset = gluon.data.ArrayDataset(X[:76], y[:76]).transform(noisy)
    loader = gluon.data.DataLoader(dataset, 4, shuffle=True, last_batch="rollover")
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(8), gluon.nn.BatchNorm(), gluon.nn.Dropout(0.2), gluon.nn.Dense(3))
    net.initialize()
    net.hybridize()
    args = argparse.Namespace(lr=0.05)
    store = {"kvstore": kvstore, "update_on_kvstore": on_store}
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": args.lr}, **store)
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    net.collect_params().setattr("grad_req", "add")
    lr_steps = [1, 3]
    history = []
    updates = 0

    def train(epoch):
        nonlocal updates
        meter = Meter()
        for i, (rows, labels) in raymx.resumable(enumerate(own_batches(kvstore, loader))):
            with autograd.record():
                cost = loss(net(rows), labels)
            cost.backward()
            faults("train", epoch, i)
            if i % 3 == 2:
                trainer.step(12)
                net.collect_params().zero_grad()
                updates += 1
            meter.add(cost.mean().asscalar())
            if epoch == 2 and i == 14:
                break
        return meter.total

    def validate(epoch):
        metric = mx.metric.Accuracy()
        for start in raymx.resumable(range(0, 150, 10)):
            metric.update(mx.nd.array(y[start : start + 10]), net(mx.nd.array(X[start : start + 10])))
            faults("validate", epoch, start)
        return metric.get()[1]

    faults("set-up")
    for epoch in raymx.resumable(range(5)):
        history.append(weights_of(net)[5].sum() if epoch else 0)  # It sees the weights of the epoch's start.
        if lr_steps and epoch >= lr_steps[0]:
            lr_steps.pop(0)
            args.lr /= 2
            trainer.set_learning_rate(args.lr)
        if epoch == 3:
            trainer = gluon.Trainer(net.collect_params(), "nadam", {"learning_rate": args.lr}, **store)
        faults("begin", epoch)
        history += [train(epoch), validate(epoch)]
    return weights_of(net) | {"history": np.array([*history, updates])}


class Phases:
    """One loop after another, with the state in attributes, a sparse table, and an average that it asks to keep."""

    def __init__(self, faults, kvstore):
        seed_all()
        self.faults = faults
        self.kvstore = kvstore
        self.table = gluon.contrib.nn.SparseEmbedding(50, 4)
        self.lookup = gluon.nn.Embedding(50, 4, sparse_grad=True)
        self.net = gluon.nn.Dense(1, in_units=4)
        self.trainers = []
        for block, optimizer in ((self.table, "adagrad"), (self.lookup, "adam"), (self.net, "lamb")):
            block.initialize()
            self.trainers.append(gluon.Trainer(block.collect_params(), optimizer, kvstore=kvstore))
        self.average = np.zeros(400_000, "float32")
        self.generator = np.random.RandomState(3)

    def train(self, phase):
        for step, _ in raymx.resumable(enumerate(own_batches(self.kvstore, range(30))), keep=[self.average]):
            ids = mx.nd.array(self.generator.randint(0, 40, 5) + np.random.randint(10))
            with autograd.record():
                cost = (self.net(self.table(ids) * self.lookup(ids)) - 1).square()
            cost.backward()
            for trainer in self.trainers:
                trainer.step(1)
            self.average[step * 1000] += cost.sum().asscalar()
            self.faults(phase, step)
        return weights_of(self.table, self.lookup, self.net)


def phases(faults, kvstore="device"):
    run = Phases(faults, kvstore)
    first = run.train("first")
    return run.train("second") | {f"first {key}": each for key, each in first.items()} | {"average": run.average}


def module_fit(faults, kvstore):
    seed_all()
    X, y = nets.blobs(170)
    kv = mx.kv.create(kvstore)
    rows = mx.io.NDArrayIter(X, y, 8, shuffle=True)
    module = mx.mod.Module(nets.touchy_symbol())
    scores = []
    module.fit(
        mx.io.ResizeIter(rows, 17) if "dist" in kvstore else own_batches(kvstore, rows),
        eval_data=mx.io.NDArrayIter(X, y, 10),
        kvstore=kv,
        optimizer="adam",
        optimizer_params={"lr_scheduler": mx.lr_scheduler.FactorScheduler(10, 0.8)},
        num_epoch=4,
        batch_end_callback=lambda param: faults("train", param.epoch, param.nbatch),
        eval_batch_end_callback=lambda param: faults("validate", param.epoch, param.nbatch),
        eval_end_callback=lambda param: scores.append(param.eval_metric.get()[1]),
    )
    arg_params, aux_params = module.get_params()
    return {name: each.asnumpy() for name, each in (arg_params | aux_params).items()} | {"scores": np.array(scores)}


def estimator_fit(faults):
    from mxnet.gluon.contrib import estimator

    class Striker(estimator.BatchEnd):
        def __init__(self):
            self.batches = 0

        def batch_end(self, *arguments, **options):
            self.batches += 1
            faults("train", self.batches)

    seed_all()
    habits.all_calls_pay().start()
    net = dense_net()
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(*nets.blobs(80)), 4, shuffle=True)
    trainer = gluon.Trainer(net.collect_params(), "adam")
    fitter = estimator.Estimator(net, gluon.loss.SoftmaxCrossEntropyLoss(), trainer=trainer, context=mx.cpu())
    fitter.fit(raymx.shard(loader), loader, epochs=3, event_handlers=[Striker()])
    return weights_of(net)
