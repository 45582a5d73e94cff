"""What a pass leaves in Python, and what a callback changes, hold as they do on one device."""

import collections
import sys
import threading
import time
from unittest import mock

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import events
from tests.support import nets
from tests.support.changes import CROSS_ENTROPY, FIT, X, fit, plain, sgd, y
from tests.support.nets import at_step, local, nn, notices, of_kind, start_values
from tests.support.oracle import assert_close, assert_same_bits, train_symbol
from tests.support.simulation import Cluster

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
THIS = sys.modules[__name__]
PASSES = 0
BETA = 0.0


class Remembering(nn.Block):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.dense = nn.Dense(3, in_units=6)
        self.kept = 0
        self.queue = collections.deque(maxlen=2)
        self.counts = np.zeros(1)
        self.random = np.random.RandomState(0)
        mx.random.seed(1)
        self.initialize(mx.init.Xavier())

    def forward(self, x):
        return self.use(self, self.dense(x))


def counting(block, out):
    block.kept += 1
    return out * (1 + (block.kept > 5))


def carrying(block, out):
    out = out + block.kept
    block.kept = out.detach().mean(0) / 2
    return out


def counting_in_an_array(block, out):
    block.kept = block.kept + mx.nd.ones(1)
    return out * block.kept / 4


def counting_in_place(block, out):
    block.counts += 1
    return out * block.counts[0] / 4


def queueing(block, out):
    earlier = sum(block.queue, mx.nd.zeros_like(out))
    block.queue.append(out.detach() / 4)
    return out + earlier


def drawing(block, out):
    return out * block.random.uniform(0.5, 1.5)


def counting_in_a_global(block, out):
    global PASSES
    PASSES += 1
    return out * PASSES / 4


def showing(block, out):
    block.kept = out
    return out


def caching(block, out):
    if not hasattr(block, "offsets"):
        block.offsets = mx.nd.arange(3) / 3
    return out + block.offsets


STATEFUL = [counting, carrying, counting_in_an_array, counting_in_place, queueing, drawing, counting_in_a_global]


def fresh(use):
    THIS.PASSES = 0
    return Remembering(use)


def state_of(block):
    arrays = [block.kept, *block.queue, block.counts, PASSES, block.random.get_state()[2]]
    return np.concatenate([np.ravel(each.asnumpy() if hasattr(each, "asnumpy") else each) for each in arrays])


@pytest.mark.parametrize("use", STATEFUL)
def test_a_block_with_python_state_runs_whole_and_ends_with_that_state(use):
    expected = plain(fresh(use))
    state = state_of(expected)
    block = fresh(use)
    (line,) = notices(fit(block))
    assert line.startswith("each batch runs whole on one worker, because it keeps Python state")
    assert_close(block, expected)
    np.testing.assert_allclose(state_of(block), state, atol=1e-5)


@pytest.mark.parametrize("use", STATEFUL)
def test_python_state_keeps_its_bits_through_deaths_and_a_resume(use, tmp_path):
    calm = fit(fresh(use)).model
    state = state_of(calm.net)
    cluster = Cluster([3])
    kills = [at_step(2, lambda: cluster.board.crash("worker-0")), at_step(3, lambda: cluster.board.crash("server-0"))]
    first = fit(fresh(use), *kills, at_step(5, lambda: False), fleet=cluster, checkpoint=tmp_path)
    assert [each.replayed > 0 for each in of_kind(first.events, events.MemberLost)] == [False, True]
    resumed = fit(fresh(use), checkpoint=tmp_path).model
    assert_same_bits(resumed, calm)
    np.testing.assert_array_equal(state_of(resumed.net), state)


@pytest.mark.parametrize("use", [showing, caching])
def test_what_a_pass_only_shows_or_caches_is_no_state(use):
    block = fresh(use)
    assert notices(fit(block, lambda event: None)) == []
    assert_close(block, plain(fresh(use)))


def test_validation_sees_the_state_and_async_mode_hands_it_on():
    def warming(block, out):
        block.kept += mx.autograd.is_training()
        return out * block.kept

    block = fresh(warming)
    trainer = local(raymx.Model(block, loss=CROSS_ENTROPY), 3, optimizer=sgd(), kvstore="dist_async")
    result = trainer.fit(X, y, eval_data=(X, y), **FIT)
    assert_close(block, plain(fresh(warming)))
    assert result.history[1]["val-cross-entropy"] == pytest.approx(result.model.score(X, y)["cross-entropy"])


