import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymx.plan import membership
from raymx.plan.gradients import programs, run_program
from raymx.plan.layout import BLOCK, Layout, Tensor, cut_shards
from raymx.plan.membership import Death, Node, PlacedMember, explain_death
from raymx.plan.rows import batch_span, batches_per_pass, derive_seed, row_order
from raymx.plan.sharing import Claim, allowances
from raymx.plan.slices import WINDOW, apportion, cut_batch, rebalance

loads = st.lists(st.floats(0.01, 100), min_size=1, max_size=40)
tensors = st.lists(
    st.tuples(
        st.integers(1, 5 * BLOCK),
        st.sampled_from(["float32", "float16"]),
        st.sampled_from(["dense", "aux", "sparse", "fixed"]),
    ),
    min_size=1,
    max_size=10,
)


@given(st.integers(1, 5000), loads)
def test_slices_cover_the_batch_in_order_and_none_is_empty(rows, loads):
    slices = cut_batch(rows, loads)
    assert list(itertools.chain(*slices)) == list(range(rows))
    assert len(slices) == min(rows, len(loads)) and all(slices)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 50))
def test_shares_that_can_be_exact_are(weights, unit):
    assert apportion(unit * sum(weights), weights) == [unit * weight for weight in weights]


@given(st.integers(1, 300), st.integers(1, 50), st.integers(0, 5), st.integers(0, 1 << 40))
def test_a_pass_has_each_row_once(rows, batch_size, data_pass, seed):
    count = batches_per_pass(rows, batch_size)
    order = row_order(rows, seed, data_pass)
    spans = [batch_span(rows, batch_size, number) for number in range(data_pass * count, (data_pass + 1) * count)]
    assert {span[0] for span in spans} == {data_pass}
    assert sorted(row for _, start, stop in spans for row in order[start:stop]) == list(range(rows))


def test_orders_and_seeds_stay_as_checkpoints_expect():
    assert derive_seed(0, "slice", 3, 1) == 1721199339
    assert row_order(8, 0, 2).tolist() == [1, 7, 2, 4, 6, 3, 0, 5]


@given(st.integers(1, 40), st.data())
def test_the_order_of_the_sum_does_not_depend_on_who_adds_what(total, data):
    def add_up(parts):
        spans, terms = zip(*parts)
        return [(span, run_program(program, terms, lambda a, b: (a, b))) for span, program in programs(spans, total)]

    leaves = [((index, index + 1), index) for index in range(total)]
    owners = data.draw(st.lists(st.integers(0, 4), min_size=total, max_size=total))
    by_owner = [[leaf for leaf, owner in zip(leaves, owners) if owner == each] for each in set(owners)]
    parts = data.draw(st.permutations([part for owned in by_owner for part in add_up(owned)]))
    assert add_up(parts) == add_up(leaves) and len(add_up(leaves)) == 1


@given(tensors, st.integers(1, 6), st.sampled_from(["anywhere", "tensors", "never"]))
def test_shards_own_each_value_once_and_are_cut_on_block_edges(forms, servers, split):
    layout = Layout([Tensor(f"t{at}", (size,), dtype, kind) for at, (size, dtype, kind) in enumerate(forms)])
    shards = cut_shards(layout, servers, split)
    owned = [np.zeros(size, int) for size, _, _ in forms]
    for key, start, stop in itertools.chain(*(shard.pieces for shard in shards)):
        owned[key][start:stop] += 1
        assert start % BLOCK == 0 and (split == "anywhere" or stop - start == forms[key][0])
    assert all((counts == 1).all() for counts in owned)
    assert split != "never" or not any(shard.pieces for shard in shards[1:])
    spans = [shard.span for shard in shards if shard.size]
    assert all(left.stop <= right.start for left, right in itertools.pairwise(spans))


def test_one_large_tensor_is_shared_evenly():
    sizes = [shard.size for shard in cut_shards(Layout([Tensor("w", (1000, 1000), "float32", "dense")]), 7, "anywhere")]
    assert max(sizes) - min(sizes) <= 2 * BLOCK


@st.composite
def clusters(draw):
    nodes = [
        Node(f"n{at}", draw(st.integers(0, 4)), draw(st.integers(0, 4)), draw(st.booleans()), draw(st.booleans()))
        for at in range(draw(st.integers(1, 5)))
    ]
    placed_members = [
        PlacedMember(f"{role}-{node.id}-{at}", role, node.id, draw(st.booleans()))
        for node in nodes
        for role, most in (("worker", node.slots), ("server", 2))
        for at in range(draw(st.integers(0, most)))
    ]
    return nodes, placed_members, draw(st.none() | st.integers(1, 9)), draw(st.none() | st.integers(1, 4))


def staffed(nodes, placed_members, workers, servers, **options):
    plan = membership.staff(nodes, placed_members, workers, servers, **options)
    new = [PlacedMember(f"new-{at}", role, node, False) for at, (role, node) in enumerate(plan.start)]
    return [index for index in placed_members if index.name not in plan.retire] + new


