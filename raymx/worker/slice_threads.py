"""A worker's means for slices that run together: a thread and a runner for each, which last from step to step."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.network.program import Runner, Weights
from raymx.runtime.jobs import WorkerJob
from raymx.wire.packet import Network, Packet
from raymx.worker.profiler import profiled
from raymx.worker.rendezvous import Rendezvous, SliceLink
from raymx.worker.table_client import Ask, TableClient

Pass = Callable[[Runner, SliceLink], Any]
Finish = Callable[[list[Any], Any], None]  # Takes what the passes have returned, and the profiler's trace.


class SliceThreads:
    """The threads and runners of a worker whose slices wait for each other."""

    def __init__(
        self, net: Network, tables: TableClient, job: WorkerJob, weights: Callable[[Ask], Weights], gradient: np.ndarray
    ) -> None:
        """The first slice leaves its gradient in `gradient`, and each other one in a buffer of its own."""
        self.gradients = [gradient]
        self._net = net
        self._tables = tables
        self._job = job
        self._program = dataclasses.replace(job.program, has_sync_batch_norm=False, is_in_rendezvous=True)
        self._weights = weights
        self._threads: list[ThreadPoolExecutor] = []
        self._runners: dict[int, Runner] = {}
        self._links: Sequence[SliceLink] = ()  # Of the latest order.
        self._running: tuple[Rendezvous, contextlib.ExitStack, Callable[[list[Any]], None]] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def start(self, server: str, order: m.Train, passes: Sequence[Pass], finish: Finish) -> None:
        """`finish` is called now or within a later `take`."""
        while len(self._threads) < len(passes):
            self._threads.append(ThreadPoolExecutor(1, "raymx-slice"))
        while len(self.gradients) < len(passes):
            self.gradients.append(np.zeros_like(self.gradients[0]))
        rendezvous = Rendezvous(self._net, server, order, self._program.synchronised_ops)
        self._links = rendezvous.links
        surroundings = contextlib.ExitStack()
        surroundings.enter_context(self._program.running_custom_ops(order.step))
        trace = surroundings.enter_context(profiled(order.profiled))
        self._running = (rendezvous, surroundings, lambda results: finish(results, trace))
        rendezvous.start(self._threads, [partial(self._run, place, each) for place, each in enumerate(passes)])
        self._advance()

    def _run(self, place: int, run: Pass) -> Any:
        if place not in self._runners:
            job = self._job
            weights = self._weights(lambda requests: self._links[place].fetch(requests))
            self._runners[place] = self._program.runner(weights, self.gradients[place], job.device, copy=job.is_async)
        self._runners[place].refresh()
        return run(self._runners[place], self._links[place])

    def take(self, packet: Packet) -> None:
        if self._running and self._running[0].take(packet):
            self._advance()

    def _advance(self) -> None:
        assert self._running
        rendezvous, surroundings, finish = self._running
        try:
            # One that needs no other worker ends within this call, so in local mode no pass is ever left half done.
            while not (is_over := rendezvous.advance()) and rendezvous.is_alone:
                rendezvous.take(self._tables.await_rows(rendezvous.fetches))
        except BaseException:  # As Ctrl-C in local mode.
            self.abandon()
            raise
        if is_over:
            self._running = None
            with surroundings:
                results = rendezvous.results()
            finish(results)

    def abandon(self) -> None:
        if self._running:
            rendezvous, surroundings, _ = self._running
            self._running = None
            with surroundings:
                rendezvous.abandon()
