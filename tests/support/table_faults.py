"""A run with a table, to compare a disturbed one with."""

import functools

import raymx
from raymx import events
from tests.support import tables
from tests.support.nets import local, of_kind
from tests.support.tables import IDS, LABELS

FIT = {"num_epoch": 2, "batch_size": 16, "eval_data": (IDS, LABELS), "clip_global_norm": 0.5}


def train(trainer, **options):
    return trainer.fit(IDS, LABELS, **FIT | options)


@functools.cache
def calm(optimizer):
    return train(local(tables.touchy(), raymx.Workers(1, slices=4), optimizer=optimizer))


def replayed(result):
    return [event.replayed for event in of_kind(result.events, events.MemberLost)]
