"""One-device scripts under `raymx.parallel`, in local mode, against their run in plain MXNet."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet import autograd, gluon
from mxnet.gluon import nn

import raymx
from raymx import events
from raymx.one_device.block_calls import BlockPlanner
from raymx.protocol import one_device
from tests.support import habits
from tests.support.habits import CROSS_ENTROPY, X, batches, in_parallel, network, notices, plainly, train
from tests.support.nets import of_kind
from tests.support.oracle import assert_close, assert_same_bits
from tests.support.simulation import Cluster

SCALE = 1.0
TEACHERS = []


def follows_its_plain_run(habit, *arguments, **options):
    """Returns the lines of the log that say why something has stayed in the script's process, and the others."""
    got, told = in_parallel(habit, *arguments, **options)
    assert_close(got, plainly(habit, *arguments))
    lines = notices(told)
    return [each for each in lines if "because" in each], [each for each in lines if "is cut over" in each]


@pytest.mark.parametrize("hybridizes", [False, True])
@pytest.mark.parametrize("habit", habits.GLUON)
def test_a_gluon_habit_is_cut_and_follows_its_plain_run(habit, hybridizes):
    stayed, cut = follows_its_plain_run(habit, hybridizes)
    assert cut and bool(stayed) == (habit is habits.rows_mixed_at_the_end and not hybridizes), stayed


@pytest.mark.parametrize("habit", habits.MODULES)
def test_a_modules_habit_is_cut_and_follows_its_plain_run(habit):
    assert follows_its_plain_run(habit) == ([], ["a Module's pass is cut over the workers"])


LAYERS = {
    "batch norm": nn.BatchNorm,
    "layer norm": nn.LayerNorm,
    "dropout that is off": lambda: nn.Dropout(0),
    "softmax over the rows": lambda: nn.HybridLambda(lambda F, x: F.softmax(x, axis=0)),
    "rows turned round": lambda: nn.HybridLambda(lambda F, x: x + F.reverse(x, axis=0)),
    "a share that is held back": lambda: nn.HybridLambda(lambda F, x: x + F.BlockGrad(x)),
    "swish": nn.Swish,
}
LOSSES = {
    "for each row": lambda block, rows, labels: CROSS_ENTROPY(block(rows), labels),
    "pairs": lambda block, rows, labels: mx.nd.dot(block(rows), block(rows + 1).T).log_softmax().diag(),
    "the hardest": lambda block, rows, labels: CROSS_ENTROPY(block(rows), labels).max(),
    "a penalty": lambda block, rows, labels: block(rows).square().mean() + block[0].weight.data().abs().sum() / 9,
    "on itself": lambda block, rows, labels: block(mx.nd.tile(block(rows), (1, 2))).square(),
    "with a call that is dropped": lambda block, rows, labels: [block(-rows), block(rows)][1].square(),
}


def drawn_loop(layers, loss, hybridizes, request, batch_size, update):
    block = network(*(LAYERS[each]() for each in layers), hybridizes=hybridizes)
    trained = [each for each in block.collect_params().values() if each.grad_req != "null"]
    for each in trained:
        each.grad_req = request
    trainer = gluon.Trainer(trained, "sgd", {"learning_rate": 0.02, "momentum": 0.5}, update_on_kvstore=False)
    for step, (rows, labels) in enumerate(gluon.data.DataLoader(list(zip(X[:22], habits.y)), batch_size, shuffle=True)):
        with autograd.record():
            cost = LOSSES[loss](block, rows, labels)
        cost.backward()
        if update == "clipped":
            gluon.utils.clip_global_norm([each.grad() for each in trained], 0.5)
        if update == "by hand":
            for each in trained:
                each.data()[:] -= 0.002 * each.grad()
        elif step % 2 or request == "write":
            trainer.step(len(rows))
            block.collect_params().zero_grad()
        mx.nd.waitall()
    # The order in which MXNet takes two batches into its running statistics is not fixed.
    return [each.data() for each in trained]


