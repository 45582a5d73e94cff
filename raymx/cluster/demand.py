"""Asks the autoscaler for nodes, and the other runs for room, for as long as the driver lives.

Ray keeps one request for the whole cluster, and that outlives whoever made it. So a detached actor makes it, from the
requests that drivers keep renewing. It answers each with its share of the cluster. When none is left, the actor
withdraws the request and ends.
"""

import contextlib
import secrets
import threading
import time
from typing import Any, NamedTuple

import ray
from ray.autoscaler.sdk import request_resources

from raymx.cluster import internals
from raymx.cluster.actor import NAMESPACE
from raymx.plan.sharing import Claim, Share, allowances

Bundles = list[dict[str, float]]
RENEW_S = 1.0
EXPIRES_S = 12.0
MOST_BUNDLES = 4096


def _ask_autoscaler(bundles: Bundles) -> None:
    if not internals.request_through_ray_data(bundles, EXPIRES_S):
        request_resources(bundles=bundles)


class _Request(NamedTuple):
    """One driver's request for nodes."""

    bundles: Bundles
    claim: Claim
    expires_at: float


class _DemandActor:
    """Joins the requests of all drivers into one."""

    def __init__(self) -> None:
        self._requests: dict[str, _Request] = {}  # By driver, oldest first.
        self._has_asked = False
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def renew(self, driver: str, bundles: Bundles, claim: Claim | None) -> Share:
        """Without a claim, the driver withdraws."""
        with self._lock:
            before = self._requests.get(driver)
            if claim:
                self._requests[driver] = _Request(bundles, claim, time.monotonic() + EXPIRES_S)
            else:
                self._requests.pop(driver, None)
            if bundles != (before.bundles if before else []):
                self._send()
            claims = {name: each.claim for name, each in self._requests.items()}
        if driver not in claims or len(claims) == 1:
            return Share()
        allowed = dict(zip(claims, allowances(list(claims.values()), ray.cluster_resources())))
        return Share(allowed[driver], [each for name, each in claims.items() if name != driver])

    def _send(self) -> None:
        """A run that asks for no nodes leaves alone whatever else has been asked of the autoscaler."""
        had_any = self._has_asked
        self._requests = {name: each for name, each in self._requests.items() if each.expires_at > time.monotonic()}
        bundles = [bundle for each in self._requests.values() for bundle in each.bundles]
        self._has_asked = bool(bundles)
        if bundles or had_any:
            _ask_autoscaler(bundles)

    def _watch(self) -> None:
        while True:
            time.sleep(2 * RENEW_S)
            with self._lock, contextlib.suppress(Exception):  # The next turn tries again.
                self._send()
                if not self._requests:
                    ray.kill(ray.get_runtime_context().current_actor)


class Demand:
    """One run's request to the autoscaler, and its share of the cluster."""

    def __init__(self) -> None:
        self.share = Share()
        self._id = secrets.token_hex(8)
        self._bundles: Bundles = []
        self._claim: Claim | None = None
        self._answer: Any = None  # To the last renewal, until it has come.
        self._renewed_at = 0.0
        self._lock = threading.Lock()

    def ask_for(self, bundle: dict[str, float], claim: Claim) -> None:
        with self._lock:
            self._bundles = [bundle] * min(claim.most or 0, MOST_BUNDLES) if bundle else []
            self._claim = claim
            self._answer = self._send()
            if self._bundles:
                _ask_autoscaler(self._bundles)  # At once: the actor takes a second to start.

    def renew(self, workers: int) -> None:
        """`workers` is how many the run has."""
        with self._lock:
            if self._answer and ray.wait([self._answer], timeout=0)[0]:
                with contextlib.suppress(ray.exceptions.RayError):  # The next renewal starts another actor.
                    self.share = ray.get(self._answer)
                self._answer = None
            if self._claim and time.monotonic() - self._renewed_at >= RENEW_S:
                self._claim = self._claim._replace(workers=workers)
                self._answer = self._send()

    def withdraw(self) -> None:
        with self._lock:
            if self._claim:
                had_bundles = bool(self._bundles)
                self._bundles = []
                self._claim = None
                self._answer = None
                self.share = Share()
                with contextlib.suppress(ray.exceptions.RayError):  # It then expires.
                    ray.get(self._send(), timeout=3 if had_bundles else 0)

    def _send(self) -> Any:
        self._renewed_at = time.monotonic()
        actor: Any = ray.remote(_DemandActor).options(
            name="demand",
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={internals.HEAD_RESOURCE: 0.001},
            scheduling_strategy="DEFAULT",
        )
        return actor.remote().renew.remote(self._id, self._bundles, self._claim)
