"""A rank is a Python process, and starts, prints and ends as one."""

import ctypes
import re
import subprocess
import sys
import time

import mxnet as mx
import pytest
import ray

import raymx
from raymx.launch import run_script

UNTIDY = """
import atexit, sys, threading, time
import mxnet as mx
kv = mx.kv.create("dist_sync")
log = open("log", "w")
log.write("never closed")
atexit.register(lambda: open("summary", "w").write("at exit"))
def save():
    time.sleep(0.5)
    kv.barrier()
    open("saved", "w").write("by a thread")
threading.Thread(target=save).start()
print("no end of line", end="")
"""
FLOOD = """
import pathlib, threading, time
count = 0
def note():
    while True:
        pathlib.Path("next").write_text(str(count))
        pathlib.Path("next").replace("count")
        time.sleep(0.1)
threading.Thread(target=note, daemon=True).start()
for count in range(100_000):
    print("x" * 1000)
"""


@pytest.mark.usefixtures("private_ray")
class TestOnOneRay:
    @pytest.fixture
    def launch(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)

        def launch(text, workers=1, **options):
            (tmp_path / "train.py").write_text(text)
            return run_script("train.py", workers=workers, **options)

        return launch

    def test_files_are_flushed_threads_joined_and_exit_handlers_run(self, launch, tmp_path, capsys):
        assert launch(UNTIDY) == 0
        texts = [(tmp_path / name).read_text() for name in ("log", "summary", "saved")]
        assert texts == ["never closed", "at exit", "by a thread"]
        assert capsys.readouterr().out == "[0] no end of line\n"

    @pytest.mark.parametrize(
        ("ending", "code", "words"),
        [
            ("sys.exit('no data')", 1, r"\[0\] no data"),
            ("os._exit(9)", 9, "rank 0 is dead: it exited with 9"),
            pytest.param("ctypes.string_at(0)", 139, "it crashed: Segmentation fault", marks=pytest.mark.slow),
        ],
    )
    def test_its_exit_code_and_last_words_are_kept(self, launch, ending, code, words, capsys):
        assert launch(f"import ctypes, os, sys; os.write(2, b'last words\\n'); {ending}") == code
        printed = capsys.readouterr().err
        assert "[0] last words" in printed and re.search(words, printed)

    def test_one_that_holds_the_gil_past_the_timeout_is_not_dead(self):
        def hold_the_gil():
            kv = mx.kv.create("dist_sync")
            time.sleep(1)
            ctypes.PyDLL(None).sleep(4)
            kv.init(0, mx.nd.ones(1))
            return "trained"

        assert raymx.run(hold_the_gil, workers=raymx.Workers(1, timeout_s=1.5)) == ["trained"]

    @pytest.mark.slow
    def test_a_restart_runs_the_code_that_the_launch_began_with(self, launch, tmp_path, capsys):
        (tmp_path / "sibling.py").write_text("WORD = 'first'")
        script = """
import os, pathlib, sibling, sys
print(sibling.WORD)
pathlib.Path("sibling.py").write_text("WORD = 'edited'")
pathlib.Path(__file__).write_text("print('edited')")
sys.exit(os.environ["DMLC_NUM_ATTEMPT"] == "0")
"""
        assert launch(script, max_restarts=1) == 0
        assert capsys.readouterr().out == "[0] first\n" * 2

    def test_scipys_statistics_are_imported_only_when_they_are_used(self, launch, capsys):
        script = (
            "import sys, scipy, mxnet as mx\n"
            "print('scipy.stats' in sys.modules)\n"
            "print(mx.test_utils.ss.norm.cdf(0), scipy.stats is sys.modules['scipy.stats'])\n"
        )
        launch(script)
        assert capsys.readouterr().out == "[0] False\n[0] 0.5 True\n"

    @pytest.mark.slow
    def test_a_function_may_use_ray_and_take_its_references(self):
        assert raymx.run(lambda refs: ray.get(refs[0]), workers=1, args=[[ray.put("stored")]]) == ["stored"]


@pytest.mark.slow
def test_output_waits_for_a_reader_that_lags_and_all_of_it_arrives(tmp_path):
    (tmp_path / "flood.py").write_text(FLOOD)
    command = [sys.executable, "-m", "raymx", "launch", "-n", "1", "--timeout-s", "2", "flood.py"]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
    process.stdout.readline()
    time.sleep(5)
    printed_meanwhile = int((tmp_path / "count").read_text())
    assert 1 + sum(1 for _ in process.stdout) == 100_000 and process.wait() == 0
    assert printed_meanwhile < 20_000
