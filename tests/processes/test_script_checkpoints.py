"""`raymx launch --checkpoint`: the stored format, damage, and the launcher's own end."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import fsspec
import psutil
import pytest

import raymx
from raymx.checkpoint import script_format
from raymx.checkpoint.folder import Folder
from raymx.launch import run_script
from tests.support import ROOT, eventually

STORED = ROOT / "tests/fixtures/checkpoint-v3"
LAUNCH = [sys.executable, "-m", "raymx", "launch", "-n", "2", "--checkpoint", "run", "train.py"]
pytestmark = pytest.mark.slow


def steps_in(text):
    return [int(each) for each in re.findall(r"(?m)^step (\d+)", text)]


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def assert_went_on_from(step, folder, capfd):
    """Two ranks stored it in their third epoch, which began at step 40. Each step of theirs was two of 40 batches."""
    assert steps_in(capfd.readouterr().out) == [*range(step, 80 - (step - 40)), *range(60, 100)]
    got = result_in(folder)
    released = result_in(STORED)
    assert got[:2] == released[:2]
    assert got[3] / 2 == pytest.approx(released[3], rel=0.05)  # The released loss is a sum over half of the rows.


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the stored run as the working folder, and the steps of its two checkpoints."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("result.json"))
    monkeypatch.chdir(tmp_path)
    return sorted(int(path.name.removeprefix("step-")) for path in tmp_path.glob("run/step-*"))


@pytest.mark.usefixtures("private_ray")
class TestTheStoredRun:
    def test_version_3_goes_on_from_an_object_store(self, stored, tmp_path, capfd):
        uri = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").put("run/", uri, recursive=True)
        assert run_script("train.py", workers=2, checkpoint=uri) == 0
        assert_went_on_from(stored[1], tmp_path, capfd)

    def test_a_flipped_bit_falls_back_to_the_checkpoint_before(self, stored, tmp_path, capfd):
        blobs = max(tmp_path.glob("run/step-*")) / "blobs.bin"
        data = bytearray(blobs.read_bytes())
        data[len(data) // 2] ^= 1
        blobs.write_bytes(data)
        with pytest.warns(raymx.CheckpointWarning, match="blobs.bin"):
            assert run_script("train.py", workers=2, checkpoint="run") == 0
        assert_went_on_from(stored[0], tmp_path, capfd)


def test_the_same_command_resumes_after_sigterm_and_after_the_launchers_death(tmp_path):
    def newest_checkpoint():
        manifests = tmp_path.glob("run/step-*/manifest.json")
        return max((int(each.parent.name.split("-")[1]) for each in manifests), default=0)

    def launch_until(step, number, checkpoint=0):
        log = tmp_path / f"until-{step}"
        with open(log, "w") as output:
            launcher = subprocess.Popen(LAUNCH, cwd=tmp_path, stdout=output, stderr=output)
        eventually(lambda: step in steps_in(log.read_text()) and newest_checkpoint() >= checkpoint, 60)
        started = psutil.Process(launcher.pid).children(recursive=True)
        agents = [each for each in started if "Agent" in each.name()]
        os.kill(launcher.pid, number)
        code = launcher.wait(60)
        for agent in agents:  # It is no actor, and takes a minute to give up.
            with contextlib.suppress(psutil.Error):
                agent.kill()
        assert not psutil.wait_procs(started, 30)[1]
        return code, steps_in(log.read_text())

    def launch_in(folder):
        return subprocess.run(LAUNCH, cwd=folder, capture_output=True, text=True, check=True)

    calm = tmp_path / "calm"
    calm.mkdir()
    for folder in (tmp_path, calm):
        shutil.copy(STORED / "train.py", folder)
    (tmp_path / "slowly").touch()
    code, first = launch_until(12, signal.SIGTERM)
    assert code == 143
    code, second = launch_until(39, signal.SIGKILL, first[-1] + 1)  # A slow write puts off the next.
    assert code == -signal.SIGKILL and second[0] == first[-1]  # A planned stop goes one step past its snapshot.
    (tmp_path / "slowly").unlink()
    last = launch_in(tmp_path)
    assert second[0] < steps_in(last.stdout)[0] <= max(second) and "warning" not in last.stderr
    launch_in(calm)
    assert result_in(tmp_path) == result_in(calm)


def test_what_is_read_is_written_whole(tmp_path):
    name = max(STORED.glob("run/step-*")).name
    manifest, snapshot = script_format.read(Folder(STORED / "run", None), name)
    script_format.write(Folder(tmp_path, None), name, snapshot, manifest["run"])
    again, written = script_format.read(Folder(tmp_path, None), name)
    assert (again["run"], written.marks, written.next_steps) == (manifest["run"], snapshot.marks, snapshot.next_steps)
    assert (tmp_path / name / "blobs.bin").read_bytes() == (STORED / "run" / name / "blobs.bin").read_bytes()
