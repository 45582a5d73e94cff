"""Ray Datasets: their blocks go straight to the workers, and predictions come back as columns."""

import itertools
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
import ray

import raymx
from raymx import events
from raymx import protocol as m
from raymx.data.ray_data import Block
from raymx.plan.rows import SHUFFLED_BATCHES, batches_in_order, shuffled_batches
from tests.support import ROOT, nets, tables
from tests.support.nets import at_step, blobs, local, of_kind
from tests.support.on_ray import (
    SMALL,
    on_ray,
)
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster

X, y = blobs(200, 300)


def dataset_of(blocks=7, **columns):
    columns = columns or {"data": X, "label": y}
    pieces = np.array_split(np.arange(len(next(iter(columns.values())))), blocks)
    return ray.data.from_blocks([table_of({name: each[rows] for name, each in columns.items()}) for rows in pieces])


def table_of(columns):
    return ray.data.block.BlockAccessor.batch_to_block(columns)


def as_batches(dataset, batch_size, data_pass):
    """As Ray Data itself gives them, of the same rows in one block."""
    dataset = ray.data.from_blocks([table_of(dataset.take_batch(dataset.count()))])
    seed = raymx.plan.rows.derive_seed(0, "order", data_pass)
    shuffling = {"local_shuffle_buffer_size": SHUFFLED_BATCHES * batch_size, "local_shuffle_seed": seed}
    return [(each["data"], each["label"]) for each in dataset.iter_batches(batch_size=batch_size, **shuffling)]


@pytest.fixture
def blind_driver(monkeypatch):
    monkeypatch.setattr(Block, "take_here", lambda block, rows: pytest.fail("a block has come to the driver"))


@pytest.mark.usefixtures("private_ray")
class TestOnOneRay:
    @pytest.mark.parametrize("seed", range(6))
    def test_the_order_is_that_of_ray_data(self, seed):
        random = np.random.RandomState(seed)
        sizes = random.randint(1, [5, 60, 400][seed % 3], size=40).tolist()
        batch_size = int(random.randint(1, 9))
        starts = np.cumsum([0, *sizes])
        dataset = ray.data.from_blocks([table_of({"id": np.arange(*each)}) for each in itertools.pairwise(starts)])
        dataset.context.execution_options.preserve_order = True
        shuffling = {"local_shuffle_buffer_size": SHUFFLED_BATCHES * batch_size, "local_shuffle_seed": seed}
        for ours, options in [
            (batches_in_order(sizes, batch_size), {}),
            (shuffled_batches(sizes, batch_size, seed), shuffling),
        ]:
            theirs = dataset.iter_batches(batch_size=batch_size, **options)
            assert [each.tolist() for each in ours] == [each["id"].tolist() for each in theirs]

    def test_orders_name_rows_and_a_replay_finds_their_blocks(self, blind_driver):
        simulated = Cluster([2])
        orders = [simulated.record(kind) for kind in (m.Train, m.Evaluate, m.Probe)]
        kill = at_step(30, lambda: simulated.board.crash("server-0"))
        trainer = simulated.trainer(nets.touchy(20), workers=2)
        result = trainer.fit(dataset_of(), num_epoch=1, batch_size=6, eval_data=dataset_of(), callbacks=kill)
        plain = local(nets.touchy(20)).fit(as_batches(dataset_of(), 6, 0), num_epoch=1)
        assert_same_bits(result.model, plain.model)
        assert result.history[0]["val-accuracy"] == plain.model.score(X, y)["accuracy"]
        assert of_kind(result.events, events.MemberLost)[0].replayed > 0
        assert sum(array.nbytes for each in orders for packet in each for array in packet.arrays) < 0.05 * X.nbytes
        assert not simulated._shared

    def test_blocks_are_let_go_once_no_replay_needs_them(self, monkeypatch):
        monkeypatch.setattr("raymx.coordinator.recovery_log.MOST_LOGGED_BYTES", X[:10].nbytes)
        simulated = Cluster([2])
        held = []
        simulated.trainer(nets.mlp(), workers=2).fit(
            dataset_of(40),
            num_epoch=1,
            batch_size=5,
            shuffle=False,
            callbacks=lambda _: held.append(len(simulated._shared)),
        )
        assert 3 < max(held) < 15

    @pytest.mark.parametrize("is_changed", [False, True])
    def test_a_resume_checks_the_rows_that_it_skips(self, is_changed, tmp_path, blind_driver):
        def fit(dataset, *callbacks, **options):
            return local(nets.mlp(), **options).fit(dataset, num_epoch=2, batch_size=8, callbacks=callbacks).model

        fit(dataset_of(), at_step(31, lambda: False), checkpoint=tmp_path)
        heard = []
        again = dataset_of(data=X[::-1], label=y[::-1]) if is_changed else dataset_of(3)  # Other blocks do not matter.
        got = fit(again, heard.append, checkpoint=tmp_path)
        assert [each.step for each in of_kind(heard, events.Resumed)] == [25 if is_changed else 31]
        if not is_changed:
            assert_same_bits(got, fit(dataset_of()))

    def test_the_order_does_not_follow_the_blocks(self, monkeypatch):
        monkeypatch.setattr("raymx.data.ray_data._SHUFFLED_BYTES", 1)  # So that a pass has several pieces.
        models = [local(nets.mlp()).fit(dataset_of(blocks), num_epoch=1, batch_size=2).model for blocks in (1, 4, 23)]
        for model in models[1:]:
            assert_same_bits(model, models[0])

    def test_columns_of_numbers_and_of_lists_are_features(self):
        model = local(nets.mlp()).fit(X[:, :3], y, num_epoch=1).model
        numbers = dataset_of(a=X[:, 0], b=X[:, 1], c=X[:, 2], my_label=y)
        lists = ray.data.from_items([{"row": row.tolist()} for row in X[:, :3]], override_num_blocks=3)
        for dataset in (numbers, lists):
            np.testing.assert_allclose(local(model).predict(dataset), model.predict(X[:, :3]), atol=1e-7)
            np.testing.assert_allclose(model.predict(dataset), model.predict(X[:, :3]), atol=1e-7)

    def test_blocks_whose_columns_come_in_other_orders(self):
        model = local(nets.mlp()).fit(X[:, :2], y, num_epoch=1).model
        halves = [table_of({"a": X[:100, 0], "b": X[:100, 1]}), table_of({"b": X[100:, 1], "a": X[100:, 0]})]
        got = local(model).predict(ray.data.from_blocks(halves), batch_size=30)
        np.testing.assert_allclose(got, model.predict(X[:, :2]), atol=1e-7)

    def test_a_bad_value_in_a_later_block_is_named(self):
        labels = np.where(np.arange(200) == 190, 7, y)
        with pytest.raises(raymx.InputError, match="has 7.0 in row .*3 classes"):
            local(nets.mlp()).fit(dataset_of(data=X, label=labels), batch_size=8, shuffle=False)

    def test_an_empty_dataset_is_refused(self):
        with pytest.raises(raymx.InputError, match="the data are empty"):
            local(nets.mlp()).fit(dataset_of().limit(0))

    def test_predictions_are_columns_from_the_weights_at_the_call(self, blind_driver):
        names = np.array(["ash", "elm", "oak"])
        with local(nets.mlp()) as trainer:
            model = trainer.fit(X, names[y.astype(int)], num_epoch=1).model
            dataset = dataset_of(data=X, id=np.arange(200))
            text = trainer.predict_dataset(dataset, batch_size=9)
            scores = trainer.predict_dataset(dataset, raw=True)
            trainer.fit(X, names[y.astype(int)], num_epoch=3)
        got = [each.sort("id").take_batch(200) for each in (text, scores)]
        assert list(got[0]) == ["data", "id", "softmax_output"]
        assert got[0]["softmax_output"].tolist() == model.predict(X).tolist()
        np.testing.assert_allclose(got[1]["softmax_output"], model.predict(X, raw=True), atol=1e-6)

    def test_outputs_that_are_flattened_with_time_are_given_by_row(self, monkeypatch):
        monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "1")
        rows = tables.look_up(mx.sym.var("data"))
        symbol = mx.sym.Group([mx.sym.reshape(mx.sym.swapaxes(rows, 0, 1), (-1, 4), name="flat"), mx.sym.sum(rows, 1)])
        values = nets.start_values(symbol, data=tables.IDS.shape)
        trainer = local(raymx.Model(symbol, arg_params=values))
        got = trainer.predict_dataset(dataset_of(1, data=tables.IDS), batch_size=7).take_batch(60)
        np.testing.assert_array_equal(got["flat_output"], values["table_weight"].asnumpy()[tables.IDS])

    def test_what_predict_dataset_refuses(self):
        trainer = local(local(nets.mlp()).fit(X, y, num_epoch=1).model)
        with pytest.raises(raymx.InputError, match="takes a ray.data.Dataset, not a ndarray"):
            trainer.predict_dataset(X)
        with pytest.raises(raymx.InputError, match="would replace the dataset's 'softmax_output'"):
            trainer.predict_dataset(dataset_of(data=X, softmax_output=y))
        with pytest.raises(raymx.InputError, match="needs 'fc1_weight' of shape"):
            trainer.predict_dataset(dataset_of(data=X[:, :5]))


