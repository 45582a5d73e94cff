"""The states of a run's recovery, and the rule that picks the next.

A Trainer's Coordinator has an action for each state. ScriptRun never regroups or replays, since ranks start anew.
"""

from enum import Enum, auto
from typing import NamedTuple


class State(Enum):
    """What a run is doing about its members."""

    RUNNING = auto()  # Steps may be computed and committed.
    SNAPSHOTTING = auto()  # Take a snapshot, so that nothing needs replaying if the servers go.
    WAITING = auto()  # Wait for members to start.
    REGROUPING = auto()  # Form a generation on the same servers, which keep their state.
    RESTORING = auto()  # Form a generation on a changed set of servers, which all load the last snapshot.
    REPLAYING = auto()  # Compute the next logged step again.
    GIVING_UP = auto()  # End the run with an error.


class Facts(NamedTuple):
    """All that the next state depends on."""

    is_intact: bool  # The generation has lost no member or link, and has not been ended.
    members_changed: bool  # Members have come, or are due to leave, since it was formed.
    servers_changed: bool  # The servers that could serve now are not those that hold the state.
    has_work_under_way: bool
    is_behind: bool  # The servers lack steps that are committed.
    can_snapshot: bool  # Live members hold a later state than the last snapshot that can be relied on.
    is_short: bool  # Too few members are ready.
    is_hopeless: bool  # The same work has killed members and their replacements, again and again.


def next_state(state: State, facts: Facts) -> State:
    """Called when the action of `state` has finished, or a failure has cut it short."""
    is_preparing = state in (State.SNAPSHOTTING, State.WAITING)  # Both always lead to a new generation.
    if facts.is_intact and not is_preparing:
        if facts.is_behind:
            return State.REPLAYING
        # Unlike a failure, a member that comes or leaves waits until a recovery is over, and no work is under way.
        is_time_to_change = facts.members_changed and state is State.RUNNING and not facts.has_work_under_way
        if not is_time_to_change:
            return State.RUNNING
    if facts.can_snapshot and (facts.is_short or facts.servers_changed):
        return State.SNAPSHOTTING
    if facts.is_hopeless:
        return State.GIVING_UP
    if facts.is_short:
        return State.WAITING
    return State.RESTORING if facts.servers_changed else State.REGROUPING
