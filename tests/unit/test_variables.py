"""What a snapshot brings back. `set_up` runs twice, as a script and its restart do, and `change` is the loop."""

import argparse
import collections
import dataclasses
import enum
import io
import itertools
import json
import os
import random
import sys
import threading
import types
from pathlib import Path

import mxnet as mx
import numpy as np
import pandas
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from raymx.mxnet_private import iterators, learners
from raymx.mxnet_private.objects import WHOLE, Field
from raymx.script.resumable import frames
from raymx.variables.baseline import Baseline
from raymx.variables.capture import Capture
from raymx.variables.kinds import Kinds
from raymx.variables.restore import restore
from raymx.variables.values import Texts
from tests.support import loops, nets
from tests.support.oracle import assert_same_bits

Point = collections.namedtuple("Point", "x y")
SCALARS = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.fractions()
KEYS = SCALARS | st.tuples(SCALARS) | st.datetimes() | st.timedeltas()


class Phase(enum.Enum):
    WARM = 1
    COOL = 2


@dataclasses.dataclass(slots=True)
class Record:
    loss: float


@pytest.fixture(autouse=True)
def tracked():
    iterators.track_positions()
    learners.track_keys()


def roots(variables):
    return [{name: Field(value, WHOLE if name == "kept" else 0) for name, value in vars(variables).items()}]


def restarted(set_up, change, texts=Texts(), takes_new=False):  # noqa: B008
    """Returns the first script's variables, the second's, and the capture."""
    first, second = (argparse.Namespace(**set_up()) for _ in range(2))
    baselines = [Baseline(roots(each), Kinds([], [getattr(each, "kept", None)])) for each in (first, second)]
    change(first)
    capture = Capture(roots(first), baselines[0], texts)
    restored = restore(capture.description, capture.blobs, baselines[1], texts, takes_new=takes_new)
    assert not restored.lost
    vars(second).update(restored.variables[0])
    return first, second, capture


