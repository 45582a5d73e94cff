"""A rank's side of agreeing on a snapshot and handing it over. It imports no MXNet, so it listens from the start."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raymx import protocol as m
from raymx.kvstore.client import Client

_PROMISE_S = 0.5  # The launcher checks that the ranks' offers fit, so a broken promise only wastes one.
_LONGEST_HALT_S = 20.0


class Saved(NamedTuple):
    """A mark, with the bytes that it names."""

    mark: m.Mark
    blobs: dict[str, np.ndarray]  # Emptied once the launcher or the servers have them.


class SnapshotSender:
    """Agrees with the launcher on when to take a snapshot, and sends it."""

    def __init__(self, client: Client) -> None:
        self.adopted: list[m.Mark] = []  # This rank's marks in the snapshot that the launcher holds.
        self.is_in_loop = False
        self._client = client
        self._prepare: Callable[[], None] = lambda: None
        self._ticket = 0  # Of the last AskClock.
        self._request: m.TakeSnapshot | None = None
        self._offered: tuple[int, list[Saved]] = (0, [])
        self._is_decided = threading.Event()
        self._is_decided.set()
        self._may_go_on = threading.Event()
        client.on(m.AskClock, self._on_ask)
        client.on(m.TakeSnapshot, self._on_take)
        client.on(m.Blobs, self._on_blobs)

    def before_each_offer(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare

    def set_in_loop(self, is_in_loop: bool) -> None:
        self.is_in_loop = is_in_loop

    def resume_from(self, marks: list[m.Mark]) -> None:
        self.adopted = marks

    def due_request(self, site: str) -> m.TakeSnapshot | None:
        """Between two iterations: the request that is to be met here, if there is one."""
        if not self._is_decided.is_set() and not self._is_decided.wait(_PROMISE_S):
            self._is_decided.set()
        request = self._request
        if not request or self._client.clock < request.clock or site in request.avoids:
            return None
        own = self._client.set_clocks
        return request if all(own.get(name, 0) >= clock for name, clock in request.set_clocks.items()) else None

    def offer(self, request: m.TakeSnapshot, saved: Sequence[Saved], began: float) -> None:
        self._prepare()
        seconds = time.monotonic() - began

        def send() -> None:
            self._offered = (request.ticket, list(saved))
            self._client.net.send(m.COORDINATOR, m.Offer(request.ticket, [each.mark for each in saved], seconds))

        if self._request is request:
            self._request = None
            self._may_go_on.clear()
            self._client.net.wake(send)

    def decline(self, request: m.TakeSnapshot, site: str) -> None:
        if self._request is request:
            self._request = None
            self._client.tell(m.COORDINATOR, m.Decline(request.ticket, site))

    def halt(self) -> None:
        """Until the launcher ends this process, or asks for another snapshot."""
        self._may_go_on.wait(_LONGEST_HALT_S)

    # The rest runs on the listening thread.

    def _on_ask(self, message: m.AskClock) -> None:
        if message.ticket != self._ticket:
            self._begin_request(message)
        client = self._client
        client.net.send(m.COORDINATOR, m.Clock(message.ticket, client.clock, client.set_clocks, self.is_in_loop))

    def _begin_request(self, message: m.AskClock) -> None:
        self._ticket = message.ticket
        ticket, saved = self._offered
        if ticket == message.adopted and saved:
            self.adopted = [each.mark for each in saved]
            for each in saved:
                each.blobs.clear()
        self._offered = (0, [])
        self._request = None
        self._is_decided.clear()
        self._may_go_on.set()

    def _on_take(self, message: m.TakeSnapshot) -> None:
        self._request = message
        self._is_decided.set()

    def _on_blobs(self, message: m.Blobs) -> None:
        ticket, saved = self._offered
        if ticket == message.ticket:
            blobs = {name: blob for each in saved for name, blob in each.blobs.items()}
            arrays = [blobs[name] for name in message.names]
            for keeper in message.keepers:
                self._client.net.send(
                    keeper, m.KeepBlobs([m.blob_name(ticket, name) for name in message.names]), arrays
                )
            if not message.keepers:
                self._client.net.send_snapshot(message, arrays)
