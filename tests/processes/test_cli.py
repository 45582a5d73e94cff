import contextlib
import csv
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from raymx.cli import main
from tests.support import nets
from tests.support.data_files import idx_bytes, written

X, y = nets.blobs(120)
NAMES = np.array(["oak", "=cmd()", "élm, tall"])[y.astype(int)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nets.mlp().save("net-symbol.json")
    with open("trees.csv", "w", newline="") as file:
        csv.writer(file).writerows([["tree", *"abcdef"], *([name, *row] for name, row in zip(NAMES, X))])
    return tmp_path


def train(data, *more):
    return main(["train", "net-symbol.json", data, "--out", "run", "--lr", "0.05", "--batch-size", "20", *more])


def predictions(data):
    assert main(["predict", "run", data, "--out", "out.csv"]) == 0
    with open("out.csv", newline="") as file:
        return list(csv.reader(file))


def test_train_resume_report_and_predict(folder, caplog):
    assert train("trees.csv", "--label", "Tree", "--eval", "trees.csv", "--workers", "1:2", "--num-epoch", "4") == 0
    assert train("trees.csv", "--label", "Tree", "--num-epoch", "8", "--local") == 0
    assert any(line.startswith("resumed from run/step-000024 at epoch 4") for line in caplog.messages)
    kinds = [json.loads(line)["event"] for line in (folder / "run/events.jsonl").read_text().splitlines()]
    assert (kinds.count("EpochDone"), kinds.count("Resumed")) == (8, 1)
    (folder / "run/report.html").unlink()
    assert main(["report", "run"]) == 0 and (folder / "run/report.html").exists()
    header, *rows = predictions("trees.csv")
    assert (
        header == ["prediction"]
        and np.mean([row == [name.replace("=", "'=")] for row, name in zip(rows, NAMES, strict=True)]) > 0.9
    )


def headerless():
    np.savetxt("rows", np.c_[y, X], delimiter=",")
    return ["rows", "--label", "0"]


def libsvm():
    with open("rows", "w") as file:
        file.writelines(
            f"{label:g} " + " ".join(f"{at}:{value}" for at, value in enumerate(row, 1)) + "\n"
            for row, label in zip(X, y)
        )
    return ["rows"]


def idx():
    written(Path("a-labels-idx1"), idx_bytes(y.astype("u1")))
    return [written(Path("a-images-idx3"), idx_bytes(X.astype(">f4"), 0x0D))]


@pytest.mark.parametrize("write", [headerless, libsvm, idx])
def test_each_kind_of_file(folder, write):
    arguments = write()
    assert train(*arguments, "--local") == 0
    header, *rows = predictions(arguments[0])
    assert (
        header == ["prediction_0", "prediction_1", "prediction_2"]
        and (np.array(rows, float).argmax(1) == y).mean() > 0.9
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train none-symbol.json trees.csv --out run", "cannot read the symbol"),
        ("train net-symbol.json none.csv --out run", "cannot read none.csv: No such file"),
        ("train net-symbol.json trees.csv --out run", "line 2, column 'tree'.*--features"),
        ("train net-symbol.json trees.csv --out run --label tre", "Did you mean 'tree'"),
        ("train net-symbol.json trees.csv --out run --workers 2-4", "not of the form"),
        ("train net-symbol.json trees.csv --out trees.csv/run --label tree", "cannot write checkpoints"),
        ("predict run trees.csv --out out.csv", "has no checkpoint"),
        ("predict run trees.csv --out trees.csv", "would overwrite the data"),
        ("report .", "has no events.jsonl"),
        ("launch -n 2 none.py", "there is no script"),
        ("doctor trees.csv", "cannot read a provider"),
    ],
)
def test_an_error_is_one_line_and_a_failing_exit_code(folder, arguments, message, capsys):
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert ended.value.code in (1, 2) and re.search(message, line)


def test_help_imports_nothing_heavy():
    command = [
        sys.executable,
        "-X",
        "importtime",
        shutil.which("raymx", path=os.path.dirname(sys.executable)),
        "train",
        "--help",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--workers" in done.stdout and not re.search(
        r"\| +(mxnet|ray|numpy|numba|pandas)$", done.stderr, re.MULTILINE
    )


@pytest.mark.slow
def test_doctor_finds_nothing_wrong_here(capsys):
    assert main(["doctor"]) == 0
    assert re.search(r"(?s)node 127\.0\.0\.1.*mxnet 1\.9\.1.*MKLDNN.*No problems", capsys.readouterr().out)


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(folder):
    command = [sys.executable, "-m", "raymx", "train", "net-symbol.json", "trees.csv", "--label", "tree", "--local"]
    command += ["--batch-size", "1", "--num-epoch", "4", "--out"]
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*command, "a"],
        stderr=terminal,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "140"},
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            shown += chunk
    assert process.wait() == 0 and re.search(r"epoch \d.*%.*\d\d:\d\d.*rows/s  1 worker\(s\)  accuracy", shown.decode())
    piped = subprocess.run([*command, "b"], capture_output=True, text=True, check=True).stderr
    assert [line[:12] for line in piped.splitlines()] == ["raymx: train", *["raymx: epoch"] * 4] and "\x1b" not in piped
