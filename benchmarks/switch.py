"""A switch that holds each frame back: `python switch.py MS HOST...`, in the test hosts' shell.

It stands in for `tc netem`, which not every kernel has. Frames keep their offloads, so most have 64 KiB.
"""

import contextlib
import select
import socket
import sys
import time
from collections import deque

_ALL_PROTOCOLS = 3
_SOL_PACKET = 263
_PACKET_VNET_HDR = 15
_SO_SNDBUFFORCE = 32
_SO_RCVBUFFORCE = 33
_DESTINATION = 10  # After the header of the offloads. A host's hardware address ends in its number.


def open_port(host: int) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    for option in (_SO_SNDBUFFORCE, _SO_RCVBUFFORCE):
        port.setsockopt(socket.SOL_SOCKET, option, 64 << 20)
    port.bind((f"v{host}", _ALL_PROTOCOLS))
    return port


def main(delay_s: float, hosts: list[int]) -> None:
    ports = {host: open_port(host) for host in hosts}
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        timeout_s = max(0, held[0][0] - time.monotonic()) if held else None
        for source in select.select(list(ports.values()), [], [], timeout_s)[0]:
            with contextlib.suppress(BlockingIOError):
                while frame := source.recv(1 << 17, socket.MSG_DONTWAIT):
                    held.append((time.monotonic() + delay_s, source, frame))
        while held and held[0][0] <= time.monotonic():
            _, source, frame = held.popleft()
            is_for_all = frame[_DESTINATION] & 1
            for port in ports.values() if is_for_all else [ports[frame[_DESTINATION + 5]]]:
                if port is not source:
                    port.send(frame)


if __name__ == "__main__":
    main(float(sys.argv[1]) / 1000, list(map(int, sys.argv[2:])))
