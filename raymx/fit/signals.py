"""Ctrl-C and SIGTERM end a run at the next step boundary. A second one ends it at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self.is_hard = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Python gives signals to the main thread only, so on any other this does nothing."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [
            each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) not in (signal.SIG_IGN, None)
        ]
        before = {number: signal.signal(number, self._receive) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        self.is_hard, self.received = self.received is not None, number
        if self.is_hard:
            self.raise_received()

    def raise_received(self) -> None:
        if self.received:
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)
