"""A one-device run: MXNet's calls lead here while it lasts. It tells what was cut, and why the rest was not."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from raymx import events
from raymx.errors import RaymxError
from raymx.mxnet_private import calls, iterators, learners, patches, tape
from raymx.network import interception
from raymx.one_device import block_calls, graph_calls, recording
from raymx.one_device.graph_calls import ExecutorPasses
from raymx.one_device.loading import RowLoader
from raymx.one_device.members import Members
from raymx.one_device.plans import Stay, TooSmall, form_of
from raymx.one_device.program import Modes, arrays_in
from raymx.one_device.router import CutCall, Router
from raymx.optim import operators
from raymx.runtime.membership import Membership
from raymx.settings import Workers


class _ThreadState(threading.local):
    """Whether this thread's calls may be cut just now."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.is_the_scripts = not thread.name.startswith(("raymx", "Dummy"))  # Neither ours nor MXNet's.
        self.is_off = not self.is_the_scripts  # Nothing is cut within a call that has been decided as a whole, either.
        self.depth = 0  # The calls around this one, which have stayed in this process.


_thread = _ThreadState()
_run: "OneDeviceRun | None" = None


def _current() -> "OneDeviceRun | None":
    return None if _run is None or _thread.is_off or interception.is_active() else _run


def _forget_run() -> None:
    global _run
    _run = None


os.register_at_fork(after_in_child=_forget_run)  # As in a DataLoader's worker process.


@patches.once
def _install() -> None:
    interception.install()
    calls.around_forward(
        lambda block, given: run.forward(block, given) if (run := _current()) else block.forward(*given)
    )
    calls.around_graphs(_current, lambda call: run.call_graph(call) if (run := _current()) else call.run())
    calls.around_executors(
        lambda *given: bool(run := _current()) and run is not None and run.executor_forward(*given),
        lambda *given: bool(run := _current()) and run is not None and run.executor_backward(*given),
    )
    tape.around_backward(_backward)
    learners.replace_update_operators(_within_run(operators.adam_update), _within_run(operators.multi_sgd_mom_update))


def _within_run(operator: Callable[..., Any]) -> Callable[..., Any]:
    """The script's optimizer runs while the workers stand idle, so it gets the fused kernels."""
    before = learners.update_operator(operator.__name__)

    @functools.wraps(operator)
    def update(*arrays: Any, **settings: Any) -> Any:
        return (operator if _current() else before)(*arrays, **settings)

    return update


def _backward(plain: Callable[[], None], options: tape.BackwardOptions) -> None:
    if _run and _thread.is_the_scripts and not interception.is_active():
        _run.backward(plain, options)
    else:
        plain()
    if _thread.is_the_scripts:
        recording.check_ended_runs()


@contextlib.contextmanager
def _within(*, is_off: bool) -> Iterator[None]:
    _thread.is_off = is_off
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.is_off = False
        _thread.depth -= 1


