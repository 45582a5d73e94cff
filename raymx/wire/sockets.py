"""The Network of a real process: Unix sockets within a node, TCP between nodes."""

import contextlib
import faulthandler
import os
import queue
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from raymx.protocol import COORDINATOR, Closed, Heartbeat, Message, Peer, Snapped
from raymx.wire.link import Link
from raymx.wire.listener import HANDSHAKE_S, Listener, dial
from raymx.wire.packet import Packet, ReceiveBuffer
from raymx.wire.segment import Segment, SegmentPool

_BUFFER_BYTES = 4 << 20
_CHECK_S = 1.0
_open_networks: "weakref.WeakSet[SocketNetwork]" = weakref.WeakSet()


@dataclass(frozen=True)
class WireSettings:
    """What all of a run's connections share."""

    token: bytes = field(repr=False)
    timeout_s: float
    ports: tuple[int, int] | None = None
    encrypt: bool = True


class SocketNetwork:
    """A process's connections to the other members.

    One thread at a time may use it; only `wake` and `hand_over` are for any thread.
    """

    def __init__(self, peer: Peer, settings: WireSettings, *, listen: bool) -> None:
        self.listened_s = 0.0
        self._receive_buffer: ReceiveBuffer | None = None
        self._settings = settings
        self._peers: dict[str, Peer] = {}
        self._routes: dict[str, Link] = {}  # Two members may dial each other at once; each sends on one link only.
        self._links: dict[int, Link] = {}
        self._blocked: set[Link] = set()
        self._holding: list[Link] = []
        self._packets: list[Packet] = []
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._epoll = select.epoll()
        self._epoll.register(self._bell, select.EPOLLIN)
        self._side: HeartbeatChannel | None = None
        self._checked_at = (time.monotonic(), 0.0)  # On both clocks.
        self._listener = None
        if listen:
            self._listener = Listener(peer, settings.token, settings.ports, self._admit, encrypt=settings.encrypt)
        self.peer = self._listener.peer if self._listener else peer
        _open_networks.add(self)

    def join(self, coordinator: Peer, beat: Callable[[], Message | None]) -> None:
        """Connect to the coordinator, and keep sending it `beat()`, unless None, whatever the role is busy with."""
        self.introduce(coordinator)
        patience_s = max(self._settings.timeout_s, HANDSHAKE_S)
        self._adopt(Link(None, COORDINATOR), self._connect(coordinator, patience_s))
        sock = self._connect(coordinator, patience_s, side=True)
        faulthandler.enable(sock.fileno())  # So that the coordinator can say how we crashed.
        self._side = HeartbeatChannel(sock, beat, min(0.5, self._settings.timeout_s / 5))

    def receive_into(self, buffers: ReceiveBuffer) -> None:
        self._receive_buffer = buffers

    def introduce(self, peer: Peer) -> None:
        self._peers[peer.name] = peer

    def is_near(self, name: str) -> bool:
        if name in self._peers:
            return self._peers[name].node_id == self.peer.node_id
        sock = self._routes[name].sock if name in self._routes else None
        return sock is not None and sock.family == socket.AF_UNIX

    def send(
        self, to: str, message: Message, arrays: Sequence[np.ndarray] = (), segments: Sequence[Segment] = ()
    ) -> None:
        link = self._routes.get(to)
        if link is None:
            if to not in self._peers:
                return  # Its link has closed, and our owner has been told.
            link = Link(None, to)
            self._routes[to] = link
            threading.Thread(target=self._dial, args=(link, self._peers[to]), daemon=True).start()
        if arrays or segments:
            link.queue(message, arrays, segments)
        elif link.send_bare(message):
            return
        self._flush(link)

    def send_with_next(self, to: str, message: Message) -> None:
        if link := self._routes.get(to):
            link.hold(message)
            self._holding.append(link)
        else:
            self.send(to, message)

    def send_snapshot(self, message: Message, arrays: Sequence[np.ndarray]) -> None:
        assert self._side
        self._side.send(message, arrays)

    def wake(self, errand: Callable[[], None]) -> None:
        """Have the polling thread run `errand`."""
        self._errands.put(errand)
        with contextlib.suppress(OSError):
            self._bell_push.send(b"!")

    def poll(self, timeout_s: float) -> list[Packet]:
        began = time.monotonic()
        timeout_s = min(timeout_s, _CHECK_S)
        while self._holding:
            if (holder := self._holding.pop()).release():
                self._flush(holder)
        for fd, events in self._epoll.poll(0 if self._packets else timeout_s):
            if link := self._links.get(fd):
                if events & select.EPOLLOUT:
                    self._flush(link)
                if events & ~select.EPOLLOUT and link.sock:
                    self._receive(link)
            elif fd == self._bell.fileno():
                self._bell.recv(4096)
        while not self._errands.empty():
            self._errands.get()()
        if began - self._checked_at[0] >= _CHECK_S:
            self._check_links(began)
        # The cap keeps a suspended process from finding, when it wakes, that everyone else has been silent.
        self.listened_s += min(time.monotonic() - began, timeout_s + 0.05)
        packets = self._packets
        self._packets = []
        return packets

    def next_packet(self) -> Packet:
        """In place of `poll`, for a member that uses `wait_for`, which must see all that has yet to be handled."""
        while not self._packets:
            self._packets = self.poll(_CHECK_S)
        return self._packets.pop(0)

    def wait_for(self, is_wanted: Callable[[Packet], bool], ends_wait: Callable[[Packet], bool]) -> Packet | None:
        others = []
        while not is_wanted(packet := self.next_packet()):
            others.append(packet)
            if ends_wait(packet):
                break
        self._packets[:0] = others
        return packet if is_wanted(packet) else None

    def _check_links(self, now: float) -> None:
        """Breaks the links that work in part, which heartbeats alone do not show."""
        limit_s = self._settings.timeout_s
        since = self._checked_at[1]
        self._checked_at = (now, self.listened_s)
        heard = {(link.name, link.side) for link in self._links.values() if link.heard_at >= since}
        for link in list(self._links.values()):
            if link.side and (link.name, True) not in heard and (link.name, False) in heard:
                link.note_lone_check()
            if link.lone_checks > max(3, limit_s / _CHECK_S):
                reason = f"its messages arrive, but for timeout_s={limit_s:g} no heartbeat or snapshot has"
                self._break(link, reason, is_path_faulty=True)
            elif link.stuck_s(now) > limit_s + 3 * _CHECK_S * (link.name == COORDINATOR):  # It can name the cause.
                is_beating = (link.name, True) in heard
                reason = f"what is sent to it has not arrived for timeout_s={limit_s:g}"
                reason += ", though its heartbeats do. The network may drop large packets: check the MTU" * is_beating
                link.reset_on_close()
                self._break(link, reason, is_path_faulty=is_beating)

    @property
    def is_sending(self) -> bool:
        return bool(self._blocked)

    def abandon_receives(self) -> None:
        for link in self._links.values():
            link.abandon_receive()

    def drop(self, names: Collection[str]) -> None:
        for name in names:
            self._peers.pop(name, None)
        for link in {*self._links.values(), *self._routes.values()}:
            if link.name in names:
                self._remove(link)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        if self._side:
            self._side.close()
        self._forget()

    def _admit(self, sock: socket.socket, name: str, side: bool) -> None:
        self.wake(lambda: self._adopt(Link(None, name, side=side), sock))

    def _connect(self, peer: Peer, timeout_s: float, *, side: bool = False) -> socket.socket:
        return dial(peer, self.peer, self._settings.token, timeout_s, side=side, encrypt=self._settings.encrypt)

    def _dial(self, link: Link, peer: Peer) -> None:
        try:
            sock = self._connect(peer, self._settings.timeout_s)
        except OSError as error:
            reason = str(error)
            self.wake(lambda: self._break(link, reason) if self._routes.get(link.name) is link else None)
        else:
            self.wake(lambda: self._adopt(link, sock) if self._routes.get(link.name) is link else sock.close())

    def _adopt(self, link: Link, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._tune(sock, link.name)
        link.connect(sock, self.listened_s)
        self._links[sock.fileno()] = link
        if not link.side:
            self._routes.setdefault(link.name, link)
        self._epoll.register(sock, select.EPOLLIN)
        self._flush(link)
        if link.has_pending:  # It came with the end of the handshake.
            self._receive(link)

    def _tune(self, sock: socket.socket, name: str) -> None:
        if sock.family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        elif COORDINATOR not in (name, self.peer.name):
            # Heartbeats watch only the way to the coordinator. Between members, the kernel notices a cut link.
            timeout_s = max(1, round(self._settings.timeout_s))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, min(timeout_s, 3600))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            # BBR sizes its window for an empty link, and stalls when its ACKs queue behind data going the other way.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
            if name.startswith("server"):  # A worker may rightly be too busy to read.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * min(timeout_s + 1, 1 << 20))

    def _flush(self, link: Link) -> None:
        try:
            link.flush()
        except OSError as error:
            self._break(link, error.strerror or str(error))
        if link.sock and bool(link.outbox) != (link in self._blocked):
            self._blocked ^= {link}
            self._epoll.modify(link.sock, select.EPOLLIN | (select.EPOLLOUT if link.outbox else 0))

    def _receive(self, link: Link) -> None:
        before = len(self._packets)
        link.note_heard(self.listened_s)
        try:
            link.receive(self._packets, self._receive_buffer)
        except OSError as error:
            self._break(link, error.strerror or str(error))
        if (
            link.side and link.sock and len(self._packets) == before
        ):  # Heartbeats queue behind a snapshot; its bytes stand in.
            self._packets.append(Packet(link.name, Heartbeat()))

    def _break(self, link: Link, reason: str, *, is_path_faulty: bool = False) -> None:
        """The end of either link to a member is the end of that member."""
        side = next((each for each in self._links.values() if each.side and each.name == link.name), None)
        if side and side is not link:
            with contextlib.suppress(OSError):  # Its last snapshot may be there, whole.
                side.receive(self._packets, self._receive_buffer)
        crash = side and side.last_words()
        self._remove(link)
        self._packets.append(Packet(link.name, Closed(crash or reason, is_path_faulty)))

    def _remove(self, link: Link) -> None:
        if self._routes.get(link.name) is link:
            del self._routes[link.name]
        self._blocked.discard(link)
        if link.sock:
            del self._links[link.sock.fileno()]
            self._epoll.unregister(link.sock)
        link.close()

    def _forget(self) -> None:
        """Close this process's descriptors. A forked child that kept them would hide its parent's death."""
        _open_networks.discard(self)
        for link in self._links.values():
            link.close()
        self._links.clear()
        self._routes.clear()
        for holder in (self._listener, self._side):
            if holder:
                holder.forget()
        for handle in (self._epoll, self._bell, self._bell_push):
            handle.close()


