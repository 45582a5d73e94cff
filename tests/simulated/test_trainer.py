"""What a user of Trainer and Model sees, in local mode."""

import functools
import logging
import pickle

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import events
from raymx.fit import setup
from raymx.network.binding import Binding
from raymx.network.program import Device
from tests.support import nets
from tests.support.nets import at_step, blobs, images, local, mlp, of_kind
from tests.support.oracle import assert_close, assert_same_bits
from tests.support.simulation import NoCluster

X, y = blobs()
ONES = np.ones((20, 1))
VALUES = nets.start_values(mlp(), data=X.shape)


def weight(result):
    return result.model.arg_params["w_weight"].asscalar()


def test_history_events_and_status():
    trainer = local(mlp(), raymx.Workers(2, work_load_list=[1, 3]), kvstore=raymx.Store(servers=3))
    seen = []
    result = trainer.fit(
        X,
        y,
        num_epoch=3,
        begin_epoch=1,
        batch_size=16,
        eval_data=(X, y),
        callbacks=at_step(2, lambda: seen.append(trainer.status())),
    )
    assert [list(epoch) for epoch in result.history] == [
        ["epoch", "seconds", "train-accuracy", "train-cross-entropy", "val-accuracy", "val-cross-entropy"]
    ] * 2
    assert ([epoch["epoch"] for epoch in result.history], result.steps) == ([1, 2], 8)
    assert (seen[0].step, seen[0].epoch, [each.rows for each in seen[0].workers], len(seen[0].servers)) == (
        2,
        1,
        [4, 12],
        3,
    )
    assert result.history[-1]["val-accuracy"] == result.model.score(X, y)["accuracy"] == trainer.score(X, y)["accuracy"]
    assert len(of_kind(result.events, events.MemberJoined)) == 5


def test_one_log_line_for_each_epoch_or_none(caplog):
    with caplog.at_level(logging.INFO, "raymx"):
        local(mlp()).fit(X, y, num_epoch=2)
        assert not caplog.messages
        raymx.Trainer(mlp(), local_mode=True).fit(X, y, num_epoch=2)
    assert [line[:23] for line in caplog.messages[1:]] == ["epoch 0  train-accuracy", "epoch 1  train-accuracy"]


def test_two_fits_are_one_and_the_first_result_stays():
    trainer = local(nets.touchy(), optimizer="adam")
    first = trainer.fit(X, y, num_epoch=1, batch_size=16).model
    before = pickle.loads(pickle.dumps(first))
    trainer.score(X, y)
    second = trainer.fit(X, y, begin_epoch=1, num_epoch=3, batch_size=16).model
    assert_same_bits(second, local(nets.touchy(), optimizer="adam").fit(X, y, num_epoch=3, batch_size=16).model)
    assert_same_bits(first, before)


def test_either_layout_and_a_batch_larger_than_the_data():
    expected = local(mlp()).fit(X, y, num_epoch=2, batch_size=50)
    for options in ({}, {"layout": "colmajor"}):
        result = local(mlp()).fit(X.T, y, num_epoch=2, batch_size=1000, eval_data=(X.T, y), **options)
        assert_same_bits(result.model, expected.model)
    np.testing.assert_array_equal(expected.model.predict(X.T), expected.model.predict(X))


def test_epoch_size_goes_on_through_the_data():
    result = local(nets.row_counter(10), **nets.counting).fit(np.arange(10), num_epoch=3, epoch_size=2, batch_size=4)
    assert (result.steps, nets.uses(result.model)) == (6, [2] * 10)


