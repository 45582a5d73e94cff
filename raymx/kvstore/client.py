"""A rank's end of the wire. Another thread than the script's runs `handle`, since that may be blocked in MXNet."""

import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from raymx import protocol as m
from raymx.wire.codec import WireCodec
from raymx.wire.packet import Network, Packet

Request = Callable[[int], m.Request | m.Snap]  # Makes the message from its ticket.
_BLOCKING_CALLS = {"wait_to_read", "asnumpy", "waitall", "save", "wait", "__getstate__"}


class Group(Protocol):
    """What the Client needs of a RankGroup."""

    spec: m.GroupSpec
    codec: WireCodec
    queued_rounds: int
    rounds: int

    @property
    def is_waiting(self) -> bool: ...

    def take(self, packet: Packet) -> None: ...

    def check_round(self) -> None: ...

    def wait(self) -> None: ...


class Client:
    """A rank's requests to the launcher and the servers, and their answers."""

    def __init__(self, net: Network) -> None:
        """Call it on the script's thread."""
        self.net = net
        self.begun: Future[m.Begin] = Future()
        self.failure = ""  # Once set, it is the answer to everything.
        self.whole_stores: dict[int, m.KeepWhole] = {}  # Those whose optimizer needs whole tensors.
        self.whole_tables: dict[int, m.KeepWhole] = {}  # Of those, the ones that need whole tables too.
        self.stopped: dict[int, m.Stopped] = {}  # By rank.
        self.groups: dict[int, Group] = {}
        self.stores: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # RayStores, by number.
        self.store_count = 0
        self.clock = 0  # Counts what this rank has done together with all the others.
        self.set_clocks: dict[str, int] = {}  # And with some of them.
        self.is_sharing = False  # It adds up arrays with other ranks, without a store.
        self.shares_steps = False  # All ranks train one model, through a synchronous store or Horovod.
        self.lingers = True  # The barrier before exit.
        self._tickets = itertools.count()
        self._own_stores = itertools.count(-1, -1)
        self._open: dict[int, tuple[m.Message, Callable[[Packet], None]]] = {}
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self._has_launcher = True
        self._answers = 0
        self._script_thread = threading.get_ident()
        self._clocks = (time.monotonic(), time.process_time())
        net.receive_into(self._receive_buffers)

    def ask(
        self, to: str, request: Request, receiver: Callable[[Packet], None], arrays: Sequence[np.ndarray] = ()
    ) -> None:
        """From any thread. `receiver` gets the answer on the listening one."""

        def send() -> None:
            ticket = next(self._tickets)
            message = request(ticket)
            self._open[ticket] = (message, receiver)
            if self._is_doomed(message):
                self.fail(self.failure)
            else:
                self.net.send(to, message, arrays)

        self.net.wake(send)

    def call(self, to: str, request: Request, arrays: Sequence[np.ndarray] = ()) -> "Future[Packet]":
        answer: Future[Packet] = Future()
        self.ask(to, request, answer.set_result, arrays)
        return answer

    def tell(self, to: str, message: m.Message, arrays: Sequence[np.ndarray] = ()) -> None:
        self.net.wake(lambda: self.net.send(to, message, arrays))

    def on(self, kind: type, handler: Callable[[Any], None]) -> None:
        """`handler` gets each message of this kind, on the listening thread."""
        self._handlers[kind] = handler

    def tick(self, ranks: tuple[int, ...] | None = None) -> None:
        """Counts something that these ranks do together. By default, all."""
        if ranks is None or len(ranks) == self.begun.result().size:
            self.clock += 1
        else:  # A new dict, since marks and the listening thread keep the old one.
            name = m.set_name(ranks)
            self.set_clocks = self.set_clocks | {name: self.set_clocks.get(name, 0) + 1}

    def set_counts(self, clock: int, set_clocks: dict[str, int], stores: int) -> None:
        self.clock = clock
        self.set_clocks = set_clocks
        self.store_count = stores

    def note_sharing(self, *, of_steps: bool = False) -> None:
        self.is_sharing = True
        self.shares_steps |= of_steps

    def new_own_store_number(self) -> int:
        """For a store that raymx makes for itself. Every rank must ask in the same order."""
        return next(self._own_stores)

    def add_store(self, store: Any, number: int | None = None) -> int:
        """Returns its number, which is the same on every rank."""
        if number is None:
            number = self.store_count
            self.store_count += 1
        self.stores[number] = store
        return number

    def barrier(self, arrays: Sequence[np.ndarray] = ()) -> "Future[Packet]":
        """Is answered when all ranks are there. The others get rank 0's arrays."""
        self.tick()
        begin = self.begun.result()
        call = m.Collective("barrier", {}, [])

        def request(ticket: int) -> m.Contribute:
            return m.Contribute(ticket, 0, "barrier", "a barrier", list(range(begin.size)), begin.rank, call)

        return self.call(begin.servers[0].name, request, arrays)

    def add_group(self, group: Group) -> None:
        self.groups = self.groups | {group.spec.number: group}  # A new dict, since other threads iterate over it.

    def keep_whole(self, store: int, *, tables_too: bool) -> None:
        rounds = {number: group.queued_rounds for number, group in self.groups.items()}
        self.tell(m.COORDINATOR, self._note_whole(m.KeepWhole(store, rounds, tables_too)))

    def _note_whole(self, message: m.KeepWhole) -> m.KeepWhole:
        """Returns the first that has said as much."""
        first = self.whole_stores.setdefault(message.store, message)
        return self.whole_tables.setdefault(message.store, message) if message.tables_too else first

    def set_barrier_before_exit(self, lingers: bool) -> None:
        self.lingers = lingers

    def _receive_buffers(self, message: m.Message) -> list[np.ndarray]:
        return self.groups[message.group].codec.receive_buffers(message) if isinstance(message, m.Update) else []

    def handle(self, packet: Packet) -> None:
        match message := packet.message:
            case m.Weights() | m.Update():
                self._answers += 1
                self.groups[message.group].take(packet)
            case m.Answer() | m.Snapped() if message.ticket in self._open:
                self._answers += 1
                self._open.pop(message.ticket)[1](packet)
            case m.Begin():
                for server in message.servers:
                    self.net.introduce(server)
                self.begun.set_result(message)
            case m.KeepWhole():
                self._note_whole(message)
            case m.Stopped():
                self.stopped[message.rank] = message
                for group in self.groups.values():
                    group.check_round()
                if not message.has_exited:  # It may yet go on, so this says nothing of later rounds.
                    del self.stopped[message.rank]
            case m.Died():
                self.fail(message.text)
            case m.Closed() if packet.sender != m.COORDINATOR:
                # The launcher names the dead, or starts a resumable script again without raising in it.
                self.net.send(m.COORDINATOR, m.Unreachable(0, packet.sender))
            case m.Closed():
                self._has_launcher = False
                self.fail(f"DeadNodeError: the link to {packet.sender} is gone: {message.reason}")
            case _ if handler := self._handlers.get(type(message)):
                handler(message)

    def _is_doomed(self, request: m.Message) -> bool:
        """After a failure, the launcher can still count the dead, and hear how we ended."""
        return bool(self.failure) and not (self._has_launcher and isinstance(request, m.CountDead | m.Done | m.Files))

    def fail(self, text: str) -> None:
        """Ends every wait with this error, which begins with the name of its class."""
        self.failure = self.failure or text
        for group in self.groups.values():
            group.check_round()
        for ticket in [ticket for ticket, (request, _) in self._open.items() if self._is_doomed(request)]:
            self._open.pop(ticket)[1](Packet("", m.Answer(ticket, self.failure)))

    def rounds(self) -> dict[int, int]:
        return {number: group.rounds for number, group in self.groups.items()}

    def status(self) -> m.RankStatus:
        """The script waits for the others if it has asked them something, is in a blocking call, and uses no CPU."""
        before = self._clocks
        self._clocks = (time.monotonic(), time.process_time())
        is_idle = self._clocks[1] - before[1] < 0.1 * (self._clocks[0] - before[0])
        frame = sys._current_frames().get(self._script_thread)
        is_blocked = frame is not None and frame.f_code.co_name in _BLOCKING_CALLS
        has_asked = bool(self._open) or any(group.is_waiting for group in self.groups.values())
        waits = has_asked and is_blocked and is_idle and not self.net.is_sending
        return m.RankStatus(self._answers, waits, self.rounds())
