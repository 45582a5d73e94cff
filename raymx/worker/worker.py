"""A Trainer's worker: it loads the rows of its slices, runs them, and pushes the gradients to its home server."""

import contextlib
import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx import shipping
from raymx.batch import Batch
from raymx.coordinator.shared_rows import read_rows
from raymx.coordinator.work import Extras
from raymx.metrics.accumulator import Seen
from raymx.mxnet_private.library import IS_THREADED
from raymx.network import cuda
from raymx.network.program import Counting, GradientHooks, Outcome, Predictor, Runner, Weights, measure_outputs
from raymx.plan.gradients import Part
from raymx.plan.overlap import EarlyShards, gradient_stages
from raymx.runtime.jobs import Broadcasts, Scoring, WorkerJob, worker_key
from raymx.wire.codec import WireCodec
from raymx.wire.packet import Network, Packet, from_frames, to_frames
from raymx.worker.forward_overlap import ForwardOverlap
from raymx.worker.halves import SliceResult, run_in_halves
from raymx.worker.home import GradientBuffers, Home, Stack
from raymx.worker.profiler import profiled
from raymx.worker.rendezvous import SliceLink
from raymx.worker.slice_threads import SliceThreads
from raymx.worker.table_client import Ask, RowsLost, TableClient


class _Result(NamedTuple):
    """The contents of a Report."""

    sums: m.BySlice = ()
    idle: tuple[int, ...] = ()
    attached: Any = None
    state: bytes = b""
    written: m.Written = ()


