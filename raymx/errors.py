"""What raymx raises and warns of. Each error is its message alone, so it pickles."""

import difflib
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class RaymxError(Exception):
    """The base of every raymx error."""


class InputError(RaymxError, ValueError):
    """Bad settings, data or model."""


class ClusterError(RaymxError):
    """The cluster has no room for the run, or fails too often."""


class DeadNodeError(RaymxError):
    """A rank or a server of a script with its own loop is gone."""


class CheckpointError(RaymxError):
    """A checkpoint cannot be written, read or resumed."""


class WorkerError(RaymxError):
    """Your code raised on a worker or a server. The message holds its traceback."""


class RaymxWarning(UserWarning):
    """The base of every raymx warning. Each is also a log line and a `Notice` event."""


class InexactResumeWarning(RaymxWarning):
    """A script cannot go on from some place in its loops, so a failure takes it further back."""


class CheckpointWarning(RaymxWarning):
    """A damaged checkpoint was passed over, or a script has no loop to save."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a name that was not found to the names there are."""
    names = [str(each) for each in known]
    if close := difflib.get_close_matches(str(name), names, n=3):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"The choices are: {listing(names)}." if names else "There is none to choose from."


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def gist(error: BaseException) -> str:
    """An exception's message on one line, without the C++ stack that MXNet adds."""
    lines = [line.strip() for line in str(error).split("Stack trace:")[0].splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith(("Traceback (most", "File ")))
    return re.sub(r"\[\d\d:\d\d:\d\d\] \S+:\d+: |MXNetError: ", "", text) or type(error).__name__


def cause_in(error: BaseException) -> str:
    """The line that names the cause, of an error that may hold a member's traceback."""
    lines = re.findall(r"(?m)^[\w.]*(?:Error|Exception): (?!Traceback).*", str(error))
    return (lines[-1] if lines else str(error).strip().splitlines()[-1])[:200]


def cause_of(error: BaseException) -> str:
    """For the event of a run that this error has ended."""
    return f"{type(error).__name__}: {cause_in(error)}" if str(error).strip() else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module}, which comes with raymx's {extra!r} extra: run pip install '.[{extra}]' in a checkout"
        ) from error