@settings(max_examples=40)
@given(
    layers=st.lists(st.sampled_from(sorted(LAYERS)), max_size=3),
    loss=st.sampled_from(sorted(LOSSES)),
    hybridizes=st.booleans(),
    request=st.sampled_from(["write", "add"]),
    batch_size=st.sampled_from([6, 7, 11]),
    update=st.sampled_from(["plain", "clipped", "by hand"]),
    slots=st.lists(st.integers(1, 2), min_size=1, max_size=3),
    slices=st.integers(2, 7),
)
def test_any_loop_on_any_workers(layers, loss, hybridizes, request, batch_size, update, slots, slices):
    arguments = (layers, loss, hybridizes, request, batch_size, update)
    got, _ = in_parallel(drawn_loop, *arguments, workers=raymx.Workers(sum(slots), slices=slices), fleet=Cluster(slots))
    assert_close(got, plainly(drawn_loop, *arguments), 1e-4)


class Odd(nn.Block):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.inner = network()
        self.kept = 0

    def forward(self, x, *others):
        return self.use(self, x, *others)


def counts(block, x):
    block.kept += 1
    return block.inner(x) / block.kept


def remembers_an_output(block, x):
    block.kept = block.inner(x)
    return block.kept


def remembers_the_rows(block, x):
    block.kept = len(x)
    return block.inner(x)


def changes_its_input(block, x):
    with autograd.pause():
        x *= 2
    return block.inner(x)


def assigns(block, x):
    with autograd.pause():
        block.inner[0].bias.set_data(mx.nd.ones(8))
    return block.inner(x)


def in_the_scripts_process_only(block, x):
    assert threading.current_thread() is threading.main_thread(), "no licence here"
    return block.inner(x)


STAYING = {
    "keeps Python state": counts,
    "keeps Python state ('layer": remembers_an_output,
    "keeps something of its batch": remembers_the_rows,
    "changes its arguments": changes_its_input,
    "assigns to its parameters": assigns,
    "no licence here": in_the_scripts_process_only,
    "mixes rows": lambda block, x: block.inner(x).softmax(axis=0),
    "a sum or a mean over the rows": lambda block, x: block.inner(x - x.mean(0)),
    "reads an array's values": lambda block, x: block.inner(x / x.abs().max().asscalar()),
    "draws from NumPy": lambda block, x: block.inner(x * np.random.rand()),
    "hold for all its rows": lambda block, x: block.inner(x * mx.nd.random.uniform(shape=(1, 6))),
    "depends on the number of rows": lambda block, x: block.inner(x) / len(x),
    "prints": lambda block, x: print(end=".") or block.inner(x),
}


@pytest.mark.parametrize("reason", STAYING)
def test_a_call_that_cannot_be_cut_stays_and_its_layers_are_cut(reason, capsys):
    def habit():
        block = Odd(STAYING[reason])
        return [*train(block), block.kept]

    stayed, cut = follows_its_plain_run(habit)
    assert reason in stayed[0] and cut == ["a HybridSequential within it is cut over the workers"]
    assert capsys.readouterr().out == ("." * 16 if reason == "prints" else "")


def test_a_block_that_does_not_pickle_stays():
    def habit():
        block = Odd(lambda block, x: block.inner(x))
        block.kept = threading.Lock()
        return train(block)

    assert "does not pickle" in follows_its_plain_run(habit)[0][0]


def test_an_array_with_a_gradient_outside_the_parameters():
    def habit():
        block = Odd(lambda block, x: block.inner(x) * block.kept)
        block.kept = mx.nd.ones(3)
        block.kept.attach_grad()
        return [*train(block), block.kept.grad]

    assert "holds an array that autograd follows" in follows_its_plain_run(habit)[0][0]


class Student(nn.Dense):
    def forward(self, x):
        return super().forward(x) + TEACHERS[-1](x)


def test_a_block_that_only_the_code_of_another_names():
    def habit():
        TEACHERS.append(network())
        student = Student(3)
        student.initialize()
        return train(student, after=lambda step: TEACHERS[-1][0].bias.set_data(mx.nd.full(8, step)))

    assert "a Block that it does not hold" in follows_its_plain_run(habit)[0][0]


def test_a_global_or_an_argument_that_changes_holds_at_once():
    def set_scale(step):
        global SCALE
        SCALE = 1 + step % 3

    def habit():
        set_scale(0)
        block = Odd(lambda block, x, power, mask: block.inner(x * mask) * SCALE**power)
        powers = iter(range(99))
        mask = mx.nd.arange(6)
        return train(block, lambda x, y: CROSS_ENTROPY(block(x, next(powers) % 2, mask), y), after=set_scale)

    assert follows_its_plain_run(habit) == ([], ["the Odd 'odd0' is cut over the workers"])


