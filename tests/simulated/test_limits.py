"""An input that implies an absurd size is refused in one line, without being allocated."""

import gzip
import json
import struct
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse

import raymx
from raymx import limits
from raymx.data import read_csv, read_idx, read_libsvm
from tests.support import nets
from tests.support.nets import local, nn

X, y = nets.blobs(8)
L2 = mx.gluon.loss.L2Loss()
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from raymx.cli import main
sys.exit(main(json.loads(sys.argv[1])))
"""


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(limits, "memory_bytes", lambda: 64 << 20)


def wide_rows(width):
    return scipy.sparse.csr_matrix((np.ones(2), [0, width - 1], [0, 1, 2]), shape=(2, width))


def sparse_regression(width):
    weight = mx.sym.var("w_weight", shape=(width, 1))
    return mx.sym.LinearRegressionOutput(mx.sym.sparse.dot(mx.sym.var("data"), weight), name="softmax")


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (lambda: nets.mlp(10**7), X, r"'fc1_weight' of shape \(10000000, 6\), would take 0.7 GiB"),
        (lambda: nets.mlp(10**9), X, r"'fc1_weight' would have shape \(1000000000, 6\).*under 2\*\*31"),
        (lambda: nets.mlp(), wide_rows(10**9), r"dense row\(s\) of 'data', which is 1000000000 wide"),
        (lambda: sparse_regression(10**9), wide_rows(10**9), r"'w_weight' of shape \(1000000000, 1\)"),
        (lambda: raymx.Model(nn.Embedding(10**9, 2), loss=L2), X, r"of shape \(1000000000, 2\), would take 14.9"),
        (lambda: raymx.Model(nn.Dense(10**8, use_bias=False), loss=L2), X, r"of shape \(100000000, 6\)"),
        (lambda: raymx.Model(nn.Dense(1), loss=L2), wide_rows(10**9), "1000000000 wide"),
    ],
    ids=["layer", "past MXNet's limit", "wide rows", "sparse", "embedding", "deferred", "wide rows for a Block"],
)
def test_a_network_that_cannot_fit(model, data, message):
    with pytest.raises(raymx.InputError, match=message):
        local(model()).fit(data, y[: data.shape[0]])


@pytest.mark.parametrize("read", [read_csv, read_libsvm])
def test_a_small_gzip_file_of_endless_text(read, tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(b"1 1:1\n" * (1 << 20), 1) * 100)
    with pytest.raises(raymx.InputError, match="holds over 16 MiB of text"):
        read(tmp_path / "bomb")


def test_an_idx_header_that_claims_more_than_memory(tmp_path):
    (tmp_path / "images").write_bytes(struct.pack(">4I", 0x803, 10**7, 28, 28))
    with pytest.raises(raymx.InputError, match=r"the shape \(10000000, 28, 28\).*would take 7.3 GiB"):
        read_idx(tmp_path / "images")


@pytest.mark.parametrize("count", [1 << 27, 1 << 60])
def test_a_params_header_that_claims_more_arrays_than_the_file_has_bytes(count, tmp_path):
    nets.mlp().save(str(tmp_path / "net-symbol.json"))
    (tmp_path / "net-0000.params").write_bytes(struct.pack("<4Q", 0x112, 0, count, 0))
    with pytest.raises(raymx.InputError, match=f"its header claims {count} arrays"):
        raymx.Model.load(tmp_path / "net")


@pytest.mark.parametrize(
    "build",
    [
        lambda: raymx.Workers(10**9),
        lambda: raymx.Workers(2, slices=10**9),
        lambda: raymx.Store(servers=10**6),
        lambda: local(nets.mlp(), (1, 10**9)).fit(X, y),
    ],
)
def test_a_count_past_its_limit(build):
    with pytest.raises(raymx.InputError, match="at most, not 1,000,000"):
        build()


def test_the_command_under_a_real_cap_on_memory(tmp_path):
    nets.mlp().save(str(tmp_path / "net-symbol.json"))
    (tmp_path / "rows.svm").write_text("0 1:1\n1 200000000:1\n")
    arguments = json.dumps(["train", "net-symbol.json", "rows.svm", "--out", "run", "--local"])
    done = subprocess.run([sys.executable, "-c", CAPPED, arguments], cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "this process can have 4.0" in line and "largest index" in line
