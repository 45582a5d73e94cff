"""Asks the autoscaler for nodes, for as long as the driver lives.

Ray keeps one request for the whole cluster, and that outlives whoever made it. So a detached actor makes it, from the
requests that drivers keep renewing. When none is left, the actor withdraws it and ends.
"""

import contextlib
import secrets
import threading
import time
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from raymx.cluster import internals

Bundles = list[dict[str, float]]
RENEW_S = 2.0
EXPIRES_S = 12.0
MOST_BUNDLES = 4096


def _ask_autoscaler(bundles: Bundles) -> None:
    if not internals.request_through_ray_data(bundles, EXPIRES_S):
        request_resources(bundles=bundles)


class _DemandActor:
    """Joins the requests of all drivers into one."""

    def __init__(self) -> None:
        self._requests: dict[str, tuple[Bundles, float]] = {}  # By driver, with the time of expiry.
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def renew(self, driver: str, bundles: Bundles) -> None:
        with self._lock:
            self._requests[driver] = (bundles, time.monotonic() + (EXPIRES_S if bundles else 0))
            self._send()

    def _send(self) -> None:
        self._requests = {driver: each for driver, each in self._requests.items() if each[1] > time.monotonic()}
        _ask_autoscaler([bundle for bundles, _ in self._requests.values() for bundle in bundles])

    def _watch(self) -> None:
        while True:
            time.sleep(RENEW_S)
            with self._lock, contextlib.suppress(Exception):  # The next turn tries again.
                self._send()
                if not self._requests:
                    ray.kill(ray.get_runtime_context().current_actor)


class Demand:
    """One run's request to the autoscaler."""

    def __init__(self) -> None:
        self._id = secrets.token_hex(8)
        self._bundles: Bundles = []
        self._renewed_at = 0.0
        self._lock = threading.Lock()

    def ask_for(self, bundle: dict[str, float], count: int) -> None:
        if not (bundle and count):
            self.withdraw()
            return
        with self._lock:
            self._bundles = [bundle] * min(count, MOST_BUNDLES)
            self._send()
            _ask_autoscaler(self._bundles)  # At once: the actor takes a second to start.

    def renew(self) -> None:
        with self._lock:
            if self._bundles and time.monotonic() - self._renewed_at >= RENEW_S:
                self._send()

    def withdraw(self) -> None:
        with self._lock:
            if self._bundles:
                self._bundles = []
                with contextlib.suppress(ray.exceptions.RayError):  # It then expires.
                    ray.get(self._send(), timeout=3)

    def _send(self) -> Any:
        self._renewed_at = time.monotonic()
        actor: Any = ray.remote(_DemandActor).options(
            name="demand",
            namespace="raymx",
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={internals.HEAD_RESOURCE: 0.001},
            scheduling_strategy="DEFAULT",
        )
        return actor.remote().renew.remote(self._id, self._bundles)
