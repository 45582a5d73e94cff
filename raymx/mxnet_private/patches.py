"""The registry of all that raymx replaces in MXNet and tqdm. Each patch waits until a run first needs it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_ABSENT = object()


class _Patch(NamedTuple):
    """One replaced attribute, with what it was before."""

    owner: Any  # A module, a class, or MXNet's C library.
    name: str
    before: Any


_patches: list[_Patch] = []
_installed: set[Callable[[], None]] = set()
_lock = threading.RLock()


def replace(owner: Any, name: str, value: Any) -> None:
    with _lock:
        _patches.append(_Patch(owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a function or a method by `hook(plain, ...)`, where `plain` is what it was until now."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(plain, *arguments, **options)

    replace(owner, name, hooked)


def before(owner: Any, name: str, note: Callable[..., Any]) -> None:
    """Calls `note` before each call of a function or a method, with its positional arguments."""

    def hook(plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        note(*arguments)
        return plain(*arguments, **options)

    wrap(owner, name, hook)


def after(owner: type, name: str, note: Callable[[Any], Any]) -> None:
    """Calls `note(self)` after each call of a method that returns nothing."""

    def hook(plain: Callable[..., None], instance: Any, *arguments: Any, **options: Any) -> None:
        plain(instance, *arguments, **options)
        note(instance)

    wrap(owner, name, hook)


def once(install: Callable[[], None]) -> Callable[[], None]:
    """For a function that installs patches: a second call does nothing, unless they have been undone."""

    @functools.wraps(install)
    def install_once() -> None:
        with _lock:
            if install not in _installed:
                install()
                _installed.add(install)

    return install_once


def _undo(patch: _Patch) -> None:
    _patches[:] = [each for each in _patches if each is not patch]
    if patch.before is _ABSENT:
        delattr(patch.owner, patch.name)
    else:
        setattr(patch.owner, patch.name, patch.before)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Like `wrap`, for a while."""
    with _lock:
        wrap(owner, name, hook)
        patch = _patches[-1]
    try:
        yield
    finally:
        with _lock:
            _undo(patch)


def undo_all() -> None:
    with _lock:
        while _patches:
            _undo(_patches[-1])
        _installed.clear()


def names() -> set[str]:
    """Of what is replaced now, such as "Trainer.step"."""
    return {f"{getattr(each.owner, '__name__', 'libmxnet')}.{each.name}" for each in _patches}
