"""The tests of simulated/test_sync_batch_norm.py that need real processes."""

import contextlib
import functools
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import raymx
from raymx import events
from raymx.worker.boards import Boards
from raymx.worker.rendezvous import STALL_S
from tests.support.batch_norm import (
    FIT,
    LOSS,
    PARAMS,
    Branches,
    X,
    fit,
    made,
    noisy,
    one_device,
    symbol_model,
    synchronised,
    y,
)
from tests.support.nets import at_step, of_kind
from tests.support.oracle import assert_close, assert_same_bits, train_symbol, values_of


def scripts():
    """The same training as a Block in both forms, and as a Module."""
    weights = {}
    for form in ("imperative", "hybridized"):
        net = made(Branches(synchronised), form)
        trainer = gluon.Trainer(net.collect_params(), "sgd", PARAMS, kvstore="dist_sync", update_on_kvstore=False)
        for _ in range(2):
            for rows, labels in gluon.data.DataLoader(gluon.data.ArrayDataset(X, y), 10):
                own = slice(raymx.rank(), None, 2)
                with autograd.record():
                    cost = LOSS(net(rows[own]), labels[own])
                cost.backward()
                trainer.step(len(rows))
        mx.nd.waitall()
        weights[form] = values_of(net)
    symbol, values = symbol_model(mx.sym.contrib.SyncBatchNorm, key="norm", ndev=2)
    module = mx.mod.Module(symbol)
    module.bind([("data", (5, 2, 4, 4))], [("softmax_label", (5,))])
    module.init_params(arg_params=values, allow_missing=True)
    module.init_optimizer("dist_sync", "sgd", PARAMS)
    for start in range(5 * raymx.rank(), 20, 10):
        module.forward_backward(mx.io.DataBatch([mx.nd.array(X[start:][:5])], [mx.nd.array(y[start:][:5])]))
        module.update()
    mx.nd.waitall()  # As on one device, nothing else waits for the backward pass to write the running statistics.
    return weights | {"module": values_of(module.get_params()[0] | module.get_params()[1])}


def used_twice(norm, rows, before=lambda: None):
    """The running variance of a layer that sees two batches for one loss, as a GAN's does."""
    layer = made(norm(in_channels=2, momentum=0.5), "imperative")
    rows = mx.nd.array(rows)
    with autograd.record():
        first = layer(rows)
        before()
        cost = first.square() + layer(3 * rows).square()
    cost.backward()
    mx.nd.waitall()
    return layer.running_var.data().asnumpy()


def odd_scripts():
    import horovod.mxnet as hvd

    hvd.init()
    hvd.DistributedOptimizer(mx.optimizer.SGD())
    own = X[hvd.rank() : 20 : 2]
    results = [used_twice(synchronised, own) for _ in range(20)]
    with ThreadPoolExecutor() as pool:
        results.append(pool.submit(used_twice, synchronised, own).result())

    def named_call():
        hvd.allreduce(mx.nd.ones(1), name="before one rank's second pass, and after the other's")

    if hvd.rank():
        results.append(used_twice(synchronised, own, named_call))
    else:
        results.append(used_twice(synchronised, own))
        named_call()
    return results


@functools.cache
def set_fault(fault, marker):
    """The first worker to come to its seventh sum on a board is late for it, or dies."""
    plain = Boards.post
    posts = itertools.count(1)

    def post(*arguments):
        if next(posts) == 7:
            with contextlib.suppress(FileExistsError):
                open(marker, "x").close()
                time.sleep(STALL_S + 0.5 if fault == "delay" else 0.2)
                if fault == "death":
                    os.kill(os.getpid(), signal.SIGKILL)
        plain(*arguments)

    Boards.post = post


class Faulty(nn.Block):
    def __init__(self, *settings):
        super().__init__()
        self.settings = settings
        with self.name_scope():
            self.body = Branches(nn.BatchNorm)

    def forward(self, x):
        fault, marker, driver = self.settings
        if fault and os.getpid() != driver:
            set_fault(fault, marker)
        return self.body(x)


