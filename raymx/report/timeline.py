"""Events as tracks in Chrome's trace format, which Perfetto opens.

Members report how long each phase took, not when by their own clocks, so within a step the phases are laid end to end.
"""

from typing import Any

from raymx import events

_COORDINATOR = "coordinator"


class Tracks:
    """Turns events into a trace with a track for each member."""

    def __init__(self) -> None:
        self.trace: list[dict[str, Any]] = []
        self._ids: dict[str, int] = {}
        self._profiles: dict[str, list[dict[str, Any]]] = {}
        self._ends: dict[str, int] = {}
        self._origin: float | None = None

    def _place(self, member: str) -> dict[str, int]:
        if member not in self._ids:
            self._ids[member] = len(self._ids) + 1
            self.trace.append({"ph": "M", "name": "process_name", "pid": self._ids[member], "args": {"name": member}})
        return {"pid": self._ids[member], "tid": self._ids[member]}

    def _span(self, member: str, name: str, start_us: float, seconds: float, step: int) -> int:
        """Spans of one track may not overlap. Returns the start."""
        start = max(int(start_us), self._ends.get(member, 0))
        self._ends[member] = start + int(seconds * 1e6)
        self.trace.append(
            {
                "ph": "X",
                "name": name,
                "ts": start,
                "dur": self._ends[member] - start,
                "args": {"step": step},
                **self._place(member),
            }
        )
        return start

    def add(self, event: events.Event) -> None:
        self._origin = self._origin or event.time
        now_us = (event.time - self._origin) * 1e6
        if isinstance(event, events.Profiled):
            self._profiles[event.member] = event.trace
        elif isinstance(event, events.StepDone):
            self._add_step(event, now_us - event.seconds * 1e6)
        else:
            place = self._place(getattr(event, "member", _COORDINATOR))
            self.trace.append(
                {
                    "ph": "i",
                    "s": "t",
                    "name": type(event).__name__,
                    "ts": int(now_us),
                    "args": {"text": str(event)},
                    **place,
                }
            )

    def _add_step(self, event: events.StepDone, start_us: float) -> None:
        self._span(_COORDINATOR, "step", start_us, event.seconds, event.step)
        for member, phases in event.spans.items():
            at = start_us if "update" in phases else start_us + event.phases["update"] * 1e6
            for phase, seconds in phases.items():
                at = self._span(member, phase, at, seconds, event.step)
            if operators := self._profiles.pop(member, None):
                first = min(each["ts"] for each in operators)
                pid = self._ids[member]
                threads = {tid: 1000 * pid + place for place, tid in enumerate({each["tid"] for each in operators})}
                self.trace += [
                    each | {"ts": each["ts"] - first + at, "pid": pid, "tid": threads[each["tid"]]}
                    for each in operators
                ]
