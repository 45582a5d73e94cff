"""A script on Ray gets back all that it had, resumes only as itself, and stores no key."""

import glob
import os
import signal
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx.launch import run_script

pytestmark = pytest.mark.slow
SCRIPT = """
import argparse, json, os, time, raymx, model
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--api-key")
args = parser.parse_args()
scale = json.load(open("settings.json"))
for step in raymx.resumable(range(40)):
    time.sleep(0.05)
    url = f"{args.api_key} {os.environ['MXNET_TEST_TOKEN']}"
    used = [args.rate, scale, model.VALUE]
json.dump(used + [url], open("used", "w"))
"""


def die_once(is_time):
    if is_time and raymx.rank() == 0 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)


def noise(row):
    return np.array([np.random.rand(), mx.nd.random.uniform().asscalar()], "float32")


def many_habits():
    """It seeds MXNet and NumPy, resumes by itself, keeps logs, and has a quick epoch before a slow one."""
    mx.random.seed(0)
    np.random.seed(0)
    rank = raymx.rank()
    store = mx.kv.create("dist_sync")
    store.set_gradient_compression({"type": "2bit", "threshold": 1.0})
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1.0))
    weight = mx.nd.zeros(1)
    store.init(0, weight)
    loaders = [
        mx.gluon.data.DataLoader(mx.gluon.data.SimpleDataset(range(rows)).transform(noise), 1, num_workers=1)
        for rows in (2, 70)
    ]
    rates = (each for each in range(1000))
    drawn = []
    Path(f"table-{rank}").write_text("step\n")
    with open(f"log-{rank}", "w") as log:
        for epoch in raymx.resumable(range(len(glob.glob(f"done-{rank}-*")), 2)):
            for rows in raymx.resumable(loaders[epoch]):
                time.sleep(0.05)
                drawn.append([epoch, next(rates), *rows.asnumpy().ravel().tolist()])
                store.pushpull(0, mx.nd.array([1 / 64]), out=weight)
                print(len(drawn), file=log)
                with open(f"table-{rank}", "a") as table:
                    print(len(drawn), file=table)
                die_once(len(drawn) == 60)
            Path(f"done-{rank}-{epoch}").touch()
    for name in glob.glob(f"done-{rank}-*"):
        os.remove(name)
    return drawn, weight.asscalar(), Path(f"log-{rank}").read_text(), Path(f"table-{rank}").read_text()


def carries_an_iterator():
    batches = None
    seen = []
    for step in raymx.resumable(range(60)):
        time.sleep(0.04)
        batches = batches or mx.io.NDArrayIter(np.arange(100))
        seen.append(int(batches.next().data[0].asscalar()))
        die_once(step == 50)
    return seen


def resumes_by_itself_from_a_list():
    trained = []
    for epoch in raymx.resumable(list(range(len(glob.glob("done-*")), 60))):
        time.sleep(0.04)
        trained.append(epoch)
        die_once(epoch == 50)
        Path(f"done-{epoch}").touch()
    return trained


@pytest.mark.usefixtures("private_ray")
class TestOnOneRay:
    @pytest.fixture(autouse=True)
    def in_own_folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)

    def test_generators_loaders_logs_residuals_and_epochs_go_on(self):
        calm = raymx.run(many_habits, workers=2)
        Path("kill").touch()
        events = []
        assert raymx.run(many_habits, workers=2, callbacks=events.append) == calm
        lost = next(each for each in events if isinstance(each, raymx.events.MemberLost))
        assert lost.replayed < 50 and not any(isinstance(each, raymx.events.Notice) and each.warning for each in events)
        assert calm[0][1] == -2 and calm[0][2].split() == [str(each) for each in range(1, 73)]
        assert not {row[2] for row in calm[0][0]} & {row[2] for row in calm[1][0]}
        assert not glob.glob(".*.raymx")

    def test_state_that_cannot_be_saved_is_named_before_the_loss_and_the_run_starts_over(self):
        Path("kill").touch()
        events = []
        with pytest.warns(raymx.InexactResumeWarning, match=r"carries batches \(a NDArrayIter\)"):
            assert raymx.run(carries_an_iterator, workers=1, callbacks=events.append) == [list(range(60))]
        kinds = [type(each) for each in events]
        assert kinds.index(raymx.events.Notice) < kinds.index(raymx.events.MemberLost)

    def test_a_loop_that_now_begins_elsewhere_is_left_to_the_scripts_own_resume(self):
        Path("kill").touch()
        with pytest.warns(raymx.InexactResumeWarning, match=r"starts over.*began with \[0\]"):
            assert raymx.run(resumes_by_itself_from_a_list, workers=1) == [list(range(50, 60))]

    def test_a_checkpoint_knows_its_arguments_modules_and_files_and_holds_no_key(self, monkeypatch):
        def launch(rate, key="made-up-key", **settings):
            checkpoint = raymx.Checkpoints("run", **settings)
            return run_script("train.py", ["--rate", rate, "--api-key", key], workers=1, checkpoint=checkpoint)

        monkeypatch.setenv("MXNET_TEST_TOKEN", "made-up-token")
        for name, text in {"train.py": SCRIPT, "model.py": "VALUE = 1", "settings.json": "1"}.items():
            Path(name).write_text(text)
        assert launch("0.5") == 0
        stored = b"".join(each.read_bytes() for each in Path("run").rglob("*") if each.is_file())
        assert b"nodes" in stored and b"made-up" not in stored
        with pytest.raises(raymx.CheckpointError, match=r"\[--rate 0.5 --api-key \*\*\*\].*\[--rate 0.25 "):
            launch("0.25")
        Path("model.py").write_text("VALUE = 2")
        Path("settings.json").write_text("3")
        with pytest.raises(raymx.CheckpointError, match=r"settings\.json was .*model\.py was"):
            launch("0.5")
        assert launch("0.25", "another-key", allow_changes=True) == 0
        assert Path("used").read_text() == '[0.25, 3, 2, "another-key made-up-token"]'
