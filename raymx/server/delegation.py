"""A home's part in a delegated step: it hands out its workers' orders, and answers the coordinator for them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from raymx import protocol as m
from raymx.plan.slices import placed
from raymx.wire.packet import Network


@dataclass
class _Answers:
    """The reports and the Ready of one delegated step, as far as they have come."""

    workers: int
    reports: dict[str, m.Report] = field(default_factory=dict)
    ready: tuple[m.Ready, Sequence[np.ndarray]] | None = None


class Delegation:
    """Passes a step's orders to a server's workers, and their reports back. It lasts for one generation."""

    def __init__(self, net: Network) -> None:
        self._net = net
        self._subscribed: set[str] = set()
        self._held: dict[str, m.Train] = {}  # A worker would drop an order that overtook its Attach.
        self._answers: dict[int, _Answers] = {}  # By ticket.

    def note_subscriber(self, worker: str) -> None:
        self._subscribed.add(worker)
        if order := self._held.pop(worker, None):
            self._net.send(worker, order)

    def hand_out(self, message: m.Delegate) -> None:
        self._answers[message.order.ticket] = _Answers(len(message.assignments))
        for worker, slices in message.assignments.items():
            order = msgspec.structs.replace(message.order, slices=placed(slices, message.origin), is_delegated=True)
            if worker in self._subscribed:
                self._net.send(worker, order)
            else:
                self._held[worker] = order

    def add_report(self, worker: str, report: m.Report) -> None:
        self._answers[report.ticket].reports[worker] = report
        self._answer_if_complete(report.ticket)

    def send_ready(self, ready: m.Ready, norms: Sequence[np.ndarray]) -> None:
        """That of a delegated step waits for the workers' reports."""
        if answers := self._answers.get(ready.ticket):
            answers.ready = (ready, norms)
            self._answer_if_complete(ready.ticket)
        else:
            self._net.send(m.COORDINATOR, ready, norms)

    def _answer_if_complete(self, ticket: int) -> None:
        answers = self._answers[ticket]
        if answers.ready and len(answers.reports) == answers.workers:
            del self._answers[ticket]
            ready, norms = answers.ready
            self._net.send(m.COORDINATOR, msgspec.structs.replace(ready, reports=answers.reports), norms)
