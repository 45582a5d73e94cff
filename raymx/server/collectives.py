"""A server's side of operations across ranks or slices: it collects each one's call, and answers them all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np

from raymx import protocol as m
from raymx.errors import listing
from raymx.plan import collectives
from raymx.wire.packet import Packet
from raymx.wire.segment import Segment

Send = Callable[[str, m.Message, Sequence[np.ndarray], Sequence[Segment]], None]


class Collectives:
    """The open calls of operations across ranks or slices."""

    def __init__(self, send: Send, noun: str) -> None:
        """`noun` is "rank" or "slice"."""
        self._send = send
        self._noun = noun
        self._attempt = 0  # The newest that a message has named. Those of older ones are dropped.
        self._open: dict[str, dict[int, Packet]] = defaultdict(dict)  # By key and member.
        self._exited: set[int] = set()
        self._answers: Counter[int] = Counter()  # By member.
        self._stalled: dict[int, int] = {}  # By member, the answers that it had when it said so.

    def handle(self, packet: Packet) -> None:
        message = packet.message
        attempt = self._attempt if isinstance(message, m.Stopped) else message.attempt
        if attempt < self._attempt:
            return
        if attempt > self._attempt:
            self._attempt = attempt
            for each in (self._open, self._exited, self._answers, self._stalled):
                each.clear()
        match message:
            case m.Contribute():
                self._on_contribute(packet)
            case m.Stopped():
                self._on_stopped(message)
            case m.Stalled():
                self._on_stalled(message)

    def _on_contribute(self, packet: Packet) -> None:
        message = packet.message
        here = self._open[message.key]
        here[message.member] = packet
        if len(here) == len(message.members):
            calls = {member: each.message.call for member, each in here.items()}
            if text := collectives.disagreement(calls, self._noun):
                self._refuse(message.key, f"StoreError: in {message.title}, {text}.")
            else:
                self._answer(message.key, collectives.results(calls, {at: each.arrays for at, each in here.items()}))
        elif self._exited:
            self._give_up_on(self._exited, has_exited=True)

    def _on_stopped(self, message: m.Stopped) -> None:
        """A rank exits only when all its calls are answered, so none of them can still be on its way here."""
        if message.has_exited:
            self._exited.add(message.rank)
        self._give_up_on([message.rank], has_exited=message.has_exited)

    def _on_stalled(self, message: m.Stalled) -> None:
        """Gives up if no slice can go on, and none has an answer on its way."""
        self._stalled[message.member] = message.answers
        if all(self._stalled.get(member) == self._answers[member] for member in range(message.total)):
            self._give_up_on(range(message.total), has_exited=False)

    def _give_up_on(self, absent: Collection[int], *, has_exited: bool) -> None:
        noun = self._noun
        for key, here in list(self._open.items()):
            first = next(iter(here.values())).message
            if missing := [each for each in first.members if each in absent and each not in here]:
                self._refuse(
                    key,
                    f"{'DeadNodeError' if has_exited else 'StoreError'}: {noun} {listing(sorted(here))} waits in "
                    f"{first.title} for {noun} {listing(missing)}, which "
                    f"{'has exited' if has_exited else 'does something else'}. Every {noun} must make the same calls.",
                )

    def _answer(self, key: str, results: dict[int, collectives.Arrays]) -> None:
        """If every member has brought a segment, each gets them all."""
        packets = self._open.pop(key)
        segments = [segment for member in sorted(packets) for segment in packets[member].segments]
        shared = segments if len(segments) == len(packets) else []
        for member, packet in packets.items():
            self._answers[member] += 1
            self._send(packet.sender, m.Answer(packet.message.ticket), results[member], shared)

    def _refuse(self, key: str, error: str) -> None:
        for packet in self._open.pop(key).values():
            self._send(packet.sender, m.Answer(packet.message.ticket, error), (), ())