def test_masks_differ_by_slice_and_step_and_order_by_epoch():
    def run(seed):
        seen = []
        data = mx.sym.var("data")
        masks = mx.sym.BlockGrad(mx.sym.Dropout(mx.sym.tile(mx.sym.ones_like(data), (1, 64))))
        symbol = mx.sym.Group([mx.sym.LinearRegressionOutput(nets.logits(classes=1, data=data), name="out"), masks])
        watch = mx.metric.CustomMetric(
            lambda label, output: seen.append((label.tolist(), output.tobytes())) or 0,
            output_names=[masks.list_outputs()[0]],
        )
        local(symbol, 4, seed=seed).fit(np.ones((8, 1)), np.arange(8), num_epoch=2, batch_size=4, eval_metric=watch)
        return seen[::2]

    seen = run(0)
    assert len({masks[at : at + 256] for _, masks in seen for at in range(0, 1024, 256)}) == 16
    assert seen[0][0] + seen[1][0] != seen[2][0] + seen[3][0]
    assert seen == run(0) != run(1)


def test_evaluation_does_not_disturb_training():
    data, labels = images()
    trainer = local(raymx.Model(nets.convnet(), initializer=mx.init.Xavier()))
    scores = []

    def evaluate(param):
        scores.append((trainer.score(data, labels), trainer.score(data, labels), trainer.model.score(data, labels)))
        np.testing.assert_array_equal(trainer.predict(data), trainer.model.predict(data))

    result = trainer.fit(data, labels, num_epoch=2, batch_size=8, eval_data=(data, labels), batch_end_callback=evaluate)
    assert_same_bits(
        result.model,
        local(raymx.Model(nets.convnet(), initializer=mx.init.Xavier()))
        .fit(data, labels, num_epoch=2, batch_size=8)
        .model,
    )
    assert all(first == second == third for first, second, third in scores)
    assert len({score[0]["cross-entropy"] for score in scores}) == 6


def test_padding_is_not_scored():
    model = raymx.Model(mx.sym.SoftmaxOutput(mx.sym.var("data"), name="softmax"))
    data = np.tile([1.0, 0.0], (10, 1))
    labels = np.array([0] * 6 + [1] * 4)
    assert local(model, 3).score(data, labels, batch_size=8)["accuracy"] == 0.6
    assert local(model, 3).score(mx.io.NDArrayIter(data, labels, 8))["accuracy"] == 0.6


def test_mxnets_callbacks(tmp_path, caplog):
    order = []
    with caplog.at_level(logging.INFO):
        result = local(mlp()).fit(
            X,
            y,
            num_epoch=2,
            batch_size=10,
            eval_data=(X, y),
            batch_end_callback=[
                mx.callback.Speedometer(10, 2),
                lambda param: order.append((param.epoch, param.nbatch)),
            ],
            epoch_end_callback=[
                mx.callback.do_checkpoint(str(tmp_path / "net")),
                lambda epoch, *_: order.append(epoch),
            ],
        )
    assert order == [*((0, n) for n in range(5)), 0, *((1, n) for n in range(5)), 1]
    assert sum("samples/sec\taccuracy=" in line for line in caplog.messages) == 4
    assert_same_bits(raymx.Model.load(tmp_path / "net"), result.model)
    assert (
        result.history[1]["train-accuracy"]
        == local(mlp()).fit(X, y, num_epoch=2, batch_size=10).history[1]["train-accuracy"]
    )


@pytest.mark.parametrize("how", ["batch", "stop", "close", "epoch"])
def test_a_stop_holds_from_the_very_next_step(how):
    trainer = local(nets.one_weight(), optimizer_params={"learning_rate": 1})
    callback = {
        "batch": {"batch_end_callback": lambda param: param.nbatch != 2},
        "stop": {"callbacks": at_step(3, trainer.stop)},
        "close": {"callbacks": at_step(3, trainer.close)},
        "epoch": {"epoch_end_callback": lambda *_: False, "epoch_size": 3},
    }[how]
    result = trainer.fit(ONES, batch_size=2, **callback)
    assert (result.steps, weight(result), result.events[-1].reason) == (3, -3, "stopped")
    assert weight(trainer.fit(ONES, batch_size=2, num_epoch=1)) == -13


