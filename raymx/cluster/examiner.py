"""Looking at every node of a Ray cluster, for `raymx doctor`."""

import contextlib
import platform
import socket
import threading
import time
from importlib import import_module
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raymx
from raymx.cluster.actor import here
from raymx.errors import gist
from raymx.protocol import Peer
from raymx.wire.listener import Listener, dial

_SENDING_S = 0.5
_DIAL_S = 3.0
_PATIENCE_S = 60.0


class Finding(NamedTuple):
    """What `raymx doctor` has learned of one node."""

    address: str
    resources: dict[str, float]
    facts: dict[str, Any] | str  # Or what went wrong.
    links: dict[str, float | str]  # By address: Mbit/s, or what went wrong.


class _Examiner:
    """The actor that looks at one node, and measures its links."""

    def __init__(self, token: bytes) -> None:
        self._token = token
        self._listener: Listener | None = None  # A failure to listen is a finding, so it must not end the actor.

    def facts(self, ports: tuple[int, int] | None) -> dict[str, Any]:
        self._listener = Listener(here("examiner"), self._token, ports, self._admit)
        import mxnet as mx

        from raymx.network import cuda

        versions = {name: import_module(name).__version__ for name in ("ray", "mxnet", "numpy", "numba")}
        features = [name for name in ("CUDA", "CUDNN", "MKLDNN", "OPENCV") if mx.runtime.Features().is_enabled(name)]
        return {
            "peer": self._listener.peer,
            "versions": {"python": platform.python_version(), "raymx": raymx.__version__, **versions},
            "features": features,
            "missing_cuda_build": cuda.missing_build(),
            "gpus": mx.context.num_gpus() if "CUDA" in features else 0,
        }

    def _admit(self, sock: socket.socket, name: str, side: bool) -> None:
        def drain() -> None:
            with sock, contextlib.suppress(OSError):
                buffer = bytearray(1 << 20)
                while sock.recv_into(buffer):
                    pass

        threading.Thread(target=drain, daemon=True).start()

    def speed_to(self, peer: Peer) -> float | str:
        assert self._listener
        try:
            with dial(peer, self._listener.peer, self._token, _DIAL_S) as sock:
                sock.settimeout(_PATIENCE_S / 2)
                began = time.monotonic()
                sent = 0
                chunk = bytes(1 << 20)
                while time.monotonic() - began < _SENDING_S:
                    sent += sock.send(chunk)
                sock.shutdown(socket.SHUT_WR)
                sock.recv(1)  # It closes once it has read everything.
                return 8 * sent / (time.monotonic() - began) / 1e6
        except OSError as error:
            return f"port {peer.port}: {error}"


def _outcome(ref: Any) -> Any:
    try:
        return ray.get(ref, timeout=_PATIENCE_S)
    except ray.exceptions.RayError as error:
        return gist(getattr(error, "cause", error))[-300:]


def await_hosts(addresses: set[str], limit_s: float) -> None:
    """`ray up` returns before the workers have joined."""
    deadline = time.monotonic() + limit_s
    told: set[str] = set()
    while time.monotonic() < deadline:
        if not (missing := addresses - {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}):
            return
        if missing != told:
            print(
                f"waiting up to {deadline - time.monotonic():.0f} s for {', '.join(sorted(missing))} to join",
                flush=True,
            )
            told = missing
        time.sleep(0.5)


def examine(token: bytes, ports: tuple[int, int] | None) -> list[Finding]:
    """Links are measured one at a time, so that they do not share their bandwidth."""
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    remote: Any = ray.remote(_Examiner)
    actors = [
        remote.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(token)
        for node in nodes
    ]
    try:
        facts = [_outcome(ref) for ref in [actor.facts.remote(ports) for actor in actors]]
        peers = [each["peer"] for each in facts if isinstance(each, dict)]
        findings = []
        for node, actor, own in zip(nodes, actors, facts):
            others = [peer for peer in peers if peer != own["peer"]] if isinstance(own, dict) else []
            links = {peer.host: _outcome(actor.speed_to.remote(peer)) for peer in others}
            findings.append(Finding(node["NodeManagerAddress"], node["Resources"], own, links))
        return findings
    finally:
        for actor in actors:
            ray.kill(actor)
