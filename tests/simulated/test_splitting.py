"""Which batches are cut, joined for their loss, or run whole; and that each gives the one-device answer."""

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import events
from raymx import protocol as m
from tests.support import nets
from tests.support.nets import blobs, local, nn, notices, of_kind, start_values
from tests.support.oracle import assert_close, assert_same_bits, train_block, train_symbol
from tests.support.simulation import Cluster

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
nd = mx.nd
X, y = blobs(48)
PARAMS = {"learning_rate": 0.1, "momentum": 0.9}
CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()
SEQUENCES = np.random.RandomState(0).randn(48, 4, 6).astype("float32")


def started(block, data=X):
    mx.random.seed(1)
    block.initialize(mx.init.Xavier())
    block(nd.array(data[:24]))
    return block


def dense(kind=nn.Dense):
    return started(kind(3, in_units=6))


def fit(block, loss, labels=y, workers=3, batch_size=24, data=X, **options):
    trainer = local(raymx.Model(block, loss=loss), workers, optimizer_params=PARAMS, **options)
    return trainer.fit(data, labels, num_epoch=1, batch_size=batch_size, shuffle=False, layout="rowmajor")


def plain(block, loss, labels=y, batch_size=24, data=X, step=None):
    def loss_of(net, rows, label):
        return loss(net(rows), label)

    return train_block(block, loss_of, [data, labels], batch_size, 1, "sgd", PARAMS, step)


def way_of(result):
    text = " ".join(notices(result))
    return "whole" if "runs whole" in text else "halves" if "joined for the loss" in text else "slices"


# Each gets rows of shape (4, 6), as a sequence of four steps.
def time_first(F, x):
    return F.swapaxes(x, 0, 1)


def heads_first(F, x):
    return F.reshape(F.swapaxes(F.reshape(x, (0, 0, 2, 3)), 1, 2), (-3, 0, 0))