def test_hooks_see_what_they_see_in_plain_mxnet():
    def habit(is_inner):
        block = Odd(lambda block, x: block.inner(x))
        seen = []
        (block.inner[1] if is_inner else block).register_forward_hook(lambda _, given, out: seen.extend([*given, out]))
        return [*train(block), *seen]

    assert follows_its_plain_run(habit, False)[0] == []
    stayed, cut = follows_its_plain_run(habit, True)
    assert "has a layer with a hook" in stayed[0] and cut == ["a Dense within it is cut over the workers"]


def test_a_monitor_sees_the_whole_batch():
    def habit():
        monitor = mx.monitor.Monitor(1, pattern=".*fc1_output")
        module = mx.mod.Module(habits.nets.mlp())
        module.bind([("data", X.shape)], [("softmax_label", (len(X),))])
        module.init_params()
        module.install_monitor(monitor)
        monitor.tic()
        module.forward(mx.io.DataBatch([mx.nd.array(X)], [mx.nd.array(habits.y)]))
        return [float(text) for _, _, text in monitor.toc()]

    assert "has a Monitor" in follows_its_plain_run(habit)[0][0]


def gradient_penalty(block, rows):
    rows.attach_grad()
    return autograd.grad(block(rows), [rows], create_graph=True)[0].square().sum()


def test_a_second_derivative():
    def habit():
        block = nn.Sequential()
        block.add(nn.Dense(8), nn.Lambda("sigmoid"), nn.Dense(1))
        block.initialize(mx.init.Xavier())
        block(mx.nd.array(X))
        return train(block, lambda rows, labels: gradient_penalty(block, rows), ignore_stale_grad=True)

    assert "may need a second derivative" in follows_its_plain_run(habit)[0][0]


def test_a_second_derivative_that_was_not_foreseen_is_refused():
    def habit():
        block = network()
        rows = mx.nd.array(X)
        block(rows)
        rows.attach_grad()
        with autograd.record():
            autograd.grad(block(rows), rows, None, None, True)

    with pytest.raises(raymx.InputError, match="a second derivative was asked of a call that has been cut"):
        in_parallel(habit)


def test_a_loss_scaler_sees_gradients_overflow():
    def habit():
        from mxnet.contrib.amp.loss_scaler import LossScaler

        block = network()
        scaler = LossScaler()
        overflows = []
        for (rows, labels), scale in zip(batches(), [1, 1, 3e38, 1]):
            with autograd.record():
                cost = CROSS_ENTROPY(block(rows), labels) * scale * 99
            cost.backward()
            overflows.append(scaler.has_overflow(list(block.collect_params().values())))
        assert overflows == [False, False, True, False]
        return [scaler.loss_scale]

    assert follows_its_plain_run(habit)[1]


def test_threads_that_each_run_a_pass():
    def habit():
        blocks = [network(), network()]
        for each in blocks:
            each(mx.nd.array(X))

        def run(block):
            with autograd.record():
                cost = block(mx.nd.array(X)).square()
            cost.backward()
            return block[0].weight.grad().copy()

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, blocks))

    assert len(follows_its_plain_run(habit)[1]) == 2


def with_dropout(seed):
    block = network(nn.Dropout(0.5), outputs=1)
    block(mx.nd.ones((1, 6)))
    mx.random.seed(seed)
    with autograd.train_mode():
        return [block(mx.nd.ones((12, 6))) for _ in range(2)]


def test_each_slice_and_call_draws_its_own_masks_from_the_scripts_seed():
    first, again, other = (in_parallel(with_dropout, seed)[0] for seed in (1, 1, 2))
    assert_same_bits(first, again)
    assert (
        len({each[call][start : start + 4].tobytes() for each in (first, other) for call in (0, 1) for start in (0, 4)})
        == 8
    )


def test_a_small_call_that_keeps_growing_is_seldom_traced_and_cut_once_it_pays():
    block = nn.Dense(512, in_units=512, prefix="growing")
    block.initialize()
    told = []
    with (
        mock.patch.object(BlockPlanner, "plan", autospec=True, side_effect=BlockPlanner.plan) as plan,
        raymx.parallel(2, local_mode=True, callbacks=told.append),
    ):
        for rows in range(1, 101):
            block(mx.nd.ones((rows, 512)))
        assert plan.call_count <= 5
        block(mx.nd.ones((4096, 512)))
    assert notices(told)[1] == "the Dense 'growing' is cut over the workers"


