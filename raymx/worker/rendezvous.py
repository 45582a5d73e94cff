"""Runs a worker's slices of one step together, so that they can wait for each other within their passes.

Each slice has a thread: MXNet's generators and scratch memory belong to a thread, and its engine would make one slice
wait for those behind another. The worker's own thread carries the slices' messages.
"""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
import xxhash

from raymx import protocol as m
from raymx import seeding
from raymx.errors import InputError
from raymx.mxnet_private.library import IS_THREADED
from raymx.network import batch_norm_hooks
from raymx.network.batch_norm import AddUp
from raymx.plan.collectives import added
from raymx.server.collectives import Collectives
from raymx.wire.packet import Network, Packet
from raymx.wire.segment import Segment
from raymx.worker.boards import BOARD_BYTES, MOST_SLICES, Boards

STALL_S = 2.0  # A slice that has waited for so long has the server look for a deadlock.
SPIN_S = 0.02  # For which a slice watches the boards without sleeping. It has its core to itself.
_NAP_S = 5e-4
_SCATTER = ("the gradient of the loss", m.Collective("scatter", {}, []))
_BARRIER = m.Collective("barrier", {}, [])
tickets = itertools.count()  # For all that a worker asks of servers.
Way = Literal["forward", "backward"]
Requests = Mapping[str, tuple[Any, list[np.ndarray]]]  # By server, a message that has a ticket, and its arrays.


class Order(Protocol):
    """What a Rendezvous needs of an order."""

    @property
    def ticket(self) -> int: ...

    @property
    def total(self) -> int:
        """The slices of the whole batch."""

    @property
    def slices(self) -> Sequence[Any]:
        """This worker's. Each has an `index`."""


