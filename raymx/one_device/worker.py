"""A worker of a one-device script. It holds nothing that the script could not give it again."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.network import cuda
from raymx.network.operators import BATCH_NORMS
from raymx.one_device import loading
from raymx.one_device.program import BlockCallProgram
from raymx.one_device.slice_runner import SliceRunner, Tape
from raymx.protocol import one_device as p
from raymx.runtime.jobs import Broadcasts
from raymx.wire.packet import Network, Packet, from_frames, to_frames
from raymx.worker.rendezvous import Rendezvous, SliceLink


class _OpenCall(NamedTuple):
    """A call whose backward pass may yet come."""

    tapes: list[Tape]  # Like the links, one for each of this worker's slices.
    links: Sequence[SliceLink]


class PassWorker:
    """A worker that runs the slices of a one-device script's calls."""

    def __init__(self, net: Network, broadcasts: Broadcasts, job: p.PassJob) -> None:
        if job.device == "gpu":
            cuda.prepare()
        self.generation = 0
        self._net = net
        self._broadcasts = broadcasts
        self._ctx = mx.Context(job.device)
        self._threads: list[ThreadPoolExecutor] = []
        self._runners: list[SliceRunner] = []  # One for each thread.
        self._home = ""
        self._adder = ""
        self._memory: dict[int, np.ndarray] = {}  # Like the next two, by the number of the weights.
        self._versions: dict[int, int] = {}
        self._buffers_sent: dict[int, int] = {}
        self._calls: dict[int, _OpenCall] = {}
        self._last_program = 0
        self._waiting: Packet | None = None  # An order whose weights are on their way.
        self._running: tuple[Rendezvous, Callable[[list[Any]], None]] | None = None

    def receive_buffers(self, message: m.Message) -> list[np.ndarray]:
        return []

    def close(self) -> None:
        if self._running:
            self._running[0].abandon()
            self._running = None

    def handle(self, packet: Packet) -> None:
        message = packet.message
        if isinstance(message, m.Attach):
            self._attach(message)
        elif isinstance(message, m.Closed):
            if packet.sender in (self._home, self._adder):
                self._net.send(m.COORDINATOR, m.Unreachable(self.generation, packet.sender))
        elif isinstance(message, m.Answer):
            if self._running and self._running[0].take(packet):
                self._advance()
        elif isinstance(message, p.Forget):
            self._forget(message.calls, message.programs, message.weights)
        elif message.generation == self.generation:
            self._handle_current(message, packet)

    def _handle_current(self, message: Any, packet: Packet) -> None:
        if isinstance(message, p.LoadRows):
            began = time.perf_counter()
            self._have_threads(1)
            loaded = self._threads[0].submit(loading.load_rows, self._broadcasts.get(message.data_set), message)
            self._answer(message, began, loaded.result())
        elif isinstance(message, p.HaveWeights):
            self._versions[message.weights] = message.version
            if packet.segments:
                self._memory.setdefault(message.weights, packet.segments[0].bytes)
            if waiting := self._waiting:
                self._waiting = None
                self._begin(waiting)
        elif not isinstance(message, p.Forward | p.Backward):
            raise TypeError(f"a worker has no handler for {message}")
        elif self._versions.get(message.weights) == message.version or self._home == m.COORDINATOR:
            self._begin(packet)
        else:
            self._waiting = packet
            is_new = message.weights not in self._memory
            self._net.send(self._home, p.WantWeights(self.generation, message.weights, message.version, is_new))

    def _attach(self, message: m.Attach) -> None:
        """A server makes new buffers in each generation. The script keeps its own."""
        self.close()
        is_kept = message.home.name == self._home == m.COORDINATOR
        self._forget(list(self._calls), [], [] if is_kept else list(self._memory))
        self.generation = message.generation
        self._home = message.home.name
        self._adder = message.adder.name
        self._buffers_sent = {}
        self._waiting = None
        for peer in (message.home, message.adder):
            if peer.name != m.COORDINATOR:
                self._net.introduce(peer)

    def _forget(self, calls: Sequence[int], programs: Sequence[int], weights: Sequence[int]) -> None:
        for number in calls:
            self._calls.pop(number, None)
        for number in weights:
            for known in (self._memory, self._versions, self._buffers_sent):
                known.pop(number, None)
        for runner in self._runners if programs or weights else ():
            runner.forget(programs, weights)

    def _answer(self, order: p.Pass | p.LoadRows, began: float, results: Any) -> None:
        passed = p.Passed(self.generation, order.ticket, time.perf_counter() - began)
        self._net.send(m.COORDINATOR, passed, to_frames(results))

    def _have_threads(self, count: int) -> None:
        while len(self._threads) < count:
            self._threads.append(ThreadPoolExecutor(1, "raymx-slice"))
            self._runners.append(SliceRunner(self._ctx))

    def _begin(self, packet: Packet) -> None:
        order = packet.message
        self._have_threads(len(order.slices))
        rendezvous = Rendezvous(self._net, self._adder, order, BATCH_NORMS)
        prepare = self._forward if isinstance(order, p.Forward) else self._backward
        passes, finish = prepare(order, from_frames(packet.arrays), rendezvous, time.perf_counter())
        self._running = (rendezvous, finish)
        rendezvous.start(self._threads, passes)
        self._advance()

    def _advance(self) -> None:
        assert self._running
        rendezvous, finish = self._running
        try:
            is_over = rendezvous.advance()
        except BaseException:  # As Ctrl-C in local mode.
            self.close()
            raise
        if is_over:
            self._running = None
            finish(rendezvous.results())

    def _forward(self, order: Any, by_slice: Any, rendezvous: Rendezvous, began: float) -> tuple[list[Any], Any]:
        with mx.Context(self._ctx):
            program = self._broadcasts.get(order.program)
        if isinstance(program, BlockCallProgram) and order.program != self._last_program:
            program.take_variables()
        self._last_program = order.program
        for piece, inputs in zip(order.slices, by_slice):
            self._runners[0].check(order, piece, program, inputs)

        def finish(results: list[tuple[Tape, list[np.ndarray]]]) -> None:
            if program.modes.is_recording:
                self._calls[order.call] = _OpenCall([tape for tape, _ in results], rendezvous.links)
            self._answer(order, began, [outputs for _, outputs in results])

        memory = self._memory[order.weights]
        each_slice = zip(self._runners, order.slices, by_slice)
        return [
            partial(each.forward, order, piece, program, memory, inputs) for each, piece, inputs in each_slice
        ], finish

    def _backward(self, order: Any, by_slice: Any, rendezvous: Rendezvous, began: float) -> tuple[list[Any], Any]:
        tapes, links = self._calls.pop(order.call)
        rendezvous.take_over(links)

        def finish(results: list[Any]) -> None:
            sent = self._buffers_sent.get(order.weights, 0)
            self._buffers_sent[order.weights] = max(sent, len(tapes))
            slices = [each.index for each in order.slices]
            header = (self.generation, order.ticket, order.weights)
            pushed = p.Gradients(*header, slices, order.total, order.at_home, order.pieces)
            self._net.send(self._home, pushed, segments=[tape.opened.arrays.segment for tape in tapes[sent:]])
            self._answer(order, began, results)

        each_slice = zip(self._runners, tapes, by_slice)
        return [partial(runner.backward, order, tape, gradients) for runner, tape, gradients in each_slice], finish
