"""The tests of simulated/test_checkpoints.py that need real processes."""

import os
import subprocess
import sys

import pytest

import raymx
from raymx import events
from tests.support import ROOT
from tests.support.nets import of_kind
from tests.support.runs import assert_same_run, run, steps_in


@pytest.fixture(scope="module")
def calm():
    return run()


KILLED_WRITER = """
import os, signal, sys, threading
import raymx
from tests.support.runs import run
run(num_epoch=1)
for fatal in range(1000):
    if not (child := os.fork()):
        operations = iter(range(1000))
        def audit(name, arguments):
            is_file = name in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
            if is_file and threading.current_thread().name == "raymx-checkpoints" and next(operations) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(audit)
        run(raymx.Checkpoints(f"{sys.argv[1]}/{fatal}", keep=1), num_epoch=2)
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        print(fatal)
        break
"""


@pytest.mark.filterwarnings("ignore::raymx.CheckpointWarning")
def test_the_writer_is_killed_at_every_file_operation(tmp_path, calm):
    environment = os.environ | {"MXNET_ENGINE_TYPE": "NaiveEngine"}  # It has no threads for a fork to lose.
    kills = int(
        subprocess.run(
            [sys.executable, "-c", KILLED_WRITER, tmp_path],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            check=True,
        ).stdout
    )
    resumed_at = []
    for fatal in range(kills):
        result = run(raymx.Checkpoints(tmp_path / str(fatal), keep=1))
        assert_same_run(result, calm)
        assert steps_in(tmp_path / str(fatal)) == ["step-000012"]
        resumed_at.append(sum(event.step for event in of_kind(result.events, events.Resumed)))
    assert kills > 30 and resumed_at == sorted(resumed_at) and set(resumed_at) == {0, 4, 8}