def test_assigning_to_the_optimizers_lr_holds_from_the_very_next_step():
    optimizer = mx.optimizer.SGD(
        learning_rate=1, rescale_grad=0.5, lr_scheduler=mx.lr_scheduler.FactorScheduler(100, base_lr=1)
    )
    trainer = local(nets.one_weight(), optimizer=optimizer)
    assert (
        weight(trainer.fit(ONES, batch_size=2, num_epoch=1, callbacks=at_step(3, lambda: setattr(optimizer, "lr", 10))))
        == -73
    )
    assert trainer.learning_rate == 10


def test_an_exception_in_a_callback_is_the_callers_and_the_weights_are_kept():
    trainer = local(nets.one_weight(), optimizer_params={"learning_rate": 1})
    with pytest.raises(ZeroDivisionError):
        trainer.fit(ONES, batch_size=2, callbacks=at_step(4, lambda: 1 / 0))
    assert trainer.model.arg_params["w_weight"].asscalar() == -4


def test_an_exception_on_a_worker_comes_once_with_its_traceback():
    fails = []

    def loss(output, label):
        if fails:
            raise KeyError("no such thing")
        return output.sum(1) * label

    trainer = local(raymx.Model(nets.logits(), loss=loss), 3)
    with pytest.raises(raymx.WorkerError, match=r"(?s)worker-\d raised.*in loss.*KeyError: 'no such thing'"):
        trainer.fit(X, y, batch_size=10, callbacks=at_step(2, lambda: fails.append(True)))
    fails.clear()
    assert trainer.fit(X, y, num_epoch=1).steps == 1


def inverse():
    return mx.sym.MakeLoss(
        mx.sym.broadcast_div(mx.sym.var("w_weight", shape=(1, 1), init=mx.init.Zero()), mx.sym.var("data"))
    )


def test_a_step_that_is_not_finite_is_skipped_and_a_run_of_them_is_an_error():
    data = np.ones((8, 1))
    data[3] = 0
    params = {"learning_rate": 1, "lr_scheduler": mx.lr_scheduler.MultiFactorScheduler([2], 0.5)}
    result = local(inverse(), optimizer_params=params).fit(data, num_epoch=1, batch_size=2, shuffle=False)
    assert (weight(result), [event.step for event in of_kind(result.events, events.StepSkipped)]) == (-2.5, [2])
    with pytest.raises(raymx.RaymxError, match="not finite in 10 steps in a row"):
        local(inverse()).fit(data * 0, batch_size=2)


def test_a_monitor_reports_at_its_interval(caplog):
    with caplog.at_level(logging.INFO):
        result = local(mlp()).fit(
            X, y, num_epoch=1, batch_size=10, monitor=mx.monitor.Monitor(2, pattern="fc2_(output|bias)$")
        )
    assert [line.split()[1:3] for line in caplog.messages] == [
        [step, name] for step in "135" for name in ("fc2_output", "fc2_bias")
    ]
    assert_same_bits(result.model, local(mlp()).fit(X, y, num_epoch=1, batch_size=10).model)


@pytest.mark.parametrize("gluon", [False, True])
def test_the_copying_path_of_a_gpu_gives_the_same_bits_on_a_second_cpu_context(gluon, monkeypatch):
    def run():
        block = nets.nn.HybridSequential()
        block.add(nets.nn.Dense(9), nets.nn.BatchNorm(), nets.nn.Dense(3))
        trainer = local(
            raymx.Model(block, loss=mx.gluon.loss.SoftmaxCELoss()) if gluon else nets.touchy(), optimizer="adam"
        )
        return trainer.fit(X, y, num_epoch=2, batch_size=16, eval_data=(X, y))

    direct = run()
    bindings = []
    refresh = Binding.refresh
    monkeypatch.setattr(Binding, "refresh", lambda binding: bindings.append(binding) or refresh(binding))
    monkeypatch.setattr(setup, "device_of", lambda workers: Device(mx.cpu(1)))
    copied = run()
    binding = bindings[-1]
    assert {each.context for each in [*binding.values, *binding.gradients.values()]} == {mx.cpu(1)}
    assert_same_bits(copied.model, direct.model)
    assert copied.history[-1]["val-cross-entropy"] == direct.history[-1]["val-cross-entropy"]


