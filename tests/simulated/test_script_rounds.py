"""Scripts' stores in the simulated cluster, against a local store, and through faults."""

import itertools
import random

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import protocol as m
from raymx.script.launcher import placement
from raymx.wire.packet import Packet
from tests.support import nets
from tests.support.oracle import assert_close, assert_same_bits
from tests.support.scripts import ScriptCluster, forget_engine_errors

SHAPES = [(700, 9), (9,), (3, 5000), (1,)]
RANKS = 3
TOPOLOGIES = {"one server": ([3], None), "a server a node": ([2, 1], None), "far": ([1, 1, 1], 1), "many": ([3], 4)}


@pytest.fixture(autouse=True)
def small_groups_are_spread(monkeypatch):
    monkeypatch.setattr(placement, "LEAST_SPREAD_VALUES", 10_000)
    yield
    forget_engine_errors()


def noise(shape, *seed):
    return mx.nd.array(np.random.RandomState(seed).randn(*shape))


def gradient(key, step, ranks):
    return sum(noise(SHAPES[key], key, step, rank) for rank in ranks)


def train(kv, ranks, optimizer="adam", steps=3, **options):
    """A gluon.Trainer whose gradient is the sum of these ranks' own."""
    parameters = [mx.gluon.Parameter(f"w{key}", shape=shape, lr_mult=key + 1) for key, shape in enumerate(SHAPES)]
    for key, parameter in enumerate(parameters):
        parameter.initialize(mx.init.Constant(noise(SHAPES[key], key, min(ranks))))
    trainer = mx.gluon.Trainer(parameters, optimizer, {"wd": 0.1, "learning_rate": 0.01}, kv, **options)
    for step in range(steps):
        for key, parameter in enumerate(parameters):
            parameter.grad()[:] = gradient(key, step, ranks)
            parameter.data()._fresh_grad = True
        trainer.step(RANKS)
    return {parameter.name: parameter.data().asnumpy() for parameter in parameters}


def as_a_rank(**options):
    def function(create):
        kv = create("dist_sync")
        return train(kv, [kv.rank], **options)

    return function


@pytest.mark.parametrize("on_store", [True, False], ids=["on the servers", "on the ranks"])
@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_a_trainer_gets_the_one_device_answer_with_the_same_bits_on_any_servers(optimizer, on_store):
    function = as_a_rank(optimizer=optimizer, update_on_kvstore=on_store)
    results = []
    for seed, (slots, servers) in enumerate(TOPOLOGIES.values()):
        by_rank, failure = ScriptCluster(slots, seed).run(function, RANKS, servers)
        assert not failure and len(by_rank) == RANKS
        results += by_rank
    assert_close(results[0], train(None, range(RANKS), optimizer))
    for result in results:
        assert_same_bits(result, results[0])


def module_steps(create):
    module = mx.mod.Module(nets.mlp())
    module.bind([("data", (4, 6))], [("softmax_label", (4,))])
    module.init_params()
    module.init_optimizer(create("dist_sync"))
    for _ in range(3):
        module.forward_backward(mx.io.DataBatch([mx.nd.ones((4, 6))], [mx.nd.zeros(4)]))
        module.update()
    return {name: value.asnumpy() for name, value in module.get_params()[0].items()}


@pytest.mark.parametrize("on_store", ["1", "0"])
@pytest.mark.parametrize("function", [as_a_rank(), module_steps], ids=["gluon.Trainer", "Module"])
def test_an_optimizers_step_is_one_round(function, on_store, monkeypatch):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", on_store)
    cluster = ScriptCluster([2])
    results, failure = cluster.run(function)
    assert not failure and sum(isinstance(message, m.Push) for message in cluster.sent) == 2 * 3
    assert_same_bits(*results)


def mixed_pushes(kv, ranks, optimizer, forms):
    kv.init(0, noise(SHAPES[2][::-1], 0))
    kv.set_optimizer(mx.optimizer.create(optimizer[0], learning_rate=0.1, **optimizer[1]))
    value = mx.nd.zeros(SHAPES[2][::-1])
    for step, form in enumerate(forms):
        total = 0
        for rank in ranks:
            rows = np.random.RandomState([step, rank]).rand(len(value), 1) < (0.1 if form == "rows" else 1)
            total += noise(value.shape, step, rank) * mx.nd.array(rows)
        kv.push(0, total.tostype("row_sparse" if form == "rows" else "default"))
        kv.pull(0, value)
    return {"value": value.asnumpy()}


