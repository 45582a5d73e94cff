"""Every kind of source: each row once, through a death and through a resume."""

import gzip

import mxnet as mx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import raymx
from raymx.data import arrays, read_csv, read_idx, read_libsvm, read_recordio
from tests.support import nets
from tests.support.data_files import ONE_HOT, ROWS, ZEROS, counter, idx_bytes, png, rec_file, written
from tests.support.nets import at_step, blobs, local, mlp
from tests.support.oracle import assert_same_bits
from tests.support.simulation import Cluster


def csv_file(folder, table):
    return written(folder / "rows.csv", "".join(",".join(f"{cell:g}" for cell in row) + "\n" for row in table))


def svm_file(folder):
    return written(folder / "rows.svm", "".join(f"0 {row}:1\n" for row in range(ROWS)))


def mapped(folder):
    np.save(folder / "rows.npy", ONE_HOT)
    return np.load(folder / "rows.npy", mmap_mode="r")


def endless():
    while True:
        yield from ({"data": ONE_HOT[at : at + 5], "softmax_label": ZEROS[at : at + 5]} for at in range(0, ROWS, 5))


SOURCES = {
    "numpy": lambda d: (ONE_HOT, ZEROS),
    "memory-mapped": lambda d: (mapped(d), ZEROS),
    "NDArray": lambda d: (mx.nd.array(ONE_HOT), mx.nd.array(ZEROS)),
    "pandas": lambda d: (pd.DataFrame(ONE_HOT.astype(bool)), pd.Series(ZEROS)),
    "CSR": lambda d: (scipy.sparse.csr_matrix(ONE_HOT), ZEROS),
    "dict": lambda d: ({"data": ONE_HOT, "softmax_label": ZEROS},),
    "nested lists": lambda d: (ONE_HOT.tolist(), ZEROS.tolist()),
    "Dataset": lambda d: (mx.gluon.data.ArrayDataset(ONE_HOT / 2, ZEROS).transform_first(lambda row: row * 2),),
    "DataLoader": lambda d: (mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(ONE_HOT, ZEROS), 5),),
    "NDArrayIter": lambda d: (mx.io.NDArrayIter(ONE_HOT, ZEROS, 5),),
    "CSVIter": lambda d: (mx.io.CSVIter(data_csv=csv_file(d, ONE_HOT), data_shape=(ROWS,), batch_size=5),),
    "LibSVMIter": lambda d: (mx.io.LibSVMIter(data_libsvm=svm_file(d), data_shape=(ROWS,), batch_size=5),),
    "ImageRecordIter": lambda d: (
        mx.io.ImageRecordIter(path_imgrec=rec_file(d), data_shape=(1, 1, ROWS), batch_size=5, verbose=False),
    ),
    "list of tuples": lambda d: ([(ONE_HOT[at : at + 5], ZEROS[at : at + 5]) for at in range(0, ROWS, 5)],),
    "endless": lambda d: (endless(),),
    "read_csv": lambda d: (read_csv(csv_file(d, np.c_[ONE_HOT, ZEROS])),),
    "read_libsvm": lambda d: (read_libsvm(svm_file(d)),),
    "read_idx": lambda d: (
        read_idx(
            written(d / "x", gzip.compress(idx_bytes(ONE_HOT.astype(">f4"), 0x0D))),
            written(d / "y", idx_bytes(ZEROS.astype("u1"))),
        ),
    ),
    "read_recordio": lambda d: (read_recordio(rec_file(d), lambda image: image[0, :, 0]),),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_row_once_through_deaths_and_a_resume(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MOST_SHIPPED_MAP_BYTES", 0)
    options = {"num_epoch": 3, "batch_size": 5, "layout": "rowmajor", "epoch_size": 21 if kind == "endless" else None}

    def fit(cluster, workers, *callbacks):
        trainer = cluster.trainer(counter(), workers=workers, checkpoint=tmp_path / "run", **nets.counting)
        return trainer.fit(*SOURCES[kind](tmp_path), callbacks=callbacks, **options)

    cluster = Cluster([2, 1])
    faults = at_step(2, lambda: cluster.board.crash("worker-0")), at_step(4, lambda: cluster.board.crash("server-1"))
    first = fit(cluster, 3, *faults, at_step(23, lambda: False))
    assert len(nets.of_kind(first.events, raymx.events.MemberLost)) == 2
    assert sorted(nets.uses(first.model)) == [1] * 93 + [2] * 10
    result = fit(Cluster([2]), 2)
    assert (nets.uses(result.model), result.steps) == ([3] * ROWS, 63)
    if kind != "endless":
        model = raymx.Model(counter(), arg_params={"uses_weight": mx.nd.arange(ROWS).reshape(1, -1)})
        for judge in (model, local(model, 3)):
            assert judge.score(*SOURCES[kind](tmp_path), batch_size=4, layout="rowmajor") == {"loss": -51}
            assert judge.predict(SOURCES[kind](tmp_path)[0], batch_size=4, layout="rowmajor").ravel().tolist() == [
                -row for row in range(ROWS)
            ]


@pytest.mark.parametrize(("handle", "uses"), [("discard", [5] * 100 + [0] * 3), ("roll_over", [5] * ROWS)])
def test_an_iterators_rows_are_those_that_it_yields(handle, uses):
    iterator = mx.io.NDArrayIter(ONE_HOT, ZEROS, 5, last_batch_handle=handle)
    assert nets.uses(local(counter(), **nets.counting).fit(iterator, num_epoch=5).model) == uses


def test_bucket_sentence_iter_brings_its_default_bucket():
    from tests.support.sequences import lstm

    sentences = [[1 + word % 9 for word in range(2 + row % 6)] for row in range(36)]
    iterator = mx.rnn.BucketSentenceIter(sentences, 6, [4, 7], invalid_label=0)
    result = local(lstm("NT")).fit(iterator, num_epoch=2)
    assert (
        result.steps == 12
        and result.model.symbol.tojson() == raymx.Model(lstm("NT"), default_bucket_key=7).symbol.tojson()
    )


def test_large_ids_keep_their_values_or_are_refused():
    big = 2**24 + 1
    ids = np.array([big, 3, big - 1])
    symbol = mx.sym.Embedding(mx.sym.var("data"), input_dim=big + 1, output_dim=1, name="e")
    table = mx.nd.zeros((big + 1, 1))
    table[big] = 7
    assert raymx.Model(symbol, arg_params={"e_weight": table}).predict(ids).ravel().tolist() == [7, 0, 0]
    with pytest.raises(raymx.InputError, match=f"has {big} in row 0: float32 cannot hold it"):
        local(nets.one_weight()).fit(ids[:, None])


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(),
        lambda: mx.nd.random.uniform().asscalar(),
        lambda: mx.nd.image.random_brightness(mx.nd.ones((1, 1, 3)), 0, 1).asnumpy().sum(),
    ],
)
def test_transforms_are_seeded_by_row_and_epoch(draw):
    def draws(workers, epochs):
        dataset = mx.gluon.data.ArrayDataset(ONE_HOT, ZEROS).transform_first(lambda row: row * draw())
        return np.array(
            nets.uses(
                local(counter(), workers, **nets.counting).fit(dataset, num_epoch=epochs, batch_size=3 + workers).model
            )
        )

    first = draws(1, 1)
    assert len(set(first)) == ROWS and first.tolist() == draws(3, 1).tolist()
    assert not np.isclose(draws(2, 2) - first, first).any()


