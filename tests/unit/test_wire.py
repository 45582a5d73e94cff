"""Real sockets on loopback: a Unix one within a node, and TCP between nodes."""

import contextlib
import os
import socket
import struct
import threading
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from raymx import ClusterError
from raymx import protocol as m
from raymx.wire import listener
from raymx.wire.compression import Half, TwoBit
from raymx.wire.segment import Segment, SegmentPool
from raymx.wire.sockets import SocketNetwork, WireSettings
from tests.support import eventually

SETTINGS = WireSettings(b"the run's token", timeout_s=5)
gradients = arrays.arrays(
    np.float32, st.integers(0, 70), elements=st.floats(-(2.0**40), 2.0**40, width=32, allow_subnormal=False)
)


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:

        def make(name, node="a", settings=SETTINGS):
            return stack.enter_context(
                contextlib.closing(SocketNetwork(m.Peer(name, node, "127.0.0.1"), settings, listen=True))
            )

        yield make


def received(receiver, count, *others):
    packets = []

    def pump():
        for other in others:
            other.poll(0)
        packets.extend(receiver.poll(0.01))
        return len(packets) >= count

    eventually(lambda: any(pump() for _ in range(50)))
    return packets


@pytest.mark.parametrize("node", ["a", "b"])
def test_messages_and_arrays_arrive_whole_and_in_order(network, node):
    server = network("server-0")
    worker = network("worker-0", node)
    worker.introduce(server.peer)
    random = np.random.RandomState(0)
    sent = [[random.rand(size, 3).astype(dtype) for dtype in ("f4", "f8", "i8")] for size in (0, 1, 900_000, 5, 4000)]
    sent.append([np.full(1, at) for at in range(2000)])
    for number, payload in enumerate(sent):
        worker.send("server-0", m.Snap(number), payload)
    for number, (packet, payload) in enumerate(zip(received(server, len(sent), worker), sent, strict=True)):
        assert (packet.sender, packet.message) == ("worker-0", m.Snap(number))
        assert [(each.dtype, each.shape, each.tobytes()) for each in packet.arrays] == [
            (each.dtype, each.shape, each.tobytes()) for each in payload
        ]
    assert server.is_near("worker-0") == worker.is_near("server-0") == (node == "a")


@pytest.mark.parametrize("payload", [None, [], [np.ones(3)]], ids=["a poll", "a message", "a message with arrays"])
def test_a_message_that_waits_for_the_next_keeps_its_place(network, payload):
    server = network("server-0")
    worker = network("worker-0", "b")
    worker.introduce(server.peer)
    worker.send("server-0", m.Snap(0))
    received(server, 1, worker)
    worker.send_with_next("server-0", m.Snap(1))
    worker.send_with_next("server-0", m.Snap(2))
    assert not server.poll(0.05)
    if payload is None:
        worker.poll(0)
    else:
        worker.send("server-0", m.Snap(3), payload)
    tickets = [1, 2] if payload is None else [1, 2, 3]
    assert [packet.message.ticket for packet in received(server, len(tickets))] == tickets


def test_a_segment_is_shared_and_only_its_maker_can_write(network):
    server = network("server-0")
    worker = network("worker-0")
    segment = Segment.create(100)
    worker.introduce(server.peer)
    worker.send("server-0", m.Snap(0), segments=[segment])
    (seen,) = received(server, 1, worker)[0].segments
    segment.bytes[7] = 42
    assert seen.bytes[7] == 42 and not seen.bytes.flags.writeable


def test_an_abandoned_landing_writes_no_more(network):
    server = network("server-0")
    other = network("server-1", "b")
    target = np.zeros(40_000_000, np.uint8)
    server.receive_into(lambda message: [target])
    other.introduce(server.peer)
    other.send("server-0", m.Snap(0), [np.ones_like(target)])
    eventually(lambda: (other.poll(0), server.poll(0), target[0])[2])
    server.abandon_receives()
    landed = np.count_nonzero(target)
    received(server, 1, other)
    assert np.count_nonzero(target) == landed < len(target)


