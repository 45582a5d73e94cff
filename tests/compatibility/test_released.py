"""What users stored with f5db64a and with d646b31, which both call themselves 0.1.0, opens whole."""

import functools
import importlib
import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import raymx
from raymx.launch import run_script
from tests.support import ROOT
from tests.support.nets import notices, of_kind, raymx_warnings
from tests.support.oracle import assert_close

FOLDER = ROOT / "tests/fixtures/release-0.1.0"
PREDICTIONS = json.loads((FOLDER / "predictions.json").read_text())
LATER = ROOT / "tests/fixtures/release-d646b31"
LATER_PREDICTIONS = json.loads((LATER / "predictions.json").read_text())


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("stored_models")


def resume(stored, kind, folder):
    shutil.copytree(FOLDER / f"checkpoint-{kind}", folder / "run")
    return stored.train(kind, folder / "run")


@pytest.mark.parametrize("kind", sorted(path.stem for path in FOLDER.glob("*.pickle")))
def test_a_pickled_model_predicts_as_it_did_and_trains_on(stored, kind):
    model = pickle.loads((FOLDER / f"{kind}.pickle").read_bytes())
    _, data, labels = stored.job(kind)
    np.testing.assert_allclose(model.predict(data, raw=True)[:4], PREDICTIONS[kind], atol=1e-5)
    trainer = raymx.Trainer(model, optimizer_params={"learning_rate": 0.1}, workers=2, local_mode=True, verbose=False)
    trained = trainer.fit(data, labels, num_epoch=1).model
    assert np.abs(trained.predict(data, raw=True)[:4] - PREDICTIONS[kind]).max() > 1e-4


