"""A rank's files on another node. The host and the launcher are in this process, and the script is in its own."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from raymx.script.files.server import FileServer
from raymx.script.files.workspace import Workspace
from raymx.shipping.files import Places
from tests.support import eventually

PREAMBLE = """
import glob, os, pickle, sys
from raymx.script.files.use import FileUse
FileUse(pickle.loads(bytes.fromhex(sys.argv[1])), 0, is_resuming=False).install({})
sys.path.insert(0, os.getcwd())
"""


@pytest.fixture
def server():
    return FileServer(0)


def workspace_of(folder, server, rank=0):
    places = Places(str(folder), str(folder), is_far=True)
    return Workspace(places, lambda name, *arguments: getattr(server, name)(rank, *arguments))


def test_only_what_the_script_touches_travels_and_all_that_it_writes_comes_back(tmp_path, server):
    files = {".env": "key", "deploy.pem": "key", "unread.csv": "rows", "run.sh": "", "lib/deep/own.py": "VALUE = 7"}
    files |= {"data/rows.csv": "1\n2\n", "pictures/a.txt": "a", "pictures/.env": "key", "out/kept.txt": "kept"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "run.sh").chmod(0o750)
    workspace = workspace_of(tmp_path, server)
    script = """
        import mxnet as mx
        sys.path.append("lib/deep")
        import importlib.metadata, own
        assert list(importlib.metadata.distributions()) and glob.glob("*.sh") == ["run.sh"]
        rows = mx.io.CSVIter(data_csv="da" + "ta/rows.csv", data_shape=(1,), batch_size=2).next().data[0]
        assert os.listdir("pictures") == ["a.txt"] and os.stat("run.sh").st_mode & 0o777 == 0o750
        mx.nd.save("out/model.params", rows * own.VALUE)
        open("out/kept.txt", "a").write(" and added")
        os.close(os.open("out/private", os.O_CREAT | os.O_WRONLY, 0o600))
        os._exit(0)
    """
    code = PREAMBLE + textwrap.dedent(script)
    subprocess.run([sys.executable, "-c", code, pickle.dumps(workspace.places).hex()], check=True)
    workspace.send_changes()
    copied = {each.name for each in Path(workspace.places.copy).rglob("*") if each.is_file() and each.suffix != ".pyc"}
    assert copied == {"own.py", "rows.csv", "a.txt", "run.sh", "model.params", "kept.txt", "private"}
    assert (tmp_path / "out/kept.txt").read_text() == "kept and added" and (tmp_path / "out/model.params").exists()
    assert (tmp_path / "out/private").stat().st_mode & 0o777 == 0o600


def test_ranks_that_write_one_name_lose_nothing(tmp_path, server):
    for rank, text in ((2, "two"), (0, "zero"), (1, "one"), (3, "zero")):
        workspace = workspace_of(tmp_path, server, rank)
        folder = Path(workspace.places.to_here(str(tmp_path)))
        folder.mkdir(parents=True)
        (folder / "log").write_text(text)
        workspace.send_changes()
    found = {each.name: each.read_text() for each in tmp_path.iterdir()}
    assert found == {"log": "zero", "log.rank1": "one", "log.rank2": "two"}


def test_the_copy_goes_when_its_host_is_killed(tmp_path):
    code = """
        import os
        from raymx.script.files.workspace import Places, Workspace
        workspace = Workspace(Places("/", ""), print)
        assert os.path.isdir(workspace.places.copy)
        print(os.path.dirname(workspace.places.copy), flush=True)
        os.kill(os.getpid(), 9)
    """
    ended = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert ended.returncode == -9
    eventually(lambda: not os.path.exists(ended.stdout.strip()))