def test_strangers_are_dropped_and_keep_no_member_out(network, monkeypatch):
    monkeypatch.setattr(listener, "HANDSHAKE_S", 1.0)
    server = network("server-0")
    worker = network("worker-0", "b")
    address = (server.peer.host, server.peer.port)
    silent = [socket.create_connection(address) for _ in range(listener.MOST_STRANGERS + 20)]
    noisy = [socket.create_connection(address) for _ in range(3)]
    for sock, garbage in zip(noisy, (os.urandom(4096), b"\xff" * 8, b"GET / HTTP/1.0\r\n\r\n")):
        sock.sendall(garbage)
    with pytest.raises(ConnectionError):
        listener.dial(server.peer, worker.peer, b"another token", 5, encrypt=True)
    worker.introduce(server.peer)
    worker.send("server-0", m.Snap(1))
    assert [packet.message for packet in received(server, 1, worker)] == [m.Snap(1)]
    for sock in silent + noisy:
        with sock, contextlib.suppress(ConnectionResetError):
            sock.settimeout(20)
            heard = b"".join(iter(lambda sock=sock: sock.recv(4096), b""))
            assert SETTINGS.token not in heard
    assert server.poll(0) == [] and "the run's token" not in repr(SETTINGS)


@pytest.mark.parametrize("frame", [struct.pack("<I", 2**32 - 1), struct.pack("<I", 3) + b"abc"])
def test_even_a_member_is_cut_off_for_a_malformed_frame(network, frame):
    server = network("server-0")
    with contextlib.closing(
        listener.dial(server.peer, m.Peer("worker-0", "b"), SETTINGS.token, 5, encrypt=True)
    ) as sock:
        sock.sendall(frame)
        assert isinstance(received(server, 1)[0].message, m.Closed)


