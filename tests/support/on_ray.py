"""Trainers on a real Ray, and signals for their members."""

import os

import raymx

SMALL = {"object_store_memory": 100 << 20}


def on_ray(model, workers, **options):
    return raymx.Trainer(model, workers=workers, verbose=False, **options)


def signaller(trainer, number, role, places=(0,)):
    return lambda: [os.kill(getattr(trainer.status(), role)[place].pid, number) for place in places] and None