def test_a_pickled_block_brings_its_own_source(tmp_path):
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb')).net).__name__)"
    command = [sys.executable, "-c", code, FOLDER / "own-block.pickle"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.strip() == "Gated"


@pytest.mark.parametrize("kind", ["symbol", "sparse"])
def test_a_checkpoint_resumes_to_the_result_of_its_release(stored, kind, tmp_path):
    """Other CPUs round differently, so the result is close, not equal."""
    with raymx_warnings() as caught:
        result = resume(stored, kind, tmp_path)
    assert caught == []
    assert [event.step for event in of_kind(result.events, raymx.events.Resumed)] == [stored.STOP_AT]
    assert [epoch["epoch"] for epoch in result.history] == [0, 1, 2]
    np.testing.assert_allclose(result.model.predict(stored.job(kind)[1], raw=True)[:4], PREDICTIONS[kind], atol=1e-4)


def test_a_resumed_run_keeps_its_class_for_each_kind_of_space(stored, tmp_path):
    model = resume(stored, "symbol", tmp_path).model
    assert model.classes == ("New York", "New\u00a0York", "Z\u00fcrich")
    assert model.score(stored.X, stored.CITIES)["accuracy"] == (model.predict(stored.X) == stored.CITIES).mean()
    assert len(stored.train("symbol").model.classes) == 2


def test_a_block_resumes_to_its_releases_result_if_batch_norm_stays_within_slices(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(raymx, "Model", functools.partial(raymx.Model, sync_batch_norm=False))
    model = resume(stored, "block", tmp_path).model
    np.testing.assert_allclose(model.predict(stored.X)[:4], PREDICTIONS["block"], atol=1e-4)


def test_a_run_whose_slices_were_weighted_wrongly_goes_on_as_one_device_would(stored, tmp_path):
    name = "checkpoint-soft-labels"
    got = resume(stored, "soft-labels", tmp_path).model
    model, data, labels = stored.job("soft-labels")
    options = {"optimizer": "adam", "optimizer_params": {"learning_rate": 0.05}, "local_mode": True, "verbose": False}
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    trainer = raymx.Trainer(model, workers=raymx.Workers(1, slices=1), checkpoint=folder, **options)
    assert_close(got, trainer.fit(data, labels, num_epoch=3, batch_size=8).model)


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.syspath_prepend(LATER)
    return importlib.import_module("stored_runs")


@pytest.mark.parametrize("kind", sorted(path.stem for path in LATER.glob("*.pickle")))
def test_a_later_pickled_model_predicts_as_it_did_and_trains_on(runs, kind):
    model = pickle.loads((LATER / f"{kind}.pickle").read_bytes())
    _, data, labels = runs.job(kind)
    np.testing.assert_allclose(model.predict(data)[:4], LATER_PREDICTIONS[kind], atol=1e-5)
    assert model.sync_batch_norm is (True if kind == "synchronised" else None)
    trainer = raymx.Trainer(model, optimizer_params={"learning_rate": 0.1}, workers=2, local_mode=True, verbose=False)
    assert np.abs(trainer.fit(data, labels, num_epoch=1).model.predict(data)[:4] - LATER_PREDICTIONS[kind]).max() > 1e-4


def test_a_new_pickle_keeps_batch_norm_within_slices(runs):
    assert pickle.loads(pickle.dumps(runs.job("block", sync_batch_norm=False)[0])).sync_batch_norm is False


def assert_resumes_to_its_result(runs, kind, folder, **options):
    result = runs.train(kind, shutil.copytree(LATER / f"checkpoint-{kind}", folder / "run"), **options)
    assert [event.step for event in of_kind(result.events, raymx.events.Resumed)] == [runs.STOP_AT]
    assert notices(result) == []
    np.testing.assert_allclose(result.model.predict(runs.job(kind)[1])[:4], LATER_PREDICTIONS[kind], atol=1e-4)


@pytest.mark.parametrize("kind", sorted(set(LATER_PREDICTIONS) - {"ray-data"}))
def test_a_later_checkpoint_resumes_to_the_result_of_its_release(runs, kind, tmp_path):
    """That of the mean goes on dividing by the rows."""
    assert_resumes_to_its_result(runs, kind, tmp_path, **{"sync_batch_norm": False} if kind == "block" else {})


def test_by_default_a_resumed_runs_batch_norm_spans_the_batch_and_it_says_so(runs, tmp_path):
    result = runs.train("block", shutil.copytree(LATER / "checkpoint-block", tmp_path / "run"))
    assert of_kind(result.events, raymx.events.Resumed)[0].notes == ("sync_batch_norm was False and is now True",)


@pytest.mark.slow
@pytest.mark.usefixtures("private_ray")
class TestOnRay:
    def test_a_pass_over_a_ray_dataset_ends_in_the_order_that_it_began_in(self, runs, tmp_path):
        assert_resumes_to_its_result(runs, "ray-data", tmp_path)

    @pytest.mark.parametrize("kind", ["dist_sync", "horovod"])
    def test_a_scripts_checkpoint_resumes_to_the_result_of_its_release(self, kind, tmp_path, monkeypatch, capfd):
        shutil.copytree(LATER / kind, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("result.json"))
        monkeypatch.chdir(tmp_path)
        saved_step = int(max(tmp_path.glob("run/step-*")).name.removeprefix("step-"))
        assert run_script("train.py", workers=2, checkpoint="run") == 0
        assert list(map(int, re.findall(r"\[0\] step (\d+)", capfd.readouterr().out))) == list(range(saved_step, 30))
        got, expected = (json.loads((each / "result.json").read_text()) for each in (tmp_path, LATER / kind))
        assert got["rows"] == expected["rows"]
        np.testing.assert_allclose(got["weights"], expected["weights"], rtol=1e-4)

    def test_a_checkpoint_of_shards_ranks_goes_on_as_one_script_with_no_row_skipped(self, tmp_path, monkeypatch):
        """Its two ranks had trained on 16 of the second epoch's 20 batches. It is stopped once more within that."""
        shutil.copytree(LATER / "shard", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("result.json"))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("raymx.script.launcher.snapshots.LEAST_INTERVAL_S", 0.05)
        (tmp_path / "slowly").touch()
        every = raymx.Checkpoints("run", keep=99)
        with raymx_warnings() as caught:
            assert run_script("train.py", workers=3, checkpoint=every) == 0
            got, released = (json.loads((each / "result.json").read_text()) for each in (tmp_path, LATER / "shard"))
            later = sorted(tmp_path.glob("run/step-*"))[4:]
            assert (
                max(tmp_path.glob("run/step-*")) in later
                and sorted(tmp_path.glob("run/step-*"))[3].name < "step-000022"
            )
            for each in later:
                shutil.rmtree(each)
            assert run_script("train.py", workers=1, checkpoint=every) == 0
        assert json.loads((tmp_path / "result.json").read_text()) == got and caught == []
        batches, rank_0s = (np.reshape(each["rows"], (-1, 4)).tolist() for each in (got, released))
        assert batches[:18] == rank_0s[:18] and batches[18:22:2] == rank_0s[18:20] and len(batches) == 22 + 20
        assert len(set(np.ravel(batches[10:22]))) == 48 and sorted(np.ravel(batches[22:])) == list(range(80))
        np.testing.assert_allclose(
            got["weights"], np.eye(3).ravel(), atol=np.abs(released["weights"] - np.eye(3).ravel()).max()
        )