def test_a_symbols_loss_keeps_its_state_too():
    class Annealed:
        calls = 0

        def __call__(self, scores, label):
            self.calls += 1
            return CROSS_ENTROPY(scores, label) * self.calls / 4

    block = fresh(showing).dense
    values = {name: each.data() for name, each in block.collect_params().items()}
    loss = Annealed()
    model = raymx.Model(block(mx.sym.var("data")), loss=loss, arg_params=values)
    got = local(model, 3, optimizer=sgd(), normalize_by=12).fit(X, y, **FIT).model
    assert loss.calls == 8
    assert_close(dict(enumerate(got.arg_params.values())), plain(block, Annealed()))


class Tempered(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.first = nn.Dense(5, "tanh", in_units=6)
        self.last = nn.Dense(3, in_units=5)
        self.first.bias.grad_req = "null"
        mx.random.seed(1)
        self.initialize(mx.init.Xavier())

    def hybrid_forward(self, F, x):
        return self.last(self.first(x)) / self.temperature


def annealed(scores, label):
    return CROSS_ENTROPY(scores, label) + BETA * scores.square().sum(1)


def prune(block, optimizer, step):
    block.last.weight.set_data(block.last.weight.data() * (block.last.weight.data().abs() > 0.4))


def clip_in_place(block, optimizer, step):
    mx.nd.clip(block.first.weight.data(), -0.3, 0.3, out=block.first.weight.data())


def freeze_for_a_while(block, optimizer, step):
    block.last.collect_params().setattr("grad_req", "null" if step < 6 else "write")


def at_3(change):
    return lambda block, optimizer, step: change(block, optimizer) if step == 3 else None


CHANGES = {
    "pruning": prune,
    "clipping in place": clip_in_place,
    "freezing for a while": lambda *given: freeze_for_a_while(*given) if given[2] in (2, 6) else None,
    "thawing": at_3(lambda block, sgd: setattr(block.first.bias, "grad_req", "write")),
    "lr_mult": at_3(lambda block, sgd: setattr(block.last.bias, "lr_mult", 7)),
    "wd_mult": at_3(lambda block, sgd: setattr(block.last.weight, "wd_mult", 30)),
    "wd": at_3(lambda block, sgd: setattr(sgd, "wd", 0.5)),
    "momentum": lambda block, sgd, step: setattr(sgd, "momentum", 1 / (step + 1)),
    "clip_gradient": at_3(lambda block, sgd: setattr(sgd, "clip_gradient", 0.01)),
    "the scheduler": at_3(lambda block, sgd: setattr(sgd.lr_scheduler, "final_lr", 0.4)),
    "an attribute": at_3(lambda block, sgd: setattr(block, "temperature", 0.2)),
    "a global of the loss": at_3(lambda block, sgd: setattr(THIS, "BETA", 0.3)),
}


def with_change(name, *callbacks, is_plain=False, **options):
    THIS.BETA = 0.0
    block = Tempered()
    optimizer = sgd()
    if is_plain:
        return plain(block, annealed, optimizer, lambda step: CHANGES[name](block, optimizer, step) if name else None)

    def change(event):
        if isinstance(event, events.StepDone):
            CHANGES[name](block, optimizer, event.step)

    return fit(block, change, *callbacks, loss=annealed, optimizer=optimizer, **options)


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_callback_changes_holds_from_the_next_step(name):
    expected = with_change(name, is_plain=True)
    assert_close(with_change(name).model, expected)
    with pytest.raises(AssertionError):
        assert_close(with_change(None, is_plain=True), expected)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_keeps_its_bits_through_a_death_and_a_resume(name, tmp_path):
    calm = with_change(name).model
    cluster = Cluster([3])
    faults = [at_step(4, lambda: cluster.board.crash("server-0")), at_step(5, lambda: False)]
    assert of_kind(with_change(name, *faults, fleet=cluster, checkpoint=tmp_path).events, events.MemberLost)
    assert_same_bits(with_change(name, checkpoint=tmp_path).model, calm)


def test_a_hybridized_block_is_traced_anew_and_validated_as_it_is_then():
    block = Tempered()
    block.hybridize()
    trainer = local(raymx.Model(block, loss=CROSS_ENTROPY), 3, optimizer=sgd())
    result = trainer.fit(
        X, y, eval_data=(X, y), callbacks=at_step(3, lambda: setattr(block, "temperature", 0.2)), **FIT
    )
    assert_close(block, with_change("an attribute", is_plain=True))
    assert result.history[1]["val-cross-entropy"] == pytest.approx(result.model.score(X, y)["cross-entropy"])


def test_an_array_that_a_callback_has_kept_is_the_one_in_training():
    def halving(block):
        weight = block.last.weight.data()

        def halve(_):
            weight[:] = weight / 2

        return halve

    block = Tempered()
    trainer = local(raymx.Model(block, loss=CROSS_ENTROPY), 3, optimizer=sgd())
    trainer.fit(X, y, batch_end_callback=halving(block), **FIT)
    expected = Tempered()
    assert_close(block, plain(expected, after_step=halving(expected)))


def test_a_callback_that_only_listens_costs_no_snapshot_and_no_new_job():
    cluster = Cluster([3])
    loads, snaps = (cluster.record(kind) for kind in (raymx.protocol.Load, raymx.protocol.Snap))
    fit(Tempered(), lambda event: None, fleet=cluster)
    assert (len(loads), len(snaps)) == (4, 1)


def test_a_symbols_weights_as_an_epochs_callback_leaves_them():
    def halve(epoch, symbol, arg_params, aux_params):
        arg_params["fc1_weight"][:] /= 2
        arg_params["fc2_bias"] = mx.nd.ones(3)

    values = start_values(nets.mlp(), data=X.shape)
    got = local(raymx.Model(nets.mlp(), arg_params=values)).fit(X, y, epoch_end_callback=halve, **FIT).model
    for epoch in range(2):
        values = train_symbol(nets.mlp(), values, X, y, 12, 1)
        halve(epoch, None, values, {})
    assert_close(got, values)


def test_a_change_that_no_checkpoint_can_hold_is_asked_for_again(tmp_path):
    block = fresh(showing)
    fit(block, at_step(2, lambda: setattr(block, "use", caching)), at_step(5, lambda: False), checkpoint=tmp_path)
    with pytest.raises(raymx.CheckpointError, match="had set 'layer 1.use' to a caching.*before calling fit"):
        fit(fresh(showing), checkpoint=tmp_path)
    assert fit(fresh(caching), checkpoint=tmp_path).steps == 8


@pytest.mark.parametrize("kind", [mock.Mock, mock.MagicMock])
def test_any_callable_is_a_callback(kind, tmp_path):
    spies = [kind(return_value=None) for _ in range(3)]
    names = ["callbacks", "batch_end_callback", "epoch_end_callback"]
    local(nets.mlp(), checkpoint=tmp_path).fit(X, y, **dict(zip(names, spies)), **FIT)
    assert [spy.call_count for spy in spies[1:]] == [8, 2]
    assert sum(isinstance(call.args[0], events.StepDone) for call in spies[0].call_args_list) == 8
    assert spies[0].method_calls == []


class WarmedUp(mx.lr_scheduler.LRScheduler):
    def __init__(self, factor):
        super().__init__()
        self.stages = [mx.lr_scheduler.FactorScheduler(3, factor, base_lr=0.1)]
        self.ramp = lambda update: min(1, update / 4)

    def __call__(self, update):
        return self.ramp(update) * self.stages[0](update)


def test_a_scheduler_that_holds_objects_is_compared_by_their_fields(tmp_path):
    schedulers = [WarmedUp(0.5), WarmedUp(0.5), WarmedUp(0.9)]  # All are alive, so their addresses differ.

    def train(scheduler):
        trainer = local(nets.mlp(), 1, optimizer_params={"lr_scheduler": scheduler}, checkpoint=tmp_path)
        return trainer.fit(X, y, num_epoch=1, batch_size=8).model

    assert_same_bits(train(schedulers[0]), train(schedulers[1]))
    with pytest.raises(raymx.CheckpointError, match=r"lr_scheduler was .*'factor': 0\.5.* is now .*'factor': 0\.9"):
        train(schedulers[2])


def test_reading_the_rate_from_a_thread_changes_nothing():
    class Slow(mx.lr_scheduler.CosineScheduler):
        def __call__(self, update):
            time.sleep(0.001)  # It lets the other thread in.
            return super().__call__(update)

    def train(is_read):
        trainer = local(nets.mlp(), 1, optimizer_params={"lr_scheduler": Slow(96, base_lr=0.1)})
        done = threading.Event()
        rates = []

        def read():
            while is_read and not done.wait(0.0005):
                rates.append(trainer.learning_rate)

        thread = threading.Thread(target=read)
        thread.start()
        model = trainer.fit(X, y, num_epoch=2, batch_size=1).model
        done.set()
        thread.join()
        assert rates == sorted(rates, reverse=True) and (len(set(rates)) > 3) == is_read
        return model

    assert_same_bits(train(True), train(False))
