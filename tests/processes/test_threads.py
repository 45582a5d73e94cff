"""The tests of simulated/test_threads.py that need real processes."""

from concurrent.futures import ThreadPoolExecutor

import raymx
from raymx import events
from tests.support import nets
from tests.support.nets import blobs, local, of_kind
from tests.support.oracle import assert_same_bits

X, y = blobs(60)
FIT = {"num_epoch": 4, "batch_size": 6}


def calm(seed=0):
    return local(nets.touchy(), seed=seed).fit(X, y, **FIT).model


def test_two_trainers_start_a_private_ray_from_threads_that_then_end():
    trainers = [raymx.Trainer(nets.touchy(), workers=raymx.Workers(1, slices=2), seed=seed) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda trainer: trainer.fit(X, y, **FIT), trainers))
    for seed, (trainer, result) in enumerate(zip(trainers, results)):
        with trainer:
            members = trainer.status().workers
            assert trainer.score(X, y) == result.model.score(X, y)
            assert [each.pid for each in trainer.status().workers] == [each.pid for each in members]
        assert not of_kind(result.events, events.MemberLost)
        assert_same_bits(result.model, calm(seed))
