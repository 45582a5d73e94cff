"""Generators of random numbers: Python's, and all of NumPy's."""

import random
from typing import Any

import numpy as np

KINDS = (np.random.RandomState, np.random.Generator, np.random.BitGenerator, np.random.SeedSequence, random.Random)


def class_of(generator: Any) -> str:
    return "BitGenerator" if isinstance(generator, np.random.BitGenerator) else type(generator).__name__


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(False)
    if isinstance(generator, np.random.SeedSequence):
        return generator.state
    bits = _bits_of(generator)
    return bits.state | {"spawner": getattr(bits._seed_seq, "state", None)}


def make(name: str, state: Any) -> Any:
    """For `set_state`."""
    if name == "SeedSequence":
        return np.random.SeedSequence()
    if not isinstance(state, dict):
        return random.Random()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    return {"RandomState": np.random.RandomState, "Generator": np.random.Generator}.get(name, _bits_of)(bits)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.SeedSequence):
        np.random.SeedSequence.__init__(generator, **state)
    else:
        bits = _bits_of(generator)
        bits.state = state
        if state.get("spawner") and bits._seed_seq:
            set_state(bits._seed_seq, state["spawner"])