class OneDeviceRun:
    """Takes a one-device script's calls, and cuts those that pay.

    A step is one backward pass of the script.
    """

    def __init__(self, membership: Membership, emit: Callable[[events.Event], None]) -> None:
        self.step = 0
        self._emit = emit
        self._notices: list[str] = []
        self._told: set[str] = set()
        self._members = Members(membership, self._notices.append, self._report_wait)
        self._router = Router(self._members)
        self._one_at_a_time = threading.RLock()
        self._has_started = False
        self._last_backward: ExecutorPasses | None = None
        self._began = time.perf_counter()
        self._rows = 0  # Of the step under way.
        self._step_began = (self._began, 0.0, 0.0)  # With the seconds in cut passes so far, and in the workers.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        global _run
        if _run:
            raise RaymxError("raymx.parallel was entered within another, or under raymx launch. One of them is enough.")
        _install()
        _run = self
        try:
            yield
        finally:
            _run = None
            self._router.recorder.close()
            self._tell_share()

    def state(self) -> tuple[int, list[float]]:
        """What a snapshot keeps: the step, and the slices."""
        return self.step, list(self._members.assigner.sizes)

    def note_resize(self, settings: Workers) -> None:
        self._members.assigner.resize(settings)

    def resume(self, step: int, slices: Sequence[float]) -> None:
        self.step = step
        self._members.assigner.keep(slices)

    # The script's calls.

    def forward(self, block: Any, arguments: tuple[Any, ...]) -> Any:
        inputs = [] if calls.is_only_a_graph(block) else arrays_in(arguments)
        if not inputs:
            return block.forward(*arguments)
        forms = list(map(form_of, inputs))
        verdict = block_calls.found_small(self._router.known(block), block, forms, Modes.current()) or self._decide(
            _title_of(block), lambda: block_calls.call_block(self._router, block, arguments, inputs, forms)
        )
        self._count_rows(verdict, inputs)
        if isinstance(verdict, CutCall):
            return verdict.plan.results.fill(verdict.outputs)
        with _within(is_off=not verdict.may_cut_layers):
            return block.forward(*arguments)

    def call_graph(self, call: calls.GraphCall) -> Any:
        verdict = self._router.known(call.block).small.get(graph_calls.shape_key(call)) or self._decide(
            _title_of(call.block), lambda: graph_calls.call_hybridized(self._router, call)
        )
        self._count_rows(verdict, [each for each, parameter in zip(call.arrays, call.parameters) if parameter is None])
        if isinstance(verdict, CutCall):
            return verdict.outputs
        with _within(is_off=True):
            return call.run()

    def executor_forward(self, executor: Any, is_train: bool) -> bool:
        known = self._router.known(executor)
        known.details = known.details or ExecutorPasses(executor)
        passes = known.details
        for each in filter(None, [passes, self._last_backward]):  # Or their weights would be kept as they were.
            each.recorded = None
        passes.cut_as = None

        def forward() -> CutCall | Stay:
            if calls.is_watched_or_placed(executor):
                return Stay("has a Monitor or group2ctx")
            verdict = passes.forward(self._router, known, executor.outputs, is_train=is_train)
            known.note_small(is_train, verdict)
            return verdict

        verdict = known.small.get(is_train) or self._decide("a Module's pass", forward)
        self._count_rows(verdict, list(passes.inputs.values()))
        return isinstance(verdict, CutCall)

    def executor_backward(self, executor: Any, gradients: Any, is_train: bool) -> bool:
        passes = self._router.known(executor).details
        if passes and passes.recorded:
            passes.backward(gradients, is_train=is_train)
            self._last_backward = passes
            return True
        if passes and passes.cut_as is not None:  # The executor itself has not seen these inputs.
            with _within(is_off=True):
                executor.forward(passes.cut_as)
            passes.cut_as = None
        self._end_step()
        return False

    def backward(self, plain: Callable[[], None], options: tape.BackwardOptions) -> None:
        if self._router.recorder.has_open_calls:
            with self._using_members():
                self._router.recorder.backward(plain, options)
        else:
            plain()
        if not options.has_variables:
            self._end_step()

    def load(self, loader: Any, sampled: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """The batches of a DataLoader for these lists of rows."""
        if _current() is not self or not RowLoader.has_work(loader):
            return iterators.load(loader, sampled)

        def load(action: Callable[[int], Any]) -> Any:
            with self._using_members():
                return action(self.step)

        return RowLoader(self._members, loader).batches(sampled, load, self._tell_once)

    @contextlib.contextmanager
    def _using_members(self) -> Iterator[None]:
        was_off = _thread.is_off
        with self._one_at_a_time:
            _thread.is_off = True
            try:
                yield
                self._tell_of_members()
            finally:
                _thread.is_off = was_off

    def _decide(self, title: str, call: Callable[[], CutCall | Stay]) -> CutCall | Stay:
        with self._using_members():
            verdict = call()
        if isinstance(verdict, CutCall):
            self._tell_once(f"{title} is cut over the workers")
        elif verdict.reason and not (isinstance(verdict, TooSmall) and _thread.depth):
            self._tell_once(f"{title} runs in the script's process, because it {verdict.reason}")
        return verdict

    # Events.

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._emit(events.Notice(step=self.step, text=text))

    def _report_wait(self, what: str, seconds: float) -> None:
        self._emit(events.Waiting(step=self.step, what=what, seconds=seconds))

    def _tell_of_members(self) -> None:
        membership = self._members.membership
        for event in membership.take_events(self.step, 0):
            self._emit(event)
        if self._members.workers:
            self._tell_of_start()
        while self._notices:
            self._tell_once(self._notices.pop(0))

    def _tell_of_start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._emit(self._members.membership.start_event(self.step))

    def _count_rows(self, verdict: CutCall | Stay, inputs: Sequence[Any]) -> None:
        """Those of the step's first call."""
        if not self._rows and inputs:
            self._rows = verdict.plan.row_ranges[-1].stop if isinstance(verdict, CutCall) else (*inputs[0].shape, 1)[0]

    @property
    def _cut_s(self) -> float:
        return self._router.seconds + self._router.recorder.seconds

    def _end_step(self) -> None:
        self._tell_of_start()
        now = (time.perf_counter() - self._router.starting_s, self._cut_s, self._members.compute_s)
        seconds, cut_s, compute_s = (after - before for before, after in zip(self._step_began, now))
        phases = {"compute": compute_s, "wire": max(0.0, cut_s - compute_s), "script": seconds - max(cut_s, compute_s)}
        self._step_began = now
        self.step += 1
        step = events.StepDone(
            step=self.step,
            epoch=0,
            nbatch=self.step - 1,
            rows=self._rows,
            workers=len(self._members.workers),
            learning_rate=math.nan,
            seconds=seconds,
            phases=phases,
            spans={},
        )
        self._rows = 0
        self._emit(step)

    def _tell_share(self) -> None:
        share = self._cut_s / (time.perf_counter() - self._began - self._router.starting_s)
        self._tell_once(f"{share:.0%} of the script's time was in passes that were cut")


def _title_of(block: Any) -> str:
    """A network's layers are too many to name one by one."""
    kind = type(block).__name__
    return f"a {kind} within it" if _thread.depth else f"the {kind} {block.name!r}" if block.name else f"the {kind}"
