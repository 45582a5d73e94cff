"""Drawn networks, losses, labels and slicings. Every draw equals plain MXNet on one device."""

from typing import NamedTuple

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raymx
from tests.support.nets import local, nn, notices
from tests.support.oracle import assert_close, batches_of, train_block, train_module, values_of

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
gluon = mx.gluon.loss
CLASSES = 4
STEPS = 3
BODIES = st.sampled_from(["dense", "dense", "convolution", "recurrent", "mixing"])
MISSING = st.sampled_from(["none", "random", "first", "last"])
SEEDS = st.integers(0, 1000)
BATCH_SIZES = st.integers(5, 24)
WORKERS = st.sampled_from(
    [2, 3, 4, raymx.Workers(2, slices=5), raymx.Workers(1, slices=3), raymx.Workers(3, work_load_list=[1, 5, 2])]
)
PARAMS = {"learning_rate": 0.1, "momentum": 0.9}


class Labels:
    """Some rows may lack a label: at random, in a run at the start, or only in the last batch."""

    def __init__(self, rows, seed, missing):
        self.rows = rows
        self.random = np.random.RandomState(seed)
        places = np.arange(rows)
        self.is_missing = {
            "none": places < 0,
            "random": self.random.rand(rows) < 0.25,
            "first": places < rows // 2,
            "last": places == rows - 1,
        }[missing]

    def classes(self, ignored=None, shape=()):
        classes = self.random.randint(CLASSES, size=(self.rows, *shape))
        return (
            classes if ignored is None else np.where(self.is_missing.reshape(-1, *[1] * len(shape)), ignored, classes)
        )

    def probabilities(self):
        return self.random.dirichlet(np.ones(CLASSES), self.rows)

    def numbers(self):
        return self.random.randn(self.rows, CLASSES)

    def signs(self, *shape):
        return self.random.choice([-1, 1], (self.rows, *shape))

    def bits(self):
        return (self.signs(CLASSES) + 1) / 2

    def weights(self):
        return (~self.is_missing * self.random.uniform(0.5, 2, self.rows))[:, None]


class Case(NamedTuple):
    loss: object
    labels: object  # A function of Labels, giving a list of arrays.
    step: int | None = None  # What a Gluon loop passes to `step`, if not the rows.
    mixes_rows: bool = False


def by_class(scores, label):
    return -mx.nd.pick(scores.log_softmax(), label)


def over_known(scores, label, factor=1):
    return by_class(scores, label) * (label >= 0) / mx.nd.maximum((label >= 0).sum(), 1) * factor


def over_class_weights(scores, label):
    weights = 1 + label * label
    return (by_class(scores, label) * weights).sum() / weights.sum()


