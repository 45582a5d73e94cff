"""The rule that picks the next state of a recovery, over every combination of facts."""

import itertools

from raymx.runtime.recovery import Facts, State, next_state

EVERY_CASE = [
    (state, Facts(*values))
    for state in State
    for values in itertools.product([False, True], repeat=len(Facts._fields))
    if state is not State.GIVING_UP
]


def cases_that_lead_to(*states):
    cases = [(state, facts) for state, facts in EVERY_CASE if next_state(state, facts) in states]
    assert cases
    return cases


def test_steps_run_only_on_an_intact_generation_that_has_every_commit():
    assert all(facts.is_intact and not facts.is_behind for _, facts in cases_that_lead_to(State.RUNNING))


def test_servers_are_never_replaced_while_they_could_still_give_newer_state():
    assert not any(facts.can_snapshot for _, facts in cases_that_lead_to(State.RESTORING, State.WAITING))


def test_a_generation_needs_enough_members_and_new_servers_need_the_snapshot():
    assert not any(facts.is_short for _, facts in cases_that_lead_to(State.RESTORING, State.REGROUPING))
    assert not any(facts.servers_changed for _, facts in cases_that_lead_to(State.REGROUPING))


def test_a_join_does_not_cut_short_the_work_under_way():
    facts = Facts(True, True, True, True, False, True, False, False)
    assert next_state(State.RUNNING, facts) is State.RUNNING
    assert next_state(State.RUNNING, facts._replace(has_work_under_way=False)) is State.SNAPSHOTTING
