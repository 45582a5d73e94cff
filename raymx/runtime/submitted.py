"""A submitted run, as its driver sees it: what it has been told, and the status that it keeps reporting.

In a process that `raymx submit` has not started, all of this does nothing.
"""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client
from typing import Any, NamedTuple

from raymx.runtime.membership import Membership
from raymx.settings import Workers, with_count

Count = int | tuple[int, int]
Call = Callable[..., Any]  # Takes the name of a request, and its arguments.
REPORT_S = 0.25


class Superseded(Exception):
    """Raised in a driver whose run a later one has taken over."""


@dataclasses.dataclass(frozen=True)
class Link:
    """The socket of the process that hosts the driver."""

    address: str
    key: bytes = dataclasses.field(repr=False)

    def __call__(self, *request: Any) -> Any:
        with Client(self.address, "AF_UNIX", self.key) as connection:
            connection.send(request)
            answer = connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer


@dataclasses.dataclass(frozen=True)
class Orders:
    """What one start of the driver is told."""

    name: str
    attempt: int  # From 0.
    seed: int
    folder: str  # On this node, for the checkpoints of stages that name no folder.
    stages: dict[int, int | None]  # By number, those that have begun, with the step of those that have ended.
    count: Count | None = None  # The workers that `raymx resize` has asked for.
    earlier_drivers: tuple[tuple[str, int], ...] = ()  # The host name and pid of each.
    kill_at: tuple[int, int] | None = None  # For `raymx check`: a stage, and a step in it.
    results: str = ""  # Likewise, a folder for the digests of the script's variables.

    @property
    def actor_prefix(self) -> str:
        """How the names of this driver's servers begin."""
        return f"{self.name}/{self.attempt}/"


class _Followed(NamedTuple):
    """The fit or the launch under way."""

    membership: Membership
    step: Callable[[], int] | None
    on_resize: Callable[[Workers], None] | None  # None if its number of workers is fixed.
    lists_workers: bool


class Submitted:
    """This process's part in a submitted run."""

    def __init__(self, call: Call, orders: Orders, *, has_stages: bool) -> None:
        """Only the driver's own process `has_stages`."""
        self.call = call
        self.orders = orders
        self.count = orders.count
        self.followed: _Followed | None = None
        self.stages = 0  # So far in this process.
        self.may_begin_stage = has_stages  # And not while one is under way.

    def report_for_ever(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # The host is gone, and ends this process.
            while True:
                self.report()
                time.sleep(REPORT_S)

    def report(self) -> None:
        followed = self.followed
        count = self.call("report", os.getpid(), _status_of(followed) if followed else {})
        if count != self.count:
            self.count = count
            if followed and followed.on_resize:
                followed.membership.resize_soon(with_count(followed.membership.settings, count), followed.on_resize)


def _status_of(followed: _Followed) -> dict[str, Any]:
    membership = followed.membership
    status: dict[str, Any] = {"state": membership.state, "detail": membership.shortfall}
    if followed.step:
        status["step"] = followed.step()
    if followed.lists_workers:
        workers = membership.workers
        status["workers"] = [{"name": each.name, **each.described} for each in workers]
        status["demand"] = membership.settings.demand
        status["is_resizable"] = followed.on_resize is not None
    return status


_current: Submitted | None = None


def become(run: Submitted | None) -> None:
    global _current
    _current = run


def begin(link: Link, orders: Orders, *, has_stages: bool = False) -> None:
    run = Submitted(link, orders, has_stages=has_stages)
    become(run)
    threading.Thread(target=run.report_for_ever, name="raymx-status", daemon=True).start()


os.register_at_fork(after_in_child=lambda: become(None))


def current() -> Submitted | None:
    return _current


def for_another_process() -> tuple[Link, Orders] | None:
    """The arguments of `begin`, for a one-device script's own process."""
    if not _current or not isinstance(_current.call, Link):
        return None
    return _current.call, dataclasses.replace(_current.orders, count=_current.count)


def is_restart() -> bool:
    """After a restart, a run goes on with the workers that there are."""
    return bool(_current and _current.orders.attempt)


def resized(workers: Workers) -> Workers:
    """With the count that `raymx resize` has asked for, if it has."""
    return with_count(workers, _current.count) if _current and _current.count else workers


@contextlib.contextmanager
def following(
    membership: Membership,
    step: Callable[[], int] | None,
    on_resize: Callable[[Workers], None] | None,
    *,
    lists_workers: bool = True,
) -> Iterator[None]:
    """Within it, the run's status is that of these members, unless an outer fit has it already."""
    run = _current
    if not run or run.followed:
        yield
        return
    run.followed = _Followed(membership, step, on_resize, lists_workers)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, EOFError):
            run.report()  # Its last step.
        run.followed = None