@pytest.mark.parametrize("forms", [["dense", "rows", "rows", "dense"], ["rows", "dense", "rows"]], ids="-".join)
@pytest.mark.parametrize(
    "optimizer",
    [
        ("sgd", {"momentum": 0.9, "wd": 0.1}),
        ("adam", {}),
        ("adam", {"lazy_update": False}),
        ("adagrad", {}),
        ("ftrl", {}),
    ],
    ids=str,
)
def test_a_key_keeps_its_optimizer_state_however_it_is_pushed(optimizer, forms):
    def function(create):
        kv = create("dist_sync")
        return mixed_pushes(kv, [kv.rank], optimizer, forms)

    results, failure = ScriptCluster([1, 1]).run(function)
    assert not failure
    assert_close(results[1], mixed_pushes(mx.kv.create("local"), range(2), optimizer, forms))


def changing_optimizers(kv, ranks):
    kv.init(2, noise(SHAPES[2], 0))
    value = mx.nd.zeros(SHAPES[2])
    for step, name in enumerate([None, "adam", "lamb", "sgd"]):
        if name:
            kv.set_optimizer(mx.optimizer.create(name))
        kv.push(2, gradient(2, step, ranks))
        kv.pull(2, value)
    return {"value": value.asnumpy()}


def test_a_key_that_is_cut_moves_when_an_optimizer_needs_it_whole():
    cluster = ScriptCluster([1, 1])
    results, failure = cluster.run(lambda create: changing_optimizers(kv := create("dist_sync"), [kv.rank]))
    assert not failure
    assert [each.spec.is_cut for each in cluster.sent if isinstance(each, m.Serve)] == [True, True, False, False]
    assert_close(results[0], changing_optimizers(mx.kv.create("local"), range(2)))


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_a_trainers_states_are_saved_and_loaded(optimizer, tmp_path):
    def steps_around_a_file(create, ranks):
        parameters = [mx.gluon.Parameter(f"w{key}", shape=shape, init="ones") for key, shape in enumerate(SHAPES)]
        path = str(tmp_path / f"states-{ranks}")
        for step in range(3):
            for key, parameter in enumerate(parameters):
                if step == 0:
                    parameter.initialize()
                parameter.grad()[:] = gradient(key, step, ranks)
            trainer = mx.gluon.Trainer(parameters, optimizer, kvstore=create(), update_on_kvstore=True)
            if step:
                trainer.load_states(path)
            trainer.step(1, ignore_stale_grad=True)
            trainer.save_states(path)
        return {parameter.name: parameter.data().asnumpy() for parameter in parameters}

    results, failure = ScriptCluster([1, 1]).run(
        lambda create: steps_around_a_file(lambda: create("dist_sync"), [create("dist_sync").rank])
    )
    assert not failure
    assert_close(results[0], steps_around_a_file(lambda: mx.kv.create("local"), [0, 1]))


def test_lone_pushes_may_come_in_any_order():
    def function(create):
        kv = create("dist_sync")
        values = [mx.nd.zeros(shape) for shape in SHAPES]
        kv.init(list(range(4)), values)
        for step in range(2):
            for key in random.Random(kv.rank + step).sample(range(4), 4):
                kv.pushpull(key, gradient(key, step, [kv.rank]), values[key])
        return {key: value.asnumpy() for key, value in enumerate(values)}

    results, failure = ScriptCluster([2, 1]).run(function, RANKS)
    assert not failure
    assert_close(results[2], {key: gradient(key, 1, range(RANKS)) for key in range(4)})


@pytest.mark.parametrize("agree", [True, False])
def test_a_lone_push_of_a_key_that_shares_a_step(agree):
    def function(create):
        kv = create("dist_sync")
        before = train(kv, [kv.rank], "sgd")
        kv.push(3 if agree or kv.rank else 1, mx.nd.ones(1 if agree or kv.rank else 9))
        after = [mx.nd.zeros(shape) for shape in SHAPES]
        kv.pull(list(range(4)), after)
        return [(new.asnumpy() != old).any() for new, old in zip(after, before.values())]

    results, failure = ScriptCluster([2]).run(function)
    if agree:
        assert results == [[False, False, False, True]] * 2
    else:
        assert "must be pushed alike, but the ranks pushed [[1], [3]]" in failure


