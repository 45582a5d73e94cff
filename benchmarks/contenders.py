"""raymx and its peers on one host, each with two workers, as settings for a race."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import raymx
from benchmarks import mxnet_launcher
from benchmarks.nets import Net
from benchmarks.race import Setting
from benchmarks.rounds import Rounds
from benchmarks.timing import trainer_for
from raymx.events import StepDone
from raymx.launch import run_script

PEER = str(Path(__file__).with_name("peer.py"))
NAIVE = {"MXNET_ENGINE_TYPE": "NaiveEngine"}
CYCLES_MS = ("0.5", "5")


class _RoundsOfFit:
    """Holds `fit` up between rounds. The run's clock stands still then, so that snapshots keep their share.

    It hears events as the journal does, so the run does not look for what a callback might have changed.
    """

    def __init__(self, trainer: raymx.Trainer, path: str, timed: list[StepDone]) -> None:
        self._trainer = trainer
        self._path = path
        self._timed = timed
        self._rounds: Rounds | None = None
        self._size = 0
        self._steps: list[StepDone] = []
        self._untimed_s = 0.0  # What is left of the pause. The steps that hold it, and the next, are not timed.
        self._paused_s = 0.0

    def __call__(self, event: raymx.events.Event) -> bool:
        if not isinstance(event, StepDone):
            return True
        if self._untimed_s:
            self._untimed_s = 0.0 if self._untimed_s < 0 else self._untimed_s - event.seconds
            return True
        self._steps.append(event)
        return len(self._steps) < self._size or self._pause()

    def _pause(self) -> bool:
        paused_at = time.perf_counter()
        if self._rounds:
            self._rounds.report(sum(step.seconds for step in self._steps), len(self._steps))
            self._timed += self._steps
        else:
            self._rounds = Rounds(self._path)
            fleet = self._trainer._membership.fleet
            fleet.now = lambda: type(fleet).now(fleet) - self._paused_s
        self._size = self._rounds.next_steps()
        self._steps = []
        self._untimed_s = time.perf_counter() - paused_at
        self._paused_s += self._untimed_s
        return self._size > 0


def fit_in_rounds(
    net: Net,
    path: str,
    steps: list[StepDone] | None = None,
    has_callback: bool = False,
    data: tuple = (),
    **options: Any,
) -> None:
    """With default settings: data loading, the metric and snapshots count. The timed steps go into `steps`."""
    with trainer_for(net, **options) as trainer:
        rounds = _RoundsOfFit(trainer, path, [] if steps is None else steps)
        bus = trainer._state.event_bus
        bus.listening = lambda callbacks: type(bus).listening(bus, [*callbacks, rounds])
        callbacks = [lambda event: None] * has_callback
        data = data or net.rows(64 * net.batch_size)
        trainer.fit(*data, num_epoch=1, epoch_size=10**9, batch_size=net.batch_size, callbacks=callbacks)


def fit(net: Net, **options: Any) -> list[Setting]:
    return [Setting(partial(fit_in_rounds, net, **options))]


def run_peer(command: list[str], settings: dict[str, str], path: str) -> None:
    done = subprocess.run([*command, path], env=os.environ | {"OMP_NUM_THREADS": "1"} | settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def _peer(kind: str, name: str, **settings: str) -> Setting:
    return Setting(partial(run_peer, [sys.executable, PEER, kind, name], settings))


def one_process(name: str) -> list[Setting]:
    return [
        _peer("single", name, **NAIVE),
        _peer("single", name, OMP_NUM_THREADS="2", **NAIVE),
        _peer("two_contexts", name),
    ]


def floor(name: str) -> list[Setting]:
    def run_both(path: str) -> None:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(_peer("floor", name, **NAIVE).run, [path] * 2))

    return [Setting(run_both, 2)]


def dist_sync(name: str) -> list[Setting]:
    def run(servers: int, path: str) -> None:
        mxnet_launcher.launch(2, servers, [PEER, "dist_sync", name, path], timeout_s=None)

    return [Setting(partial(run, servers), 2) for servers in (1, 2)]


def horovod(name: str, python: str | None) -> list[Setting]:
    command = ["mpirun", "--allow-run-as-root", "-np", "2", "--mca", "btl", "self,vader", python, PEER, "horovod", name]
    return [
        Setting(partial(run_peer, command, {"HOROVOD_CYCLE_TIME": each}), 2, spins=True) for each in CYCLES_MS if python
    ]


def launched(name: str, kind: str = "dist_sync") -> list[Setting]:
    def run(path: str) -> None:
        assert run_script(PEER, [kind, name, path], workers=2) == 0

    return [Setting(run, 2)]
