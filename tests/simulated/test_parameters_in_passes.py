"""Passes that assign to parameters, and losses that call other Blocks, against a plain Gluon loop."""

import pickle

import mxnet as mx
import pytest

import raymx
from raymx import events
from tests.support.assigning_blocks import Assigning, critic_run, layers, normalise, with_critic
from tests.support.changes import CROSS_ENTROPY, FIT, X, fit, plain, sgd, y
from tests.support.nets import at_step, local, nn, notices, of_kind
from tests.support.oracle import assert_close, assert_same_bits
from tests.support.simulation import Cluster

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")


def follow(block, x, rate=0.5):
    for own, followed in zip(*(each.collect_params().values() for each in (block.teacher, block.student))):
        own.set_data(own.data() + rate * (followed.data() - own.data()))


def follow_now_and_then(block, x):
    block.calls += 1
    if block.calls % 5 == 0:
        follow(block, x, 1)


def halve_through_a_view(block, x):
    view = block.student[0].weight.data().reshape(-1)
    view *= 0.9


def shrink_an_embedding(block, x):
    block.embedding.weight.set_data(block.embedding.weight.data() / 2)


def start_from_the_data(block, x):
    if not block.calls:
        block.student[0].bias.set_data(-mx.nd.dot(block.student[0].weight.data(), x.mean(0)))
    block.calls = 1


def count(block, x):
    block.whole.set_data(block.whole.data() + 1)


def count_in_floats(block, x):
    block.real.set_data(block.real.data() + 1)


ASSIGNMENTS = [follow, follow_now_and_then, normalise, halve_through_a_view, shrink_an_embedding, start_from_the_data]
ASSIGNMENTS += [count, count_in_floats]


@pytest.mark.parametrize("assign", ASSIGNMENTS)
def test_what_a_pass_assigns_to_a_parameter_holds_through_a_death_and_a_resume(assign, tmp_path):
    calm = fit(Assigning(assign)).model
    assert_close(calm, plain(Assigning(assign)))
    cluster = Cluster([2, 1])
    faults = [at_step(3, lambda: cluster.board.crash("server-0")), at_step(6, lambda: False)]
    assert of_kind(fit(Assigning(assign), *faults, fleet=cluster, checkpoint=tmp_path).events, events.MemberLost)
    assert_same_bits(fit(Assigning(assign), checkpoint=tmp_path).model, calm)


@pytest.mark.parametrize("is_same_trainer", [False, True])
def test_a_run_whose_first_pass_alone_assigns_is_resumed_whole(is_same_trainer, tmp_path):
    def trainer():
        model = raymx.Model(Assigning(start_from_the_data), loss=CROSS_ENTROPY)
        return local(model, 3, optimizer=sgd(), checkpoint=tmp_path)

    first = trainer()
    first.fit(X, y, callbacks=at_step(2, lambda: False), **FIT)
    resumed = (first if is_same_trainer else trainer()).fit(X, y, **FIT)
    assert any("runs whole" in each for each in notices(resumed))
    assert_same_bits(resumed.model, fit(Assigning(start_from_the_data)).model)


def test_a_counter_in_a_list_is_no_log():
    def warming():
        steps = [0]

        def loss(scores, label):
            steps[0] += 1
            return CROSS_ENTROPY(scores, label) * (1 + (steps[0] > 4))

        return loss

    assert_close(fit(layers(), loss=warming()).model, plain(layers(), warming()))


def test_a_list_that_is_only_appended_to_is_no_state():
    log = []
    assert notices(fit(layers(), loss=lambda scores, label: log.append(1) or CROSS_ENTROPY(scores, label))) == []


def test_batch_norm_in_predict_mode():
    class Frozen(nn.Block):
        def __init__(self):
            super().__init__()
            self.layers = layers(nn.BatchNorm(in_channels=8))

        def forward(self, x):
            with mx.autograd.predict_mode():
                return self.layers(x)

    assert_close(fit(Frozen()).model, plain(Frozen()))


def test_a_layer_that_a_callback_adds_holds_and_a_resume_asks_for_it(tmp_path):
    def grown():
        block = layers()
        return block, at_step(3, lambda: block.add(nn.Activation("tanh")))

    expected = layers()
    plain(expected, after_step=lambda step: expected.add(nn.Activation("tanh")) if step == 3 else None)
    fit(*grown(), at_step(5, lambda: False), checkpoint=tmp_path)
    with pytest.raises(raymx.CheckpointError, match="had set 'layers' to a list of .*before calling fit"):
        fit(layers(), checkpoint=tmp_path)
    block = layers()
    block.add(nn.Activation("tanh"))
    assert_close(fit(block, checkpoint=tmp_path).model, expected)


@pytest.mark.parametrize("hybridizes", [False, True])
@pytest.mark.parametrize("judges_labels", [False, True])
def test_a_block_that_the_loss_calls_is_used_but_neither_trained_nor_saved(hybridizes, judges_labels):
    model = critic_run(hybridizes, judges_labels, local_mode=True)
    assert (len(model.arg_params), model.aux_params) == (4, {})
    assert pickle.loads(pickle.dumps(model)).score(X, y) == model.score(X, y)


def test_two_parameters_of_one_name_are_refused():
    with pytest.raises(raymx.InputError, match="both named 'net_dense0_weight'.*another prefix"):
        fit(layers(prefix="net_"), loss=with_critic(prefix="net_")[1])


def hardest_half(each):
    return mx.nd.topk(each, k=len(each) // 2, ret_typ="value").sum() / (len(each) // 2)


MEANS = {
    "a share of the rows": hardest_half,
    "a number of rows": lambda each: mx.nd.topk(each, k=5, ret_typ="value").sum() / 5,
    "the batch size": lambda each: each.sum() / 12,
    "weights": lambda each: (each * mx.nd.full(each.shape, 1 / len(each))).sum(),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_that_is_written_out_is_not_divided_again(name):
    def loss(scores, label):
        return MEANS[name](CROSS_ENTROPY(scores, label))

    assert_close(fit(layers(), loss=loss).model, plain(layers(), lambda *given: loss(*given) * 12))


def test_a_fill_whose_value_follows_the_rows_is_not_cut():
    def loss(scores, label):
        weights = mx.nd.zeros_like(label)
        weights[:] = len(label)
        return CROSS_ENTROPY(scores, label) * weights / 8

    assert_close(fit(layers(), loss=loss).model, plain(layers(), loss))


def test_a_symbol_whose_label_picks():
    block = layers()
    scores = block(mx.sym.var("data"))
    values = {name: each.data() for name, each in block.collect_params().items()}
    model = raymx.Model(
        mx.sym.MakeLoss(-mx.sym.pick(scores.log_softmax(), mx.sym.var("softmax_label"))), arg_params=values
    )
    got = local(model, 3, optimizer=sgd(), normalize_by=12).fit(X, y, **FIT).model
    assert_close(dict(enumerate(got.arg_params.values())), plain(block))