def test_bad_rows_that_are_made_late_are_named_too():
    X, y = blobs()
    X[33, 2] = np.inf
    with pytest.raises(raymx.InputError, match="'data' has inf in row 33"):
        local(mlp()).fit(mx.gluon.data.ArrayDataset(X, y))
    with pytest.raises(raymx.InputError, match="in batch 3, input 'data' has inf in row 3"):
        local(mlp()).fit(mx.io.NDArrayIter(X, y, 10))
    with pytest.raises(raymx.InputError, match="column 'town' is not numeric"):
        local(mlp()).fit(pd.DataFrame({"size": [1, 2, 3], "town": list("abc")}), [0, 1, 0])


def test_text_labels_become_classes_and_come_back(tmp_path):
    X, y = blobs(90)
    names = np.array(["oak", "ash", "élm"])[y.astype(int)]
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(tree=names)
    frame.to_csv(tmp_path / "all.csv")
    frame[frame.tree == "oak"][frame.columns[::-1]].to_csv(tmp_path / "oaks.csv", index=False)
    oaks = read_csv(tmp_path / "oaks.csv", label="tree")
    result = local(mlp(), optimizer="adam", optimizer_params={"learning_rate": 0.05}).fit(
        read_csv(tmp_path / "all.csv"), num_epoch=30, eval_data=oaks
    )
    result.model.save(tmp_path / "trees")
    loaded = raymx.Model.load(tmp_path / "trees")
    assert loaded.classes == ("ash", "oak", "élm") and (loaded.predict(X) == names).mean() > 0.9
    assert (loaded.predict(oaks) == "oak").mean() == result.history[-1]["val-accuracy"] > 0.9
    assert loaded.predict(X, raw=True).shape == (90, 3)
    with pytest.raises(raymx.InputError, match="'oka' of row 0 is not one of the classes. Did you mean 'oak'"):
        loaded.score(X[:1], ["oka"])