def test_only_a_call_that_pays_is_cut():
    class Slow(nn.Dense):
        def forward(self, x):
            time.sleep(0.001 * len(x))
            return super().forward(x)

    blocks = {
        "small": nn.Dense(8, prefix="small"),
        "wide": nn.Dense(1024, prefix="wide"),
        "slow": Slow(8, prefix="slow"),
    }
    told = []
    with raymx.parallel(2, local_mode=True, callbacks=told.append):
        for name, block in blocks.items():
            block.initialize()
            for _ in range(2):
                block(mx.nd.ones((32 if name == "slow" else 1024, 1024 if name == "wide" else 6)))
    assert notices(told)[:3] == [
        "the Dense 'small' runs in the script's process, because it is too small to pay for being cut",
        "the Dense 'wide' is cut over the workers",
        "the Slow 'slow' is cut over the workers",
    ]
    assert notices(told)[3].endswith("% of the script's time was in passes that were cut")


def test_its_events_and_its_end():
    def habit():
        assert (raymx.rank(), raymx.size()) == (0, 1)
        with pytest.raises(raymx.RaymxError, match="within another"), raymx.parallel(2, local_mode=True):
            pass
        return train(network(hybridizes=True))

    _, told = in_parallel(habit)
    steps = of_kind(told, events.StepDone)
    assert [(each.step, each.rows, each.workers) for each in steps] == [
        (step, 4 if step % 4 == 0 else 12, 3) for step in range(1, 9)
    ]
    assert all(sum(each.phases.values()) == pytest.approx(each.seconds) and each.phases["compute"] for each in steps)
    assert [each.workers for each in of_kind(told, events.FitStarted)] == [3]
    assert (told[-1].reason, told[-1].step) == ("finished", 8)


def test_a_backward_pass_after_its_end_is_refused():
    block = network(hybridizes=True)
    with habits.all_calls_pay(), raymx.parallel(2, local_mode=True), autograd.record():
        cost = block(mx.nd.array(X))
    with pytest.raises(raymx.RaymxError, match="within the same raymx.parallel"):
        cost.backward()


def test_what_the_script_drops_is_freed_everywhere():
    def used():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    def habit():
        counts = []
        for _ in range(6):
            block = network(hybridizes=True)
            train(block)
            with autograd.record():
                block(mx.nd.array(X))
            counts.append(used())
        assert counts[-1] <= counts[2]
        return []

    cluster = Cluster([1, 1])
    forgotten = cluster.record(one_device.Forget)
    in_parallel(habit, workers=2, fleet=cluster)
    assert len({call for each in forgotten for call in each.message.calls}) > 12


class Noted(gluon.data.Dataset):
    threads = set()

    def __init__(self, transform):
        self.transform = transform
        self.scale = 1

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        self.threads.add(threading.current_thread().name)
        return self.transform(self, X[row] * self.scale), row


def counting(data_set, row):
    data_set.scale += 1
    return row


LOADING = {
    "": lambda data_set, row: mx.nd.array(row),
    "draws from the script's": lambda data_set, row: row + np.random.rand(),
    "draws from the script's random": lambda data_set, row: mx.nd.array(row) + mx.nd.random.uniform(),
    "changes the data set": counting,
}


@pytest.mark.parametrize("reason", LOADING)
def test_shard_has_the_workers_load_what_they_can_load_alike(reason):
    def habit():
        data_set = Noted(LOADING[reason])
        loader = raymx.shard(gluon.data.DataLoader(data_set, 12, shuffle=True))
        seen = [len(loader)]
        for batch in loader:
            seen += batch
            data_set.scale += 1
        return seen

    Noted.threads.clear()
    got, told = in_parallel(habit)
    assert (
        ("MainThread" in Noted.threads)
        == bool(reason)
        == any("loads the rows itself" in each for each in notices(told))
    )
    assert reason in " ".join(notices(told))
    assert_same_bits(got, plainly(habit))


def test_a_loaders_own_workers_give_way_to_rows_that_repeat():
    def habit():
        loader = gluon.data.DataLoader(Noted(LOADING["draws from the script's"]), 12, num_workers=1, thread_pool=True)
        return [rows - mx.nd.array(X[ids.asnumpy()]) for rows, ids in raymx.shard(loader)]

    first, _ = in_parallel(habit, workers=raymx.Workers(1, slices=3))
    assert_same_bits(first, in_parallel(habit)[0])
    assert len(np.unique(np.concatenate([first[batch][:, 0] for batch in range(4)]).round(5))) == len(X)