KEEP_ROWS_APART = {
    "softmax over steps": lambda F, x: F.softmax(x, axis=1),
    "layer statistics": lambda F, x: F.broadcast_sub(x, F.mean(x, axis=0, exclude=True, keepdims=True)),
    "attention": lambda F, x: F.batch_dot(F.softmax(F.batch_dot(x, x, transpose_b=True)), x),
    "heads among the rows": lambda F, x: F.reshape(F.softmax(heads_first(F, x)), (-4, -1, 2, 0, 0)),
    "a mask for each head": lambda F, x: F.reshape(
        F.broadcast_mul(heads_first(F, x), F.repeat(F.slice_axis(x, 2, 0, 1), 2, 0)), (-1, 24)
    ),
    "time first": lambda F, x: time_first(F, F.SequenceReverse(F.cumsum(time_first(F, x), axis=0))),
    "flat, time first": lambda F, x: time_first(
        F, F.reshape(F.softmax(F.reshape(time_first(F, x), (-1, 6))), (4, -1, 6))
    ),
    "steps joined along the rows": lambda F, x: time_first(
        F, F.reshape(F.concat(*F.split(x, 4, axis=1, squeeze_axis=True), dim=0), (4, -1, 6))
    ),
    "sorted values": lambda F, x: x * F.topk(x, k=2, ret_typ="mask"),
    "ones like the rows": lambda F, x: F.where(x > 0, x, F.ones_like(x)),
    "a constant for each step": lambda F, x: F.broadcast_add(x, F.reshape(F.arange(4), (1, 4, 1))),
}
MIX_ROWS = {
    "softmax over rows": lambda F, x: F.softmax(x, axis=0),
    "batch statistics": lambda F, x: F.broadcast_sub(x, F.mean(x, axis=0, keepdims=True)),
    "a global maximum": lambda F, x: F.broadcast_div(x, F.reshape(F.max(x), (1, 1, 1))),
    "reversed": lambda F, x: x + F.reverse(x, axis=0),
    "reversed by a step": lambda F, x: x + F.slice(x, begin=(None,), end=(None,), step=(-1,)),
    "a running sum": lambda F, x: F.cumsum(x, axis=0),
    "a product of rows": lambda F, x: F.dot(F.dot(F.flatten(x), F.flatten(x), transpose_b=True), F.flatten(x)) / 99,
    "attention across rows": lambda F, x: time_first(
        F, F.batch_dot(F.softmax(F.batch_dot(time_first(F, x), time_first(F, x), transpose_b=True)), time_first(F, x))
    ),
    "a reshape for a transpose": lambda F, x: F.reshape(time_first(F, x), (-1, 4, 6)),
    "two orders of flat rows": lambda F, x: F.reshape(
        F.reshape(x, (-1, 6)) + F.reshape(time_first(F, x), (-1, 6)), (-1, 24)
    ),
    "pairs of rows": lambda F, x: F.reshape(F.softmax(F.reshape(x, (-1, 48))), (-1, 24)),
    "the row's number": lambda F, x: F.broadcast_mul(x, F.reshape(F.contrib.arange_like(x, axis=0), (-1, 1, 1)) / 9),
    "the first row": lambda F, x: F.broadcast_add(x, F.slice_axis(x, 0, 0, 1)),
    "the batch size written in": lambda F, x: F.reshape(x, (24, -1)),
}
IMPERATIVE = {
    "indexing along steps": ("slices", lambda x: x[:, 1:3] * x[:, -1].expand_dims(1)),
    "zeros for each row": ("slices", lambda x: x + nd.zeros((len(x), 4, 6))),
    "a reshape by the rows": ("slices", lambda x: x.reshape(len(x), -1)),
    "a constant from NumPy": ("slices", lambda x: x * nd.array(np.arange(6))),
    "divided by the rows": ("whole", lambda x: x / len(x)),
    "the rows as an array": ("whole", lambda x: x / nd.array([len(x)])),
    "a branch on the rows": ("whole", lambda x: x.tanh() if len(x) > 16 else x),
    "a branch on values": ("whole", lambda x: x / x.abs().max().asscalar()),
    "through NumPy": ("whole", lambda x: x - nd.array(x.asnumpy().mean(0))),
    "a loop over rows": ("whole", lambda x: nd.stack(*[x[at] * (at % 2 + 1) for at in range(len(x))])),
    "rows picked by index": ("whole", lambda x: x + x[np.roll(np.arange(len(x)), 1)]),
    "it needs many rows": ("whole", lambda x: x + x[20]),
}


class Around(nn.HybridBlock):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.first = nn.Dense(6, flatten=False)
        self.last = nn.Dense(3)

    def hybrid_forward(self, F, x):
        return self.last(self.middle(F, F.tanh(self.first(x))))


@pytest.mark.parametrize("form", ["imperative", "hybridized", "symbol"])
@pytest.mark.parametrize("name", KEEP_ROWS_APART | MIX_ROWS)
def test_a_network_is_cut_just_where_it_keeps_its_rows_apart(name, form):
    block, expected = (started(Around((KEEP_ROWS_APART | MIX_ROWS)[name]), SEQUENCES) for _ in range(2))
    plain(expected, CROSS_ENTROPY, data=SEQUENCES)
    block.hybridize(form == "hybridized")
    if form == "symbol":
        values = {name: each.data() for name, each in block.collect_params().items()}
        model = raymx.Model(mx.sym.SoftmaxOutput(block(mx.sym.var("data")), name="softmax"), arg_params=values)
        result = local(model, 3, optimizer_params=PARAMS).fit(SEQUENCES, y, num_epoch=1, batch_size=24, shuffle=False)
        assert_close(dict(enumerate(result.model.arg_params.values())), expected)
    else:
        result = fit(block, CROSS_ENTROPY, data=SEQUENCES)
        assert_close(block, expected)
    assert way_of(result) == ("slices" if name in KEEP_ROWS_APART else "whole")


