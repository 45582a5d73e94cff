"""One connection: frames go out from and come in to the arrays themselves, without blocking.

A frame is a 4-byte length, a msgpack header (message, dtype and shape of each array, number of descriptors, whether
the arrays are in the last of those), then the arrays' bytes. Descriptors ride on the frame's first byte.
"""

import array as stdlib_array
import contextlib
import math
import os
import re
import socket
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, Union

import msgspec
import numpy as np

from raymx.protocol import Message
from raymx.wire.packet import Packet, ReceiveBuffer
from raymx.wire.segment import Segment, raw_bytes

MOST_HEADER_BYTES = 1 << 26
MOST_ARRAY_BYTES = 1 << 36
_LENGTH = struct.Struct("<I")
_CRASH = b"Fatal Python error: "  # How faulthandler begins. As a length, it would be far past the limit.
_READ_BYTES = 1 << 15
_WAKING_BYTES = 1 << 19
_RECORD_BYTES = 1 << 15  # More than the part of a record that TLS may have read already.
_MOST_BUFFERS = 512
_TCP_INFO = struct.Struct("=2xB117xQ16xI80xI")  # Of Linux's tcp_info: retransmits, bytes_acked, notsent_bytes, snd_wnd.
_OPEN_WINDOW_BYTES = 1 << 15
_FD_SPACE = socket.CMSG_SPACE(253 * 4)


class BrokenLink(OSError):
    """The other end has closed the connection, or has sent something unreadable."""


