import itertools
import json
import os
import shutil
import sys

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx import CheckpointWarning, events
from raymx.checkpoint.archive import newest
from raymx.checkpoint.folder import Folder
from tests.support import ROOT, eventually, nets
from tests.support.nets import at_step, local, of_kind
from tests.support.oracle import assert_close, assert_same_bits, values_of
from tests.support.runs import X, assert_same_run, run, steps_in, stop_after, warm_up, y
from tests.support.simulation import NoCluster


@pytest.fixture(scope="module")
def calm():
    return run()


def test_a_run_resumes_from_every_one_of_its_steps_on_another_cluster(tmp_path, calm):
    run(raymx.Checkpoints(tmp_path / "all", every_steps=1, keep=100))
    assert steps_in(tmp_path / "all") == [f"step-{step:06d}" for step in range(1, 13)]
    for step, name in enumerate(steps_in(tmp_path / "all"), 1):
        shutil.copytree(tmp_path / "all" / name, tmp_path / str(step) / name)
        result = run(tmp_path / str(step), workers=1 + step % 3, servers=1 + step % 4)
        assert of_kind(result.events, events.Resumed)[0].step == step
        assert_same_run(result, calm)


@pytest.mark.parametrize(
    "optimizer", [name for name, kind in mx.optimizer.Optimizer.opt_registry.items() if name != "groupadagrad"]
)
def test_every_optimizers_state_is_saved_whole(optimizer, tmp_path):
    params = (
        warm_up()
        | ({"momentum": 0.9} if optimizer in ("sgd", "nag", "lars", "lbsgd") else {})
        | ({"batch_scale": 2} if optimizer == "lbsgd" else {})
    )
    options = {"optimizer": optimizer, "params": params, "net": nets.mlp(400), "num_epoch": 2}
    run(tmp_path, callbacks=stop_after(3), **options)
    assert_same_run(run(tmp_path, servers=3, **options), run(**options))


def test_a_chosen_rate_survives_unless_a_new_one_is_given(tmp_path):
    def trainer(rate):
        return local(nets.one_weight(), optimizer_params={"learning_rate": rate}, checkpoint=tmp_path)

    first = trainer(1)
    ones = np.ones((4, 1))
    first.fit(ones, num_epoch=1, batch_size=2, epoch_end_callback=lambda *_: setattr(first, "learning_rate", 10))
    assert trainer(1).fit(ones, num_epoch=2, batch_size=2).model.arg_params["w_weight"].asscalar() == -22
    result = trainer(100).fit(ones, num_epoch=3, batch_size=2)
    assert result.model.arg_params["w_weight"].asscalar() == -222
    assert of_kind(result.events, events.Resumed)[0].notes == (
        "learning_rate was 1 and is now 100",
        "num_epoch was 2 and is now 3",
    )


def test_a_finished_run_says_so_and_starts_nothing(tmp_path, calm):
    run(tmp_path)
    result = run(tmp_path, begin_epoch=1, fleet=NoCluster())
    assert "is finished" in str(result.events[0])
    assert_same_run(result, calm)


def test_more_workers_than_slices_cut_anew(tmp_path):
    run(tmp_path, workers=2, net=nets.mlp(), callbacks=stop_after(2))
    seen = []
    result = run(tmp_path, workers=4, net=nets.mlp(), callbacks=seen.append)
    assert len([name for name in of_kind(seen, events.StepDone)[0].spans if name.startswith("worker")]) == 4
    assert_close(result.model, run(net=nets.mlp()).model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 10}, "saved with batch_size=12, but this run has 10"),
        ({"seed": 1}, "seed=0, but this run has 1"),
        ({"optimizer": "sgd"}, "optimizer='adam', but this run has 'sgd'"),
        ({"data": (X[1:], y[1:])}, "rows=40, but this run has 39"),
        ({"net": nets.touchy(9)}, r"another network: its 'fc1_weight' is float32 \(700, 6\), but here .*\(9, 6\)"),
        ({"net": mx.sym.load_json(nets.touchy_symbol().tojson().replace('"relu",', '"tanh",'))}, "the layers differ"),
    ],
)
def test_other_settings_are_refused(change, message, tmp_path):
    run(tmp_path, num_epoch=1)
    with pytest.raises(raymx.CheckpointError, match=message):
        run(tmp_path, **change)
    assert steps_in(tmp_path) == ["step-000004"]