def hardest_half(scores, label):
    each = by_class(scores, label)
    return each * mx.nd.topk(each.detach(), k=(len(each) + 1) // 2, ret_typ="mask")


def are_same(label):
    return label.reshape(-1, 1) == label.reshape(1, -1)


def contrastive(z, label):
    return -(mx.nd.dot(z, z.T).log_softmax() * are_same(label)).sum(1) / are_same(label).sum(1)


def all_triplets(z, label):
    distances = (z.expand_dims(0) - z.expand_dims(1)).square().sum(2)
    is_valid = are_same(label).expand_dims(2) * (1 - are_same(label)).expand_dims(1)
    margins = mx.nd.relu(distances.expand_dims(2) - distances.expand_dims(1) + 1)
    return (margins * is_valid).sum() / (is_valid.sum() + 1)


def dice(scores, truth):
    chances = scores.sigmoid()
    return 1 - (2 * (chances * truth).sum(0) / (chances + truth).sum(0)).mean()


def ranking(scores, target):
    return ((scores[:, :1] - scores[:, :1].T) * (target[:, :1] - target[:, :1].T).sign()).sigmoid().mean()


def as_sequence(scores):
    return mx.nd.stack(scores, scores.tanh(), scores * 0.5, axis=1)


GLUON_LOSSES = {
    gluon.L2Loss: Case(gluon.L2Loss(), lambda y: [y.numbers(), y.weights()]),
    gluon.L1Loss: Case(gluon.L1Loss(weight=0.5), lambda y: [y.numbers()]),
    gluon.HuberLoss: Case(gluon.HuberLoss(), lambda y: [y.numbers()]),
    gluon.SigmoidBinaryCrossEntropyLoss: Case(gluon.SigmoidBCELoss(), lambda y: [y.bits(), y.weights()]),
    gluon.SoftmaxCrossEntropyLoss: Case(gluon.SoftmaxCELoss(), lambda y: [y.classes(-1), y.weights()]),
    gluon.KLDivLoss: Case(gluon.KLDivLoss(from_logits=False), lambda y: [y.probabilities()]),
    gluon.HingeLoss: Case(gluon.HingeLoss(), lambda y: [y.signs(CLASSES)]),
    gluon.SquaredHingeLoss: Case(gluon.SquaredHingeLoss(), lambda y: [y.signs(CLASSES)]),
    gluon.LogisticLoss: Case(gluon.LogisticLoss(), lambda y: [y.signs(CLASSES)]),
    gluon.TripletLoss: Case(gluon.TripletLoss(), lambda y: [y.numbers(), y.numbers()]),
    gluon.PoissonNLLLoss: Case(gluon.PoissonNLLLoss(), lambda y: [y.classes(shape=(CLASSES,))], 1),
    gluon.CosineEmbeddingLoss: Case(gluon.CosineEmbeddingLoss(), lambda y: [y.numbers(), y.signs()]),
    gluon.CTCLoss: Case(lambda out, y: gluon.CTCLoss()(as_sequence(out), y), lambda y: [y.classes(shape=(1,)) % 3]),
    gluon.SDMLLoss: Case(lambda out, y: gluon.SDMLLoss()(out, y), lambda y: [y.numbers()], mixes_rows=True),
}
FUNCTIONS = {kind.__name__: case for kind, case in GLUON_LOSSES.items()} | {
    "soft labels": Case(gluon.SoftmaxCELoss(sparse_label=False), lambda y: [y.probabilities()]),
    "another batch axis": Case(gluon.L2Loss(batch_axis=1), lambda y: [y.numbers()], 1),  # A mean over the rows.
    "mean": Case(lambda out, y: by_class(out, y).mean(), lambda y: [y.classes()], 1),
    "sum": Case(lambda out, y: by_class(out, y).sum(), lambda y: [y.classes()]),
    "mean over known labels": Case(over_known, lambda y: [y.classes(-1)], 1),
    "that mean times the rows": Case(lambda out, y: over_known(out, y, len(y)), lambda y: [y.classes(-1)]),
    "weighted mean": Case(
        lambda out, y, w: (by_class(out, y) * w[:, 0]).sum() / (w.sum() + 1e-12),
        lambda y: [y.classes(), y.weights()],
        1,
    ),
    "a sum and a mean": Case(lambda out, y: (by_class(out, y), out.square().mean()), lambda y: [y.classes()]),
    "both in one": Case(
        lambda out, y: by_class(out, y).sum() + 9 * out.square().mean(), lambda y: [y.classes()], mixes_rows=True
    ),
    "class weights": Case(over_class_weights, lambda y: [y.classes()], 1, True),
    "centred": Case(
        lambda out, y: by_class(out - out.mean(0, keepdims=True), y), lambda y: [y.classes()], mixes_rows=True
    ),
    "hardest row": Case(lambda out, y: by_class(out, y).max(), lambda y: [y.classes()], mixes_rows=True),
    "hardest half": Case(hardest_half, lambda y: [y.classes()], mixes_rows=True),
    "contrastive": Case(contrastive, lambda y: [y.classes()], mixes_rows=True),
    "all triplets": Case(all_triplets, lambda y: [y.classes()], 1, True),
    "Dice": Case(dice, lambda y: [y.bits()], 1, True),
    "ranking": Case(ranking, lambda y: [y.numbers()], 1, True),
}
MIXES = [
    lambda x, label: mx.sym.square(mx.sym.dot(x, x - label, transpose_b=True)) / 99,
    lambda x, label: mx.sym.max(mx.sym.square(x - label), axis=0),
    lambda x, label: mx.sym.sum(mx.sym.square(x - label)) / (1 + mx.sym.sum(mx.sym.abs(x))),
    lambda x, label: mx.sym.softmax(x, axis=0) * label,
]


@st.composite
def loss_layers(draw):
    """A function from scores to a loss layer, and one from Labels to its label."""
    sym = mx.sym
    label = sym.var("softmax_label")
    options = {"normalization": draw(st.sampled_from(["null", "batch", "valid"]))}
    options["grad_scale"] = draw(st.sampled_from([1, 0.3]))
    kind = draw(
        st.sampled_from(
            ["classes"] * 3 + ["pixels", "words", "soft", "own", "own", "mixing", "mixing", "regression", "svm"]
        )
    )
    if kind in ("classes", "pixels", "words"):
        ignored = draw(st.sampled_from([-1, 0, 255]))
        uses_ignore = draw(st.booleans())
        options |= {"ignore_label": ignored, "use_ignore": uses_ignore, "smooth_alpha": draw(st.sampled_from([0, 0.1]))}
        options |= {"multi_output": kind == "pixels", "preserve_shape": kind == "words"}
        shape = () if kind == "classes" else (2,)
        axis = 2 if kind == "pixels" else 1
        return (
            lambda x: sym.SoftmaxOutput(sym.stack(x, x * x, axis=axis) if shape else x, label, **options),
            lambda y: y.classes(ignored if uses_ignore or ignored == 0 else None, shape),
        )
    if kind == "soft":
        return lambda x: sym.SoftmaxOutput(x, label, **options), Labels.probabilities
    if kind == "own":
        layer = draw(st.sampled_from([sym.MakeLoss, sym.make_loss]))
        reduce = draw(st.sampled_from([lambda x: x, sym.sum, sym.mean, lambda x: sym.relu(x - 1)]))
        options["valid_thresh"] = draw(st.sampled_from([0, 0.5]))
        return lambda x: layer(reduce(sym.square(x - label)), **options), Labels.numbers
    if kind == "mixing":
        mix = draw(st.sampled_from(MIXES))
        return lambda x: sym.MakeLoss(mix(x, label), **options), Labels.numbers
    if kind == "svm":
        is_linear = draw(st.booleans())
        return lambda x: sym.SVMOutput(x, label, use_linear=is_linear), Labels.classes
    layer = draw(st.sampled_from([sym.LinearRegressionOutput, sym.MAERegressionOutput, sym.LogisticRegressionOutput]))
    return lambda x: layer(x, label, grad_scale=options["grad_scale"]), Labels.bits


class Body(nn.HybridBlock):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.first = {"convolution": nn.Conv1D(3, 2), "recurrent": mx.gluon.rnn.GRU(3, layout="NTC", input_size=3)}.get(
            kind, nn.Dense(5)
        )
        self.out = nn.Dense(CLASSES)

    def hybrid_forward(self, F, x):
        hidden = F.tanh(self.first(x))
        if self.kind == "mixing":
            hidden = F.broadcast_mul(hidden, F.max(hidden, axis=0, keepdims=True))
        return self.out(hidden)


def started(kind, seed, X):
    mx.random.seed(seed)
    block = Body(kind)
    block.initialize(mx.init.Normal(0.4))
    block(mx.nd.array(X))
    return block


def judge(train, expected, body):
    """Running everything whole would give the right answer too, so that must be just for the network that mixes."""
    result = train()
    assert_close(result.model, expected, 1e-4)
    lines = " ".join(notices(result))
    assert ("each batch runs whole" in lines) == (body == "mixing"), lines
    return lines


def test_no_loss_of_gluons_is_left_out():
    assert set(GLUON_LOSSES) == {each for each in vars(gluon).values() if each in gluon.Loss.__subclasses__()}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=6)