@given(clusters())
def test_staffing_fills_the_room_there_is_and_then_rests(cluster):
    nodes, _, workers, servers = cluster
    placed_members = staffed(*cluster)
    room = {node.id: 0 if node.draining else node.slots for node in nodes}
    placed = Counter(index.node_id for index in placed_members if index.role == "worker")
    assert placed.total() == min(sum(room.values()), workers or 1000)
    assert all(placed[node] <= room[node] for node in placed)
    if placed:
        hosts = sorted(index.node_id for index in placed_members if index.role == "server")
        healthy = sorted(node.id for node in nodes if placed[node.id] and not node.suspect)
        assert len(hosts) == servers if servers else hosts == (healthy or sorted(placed))
    assert staffed(nodes, placed_members, workers, servers) == placed_members


@given(clusters(), st.integers(1, 20))
def test_ranks_double_up_only_when_all_room_is_taken_and_then_have_no_reason_to_move(cluster, ranks):
    nodes = cluster[0]
    placed_members = staffed(nodes, [], ranks, None, doubles_up=True)
    placed = Counter(index.node_id for index in placed_members if index.role == "worker")
    able = [node for node in nodes if node.slots and not node.draining]
    assert placed.total() == (ranks if able else 0) and set(placed) <= {node.id for node in able}
    if any(placed[node.id] > node.slots for node in nodes):
        assert all(placed[node.id] >= node.slots for node in able if not node.suspect)
    assert not membership.reason_to_move(nodes, placed_members)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([Node("a", 1, 0), Node("b", 1, 1)], "there is room for those that have doubled up"),
        ([Node("a", 2, 0, draining=True), Node("b", 1, 1)], "a node of theirs is being drained"),
        ([Node("a", 2, 0), Node("b", 2, 2)], ""),
        ([Node("a", 1, 0), Node("b", 1, 0)], ""),
        ([Node("a", 1, 0), Node("b", 1, 1, suspect=True)], ""),
        ([Node("a", 2, 0, draining=True)], ""),
    ],
)
def test_ranks_move_only_if_there_is_a_better_place(nodes, reason):
    placed_members = [PlacedMember(f"worker-{at}", "worker", "a", True) for at in range(2)]
    assert membership.reason_to_move(nodes, placed_members) == reason


@given(st.lists(st.sampled_from("abcd"), min_size=1), st.lists(st.sampled_from("abcd"), min_size=1))
def test_a_worker_is_at_home_on_its_own_node_where_it_can_be(worker_nodes, server_nodes):
    workers, servers = (
        {f"{role}{at}": node for at, node in enumerate(each)}
        for role, each in (("w", worker_nodes), ("s", server_nodes))
    )
    homes = membership.choose_homes(workers, servers)
    assert homes.keys() == workers.keys()
    assert all(servers[homes[name]] == node for name, node in workers.items() if node in server_nodes)


@given(st.floats(0, 9.9), st.floats(0, 1e6))
def test_a_slow_member_that_keeps_beating_is_not_dead(silent_s, busy_s):
    assert not membership.cause_of_death(
        silent_s=silent_s, busy_s=busy_s, loaded=True, timeout_s=10, step_timeout_s=None
    )


def test_many_deaths_at_once_are_bad_luck_but_a_line_of_replacements_is_not():
    assert not membership.is_hopeless([Death(0, 7)] * 500)
    assert membership.is_hopeless([Death(forebears, 7 + forebears) for forebears in range(4)])


@given(st.lists(st.floats(0.2, 5), min_size=2, max_size=8), st.randoms(use_true_random=False))
def test_shares_settle_and_noise_does_not_make_them_flap(costs, random):
    loads = {str(at): 1.0 for at in range(len(costs))}
    moves = 0
    for _ in range(20):
        measured = {
            str(at): [cost * random.uniform(0.96, 1.04) for _ in range(WINDOW)] for at, cost in enumerate(costs)
        }
        before = loads
        loads = rebalance(loads, measured)
        moves += loads != before
    step_s = max(loads[str(at)] * cost for at, cost in enumerate(costs))
    best_s = len(costs) / sum(1 / cost for cost in costs)
    assert moves <= 1 and step_s < 1.35 * best_s


@pytest.mark.parametrize(
    ("reason", "last_words", "blamed"),
    [
        ("its connection closed", "", "memory"),
        ("stuck for 5.1 s (step_timeout_s=5), at forward", "", "step_timeout_s"),
        ("no heartbeat for 10.1 s", "", "GIL"),
        ("its connection closed", "it raised OSError: No space left on device", "No space"),
    ],
)
def test_memory_is_blamed_for_a_death_only_if_nothing_else_is_known(reason, last_words, blamed):
    explanation = explain_death(reason, last_words)
    assert blamed in explanation and ("memory" in explanation) == (blamed == "memory")


def claim(least, most, workers=0):
    return Claim("run", {"CPU": 1}, least, most, workers)


@pytest.mark.parametrize(
    ("claims", "allowed"),
    [
        ([claim(2, 8, 8), claim(3, 3)], [5, 3]),
        ([claim(1, None, 8), claim(2, 4)], [6, 2]),
        ([claim(2, 3, 3), claim(1, 8, 5)], [3, 5]),
        ([claim(2, 8, 8), claim(7, 7)], [8, 7]),
    ],
    ids=["it gives way", "the older has what is spare", "and leaves the rest", "but not in vain"],
)
def test_each_run_gets_its_minimum_before_any_gets_more(claims, allowed):
    assert allowances(claims, {"CPU": 8}) == allowed
