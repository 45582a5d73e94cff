"""Opening connections. Both ends prove that they know the run's token before a byte is believed.

Handshakes run in threads of their own, so a caller that stays silent delays nobody.
"""

import contextlib
import errno
import secrets
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

from raymx.errors import ClusterError
from raymx.protocol import Peer

HANDSHAKE_S = 10.0
MOST_STRANGERS = 128
_MOST_BYTES = 256
_LENGTH = struct.Struct("<H")
_REFUSALS = (OSError, EOFError, AuthenticationError, AssertionError, ValueError)


class _Handshake:
    """What the standard library's HMAC handshake needs of a connection."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock

    def send_bytes(self, data: bytes) -> None:
        self._sock.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def recv_bytes(self, most: int = _MOST_BYTES) -> bytes:
        (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
        if length > min(most, _MOST_BYTES):
            raise AuthenticationError("too long for a handshake")
        return self._exactly(length)

    def _exactly(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (more := self._sock.recv(length - len(data))):
                raise EOFError("closed during the handshake")
            data += more
        return data


def _encrypted(sock: socket.socket, token: bytes, *, is_server: bool) -> Any:
    """A run on one node never imports this."""
    from raymx.wire.tls import TlsSocket

    return TlsSocket(sock, token, is_server=is_server)


def dial(
    peer: Peer, caller: Peer, token: bytes, timeout_s: float, *, side: bool = False, encrypt: bool = False
) -> socket.socket:
    """A blocking connection to `peer`. Raises OSError if there is none to be had."""
    near = peer.node_id == caller.node_id
    sock = socket.socket(socket.AF_UNIX) if near else socket.create_connection((peer.host, peer.port), timeout_s)
    try:
        sock.settimeout(timeout_s)
        if near:
            sock.connect(peer.local)
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock = _encrypted(sock, token, is_server=False) if encrypt else sock
        handshake: Any = _Handshake(sock)
        answer_challenge(handshake, token)
        deliver_challenge(handshake, token)
        handshake.send_bytes(f"{caller.name} {peer.name} {side:d}".encode())
    except _REFUSALS as error:
        sock.close()
        raise ConnectionError(f"cannot reach {peer.name} at {peer.host}:{peer.port}: {error}") from error
    sock.settimeout(None)
    return sock


def _listen(host: str, ports: tuple[int, int] | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(ports[0], ports[1] + 1) if ports else [0]:
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ClusterError(f"cannot listen on {host}:{port}: {error}") from error
    raise ClusterError(f"every port of ports={ports} is taken on {host}. Each server and the driver need one.")


class Listener:
    """Listens on the node's own address and on a Unix socket, and passes on those who know the token."""

    def __init__(
        self,
        peer: Peer,
        token: bytes,
        ports: tuple[int, int] | None,
        admit: Callable[[socket.socket, str, bool], None],
        *,
        encrypt: bool = False,
    ) -> None:
        self._encrypt = encrypt
        self._token = token
        self._admit = admit
        local = f"\0raymx-{secrets.token_hex(8)}"
        self._listeners = [_listen(peer.host, ports), socket.create_server(local, family=socket.AF_UNIX, backlog=1024)]
        self.peer = Peer(peer.name, peer.node_id, peer.host, self._listeners[0].getsockname()[1], local)
        self._strangers: dict[socket.socket, None] = {}  # Oldest first.
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._accept, name="raymx-listener", daemon=True)
        self._shut = False
        self._thread.start()

    def _accept(self) -> None:
        with selectors.PollSelector() as selector:
            for listener in self._listeners:
                selector.register(listener, selectors.EVENT_READ, listener)
            while not self._shut:
                for key, _ in selector.select():
                    try:
                        self._meet(key.data.accept()[0])
                    except (OSError, RuntimeError):  # Out of descriptors or threads, perhaps only for now.
                        time.sleep(0.01)

    def _meet(self, sock: socket.socket) -> None:
        with self._lock:
            if len(self._strangers) >= MOST_STRANGERS:  # A crowd of silent callers must not keep a member out.
                self._dismiss(next(iter(self._strangers)))
            self._strangers[sock] = None
        threading.Thread(target=self._challenge, args=(sock,), name="raymx-handshake", daemon=True).start()

    def _dismiss(self, sock: socket.socket) -> None:
        del self._strangers[sock]
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    def _challenge(self, sock: socket.socket) -> None:
        callee = None
        opened = sock
        with contextlib.suppress(*_REFUSALS):
            sock.settimeout(HANDSHAKE_S)
            if sock.family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                opened = _encrypted(sock, self._token, is_server=True) if self._encrypt else sock
            handshake: Any = _Handshake(opened)
            deliver_challenge(handshake, self._token)
            answer_challenge(handshake, self._token)
            caller, callee, side = handshake.recv_bytes().decode().split()
        with self._lock:
            self._strangers.pop(sock, None)
            if callee == self.peer.name and not self._shut:  # The port may have passed from a dead member to us.
                self._admit(opened, caller, side == "1")
            else:
                sock.close()

    def close(self) -> None:
        with self._lock:
            self._shut = True
            for sock in list(self._strangers):
                self._dismiss(sock)
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        self._thread.join(1)
        self.forget()

    def forget(self) -> None:
        """Close this process's descriptors only, as a forked child must."""
        for listener in self._listeners:
            listener.close()
