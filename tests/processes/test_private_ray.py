"""A script of a user's, in a process of its own: the private Ray, signals, and the driver's death."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import eventually

SCRIPT = """
import hashlib, json, os, sys, time
import mxnet as mx, numpy as np, psutil
import raymx
from sibling import Halved

class Decaying(mx.lr_scheduler.LRScheduler):
    def __call__(self, update):
        return 1 / update

def pause(event):
    if isinstance(event, raymx.events.StepDone) and event.step == 3 and mode == "linger":
        time.sleep(3)  # Long enough for a recovery snapshot to fall due.
    if isinstance(event, raymx.events.StepDone) and event.step == (4 if mode == "linger" else 7) and mode != "calm":
        time.sleep(mode == "linger")
        print(json.dumps([each.pid for each in psutil.Process().children(recursive=True)]), flush=True)
        time.sleep(600) if mode == "stuck" else sys.stdin.readline()
        assert mode != "raise", "from the callback"

mode, folder = sys.argv[1:]
net = mx.sym.FullyConnected(mx.sym.Dropout(mx.sym.var("data")), num_hidden=3, name="fc")
X, y = np.random.RandomState(0).randn(50, 4), np.arange(50) % 3
trainer = raymx.Trainer(
    mx.sym.SoftmaxOutput(net, name="softmax"), optimizer=Halved(lr_scheduler=Decaying(), momentum=0.5), workers=2,
    checkpoint=raymx.Checkpoints(folder, every_steps=None if mode == "linger" else 3), verbose=False,
    local_mode=mode == "calm",
)
try:
    result = trainer.fit(X, y, num_epoch=3, batch_size=10, callbacks=pause)  # It is never closed.
except KeyboardInterrupt:
    sys.exit(130)
resumed = [event.step for event in result.events if isinstance(event, raymx.events.Resumed)]
print(json.dumps([resumed, hashlib.sha256(result.model.arg_params["fc_weight"].asnumpy()).hexdigest()]))
"""
SIBLING = """
import mxnet as mx
class Halved(mx.optimizer.SGD):
    def update_multi_precision(self, index, weight, grad, state):
        super().update_multi_precision(index, weight, [each / 2 for each in grad], state)
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "train.py").write_text(SCRIPT)
    (folder / "sibling.py").write_text(SIBLING)

    def start(mode, run, within=(), **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*within, sys.executable, folder / "train.py", mode, run]
        return subprocess.Popen(command, env=os.environ | environment, text=True, start_new_session=True, **pipes)

    start.sibling = folder / "sibling.py"
    start.digest = json.loads(start("calm", folder / "calm").communicate()[0])[1]
    return start


def paused(process):
    """The script's descendants, once it has paused after step 7."""
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return [psutil.Process(pid) for pid in json.loads(line) if psutil.pid_exists(pid)]


def alive(family):
    return [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_it_is_silent_on_loopback_without_the_processes_that_call_out_and_leaves_nothing(script, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # Should the guard ever fail.
    (shared_memory := tmp_path / "shm").mkdir()  # Of its own, since other tests use the machine's meanwhile.
    within = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"', shared_memory]
    process = script("pause", tmp_path / "run", within, HOME=str(home))
    family = paused(process)
    commands = [" ".join(each.cmdline()) for each in alive(family)]
    assert any("gcs_server" in each for each in commands)
    assert "cat" in commands, "without the stand-in for its agent, a raylet ends after half a minute"
    assert not [each for each in commands if "dashboard" in each.split("--")[0].lower() or "autoscaler/" in each]
    sockets = [sock for each in [psutil.Process(process.pid), *alive(family)] for sock in each.net_connections()]
    assert len(sockets) > 5 and {sock.laddr.ip.removeprefix("::ffff:") for sock in sockets} <= {"127.0.0.1", "::1"}
    session = next(word for each in commands for word in each.split() if word.startswith("--session_dir=")).partition(
        "="
    )[2]
    printed, noise = process.communicate("\n")
    assert (json.loads(printed), noise, process.returncode) == ([[], script.digest], "", 0)
    assert not alive(family) and not os.path.exists(session)
    assert os.listdir(home) == ["ray_bootstrap_config.yaml"] and not os.listdir(shared_memory)


def ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


def terminate_every_process(process):
    """As systemd and Slurm do."""
    for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            each.terminate()


@pytest.mark.slow
def test_sigterm_to_the_whole_job_leaves_a_checkpoint_to_resume_from(script, tmp_path):
    process = script("linger", tmp_path)
    paused(process)
    terminate_every_process(process)
    process.communicate("\n")
    assert process.returncode == 128 + signal.SIGTERM
    assert json.loads(script("calm", tmp_path).communicate()[0]) == [[4], script.digest]


@pytest.mark.slow
def test_a_replacement_runs_the_code_that_the_run_began_with(script, tmp_path):
    process = script("pause", tmp_path)
    members = [each for each in paused(process) if "Host" in "".join(each.cmdline())]
    script.sibling.write_text(SIBLING.replace("/ 2", "/ 200"))
    try:
        for member in members:
            member.kill()
        assert len(members) == 3 and json.loads(process.communicate("\n")[0]) == [[], script.digest]
    finally:
        script.sibling.write_text(SIBLING)


@pytest.mark.parametrize(
    ("mode", "strike", "code", "resumes_at"),
    [
        ("pause", ctrl_c, 130, 7),
        pytest.param("pause", subprocess.Popen.terminate, 128 + signal.SIGTERM, 7, marks=pytest.mark.slow),
        ("pause", subprocess.Popen.kill, -signal.SIGKILL, 5),
        pytest.param("raise", lambda process: None, 1, 5, marks=pytest.mark.slow),
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGKILL", "an exception"],
)
def test_however_the_driver_ends_no_actor_is_left_and_the_same_command_resumes(
    script, mode, strike, code, resumes_at, tmp_path
):
    process = script(mode, tmp_path)
    family = paused(process)
    strike(process)
    process.communicate("\n")
    assert process.returncode == code
    for agent in alive(family) if strike == subprocess.Popen.kill else ():
        with contextlib.suppress(psutil.Error):  # Ray's agent, which is no actor, takes a minute to give up.
            agent.kill() if "Agent" in "".join(agent.cmdline()) else None
    eventually(lambda: not alive(family))
    (resumed,), digest = json.loads(script("calm", tmp_path).communicate()[0])
    assert digest == script.digest and resumed in (
        [7] if resumes_at == 7 else [5, 6]
    )  # That of step 6 may be unwritten.


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once(script, tmp_path):
    process = script("stuck", tmp_path)
    family = paused(process)
    ctrl_c(process)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    ctrl_c(process)
    assert process.wait(30) == 130 and not alive(family)
