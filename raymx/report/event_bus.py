"""Everyone who hears a Trainer's events: the log, the journal and the user's callbacks."""

import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from raymx import errors, events
from raymx.checkpoint import redaction

logger = logging.getLogger("raymx")
_WARNINGS = (events.MemberLost, events.Waiting, events.StepSkipped, events.CheckpointFailed)
_DETAILS = (events.CheckpointSaved, events.FitEnded, events.Profiled)


class _Fallback(logging.Handler):
    """Prints the lines of a script that has not set up logging. It looks up stderr each time: rich replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            print(f"raymx: {record.getMessage()}", file=sys.stderr, flush=True)


logger.addHandler(_Fallback(logging.INFO))


class EventBus:
    """Passes each event to the log, the journal and the callbacks."""

    def __init__(self, *, verbose: bool, around_callbacks: Callable[[], AbstractContextManager[None]]) -> None:
        self._around_callbacks = around_callbacks
        self._listeners: list[Callable[[events.Event], Any]] = []
        self.events: list[events.Event] = []  # All but the steps, whose number has no bound.
        self.wants_stop = False
        self.stop_cause = ""
        self.callbacks_s = 0.0  # The time that they have taken, in all.
        self.calls = 0  # Counts the times that callbacks have run.
        self._notices: list[str] = []
        self._verbose = verbose
        self._is_training = False
        if verbose and logger.level == logging.NOTSET:
            logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))

    def begin_fit(self) -> None:
        self.events = []
        self.wants_stop = False
        self.stop_cause = ""

    def stop(self, cause: str = "stop() was called") -> None:
        self.wants_stop = True
        self.stop_cause = self.stop_cause or cause

    @contextlib.contextmanager
    def listening(self, callbacks: Iterable[Callable[[events.Event], Any]]) -> Iterator[None]:
        """These, and any listeners that are added meanwhile, hear the events within."""
        self._listeners = list(callbacks)
        try:
            yield
        finally:
            self._listeners = []

    def add_listener(self, listener: Callable[[events.Event], Any], *, is_first: bool = False) -> None:
        self._listeners.insert(0 if is_first else len(self._listeners), listener)

    def note(self, text: str) -> None:
        """For code that callbacks must not interrupt. The Notice comes before the next event."""
        self._notices.append(text)

    def emit(self, event: events.Event) -> None:
        while self._notices and not isinstance(event, events.Notice):
            self.emit(events.Notice(step=event.step, text=self._notices.pop(0)))
        if not isinstance(event, events.StepDone):
            if isinstance(event, events.FitStarted | events.FitEnded):
                self._is_training = isinstance(event, events.FitStarted)
            if not isinstance(event, events.Profiled):
                self.events.append(event)
            logger.log(self._level(event), "%s", redaction.redacted(str(event)))
        self.call(self._listeners, event)
        if isinstance(event, events.Notice) and event.warning:
            warnings.warn(event.text, getattr(errors, event.warning), stacklevel=1)

    def _level(self, event: events.Event) -> int:
        if isinstance(event, events.Notice) and event.warning:  # `ray submit` turns Python's warnings off.
            return logging.WARNING
        is_founder = isinstance(event, events.MemberJoined) and not self._is_training  # FitStarted counts them.
        if not self._verbose or is_founder or isinstance(event, _DETAILS):
            return logging.DEBUG
        return logging.WARNING if isinstance(event, _WARNINGS) else logging.INFO

    def call(self, callbacks: Iterable[Callable[..., Any]], *arguments: Any) -> None:
        """One that returns False stops training; the others are still called."""
        self.calls += 1
        began = time.perf_counter()
        with self._around_callbacks():
            for callback in callbacks:
                answer = callback(*arguments)
                if answer is False or answer is np.False_:
                    self.stop(_why_it_stops(callback))
        self.callbacks_s += time.perf_counter() - began


def _why_it_stops(callback: Callable[..., Any]) -> str:
    cause = getattr(callback, "stop_cause", None)
    name = getattr(callback, "__name__", type(callback).__name__)
    return cause if isinstance(cause, str) else f"the callback {name} returned False"
