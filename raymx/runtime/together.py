"""A worker's means for slices that run together: a thread and a runner for each, which last from step to step."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from raymx import messages as m
from raymx.network.profiler import profiled
from raymx.network.program import Runner, Weights
from raymx.runtime.job import WorkerJob
from raymx.runtime.table_client import Ask, TableClient
from raymx.runtime.team import Lane, Team
from raymx.wire.packet import Network, Packet

Pass = Callable[[Runner, Lane], Any]
Finish = Callable[[list[Any], Any], None]  # Takes what the passes have returned, and the profiler's trace.


class Together:
    def __init__(
        self, net: Network, tables: TableClient, job: WorkerJob, weights: Callable[[Ask], Weights], gradient: np.ndarray
    ) -> None:
        """The first slice leaves its gradient in `gradient`, and each other one in a buffer of its own."""
        self.gradients = [gradient]
        self._net = net
        self._tables = tables
        self._job = job
        self._program = dataclasses.replace(job.program, has_sync_batch_norm=False, is_in_team=True)
        self._weights = weights
        self._threads: list[ThreadPoolExecutor] = []
        self._runners: dict[int, Runner] = {}
        self._lanes: Sequence[Lane] = ()  # Of the latest order.
        self._running: tuple[Team, contextlib.ExitStack, Callable[[list[Any]], None]] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def start(self, server: str, order: m.Train, passes: Sequence[Pass], finish: Finish) -> None:
        """`finish` is called now or within a later `take`."""
        while len(self._threads) < len(passes):
            self._threads.append(ThreadPoolExecutor(1, "raymx-slice"))
        while len(self.gradients) < len(passes):
            self.gradients.append(np.zeros_like(self.gradients[0]))
        team = Team(self._net, server, order, self._program.synchronised_ops)
        self._lanes = team.lanes
        surroundings = contextlib.ExitStack()
        surroundings.enter_context(self._program.running_custom_ops(order.step))
        trace = surroundings.enter_context(profiled(order.profiled))
        self._running = (team, surroundings, lambda results: finish(results, trace))
        team.start(self._threads, [partial(self._run, place, each) for place, each in enumerate(passes)])
        self._advance()

    def _run(self, place: int, run: Pass) -> Any:
        if place not in self._runners:
            job = self._job
            weights = self._weights(lambda requests: self._lanes[place].fetch(requests))
            self._runners[place] = self._program.runner(weights, self.gradients[place], job.device, copy=job.is_async)
        self._runners[place].refresh()
        return run(self._runners[place], self._lanes[place])

    def take(self, packet: Packet) -> None:
        if self._running and self._running[0].take(packet):
            self._advance()

    def _advance(self) -> None:
        assert self._running
        team, surroundings, finish = self._running
        try:
            # One that needs no other worker ends within this call, so in local mode no pass is ever left half done.
            while not (is_over := team.advance()) and team.is_alone:
                team.take(self._tables.await_rows(team.fetches))
        except BaseException:  # As Ctrl-C in local mode.
            self.abandon()
            raise
        if is_over:
            self._running = None
            with surroundings:
                results = team.results()
            finish(results)

    def abandon(self) -> None:
        if self._running:
            team, surroundings, _ = self._running
            self._running = None
            with surroundings:
                team.abandon()