class HeartbeatChannel:
    """A second connection to the coordinator, with a thread of its own, for heartbeats and snapshots."""

    def __init__(self, sock: socket.socket, beat: Callable[[], Message | None], interval_s: float) -> None:
        self._link = Link(sock, COORDINATOR, side=True)
        self._near = sock.family == socket.AF_UNIX
        self._pool = SegmentPool()
        self._queue: queue.SimpleQueue[tuple[Message, Sequence[np.ndarray], list[Segment]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(beat, interval_s), name="raymx-side", daemon=True)
        self._thread.start()

    def send(self, message: Message, arrays: Sequence[np.ndarray]) -> None:
        if self._near and arrays:
            holding = self._pool.holding if isinstance(message, Snapped) else Segment.holding  # Its size recurs.
            self._queue.put((message, arrays, [holding(arrays)]))
        else:
            self._queue.put((message, [array.copy() for array in arrays], []))

    def _run(self, beat: Callable[[], Message | None], interval_s: float) -> None:
        try:
            while self._send_next(beat, interval_s):
                pass
        except Exception:  # The coordinator must not go on waiting for heartbeats and snapshots.
            with contextlib.suppress(OSError, AttributeError):
                self._link.sock.shutdown(socket.SHUT_RDWR)  # type: ignore[union-attr]

    def _send_next(self, beat: Callable[[], Message | None], interval_s: float) -> bool:
        try:
            item = self._queue.get(timeout=interval_s)
        except queue.Empty:
            if (message := beat()) is None:
                return True
            item = (message, (), [])
        if item:
            self._link.queue(*item, packed=bool(item[2]))
            self._link.flush()
        return item is not None

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(1)

    def forget(self) -> None:
        faulthandler.disable()
        self._link.close()


def _forget_all() -> None:
    for network in list(_open_networks):
        network._forget()


os.register_at_fork(after_in_child=_forget_all)