@given(BODIES, st.booleans(), MISSING, SEEDS, BATCH_SIZES, WORKERS)
def test_loss_functions(name, body, hybridizes, missing, seed, batch_size, workers):
    case = FUNCTIONS[name]
    rows = STEPS * batch_size - seed % 3
    X = np.random.RandomState(seed).randn(rows, 2, 3)
    labels = case.labels(Labels(rows, seed, missing))
    block = started(body, seed, X)
    block.hybridize(hybridizes)

    def total(net, x, *given):
        parts = case.loss(net(x), *given)
        return sum(part.sum() for part in parts) if isinstance(parts, tuple) else parts

    def train():
        trainer = local(raymx.Model(block, loss=case.loss), workers, optimizer_params=PARAMS)
        return trainer.fit(X, labels, num_epoch=1, batch_size=batch_size, shuffle=False, layout="rowmajor")

    expected = train_block(started(body, seed, X), total, [X, *labels], batch_size, 1, "sgd", PARAMS, case.step)
    lines = judge(train, expected, body)
    assert not case.mixes_rows or body == "mixing" or "joined for the loss" in lines


@settings(max_examples=150)
@given(loss_layers(), BODIES.filter(lambda kind: kind != "recurrent"), MISSING, SEEDS, BATCH_SIZES, WORKERS)
def test_loss_layers(layer, body, missing, seed, batch_size, workers):
    rows = STEPS * batch_size - seed % 3
    X = np.random.RandomState(seed).randn(rows, 2, 3)
    y = layer[1](Labels(rows, seed, missing))
    block = started(body, seed, X)
    symbol = layer[0](block(mx.sym.var("data")))
    values = {name: each.data() for name, each in block.collect_params().items()}

    def train():
        trainer = local(raymx.Model(symbol, arg_params=values), workers, optimizer_params=PARAMS)
        return trainer.fit(X, y, num_epoch=1, batch_size=batch_size, shuffle=False, layout="rowmajor")

    expected = train_module(symbol, values, batches_of({"data": X}, {"softmax_label": y}, batch_size), "sgd", PARAMS)
    judge(train, values_of(expected), body)
