"""The report in a real browser, and the ready-made callbacks."""

import json
import re
import sys
import time
from pathlib import Path

import mxnet as mx
import pytest

import raymx
from raymx.callbacks import EarlyStopping, ReduceOnPlateau, TensorBoard, Timeline
from raymx.report.page import advice, write_report
from tests.support import nets
from tests.support.nets import local

X, y = nets.blobs()


def test_the_advice_follows_where_the_time_goes():
    shares = dict.fromkeys(["compute", "data", "waiting", "wire", "update"], 0.0)
    assert "should help" in advice(shares | {"compute": 0.9, "wire": 0.1})
    assert "larger batch" in advice(shares | {"compute": 0.3, "wire": 0.7})
    assert "work_load_list" in advice(shares | {"compute": 0.5, "waiting": 0.5})


def scripted(folder, callback, stop_at=None):
    """Each epoch is one step, and its figure is the next of these."""
    trainer = local(nets.mlp(), optimizer_params={"learning_rate": 1}, checkpoint=folder)
    rates = []
    figure = mx.metric.CustomMetric(lambda *_: [5, 4, 4.5, 3, 3, 3.5, 4, 4, 4, 4][trainer.status().epoch], "error")
    stops = {"epoch_end_callback": lambda epoch, *_: rates.append(trainer.learning_rate) or epoch + 1 != stop_at}
    return trainer.fit(X, y, num_epoch=10, eval_metric=figure, callbacks=callback, **stops), rates


def test_early_stopping_resumes_with_the_run(tmp_path):
    assert scripted(tmp_path, EarlyStopping("train-error", patience=3), stop_at=5)[0].steps == 5
    for _ in range(2):  # Once it has stopped, it stays stopped.
        assert scripted(tmp_path, EarlyStopping("train-error", patience=3))[0].steps == 7
    with pytest.raises(raymx.InputError, match="EarlyStopping names 'val-error'"):
        scripted(tmp_path, EarlyStopping("val-error"))


def test_rate_on_plateau_resumes_with_the_run(tmp_path):
    rates = [
        rate
        for stop_at in (7, None)
        for rate in scripted(tmp_path, ReduceOnPlateau("train-error", factor=0.5, min_lr=0.2), stop_at)[1]
    ]
    assert rates == [1] * 5 + [0.5] * 2 + [0.25] * 2 + [0.2]


def test_tensorboard_reads_what_was_written(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = local(nets.mlp()).fit(
        X, y, num_epoch=2, batch_size=10, eval_data=(X, y), callbacks=TensorBoard(tmp_path, every_steps=4)
    )
    board = EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in board.Scalars("val/accuracy")] == [
        (5 * at + 5, pytest.approx(epoch["val-accuracy"])) for at, epoch in enumerate(result.history)
    ]
    assert [(each.step, each.value) for each in board.Scalars("workers")] == [(4, 2), (8, 2)]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(raymx.InputError, match="'tensorboard' extra"):
        TensorBoard("unused")


def test_the_timeline_has_a_track_for_each_member_and_the_profiled_operators(tmp_path):
    local(nets.mlp()).fit(
        X, y, num_epoch=1, batch_size=10, callbacks=Timeline(tmp_path / "trace.json", profile_steps=range(2, 4))
    )
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {each["args"]["name"]: each["pid"] for each in trace if each["ph"] == "M"}
    assert set(tracks) == {"coordinator", "worker-0", "worker-1", "server-0"}
    own = [each for each in trace if each["pid"] == tracks["worker-1"]]
    assert [each["args"]["step"] for each in own if each["name"] == "compute"] == [1, 2, 3, 4, 5]
    assert (
        sum(each["ph"] == "B" and "SoftmaxOutput" in each["name"] and "backward" not in each["name"] for each in own)
        == 2
    )


def text_of_report(folder):
    return re.sub(r"(?s)<(style|script).*?</\1>|<[^>]+>", " ", Path(write_report(folder)).read_text())


def test_a_report_says_why_its_run_stopped_and_which_epoch_was_best(tmp_path):
    scripted(tmp_path, EarlyStopping("train-error", patience=3))
    text = text_of_report(tmp_path)
    assert "early stopping, since train-error has not improved" in text
    assert "The best epoch was 3" in text and "batch_size" in text


def test_a_report_says_that_its_run_has_failed(tmp_path):
    with pytest.raises(ZeroDivisionError):
        local(nets.mlp(), checkpoint=tmp_path).fit(X, y, num_epoch=3, epoch_end_callback=lambda *_: 1 / 0)
    assert "ZeroDivisionError" in text_of_report(tmp_path)


def test_time_in_callbacks_is_billed_to_them():
    heard = []
    local(nets.mlp()).fit(
        X, y, num_epoch=1, batch_size=10, batch_end_callback=lambda _: time.sleep(0.05), callbacks=heard.append
    )
    steps = [each for each in heard if isinstance(each, raymx.events.StepDone)]
    assert sum(each.phases["callbacks"] for each in steps) > sum(each.phases["wire"] for each in steps)
