"""Steps that the only server may commit by itself, and what it tells the coordinator of them afterwards."""

from collections import defaultdict

import msgspec

from raymx import messages as m
from raymx.wire.packet import Network


class GrantedSteps:
    def __init__(self, net: Network, grant: m.Grant) -> None:
        self.inspects = grant.inspects
        self._net = net
        self._ticket = grant.ticket
        self._commits = {commit.ticket: commit for commit in grant.commits}
        self._reports: dict[int, dict[str, m.Report]] = defaultdict(dict)  # By ticket, then worker.
        self._taken: list[m.Ready] = []

    def has(self, ticket: int) -> bool:
        return ticket in self._commits

    def note_report(self, worker: str, report: m.Report) -> None:
        self._reports[report.ticket][worker] = report

    def commit_of(self, ticket: int) -> m.Commit:
        idle = m.idle_in_all(self._reports[ticket].values())
        return msgspec.structs.replace(self._commits[ticket], idle=idle) if idle else self._commits[ticket]

    def note_applied(self, ticket: int, busy_s: float) -> None:
        commit = self._commits.pop(ticket)
        self._taken.append(m.Ready(commit.generation, ticket, True, busy_s, self._reports.pop(ticket)))
        if not self._commits:
            self.end()

    def end(self, *, is_spoilt: bool = False) -> None:
        """No more of its steps is applied. A repeat does nothing."""
        self._commits = {}
        if self._ticket:
            self._net.send(m.COORDINATOR, m.Taken(self._ticket, self._taken, is_spoilt))
        self._ticket = 0
