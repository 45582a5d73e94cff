"""Submitted runs, through the command. tests/hosts has the losses of nodes and of the head."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import raymx
from raymx import cli
from raymx.cli import runs as cli_runs
from raymx.detached import client, registry
from tests.support import eventually, nets
from tests.support.on_ray import SMALL
from tests.support.submitted import ONE_DEVICE, RANKS, TRAINER, digests_in, resumed_steps


class Commands:
    """The command within this process, in a folder of the test's own."""

    def __init__(self, folder, capfd):
        self.folder = folder
        self._capfd = capfd

    def __call__(self, *words, code=0):
        self._capfd.readouterr()
        assert cli.main(words) == code, self._capfd.readouterr()
        return "".join(self._capfd.readouterr())

    def submit(self, name, text, *options):
        (self.folder / "train.py").write_text(text)
        self("submit", "--name", name, *options, "train.py")

    def until(self, name, is_reached):
        def reached():
            status = json.loads(self("status", name, "--json"))
            assert is_reached(status) or status["state"] not in ("failed", "finished"), self("logs", name)
            return is_reached(status) and status

        return eventually(lambda: time.sleep(0.1) or reached(), 90)

    def trains(self, name, steps, workers=2):
        """Until it has taken so many more."""
        first = self.until(name, lambda status: status["state"] == "running" and len(status["workers"]) == workers)
        return self.until(name, lambda status: status["step"] > first["step"] + steps)

    def kept_step(self, name, least):
        """That of the cluster's snapshot, once it has come so far. How soon it does depends on the machine's load."""

        def look(actor):
            return max((each.step for each in actor._runs[name].manifests.by_stage.values()), default=0)

        def reached():
            step = ray.get(registry.of_this_cluster().__ray_call__.remote(look))
            return step >= least and step

        return eventually(reached, 90)

    def hurry(self, name):
        (self.folder / "hurry").touch()
        return self("logs", name, "--follow")

    def calm(self, text, *options):
        (self.folder / "calm.py").write_text(text)
        command = [sys.executable, *(["-m", "raymx", "launch", *options] if options else []), "calm.py"]
        return digests_in(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.fixture
def commands(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HURRY", str(tmp_path / "hurry"))
    return Commands(tmp_path, capfd)


def lasting_servers():
    return [each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if "/" in each["name"]]


class TestOnACluster:
    @pytest.fixture(scope="class", autouse=True)
    def two_nodes(self, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAYMX_HOME", str(tmp_path_factory.mktemp("home")))
            cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **SMALL})
            cluster.add_node(num_cpus=1, **SMALL)
            patch.setenv("RAY_ADDRESS", cluster.address)
            ray.init(cluster.address, log_to_driver=False)
            yield
            ray.shutdown()
            cluster.shutdown()

    def test_a_trainer_is_killed_resized_stopped_and_resumed_with_the_same_bits(self, commands):
        commands.submit("night", TRAINER)
        status = commands.trains("night", 25)
        assert len({each["node_id"] for each in status["workers"]}) == 2
        assert "is running. Choose another name" in commands("submit", "--name", "night", "train.py", code=2)
        kept = commands.kept_step("night", 20)
        os.kill(status["driver"]["pid"], signal.SIGKILL)
        commands.until("night", lambda now: now["restarts"] == 1)
        commands.trains("night", 20)
        (resumed,) = resumed_steps(commands("logs", "night"))
        assert resumed >= kept
        eventually(lambda: all(name.startswith("night/1/") for name in lasting_servers()))

        assert "has room for 2" in commands("resize", "night", "3", code=1)
        commands("resize", "night", "1")
        commands.trains("night", 2, workers=1)
        assert "has stopped at step" in commands("stop", "night")
        stopped = json.loads(commands("status", "night", "--json"))
        assert (stopped["state"], stopped["driver"], lasting_servers()) == ("stopped", None, [])
        commands("resume", "night")
        commands.trains("night", 2, workers=1)
        log = commands.hurry("night")
        assert f"step {stopped['step']}" in log.partition("the run is resumed")[2]
        assert digests_in(log) == commands.calm(TRAINER)
        assert "finished" in commands("list").splitlines()[-1]
        assert "has finished" in commands("resume", "night", code=2)
        assert sorted(os.listdir(f"{os.environ['RAYMX_HOME']}/runs/night")) == ["log.txt", "record.json"]

    @pytest.mark.parametrize(("text", "count"), [(RANKS, "2"), (ONE_DEVICE, "1:2")], ids=["ranks", "one device"])
    def test_a_script_outlives_its_launcher(self, commands, text, count):
        commands.submit("script", text, "-n", count)
        status = commands.until("script", lambda status: status["step"] > 30)
        if count == "2":
            assert "their number is fixed" in commands("resize", "script", "1", code=2)
        kept = commands.kept_step("script", 20)
        os.kill(status["driver"]["pid"], signal.SIGKILL)
        commands.until("script", lambda now: now["restarts"] == 1)
        log = commands.hurry("script")
        assert resumed_steps(log)[0] >= kept, log
        assert digests_in(log) == commands.calm(text, "-n", count)

    def test_an_error_is_retried_only_so_often_and_no_variable_is_stored(self, commands, monkeypatch):
        monkeypatch.setenv("SERVICE_TOKEN", "hunter2hunter2")
        text = "import os; print('tries with', len(os.environ['SERVICE_TOKEN']), os.environ['LR'])"
        text += "\nimport time\nfor line in range(300): print('line', line); time.sleep(1e-4)"
        text += "\nos.write(2, b'last words')\n1 / 0"
        commands.submit("broken", text, "--max-restarts", "1", "--env", "LR=0.5")
        log = commands("logs", "broken", "-f")
        assert log.count("tries with 14 0.5") == 2 and log.count("last words") == log.count("ZeroDivisionError") == 2
        status = json.loads(commands("status", "broken", "--json"))
        assert (status["state"], status["exit_code"], status["restarts"]) == ("failed", 1, 1)
        with client.connected() as runs:  # As a `submit` that looks only once the script has failed.
            assert cli_runs._await_start(runs, "broken") == 0
        commands.submit("broken", "print('mended')")
        assert "mended" in commands("logs", "broken", "-f") and "ZeroDivisionError" in commands("logs", "broken.1")
        assert "Did you mean 'broken'" in commands("status", "brokn", code=2)
        assert "needs -n" in commands("submit", "--checkpoint", "run", "train.py", code=2)

    def test_a_run_gives_up_its_spare_worker_to_one_that_waits_and_a_third_says_who_has_the_cpus(self, commands):
        commands.submit("wide", TRAINER)
        commands.trains("wide", 1)
        X, y = nets.blobs(40)
        waiting = raymx.Trainer(nets.mlp(), workers=raymx.Workers(2, start_timeout_s=6), verbose=False)
        with waiting, pytest.raises(raymx.ClusterError, match="no free place: the run 'wide' holds 2 worker"):
            waiting.fit(X, y, num_epoch=1)  # Its minimum could never fit beside the other's.
        with raymx.Trainer(nets.mlp(), workers=1, verbose=False) as trainer:
            assert trainer.fit(X, y, num_epoch=1, batch_size=20).steps == 2
        commands.trains("wide", 1)
        assert "another run needs its place" in commands.hurry("wide")


def run(folder, *words, **variables):
    environment = os.environ | {"RAYMX_HOME": str(folder / "home"), "HURRY": str(folder / "hurry")} | variables
    command = [sys.executable, "-m", "raymx", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


def test_with_no_cluster_a_private_ray_lasts_as_long_as_its_runs(tmp_path):
    (tmp_path / "wait.py").write_text(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\nprint('done')"
    )
    assert "wait has started" in run(tmp_path, "submit", "wait.py").stdout
    keeper = psutil.Process(json.loads((tmp_path / "home/private.json").read_text())["pid"])
    family = keeper.children(recursive=True)
    assert (tmp_path / "home").stat().st_mode & 0o077 == 0
    assert json.loads(run(tmp_path, "list", "--json").stdout)[0]["state"] == "running"
    (tmp_path / "go").touch()
    assert "done" in run(tmp_path, "logs", "wait", "--follow").stdout
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs([keeper, *family], 15)[1])
    assert "finished" in run(tmp_path, "status", "wait").stdout


def test_a_dead_clusters_address_is_named_as_stale(tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("127.0.0.1:9")
    done = run(tmp_path, "list", RAY_ADDRESS="", RAY_TMPDIR=str(tmp_path))
    assert done.returncode == 1 and f"stale: a cluster that has died has left it in {tmp_path}/ray/" in done.stderr


CHECKED = """
import time, mxnet as mx, numpy as np, raymx
began = time.time()
rows = np.random.randn(200, 4)
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="out"), name="softmax")
seen = []
trainer = raymx.Trainer(net, local_mode=True, checkpoint="run")
result = trainer.fit(rows, rows[:, 0] > 0, num_epoch=3, batch_size=10, batch_end_callback=%s)
count = len(seen)
del seen
"""


@pytest.mark.parametrize(
    ("callback", "code", "verdict"),
    [("None", 0, "SAFE: after"), ("seen.append", 1, "these variables differ: \n  count (at the end)\n")],
    ids=["safe", "a callback's own state"],
)
def test_check_names_the_variable_that_a_restart_spoils(tmp_path, callback, code, verdict):
    (tmp_path / "train.py").write_text(CHECKED % callback)
    done = run(tmp_path, "check", "train.py")
    assert done.returncode == code and verdict in done.stdout, done.stdout + done.stderr
    assert os.listdir(tmp_path) == ["train.py"]