def test_async_reports_staleness():
    seen = []
    result = local(mlp(), 3, kvstore="dist_async", optimizer_params={"learning_rate": 0.3}).fit(
        X, y, num_epoch=8, batch_size=5, callbacks=seen.append
    )
    assert {event.staleness for event in of_kind(seen, events.StepDone)} == {0, 1, 2}
    assert 1 < result.history[-1]["staleness"] < 2 and result.model.score(X, y)["accuracy"] > 0.9


def spoiled(array, at, value):
    array = array.astype(np.result_type(array, value))
    array[at] = value
    return array


BAD = {
    "the data are empty": lambda T: T(mlp()).fit(X[:0], y[:0]),
    r"'data' has 50 .*'softmax_label' has 49": lambda T: T(mlp()).fit(X, y[1:]),
    r"'data' of shape \(50, 5\) needs 'fc1_weight' of shape \(8, 5\), but the model's has shape \(8, 6\)": lambda T: T(
        raymx.Model(mlp(), arg_params=VALUES)
    ).fit(X[:, :5], y),
    r"'lin_label' has shape \(50, 2\).*needs \(50, 3\)": lambda T: T(
        mx.sym.LinearRegressionOutput(nets.logits(), name="lin")
    ).fit(X, X[:, :2]),
    "'data' has nan in row 7": lambda T: T(mlp()).fit(spoiled(X, (7, 2), np.nan), y),
    r"1e\+300 in row 0: it is not a finite float32": lambda T: T(mlp()).fit(spoiled(X, 0, 1e300), y),
    "has 3.0 in row 9: the network has 3 classes": lambda T: T(mlp()).fit(X, spoiled(y, 9, 3)),
    "has 0.5 in row 9": lambda T: T(mlp()).fit(X, spoiled(y, 9, 0.5)),
    "eval_data: .*has -1.0 in row 2": lambda T: T(mlp()).fit(X, y, eval_data=(X, spoiled(y, 2, -1))),
    r"eval_data: one row is .*\(1, 5\).*\(1, 6\)": lambda T: T(mlp()).fit(X, y, eval_data=(X[:, :5], y)),
    'Pass layout="rowmajor" or': lambda T: T(mlp()).fit(X[:6], y[:6]),
    "unknown optimizer 'adamm'. Did you mean 'adam'": lambda T: T(mlp(), optimizer="adamm"),
    "no option 'lr'. Did you mean 'learning_rate'": lambda T: T(mlp(), optimizer_params={"lr": 1}),
    "unknown metric 'acuracy'. Did you mean 'accuracy'": lambda T: T(mlp()).fit(X, y, eval_metric="acuracy"),
    "arg_params lacks 'fc1_bias'.*allow_missing": lambda T: raymx.Model(
        mlp(), arg_params={"fc1_weight": VALUES["fc1_weight"]}
    ),
    "has 'fc3_bias'.*Did you mean.*allow_extra": lambda T: raymx.Model(mlp(), arg_params=VALUES | {"fc3_bias": y}),
    "fixed_param_names has 'fc1_wieght'.*Did you mean 'fc1_weight'": lambda T: raymx.Model(
        mlp(), fixed_param_names=["fc1_wieght"]
    ),
    "data_names has 'dta'.*Did you mean 'data'": lambda T: raymx.Model(mlp(), data_names=["dta"]),
    "no data input 'dta'. Did you mean 'data'": lambda T: T(mlp()).fit({"dta": X}, y),
    "uses 'fc1_bias'.* more than once": lambda T: raymx.Model(nets.logits(data=nets.logits())),
    "needs 'softmax_label'. Pass y": lambda T: T(mlp()).fit(X),
    "no loss layer": lambda T: T(nets.logits()).fit(X, y),
    "work_load_list has 2 weights, but workers is 3": lambda T: raymx.Workers(3, work_load_list=[1, 2]),
    "maximum of workers must be a whole number of at least 3": lambda T: T(mlp(), workers=(3, 2)),
    "unknown kvstore 'dist-sync'. Did you mean 'dist_sync'": lambda T: T(mlp(), kvstore="dist-sync"),
    "compression must be": lambda T: raymx.Store(compression="fp8"),
    "batch_size must be a whole number": lambda T: T(mlp()).fit(X, y, batch_size=0),
    "needs a CUDA build.*mxnet-cu117": lambda T: T(mlp(), workers=raymx.Workers(1, device="gpu")).fit(X, y),
    "is a path. Read it with": lambda T: T(mlp()).fit("rows.csv"),
    "generator can be read only once": lambda T: T(mlp()).fit((X, y) for _ in range(3)),
    "net must be a Symbol": lambda T: T("mlp"),
    "has no values for 'fc1_weight'": lambda T: T(mlp()).predict(X),
    "'val-accuracy', which this run does not measure.*need eval_data": lambda T: T(
        mlp(), checkpoint=raymx.Checkpoints("unused", best="val-accuracy")
    ).fit(X, y),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_anything_starts(message):
    with pytest.raises(raymx.InputError, match=message) as caught:
        BAD[message](functools.partial(raymx.Trainer, local_mode=NoCluster()))
    assert isinstance(caught.value, ValueError) and str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_load_takes_the_newest_epoch_and_names_what_is_wrong(tmp_path):
    prefix = str(tmp_path / "a[1]")
    for epoch in (9, 10000):
        mx.model.save_checkpoint(prefix, epoch, mlp(), {name: value * epoch for name, value in VALUES.items()}, {})
    assert_close(raymx.Model.load(prefix), {name: value * 10000 for name, value in VALUES.items()})
    with pytest.raises(raymx.InputError, match="saved epochs are: 9, 10000"):
        raymx.Model.load(prefix, 3)
    (tmp_path / "a[1]-0009.params").write_bytes((tmp_path / "a[1]-0009.params").read_bytes()[:90])
    with pytest.raises(raymx.InputError, match="may be truncated"):
        raymx.Model.load(prefix, 9)
    with pytest.raises(raymx.InputError, match="cannot read the symbol"):
        raymx.Model.load(tmp_path / "none")


def test_begin_epoch_continues_a_plain_checkpoint(tmp_path):
    first = local(mlp()).fit(X, y, num_epoch=2, batch_size=16).model
    mx.model.save_checkpoint(str(tmp_path / "net"), 2, first.symbol, first.arg_params, first.aux_params)
    resumed = local(raymx.Model.load(tmp_path / "net", 2)).fit(X, y, begin_epoch=2, num_epoch=4, batch_size=16)
    assert_same_bits(resumed.model, local(mlp()).fit(X, y, num_epoch=4, batch_size=16).model)


def test_a_callback_may_catch_a_workers_error_again_and_again():
    trainer = local(nets.touchy())
    caught = []

    def score_badly(param):
        with pytest.raises(raymx.WorkerError, match="is for two classes") as error:
            trainer.score(X, y, eval_metric="f1", batch_size=10)
        caught.append(error)

    result = trainer.fit(X, y, num_epoch=1, batch_size=16, batch_end_callback=score_badly)
    assert len(caught) == 4
    assert_same_bits(result.model, local(nets.touchy()).fit(X, y, num_epoch=1, batch_size=16).model)


def test_a_rate_set_between_fits_holds_despite_a_checkpoint_and_numpy_integers_do_no_harm(tmp_path):
    trainer = local(nets.one_weight(), optimizer_params={"learning_rate": 1}, checkpoint=tmp_path)
    one = np.int64(1)
    trainer.fit(ONES, num_epoch=one, begin_epoch=one - 1, batch_size=10 * one, epoch_size=2 * one)
    trainer.learning_rate = 10
    assert weight(trainer.fit(ONES, num_epoch=2, batch_size=10, epoch_size=2)) == -22
