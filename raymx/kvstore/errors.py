"""What a store raises. A server's error arrives as "Kind: text", which is also the form that MXNet's engine carries."""

from collections.abc import Iterable
from concurrent.futures import Future

import mxnet as mx

from raymx.errors import DeadNodeError, RaymxError
from raymx.wire.packet import Packet


class StoreError(mx.MXNetError, RaymxError):
    """A bad call to a store, or ranks that disagree."""


def error_of(text: str) -> Exception:
    kind, _, message = text.partition(": ")
    return DeadNodeError(message) if kind == "DeadNodeError" else StoreError(message)


mx.error.register("DeadNodeError", error_of)


mx.error.register("StoreError", error_of)


def answers(calls: Iterable["Future[Packet]"]) -> list[Packet]:
    """Makes all the calls, and then waits for them."""
    packets = [call.result() for call in list(calls)]
    for packet in packets:
        if error := getattr(packet.message, "error", ""):
            raise error_of(error)
    return packets