@pytest.mark.parametrize("name", IMPERATIVE)
def test_imperative_code_is_judged_at_the_real_sizes(name):
    way, middle = IMPERATIVE[name]
    block, expected = (started(Around(lambda F, x: middle(x)), SEQUENCES) for _ in range(2))
    assert way_of(fit(block, CROSS_ENTROPY, data=SEQUENCES)) == way
    assert_close(block, plain(expected, CROSS_ENTROPY, data=SEQUENCES))


def test_a_backward_pass_that_no_trace_shows_runs_whole():
    class Centred(mx.autograd.Function):
        def forward(self, x):
            return x.copy()

        def backward(self, gradient):
            return gradient - gradient.mean(0, keepdims=True)

    block, expected = (started(Around(lambda F, x: Centred()(x)), SEQUENCES) for _ in range(2))
    assert way_of(fit(block, CROSS_ENTROPY, data=SEQUENCES)) == "whole"
    assert_close(block, plain(expected, CROSS_ENTROPY, data=SEQUENCES))


def test_numpys_noise_is_drawn_once_for_the_batch():
    def train(workers):
        return fit(
            started(Around(lambda F, x: x * np.random.rand()), SEQUENCES), CROSS_ENTROPY, y, workers, data=SEQUENCES
        )

    result = train(3)
    assert "draws from NumPy" in notices(result)[0]
    assert_same_bits(result.model, train(1).model)


def test_only_the_batch_whose_slices_are_too_small_runs_whole():
    block, expected = (started(Around(lambda F, x: F.squeeze(x) + 1), SEQUENCES) for _ in range(2))
    cluster = Cluster([3])
    orders = cluster.record(m.Train)
    result = fit(block, CROSS_ENTROPY, data=SEQUENCES, batch_size=22, fleet=cluster)
    assert [each.message.total for each in orders] == [3] * 6 + [1]
    assert notices(result)[0].startswith("a batch of 4 rows runs whole on one worker, because the network")
    assert_close(block, plain(expected, CROSS_ENTROPY, batch_size=22, data=SEQUENCES))


def test_no_pass_has_more_rows_than_a_slice():
    cluster = Cluster([2])
    orders = cluster.record(m.Train)
    fit(dense(), lambda out, label: by_class(out, label).mean(), workers=raymx.Workers(2, slices=8), fleet=cluster)
    assert {each.stop - each.start for order in orders for each in order.message.slices} == {3}
    assert not any(order.message.is_together for order in orders)


def by_class(scores, label):
    return -nd.pick(scores.log_softmax(), label)


def over_known(scores, label):
    known = label >= 0
    return (by_class(scores, label) * known).sum() / nd.maximum(known.sum(), 1)


def as_in_ssd(scores, label):
    """A value for each row, over a count that is read in Python."""
    return by_class(scores, label) / max(1, (label > 0).sum().asscalar())


def contrastive(z, label):
    z = nd.L2Normalization(z)
    own = nd.eye(len(z))
    log_p = (nd.dot(z, z.T) * 5 - own * 1e4).log_softmax()
    same = (label.reshape(-1, 1) == label.reshape(1, -1)) - own
    return -(log_p * same).sum(1) / same.sum(1).clip(1, 1e4)


def hardest_triplets(z, label):
    distances = (z.expand_dims(0) - z.expand_dims(1)).square().sum(2)
    same = label.reshape(-1, 1) == label.reshape(1, -1)
    return nd.relu((distances * same).max(1) - (distances + 1e4 * same).min(1) + 1).mean()


def dice(scores, label):
    chances = scores.softmax()
    truth = nd.one_hot(label, 3)
    return 1 - (2 * (chances * truth).sum() + 1) / (chances.sum() + truth.sum() + 1)


def hardest_rows(scores, label):
    each = by_class(scores, label)
    return each * nd.topk(each.detach(), k=min(16, len(each)), ret_typ="mask")


def mined_in_numpy(scores, label):
    each = by_class(scores, label)
    return each[np.argsort(each.asnumpy())[-5:]].mean()