VALUES = st.recursive(
    KEYS | st.sets(KEYS) | st.frozensets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@given(before=VALUES, after=VALUES)
def test_plain_values_come_back(before, after):
    _, second, _ = restarted(lambda: {"value": before}, lambda it: setattr(it, "value", after))
    assert second.value == after and type(second.value) is type(after)


@pytest.mark.parametrize(
    "value",
    [
        np.float16(0.1),
        np.bool_(True),
        np.str_("text"),
        "long " * 2000,
        Path("runs/a"),
        mx.cpu(1),
        Point(1, [2]),
        Phase.COOL,
        Record(0.5),
        np.float32,
        range(1, 9, 2),
        [0.5] * 300,
        collections.deque([1], maxlen=2),
        collections.defaultdict(list, a=[1]),
        collections.Counter("abb"),
        collections.OrderedDict(b=1, a=2),
        argparse.Namespace(lr=0.1),
        np.arange(3, dtype=">i2"),
        np.zeros((0, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_the_loop_has_made_is_made_again(value):
    _, second, capture = restarted(dict, lambda it: setattr(it, "value", value))
    assert repr(second.value) == repr(value) and type(second.value) is type(value) and not capture.unsaved


@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
@pytest.mark.parametrize("values", [[[0, 0], [1, 2]], [[0, 0], [0, 0]]])
def test_ndarrays_keep_their_storage(stype, values):
    _, second, _ = restarted(dict, lambda it: setattr(it, "value", mx.nd.array(values).tostype(stype)))
    assert (second.value.stype, second.value.asnumpy().tolist()) == (stype, values)


def test_objects_that_were_one_stay_one_and_others_part():
    def set_up():
        zeros = mx.nd.zeros(2)
        steps = [1, 2]
        return {"zeros": zeros, "hidden": zeros, "steps": steps, "args": argparse.Namespace(steps=steps), "all": []}

    def change(it):
        it.hidden = it.hidden + 1
        it.steps.pop(0)
        it.all += [it.hidden, it.all]

    _, it, _ = restarted(set_up, change)
    assert (it.zeros.sum().asscalar(), it.hidden.sum().asscalar(), it.steps) == (0, 2, [2])
    assert it.args.steps is it.steps and it.all[0] is it.hidden and it.all[1] is it.all


def test_data_sets_add_nothing_and_a_shuffle_adds_only_its_order():
    def set_up():
        rows = np.arange(600_000.0).reshape(-1, 100)
        return {
            "rows": rows,
            "on_device": mx.nd.array(rows),
            "small": rows[:100].copy(),
            "text": "word " * 100_000,
            "sentences": [[at] * 50 for at in range(5000)],
            "batches": np.split(rows.repeat(2, 0), 20),
            "dataset": mx.gluon.data.ArrayDataset(rows),
            "iterator": mx.io.NDArrayIter(rows),
        }

    _, _, capture = restarted(set_up, lambda it: None)
    assert sum(each.nbytes for each in capture.blobs.values()) < 3000
    first, second, capture = restarted(set_up, lambda it: random.shuffle(it.sentences))
    assert first.sentences == second.sentences and sum(each.nbytes for each in capture.blobs.values()) < 43_000


@dataclasses.dataclass(frozen=True)
class Key:
    rate: float


class Slotted(Record):
    __slots__ = ("__count",)

    def count(self):
        self.__count = getattr(self, "_Slotted__count", 0) + 1
        self.loss += 1
        return self.__count, self.loss


def shuffled_for_ever(rows):
    for epoch in itertools.count():
        for at, row in enumerate(np.random.permutation(rows)):
            yield epoch, at, row


def in_place(array, at):
    array[123_456 + at] += 1
    return array[123_450:123_470].sum()


def counted(it, at):
    it[400 - at]["seen"] += 1
    return [each["seen"] for each in it]


def again_when_used_up(it, at):
    if (batch := next(it["pass"], None)) is None:
        it["pass"] = iter(it["loader"])
        batch = next(it["pass"])
    return batch.asnumpy().tolist()


def with_pass(**options):
    loader = mx.gluon.data.DataLoader(mx.gluon.data.SimpleDataset(np.arange(6.0)).transform(noisy), 2, True, **options)
    return {"loader": loader, "pass": iter(loader)}


def noisy(row):
    return row + np.random.rand()


def new_closure(it, at):
    before = it.get("sum", int)
    it["sum"] = lambda: before() + at
    return it["sum"]()


def new_generators(it, at):
    kinds = [np.random.MT19937, np.random.Philox, np.random.SFC64, np.random.PCG64DXSM]
    it += [np.random.Generator(kinds[at % 4](at)), np.random.RandomState(kinds[at % 4](at))]
    return [each.random() for each in it]


def add_row(frame, at):
    frame.loc[len(frame)] = [at / 2, f"row {at}"]
    return frame.to_dict()


def fitted_tree(it, at):
    predicted = it[-1].predict([[at]]).tolist() if it else None
    it.append(DecisionTreeRegressor().fit([[0], [9]], [at, 2 * at]))
    return predicted


def local_class():
    class Local:
        pass

    return [Local]


def new_local(it, at):
    it.append(it[0]())
    it[-1].at = at
    return [type(each) is it[0] and each.at for each in it]


# Each kind of state: how a set-up makes it, and a step that changes it and returns what follows from it.
KINDS = {
    "large array": (lambda: np.zeros(300_000), in_place),
    "large NDArray": (lambda: mx.nd.zeros(300_000), lambda it, at: in_place(it, at).asscalar()),
    "items of a long list": (lambda: [{"seen": 0} for _ in range(700)], counted),
    "arrays in a long list of tuples": (
        lambda: [(np.zeros(2), at) for at in range(300)],
        lambda it, at: [np.add(it[at][0], 1, out=it[at][0]).sum(), sum(each[0][0] for each in it)],
    ),
    "one number of a long list": (lambda: [0] * 30_000, lambda it, at: [it.__setitem__(25_001 + at, at), sum(it)]),
    "scaler": (StandardScaler, lambda it, at: it.partial_fit([[at]]).mean_.tolist()),
    "trees": (list, fitted_tree),
    "frame": (lambda: pandas.DataFrame({"loss": [9.0], "name": ["first"]}), add_row),
    "sparse matrix": (lambda: scipy.sparse.identity(3, format="csr"), lambda it, at: it.__imul__(2).sum()),
    "bytes": (bytearray, lambda it, at: [it.append(at), bytes(it)]),
    "text stream": (io.StringIO, lambda it, at: [it.write(f"{at}\n"), it.getvalue()]),
    "inherited slots": (lambda: Slotted(0.0), lambda it, at: it.count()),
    "objects as keys": (dict, lambda it, at: [it.setdefault(Key(at % 3), at), len(it)]),
    "objects in a set": (set, lambda it, at: [it.add(Key(at % 3)), len(it)]),
    "local class": (local_class, new_local),
    "closures": (dict, new_closure),
    "new generators": (list, new_generators),
    "bit generator": (np.random.Philox, lambda it, at: it.random_raw()),
    "spawner": (np.random.SeedSequence, lambda it, at: it.spawn(1)[0].generate_state(1).tolist()),
    "generator": (lambda: shuffled_for_ever(np.arange(3)), lambda it, at: next(it)),
    "lines of a file": (lambda: (line.upper() for line in open(__file__)), lambda it, at: next(it)),
    "pass over a loader": (with_pass, again_when_used_up),
    "data set": (lambda: mx.gluon.data.SimpleDataset([0]), lambda it, at: [it._data.append(at), len(it)]),
}


def assert_goes_on(kinds, steps):
    def run(it, numbers):
        results = []
        for at in numbers:
            np.random.seed(at)
            results.append([step(getattr(it, name), at) for name, (_, step) in kinds.items()])
        return results

    first, second, capture = restarted(
        lambda: {name: make() for name, (make, _) in kinds.items()}, lambda it: run(it, range(steps))
    )
    assert not capture.unsaved
    assert run(second, range(steps, steps + 5)) == run(first, range(steps, steps + 5))


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_state_goes_on(name):
    assert_goes_on({name: KINDS[name]}, 5)


@settings(max_examples=25)
@given(names=st.sets(st.sampled_from(sorted(KINDS)), min_size=2, max_size=6), steps=st.integers(1, 9))
def test_any_mix_of_kinds_goes_on_from_any_step(names, steps):
    assert_goes_on({name: KINDS[name] for name in sorted(names)}, steps)


def test_a_pass_with_worker_processes_goes_on_with_its_rows_and_its_noise(monkeypatch):
    monkeypatch.setattr(iterators.Pass, "_push_next", iterators.Pass._push_next)
    iterators.seed_workers(lambda: [np.random.randint(1000)], lambda seeds, number: np.random.seed(seeds[0] + number))
    assert_goes_on({"loader": (lambda: with_pass(num_workers=1), again_when_used_up)}, 4)


def test_what_cannot_be_saved_is_named_if_the_script_will_read_it():
    variables = argparse.Namespace()
    baseline = Baseline(roots(variables), Kinds([]))
    vars(variables).update(iterator=mx.io.NDArrayIter(np.ones(3)), locks=[threading.Lock()])
    assert Capture(roots(variables), baseline, Texts()).unsaved == ["iterator (a NDArrayIter)", "locks[...] (a lock)"]
    assert not Capture(roots(variables), baseline, Texts(), unread={"iterator", "locks"}).unsaved


def test_a_variable_that_each_iteration_assigns_first_is_known_to_be_unread():
    def at_each_fetch():
        while True:
            frame = sys._getframe(1)
            yield frames.unread(frame.f_code, frame.f_lasti)

    carried = 0
    sometimes = 0
    for unread in at_each_fetch():
        fresh = carried
        if fresh:
            sometimes = 1
        carried = fresh + sometimes + 1
        if carried > 2:
            break
        found = unread
    assert "fresh" in found and not {"carried", "sometimes", "found"} & found


def test_no_key_is_saved_and_those_that_the_loop_has_used_come_back():
    def set_up():
        return {
            "args": argparse.Namespace(key="first-key"),
            "login": ("me", "from-a-file"),
            "all": {"a": "from-a-file"},
        }

    def change(it):
        it.headers = {"Authorization": f"Bearer {it.args.key}"}

    first, second, capture = restarted(set_up, change, Texts({"$KEY": "first-key"}))
    assert vars(first) == vars(second)
    assert not any(word in bytes(blob) for blob in capture.blobs.values() for word in (b"first-key", b"from-a-file"))


@pytest.mark.parametrize(("takes_new", "rate"), [(False, 1), (True, 2)])
def test_new_settings_hold_only_where_changes_are_allowed(takes_new, rate):
    rates = itertools.count(1)

    def set_up():
        rate = next(rates)
        return {"args": argparse.Namespace(rate=rate, done=0), "optimizer": mx.optimizer.SGD(learning_rate=rate)}

    _, it, _ = restarted(set_up, lambda it: setattr(it.args, "done", 7), takes_new=takes_new)
    assert (it.args.rate, it.optimizer.lr, it.args.done) == (rate, rate, 7)


def test_a_generator_that_cannot_get_there_again_is_reported():
    first, second = (argparse.Namespace(source=(row for row in range(rows))) for rows in (9, 2))
    baselines = [Baseline(roots(each), Kinds([])) for each in (first, second)]
    list(itertools.islice(first.source, 5))
    capture = Capture(roots(first), baselines[0], Texts())
    assert restore(capture.description, capture.blobs, baselines[1], Texts()).lost == ["source"]


def test_what_the_loop_has_changed_in_a_class_or_a_module_comes_back(monkeypatch):
    starts = itertools.count()

    def set_up():
        config = types.ModuleType("config")
        vars(config).update(__file__=__file__, rate=1.0, steps=[1, 2], started=next(starts))
        monkeypatch.setitem(sys.modules, "config", config)
        return {"config": config, "Settings": type("Settings", (), {"rate": 1.0})}

    def change(it):
        it.config.rate = it.config.steps.pop() / 4
        it.Settings.rate /= 4

    _, second, _ = restarted(set_up, change)
    assert (second.config.rate, second.config.steps, second.config.started, second.Settings.rate) == (0.5, [1], 1, 0.25)


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count(1, 0.5),
        lambda: iter([5, 6, 7, 8, 9, 10]),
        lambda: iter(range(4)),
        lambda: iter({"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}.items()),
        lambda: itertools.cycle("abc"),
        lambda: enumerate(itertools.chain([0.1] * 2, itertools.repeat(0.01))),
    ],
)
def test_pythons_own_iterators_go_on(make):
    first, second, _ = restarted(lambda: {"items": make()}, lambda it: [next(it.items) for _ in range(4)])
    assert list(itertools.islice(second.items, 5)) == list(itertools.islice(first.items, 5))


def test_generators_closures_and_state_dicts():
    class Stateful:
        def __init__(self):
            self.counter = itertools.count()

        def state_dict(self):
            return {"next": self.counter.__reduce__()[1][0]}

        def load_state_dict(self, state):
            self.counter = itertools.count(state["next"])

    def set_up():
        count = 0

        def tick():
            nonlocal count
            count += 1
            return count

        generators = [np.random.RandomState(), np.random.default_rng(), random.Random()]
        return {"tick": tick, "kept": Stateful(), "generators": generators}

    def draw(it):
        return [it.tick(), next(it.kept.counter), *(each.random() for each in it.generators)]

    first, second, _ = restarted(set_up, draw)
    assert draw(first) == draw(second)


@pytest.mark.parametrize("kind", ["NDArrayIter", "PrefetchingIter", "CSVIter", "DataLoader"])
def test_an_iterator_goes_on_with_its_order_and_remainder(kind, tmp_path):
    np.savetxt(tmp_path / "rows.csv", rows := np.arange(11.0))

    def set_up():
        shuffling = mx.io.NDArrayIter(rows, batch_size=3, shuffle=True, last_batch_handle="roll_over")
        makers = {
            "NDArrayIter": lambda: shuffling,
            "PrefetchingIter": lambda: mx.io.PrefetchingIter(shuffling),
            "CSVIter": lambda: mx.io.CSVIter(data_csv=str(tmp_path / "rows.csv"), data_shape=(1,), batch_size=3),
            "DataLoader": lambda: mx.gluon.data.DataLoader(rows, 3, shuffle=True, last_batch="rollover"),
        }
        return {"source": makers[kind]()}

    def one_pass(it):
        seen = [(each if kind == "DataLoader" else each.data[0]).asnumpy().tolist() for each in it.source]
        getattr(it.source, "reset", lambda: None)()
        return seen

    first, second, _ = restarted(set_up, lambda it: [one_pass(it) for _ in range(2)])
    passes = []
    for it in (first, second):
        np.random.seed(0)
        passes.append([one_pass(it) for _ in range(2)])
    assert passes[0] == passes[1]


def convolutions():
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Conv2D(32, 2), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dense(2))
    net.initialize()
    return net


@pytest.mark.parametrize("kvstore", [None, "local"])
def test_a_block_trains_on_after_inference_and_with_a_copy_and_a_trainer_that_the_loop_made(kvstore):
    rows = mx.nd.array(np.random.RandomState(0).randn(4, 16, 5, 5))

    def step(it):
        with mx.autograd.record():
            cost = it.net(rows).square()
        cost.backward()
        it.trainer.step(4)

    def change(it):
        store = kvstore and mx.kv.create(kvstore)
        it.trainer = mx.gluon.Trainer(it.net.collect_params(), "adam", kvstore=store)
        it.net.hybridize()
        it.teacher = convolutions()
        it.teacher(rows)
        step(it)
        it.net(rows).wait_to_read()

    first, second, _ = restarted(lambda: {"net": convolutions()}, change)
    for it in (first, second):
        step(it)
    assert_same_bits(loops.weights_of(second.net), loops.weights_of(first.net))
    assert second.teacher(rows).asnumpy().tolist() == first.teacher(rows).asnumpy().tolist()


def test_a_symbol_that_the_loop_has_made_comes_back_and_a_blocks_trace_is_not_needed():
    def set_up():
        net = mx.gluon.nn.Dense(2, in_units=3)
        net.initialize()
        net.hybridize()
        return {"net": net, "symbols": []}

    def change(script):
        script.net(mx.nd.ones((1, 3)))
        script.symbols.append(mx.sym.var("data") * 3)

    first, second, capture = restarted(set_up, change)
    assert capture.unsaved == []
    assert second.symbols[0].eval(data=mx.nd.ones(1))[0].asscalar() == 3
    assert (second.net(mx.nd.ones((1, 3))) == first.net(mx.nd.ones((1, 3)))).asnumpy().all()


def test_weights_that_the_script_updates_by_itself():
    def set_up():
        weight = mx.nd.ones(300_000)
        weight.attach_grad("add")
        return {"weight": weight}

    def step(it):
        with mx.autograd.record():
            cost = it.weight.square()
        cost.backward()
        it.weight[:] -= 0.1 * it.weight.grad

    first, second, _ = restarted(set_up, step)
    for it in (first, second):
        step(it)
    assert first.weight[0].asscalar() == second.weight[0].asscalar() != 1


def test_a_bucketing_module_trains_on_in_a_bucket_that_the_restart_has_not_bound():
    def set_up():
        module = mx.mod.BucketingModule(lambda key: (nets.mlp(), ["data"], ["softmax_label"]), 4)
        module.bind([("data", (4, 6))], [("softmax_label", (4,))])
        module.init_params()
        module.init_optimizer(optimizer="adam")
        return {"module": module}

    def step(it):
        shapes = {"provide_data": [("data", (2, 6))], "provide_label": [("softmax_label", (2,))]}
        it.module.forward_backward(mx.io.DataBatch([mx.nd.ones((2, 6))], [mx.nd.ones(2)], bucket_key=2, **shapes))
        it.module.update()

    first, second, _ = restarted(set_up, step)
    for it in (first, second):
        step(it)
    assert_same_bits(second.module.get_params()[0], first.module.get_params()[0])


def test_a_description_can_name_nothing_outside_the_users_code_and_mxnet():
    nodes = [
        {"kind": "opaque", "path": None, "definition": ["os", "system"]},
        {"kind": "opaque", "path": None, "definition": [__name__, "os.getcwd"]},
        {"kind": "object", "path": None, "class": ["subprocess", "Popen"]},
        {"kind": "object", "path": None, "class": [__name__, "Record"]},
    ]
    text = json.dumps({"variables": [{str(at): {"node": at} for at in range(4)}], "nodes": nodes})
    (found,) = restore("it", {"it": np.frombuffer(text.encode(), np.uint8)}, Baseline([], Kinds([])), Texts()).variables
    assert list(found) == ["3"] and os.system not in found.values()
