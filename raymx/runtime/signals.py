"""Ctrl-C, SIGTERM and SIGHUP end a run with a checkpoint of its last committed step. A second one ends it at once."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_READ_GRACE_S = 1.0
_users_handlers: dict[int, Any] = {}  # Those that a running fit has replaced.
_forking = threading.local()


class _ReadGivenUp(BaseException):
    """Raised into the user's iterator. It is no Exception, so that the iterator does not swallow it."""


class Interrupts:
    """Notes Ctrl-C, SIGTERM and SIGHUP, so that a run can end between two steps."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.is_hard = False
        self._is_reading = False
        self._is_own_signal = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Python gives signals to the main thread only, so on any other this does nothing."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
        before = {number: each for number, each in handlers.items() if each not in (signal.SIG_IGN, None)}
        outermost = before.keys() - _users_handlers.keys()  # A callback may run another Trainer's fit.
        _users_handlers.update({number: before[number] for number in outermost})
        try:
            for number in before:
                signal.signal(number, self._receive)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            for number in outermost:
                _users_handlers.pop(number, None)

    def _receive(self, number: int, frame: Any) -> None:
        if self._is_own_signal:
            self._is_own_signal = False
            if self._is_reading:
                raise _ReadGivenUp
            return
        if number == signal.SIGHUP:
            _leave_dead_terminal()
            if self.received:  # The shell and the kernel each send one.
                return
        self.is_hard = self.received is not None
        self.received = number
        if self.is_hard:
            self.raise_received()
        if self._is_reading:
            timer = threading.Timer(_READ_GRACE_S, self._give_up_reading, [number])
            timer.daemon = True
            timer.start()

    def _give_up_reading(self, number: int) -> None:
        if self._is_reading:
            self._is_own_signal = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def until_received(self, items: Iterator[T]) -> Iterator[T]:
        """Ends early at a signal, which may also have killed the processes that a DataLoader is waiting for."""
        while True:
            try:
                self._is_reading = True
                if self.received:
                    return
                item = next(items)
            except (StopIteration, _ReadGivenUp):
                return
            except Exception:
                if self.received:
                    return
                raise
            finally:
                self._is_reading = False
            yield item

    def raise_received(self) -> None:
        if self.received:
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)


def _leave_dead_terminal() -> None:
    """A print to it would raise, before the checkpoint is written."""
    for fd in (1, 2):
        try:
            os.write(fd, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def _block_for_fork() -> None:
    """Python forgets a signal that reaches a child before its hooks have run, so the kernel holds it until then."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_users_handlers))


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    """With fit's handlers, a child such as a DataLoader's worker would survive `terminate()`."""
    while _users_handlers:
        signal.signal(*_users_handlers.popitem())
    _unblock()


os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_restore_in_child)
