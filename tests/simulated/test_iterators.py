"""Every row once, however an iterator is shared or reused."""

import itertools

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx.data import streams
from tests.support import nets
from tests.support.nets import at_step, local

ROWS = 30
IDS = np.arange(ROWS, dtype="float32")
REGRESSION = mx.sym.LinearRegressionOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1), name="softmax")


def numbered_rows(shuffle=False):
    """Each row's label is its number."""
    return mx.io.NDArrayIter(np.ones((ROWS, 2)), IDS, 6, shuffle=shuffle)


class TrainedRows(mx.metric.EvalMetric):
    def __init__(self):
        super().__init__("rows")
        self.rows = []

    def update(self, labels, outputs):
        self.rows += labels[0].asnumpy().ravel().tolist()


def noting(rows):
    """Validation works on a copy of its metric, which shares this function."""
    return mx.metric.CustomMetric(lambda label, output: rows.extend(label.ravel().tolist()) or 0.0, name="rows")


def each_epoch(rows):
    return [sorted(rows[start : start + ROWS]) for start in range(0, len(rows), ROWS)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_iterator_for_training_and_validation(shuffle):
    trained = TrainedRows()
    validated = []
    rows = numbered_rows(shuffle)
    local(REGRESSION).fit(rows, num_epoch=3, eval_data=rows, eval_metric=trained, validation_metric=noting(validated))
    assert each_epoch(trained.rows) == each_epoch(validated) == [IDS.tolist()] * 3


@pytest.mark.parametrize("which", ["training", "validation"])
def test_a_callback_scores_an_iterator_that_fit_is_using(which):
    iterators = {"training": numbered_rows(shuffle=True), "validation": numbered_rows()}
    seen = {"validation": [], "scored": []}
    trained = TrainedRows()
    trainer = local(REGRESSION)
    trainer.fit(
        iterators["training"],
        num_epoch=2,
        eval_data=iterators["validation"],
        eval_metric=trained,
        validation_metric=noting(seen["validation"]),
        callbacks=at_step(2, lambda: trainer.score(iterators[which], eval_metric=noting(seen["scored"]))),
    )
    assert each_epoch(trained.rows) == each_epoch(seen["validation"]) == [IDS.tolist()] * 2
    assert seen["scored"] and each_epoch(seen["scored"]) == [IDS.tolist()]


def test_scoring_the_training_iterator_is_refused_if_the_rest_of_its_pass_is_too_large(monkeypatch):
    monkeypatch.setattr(streams, "MOST_HELD_BYTES", 10)
    rows = numbered_rows()
    trainer = local(REGRESSION)
    with pytest.raises(raymx.InputError, match="in the middle of a training pass.*an iterator of its own"):
        trainer.fit(rows, callbacks=at_step(1, lambda: trainer.score(rows)))


def uneven_batches():
    edges = [0, 3, 4, 11, 13, 20, 21, 26, ROWS]
    return [IDS[start:stop] for start, stop in itertools.pairwise(edges)]


def crash():
    raise KeyError("from the callback")


@pytest.mark.parametrize("has_checkpoints", [False, True])
@pytest.mark.parametrize("ending", [lambda: False, crash], ids=["a stop", "an exception"])
@pytest.mark.parametrize("wrap", [iter, lambda batches: (each for each in batches)], ids=["iter", "generator"])
def test_a_generator_goes_on_with_its_first_unused_batch(wrap, ending, has_checkpoints, tmp_path):
    checkpoint = raymx.Checkpoints(tmp_path, every_steps=2) if has_checkpoints else None
    trainer = local(nets.row_counter(ROWS), checkpoint=checkpoint, **nets.counting)
    batches = wrap([(each,) for each in uneven_batches()])
    try:
        trainer.fit(batches, num_epoch=1, callbacks=at_step(3, ending))
    except KeyError:
        assert ending is crash
    assert sum(nets.uses(trainer.model)) == 11
    assert nets.uses(trainer.fit(batches, num_epoch=1).model) == [1] * ROWS


@pytest.mark.parametrize("epoch_size", [None, 4])
@pytest.mark.parametrize("stop_at", [1, 2, 5, 8, 11])
def test_batches_of_uneven_size_across_a_resume(stop_at, epoch_size, tmp_path):
    def fit(**options):
        trainer = local(nets.row_counter(ROWS), checkpoint=tmp_path, **nets.counting)
        batches = [(each,) for each in uneven_batches()]
        return trainer.fit(batches, num_epoch=4 if epoch_size else 2, epoch_size=epoch_size, **options)

    assert fit(callbacks=at_step(stop_at, lambda: False)).steps == stop_at
    assert nets.uses(fit().model) == [2] * ROWS
