"""Each row once in each epoch, across a resume, whether or not an iterator can give its order again."""

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import events
from tests.support import nets
from tests.support.nets import at_step, blobs, local, notices, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.runs import steps_in

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")
ROWS = 24
IDS = np.arange(ROWS)


def count_uses(rows, checkpoint, stop_at=None, **options):
    trainer = local(nets.row_counter(ROWS), checkpoint=checkpoint, **nets.counting)
    return trainer.fit(rows, callbacks=at_step(stop_at, lambda: False), **{"num_epoch": 3} | options)


@pytest.mark.parametrize("epoch_size", [None, 3])
@pytest.mark.parametrize("stop_at", [2, 6, 9, 15])
def test_a_shuffling_ndarrayiter_goes_on_in_its_order_however_it_was_seeded(stop_at, epoch_size, tmp_path):
    def train(net, data, seed, folder=None, stop=None, **options):
        np.random.seed(seed)
        rows = mx.io.NDArrayIter(*data, batch_size=4, shuffle=True)
        callbacks = at_step(stop, lambda: False)
        epochs = 6 if epoch_size else 3
        return local(net, checkpoint=folder, **options).fit(
            rows, num_epoch=epochs, epoch_size=epoch_size, callbacks=callbacks
        )

    train(nets.row_counter(ROWS), [IDS], 0, tmp_path / "ids", stop_at, **nets.counting)
    result = train(nets.row_counter(ROWS), [IDS], 1, tmp_path / "ids", **nets.counting)
    assert nets.uses(result.model) == [3] * ROWS
    assert [each.step for each in of_kind(result.events, events.Resumed)] == [stop_at]
    train(nets.mlp(), blobs(ROWS), 0, tmp_path / "mlp", stop_at)
    assert_same_bits(train(nets.mlp(), blobs(ROWS), 1, tmp_path / "mlp").model, train(nets.mlp(), blobs(ROWS), 0).model)


class Unrepeatable:
    """Its order follows from a generator of its own."""

    def __init__(self, seed):
        self.random = np.random.RandomState(seed)

    def __iter__(self):
        return iter([(each,) for each in self.random.permutation(IDS).reshape(-1, 4)])


@pytest.mark.parametrize(("stop_at", "start"), [(4, None), (11, 6)])
def test_an_epoch_whose_order_is_gone_is_done_again_from_its_start(stop_at, start, tmp_path):
    settings = raymx.Checkpoints(tmp_path, every_steps=1, keep=2)
    count_uses(Unrepeatable(0), settings, stop_at)
    result = count_uses(Unrepeatable(1), settings)
    assert nets.uses(result.model) == [3] * ROWS
    assert [each.step for each in of_kind(result.events, events.Resumed)] == [start] * bool(start)
    assert "that epoch is done anew" in notices(result)[0]
    assert ([each["epoch"] for each in result.history], result.steps) == ([0, 1, 2], 18)
    assert f"step-{stop_at:06d}" in steps_in(tmp_path / "earlier-1")


def test_without_the_epochs_start_the_resume_is_refused_and_nothing_is_moved(tmp_path):
    count_uses(Unrepeatable(0), tmp_path, 9)
    (tmp_path / "step-000006").rename(tmp_path / "gone")
    with pytest.raises(raymx.CheckpointError, match="rows would come twice.*no checkpoint of that epoch's start"):
        count_uses(Unrepeatable(1), tmp_path)
    assert steps_in(tmp_path) == ["step-000009"]


def test_a_generator_in_another_order_is_refused(tmp_path):
    def batches(seed):
        yield from Unrepeatable(seed)

    count_uses(batches(0), tmp_path, 3, num_epoch=1)
    with pytest.raises(raymx.CheckpointError, match="a generator cannot be read again"):
        count_uses(batches(1), tmp_path, num_epoch=1)
    assert nets.uses(count_uses(batches(0), tmp_path, num_epoch=1).model) == [1] * ROWS


def test_an_endless_generator_goes_on_from_the_epochs_start(tmp_path):
    def batches(seed):
        random = np.random.RandomState(seed)
        while True:
            yield (random.randint(ROWS, size=4),)

    count_uses(batches(0), tmp_path, 7, epoch_size=5)
    result = count_uses(batches(1), tmp_path, epoch_size=5)
    assert [each.step for each in of_kind(result.events, events.Resumed)] == [5]
    assert sum(nets.uses(result.model)) == 3 * 5 * 4