class Worker:
    """A Trainer's worker, for the length of one job."""

    def __init__(self, net: Network, broadcasts: Broadcasts, job: int, *, shares_engine: bool = False) -> None:
        """One that `shares_engine` with others, as in local mode, must not hold it up while it awaits weights."""
        self.generation = 0
        self._net = net
        self._broadcasts = broadcasts
        self._job: WorkerJob = broadcasts.get(worker_key(job))
        if self._job.device.ctx.device_type == "gpu":
            cuda.prepare()
            self._job = shipping.clone(self._job)  # Its graphs are loaded anew, with Dropout as that has set it.
        self._may_start_early = IS_THREADED and not shares_engine and not self._job.program.synchronised_ops
        self._layout = self._job.program.layout
        self._tables = TableClient(net, self._layout)
        self._codec = WireCodec(self._layout, self._job.sharding, self._job.compression)
        self._buffers = GradientBuffers(self._layout)
        self._monitor = mx.monitor.Monitor(1, **self._job.monitor) if self._job.monitor else None
        self._home = Home(net, self._codec, "", is_near=True)  # Nobody, until the first Attach.
        self._runner: Runner | None = None
        self._runner_thread: threading.Thread | None = None
        self._slice_threads: SliceThreads | None = None
        self._predictor: tuple[int, Predictor] | None = None  # With the number of its evaluation.
        self._prefetched: dict[tuple[int | None, int, int, int], Batch] = {}
        # The rest begins anew with each generation.
        self._adder = ""
        self._step = -1  # The weights are those after this one.
        self._orders: deque[tuple[Any, list[Any], float]] = deque()  # With their rows, and the time those took.
        self._residual: np.ndarray | None = None  # What two-bit compression has yet to send.
        self._stages: list[EarlyShards] = []
        self._last_shards: list[int] = []
        self._forward_overlap: ForwardOverlap | None = None
        self._handlers: dict[type, Callable[[Any, Packet], None]] = {
            **dict.fromkeys((m.Train, m.Evaluate, m.Probe), self._on_order),
            m.Arriving: self._on_arriving,
            m.Weights: self._on_weights,
            m.Update: lambda message, packet: self._home.take(packet),
        }

    def handle(self, packet: Packet) -> None:
        message = packet.message
        if isinstance(message, m.Attach):
            self._attach(message)
        elif isinstance(message, m.Closed):
            if packet.sender in (self._home.name, self._adder, *self._tables.servers):
                self._net.send(m.COORDINATOR, m.Unreachable(self.generation, packet.sender))
        elif isinstance(message, m.Answer | m.FetchedRows):
            if self._slice_threads:
                self._slice_threads.take(packet)
                self._work()
        elif message.generation == self.generation:
            self._handlers[type(message)](message, packet)

    def receive_buffers(self, message: m.Message) -> list[np.ndarray]:
        if isinstance(message, m.Update) and message.generation == self.generation:
            return self._codec.receive_buffers(message)
        return []

    def close(self) -> None:
        if self._forward_overlap:
            self._forward_overlap.abandon()
        if self._slice_threads:
            self._slice_threads.abandon()

    def _attach(self, message: m.Attach) -> None:
        self.close()
        self._net.abandon_receives()
        self._net.introduce(message.home)
        if message.home.name != self._home.name:
            # Another home has another buffer: the old one's may yet be written to, should it wake up.
            self._home = Home(self._net, self._codec, message.home.name, is_near=self._net.is_near(message.home.name))
            self._runner = None
            self._slice_threads = None
        self._net.introduce(message.adder)
        self._adder = message.adder.name
        self._tables.attach(message)
        self.generation = message.generation
        self._step = -1
        self._orders.clear()
        self._residual = None
        shards = self._codec.shards(message.shards)
        overlaps = len(shards) > 1 and self._home.is_near
        self._stages = gradient_stages(self._layout, shards) if overlaps and not self._codec.quantizes else []
        self._last_shards = sorted(set(range(len(shards))).difference(*(stage.shards for stage in self._stages)))
        starts_early = overlaps and self._may_start_early and not self._layout.tables
        self._forward_overlap = ForwardOverlap(self._layout, shards) if starts_early else None
        self._home.subscribe(self.generation, is_eager=self._forward_overlap is not None)

    def _on_arriving(self, message: m.Arriving, packet: Packet) -> None:
        if not (self._orders and self._runner and self._forward_overlap):
            return
        order, batches, _ = self._orders[0]
        is_next = isinstance(order, m.Train) and order.step == message.step
        if is_next and not (order.monitored or order.profiled or order.is_together):
            first = order.slices[0]
            begin = partial(self._runner.begin, batches[0], first.seed, first.scales)
            self._forward_overlap.advance(message.shards, begin)

    def _on_weights(self, message: m.Weights, packet: Packet) -> None:
        self._home.take(packet)
        self._step = message.step
        self._work()

    def _on_order(self, order: m.Order, packet: Packet) -> None:
        """The rows are loaded at once, while the servers may still be updating."""
        began = time.perf_counter()
        if isinstance(order, m.Train) and order.is_backup:
            self._make_way_for_backup()
        if order.source is None:
            batches = [read_rows(self._broadcasts, each) for each in from_frames(packet.arrays)]
        else:
            batches = self._load(order, 0)
        self._orders.append((order, batches, time.perf_counter() - began))
        self._work()

    def _make_way_for_backup(self) -> None:
        """What this worker has pushed for the first attempt stays as it is. Slices that wait for a late one give up."""
        self.close()
        self._buffers = GradientBuffers(self._layout)
        self._home.forget_buffers()
        self._runner = None
        self._slice_threads = None

    def _load(self, order: Any, shift: int) -> list[Batch]:
        """Loads the order's rows. With a `shift`, it prefetches those that lie so many positions further on."""
        feed = self._broadcasts.get(order.source)
        spans = [order.whole] if order.whole else [(each.start, each.stop) for each in order.slices]
        shifted = [(start + shift, stop + shift) for start, stop in spans if stop + shift <= feed.rows]
        keys = [(order.source, order.data_pass, start, stop) for start, stop in shifted]
        batches = [self._prefetched.get(key) or feed.load(*key[1:]) for key in keys]
        self._prefetched = dict(zip(keys, batches)) if shift else {}
        if order.whole and not shift:
            first = order.whole[0]
            return [batches[0].pick(slice(each.start - first, each.stop - first)) for each in order.slices]
        return batches

    def _work(self) -> None:
        """Carries out the orders whose weights are here."""
        while self._orders and self._orders[0][0].step <= self._step:
            if self._slice_threads and self._slice_threads.is_running:
                return
            order, batches, data_s = self._orders.popleft()
            report = partial(self._report, order, batches, data_s, time.perf_counter())
            self._tables.read_after(order.step)
            try:
                if isinstance(order, m.Train) and order.is_together:
                    self._start_together(order, batches, report)
                else:
                    report(self._carry_out(order, batches))
            except RowsLost:  # The message that has ended the generation is yet to be handled.
                self._orders.clear()

    def _report(self, order: m.Order, batches: list[Any], data_s: float, began: float, result: _Result) -> None:
        sums, idle, attached, state, written = result
        is_from_source = isinstance(order, m.Train) and order.source is not None
        feed = self._broadcasts.get(order.source or 0) if is_from_source else None
        shapes = tuple({batch.row_shapes for batch in batches}) if feed and feed.batchifies else ()
        compute_s = time.perf_counter() - began
        report = m.Report(self.generation, order.ticket, sums, shapes, idle, data_s, compute_s, state, written)
        is_delegated = isinstance(order, m.Train) and order.is_delegated
        to = self._home.name if is_delegated else m.COORDINATOR
        self._net.send(to, report, () if attached is None else to_frames(attached))
        # Our part of the next batch will likely be the same. A delegated order comes only after the home's update.
        if feed and (feed.is_slow or is_delegated) and not self._job.is_async:
            self._load(order, feed.batch_size)

    def _carry_out(self, order: m.Train | m.Evaluate | m.Probe, batches: list[Any]) -> _Result:
        if isinstance(order, m.Train):
            return self._train(order, batches)
        if isinstance(order, m.Evaluate):
            return self._evaluate(order, batches[0])
        scoring = self._broadcasts.get(order.scoring)
        return _Result(attached=measure_outputs(scoring.program, self._new_predictor(scoring), batches[0]))

    def _weights(self, ask: Ask | None = None) -> Weights:
        assert self._home.weights is not None
        return Weights(self._home.weights, partial(self._fetch, ask=ask))

    def _fetch(self, wanted: Mapping[int, np.ndarray], ask: Ask | None = None) -> dict[int, np.ndarray]:
        remote = {key: ids for key, ids in wanted.items() if self._layout.tensors[key].is_table}
        here = {key: self._layout.value(self._weights().flat, key)[wanted[key]] for key in wanted.keys() - remote}
        return here | self._tables.fetch(remote, ask) if remote else here

    def _own_runner(self) -> Runner:
        # An executor draws from the generator of the thread that bound it, and a seed reaches only the caller's.
        # In local mode, a worker runs on whichever thread is using the Trainer.
        if self._runner is None or self._runner_thread is not threading.current_thread():
            job = self._job
            self._runner = job.program.runner(self._weights(), self._buffers[0], job.device, copy=job.is_async)
            self._runner_thread = threading.current_thread()
        return self._runner

    def _train(self, order: m.Train, batches: Sequence[Batch]) -> _Result:
        hooks = self._gradient_hooks(order)
        with profiled(order.profiled) as trace, self._keeping_state(order) as state:
            stack, passes = self._run_slices(order, batches, hooks)
        self._push(order, stack, self._last_shards if hooks else None)
        return self._result_of(order, passes, trace)._replace(state=b"".join(state), written=passes[0].outcome.written)

    @contextlib.contextmanager
    def _keeping_state(self, order: m.Train) -> Iterator[list[bytes]]:
        """Gives the Block the order's Python state for one pass. Yields a list that holds the new state afterwards."""
        state: list[bytes] = []
        if not self._job.program.keeps_state:
            yield state
            return
        attributes = self._own_runner().attributes
        with copy.copy(self._job.device.ctx), attributes.preserved() as first:
            names = attributes.take(order.state)
            yield state
            state.append(attributes.export(names | attributes.save().differences(first)))

    def _run_slices(
        self, order: m.Train, batches: Sequence[Batch], hooks: GradientHooks
    ) -> tuple[Stack, list[SliceResult]]:
        runner = self._own_runner()
        if not (self._forward_overlap and self._forward_overlap.finish()):
            runner.refresh()
        self._predictor = None
        stack: Stack = []
        passes: list[SliceResult] = []
        for each, batch in zip(order.slices, batches):
            passes.append(self._run_slice(order, each, batch, hooks, runner))
            self._add_slice(stack, order, each, passes[-1].outcome)
        return stack, passes

    def _run_slice(
        self,
        order: m.Train,
        piece: m.Slice,
        batch: Batch,
        hooks: GradientHooks,
        runner: Runner,
        link: SliceLink | None = None,
    ) -> SliceResult:
        monitor = self._monitor if order.monitored and piece.index == 0 else None
        if link and order.halves:
            return run_in_halves(runner, link, order.halves, piece, batch, len(self._job.program.labels), monitor)
        if link:  # This is not the worker's own thread, which alone may send.
            hooks = [(keys, partial(link.send_later, push)) for keys, push in hooks]
        counting = Counting(order.counted, link.add_counts) if link and order.counted else None
        return SliceResult(runner.run(batch, piece.seed, piece.share, piece.scales, monitor, hooks, counting), batch)

    def _add_slice(self, stack: Stack, order: m.Train, piece: m.Slice, outcome: Outcome) -> None:
        part = Part((piece.index, piece.index + 1), self._buffers[0], outcome.sparse)
        self._buffers.add(stack, part, order.total, is_last=piece is order.slices[-1])

    def _start_together(self, order: m.Train, batches: list[Batch], report: Callable[[_Result], None]) -> None:
        """The slices wait for those of other workers, so this may return before `report` is called."""
        threads = self._slice_threads or SliceThreads(
            self._net, self._tables, self._job, self._weights, self._buffers[0]
        )
        self._slice_threads = threads
        self._predictor = None
        hooks = self._gradient_hooks(order)

        def finish(passes: list[SliceResult], trace: Any) -> None:
            stack: Stack = []
            for each, passed, gradient in zip(order.slices, passes, threads.gradients):
                if gradient is not self._buffers[0]:
                    np.copyto(self._buffers[0], gradient)
                self._add_slice(stack, order, each, passed.outcome)
            self._push(order, stack, self._last_shards if hooks else None)
            report(self._result_of(order, passes, trace))

        runs = [partial(self._run_slice, order, each, batch, hooks) for each, batch in zip(order.slices, batches)]
        threads.start(self._adder, order, runs, finish)

    def _result_of(self, order: m.Train, passes: Sequence[SliceResult], trace: Any) -> _Result:
        meter = self._job.meter
        assert meter
        scored = [(batch, outcome) for outcome, batch in passes if batch]
        sums = tuple([meter.sums(*pair) for pair in scored])
        seen = [Seen.of(*pair, meter) for pair in scored] if meter.wants_outputs else []
        monitored = list(passes[0].outcome.monitored)
        extras = Extras(seen, monitored, {self._net.peer.name: trace} if order.profiled else {})
        idle = tuple(frozenset.intersection(*(each.outcome.idle for each in passes)))
        return _Result(sums, idle, extras if any(extras) else None)

    def _gradient_hooks(self, order: m.Train) -> GradientHooks:
        """A lone slice is added to nothing here, so its shards can leave while the backward pass runs."""
        if not self._stages or len(order.slices) > 1 or order.halves:
            return ()
        index = order.slices[0].index
        alone = [(0, Part((index, index + 1), self._buffers[0], {}))]
        return [(stage.keys, partial(self._push, order, alone, stage.shards)) for stage in self._stages]

    def _push(self, order: m.Train, stack: Stack, shards: list[int] | None) -> None:
        if self._codec.quantizes:
            if self._residual is None:
                self._residual = np.zeros(self._layout.dense_size, self._layout.gradient_dtype)
            for _, part in stack:
                self._codec.compressor.quantize(part.flat[: self._layout.dense_size], self._residual)
        segments = self._buffers.segments
        self._home.push(stack, segments, ticket=order.ticket, total=order.total, at_home=order.at_home, shards=shards)
        if self._layout.tables and shards in (None, self._last_shards):
            self._tables.push(order, stack)

    def _new_predictor(self, scoring: Scoring) -> Predictor:
        reading = scoring.meter.reading if scoring.meter else "outputs"
        values = self._layout.values(self._weights().flat)
        for key in set(self._layout.tables).difference(scoring.program.layout.tables):  # It needs them whole.
            values[key] = self._fetch({key: np.arange(self._layout.tensors[key].shape[0])})[key]
        return scoring.program.predictor(values, self._job.device, reading, self._fetch)

    def _evaluate(self, order: m.Evaluate, batch: Batch) -> _Result:
        scoring = self._broadcasts.get(order.scoring)
        if self._predictor is None or self._predictor[0] != order.evaluation:
            self._predictor = None
            self._predictor = (order.evaluation, self._new_predictor(scoring))
        meter = scoring.meter
        outcome = self._predictor[1].run(batch, order.slices[0].seed)
        extras = Extras([Seen.of(batch, outcome, meter)], [], {}) if meter is None or meter.wants_outputs else None
        return _Result((meter.sums(batch, outcome),) if meter else (), attached=extras)