@pytest.mark.parametrize("encrypt", [True, False])
def test_arrays_between_nodes_are_legible_only_without_tls(network, encrypt):
    """A relay of our own stands between the two, as a tap would."""

    def pass_on(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                tapped.extend(data)
                target.sendall(data)

    def relay():
        near = tap.accept()[0]
        far = socket.create_connection((server.peer.host, server.peer.port))
        threading.Thread(target=pass_on, args=(far, near), daemon=True).start()
        pass_on(near, far)

    settings = WireSettings(b"token", 5, encrypt=encrypt)
    server = network("server-0", settings=settings)
    tapped = bytearray()
    values = np.random.RandomState(0).rand(300_000)
    with socket.create_server(("127.0.0.1", 0)) as tap:
        threading.Thread(target=relay, daemon=True).start()
        worker = network("worker-0", "b", settings=settings)
        worker.introduce(msgspec.structs.replace(server.peer, port=tap.getsockname()[1]))
        worker.send("server-0", m.Snap(1), [values])
        assert (received(server, 1, worker)[0].arrays[0] == values).all()
    assert len(tapped) > values.nbytes and (values[1000:1004].tobytes() in tapped) != encrypt


def test_listeners_keep_to_their_address_and_port_range(network):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = WireSettings(b"token", 5, (port, port))
    assert network("server-0", settings=settings).peer.port == port
    assert {each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port} == {"127.0.0.1"}
    with pytest.raises(ClusterError, match="every port of"):
        network("server-1", settings=settings)


def test_a_forked_child_does_not_hide_its_parents_death(network):
    server = network("server-0")
    worker = network("worker-0")
    worker.introduce(server.peer)
    worker.send("server-0", m.Snap(0))
    received(server, 1, worker)
    hold, release = os.pipe()
    if not (child := os.fork()):
        os.read(hold, 1)
        os._exit(0)
    try:
        worker.close()
        assert isinstance(received(server, 1)[0].message, m.Closed)
    finally:
        os.write(release, b"!")
        os.waitpid(child, 0)


def closings(coordinator, member, between=lambda: None):
    """Waits until the coordinator hears that a link has closed."""

    def poll():
        between()
        member.poll(0)
        return [packet.message for packet in coordinator.poll(0.05) if isinstance(packet.message, m.Closed)]

    return eventually(poll)


@pytest.fixture
def no_crash_handler(monkeypatch):
    """`join` would take faulthandler away from pytest."""
    monkeypatch.setattr("raymx.wire.sockets.faulthandler", mock.Mock())


@pytest.mark.usefixtures("no_crash_handler")
def test_an_exception_on_the_heartbeat_thread_ends_the_member(network):
    coordinator = network(m.COORDINATOR)
    server = network("server-0", "b")
    server.join(coordinator.peer, lambda: 1 / 0)
    assert closings(coordinator, server) == [m.Closed("its connection closed")]


@pytest.mark.usefixtures("no_crash_handler")
def test_a_member_whose_messages_arrive_but_no_snapshots_is_cut_off(network):
    settings = WireSettings(b"token", timeout_s=1)
    coordinator = network(m.COORDINATOR, settings=settings)
    server = network("server-0", "b", settings)
    released = threading.Event()
    server.join(coordinator.peer, lambda: released.wait() and m.Heartbeat())
    (closed,) = closings(coordinator, server, lambda: server.send(m.COORDINATOR, m.Serving(1)))
    released.set()
    assert closed.is_path_faulty and "no heartbeat or snapshot" in closed.reason


def memory_files():
    """Of this process's segments, each one's inode."""
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:raymx" in line}


@pytest.mark.usefixtures("no_crash_handler")
@pytest.mark.parametrize("kept", [1, 2, 6])
def test_a_snapshots_memory_is_filled_again_only_when_nobody_reads_it(network, kept):
    coordinator = network(m.COORDINATOR)
    server = network("server-0")
    server.join(coordinator.peer, lambda: None)
    before = memory_files()
    seen = set()
    held = {}
    for ticket in range(6):
        server.send_snapshot(
            m.Snapped(ticket, m.Holdings([], {}, [])), [np.full(3, ticket, "f2"), np.full((2, 5000), ticket)]
        )
        held[ticket] = received(coordinator, 1, server)[0].arrays[1][1, 7:]  # A view keeps it, too.
        seen |= memory_files() - before
        assert all((view == number).all() for number, view in held.items())
        held.pop(ticket - kept, None)
    assert len(seen) == 2 if kept == 1 else len(seen) > 2


def test_a_pool_fills_no_segment_of_another_size_and_keeps_no_large_one(monkeypatch):
    monkeypatch.setattr("raymx.wire.segment.MOST_POOLED_BYTES", 8000)
    before = memory_files()
    pool = SegmentPool()
    pool.holding([np.ones(1001)])
    assert memory_files() <= before
    for size in (0, 10, 1000, 10, 0, 1000):
        sent = np.arange(size) + size
        assert pool.holding([sent]).arrays([(sent.dtype.str, sent.shape)])[0].tolist() == sent.tolist()


def round_trip(codec, values):
    out = np.empty_like(values)
    encoded = codec.encode(values)
    codec.decode(encoded, out)
    return out, encoded[0].nbytes


@given(gradients)
def test_half_precision_halves_the_bytes_and_never_overflows(values):
    out, nbytes = round_trip(Half(), values)
    np.testing.assert_allclose(out, values, rtol=2**-11, atol=max(1e-37, np.abs(values).max(initial=0) * 2**-38))
    assert nbytes == values.nbytes / 2


@given(gradients)
def test_two_bits_lose_nothing_to_the_residual_and_take_a_sixteenth(values):
    codec = TwoBit(0.5)
    sent = values.copy()
    residual = np.zeros_like(values)
    codec.quantize(sent, residual)
    out, nbytes = round_trip(codec, sent)
    assert out.tolist() == (np.sign(values) * 0.5 * (np.abs(values) >= 0.5)).tolist()
    assert residual.tolist() == (values - out).tolist() and nbytes == -(-len(values) // 4)


@pytest.mark.parametrize("codec", [Half(), TwoBit(0.5)])
def test_compression_hides_no_infinity(codec):
    values = np.array([1, np.inf, np.nan], np.float32)
    residual = np.zeros(3, np.float32)
    if codec.quantizes:
        codec.quantize(values, residual)
    assert np.isfinite(round_trip(codec, values)[0]).tolist() == [True, False, False] and np.isfinite(residual).all()