@pytest.mark.slow
def test_predictions_outlive_a_trainer_and_its_private_ray():
    code = """
import numpy as np, ray, raymx
from tests.support import nets
X, y = nets.blobs()
with raymx.Trainer(nets.mlp(), workers=1, verbose=False) as trainer:
    model = trainer.fit(X, y, num_epoch=1).model
    predictions = trainer.predict_dataset(ray.data.from_numpy(X))
np.testing.assert_allclose(predictions.take_batch(50)["softmax_output"], model.predict(X), atol=1e-6)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.slow
def test_the_node_that_made_the_blocks_is_lost(cluster, blind_driver):
    """Ray makes its blocks again, and those that a worker has fetched are on that worker's node too."""
    rows, labels = blobs(2400, 300)

    def dataset(**where):
        def load(batch):
            return {"data": rows[batch["id"]], "label": labels[batch["id"]]}

        return ray.data.range(len(rows), override_num_blocks=12).map_batches(load, **where)

    doomed = cluster.add_node(num_cpus=1, resources={"disk": 1}, **SMALL)

    def replace_node():
        cluster.remove_node(doomed, allow_graceful=False)
        cluster.add_node(num_cpus=1, resources={"disk": 1}, **SMALL)

    with on_ray(nets.touchy(20), raymx.Workers((1, 2), slices=2, timeout_s=4)) as trainer:
        result = trainer.fit(
            dataset(resources={"disk": 0.1}), num_epoch=1, batch_size=50, callbacks=at_step(20, replace_node)
        )
    assert "server" in [event.role for event in of_kind(result.events, events.MemberLost)]
    assert_same_bits(result.model, local(nets.touchy(20)).fit(as_batches(dataset(), 50, 0), num_epoch=1).model)