@pytest.mark.parametrize("slots", [[3], [2, 1]], ids=str)
def test_async_steps_are_each_applied_once(slots):
    def function(create):
        kv = create("dist_async")
        parameters = [mx.gluon.Parameter(f"w{key}", shape=shape, init="zeros") for key, shape in enumerate(SHAPES)]
        for parameter in parameters:
            parameter.initialize()
        trainer = mx.gluon.Trainer(parameters, "sgd", {"learning_rate": 1}, kv)
        for _ in range(1 + kv.rank):
            for parameter in parameters:
                parameter.grad()[:] = 1
            trainer.step(1, ignore_stale_grad=True)
        kv.barrier()
        kv.pull(list(range(4)), [parameter.data() for parameter in parameters])
        return {float(value) for parameter in parameters for value in np.unique(parameter.data().asnumpy())}

    assert ScriptCluster(slots).run(function, RANKS) == ([{-6}] * RANKS, None)


@pytest.mark.parametrize("point", [m.Contribute, m.Place, m.Serve, m.Subscribe, m.Push, m.Relay, m.Update, m.Weights])
@pytest.mark.parametrize("victim", ["worker-1", "server-1"])
def test_a_death_at_any_point_is_an_error_on_every_rank(victim, point):
    cluster = ScriptCluster([2, 1])
    fired = cluster.when(lambda to, packet: isinstance(packet.message, point), lambda: cluster.crash(victim))
    _, failure = cluster.run(as_a_rank(), RANKS)
    assert fired and failure.startswith("rank 1 is dead" if victim == "worker-1" else "server 1 is dead"), failure
    assert [type(cluster.raised[rank]) for rank in range(RANKS)] == [raymx.DeadNodeError] * RANKS


def test_a_rank_that_is_first_to_miss_a_server_is_not_blamed_for_it():
    cluster = ScriptCluster([2, 1])
    closed = Packet("server-1", m.Closed("its connection closed"))
    fired = cluster.when(
        lambda to, packet: isinstance(packet.message, m.Push),
        lambda: cluster.board.post("worker-1" + m.RANK_SUFFIX, closed),
    )
    _, failure = cluster.run(as_a_rank(), RANKS)
    assert fired and failure == "server 1 is dead: rank 1 cannot reach it"
    assert [type(cluster.raised[rank]) for rank in range(RANKS)] == [raymx.DeadNodeError] * RANKS


