"""The registry's side of one run: where its driver starts, and what each of its endings means."""

import contextlib
import os
import signal
import time
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymx.cluster.actor import NAMESPACE
from raymx.detached import files
from raymx.detached.host import Commands, DriverHost
from raymx.detached.manifests import Manifests
from raymx.detached.record import UNFINISHED, RunFolder, Spec
from raymx.errors import gist
from raymx.plan.membership import SLOWEST_START_S, Death, is_hopeless
from raymx.runtime.submitted import Orders, Superseded

SILENT_S = 10.0
_AWAITED_NODE_S = 120.0  # For the node that has a run's files, which may be booting with the head.
_SAVE_S = 0.5
_OF_A_SHUTDOWN = (128 + signal.SIGTERM, 128 + signal.SIGHUP)


class Supervision:
    """One run that is not finished. Its times are on the registry's clock, which stands while the head does."""

    def __init__(self, registry: Any, folder: RunFolder) -> None:
        self.record = folder.record()
        self.manifests = Manifests(folder.snapshots)
        self._registry = registry
        self._folder = folder
        self._spec = folder.spec()
        self._status = self.record.status
        self._host: Any = None
        self._host_node = ""
        self._ending: Future[int] | None = None  # Of the attempt under way.
        self._heard_at = 0.0
        self._has_spoken = False
        self._awaited_since: float | None = None
        self._in_place: list[Death] = []  # One for each driver that has died since the run last got further.
        self._furthest = (0, 0)  # A stage and a step.
        self._swept: set[str] | None = None  # The servers that were spared at the last sweep.
        self._saved_at = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._status.state in UNFINISHED

    @property
    def _attempt(self) -> int:
        return self.record.attempts - 1

    def save(self) -> None:
        with contextlib.suppress(OSError):  # The run goes on though the head's disk is full.
            self._folder.save(self.record)

    def say(self, text: str) -> None:
        self._log(f"raymx: {text}\n".encode(errors="replace"))

    def _log(self, output: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.add_to_log(output)

    def resume(self) -> None:
        self.record.errors = 0
        self.record.is_stopping = False
        self._in_place = []
        self._status.state = "waiting"
        self._status.detail = ""
        self._status.exit_code = None
        self._status.ended_at = None
        self.say("the run is resumed")
        self.save()

    # Starting.

    def tend(self, now: float) -> None:
        if self._ending and self._ending.done():
            self._on_ending(self._ending)
        elif self._ending and now - self._heard_at > (SILENT_S if self._has_spoken else SLOWEST_START_S):
            self._drop_host()
            self._on_failure(f"it has been silent for {now - self._heard_at:.0f} s")
        if self.is_under_way and not self._ending:
            if self.record.is_stopping:
                self._end("stopped", "")
            elif node_id := self._choose_node(now):
                self._start(node_id, now)
        if self._swept != (keepers := self.manifests.keepers()):
            self._sweep(keepers)

    def _choose_node(self, now: float) -> str | None:
        """The one that it was submitted on, which has its files. Once that is lost, the head."""
        head = ray.get_runtime_context().get_node_id()
        if self.record.is_on_head or not self._spec.host:
            return head
        own = [
            each["NodeID"] for each in ray.nodes() if each["Alive"] and each["NodeManagerAddress"] == self._spec.host
        ]
        if own:
            self._awaited_since = None
            return head if head in own else own[-1]
        self._awaited_since = now if self._awaited_since is None else self._awaited_since
        self._status.state = "waiting"
        self._status.detail = f"its node, {self._spec.host}, to join"
        self.record.is_on_head = now > self._awaited_since + _AWAITED_NODE_S
        return None

    def _spec_on_its_node(self) -> Spec:
        """The head may share a disk with the run's first node. Otherwise it has the copy that was submitted."""
        spec = self._spec
        has_script = os.path.isdir(spec.directory) and os.path.exists(
            os.path.join(spec.script_folder, spec.script_name)
        )
        if spec.host and not self._folder.files.exists() and (not self.record.is_on_head or has_script):
            return spec
        files.unpack(self._folder.archive, self._folder.files)
        moved = spec.moved_to(self._folder.files)
        for name, text in spec.code.items():
            if not os.path.exists(path := os.path.join(moved.script_folder, name)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "wb") as file:
                    file.write(text)
        return moved

    def _start(self, node_id: str, now: float) -> None:
        record = self.record
        spec = self._spec_on_its_node()
        if not self._host or self._host_node != node_id:
            self._drop_host()
            remote: Any = ray.remote(DriverHost)
            placed = remote.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False))
            self._host = placed.remote(self._registry, self._status.name)
            self._host_node = node_id
        record.attempts += 1
        self._status.directory = spec.directory
        self._status.detail = ""
        self.save()
        self.manifests.admit(self._attempt)
        orders = Orders(
            name=self._status.name,
            attempt=self._attempt,
            seed=spec.seed,
            folder="",  # The host knows.
            stages=dict(record.stages),
            count=record.count,
            earlier_drivers=tuple(record.drivers),
            kill_at=spec.kills[self._attempt] if self._attempt < len(spec.kills) else None,
            results=spec.results,
        )
        self._ending = self._host.run.remote(spec, orders).future()
        self._heard_at = now
        self._has_spoken = False
        self._swept = None

    # What its host and its driver say.

    def hear(self, attempt: int, output: bytes, reported: dict[str, Any], now: float) -> Commands:
        record = self.record
        status = self._status
        if attempt != self._attempt or not self._ending:
            raise Superseded
        self._log(output)
        self._heard_at = now
        driver = reported["driver"]
        holder = (driver.pop("host_name"), driver["pid"])
        if not self._has_spoken:
            record.drivers = [*record.drivers[-7:], holder]
        status.driver = driver
        status.workers = reported["workers"]
        status.step = reported.get("step", status.step)
        status.detail = reported.get("detail", "")
        record.demand = reported.get("demand", record.demand)
        record.is_resizable = reported.get("is_resizable", record.is_resizable)
        state = reported.get("state", "recovering" if status.state == "recovering" else "running")
        # After a restart, the ordinary wait for new members is part of the recovery.
        is_recovering = status.state == "recovering" and state == "waiting" and not status.detail
        status.state = "recovering" if is_recovering else state
        if not self._has_spoken or now > self._saved_at + _SAVE_S:
            self._saved_at = now
            self.save()
        self._has_spoken = True
        return Commands(record.is_stopping, record.count)

    def begin_stage(self, attempt: int, stage: int) -> Any:
        if attempt != self._attempt:
            raise Superseded
        self.record.stages.setdefault(stage, None)
        self.save()
        return self.manifests.by_stage.get(stage)

    def note_manifest(self, stage: int) -> None:
        manifest = self.manifests.by_stage[stage]
        if (stage, manifest.step) > self._furthest:
            self._furthest = (stage, manifest.step)
            self._in_place = []
        if manifest.is_final:
            self.record.stages[stage] = manifest.step
            self.save()

    # Endings.

    def _on_ending(self, ending: "Future[int]") -> None:
        try:
            code = ending.result()
        except ray.exceptions.RayError as error:
            self._drop_host()
            self._on_failure(f"its host is gone ({gist(error)[-200:]})")
            return
        self._leave_attempt()
        if self.record.is_stopping:
            self._end("stopped", "")
        elif code < 0 or code in _OF_A_SHUTDOWN:
            self._on_failure(f"it was ended by {signal.strsignal(-code if code < 0 else code - 128)!r}")
        elif code and self.record.errors < self._spec.max_restarts:
            self.record.errors += 1
            self._restart(
                f"the driver has exited with {code}: restart {self.record.errors} of {self._spec.max_restarts}"
            )
        else:
            self._status.exit_code = code
            self._end("failed" if code else "finished", f"it exited with {code}" if code else "")

    def _on_failure(self, reason: str) -> None:
        """The driver has been killed, or lost with its node."""
        self._leave_attempt()
        self.record.is_on_head |= self._host is None and self._host_node != ray.get_runtime_context().get_node_id()
        self._in_place.append(Death(len(self._in_place), self._attempt))
        if is_hopeless(self._in_place):
            self._end("failed", f"its driver has died {len(self._in_place)} times without getting further: {reason}")
        else:
            self._restart(f"the driver is dead: {reason}. It starts again")

    def _restart(self, text: str) -> None:
        self.say(text)
        self._status.restarts += 1
        self._status.state = "recovering"

    def _leave_attempt(self) -> None:
        self.manifests.admit(-1)
        self._ending = None
        self._status.driver = None
        self._status.workers = []

    def _drop_host(self) -> None:
        if self._host:
            ray.kill(self._host)
        self._host = None

    def fail(self, detail: str) -> None:
        self._leave_attempt()
        self._end("failed", detail)

    def _end(self, state: str, detail: str) -> None:
        self._drop_host()
        self._sweep(set())
        if state == "finished":
            self.manifests.clear()
            self._folder.forget_spec()
        self.say(f"the run has {state}: {detail}" if detail else f"the run has {state}")
        self._status.state = state
        self._status.detail = detail
        self._status.ended_at = time.time()
        self.save()

    def _sweep(self, keepers: set[str]) -> None:
        """Ends the servers of earlier drivers, but for those whose blobs a manifest names."""
        self._swept = keepers
        present = f"{self._status.name}/{self._attempt}/"
        for each in ray.util.list_named_actors(all_namespaces=True):
            name = each["name"]
            is_its = each["namespace"] == NAMESPACE and name.startswith(f"{self._status.name}/")
            if is_its and name not in keepers and not (self._ending and name.startswith(present)):
                with contextlib.suppress(ValueError):  # It has just ended.
                    ray.kill(ray.get_actor(name, NAMESPACE))