class Rendezvous:
    """Where the slices of one order wait for the other slices of their step. `_changed` guards all that they share."""

    def __init__(self, net: Network, server: str, order: Order, ops: Collection[str]) -> None:
        self.order = order
        self.ops = ops
        self._net = net
        self._server = server
        self.is_alone = len(order.slices) == order.total
        self._own_server = Collectives(self._answer_here, "slice") if self.is_alone else None
        # The threaded engine runs a graph's branches in any order. A slice that spins would hold up any beside it.
        is_lone_slice = len(order.slices) == 1 and 1 < order.total <= MOST_SLICES
        self.may_use_boards = is_lone_slice and not IS_THREADED and net.is_near(server)
        self.links = [SliceLink(self, each.index) for each in order.slices]
        self._results: list[Future[Any]] = []
        self._changed = threading.Condition()
        self._outbox: list[Callable[[], None]] = []  # Each sends something.
        self._unanswered: dict[int, tuple[int, Future[Any]]] = {}  # By ticket, with the slice.
        self._fetches: set[int] = set()  # Of those tickets, the ones for a table's rows.
        self._answers = dict.fromkeys((each.index for each in order.slices), 0)  # Like the next, by slice.
        self._calls = dict.fromkeys(self._answers, 0.0)  # Into MXNet, that wait for other slices. Infinite when done.
        self._fully_queued: set[int] = set()
        self._is_attended = False  # The worker's thread is in `advance`.
        self._error: BaseException | None = None  # From then on, no sum waits.

    # For the worker's thread.

    def take_over(self, links: Sequence["SliceLink"]) -> None:
        """For a backward pass that is an order of its own. Its layers still use the links of their forward pass."""
        self.links = list(links)
        for link in links:
            link.move_to(self)

    def start(self, threads: Sequence[ThreadPoolExecutor], passes: Sequence[Callable[[], Any]]) -> None:
        self._is_attended = True
        self._results = [thread.submit(self._run, link, run) for thread, link, run in zip(threads, self.links, passes)]

    def advance(self) -> bool:
        """Returns True when the passes are over, and False when they need an answer from a server."""
        with self._changed:
            self._is_attended = True
            while not self._is_over:
                self._changed.wait_for(lambda: self._outbox or self._is_over or self._waits_for_server)
                self._flush()
                if self._waits_for_server:
                    self._is_attended = False
                    return False
            self._flush()
        return True

    def take(self, packet: Packet) -> bool:
        """Takes an Answer or FetchedRows. Returns whether it is time to `advance`."""
        ticket = packet.message.ticket
        with self._changed:
            if ticket not in self._unanswered:
                return self._error is not None
            if error := getattr(packet.message, "error", None):
                self._fail(InputError(f"{error.partition(': ')[2]} Pass Workers(slices=1) to run each batch whole."))
                return True
            member, answer = self._unanswered.pop(ticket)
            answer.set_result(packet)
            if ticket in self._fetches:
                self._fetches.remove(ticket)
                return True
            self._answers[member] += 1
            return not self._unanswered

    @property
    def fetches(self) -> frozenset[int]:
        with self._changed:
            return frozenset(self._fetches)

    def results(self) -> list[Any]:
        if self._error:
            raise self._error
        return [each.result() for each in self._results]

    def abandon(self) -> None:
        """Returns when no pass uses the worker's buffers any more."""
        with self._changed:
            self._fail(InputError("the step was abandoned"))
            self._changed.wait_for(lambda: self._is_over)

    @property
    def _is_over(self) -> bool:
        return min(self._calls.values()) == np.inf

    @property
    def _waits_for_server(self) -> bool:
        waiting = {member for member, _ in self._unanswered.values()}
        is_all = all(member in waiting or calls == np.inf for member, calls in self._calls.items())
        return bool(self._fetches or (waiting and is_all and not self._own_server))

    def _flush(self) -> None:
        with self._changed:
            while self._outbox and not self._error:
                self._outbox.pop(0)()
            self._outbox.clear()

    def _send(self, server: str, message: m.Message, arrays: Sequence[np.ndarray], segments: Sequence[Segment]) -> None:
        if self._own_server and isinstance(message, m.Contribute | m.Stalled):
            self._own_server.handle(Packet("", message, arrays))
        else:
            self._net.send(server, message, arrays, segments)

    def _answer_here(
        self, to: str, message: m.Message, arrays: Sequence[np.ndarray], segments: Sequence[Segment]
    ) -> None:
        self.take(Packet("", message, arrays))

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._fetches.clear()
            while self._unanswered:
                _, (_, answer) = self._unanswered.popitem()
                answer.set_result(None)
            self._changed.notify_all()

    # For the slices' threads, and the threads that MXNet runs CustomOps on.

    def _run(self, link: "SliceLink", run: Callable[[], Any]) -> Any:
        batch_norm_hooks.join(link)
        try:
            return run()
        except BaseException as error:
            self._fail(error)
        finally:
            with self._changed:
                self._calls[link.member] = np.inf
                self._report_stall(link.member)

    def send_later(self, send: Callable[[], None]) -> None:
        """Has the worker's thread call `send`, unless the rendezvous fails first. Sums are wrong from then on."""
        with self._changed:
            self._outbox.append(send)
            self._changed.notify_all()
            if not self._is_attended:
                self._net.wake(self._flush)

    def _post(
        self, server: str, message: m.Message, arrays: Sequence[np.ndarray] = (), segments: Sequence[Segment] = ()
    ) -> None:
        self.send_later(partial(self._send, server, message, arrays, segments))

    def _report_stall(self, member: int) -> None:
        order = self.order
        self._post(self._server, m.Stalled(order.ticket, member, order.total, self._answers[member]))

    def _expect(self, member: int, message: Any) -> "Future[Packet | None]":
        """Its result is the answer to this message, or None once the rendezvous has failed."""
        answer: Future[Packet | None] = Future()
        with self._changed:
            if self._error:
                answer.set_result(None)
                return answer
            self._unanswered[message.ticket] = (member, answer)
            if isinstance(message, m.FetchRows):
                self._fetches.add(message.ticket)
            self._changed.notify_all()
        return answer

    def _request(
        self, member: int, server: str, message: Any, arrays: Sequence[np.ndarray], segments: Sequence[Segment] = ()
    ) -> "Future[Packet | None]":
        with self._changed:
            answer = self._expect(member, message)
            self._post(server, message, arrays, segments)
        return answer

    def fetch(self, member: int, requests: Requests) -> dict[str, Packet | None]:
        answers = {server: self._request(member, server, *request) for server, request in requests.items()}
        return {server: answer.result() for server, answer in answers.items()}

    def contribute(
        self, member: int, title: str, call: m.Collective, arrays: Sequence[np.ndarray], offer: Sequence[Segment] = ()
    ) -> "Future[Packet | None]":
        """To a collective of all the step's slices."""
        members = list(range(self.order.total))
        message = m.Contribute(next(tickets), self.order.ticket, title, title, members, member, call)
        return self._request(member, self._server, message, arrays, offer)

    def call(
        self, member: int, title: str, call: m.Collective, arrays: Sequence[np.ndarray], offer: Sequence[Segment] = ()
    ) -> Packet | None:
        """Contributes, and waits. Returns the answer, or None once the rendezvous has failed."""
        answer = self.contribute(member, title, call, arrays, offer)
        while True:
            used_s = time.process_time()
            with contextlib.suppress(futures.TimeoutError):
                return answer.result(STALL_S)
            # The threaded engine may be computing another branch of the network meanwhile.
            if not IS_THREADED or time.process_time() - used_s < STALL_S / 10:
                with self._changed:
                    for each in () if answer.done() else {member, *self._fully_queued}:
                        self._report_stall(each)

    def await_vectors(self, member: int, boards: Boards) -> list[np.ndarray] | None:
        """Returns None once the rendezvous has failed.

        In a long wait, the worker's thread goes back to its messages, since one may say that a neighbour has failed.
        The answer to a barrier of this slice alone then calls it back.
        """
        deadline = time.perf_counter() + SPIN_S
        while not self._error and time.perf_counter() < deadline:
            if vectors := boards.vectors():
                return vectors
            os.sched_yield()
        title = f"a wait of slice {member}"
        barrier = m.Contribute(next(tickets), self.order.ticket, title, title, [member], member, _BARRIER)
        answer = self._expect(member, barrier)
        while not answer.done() and not boards.vectors():
            time.sleep(_NAP_S)
        self._post(self._server, barrier)
        return boards.vectors() if answer.result() else None

    def note_fully_queued(self, member: int) -> None:
        """The slice now only waits for MXNet's engine, which may make it wait for the other slices too."""
        with self._changed:
            self._fully_queued.add(member)

    @contextlib.contextmanager
    def stepping_aside(self, member: int) -> Iterator[None]:
        """For a call that may wait for other slices. They get NumPy's generator until they have made the same call."""
        with seeding.lent():
            with self._changed:
                self._calls[member] += 1
                self._changed.notify_all()
            try:
                yield
            except BaseException as error:  # A slice that has the generator may be waiting for this one.
                self._fail(error)
                raise
            with self._changed:
                self._changed.wait_for(lambda: min(self._calls.values()) >= self._calls[member])