def with_loss_layer(scores, label):
    chances = nd.SoftmaxOutput(scores, label, use_ignore=True, normalization="valid")
    return -nd.pick(chances.log(), label) * (label >= 0)


# The way that each is computed, and what a Gluon loop would pass to `step`.
LOSSES = {
    "by row": (by_class, "slices", None),
    "sum": (lambda out, t: by_class(out, t).sum(), "slices", None),
    "mean": (lambda out, t: by_class(out, t).mean(), "slices", 1),
    "sum over the length": (lambda out, t: by_class(out, t).sum() / len(t), "slices", 1),
    "two means": (lambda out, t: by_class(out, t).mean() + 0.1 * out.square().mean(), "slices", 1),
    "Gluon's own mean": (mx.gluon.loss.PoissonNLLLoss(), "slices", 1),
    "a sum plus a mean": (lambda out, t: by_class(out, t).sum() + out.square().mean(), "halves", None),
    "mean over known labels": (over_known, "halves", 1),
    "that mean times the rows": (lambda out, t: over_known(out, t) * len(t), "halves", None),
    "as in SSD": (as_in_ssd, "halves", 1),
    "contrastive": (contrastive, "halves", None),
    "contrastive mean": (lambda out, t: contrastive(out, t).mean(), "halves", 1),
    "hardest triplets": (hardest_triplets, "halves", 1),
    "Dice": (dice, "halves", 1),
    "16 hardest rows": (hardest_rows, "halves", None),
    "only of a large batch": (lambda out, t: hardest_rows(out, t) if len(t) > 20 else by_class(out, t), "halves", None),
    "more rows than a slice has": (lambda out, t: by_class(out, t).topk(k=12, ret_typ="value").mean(), "halves", 1),
    "mined in NumPy": (mined_in_numpy, "halves", 1),
    "a loss layer": (with_loss_layer, "halves", None),
}