pytestmark = [pytest.mark.filterwarnings("error::raymx.RaymxWarning"), pytest.mark.timeout(120)]


@pytest.mark.usefixtures("private_ray")
class TestOnRay:
    def test_workers_equal_one_device_and_their_loss_changes_no_bit(self):
        def run(model, **options):
            with raymx.Trainer(model, workers=raymx.Workers(2, slices=3), optimizer_params=PARAMS) as trainer:
                kills = [
                    at_step(step, lambda role=role: os.kill(getattr(trainer.status(), role)[0].pid, signal.SIGKILL))
                    for role, step in options.items()
                ]
                return trainer.fit(X, y, callbacks=kills, **FIT)

        calm = run(raymx.Model(made(Branches(synchronised)), loss=LOSS))
        assert_close(calm.model, one_device(made(Branches(nn.BatchNorm))))
        stormy = run(noisy(), workers=2, servers=4)
        assert len(of_kind(stormy.events, events.MemberLost)) == 2
        assert_same_bits(stormy.model, fit(noisy()))

    def test_neighbours_add_up_through_boards_and_a_delay_or_a_death_there_changes_no_bit(self, tmp_path):
        def run(workers, fault=""):
            model = raymx.Model(made(Faulty(fault, str(tmp_path / fault), os.getpid())), loss=LOSS)
            with raymx.Trainer(model, workers=raymx.Workers(workers, slices=2), optimizer_params=PARAMS) as trainer:
                return trainer.fit(X, y, **FIT)

        without_boards = run(1)
        assert_close(without_boards.model, one_device(made(Faulty("", "", os.getpid()))))
        for fault, failures in (("delay", 0), ("death", 1)):
            result = run(2, fault)
            assert (tmp_path / fault).exists()
            assert len(of_kind(result.events, events.MemberLost)) == failures
            assert_same_bits(result.model, without_boards.model)

    def test_gradients_that_leave_between_the_sums_change_no_bit(self, tmp_path, monkeypatch):
        """The death comes within a backward pass, whose later sums are then wrong."""
        monkeypatch.setattr("raymx.plan.overlap.LEAST_SHARD_VALUES", 16)

        def model(fault):
            return raymx.Model(made(Faulty(fault, str(tmp_path / fault), os.getpid())), loss=LOSS)

        store = raymx.Store(servers=2)
        with raymx.Trainer(model("death"), workers=2, optimizer_params=PARAMS, kvstore=store) as trainer:
            result = trainer.fit(X, y, **FIT)
        assert (tmp_path / "death").exists() and len(of_kind(result.events, events.MemberLost)) == 1
        assert_same_bits(result.model, fit(model(""), 2))

    def test_workers_whose_home_hands_out_the_orders(self, monkeypatch):
        monkeypatch.setattr("raymx.coordinator.dispatcher.LEAST_DELEGATED", 2)
        with raymx.Trainer(noisy(), workers=raymx.Workers(2, slices=3), optimizer_params=PARAMS) as trainer:
            result = trainer.fit(X, y, callbacks=lambda event: None, **FIT)
        assert_same_bits(result.model, fit(noisy()))

    def test_a_scripts_layers_span_its_ranks(self):
        expected = one_device(made(Branches(nn.BatchNorm)))
        for weights in raymx.run(scripts, workers=2):
            assert_close(weights["imperative"], expected)
            assert_close(weights["hybridized"], expected)
            assert_close(weights["module"], train_symbol(*symbol_model(), X[:20], y[:20], 10, 1, "sgd", PARAMS))

    def test_a_layer_used_twice_on_any_thread_and_among_named_calls(self):
        results = np.concatenate(raymx.run(odd_scripts, workers=2))
        assert (results == results[0]).all()
        np.testing.assert_allclose(results[0], used_twice(nn.BatchNorm, X[:20]), rtol=1e-5)