def _kinds(base: type[Message]) -> Iterator[type[Message]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds(kind)


def _as_python(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


_encode = msgspec.msgpack.Encoder(enc_hook=_as_python).encode


def _bare_frame(message: Message) -> bytes:
    header = _encode((message, (), 0, False))
    return _LENGTH.pack(len(header)) + header


def as_received(message: Message) -> Message:
    """The message as the other end of a link would get it."""
    return _decode(bytearray(_encode((message, (), 0, False))))[0]


def _decode(header: bytearray) -> Any:
    try:
        return _decoder().decode(header)
    except msgspec.ValidationError:
        _decoder.cache_clear()  # A module that was imported since may have added kinds of message.
        return _decoder().decode(header)


@cache
def _decoder() -> msgspec.msgpack.Decoder[Any]:
    messages: Any = Union[tuple(_kinds(Message))]  # noqa: UP007
    return msgspec.msgpack.Decoder(tuple[messages, list[tuple[str, tuple[int, ...]]], int, bool])


def _advance(views: deque[memoryview], nbytes: int) -> None:
    while nbytes:
        if nbytes < len(views[0]):
            views[0] = views[0][nbytes:]
            return
        nbytes -= len(views.popleft())


class Link:
    """One connection, with the packets that wait to go out on it."""

    def __init__(self, sock: socket.socket | None, name: str, *, side: bool = False) -> None:
        self.sock = sock  # None while it is being dialled; frames queue up meanwhile.
        self.name = name
        self.side = side
        self.outbox: deque[tuple[deque[memoryview], Sequence[Segment]]] = deque()
        self._held = b""  # Frames that go with the next one.
        self._inbox = bytearray()
        self._fds: deque[int] = deque()
        self._arriving: Packet | None = None
        self._unfilled: deque[memoryview] = deque()
        self._in_place = False
        self._wakes_at = 1
        self.heard_at = 0.0  # On its network's clock of time spent listening.
        self.lone_checks = 0  # Of a side link: since it was last heard, the checks at which its main link had been.
        self._stuck_at: tuple[int, float] | None = None  # The bytes acknowledged, and since when.

    def connect(self, sock: socket.socket, now: float) -> None:
        self.sock = sock
        self.note_heard(now)

    def note_heard(self, now: float) -> None:
        self.heard_at = now
        self.lone_checks = 0

    def note_lone_check(self) -> None:
        self.lone_checks += 1

    def queue(
        self, message: Message, arrays: Sequence[np.ndarray], segments: Sequence[Segment], *, packed: bool = False
    ) -> None:
        """With `packed`, the last segment holds the arrays."""
        self.release()
        header = _encode((message, [(array.dtype.str, array.shape) for array in arrays], len(segments), packed))
        views = deque([memoryview(_LENGTH.pack(len(header)) + header)])
        if not packed:
            views.extend(raw_bytes(array) for array in arrays if array.size)
        self.outbox.append((views, segments))

    def hold(self, message: Message) -> None:
        self._held += _bare_frame(message)

    def release(self) -> bool:
        """Queues what is held. Returns whether there was any."""
        held = self._held
        self._held = b""
        if held:
            self.outbox.append((deque([memoryview(held)]), ()))
        return bool(held)

    def send_bare(self, message: Message) -> bool:
        """The short way for a message without arrays. Returns whether it has gone; if not, it is queued."""
        frame = self._held + _bare_frame(message)
        self._held = b""
        sent = 0
        if self.sock and not self.outbox:
            try:  # noqa: SIM105
                sent = self.sock.send(frame, socket.MSG_NOSIGNAL)
            except OSError:  # `flush` will meet the same.
                pass
        if sent < len(frame):
            self.outbox.append((deque([memoryview(frame)[sent:]]), ()))
        return sent == len(frame)

    def flush(self) -> None:
        """Send what the socket takes now."""
        while self.outbox and self.sock:
            views, segments = self.outbox[0]
            fds = stdlib_array.array("i", [segment.fd for segment in segments]) if segments else None
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else []
            try:
                _advance(views, self.sock.sendmsg(islice(views, _MOST_BUFFERS), rights, socket.MSG_NOSIGNAL))
            except BlockingIOError:
                return
            if views:
                self.outbox[0] = (views, ())
            else:
                self.outbox.popleft()

    def receive(self, packets: list[Packet], receive_buffer: ReceiveBuffer | None) -> None:
        """Append the packets that are whole. Raises OSError once the link is closed or speaks nonsense."""
        self._receive_some(packets, receive_buffer)
        while self.has_pending:
            self._receive_some(packets, receive_buffer)
        if self._unfilled or self._wakes_at > 1:
            self._wake_less()

    @property
    def _is_encrypted(self) -> bool:
        return self.sock is not None and type(self.sock) is not socket.socket

    @property
    def has_pending(self) -> bool:
        return self._is_encrypted and self.sock.has_pending  # type: ignore[union-attr]

    def _receive_some(self, packets: list[Packet], receive_buffer: ReceiveBuffer | None) -> None:
        assert self.sock
        try:
            if not self._unfilled:
                self._read()
                self._parse(packets, receive_buffer)
            while self._unfilled:
                nbytes = self.sock.recvmsg_into(list(islice(self._unfilled, _MOST_BUFFERS)))[0]
                if not nbytes:
                    raise BrokenLink("its connection closed")
                _advance(self._unfilled, nbytes)
            if self._arriving:
                self._parse(packets, receive_buffer)
        except BlockingIOError:
            pass
        except (msgspec.DecodeError, TypeError, ValueError, IndexError, MemoryError) as error:
            raise BrokenLink(f"it sent a malformed frame ({error})") from error

    def _wake_less(self) -> None:
        """Amid a large array, sleep until much of it is there: each waking takes a core from a pass."""
        assert self.sock
        owed = sum(map(len, islice(self._unfilled, _MOST_BUFFERS))) - _RECORD_BYTES * self._is_encrypted
        wanted = max(1, min(_WAKING_BYTES, owed))
        if wanted != self._wakes_at and not self.side and self.sock.family != socket.AF_UNIX:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)
            self._wakes_at = wanted

    def _read(self) -> None:
        assert self.sock
        data, rights, _, _ = self.sock.recvmsg(_READ_BYTES, _FD_SPACE, socket.MSG_CMSG_CLOEXEC)
        for _, _, fds in rights:
            self._fds.extend(stdlib_array.array("i", fds))
        if not data:
            raise BrokenLink("its connection closed")
        self._inbox += data

    def _parse(self, packets: list[Packet], receive_buffer: ReceiveBuffer | None) -> None:
        inbox = self._inbox
        while not self._unfilled:
            if self._arriving:
                packets.append(self._arriving)
                self._arriving = None
            if (size := len(inbox)) < _LENGTH.size:
                return
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if end > MOST_HEADER_BYTES and not inbox.startswith(_CRASH[: _LENGTH.size]):
                raise BrokenLink(f"it announced a header of {end} bytes")
            if size < end:
                return
            message, forms, fds, packed = _decode(inbox[_LENGTH.size : end])
            if forms or fds:
                self._begin(receive_buffer, message, forms, fds, packed)
            else:
                packets.append(Packet(self.name, message))
            while self._unfilled and end < len(inbox):
                nbytes = min(len(self._unfilled[0]), len(inbox) - end)
                self._unfilled[0][:nbytes] = inbox[end : end + nbytes]
                _advance(self._unfilled, nbytes)
                end += nbytes
            del inbox[:end]

    def _begin(
        self, receive_buffer: ReceiveBuffer | None, message: Message, forms: list[Any], fds: int, packed: bool
    ) -> None:
        segments = [Segment(self._fds.popleft(), writable=False) for _ in range(fds)]
        arrays: list[np.ndarray] = []
        if packed:
            arrays = segments.pop().arrays(forms)
        elif forms:
            if sum(math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in forms) > MOST_ARRAY_BYTES:
                raise BrokenLink(f"it announced more than {MOST_ARRAY_BYTES} bytes of arrays")
            arrays = list(receive_buffer(message)) if receive_buffer else []
            self._in_place = bool(arrays)
            if any((array.dtype.str, array.shape) != form for array, form in zip(arrays, forms)):
                raise BrokenLink("it sent arrays of the wrong shape")
            arrays += [np.empty(shape, dtype) for dtype, shape in forms[len(arrays) :]]
            self._unfilled.extend(raw_bytes(array) for array in arrays if array.size)
        self._arriving = Packet(self.name, message, arrays, segments)

    def last_words(self) -> str | None:
        """What faulthandler wrote here as the other end crashed: the signal, and the innermost Python frame."""
        with contextlib.suppress(OSError):
            while self.sock and len(self._inbox) < 4 * _READ_BYTES:
                self._read()
        written = self.sock.last_bytes() if self._is_encrypted else self._inbox  # type: ignore[union-attr]
        crash = re.search(_CRASH + rb"(.*)\n(?s:.*?Current thread.*?\n +File ([^\n]*))?", written)
        return crash and f"it crashed: {crash[1].decode()}" + (
            f", at {crash[2].decode(errors='replace')}" if crash[2] else ""
        )

    def stuck_s(self, now: float) -> float:
        """For how long the kernel has tried in vain to send the same data.

        TCP_USER_TIMEOUT would also end a link whose other end is merely too busy to read.
        """
        if not self.sock or self.sock.family == socket.AF_UNIX:
            return 0.0
        info = self.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, acknowledged, unsent, window = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        is_dropped_here = unsent and window >= _OPEN_WINDOW_BYTES  # As by this host's firewall.
        if not (retransmits or is_dropped_here):
            self._stuck_at = None
        elif not self._stuck_at or self._stuck_at[0] != acknowledged:
            self._stuck_at = (acknowledged, now)
        return now - self._stuck_at[1] if self._stuck_at else 0.0

    def reset_on_close(self) -> None:
        """An orderly close would queue behind the data that do not get through."""
        assert self.sock
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def abandon_receive(self) -> None:
        if self._in_place:
            self._unfilled = deque(np.empty(len(view), np.uint8).data for view in self._unfilled)

    def close(self) -> None:
        if self.sock:
            self.sock.close()
        self.sock = None
        self.outbox.clear()
        while self._fds:
            os.close(self._fds.popleft())
