"""Blocks against gluon.Trainer, and buckets against BucketingModule."""

import gc
import pickle
import weakref

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx.network.symbol import runner
from tests.support import nets
from tests.support.blocks import CROSS_ENTROPY, Imperative, X, started, y
from tests.support.nets import at_step, images, local, nn
from tests.support.oracle import assert_close, assert_same_bits, train_block, train_module, values_of
from tests.support.sequences import lstm, sentences, wide_and_sparse
from tests.support.simulation import Cluster

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
PARAMS = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def dense(kind=nn.HybridSequential):
    block = kind()
    block.add(nn.Dense(8, "tanh"), nn.Dense(3))
    return block


def fit(block, data=X, labels=y, loss=CROSS_ENTROPY, optimizer="sgd", params=PARAMS, **model):
    trainer = local(
        raymx.Model(block, loss=loss, **model),
        3,
        optimizer=optimizer,
        optimizer_params=params,
        kvstore=raymx.Store(servers=2),
    )
    return trainer.fit(data, labels, num_epoch=2, batch_size=16, shuffle=False)


def reference(block, data=X, optimizer="sgd", params=PARAMS):
    return train_block(
        block, lambda net, x, label: CROSS_ENTROPY(net(x), label), [data, y[: len(data)]], 16, 2, optimizer, params
    )


def hybridized():
    block = dense()
    block.hybridize(static_alloc=True)
    return block


def symbol_block():
    return mx.gluon.SymbolBlock(nets.logits(), mx.sym.var("data"))


@pytest.mark.parametrize("make", [dense, lambda: dense(nn.Sequential), hybridized, Imperative, symbol_block])
def test_each_kind_of_block_ends_up_with_the_one_device_values(make):
    block = started(make())
    model = fit(block).model
    assert model.net is block
    assert_close(block, reference(started(make())))
    np.testing.assert_allclose(model.predict(X), block(mx.nd.array(X)).asnumpy(), atol=1e-6)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize("deferred", [False, True])
def test_a_block_without_values_is_initialised_from_the_seed(deferred):
    def trained(seed):
        block = dense()
        block.initialize(mx.init.Xavier()) if deferred else None
        local(raymx.Model(block, loss=CROSS_ENTROPY), seed=seed, optimizer_params={"learning_rate": 0}).fit(
            X, y, num_epoch=1
        )
        return block

    assert_same_bits(trained(1), trained(1))
    assert not np.array_equal(values_of(trained(1))[0], values_of(trained(2))[0])
    assert (np.abs(values_of(trained(1))[0]).max() > 0.01) == deferred  # Its own initializer, else Uniform(0.01).


def test_frozen_parameters_and_multipliers():
    def make():
        block = started(dense())
        block[0].weight.lr_mult = 0
        block[1].weight.wd_mult = 0
        block[0].bias.grad_req = "null"
        return block

    block = make()
    fit(block)
    assert_close(block, reference(make()))
    assert_same_bits({0: values_of(block)[0]}, {0: values_of(make())[0]})


def test_an_optimizer_instance_is_divided_by_the_rows_as_in_gluon():
    block = started(dense())
    fit(block, optimizer=mx.optimizer.Adam(rescale_grad=2, wd=0.1), params=None)
    assert_close(block, reference(started(dense()), X, mx.optimizer.Adam(rescale_grad=2, wd=0.1), None))


