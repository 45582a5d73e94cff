"""Large row-sparse tables, which are cut by rows over the servers. test_table_faults.py has their losses."""

import errno
import os
import pickle
import tracemalloc

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raymx
from raymx import protocol as m
from raymx.mxnet_private.arrays import to_ndarray
from raymx.tables.scratch import FileArray, unmapped
from raymx.tables.stripes import Stripes, deal
from tests.support.nets import at_step, local, start_values
from tests.support.oracle import assert_close, assert_same_bits, train_block, train_symbol, values_of
from tests.support.simulation import Cluster
from tests.support.tables import CSR, IDS, LABELS, ROWS, classifier, cut_tables, embedding, look_up, nn  # noqa: F401

CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()
FIT = {"num_epoch": 2, "batch_size": 16, "shuffle": False}
ROW_WISE = [
    ("sgd", {"wd": 0.1}),
    ("sgd", {"momentum": 0.9, "wd": 0.1, "clip_gradient": 0.05}),
    ("sgd", {"momentum": 0.9, "wd": 0.1, "lazy_update": False}),
    ("sgd", {"wd": 0.1, "lazy_update": False}),
    ("adam", {"wd": 0.1}),
    ("adam", {"wd": 0.1, "lazy_update": False}),
    ("adagrad", {}),
    ("nag", {"momentum": 0.9}),
    ("rmsprop", {"centered": True}),
    ("ftrl", {"lamda1": 0.001}),
    ("ftml", {}),
    ("signum", {}),
    ("adadelta", {}),
    ("adamax", {"wd": 0.1}),
    ("dcasgd", {}),
]


def fit(model, data=IDS, *, is_cut=True, servers=3, workers=3, options=None, **settings):
    """Checks from the messages that the table was cut, or that it was not."""
    cluster = Cluster([2, 2])
    fetches = cluster.record(m.FetchRows)
    trainer = cluster.trainer(model, workers=workers, kvstore=raymx.Store(servers=servers), **settings)
    result = trainer.fit(data, LABELS, **FIT | (options or {}))
    assert bool(fetches) == is_cut
    return result


@given(st.lists(st.none() | st.integers(0, 6), min_size=1, max_size=60), st.integers(7, 9), st.integers(0, 20))
def test_stripes_are_dealt_evenly_and_stay_where_they_can(before, servers, first):
    owners = deal(before, servers, first)
    shares = np.bincount(owners, minlength=servers)
    assert shares.max() - shares.min() <= 1
    for server in range(servers):
        stayed = sum(old == new == server for old, new in zip(before, owners))
        assert stayed == min(before.count(server), shares[server])


@given(st.integers(1, 10**8), st.integers(1, 1000))
def test_stripes_cover_the_rows_once(rows, width):
    stripes = Stripes.of((rows, width))
    spans = [stripes.span(each) for each in range(stripes.total)]
    assert [span.start for span in spans] + [rows] == [0] + [span.stop for span in spans]
    assert all(span.start < span.stop for span in spans)


@pytest.mark.parametrize(("optimizer", "params"), [*ROW_WISE, ("lamb", {}), ("nadam", {})], ids=str)
def test_each_optimizer_gives_the_one_device_answer(optimizer, params):
    values = start_values(embedding(), data=IDS.shape)
    model = raymx.Model(embedding(), arg_params=values)
    got = fit(model, is_cut=(optimizer, params) in ROW_WISE, optimizer=optimizer, optimizer_params=params).model
    assert_close(got, train_symbol(embedding(), values, IDS, LABELS, 16, 2, optimizer, params))


def test_a_state_of_another_width_than_the_table():
    symbol = mx.sym.SoftmaxOutput(mx.sym.sum(look_up(mx.sym.var("data"), width=3), 1), name="softmax")
    values = start_values(symbol, data=IDS.shape)
    got = fit(raymx.Model(symbol, arg_params=values), optimizer="groupadagrad").model
    assert_close(got, train_symbol(symbol, values, IDS, LABELS, 16, 2, "groupadagrad"))