def _sum_of(vector: np.ndarray, **settings: str) -> m.Collective:
    return m.Collective("allreduce", {"op": "Sum", **settings}, [m.TensorForm("", "float64", vector.shape)])


class _GraphPass:
    """The layers that a slice has queued in one call. Their first sum each way, on a server, hands out the boards."""

    def __init__(self, layers: Sequence[str]) -> None:
        self.has_several_layers = len(layers) > 1
        self.digest = xxhash.xxh32_hexdigest(repr(layers).encode())
        self.boards: dict[Way, Boards | None] = {}  # None if some slice has offered none.


class SliceLink:
    """One slice's way to the others. Its layers meet theirs by the order in which they are queued."""

    def __init__(self, rendezvous: Rendezvous, member: int) -> None:
        self.ops = rendezvous.ops
        self.member = member
        self._rendezvous = rendezvous
        self._layers = itertools.count(1)
        self._weight = 1.0

    def move_to(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous

    def is_synchronising(self) -> bool:
        return True

    def note_several_devices(self) -> None:
        """A worker's copy of a network has one."""

    @contextlib.contextmanager
    def forward(self, layers: Sequence[str]) -> Iterator[list[AddUp]]:
        with self._rendezvous.stepping_aside(self.member):
            graph = _GraphPass(layers)
            yield [partial(self._add_up, graph, next(self._layers), layer) for layer in layers]

    @contextlib.contextmanager
    def backward(self, weight: float) -> Iterator[None]:
        self._weight = weight
        with self._rendezvous.stepping_aside(self.member):
            yield
            self._rendezvous.note_fully_queued(self.member)

    def _add_up(self, graph: _GraphPass, number: int, layer: str, way: Way, vector: np.ndarray) -> np.ndarray:
        """An operator must run to its end, whatever has failed."""
        weight = self._weight if way == "backward" else 1.0
        own = vector * weight
        boards = graph.boards.get(way)
        if boards and boards.has_room(own):
            boards.post(own, number)
            vectors = self._rendezvous.await_vectors(self.member, boards)
            return added(vectors) / weight if vectors else vector
        is_first = way not in graph.boards and graph.has_several_layers and self._rendezvous.may_use_boards
        offer = [Segment.create(BOARD_BYTES)] if is_first else []
        call = _sum_of(vector, **{"the layer": layer, "the digest of the graph's layers": graph.digest})
        answer = self._rendezvous.call(self.member, f"BatchNorm number {number}, {way}", call, [own], offer)
        if answer and offer:
            graph.boards[way] = Boards(offer[0], self.member, answer.segments) if answer.segments else None
        return answer.arrays[0] / weight if answer else vector

    # The rest is for the slice's own thread, between operators.

    def _call(self, title: str, call: m.Collective, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        with seeding.lent():
            answer = self._rendezvous.call(self.member, title, call, arrays)
        if answer is None:
            raise InputError("the step was abandoned")
        return answer.arrays

    def send_later(self, send: Callable[[], None]) -> None:
        self._rendezvous.send_later(send)

    def add_counts(self, counts: np.ndarray) -> np.ndarray:
        return self._call("the count of valid labels", _sum_of(counts), [counts])[0]

    def gather(self, array: np.ndarray) -> Sequence[np.ndarray]:
        """The first slice gets every slice's array, and the others nothing."""
        return self._call("the joining of the outputs", m.Collective("gather", {}, []), [array])

    def scatter(self, arrays: Sequence[np.ndarray]) -> None:
        """For the first slice, which gives an array for each of the others, and does not wait."""
        self._rendezvous.contribute(self.member, *_SCATTER, [np.zeros(0, np.uint8), *arrays])

    def await_scatter(self) -> np.ndarray:
        return self._call(*_SCATTER, ())[0]

    def fetch(self, requests: Requests) -> dict[str, Sequence[np.ndarray]]:
        with seeding.lent():
            answers = self._rendezvous.fetch(self.member, requests)
        if any(each is None for each in answers.values()):
            raise InputError("the step was abandoned")
        return {server: answer.arrays for server, answer in answers.items() if answer}