def test_a_libsvm_file_is_read_as_the_training_file_was(tmp_path):
    model = local(counter(), **nets.counting).fit(read_libsvm(svm_file(tmp_path)), num_epoch=1).model
    model.arg_params["uses_weight"][:] = mx.nd.arange(ROWS)
    assert model.predict(read_libsvm(written(tmp_path / "few", "0 4:1\n0 9:1\n"))).ravel().tolist() == [-4, -9]


def test_a_damaged_recordio_file_names_the_record(tmp_path):
    good = png(ZEROS)
    with pytest.raises(raymx.InputError, match=r"record 20 of .*rows.rec is no image that decodes"):
        local(counter()).fit(
            read_recordio(rec_file(tmp_path, [good] * 20 + [b"not an image"]), lambda image: image[0, :, 0])
        )
    whole = (tmp_path / "rows.rec").read_bytes()
    with pytest.raises(raymx.InputError, match="cut.rec is truncated in record 1"):
        read_recordio(written(tmp_path / "cut.rec", whole[:150]))


def test_a_file_that_a_worker_cannot_see_is_named(tmp_path):
    source = read_recordio(rec_file(tmp_path), lambda image: image[0, :, 0])
    (tmp_path / "rows.rec").unlink()  # The driver has it open, and the workers do not.
    with pytest.raises(raymx.InputError, match=r"cannot read .*rows.rec on .*every node"):
        local(counter()).fit(source)


def test_a_table_trains_as_its_arrays_do(shared):
    table = read_csv(shared / "data/concrete/concrete.csv", label="Strength")
    frame = pd.read_csv(shared / "data/concrete/concrete.csv")
    symbol = mx.sym.LinearRegressionOutput(nets.logits(classes=1), name="out")
    options = {"num_epoch": 1}
    assert_same_bits(
        local(symbol).fit(table, **options).model,
        local(symbol).fit(frame.drop(columns="strength"), frame.strength, **options).model,
    )


def test_california_housing_has_a_blank_and_a_text_column(shared):
    path = shared / "data/california-housing/housing.csv"
    label = "median_house_value"
    with pytest.raises(raymx.InputError, match=r"line 292, column 'total_bedrooms': the cell is blank. Pass fill="):
        read_csv(path, label)
    with pytest.raises(
        raymx.InputError, match=r"line 2, column 'ocean_proximity': 'NEAR BAY' is not a number.*features="
    ):
        read_csv(path, label, fill=0)
    assert read_csv(path, "ocean_proximity", fill=0).X.shape == (20640, 9)


def test_a_stop_loses_none_of_a_generators_batches(tmp_path):
    trainer = local(counter(), checkpoint=tmp_path, **nets.counting)
    batches = endless()
    trainer.fit(batches, num_epoch=1, epoch_size=21, callbacks=at_step(2, trainer.stop))
    assert nets.uses(trainer.fit(batches, num_epoch=1, epoch_size=21).model) == [1] * ROWS


def test_iterators_of_bare_arrays_and_ones_that_reuse_their_buffer():
    X, y = blobs(48)
    model = local(mlp()).fit(X, y).model
    buffer = np.zeros((8, 6), "float32")
    reusing = (np.copyto(buffer, X[at : at + 8]) or buffer for at in range(0, 48, 8))
    for batches in (reusing, mx.gluon.data.DataLoader(X, 8)):
        np.testing.assert_array_equal(local(model).predict(batches), model.predict(X, batch_size=8))


def test_a_trained_model_keeps_its_columns_and_classes():
    X, y = blobs(90)
    frame = pd.DataFrame(X, columns=list("abcdef"))
    names = np.array(["ant", "bee", "cat"])[y.astype(int)]
    model = (
        local(mlp(), optimizer="adam", optimizer_params={"learning_rate": 0.05}).fit(frame, names, num_epoch=30).model
    )
    rest = frame[list("fedcba")][y > 0], names[y > 0]
    again = local(model, optimizer_params={"learning_rate": 0}).fit(*rest, num_epoch=1)
    assert again.history[0]["train-accuracy"] == model.score(*rest)["accuracy"] > 0.9
    with pytest.raises(raymx.InputError, match="this loss does not take those"):
        local(mx.sym.LinearRegressionOutput(nets.logits(classes=1), name="out")).fit(frame, names)


def test_a_csv_iter_so_short_that_it_is_read_round_before_each_reset(tmp_path):
    batches = mx.io.CSVIter(data_csv=csv_file(tmp_path, ONE_HOT), data_shape=(ROWS,), batch_size=40)
    assert nets.uses(local(counter(), **nets.counting).fit(batches, num_epoch=10).model) == [10] * ROWS