def test_a_lazy_update_leaves_other_rows_their_bits():
    values = start_values(embedding(), data=IDS.shape)
    got = fit(raymx.Model(embedding(), arg_params=values), optimizer="adam", optimizer_params={"wd": 0.1}).model
    is_changed = (got.arg_params["table_weight"] != values["table_weight"]).asnumpy().any(1)
    assert np.flatnonzero(is_changed).tolist() == np.unique(IDS).tolist()


def computed_ids():
    first, second = mx.sym.split(mx.sym.var("data"), 2, squeeze_axis=True)
    weight = mx.sym.var("table_weight")
    return classifier(look_up(first, weight) * look_up(ROWS - 1 - second, weight))


def tied():
    weight = mx.sym.var("table_weight")
    hidden = mx.sym.sum(look_up(mx.sym.var("data"), weight), 1)
    return classifier(mx.sym.FullyConnected(hidden, weight, num_hidden=ROWS, no_bias=True))


def product(**storage):
    weight = mx.sym.var("table_weight", shape=(ROWS, 4), stype=storage.get("weight"))
    return classifier(mx.sym.sparse.dot(mx.sym.var("data", stype=storage.get("data")), weight))


@pytest.mark.parametrize(
    ("symbol", "plain", "data", "is_cut"),
    [
        (computed_ids(), computed_ids(), IDS, True),
        (tied(), tied(), IDS, False),
        (product(data="csr", weight="row_sparse"), product(), CSR, True),
    ],
    ids=["computed ids", "tied", "product"],
)
def test_each_way_in_which_a_symbol_reads_a_table(symbol, plain, data, is_cut):
    dense = data.toarray() if data is CSR else data
    values = start_values(plain, data=data.shape)
    options = {"eval_data": (data, LABELS), "eval_metric": "ce"}
    result = fit(raymx.Model(symbol, arg_params=values), data, is_cut=is_cut, options=options)
    expected = train_symbol(plain, values, dense, LABELS, 16, 2)
    assert_close(result.model, expected)
    outputs = plain.eval(data=mx.nd.array(dense), softmax_label=mx.nd.array(LABELS), **expected)[0].asnumpy()
    np.testing.assert_allclose(result.model.predict(data, batch_size=16), outputs, atol=1e-5)
    loss = -np.log(outputs[np.arange(60), LABELS]).mean()
    assert result.history[-1]["val-cross-entropy"] == pytest.approx(loss, rel=1e-5)


def test_a_fixed_table_is_cut_too():
    values = start_values(embedding(), data=IDS.shape)
    got = fit(raymx.Model(embedding(), arg_params=values, fixed_param_names=["table_weight"])).model
    assert_close(got, train_symbol(embedding(), values, IDS, LABELS, 16, 2, fixed=["table_weight"]))


