"""TLS 1.3 under a link between nodes. Both ends show a certificate that follows from the run's token.

Whoever has the token can issue one that the others trust, and nobody else.
"""

import datetime
import hashlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_AUTHORITY = "raymx authority"
_PEM = serialization.Encoding.PEM
_CHUNK_BYTES = 1 << 18  # Encrypted and sent, or received, at a time.
_TAIL_BYTES = 1 << 16


class Credentials(NamedTuple):
    """A node's certificate, its key and its authority's certificate, each in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _unsigned(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    """It is valid whatever a node's clock says. It ends with the token."""
    builder = x509.CertificateBuilder(
        issuer_name=_name(_AUTHORITY),
        subject_name=_name(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 1, 1),
    )
    return builder.add_extension(x509.BasicConstraints(ca=subject == _AUTHORITY, path_length=None), critical=True)


def issue(token: bytes, addresses: Sequence[str] = ()) -> Credentials:
    """For a new key, on a node with these IP addresses."""
    secret = hashlib.sha256(b"raymx authority " + token).digest()[:31]  # Below the order of the curve.
    authority_key = ec.derive_private_key(1 + int.from_bytes(secret, "big"), ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    names = [x509.DNSName("localhost"), *(x509.IPAddress(ipaddress.ip_address(each)) for each in addresses)]
    own = _unsigned("raymx node", key).add_extension(x509.SubjectAlternativeName(names), critical=False)
    return Credentials(
        _unsigned(_AUTHORITY, authority_key).sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        own.sign(authority_key, hashes.SHA256()).public_bytes(_PEM),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


@lru_cache(maxsize=4)
def _context(token: bytes, is_server: bool) -> ssl.SSLContext:
    credentials = issue(token)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0
    context.load_verify_locations(cadata=credentials.authority.decode())
    with open(os.memfd_create("raymx-key"), "wb", buffering=0) as file:  # `ssl` reads a key only from a path.
        file.write(credentials.certificate + credentials.key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class TlsSocket:
    """A socket under TLS.

    Has those of a socket's methods that a link uses. Bytes count as sent when the kernel has all their records.

    So a caller that meets BlockingIOError must begin its next call with the same bytes.
    """

    def __init__(self, sock: socket.socket, token: bytes, *, is_server: bool) -> None:
        """Does the handshake, on a blocking socket."""
        self.plain = sock
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = _context(token, is_server).wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._unsent = memoryview(b"")
        self._unsent_stands_for = 0  # So many of the caller's bytes.
        self._received = [b"", b""]  # The last two chunks.
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                sock.sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
                if not self._receive():
                    raise EOFError("closed during the handshake") from None
        sock.sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("send", "recv")):
            raise AttributeError(name)
        return getattr(self.plain, name)

    def sendmsg(self, views: Iterable[Any], rights: Any = (), flags: int = 0) -> int:
        if not self._unsent:
            self._encrypt(views)
        while self._unsent:
            self._unsent = self._unsent[self.plain.send(self._unsent, flags) :]
        return self._unsent_stands_for

    def _encrypt(self, views: Iterable[Any]) -> None:
        taken = 0
        for view in views:
            rest = memoryview(view)[: _CHUNK_BYTES - taken]
            taken += len(rest)
            while rest:
                rest = rest[self._tls.write(rest) :]
            if taken == _CHUNK_BYTES:
                break
        self._unsent = memoryview(self._outgoing.read())
        self._unsent_stands_for = taken

    def send(self, data: bytes, flags: int = 0) -> int:
        return self.sendmsg([data], (), flags)

    def sendall(self, data: bytes, flags: int = 0) -> None:
        while data:
            data = data[self.send(data, flags) :]

    @property
    def has_pending(self) -> bool:
        """Whether bytes have left the kernel, and have not been read. No poll shows them."""
        return bool(self._incoming.pending or self._tls.pending())

    def _receive(self) -> bool:
        chunk = self.plain.recv(_CHUNK_BYTES)
        self._incoming.write(chunk)
        if chunk:
            self._received = [self._received[1], chunk]
        return bool(chunk)

    def recvmsg_into(self, views: Sequence[Any]) -> tuple[int]:
        done = 0
        for view in views:
            while view:
                try:
                    count: Any = self._tls.read(len(view), view)
                except ssl.SSLWantReadError:
                    count = None
                if count:
                    done += count
                    view = view[count:]
                elif done or count == 0 or not self._receive():
                    return (done,)
        return (done,)

    def recv(self, most: int) -> bytes:
        buffer = memoryview(bytearray(most))
        return bytes(buffer[: self.recvmsg_into([buffer])[0]])

    def recvmsg(self, most: int, *rest: Any) -> tuple[bytes, list[Any], int, None]:
        return self.recv(most), [], 0, None

    def last_bytes(self) -> bytes:
        """As they came, with what is still waiting. A process that crashes writes its stack past TLS."""
        tail = b"".join(self._received)[-_TAIL_BYTES:]
        try:
            return tail + self.plain.recv(_TAIL_BYTES)
        except OSError:
            return tail
