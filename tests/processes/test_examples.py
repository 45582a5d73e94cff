"""The examples, run briefly, each from a folder outside the checkout."""

import json
import re
import subprocess
import sys
from importlib import resources

import pytest
import yaml

from tests.support import ROOT, storms

slow = pytest.mark.slow
zoo = pytest.mark.zoo


def run(folder, example, *arguments):
    """The figures that it prints, by the words before them."""
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / example, *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: float(value) for name, value in re.findall(r"^(.+) ([\d.]+)$", done.stdout, re.MULTILINE)} | {
        "all": done.stdout + done.stderr
    }


def test_digits(tmp_path):
    assert run(tmp_path, "digits.py")["accuracy"] > 0.88


@slow
def test_elastic(tmp_path):
    printed = run(tmp_path, "elastic.py")["all"]
    digests = re.findall(r"[0-9a-f]{64}", printed)
    assert len(digests) == 2 and digests[0] == digests[1] and printed.count("raymx: lost") == 3


@slow
@pytest.mark.parametrize(
    ("arguments", "least"),
    [([], 0.8833), (["--num-epoch", 3, "--mode", "async"], 0.86), (["--num-epoch", 6, "--two-bit"], 0.86)],
    ids=["mlp", "async", "two bits"],
)
def test_fashion_mnist(arguments, least, shared, tmp_path):
    figures = run(tmp_path, "fashion_mnist.py", "--data", shared / "data/fashion-mnist", *arguments)
    assert figures["accuracy"] == figures["accuracy in plain MXNet"] >= least


@slow
def test_sherlock_lstm(shared, tmp_path):
    figures = run(tmp_path, "sherlock_lstm.py", "--data", shared / "data/sherlockholmes", "--num-epoch", 2, "--compare")
    assert (
        figures["perplexity"] == pytest.approx(figures["perplexity of BucketingModule"], rel=0.03)
        and figures["perplexity"] < 200
    )


@slow
def test_fine_tune(shared, tmp_path):
    figures = run(
        tmp_path,
        "fine_tune.py",
        "--model",
        shared / "models/cifar_resnet20_v1/cifar_resnet20_v1",
        "--data",
        shared / "data/fashion-mnist",
        "--rows",
        1500,
    )
    assert figures["accuracy"] > 0.6 and re.search(r"\d\d frozen parameters, of which changed 0\n", figures["all"])


@slow
def test_sparse_spam(shared, tmp_path):
    assert run(tmp_path, "sparse_spam.py", "--data", shared / "data/sms-spam/sms_spam.libsvm")["accuracy"] >= 0.98


@slow
def test_concrete(shared, tmp_path):
    assert run(tmp_path, "concrete.py", "--data", shared / "data/concrete/concrete.csv")["rmse"] <= 6.5


@slow
@pytest.mark.parametrize("example", ["recordio.py", "parquet.py"])
def test_files(example, shared, tmp_path):
    assert run(tmp_path, example, "--data", shared / "data/fashion-mnist", "--rows", 5000)["accuracy"] > 0.65


@slow
def test_tune(tmp_path):
    figures = run(tmp_path, "tune.py")
    assert figures["best learning rate"] == 1 and figures["accuracy"] > 0.8


@zoo
def test_gluoncv(tmp_path):
    assert run(tmp_path, "gluoncv_resnet.py")["accuracy"] > 0.8


@zoo
def test_gluonts(tmp_path):
    assert run(tmp_path, "gluonts_deepar.py")["relative error"] < 0.1


@pytest.mark.parametrize("path", ["cluster.yaml", "examples/clusters/aws.yaml", "examples/clusters/gpu.yaml"])
def test_cluster_files_fit_rays_schema(path):
    """The schema alone: Ray's own check would ask the cloud to fill in defaults."""
    import jsonschema

    config = yaml.safe_load((ROOT / path).read_text())
    jsonschema.validate(config, json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text()))
    assert config["auth_mode"] == "token" and "id_" not in config["auth"].get("ssh_private_key", "")
    assert all((ROOT / each).exists() and each != "." for each in config["file_mounts"].values())
    assert all("RAY_USE_TLS=1" in " ".join(config[f"{role}_start_ray_commands"]) for role in ("head", "worker"))


def test_the_rayjob_is_consistent_with_this_checkout():
    import ray

    spec = yaml.safe_load((ROOT / "examples/clusters/rayjob.yaml").read_text())["spec"]
    cluster = spec["rayClusterSpec"]
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    assert (ROOT / spec["entrypoint"].split()[1].removeprefix("/raymx/")).exists()
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert cluster["authOptions"] == {"mode": "token"}
    assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
    assert len({each["template"]["spec"]["containers"][0]["image"] for each in (cluster["headGroupSpec"], group)}) == 1


@slow
@pytest.mark.parametrize(
    ("example", "figure", "least", "most"),
    [
        ("loop_gan.py", "error of the mean image", 0, 0.15),
        ("loop_language_model.py", "perplexity", 10, 100),
        ("loop_module_fit.py", "accuracy", 0.9, 1),
    ],
)
@pytest.mark.timeout(600)
def test_a_loop_that_is_killed_at_random_ends_with_the_same_bits(example, figure, least, most, shared, tmp_path):
    has_ranks = example == "loop_module_fit.py"
    flags = ["--resumable" if has_ranks else "--data-parallel"]
    data = ["--data", shared / "data/sherlockholmes"] * (example == "loop_language_model.py")
    epochs = ["--num-epoch", 25] * (example == "loop_gan.py")
    command = ["-n", 2, *flags, ROOT / "examples" / example, *data, *epochs]
    calm = storms.launch(tmp_path / "calm", command)
    stormy = storms.launch(tmp_path / "stormy", command, ["rank", "server"] if has_ranks else ["worker", "rank"])
    assert re.search(r"digest \w+", stormy)[0] == re.search(r"digest \w+", calm)[0]
    assert least < float(re.search(rf"(?m)(?:^|\] ){figure} ([\d.]+)", stormy)[1]) <= most
    assert "raymx: warning" not in calm + stormy and ("is cut over the workers" in calm) != has_ranks