def test_starting_over_keeps_the_earlier_run(tmp_path, calm):
    run(tmp_path, seed=5, num_epoch=5)
    assert_same_run(run(raymx.Checkpoints(tmp_path, resume=False)), calm)
    assert (steps_in(tmp_path)[-1], steps_in(tmp_path / "earlier-1")[-1]) == ("step-000012", "step-000020")


def test_plain_mxnet_loads_a_checkpoint(tmp_path, calm):
    run(tmp_path)
    _, arg_params, aux_params = mx.model.load_checkpoint(str(tmp_path / "step-000012/model"), 3)
    assert_same_bits(arg_params | aux_params, calm.model)
    assert mx.nd.load(str(tmp_path / "step-000012/state.params"))["state:fc1_weight:2"].shape == (700, 6)


def test_pruning_keeps_the_newest_the_best_and_other_peoples_files(tmp_path):
    epochs = []
    scripted = mx.metric.CustomMetric(lambda label, output: [0.1, 0.9, 0.2, 0.3, 0.4][len(epochs)], "accuracy")

    notes = tmp_path / "step-000004/notes.txt"
    leave_notes = at_step(7, lambda: eventually(notes.parent.exists) and notes.touch())

    settings = raymx.Checkpoints(tmp_path, keep=2, best="val-accuracy")
    run(
        settings,
        num_epoch=5,
        eval_data=(X[:5], y[:5]),
        validation_metric=scripted,
        epoch_end_callback=lambda *_: epochs.append(1),
        callbacks=leave_notes,
    )
    assert steps_in(tmp_path) == ["step-000004", "step-000008", "step-000016", "step-000020"]
    assert [path.name for path in (tmp_path / "step-000004").iterdir()] == ["notes.txt"]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b'"nbatch": ') + 10 if path.name == "manifest.json" else len(data) // 2] ^= 1
    path.write_bytes(data)


def grow_to_a_terabyte(path):
    """It is sparse, and nobody could read it in the time that a test has."""
    os.truncate(path, 1 << 40)


def make_unreadable(path):
    path.unlink()
    path.symlink_to(path.name)


def nest_deeply(path):
    path.write_text("[" * 100_000)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, os.remove, grow_to_a_terabyte, make_unreadable, nest_deeply])
@pytest.mark.parametrize("file", ["manifest.json", "state.params", "model-0002.params", "model-symbol.json"])
def test_a_damaged_checkpoint_falls_back_and_none_whole_is_an_error(file, damage, tmp_path, calm):
    run(tmp_path / "run", num_epoch=2)
    shutil.copytree(tmp_path / "run", tmp_path / "hopeless", ignore=shutil.ignore_patterns("step-000004"))
    for name in ("run", "hopeless"):
        damage(tmp_path / name / "step-000008" / file)
    with pytest.warns(CheckpointWarning, match="step-000008 is damaged.*Using step-000004"):
        assert_same_run(run(tmp_path / "run"), calm)
    assert steps_in(tmp_path / "run") == ["step-000004", "step-000008-2", "step-000012"]
    with pytest.raises(raymx.CheckpointError, match="no checkpoint is whole"):
        run(tmp_path / "hopeless")


def test_no_flipped_bit_in_a_manifests_first_fields_goes_unnoticed(tmp_path):
    run(tmp_path, num_epoch=2)
    manifest = tmp_path / "step-000008/manifest.json"
    intact = manifest.read_bytes()
    for place, bit in itertools.product(range(intact.index(b'"run"')), range(8)):
        manifest.write_bytes(intact[:place] + bytes([intact[place] ^ 1 << bit]) + intact[place + 1 :])
        assert newest(Folder(tmp_path), lambda text: None).name == "step-000004"