@pytest.mark.parametrize("seed", range(8))
def test_a_restart_after_a_random_fault_gives_the_calm_bits(seed):
    calm = ScriptCluster([2, 1])
    expected = calm.run(as_a_rank(), RANKS)[0][0]
    pushes = sum(isinstance(message, m.Push) for message in calm.sent)
    dice = random.Random(seed)
    cluster = ScriptCluster([2, 1, 1], seed)
    moment = dice.randrange(pushes // 2)
    counter = itertools.count()
    victim = dice.choice(["worker-0", "worker-2", "server-0", "server-1"])
    fault = (lambda: cluster.crash(victim)) if seed % 2 else (lambda: cluster.board.frozen.add("server-1"))
    fired = cluster.when(lambda to, packet: isinstance(packet.message, m.Push) and next(counter) == moment, fault)
    results, failure = cluster.run(as_a_rank(), RANKS, max_restarts=1)
    assert fired and cluster.raised and not failure
    assert_same_bits(results[0], expected)


@pytest.mark.parametrize("is_stuck", [False, True])
def test_ranks_start_again_on_the_servers_that_answer_and_an_old_rank_spoils_nothing(is_stuck):
    expected = ScriptCluster([2, 1]).run(as_a_rank(), RANKS)[0][0]
    cluster = ScriptCluster([2, 1])
    servings = cluster.record(m.Serve)
    pushes = cluster.record(m.Push)
    started = cluster.record(m.Hello)

    def fail():
        cluster.crash("worker-1")
        if is_stuck:
            cluster.board.hang("server-1")

    def repeat_the_old_ranks_orders():
        for packet in [each for each in servings if each.message.generation == 1]:
            cluster.board.post("server-0", packet)

    failed = cluster.when(lambda to, packet: len(pushes) == 4, fail)
    woke = cluster.when(lambda to, packet: pushes and pushes[-1].message.generation > 1, repeat_the_old_ranks_orders)
    results, failure = cluster.run(as_a_rank(), RANKS, max_restarts=1)
    assert failed and woke and not failure and not cluster.members("server-0")
    assert sum(each.sender.startswith("server") for each in started) == 2 + is_stuck
    assert_same_bits(results[0], expected)


def train_a_table(kv, ranks, optimizers, stype, path):
    """An optimizer may be a function. With a `path`, its state goes through a file after each step."""
    shape = (41, 3)
    kv.init("table", noise(shape, 0).tostype(stype))
    for step, optimizer in enumerate(optimizers):
        if step == 0 or optimizer != optimizers[step - 1]:
            kv._set_updater(optimizer) if callable(optimizer) else kv.set_optimizer(mx.optimizer.create(optimizer))
        chosen = [np.random.RandomState([step, rank]).rand(shape[0], 1) < 0.2 for rank in ranks]
        total = sum(noise(shape, step, rank) * mx.nd.array(rows) for rank, rows in zip(ranks, chosen))
        kv.push("table", total.tostype("row_sparse"))
        if path:
            kv.save_optimizer_states(str(path))
            kv.load_optimizer_states(str(path))
    whole = mx.nd.zeros(shape)
    kv.pull("table", whole, ignore_sparse=False)
    values = {"whole": whole.asnumpy()}
    if stype == "row_sparse":
        kv.row_sparse_pull("table", some := mx.nd.sparse.zeros(stype, shape), row_ids=mx.nd.array([40, 0, 13, 0]))
        values["some"] = some.asnumpy()
    return values


def halve(key, summed, stored):
    stored[:] = stored.tostype("default") / 2 + summed.tostype("default").sum()


@pytest.mark.parametrize("stype", ["row_sparse", "default"])
@pytest.mark.parametrize(
    ("optimizers", "last_parts"),
    [(["adam"] * 3, 3), (["groupadagrad"] * 3, 3), (["adam", "adam", "lamb", "lamb"], 1), ([halve] * 2, 1)],
    ids=["fused", "row by row", "by the norm", "a function"],
)
def test_a_large_table_is_cut_by_rows_over_all_servers(optimizers, last_parts, stype, monkeypatch, tmp_path):
    def function(create):
        kv = create("dist_sync")
        return train_a_table(kv, [kv.rank], optimizers, stype, last_parts > 1 and tmp_path / f"states-{kv.rank}")

    uncut, failure = ScriptCluster([1, 1]).run(function, servers=3)
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "100")
    cluster = ScriptCluster([1, 1])
    results, cut_failure = cluster.run(function, servers=3)
    assert not failure and not cut_failure
    parts = [each.spec for each in cluster.sent if isinstance(each, m.Serve)][-last_parts:]
    assert sum(part.keys[0].shape[0] for part in parts) == 41
    assert len({part.servers[0].name for part in parts}) == last_parts
    assert_same_bits(results[1], uncut[0])
    if last_parts > 1:
        assert_close(results[0], train_a_table(mx.kv.create("local"), range(2), optimizers, stype, None))


def test_an_async_store_cuts_its_tables_too(monkeypatch):
    def function(create):
        kv = create("dist_async")
        kv.init(0, mx.nd.sparse.zeros("row_sparse", (50, 2)))
        kv.set_optimizer(mx.optimizer.SGD(learning_rate=1))
        for row in range(kv.rank, 50, 2):
            kv.push(0, mx.nd.sparse.row_sparse_array((np.full((1, 2), -row), [row]), shape=(50, 2), dtype="float32"))
        kv.barrier()
        kv.row_sparse_pull(0, out := mx.nd.sparse.zeros("row_sparse", (50, 2)), row_ids=mx.nd.arange(50))
        return out.asnumpy()[:, 0].tolist()

    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "100")
    cluster = ScriptCluster([1, 1])
    assert cluster.run(function) == ([list(range(50))] * 2, None)
    assert sum(isinstance(each, m.Serve) for each in cluster.sent) == 2