class TwoWays(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.kind = nn.Dense(3)
        self.size = nn.Dense(1)

    def hybrid_forward(self, F, left, right):
        return self.kind(left), self.size(F.concat(left, right, dim=1))


@pytest.mark.parametrize("reduce", [lambda losses: losses, mx.nd.mean], ids=["by row", "mean"])
def test_several_inputs_outputs_and_labels(reduce):
    def loss(outputs, kind, size):
        return reduce(CROSS_ENTROPY(outputs[0], kind) + (outputs[1].reshape(-1) - size) ** 2 / 10)

    arrays = [X[:, :2], X[:, 2:], y, X[:, 0]]
    block = started(TwoWays(), X[:, :2], X[:, 2:])
    result = fit(block, arrays[:2], arrays[2:], loss)
    expected = train_block(
        started(TwoWays(), *arrays[:2]),
        lambda net, a, b, *labels: loss(net(a, b), *labels),
        arrays,
        16,
        2,
        "sgd",
        PARAMS,
        1 if reduce is mx.nd.mean else None,
    )
    assert_close(block, expected)
    assert [each.shape for each in result.model.predict(arrays[:2])] == [(50, 3), (50, 1)]
    assert list(result.history[0]) == ["epoch", "seconds", "train-loss"]


class OwnLoss(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = dense()
        self.loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    def hybrid_forward(self, F, x, label):
        return self.loss(self.body(x), label), self.body(x)


def test_a_block_that_is_its_own_loss():
    block = started(OwnLoss(), X, y)
    model = fit(block, loss=None).model
    assert_close(block, reference(started(dense())))
    assert (
        model.score(X, y, eval_metric="acc")["accuracy"] == (block.body(mx.nd.array(X)).asnumpy().argmax(1) == y).mean()
    )


def test_a_block_without_any_loss_says_so():
    with pytest.raises(raymx.InputError, match="Without loss="):
        fit(started(dense()), loss=None)


class Teacher(mx.gluon.Block):
    """Runs its convolution outside autograd too, which reorders the weights in place."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(16, 3)
        self.norm = nn.BatchNorm(use_global_stats=True)
        self.out = nn.Dense(3)

    def forward(self, x):
        with mx.autograd.pause():
            calm = self.conv(x)
        return self.out(mx.nd.tanh(self.norm(self.conv(x)) + 0.1 * calm)) * 0.1


def test_inference_inside_a_training_pass_corrupts_no_weights():
    data = images(50)[0]
    block = started(Teacher(), data)
    fit(block, data)
    assert_close(block, reference(started(Teacher(), data), data), 1e-4)


def test_batch_norm_statistics_reach_the_block_and_the_saved_model(tmp_path):
    def make():
        block = nn.HybridSequential()
        block.add(nn.Dense(5), nn.BatchNorm(), nn.Dense(3))
        return started(block)

    block = make()
    model = (
        local(raymx.Model(block, loss=CROSS_ENTROPY), 1, optimizer_params=PARAMS)
        .fit(X[:48], y[:48], num_epoch=2, batch_size=16, shuffle=False)
        .model
    )
    assert_close(block, reference(make(), X[:48]))
    model.save(tmp_path / "net")
    plain = mx.gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), ["data"], str(tmp_path / "net-0000.params"))
    np.testing.assert_allclose(plain(mx.nd.array(X)).asnumpy(), model.predict(X), atol=1e-5)


def test_a_block_that_cannot_be_traced_saves_for_load_parameters(tmp_path):
    model = fit(started(Imperative())).model
    model.save(tmp_path / "net", 2)
    other = Imperative()
    other.load_parameters(str(tmp_path / "net-0002.params"))
    assert model.symbol is None
    assert_same_bits(other, model)


@pytest.mark.parametrize(
    "layer", [lambda: nn.Embedding(40, 4, sparse_grad=True), lambda: mx.gluon.contrib.nn.SparseEmbedding(40, 4)]
)
def test_sparse_embeddings(layer):
    def make(first):
        block = nn.Sequential()
        block.add(first, nn.Dense(3, in_units=8))
        block.initialize()
        for place, parameter in enumerate(block.collect_params().values()):
            parameter.set_data(mx.nd.array(np.random.RandomState(place).randn(*parameter.shape)))
        return block

    ids = np.random.RandomState(0).randint(40, size=(50, 2))
    block = make(layer())
    got = fit(block, ids, optimizer="adam", params={}).model.arg_params
    assert_close(dict(enumerate(got.values())), reference(make(nn.Embedding(40, 4, sparse_grad=True)), ids, "adam", {}))


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_buckets_against_bucketing_module(layout, monkeypatch):
    binds = []
    real = runner.Bound.__init__
    monkeypatch.setattr(
        runner.Bound,
        "__init__",
        lambda self, owner, graph, names, batch, purpose: (
            binds.append((owner, batch.bucket, batch.rows)),
            real(self, owner, graph, names, batch, purpose),
        )[1],
    )
    batches = sentences(layout)
    sym_gen = lstm(layout)
    module = mx.mod.BucketingModule(sym_gen, 7)
    shape = (6, 7) if layout == "NT" else (7, 6)
    module.bind(*([mx.io.DataDesc(name, shape, layout=layout)] for name in ("data", "softmax_label")))
    module.init_params(mx.init.Xavier())
    model = raymx.Model(sym_gen, arg_params=module.get_params()[0], default_bucket_key=7)
    module.init_optimizer(None, "sgd", {"learning_rate": 3.0, "rescale_grad": 1 / 6})
    for batch in batches * 2:
        module.forward_backward(batch)
        module.update()
    result = local(model, 3, optimizer_params={"learning_rate": 3.0}).fit(
        batches, num_epoch=2, eval_metric=mx.metric.Perplexity(0)
    )
    assert_close(result.model, module.get_params()[0])
    training = [bind for bind in binds if bind[2] == 2]
    assert max(map(training.count, training)) <= 2  # Once to train, and once to count the valid labels.
    expected = mx.metric.Perplexity(0)
    for batch in batches:
        module.forward(batch, is_train=False)
        expected.update(batch.label, module.get_outputs())
    assert result.model.score(batches, eval_metric=mx.metric.Perplexity(0))["perplexity"] == pytest.approx(
        expected.get()[1], rel=1e-4
    )


def test_a_time_major_regression_with_lengths_that_keep_changing(monkeypatch):
    monkeypatch.setattr(runner, "MOST_EXECUTORS", 3)
    symbol = mx.sym.LinearRegressionOutput(
        mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, flatten=False, name="fc"), name="lin"
    )
    random = np.random.RandomState(0)
    values = nets.start_values(symbol, data=(1, 1, 3))
    pairs = [
        ({"data": random.randn(length, 5, 3)}, {"lin_label": random.randn(length, 5, 2)})
        for length in [*range(2, 9), 2, 3]
    ]

    def described(named):
        return [mx.io.DataDesc(name, array.shape, layout="TNC") for name, array in named.items()]

    batches = [
        mx.io.DataBatch(
            [*data.values()], [*labels.values()], provide_data=described(data), provide_label=described(labels)
        )
        for data, labels in pairs
    ]
    trainer = local(raymx.Model(symbol, arg_params=values), 2, optimizer_params={"learning_rate": 0.5})
    executors = weakref.WeakSet()
    bind = runner.Bound.__init__
    monkeypatch.setattr(runner.Bound, "__init__", lambda self, *rest: executors.add(self) or bind(self, *rest))
    assert_close(
        trainer.fit(batches, num_epoch=1).model,
        train_module(symbol, values, pairs, "sgd", {"learning_rate": 0.5}, axis=1),
    )
    gc.collect()
    assert len(executors) == 2 * 3  # For two workers.


def noisy_block():
    block = nn.HybridSequential()
    block.add(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Dropout(0.3), nn.Dense(3))
    block.hybridize()
    return raymx.Model(block, loss=CROSS_ENTROPY), images(40)


JOBS = {
    "block": noisy_block,
    "buckets": lambda: (raymx.Model(lstm("TN", dropout=0.3), default_bucket_key=7), (sentences("TN"), None)),
    "sparse": wide_and_sparse,
}


@pytest.mark.parametrize("job", JOBS)
def test_same_bits_through_deaths_and_a_resume(job, tmp_path):
    def run(trainer_of, **options):
        model, data = JOBS[job]()
        return trainer_of(model).fit(*data, num_epoch=2, batch_size=8, **options)

    settings = {"optimizer": "adam", "workers": raymx.Workers(3, slices=3)}
    calm = run(lambda model: local(model, **settings))
    cluster = Cluster([1, 2])
    faults = [
        at_step(2, lambda: cluster.board.crash("worker-1")),
        at_step(4, lambda: cluster.board.crash("server-1")),
        at_step(7, lambda: False),
    ]
    first = run(lambda model: cluster.trainer(model, checkpoint=tmp_path, **settings), callbacks=faults)
    assert len(nets.of_kind(first.events, raymx.events.MemberLost)) == 2 and first.steps == 7
    resumed = run(
        lambda model: Cluster([1, 1]).trainer(
            model, checkpoint=tmp_path, optimizer="adam", workers=2, kvstore=raymx.Store(servers=1)
        )
    )
    assert_same_bits(resumed.model, calm.model)
