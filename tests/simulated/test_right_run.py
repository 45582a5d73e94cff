"""A Trainer's checkpoint resumes only the run that wrote it, comes often enough, and gives nothing away."""

import importlib
import json
import logging
import os
import signal
import sys
import warnings

import fsspec
import mxnet as mx
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

import raymx
from raymx.checkpoint import redaction, writer
from raymx.cli import main
from raymx.shipping import digests, sources

X = np.random.RandomState(0).rand(48, 3).astype("float32")
y = (X[:, 0] > 0.5).astype("float32")
NET = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="out"), name="softmax")
FORMS = {
    "arrays": lambda X, y: (X, y),
    "Dataset": lambda X, y: mx.gluon.data.ArrayDataset(X, y).transform_first(abs),
    "NDArrayIter": lambda X, y: mx.io.NDArrayIter(X, y, 8, shuffle=True),
    "DataLoader": lambda X, y: mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(X, y), 8, shuffle=True),
}


def fit(path, data=(X, y), num_epoch=1, *, net=NET, rate=0.1, callbacks=(), batch_size=8, **settings):
    checkpoint = raymx.Checkpoints(path, **settings)
    trainer = raymx.Trainer(net, optimizer_params={"learning_rate": rate}, checkpoint=checkpoint, local_mode=True)
    return trainer.fit(data, num_epoch=num_epoch, batch_size=batch_size, callbacks=callbacks)


@pytest.mark.parametrize("form", FORMS)
def test_one_corrected_label_or_value_is_noticed(form, tmp_path):
    fit(tmp_path, FORMS[form](X, y))
    assert fit(tmp_path, FORMS[form](X, y)).steps == 6
    corrected = np.where(np.arange(48) == 1, 1 - y, y)
    for data in (FORMS[form](X, corrected), FORMS[form](X + np.eye(48, 3, -1, "float32"), y)):
        with pytest.raises(raymx.CheckpointError, match=r"fingerprint of its \w+ was '\w+' and is now '\w+'"):
            fit(tmp_path, data, 2)
    assert fit(tmp_path, FORMS[form](X, corrected), 2, allow_changes=True).steps == 12
    assert fit(tmp_path, FORMS[form](X, corrected), 3).steps == 18


def test_a_large_array_is_not_read_whole():
    rows = np.broadcast_to(np.float32(1), (1 << 32, 16))
    assert digests.of_rows(rows) != digests.of_rows(np.broadcast_to(np.float32(2), rows.shape))


def test_a_finished_run_is_handed_back_only_for_what_it_was(tmp_path):
    fit(tmp_path, num_epoch=2)
    with pytest.raises(raymx.CheckpointError, match=r"is finished.*learning_rate was 0\.1 and is now 0\.5"):
        fit(tmp_path, num_epoch=2, rate=0.5)
    with pytest.raises(raymx.CheckpointError, match="num_epoch was 2 and is now 1"):
        fit(tmp_path, num_epoch=1)
    assert fit(tmp_path, num_epoch=3, rate=0.5).steps == 18
    assert fit(tmp_path, num_epoch=2).steps == 18  # The first stage of a script that is run again.


def test_a_mended_module_and_another_margin_are_noticed_and_a_comment_is_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def model(scale, comment="", margin=1):
        text = f"def loss(out, label):  # {comment}\n    return ({scale} * out[:, 0] - label).square()\n"
        (tmp_path / "own_loss.py").write_text(text)
        sys.modules.pop("own_loss", None)
        importlib.invalidate_caches()
        block = mx.gluon.nn.Dense(1)
        block.margin = margin
        return raymx.Model(block, loss=importlib.import_module("own_loss").loss)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fit(tmp_path / "run", net=model(1))
    assert fit(tmp_path / "run", net=model(1, "a remark"), num_epoch=2).steps == 12
    with pytest.raises(raymx.CheckpointError, match="the code of own_loss"):
        fit(tmp_path / "run", net=model(2), num_epoch=3)
    with pytest.raises(raymx.CheckpointError, match="margin was 1 and is now 2"):
        fit(tmp_path / "run", net=model(1, margin=2), num_epoch=3)
    assert fit(tmp_path / "run", net=model(2), num_epoch=3, allow_changes=True).steps == 18
    del sys.modules["own_loss"]


def test_another_batch_size_that_is_allowed_begins_its_epoch_anew(tmp_path):
    fit(tmp_path, callbacks=lambda event: not isinstance(event, raymx.events.StepDone) or event.step < 2)
    assert fit(tmp_path, batch_size=16, allow_changes=True).steps == 2 + 3