@pytest.mark.parametrize("form", ["block", "symbol"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_one_device_step_and_a_mean_is_not_divided_again(name, form):
    loss, way, step = LOSSES[name]
    labels = {"Gluon's own mean": np.abs(X[:, :3]), "mean over known labels": np.where(np.arange(48) < 30, -1, y)}
    labels = labels.get(name, y)
    block = dense()
    values = {"arg_params": {name: each.data() for name, each in block.collect_params().items()}}
    model = (
        raymx.Model(block, loss=loss)
        if form == "block"
        else raymx.Model(block(mx.sym.var("data")), loss=loss, **values)
    )
    options = {"num_epoch": 1, "batch_size": 24, "shuffle": False}
    result = local(model, 3, optimizer_params=PARAMS).fit(X, labels, **options)
    expected = plain(dense(), loss, labels, step=step)
    np.testing.assert_allclose(result.model.predict(X), expected(nd.array(X)).asnumpy(), atol=2e-5)
    assert way_of(result) == way
    assert any("is a mean already" in each for each in notices(result)) == (step == 1)
    alone = local(raymx.Model(dense(), loss=loss), 1, optimizer_params=PARAMS).fit(X, labels, **options)
    assert result.history[0]["train-loss"] == pytest.approx(alone.history[0]["train-loss"], rel=1e-4)


def test_a_single_number_that_may_be_either_is_refused_until_the_user_says():
    def loss(scores, label):
        return by_class(scores, label).sum() / float((label.asnumpy() >= 0).sum())

    with pytest.raises(raymx.InputError, match="cannot tell whether it is a sum or a mean.*normalize_by=1"):
        fit(dense(), loss)
    assert_close(fit(dense(), loss, normalize_by=1).model, plain(dense(), loss, step=1))


def test_normalize_by_holds_for_a_mean_for_a_symbol_and_for_a_short_batch():
    mean = LOSSES["mean"][0]
    assert_close(fit(dense(), mean, normalize_by=24).model, plain(dense(), mean))
    values = start_values(nets.mlp(), data=X.shape)
    trainer = local(raymx.Model(nets.mlp(), arg_params=values), normalize_by=np.float32(5))
    got = trainer.fit(X, y, num_epoch=1, batch_size=20, shuffle=False).model
    assert_close(got, train_symbol(nets.mlp(), values, X, y, 20, 1, "sgd", {"rescale_grad": 1 / 5}))


@pytest.mark.parametrize("first", [None, 5])
def test_a_resumed_run_divides_by_what_it_did(first, tmp_path):
    def train(*callbacks, **options):
        trainer = local(raymx.Model(dense(), loss=LOSSES["mean"][0]), **options)
        return trainer.fit(X, y, num_epoch=2, batch_size=12, callbacks=callbacks).model

    train(nets.at_step(3, lambda: False), checkpoint=tmp_path, normalize_by=first)
    assert_same_bits(train(checkpoint=tmp_path), train(normalize_by=first))


@pytest.mark.parametrize(("reduce", "way", "step"), [(nd.sum, "halves", None), (nd.mean, "slices", 1)])
def test_a_penalty_on_the_blocks_weights_counts_once(reduce, way, step):
    def penalised(block):
        return lambda scores, label: reduce(by_class(scores, label)) + 0.3 * block.weight.data().square().sum()

    block = dense()
    expected = dense()
    assert way_of(fit(block, penalised(block))) == way
    assert_close(block, plain(expected, penalised(expected), step=step))


class Tempered(nn.Block):
    """A loss that has a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.scale = self.params.get("scale", shape=(1,), init=mx.init.One())
        self.initialize()

    def forward(self, z, label):
        return by_class(z, label) + contrastive(z + self.scale.data(), label) * self.scale.data().square()


def test_a_loss_that_mixes_rows_trains_its_own_parameter():
    loss = Tempered()
    block = dense()
    assert way_of(fit(block, loss)) == "halves"
    both = nn.Sequential()
    both.add(dense(), Tempered())
    train_block(both, lambda net, x, label: net[1](net[0](x), label), [X, y], 24, 1, "sgd", PARAMS)
    assert_close(block, both[0])
    assert_close(loss, both[1])


def test_a_loss_that_reads_what_the_block_has_kept_of_its_pass_runs_whole():
    class Keeping(nn.Dense):
        def forward(self, x):
            self.hidden = super().forward(x)
            return self.hidden.tanh()

    def decorrelating(block):
        return lambda out, label: by_class(out, label) + nd.dot(block.hidden.T, block.hidden).square().mean() / 999

    block, expected = (Keeping(3, in_units=6) for _ in range(2))
    for each in (block, expected):
        mx.random.seed(1)
        each.initialize(mx.init.Xavier())
    assert way_of(fit(block, decorrelating(block))) == "whole"
    assert_close(block, plain(expected, decorrelating(expected)))


@pytest.mark.parametrize("hybridize", [False, True])
def test_outputs_of_every_kind_are_joined_and_an_unused_head_is_left_alone(hybridize):
    class Many(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.scores = nn.Dense(3, flatten=False)
            self.unused = nn.Dense(2)

        def hybrid_forward(self, F, x):
            scores = self.scores(x)
            flat = F.reshape(time_first(F, scores), (-1, 3))
            return (
                flat,
                [F.mean(scores, axis=0), F.sum(scores, axis=0), F.arange(3)],
                F.argmax(scores, 2),
                self.unused(x),
            )

    def loss(outputs, label):
        flat, (mean, total, constant), picked, _ = outputs
        ranked = flat * nd.arange(len(flat)).reshape(-1, 1) / 99
        return ranked.square().sum() + (mean * total * constant).sum() / 9 + (picked[:, 0] * label).sum()

    block, expected = (started(Many(), SEQUENCES) for _ in range(2))
    for each in (block, expected):
        each.hybridize(hybridize)
    assert way_of(fit(block, loss, data=SEQUENCES)) == "halves"
    assert_close(block, plain(expected, loss, data=SEQUENCES))


def test_a_custom_loss_with_two_trained_inputs():
    class Apart(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0] - in_data[1])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], out_data[0] / len(out_data[0]))
            self.assign(in_grad[1], req[1], -out_data[0] / len(out_data[0]))

    @mx.operator.register("mean_apart")
    class Prop(mx.operator.CustomOpProp):
        def __init__(self):
            super().__init__(need_top_grad=False)

        def list_arguments(self):
            return ["left", "right"]

        def create_operator(self, *arguments):
            return Apart()

    data = mx.sym.var("data")
    left, right = (mx.sym.FullyConnected(data, num_hidden=2, name=name) for name in "ab")
    symbol = mx.sym.Custom(left, right, op_type="mean_apart")
    values = start_values(symbol, data=X.shape)
    cut, alone = (local(raymx.Model(symbol, arg_params=values), n).fit(X, batch_size=12, num_epoch=2) for n in (3, 1))
    assert way_of(cut) == "halves"
    assert_close(cut.model, alone.model)


class OwnLoss(nn.HybridBlock):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs
        self.scores = nn.Dense(3, in_units=6)
        self.other = nn.Dense(1, in_units=6)
        mx.random.seed(1)
        self.initialize(mx.init.Xavier())

    def hybrid_forward(self, F, x, label):
        scores = self.scores(x)
        return self.outputs(F, -F.pick(F.log_softmax(scores), label), scores, F.sum(self.other(x), axis=1), label)


ONE_LOSS = {
    "with its scores": lambda F, loss, scores, other, label: (loss, scores),
    "a mean, with its rows": lambda F, loss, scores, other, label: (F.mean(loss), loss),
    "a total, with its parts": lambda F, loss, scores, other, label: (loss + other, F.mean(loss), F.mean(other)),
    "with a prediction": lambda F, loss, scores, other, label: (loss + other, F.sigmoid(other)),
    "with its accuracy": lambda F, loss, scores, other, label: (loss, F.mean(F.argmax(scores, 1) == label)),
}
SEVERAL_LOSSES = {
    "two": lambda F, loss, scores, other, label: (loss, F.square(other - label)),
    "a penalty": lambda F, loss, scores, other, label: (loss, F.mean(F.abs(scores))),
    "the total last": lambda F, loss, scores, other, label: (loss, F.square(other), loss + F.square(other)),
}


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("name", ONE_LOSS | SEVERAL_LOSSES)
def test_a_block_that_returns_several_possible_losses_is_refused(name, hybridize):
    block = OwnLoss((ONE_LOSS | SEVERAL_LOSSES)[name])
    block.hybridize(hybridize)
    if name in SEVERAL_LOSSES:
        with pytest.raises(raymx.InputError, match="several arrays that may be losses.*output 1.*loss=lambda"):
            fit(block, None)
        return
    assert way_of(fit(block, None)) == "slices"
    step = 1 if "mean" in name else None
    expected = train_block(
        OwnLoss(ONE_LOSS[name]), lambda net, *given: net(*given)[0], [X, y], 24, 1, "sgd", PARAMS, step
    )
    assert_close(block, expected)


@pytest.mark.parametrize("kind", [m.Train, m.Push])
@pytest.mark.parametrize("victim", ["worker-0", "server-0"])
def test_a_simulated_death_leaves_the_bits_of_a_loss_that_mixes_rows(victim, kind):
    cluster = Cluster([3])
    seen = []
    fired = cluster.when(
        lambda to, packet: isinstance(packet.message, kind) and (seen.append(to) or len(seen) == 3),
        lambda: cluster.board.crash(victim),
    )
    result = fit(dense(), contrastive, batch_size=12, fleet=cluster)
    assert fired and of_kind(result.events, events.MemberLost)
    assert_same_bits(result.model, fit(dense(), contrastive, batch_size=12).model)
