"""The driver's side of a Grant: it lets the only server run some steps, and hears of them afterwards."""

import contextlib
from collections.abc import Callable, Sequence

from raymx import messages as m
from raymx.errors import InputError, RaymxError, WorkerError
from raymx.runtime.generation import Member
from raymx.runtime.membership import Membership
from raymx.runtime.waiter import Disrupted, Waiter
from raymx.runtime.work import Attempt
from raymx.wire.packet import Packet


class Granting:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._ticket = 0
        self._taken: list[m.Ready] | None = None
        self._inspects = False
        self.is_spoilt = False  # The last Grant has left the server with a state that is of no step.

    def on_taken(self, message: m.Taken, packet: Packet) -> None:
        if message.ticket == self._ticket:
            self._taken = message.steps
            self.is_spoilt = message.is_spoilt
            self._inspects |= message.is_spoilt  # It has cost a replay, and may well happen again.

    def run(
        self,
        waiter: Waiter,
        attempts: Sequence[Attempt],
        rates: Sequence[float],
        rescale: float,
        gives_up: Callable[[], bool],
    ) -> tuple[Sequence[Attempt], RaymxError | None]:
        """Returns the attempts that the server has applied, and what a member has raised, if one has.

        Whatever cuts the Grant short, a server that lives is asked how far it has come. A dead one's steps are void.
        """
        membership = self._membership
        generation = membership.generation.number
        (server,) = membership.generation.servers
        self._ticket = next(membership.numbers)
        self._taken = None
        self.is_spoilt = False
        commits = [
            m.Commit(generation, each.ticket, each.step + 1, False, rate, rescale, [])
            for each, rate in zip(attempts, rates)
        ]
        membership.net.send(server.name, m.Grant(generation, self._ticket, commits, self._inspects))
        what = f"steps {commits[0].step} to {commits[-1].step}"
        error = _wait(waiter, lambda: self._taken is not None or gives_up(), what)
        if self._taken is None:
            membership.net.send(server.name, m.Revoke(generation))
        while self._is_open(server):
            error = _wait(waiter, lambda: not self._is_open(server), what) or error
        taken: list[m.Ready] = self._taken or []
        for attempt, ready in zip(attempts, taken):
            attempt.add(Packet(server.name, ready))
        return attempts[: len(taken)], error

    def _is_open(self, server: Member) -> bool:
        return self._taken is None and self._membership.is_alive(server)


def _wait(waiter: Waiter, is_done: Callable[[], bool], what: str) -> RaymxError | None:
    try:
        with contextlib.suppress(Disrupted):
            waiter.until(is_done, what)
    except (InputError, WorkerError) as error:
        return error
    return None