@pytest.mark.parametrize(("every_s", "is_saved"), [("auto", True), (None, False)])
def test_a_checkpoint_comes_in_mid_epoch_by_default(every_s, is_saved, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "AUTO_PACE", writer.AUTO_PACE._replace(least_interval_s=1e-9))
    result = fit(tmp_path, every_s=every_s)
    steps = [each.step for each in result.events if isinstance(each, raymx.events.CheckpointSaved)]
    assert (steps[0] < 6) == is_saved and raymx.Checkpoints("run").every_s == "auto"


def test_a_hangup_writes_a_checkpoint_though_it_comes_twice(tmp_path):
    def hang_up(event):
        for _ in range(2 * (isinstance(event, raymx.events.StepDone) and event.step == 3)):
            os.kill(os.getpid(), signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            fit(tmp_path, callbacks=hang_up)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert [each.name for each in tmp_path.glob("step-*")] == ["step-000003"]


def test_a_store_with_real_directories(tmp_path):
    (tmp_path / "run").mkdir()
    options = {"storage_options": {"path": str(tmp_path), "target_protocol": "file"}, "keep": 1}
    fit("dir://run", num_epoch=3, **options)
    fit("dir://run", resume=False, **options)
    found = sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("step-*"))
    assert found == ["run/earlier-1/step-000018", "run/step-000006"]


class WithLogin(MemoryFileSystem):
    protocol = "withlogin"

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"].rstrip("/")


def test_a_uris_password_is_in_no_log_event_or_file(caplog):
    fsspec.register_implementation("withlogin", WithLogin, clobber=True)
    uri = "withlogin://me:made-up-password@store/run-with-login"
    with caplog.at_level(logging.DEBUG, "raymx"):
        results = [fit(uri, num_epoch=each) for each in (1, 2)]
    assert main(["report", uri]) == 0
    texts = [caplog.text, repr(results[1].events), repr(raymx.Checkpoints(uri))]
    texts += [file.getvalue().decode(errors="replace") for file in WithLogin.store.values()]
    assert "me:***@store" in caplog.text and not any("made-up-password" in each for each in texts)


def test_which_words_are_taken_for_secrets(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DB_PASSWORD": "hunter22", "PWD": "/some/where", "DB": "sql://me:p4ssword@db"})
    words = ["--api-key", "abcdefg", "--max-tokens", "100000", "--tokenizer=spacy_en", "auth_token=hijklmn"]
    assert sorted(redaction.secrets_of(words).values()) == ["abcdefg", "hijklmn", "hunter22", "p4ssword"]


def test_damage_is_in_the_log_and_the_journal_where_warnings_are_off(tmp_path, caplog):
    fit(tmp_path, num_epoch=2)
    next(tmp_path.glob("step-000012/model-*.params")).write_bytes(b"torn")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit(tmp_path, num_epoch=2)
    records = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert ["is damaged" in each["text"] for each in records if each.get("warning")] == [True]
    assert "is damaged" in caplog.text


def test_predict_fills_blank_cells_as_training_did(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("a,b,label\n" + "1,,0\n1,1.5,1\n" * 8)
    fit(tmp_path / "run", raymx.data.read_csv(table, fill=1.5))
    assert main(["predict", str(tmp_path / "run"), str(table), "--out", str(tmp_path / "out.csv")]) == 0
    assert len(set((tmp_path / "out.csv").read_text().splitlines()[1:])) == 1


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("0,1,2\n0.5,0.25,1\n0.1,0.2,0\n", 2),
        (",0,1,2\n0,5,6,1\n1,7,8,0\n", 2),
        ("0,1,label\n0.5,0.25,cat\n0.1,0.2,dog\n", 2),
        ("0,1\n1,0\n0,1\n", 3),
        ("0,1,2\n5,6,1\n7,8,0\n", None),
    ],
)
def test_a_header_of_column_numbers_is_no_row(text, rows, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    if rows is None:
        with pytest.raises(raymx.InputError, match="header=True"):
            raymx.data.read_csv(tmp_path / "table.csv")
    else:
        assert len(raymx.data.read_csv(tmp_path / "table.csv")) == rows


def test_a_package_that_pip_has_put_in_a_target_is_not_the_users(tmp_path):
    (tmp_path / "some-1.0.dist-info").mkdir()
    (tmp_path / "some-1.0.dist-info/RECORD").write_text("some/__init__.py,,\nsingle.py,,\n")
    names = ["some/deep/part.py", "single.py", "train.py"]
    assert [sources.is_users_file(str(tmp_path / name)) for name in names] == [False, False, True]