class Towers(mx.gluon.HybridBlock):
    """It reads its table twice, and has another that it never reads."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 4, sparse_grad=True)
        self.unused = nn.Embedding(ROWS, 4, sparse_grad=True)
        self.out = nn.Dense(3, in_units=4)

    def hybrid_forward(self, F, ids):
        first, second = F.split(ids, 2, squeeze_axis=True)
        return self.out(self.table(first) * self.table(second))


class Tied(Towers):
    def hybrid_forward(self, F, ids):
        return self.out(F.sum(self.table(ids), 1) + self.table.weight.data().asnumpy().mean())


class WholeOutsideTraining(Towers):
    def hybrid_forward(self, F, ids):
        outputs = super().hybrid_forward(F, ids)
        return outputs if mx.autograd.is_training() else outputs * self.table.weight.data().max()


class Product(mx.gluon.Block):
    def __init__(self, stype="row_sparse"):
        super().__init__()
        self.weight = self.params.get("weight", shape=(ROWS, 3), stype=stype, grad_stype="row_sparse")

    def forward(self, rows):
        is_dense = self.weight._stype == "default" and rows.stype == "default"
        return mx.nd.dot(rows, self.weight.data() if is_dense else self.weight.row_sparse_data(rows.indices))


def started(block):
    block.initialize()
    for place, parameter in enumerate(block.collect_params().values()):
        parameter.set_data(mx.nd.array(np.random.RandomState(place).randn(*parameter.shape)))
    return block


def hybridized():
    block = Towers()
    block.hybridize()
    return block


class Symbolic(Towers):
    """Run on NDArrays, its code would index a row, and fail on a length of 0."""

    def __init__(self):
        super().__init__()
        self.hybridize(static_alloc=True, static_shape=True)

    def hybrid_forward(self, F, ids):
        rows = F.split(self.table(ids), num_outputs=1, axis=1)[0]
        return self.out(F.sum(rows + F.zeros((0, 2, 4)), 1))


def after(layer):
    block = nn.Sequential()
    block.add(layer, nn.Dense(3, in_units=8))
    return block


BLOCKS = {
    "imperative": (Towers, Towers, IDS),
    "hybridized": (hybridized, Towers, IDS),
    "symbolic": (Symbolic, Symbolic, IDS),
    "whole outside training": (WholeOutsideTraining, WholeOutsideTraining, IDS),
    "SparseEmbedding": (
        lambda: after(mx.gluon.contrib.nn.SparseEmbedding(ROWS, 4)),
        lambda: after(nn.Embedding(ROWS, 4, sparse_grad=True)),
        IDS,
    ),
    "product": (Product, lambda: Product("default"), CSR),
    "tied": (Tied, Tied, IDS),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_way_in_which_a_block_reads_a_table(kind):
    make, make_plain, data = BLOCKS[kind]
    dense = data.toarray() if data is CSR else data
    params = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.1}
    model = raymx.Model(started(make()), loss=CROSS_ENTROPY)
    options = {"eval_data": (data, LABELS), "eval_metric": "loss"}
    result = fit(model, data, is_cut=kind != "tied", optimizer_params=params, options=options)
    plain = started(make_plain())
    train_block(plain, lambda net, x, label: CROSS_ENTROPY(net(x), label), [dense, LABELS], 16, 2, "sgd", params)
    assert_close(result.model, plain)
    outputs = plain(mx.nd.array(dense))
    np.testing.assert_allclose(result.model.predict(data), outputs.asnumpy(), atol=1e-4)
    loss = CROSS_ENTROPY(outputs, mx.nd.array(LABELS)).mean().asscalar()
    assert result.history[-1]["val-loss"] == pytest.approx(loss, rel=1e-4)


def test_a_block_that_needs_its_table_whole_only_later_is_told_the_way_out():
    class Late(Towers):
        def hybrid_forward(self, F, ids):
            return super().hybrid_forward(F, ids) + (self.table.weight.data().mean() if len(ids) == 16 else 0)

    with pytest.raises(raymx.InputError, match="for more than looking up rows.*MXNET_KVSTORE_BIGARRAY_BOUND"):
        fit(raymx.Model(Late(), loss=CROSS_ENTROPY), workers=1)


@pytest.mark.parametrize("model", [embedding, lambda: raymx.Model(Towers(), loss=CROSS_ENTROPY)])
def test_first_values_and_results_do_not_depend_on_the_members(model):
    options = {"clip_global_norm": 0.01}
    first, *others = (
        fit(model(), servers=servers, workers=raymx.Workers(workers, slices=3), optimizer="adam", options=options).model
        for servers, workers in [(1, 1), (2, 3), (5, 2)]
    )
    for other in others:
        assert_same_bits(other, first)


def test_clipping_counts_a_tables_rows_once(monkeypatch):
    def train(**store):
        model = raymx.Model(embedding(), arg_params=start_values(embedding(), data=IDS.shape))
        return local(model, kvstore=raymx.Store(**store)).fit(IDS, LABELS, **FIT, clip_global_norm=0.01).model

    cut = train(servers=3, replicas=2)
    monkeypatch.delenv("MXNET_KVSTORE_BIGARRAY_BOUND")
    assert_close(cut, train(), 1e-7)


class Ramp(mx.init.Initializer):
    def _init_weight(self, name, array):
        array[:] = mx.nd.arange(array.size).reshape(array.shape) / array.size


@pytest.mark.parametrize("is_block", [False, True])
@pytest.mark.parametrize(
    "initializer",
    [
        mx.init.Uniform(0.5),
        mx.init.Normal(2),
        mx.init.Xavier(),
        mx.init.Xavier("gaussian", "in", 2),
        mx.init.MSRAPrelu("out"),
        mx.init.Constant(3),
        Ramp(),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_servers_draw_what_the_initializer_would(initializer, is_block):
    net = after(nn.Embedding(20_000, 4, sparse_grad=True)) if is_block else embedding(rows=20_000)
    model = raymx.Model(net, initializer=initializer, loss=CROSS_ENTROPY if is_block else None)
    cluster = Cluster([2])
    stripes = cluster.record(m.Stripe)
    trainer = cluster.trainer(model, workers=2, optimizer_params={"learning_rate": 0}, kvstore=raymx.Store(servers=2))
    got = next(iter(values_of(trainer.fit(IDS, LABELS, num_epoch=1).model).values()))
    expected = mx.nd.zeros((20_000, 4))
    mx.random.seed(0)
    initializer(mx.init.InitDesc("table_weight"), expected)
    quantiles = [np.quantile(each, [0.01, 0.25, 0.5, 0.75, 0.99]) for each in (got, expected.asnumpy())]
    np.testing.assert_allclose(*quantiles, atol=0.03 * quantiles[1].max())
    assert bool(stripes) == isinstance(initializer, Ramp)
    assert isinstance(initializer, mx.init.Constant) or len(np.unique(got, axis=0)) == 20_000


def test_only_the_rows_that_are_used_travel():
    cluster = Cluster([1, 1])
    packets = {kind: cluster.record(kind) for kind in (m.FetchedRows, m.PushRows, m.SnappedRows, m.Stripe)}
    trainer = cluster.trainer(embedding(rows=100_000), workers=2, optimizer="adagrad")
    trainer.fit(IDS, LABELS, num_epoch=1, batch_size=60)
    rows = {kind: sum(len(packet.arrays[0]) for packet in each) for kind, each in packets.items()}
    assert rows[m.PushRows] == sum(len(np.unique(half)) for half in np.split(IDS[order(60)], 2))
    assert rows[m.SnappedRows] == len(np.unique(IDS))
    assert rows[m.FetchedRows] <= 2 * IDS.size and rows[m.Stripe] == 0


def order(rows):
    return raymx.plan.rows.row_order(rows, 0, 0)


@pytest.mark.parametrize("is_block", [False, True])
def test_the_model_maps_its_table_and_behaves_as_any_other(is_block, tmp_path):
    model = fit(raymx.Model(hybridized(), loss=CROSS_ENTROPY) if is_block else embedding()).model
    table = next(iter(model.arg_params.values()))
    assert isinstance(unmapped(raymx.mxnet_private.arrays.values_in_place(table)), FileArray)
    predictions = model.predict(IDS)
    model.save(tmp_path / "net")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(IDS), predictions)
    np.testing.assert_allclose(raymx.Model.load(tmp_path / "net").predict(IDS), predictions, atol=1e-7)
    np.testing.assert_array_equal(local(model).predict(IDS), predictions)
    np.testing.assert_array_equal(model.predict(np.array([[-5, 10**6]])), model.predict(np.array([[0, ROWS - 1]])))
    table[:] = 0
    assert len(np.unique(model.predict(IDS), axis=0)) == 1


def test_an_error_in_a_step_leaves_the_last_good_weights():
    ids = IDS.copy()
    ids[40] = -1
    trainer = local(embedding(), 3)
    with pytest.raises(raymx.InputError, match="the id -1"):
        trainer.fit(ids, LABELS, batch_size=3, shuffle=False)
    assert trainer.status().step == 13
    plain = local(embedding(), 3).fit(ids[:39], LABELS[:39], num_epoch=1, batch_size=3, shuffle=False)
    assert_same_bits(trainer.model, plain.model)


def test_a_trained_block_goes_on_in_plain_gluon():
    block = fit(raymx.Model(hybridized(), loss=CROSS_ENTROPY, initializer=mx.init.Normal(1))).model.net
    before = block.table.weight.data().asnumpy()
    train_block(block, lambda net, x, label: CROSS_ENTROPY(net(x), label), [IDS, LABELS], 16, 1)
    assert (block.table.weight.data().asnumpy() != before).any(1).sum() == len(np.unique(IDS))


def test_a_second_fit_keeps_the_state_and_leaves_the_first_model_alone():
    trainer = local(embedding(), optimizer="adam")
    first = trainer.fit(IDS, LABELS, num_epoch=1, batch_size=16).model
    kept = values_of(first)
    second = trainer.fit(IDS, LABELS, begin_epoch=1, num_epoch=2, batch_size=16).model
    assert_same_bits(first, kept)
    assert_same_bits(second, local(embedding(), optimizer="adam").fit(IDS, LABELS, num_epoch=2, batch_size=16).model)


def test_rows_of_a_table_that_a_callback_sets_are_trained_on(monkeypatch):
    def train():
        values = start_values(embedding(), data=IDS.shape)
        trainer = local(raymx.Model(embedding(), arg_params=values), kvstore=raymx.Store(servers=2), optimizer="adam")

        def change():
            trainer.model.arg_params["table_weight"][:150] = 1

        return trainer.fit(IDS, LABELS, **FIT, callbacks=at_step(2, change)).model

    got = train()
    assert (got.arg_params["table_weight"][:150] > 0.9).asnumpy().all()
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1000000")
    assert_close(got, train())


@pytest.mark.parametrize("form", ["symbol", "block", "hybridized"])
@pytest.mark.parametrize("mixes", [False, True], ids=["BatchNorm", "and a loss that mixes rows"])
def test_a_table_stays_cut_when_slices_wait_for_each_other(mixes, form):
    def make():
        mx.random.seed(0)
        block = nn.HybridSequential()
        block.add(nn.Embedding(300, 4, sparse_grad=True), nn.Dense(5, in_units=8), nn.BatchNorm(in_channels=5))
        block.add(nn.Dense(3, in_units=5))
        block.initialize(mx.init.Xavier())
        block.hybridize(form == "hybridized")
        return block

    def loss(scores, label):
        return -mx.nd.pick((scores - scores.max(0, keepdims=True) * mixes if mixes else scores).log_softmax(), label)

    block = make()
    values = {name: each.data() for name, each in block.collect_params().items()}
    given = {
        kind: {name: each for name, each in values.items() if ("running" in name) == (kind == "aux_params")}
        for kind in ("arg_params", "aux_params")
    }
    model = (
        raymx.Model(block(mx.sym.var("data")), loss=loss, **given)
        if form == "symbol"
        else raymx.Model(block, loss=loss)
    )
    cluster = Cluster([3])
    fetches = cluster.record(m.FetchRows)
    trainer = local(model, 3, cluster, kvstore=raymx.Store(servers=2), optimizer_params={"learning_rate": 0.1})
    got = trainer.fit(IDS, LABELS, num_epoch=1, batch_size=20, shuffle=False).model
    assert len(fetches) >= 3 * 3
    expected = train_block(
        make(), lambda net, x, t: loss(net(x), t), [IDS, LABELS], 20, 1, "sgd", {"learning_rate": 0.1}
    )
    np.testing.assert_allclose(got.predict(IDS), expected(mx.nd.array(IDS)).asnumpy(), atol=1e-4)


@pytest.mark.parametrize("bounds", [("1", "1"), ("1", "1000000"), ("1000000", "1")], ids=["cut", "to whole", "to cut"])
def test_a_checkpoint_is_plain_and_resumes_on_other_servers(bounds, tmp_path, monkeypatch):
    def train(servers, *callbacks, **settings):
        model = raymx.Model(embedding(), arg_params=start_values(embedding(), data=IDS.shape))
        trainer = local(model, optimizer="adam", kvstore=raymx.Store(servers=servers), **settings)
        return trainer.fit(IDS, LABELS, **FIT, callbacks=callbacks).model

    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", bounds[0])
    stopped = train(3, at_step(3, lambda: False), checkpoint=tmp_path)
    assert_same_bits(mx.model.load_checkpoint(str(tmp_path / "step-000003/model"), 0)[1], stopped)
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", bounds[1])
    assert_same_bits(train(2, checkpoint=tmp_path), train(1))


def test_the_driver_never_holds_a_table(tmp_path):
    """In local mode the servers are in this process too, and they alone account for the state."""
    state_bytes = 2 * 4 * 200_000 * 32

    def peak_bytes(epochs):
        tracemalloc.start()
        try:
            trainer = local(embedding(rows=200_000, width=32), optimizer="adagrad", checkpoint=tmp_path)
            trainer.fit(IDS, LABELS, num_epoch=epochs, callbacks=lambda event: None).model.predict(IDS)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    local(embedding(), optimizer="adagrad").fit(IDS, LABELS, num_epoch=1)  # Imports and kernels.
    assert state_bytes < peak_bytes(1) < 1.3 * state_bytes
    assert state_bytes < peak_bytes(2) < 1.3 * state_bytes  # It resumes.


def test_a_disk_that_cannot_take_a_table_is_named(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(raymx.RaymxError, match="cannot keep a large table in .*No space left.*set TMPDIR"):
        local(embedding()).fit(IDS, LABELS)


def test_a_step_that_is_not_finite_changes_no_row():
    values = start_values(embedding(), data=IDS.shape)
    symbol = mx.sym.MakeLoss(mx.sym.sqrt(mx.sym.abs(look_up(mx.sym.var("data")))))
    values["table_weight"][int(IDS[0, 0])] = 0
    model = raymx.Model(symbol, arg_params=values, allow_extra=True)
    result = local(model, kvstore=raymx.Store(servers=2)).fit(IDS, num_epoch=1)
    assert any(isinstance(event, raymx.events.StepSkipped) for event in result.events)
    assert_same_bits(result.model, {"table_weight": values["table_weight"]})


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_factorization_machine(is_cut, monkeypatch):
    data = mx.sym.var("data", stype="csr")
    factors = mx.sym.var("factors_weight", shape=(ROWS, 4), stype="row_sparse")
    pairs = mx.sym.square(mx.sym.dot(data, factors)).sum(axis=1, keepdims=True)
    squares = mx.sym.dot(data.square(), mx.sym._internal._square_sum(factors, axis=1, keepdims=True))
    symbol = mx.sym.LinearRegressionOutput(pairs / 2 - squares, name="softmax")
    values = start_values(symbol, data=CSR.shape)
    params = {"learning_rate": 0.01, "wd": 0.1, "rescale_grad": 0.1}
    module = mx.mod.Module(symbol)
    module.bind([("data", (20, ROWS))], [("softmax_label", (20,))])
    module.init_params(arg_params={name: value.tostype("row_sparse") for name, value in values.items()})
    module.init_optimizer(None, "adam", params)
    for rows in np.split(np.arange(60), 3) * 2:
        module.forward_backward(mx.io.DataBatch([to_ndarray(CSR[rows])], [mx.nd.array(LABELS[rows])]))
        module.update()
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1" if is_cut else "1000000")
    settings = {"optimizer": "adam", "optimizer_params": params, "options": {"batch_size": 20}}
    got = fit(raymx.Model(symbol, arg_params=values), CSR, is_cut=is_cut, **settings).model
    assert_close(got, {"factors_weight": module._exec_group.param_arrays[0][0]})
    module.forward(mx.io.DataBatch([to_ndarray(CSR[:20])], [mx.nd.zeros(20)]), is_train=False)
    np.testing.assert_allclose(got.predict(CSR[:20]), module.get_outputs()[0].asnumpy(), atol=1e-5)


class FirstColumn(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2**24 + 2, 1, sparse_grad=True, weight_initializer="zeros")

    def hybrid_forward(self, F, ids):
        return self.table(F.slice_axis(ids, axis=1, begin=0, end=1)).reshape((-1,))


class UntracedFirstColumn(FirstColumn):
    def hybrid_forward(self, F, ids):
        return self.table(ids[: len(ids), 0]).reshape((-1,))


@pytest.mark.parametrize("block", [FirstColumn, UntracedFirstColumn])
def test_ids_that_float32_cannot_hold_reach_their_row(block):
    ids = np.ones((40, 2), np.int64)
    ids[-1] = 2**24 + 1
    model = local(block()).fit(ids, num_epoch=1).model
    assert np.flatnonzero(model.net.table.weight.data().asnumpy()).tolist() == [1, 2**24 + 1]


def cut_and_whole(train, monkeypatch):
    cut = train()
    monkeypatch.delenv("MXNET_KVSTORE_BIGARRAY_BOUND")
    return cut, train()


def test_a_float64_block(monkeypatch):
    def train():
        block = started(Towers())
        block.cast("float64")
        return local(raymx.Model(block, loss=CROSS_ENTROPY)).fit(IDS, LABELS, **FIT).model

    assert_close(*cut_and_whole(train, monkeypatch), 1e-12)


def test_a_table_keeps_its_state_while_it_is_frozen(monkeypatch):
    def train():
        block = started(Towers())
        trainer = local(raymx.Model(block, loss=CROSS_ENTROPY), optimizer="adam")
        for grad_req in ("write", "null", "write"):
            block.table.weight.grad_req = grad_req
            trainer.fit(IDS, LABELS, **FIT)
        return block

    assert_close(*cut_and_whole(train, monkeypatch))


def test_an_array_that_was_taken_from_a_block_gets_the_trained_values():
    block = started(hybridized())
    taken = block.table.weight.data()
    before = taken.asnumpy()
    local(raymx.Model(block, loss=CROSS_ENTROPY)).fit(IDS, LABELS, **FIT)
    assert taken is block.table.weight.data() and (taken.asnumpy() != before).any()


def test_a_table_that_no_gradient_reaches_still_decays():
    symbol = classifier(mx.sym.BlockGrad(look_up(mx.sym.var("data"))))
    values = start_values(symbol, data=IDS.shape)
    got = fit(raymx.Model(symbol, arg_params=values), is_cut=False, optimizer_params={"wd": 0.1}).model
    assert_close(got, train_symbol(symbol, values, IDS, LABELS, 16, 2, "sgd", {"wd": 0.1}))


def test_a_fixed_table_takes_an_id_that_stands_for_padding():
    values = start_values(embedding(), data=IDS.shape)
    ids = np.where(IDS % 3, IDS, -1)
    got = fit(raymx.Model(embedding(), arg_params=values, fixed_param_names=["table_weight"]), ids).model
    assert_close(got, train_symbol(embedding(), values, ids, LABELS, 16, 2, fixed=["table_weight"]))


def test_a_symbol_that_looks_its_label_up_predicts_without_one():
    weight = mx.sym.var("table_weight")
    hidden = mx.sym.sum(look_up(mx.sym.var("data"), weight), 1)
    label = mx.sym.var("softmax_label")
    scores = mx.sym.SoftmaxOutput(hidden, label, name="softmax")
    model = fit(mx.sym.Group([scores, mx.sym.MakeLoss(mx.sym.square(hidden - look_up(label, weight)))])).model
    expected = mx.nd.softmax(model.arg_params["table_weight"][mx.nd.array(IDS)].sum(1)).asnumpy()
    np.testing.assert_allclose(model.predict(IDS)[0], expected, atol=1e-6)


def test_a_monitor_leaves_a_table_out(caplog):
    with caplog.at_level("INFO"):
        fit(embedding(), options={"monitor": mx.monitor.Monitor(1, monitor_all=True)})
    assert "fc_weight" in caplog.text and "table_weight" not in caplog.text


def test_a_block_that_needs_its_ids_as_integers_gets_them():
    class Masked(Towers):
        def hybrid_forward(self, F, ids):
            first, second = F.split(ids, 2, squeeze_axis=True)
            is_pair = F.broadcast_not_equal(first, F.cast(second, "int64")).astype("float32")
            return F.broadcast_mul(super().hybrid_forward(F, ids), is_pair.reshape((-1, 1)))

    got = fit(raymx.Model(started(Masked()), loss=CROSS_ENTROPY)).model
    plain = started(Masked())
    train_block(plain, lambda net, x, label: CROSS_ENTROPY(net(x.astype("int64")), label), [IDS, LABELS], 16, 2)
    assert_close(got, plain)
    np.testing.assert_allclose(got.predict(IDS), plain(mx.nd.array(IDS, dtype="int64")).asnumpy(), atol=1e-5)
