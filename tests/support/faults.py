"""A run that is sensitive to any change, to compare a disturbed one with."""

import functools
import itertools

import raymx
from tests.support import nets
from tests.support.nets import blobs, local
from tests.support.oracle import assert_same_bits

X, y = blobs(60)
FIT = {"num_epoch": 2, "batch_size": 16, "eval_data": (X, y), "clip_global_norm": 0.5}


def figures(result):
    return [{name: value for name, value in epoch.items() if name != "seconds"} for epoch in result.history]


@functools.cache
def calm(optimizer="adam", slices=4):
    return local(nets.touchy(), raymx.Workers(1, slices=slices), optimizer=optimizer).fit(X, y, **FIT)


def survive(cluster, workers=4, optimizer="adam", slices=4, callbacks=(), **options):
    """Train, and check that it went as if nothing had happened."""
    steps = []
    trainer = cluster.trainer(nets.touchy(), optimizer=optimizer, workers=workers, **options)
    result = trainer.fit(
        X, y, **FIT, callbacks=callbacks, batch_end_callback=lambda param: steps.append((param.epoch, param.nbatch))
    )
    assert_same_bits(result.model, calm(optimizer, slices).model)
    assert figures(result) == figures(calm(optimizer, slices))
    assert steps == list(itertools.product(range(2), range(4)))
    return result
