"""Figures for Ray's metrics endpoint."""

import re
from collections.abc import Mapping

import ray
from ray.util.metrics import Gauge


class Gauges:
    """A run's gauges, each made when its figure first comes."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges: dict[str, Gauge] = {}

    def set(self, figures: Mapping[str, float]) -> None:
        """In local mode there is no Ray to tell."""
        for name, value in figures.items() if ray.is_initialized() else ():
            if name not in self._gauges:
                self._gauges[name] = Gauge("raymx_" + re.sub(r"\W", "_", name, flags=re.ASCII), name, ("run",))
            self._gauges[name].set(value, {"run": self._run})
