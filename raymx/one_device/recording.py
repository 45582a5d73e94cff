"""Puts the calls that are cut on the script's autograd tape, and does their part of its backward passes."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mxnet as mx
import numpy as np

from raymx.errors import InputError, RaymxError
from raymx.mxnet_private import gluon_parameters, tape
from raymx.mxnet_private.arrays import address_of, memory_of, row_sparse, rows_of, to_ndarray, write_values
from raymx.mxnet_private.library import IS_THREADED
from raymx.network.batch_norm import with_batch
from raymx.one_device.call import Call
from raymx.one_device.members import Members
from raymx.one_device.plans import Weight
from raymx.one_device.slice_runner import SliceGradients
from raymx.one_device.weights import addresses_of

Rows = tuple[np.ndarray, np.ndarray]  # Ids and values.


class Recorded:
    """A call on the tape. One node leads from its inputs to a token, and another from that to each output.

    So the first node's turn comes when all the outputs that the loss uses have their gradients, and it knows which.
    """

    def __init__(self, recorder: "Recorder", call: Call, weights: Sequence[Weight]) -> None:
        self.call: Call | None = call  # None once autograd has let go of the graph.
        self.weights = weights
        self.gradients: dict[int, np.ndarray] = {}  # Of the outputs, by place.
        self.inputs: list[int] = []  # The places of those that are on the tape.
        self._recorder = recorder

    def attach(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        assert self.call
        program = self.call.plan.shared.program
        self.inputs = [place for place in self.call.plan.reached if np.dtype(inputs[place].dtype).kind == "f"]
        sources = [self.weights[place].array for place in program.dense] + [inputs[place] for place in self.inputs]
        token = mx.nd.empty(1, outputs[0].ctx)
        if program.sparse or not sources:  # Such a node cannot give a sparse gradient, but must get its turn.
            sources.append(mx.nd.empty(1, token.ctx))
            with mx.autograd.pause():
                sources[-1].attach_grad()
        tape.record(sources, [token], functools.partial(self._recorder.guarded, self._take_turn))
        for place, output in enumerate(outputs):
            if np.dtype(output.dtype).kind == "f":
                tape.record([token], [output], functools.partial(self._recorder.guarded, self._keep_gradient, place))

    def _keep_gradient(self, place: int, gradients: Sequence[Any], *_: Any) -> None:
        if self.call:
            with self.call.plan.shared.program.modes.numpy.active():
                self.gradients[place] = gradients[0].asnumpy()

    def _take_turn(self, _: Any, targets: Sequence[Any], requests: Sequence[str]) -> None:
        if not self.call:
            raise InputError("a backward pass has been through this call already. Give the first retain_graph=True.")
        with self.call.plan.shared.program.modes.numpy.active():
            self._recorder.sweep().go_through(self, self.call, targets, requests)


class Sweep:
    """One backward pass of the script. What depends on the order of the calls waits for its end."""

    def __init__(self, options: tape.BackwardOptions, open_calls: Sequence[Recorded]) -> None:
        self.options = options
        self.done: list[tuple[Recorded, Call, list[SliceGradients]]] = []
        self._used: set[int] = set()  # Like the keys of the next, the ids of arrays.
        self._idle: dict[int, tuple[Any, bool]] = {}  # With whether the gradient was left as it was.
        self._watched: dict[int, tuple[Weight, bool]] = {}  # With whether the gradient was fresh.
        for each in () if options.has_variables else open_calls:
            assert each.call
            program = each.call.plan.shared.program
            for place in program.sparse + (program.dense if each.call.plan.may_skip_weights else ()):
                weight = each.weights[place]
                if id(weight.array) not in self._watched:
                    self._watched[id(weight.array)] = (weight, gluon_parameters.take_freshness(weight.array))

    def go_through(self, recorded: Recorded, call: Call, targets: Sequence[Any], requests: Sequence[str]) -> None:
        if self.options.create_graph:
            raise InputError(
                "a second derivative was asked of a call that has been cut. raymx keeps calls in the script's process "
                "where their code names create_graph, so write create_graph=True, in a function that this code calls."
            )
        dense = call.plan.shared.program.dense
        of_weights = {place: pair for place, *pair in zip(dense, targets, requests) if pair[1] != "null"}
        each_input = zip(recorded.inputs, targets[len(dense) :], requests[len(dense) :])
        of_inputs = {place: pair for place, *pair in each_input if pair[1] != "null"}
        call.plan.marked.update(of_inputs)
        gradients = [recorded.gradients.pop(place, None) for place in range(len(call.plan.rules))]
        results = call.backward(gradients, list(of_inputs), of_weights, is_training=self.options.is_training)
        for place, (target, request) in of_weights.items():
            self._write_weights(call, place, recorded.weights[place].array, target, request, place in results[0].idle)
        for (place, (target, request)), *by_slice in zip(of_inputs.items(), *(each.inputs for each in results)):
            write_values(target, call.join_input_gradient(place, by_slice), request)
        self.done.append((recorded, call, results))

    def _write_weights(self, call: Call, place: int, array: Any, target: Any, request: str, is_idle: bool) -> None:
        if not is_idle:
            self._used.add(id(array))
        elif not self.options.has_variables:
            is_only_term = address_of(target) == address_of(array.grad)
            self._idle[id(array)] = (array, is_only_term)
            if is_only_term:
                return
        if request == "write" and target.ctx.device_type == "cpu":
            call.add_up(place, memory_of(target))
        else:
            total = np.empty(target.size, target.dtype)
            call.add_up(place, total)
            write_values(target, total, request)

    def finish(self) -> None:
        sparse: dict[int, list[Rows]] = {}
        for recorded, _, results in sorted(self.done, key=lambda each: -each[1].number):
            for places, values, momentum in results[0].statistics:
                for place, statistics in zip(places, values):
                    array = recorded.weights[place].array
                    running = memory_of(array).astype(np.float64)
                    write_values(array, with_batch(running, statistics, momentum))
            for place, rows in (pair for each in results for pair in each.sparse.items()):
                sparse.setdefault(id(recorded.weights[place].array), []).append(rows)
        for key, (weight, was_fresh) in self._watched.items():
            is_written = gluon_parameters.take_freshness(weight.array)
            if key in sparse:
                _write_rows(weight.array.grad, sparse[key], adds=is_written or weight.accumulates)
            elif key in self._idle and key not in self._used:  # Autograd marks it fresh, though no pass has used it.
                is_written = not self._idle[key][1] and bool(weight.array.grad.asnumpy().any())
            gluon_parameters.set_freshness(weight.array, was_fresh or is_written or key in sparse)


def _write_rows(gradient: Any, terms: list[Rows], *, adds: bool) -> None:
    """It gets just the rows that were looked up, since a lazy optimizer leaves the others alone."""
    terms = [rows_of(gradient), *terms] if adds else terms
    ids = functools.reduce(np.union1d, [own_ids for own_ids, _ in terms])
    values = np.zeros((len(ids), *gradient.shape[1:]), gradient.dtype)
    for own_ids, own_values in terms:
        values[np.searchsorted(ids, own_ids)] += own_values
    with mx.autograd.pause():
        row_sparse(ids, values, gradient.shape).copyto(gradient)


class Recorder:
    """Puts cut calls on autograd's tape, and runs their backward passes."""

    def __init__(self, members: Members, forget: Callable[[int], None]) -> None:
        """`forget` is given the number of each call that will get no backward pass. It is for any thread."""
        self.seconds = 0.0  # In the backward passes that were cut.
        self._members = members
        self._forget = forget
        self._open: weakref.WeakSet[Recorded] = weakref.WeakSet()
        self._sweep: Sweep | None = None
        self._error: BaseException | None = None
        self._one_turn = threading.Lock()  # MXNet's threads may come to two calls at once.
        self._waiter = ThreadPoolExecutor(1, "raymx-engine")

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open)

    def outputs_of(self, call: Call, weights: Sequence[Weight], inputs: Sequence[Any], values: Any) -> list[Any]:
        """The call's outputs as NDArrays, on the tape if that is being recorded."""
        outputs = [to_ndarray(each, ctx=weights[0].array.ctx) for each in values]
        if not mx.autograd.is_recording():
            return outputs
        recorded = Recorded(self, call, weights)
        recorded.attach(inputs, outputs)
        self._open.add(recorded)
        call.weights.readers.add(call)
        weakref.finalize(call, self._forget, call.number)
        # Swapping axis 0 with itself puts a gradient in order. In one of oneDNN's layouts, we could not read it.
        return [mx.nd.swapaxes(each) if each.ndim > 2 else each for each in outputs]

    def sweep(self) -> Sweep:
        if not self._sweep:
            raise RaymxError("a call that has been cut needs its backward pass within the same raymx.parallel")
        return self._sweep

    def guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        with self._one_turn:
            began = time.perf_counter()
            try:
                if not self._error:
                    action(*arguments)
            except BaseException as error:
                self._error = error
            self.seconds += time.perf_counter() - began

    def backward(self, run: Callable[[], None], options: tape.BackwardOptions) -> None:
        """Returns when the whole pass is over, so that what goes wrong in it is raised here."""
        if self._sweep:  # A CustomOp has a backward pass of its own.
            run()
            return
        open_calls = list(self._open)
        for each in {each.call.weights: each for each in open_calls if each.call}.values():
            assert each.call  # As in MXNet, a backward pass reads the weights as they are by then.
            arrays = [weight.array for weight in each.weights]
            each.call.weights.follow(arrays, addresses_of(arrays))
        sweep = Sweep(options, open_calls)
        self._sweep = sweep
        try:
            run()
            self._await_engine()
        finally:
            self._sweep = None
            self._raise_error()
        sweep.finish()
        for recorded, _, _ in () if options.retain_graph else sweep.done:
            recorded.call = None
            self._open.discard(recorded)

    def _raise_error(self) -> None:
        if error := self._error:
            self._error = None
            raise error

    def _await_engine(self) -> None:
        """On another thread, since Python handles no signal during a call into MXNet."""
        if not IS_THREADED:
            return
        waiting = self._waiter.submit(mx.nd.waitall)
        try:
            waiting.result()
        except BaseException:
            self._members.is_giving_up = True
            with contextlib.suppress(mx.MXNetError):
                waiting.result()
            self._members.is_giving_up = False
            raise

    def close(self) -> None:
        self._waiter.shutdown()
        _closed.add(self)

    def check_after_close(self) -> None:
        if self._open:
            mx.nd.waitall()
            self._raise_error()


_closed: weakref.WeakSet[Recorder] = weakref.WeakSet()


def check_ended_runs() -> None:
    """After a backward pass: raises if that came to a call whose workers are gone."""
    for recorder in _closed:
        recorder.check_after_close()