def test_a_newer_format_is_refused_by_name(tmp_path):
    run(tmp_path, num_epoch=2)
    (tmp_path / "step-000008/manifest.json").write_text('{"format": 5}')
    with pytest.raises(raymx.CheckpointError, match="format version 5.*Upgrade"):
        run(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_version_opens_for_ever(version, tmp_path):
    """Each fixture is step 6 of this run. Other CPUs round differently, so the weights are close, not equal."""
    shutil.copytree(ROOT / f"tests/fixtures/checkpoint-v{version}", tmp_path / "run")
    result = run(tmp_path / "run", net=nets.touchy(4))
    assert of_kind(result.events, events.Resumed)[0].step == 6
    expected = json.loads((ROOT / "tests/fixtures/checkpoint-v1-result.json").read_text())
    got = values_of(result.model)
    assert_close(
        {name: got[name] for name in expected["weights"]},
        {name: np.array(each) for name, each in expected["weights"].items()},
        1e-3,
    )
    assert [epoch["train-accuracy"] for epoch in result.history] == expected["accuracies"]


def test_async_checkpoints_use_every_row_once(tmp_path):
    def fit(**options):
        trainer = local(
            nets.row_counter(50),
            3,
            kvstore="dist_async",
            checkpoint=raymx.Checkpoints(tmp_path, every_steps=4),
            **nets.counting,
        )
        return trainer.fit(np.arange(50), num_epoch=2, batch_size=3, **options)

    assert fit(callbacks=stop_after(6)).steps < 17
    assert nets.uses(fit().model) == [2] * 50


class StepLog:
    """A callback whose state is a list that it keeps adding to."""

    def __init__(self, crash_at=None):
        self.steps = []
        self.total = np.zeros(1)
        self.crash_at = crash_at

    def __call__(self, event):
        if isinstance(event, events.StepDone):
            self.steps.append(event.step)
            self.total += 1
            if event.step == self.crash_at:
                raise KeyError

    def state_dict(self):
        return {"steps": self.steps, 7: (self.total,)}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        (self.total,) = state[7]


def test_a_checkpoint_holds_the_callbacks_state_of_its_own_step(tmp_path):
    settings = raymx.Checkpoints(tmp_path, every_steps=5)
    with pytest.raises(KeyError):
        run(settings, callbacks=StepLog(crash_at=7))
    run(settings, callbacks=(log := StepLog()))
    assert (log.steps, log.total.tolist()) == (list(range(1, 13)), [12])


def test_callback_state_that_cannot_be_saved_is_named(tmp_path):
    log = StepLog()
    log.state_dict = lambda: {"file": sys.stdout}
    with pytest.raises(raymx.CheckpointError, match=r"state_dict\(\) of StepLog cannot be saved"):
        run(tmp_path, callbacks=log)


def many_epochs(folder, count):
    return local(nets.one_weight(), 1, checkpoint=folder).fit(np.ones((1, 1)), num_epoch=count)


def test_a_long_history_comes_back_whole(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v2-history", tmp_path / "run")
    history = many_epochs(tmp_path / "run", 100).history
    assert [epoch["epoch"] for epoch in history] == list(range(100))
    assert many_epochs(tmp_path / "run", 101).history[:100] == history


def test_a_damaged_page_of_history_costs_no_training(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v2-history", tmp_path / "run")
    truncate(min((tmp_path / "run/history").iterdir()))
    with pytest.warns(CheckpointWarning, match="lacks the first 32 epochs"):
        result = many_epochs(tmp_path / "run", 71)
    assert (of_kind(result.events, events.Resumed)[0].epoch, result.history[0]["epoch"]) == (70, 32)
