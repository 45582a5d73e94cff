"""Trainers among threads, forked children and signals."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import raymx
from raymx import events
from tests.support import eventually, nets
from tests.support.nets import at_step, blobs, local
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster

X, y = blobs(60)
FIT = {"num_epoch": 4, "batch_size": 6}


def calm(seed=0):
    return local(nets.touchy(), seed=seed).fit(X, y, **FIT).model


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_child_that_is_forked_during_fit_ends_at_a_signal(number, request):
    # An earlier `ray.init` leaves a handler for SIGTERM, and a shell's background job ignores SIGINT.
    before = signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    endings = []

    def fork_and_signal():
        context = multiprocessing.get_context("fork")
        has_started = context.Event()
        child = context.Process(target=lambda: has_started.set() or time.sleep(60))
        child.start()
        has_started.wait()
        os.kill(child.pid, number)
        child.join(20)
        endings.append(child.exitcode)
        child.kill()

    local(nets.mlp()).fit(X, y, **FIT, callbacks=at_step(2, fork_and_signal))
    assert endings == [-signal.SIGTERM if number == signal.SIGTERM else 1]


def test_a_signal_ends_a_read_that_would_never_return(tmp_path):
    def batches():
        yield from [(X, y)] * 3
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    with pytest.raises(SystemExit, match="143"):
        local(nets.mlp(), checkpoint=tmp_path).fit(batches(), num_epoch=1)
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000002"]


def test_another_thread_reads_the_model_and_scores_between_steps():
    trainer = local(nets.touchy())
    scores = []

    def monitor():
        eventually(lambda: trainer.status().step)
        while len(scores) < 3:
            assert trainer.model.score(X, y)
            scores.append((trainer.status().step, trainer.score(X, y)))

    with ThreadPoolExecutor() as pool:
        monitoring = pool.submit(monitor)
        result = trainer.fit(X, y, **FIT, callbacks=at_step(20, lambda: eventually(monitoring.done) and None))
    monitoring.result()
    assert all(0 < step <= 20 for step, _ in scores)
    assert_same_bits(result.model, calm())


def test_a_second_fit_of_one_trainer_is_refused():
    trainer = local(nets.mlp())
    with ThreadPoolExecutor() as pool, pytest.raises(raymx.RaymxError, match="from a second thread"):
        trainer.fit(X, y, callbacks=at_step(1, lambda: pool.submit(trainer.fit, X, y).result()))


def test_any_callback_may_read_the_model_during_a_recovery():
    cluster = Cluster([0, 2])
    trainer = cluster.trainer(nets.touchy(), workers=2)
    kinds = set()

    def read(event):
        if not isinstance(event, events.StepDone):
            assert trainer.model.arg_params
            kinds.add(type(event))
        if isinstance(event, events.Waiting):
            with pytest.raises(raymx.RaymxError, match="not training just now"):
                trainer.score(X, y)
            cluster.add_node(2)

    result = trainer.fit(X, y, **FIT, callbacks=[at_step(5, lambda: cluster.lose_node("node-1")), read])
    assert kinds >= {events.Waiting, events.MemberLost, events.MemberJoined}
    assert_same_bits(result.model, calm())
