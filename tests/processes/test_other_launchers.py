"""What job files for horovodrun and launch.py rely on."""

import os
import threading

import mxnet as mx
import numpy as np
import pytest
import ray

import raymx
from raymx import cli
from tests.support import eventually
from tests.support.on_ray import SMALL

TRAIN = """
import logging, multiprocessing, os, sys, time
import horovod.mxnet as hvd
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
from horovod.common.util import extension_available
from horovod.runner.common.util.env import get_env_rank_and_size
import mxnet as mx
import own_library
from . import RATE

def in_child(answers):
    answers.put((hvd.__name__, MPI.Is_initialized()))

if __name__ == "__main__":
    assert not MPI.Is_initialized() and extension_available("mxnet")
    open("vendor/notes.txt").close()  # Beside what `pip install --target` has left.
    hvd.init()
    world = MPI.COMM_WORLD
    assert MPI.Is_initialized() and get_env_rank_and_size() == (world.Get_rank(), world.size) == (hvd.rank(), 2)
    for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"):
        value = str(getattr(hvd, name.lower())())
        assert os.environ[f"HOROVOD_{name}"] == os.environ[f"OMPI_COMM_WORLD_{name}"] == value
    world.Barrier()
    assert world.bcast({"from": world.rank}, root=1) == {"from": 1} and world.allgather(world.rank) == [0, 1]
    assert world.gather(str(world.rank), root=1) == [None, ["0", "1"]][world.rank]
    try:
        world.Split(0)
    except AttributeError as error:
        print(error)

    time.sleep(0.5 * hvd.rank())
    total = hvd.allreduce(mx.nd.ones(2), op=hvd.Sum)  # Rank 0 forks while this is on its way.
    for method in ("fork", "spawn"):
        context = multiprocessing.get_context(method)
        answers = context.SimpleQueue()
        child = context.Process(target=in_child, args=[answers])
        child.start()
        print(method, answers.get())
    assert not logging.root.handlers  # Or the script's own basicConfig would do nothing.
    variables = map(os.environ.get, ("LR", "ONLY", "SHELL"))
    print("sees", RATE, own_library.NAME, *variables, sys.argv[1:], total.asnumpy()[0])
"""


def test_a_module_under_horovodruns_command_line_on_two_nodes(cluster, tmp_path, monkeypatch, capfd):
    cluster.add_node(num_cpus=1, **SMALL)
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "tool/__init__.py": "RATE = 3",
        "tool/train.py": TRAIN,
        "lib/own_library.py": "NAME = 'lib'",
        "vendor/notes.txt": "",
        "vendor/some-1.0.dist-info/RECORD": "notes.txt,,",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shell = os.environ.get("SHELL")
    for name, value in {"LR": "0.5", "PYTHONPATH": "lib", "SHELL": "/the/launchers"}.items():
        monkeypatch.setenv(name, value, prepend=os.pathsep if name == "PYTHONPATH" else None)
    words = ["launch", "-np", "2", "--env-worker", "ONLY:ranks", "python3", "-u", "-m", "tool.train", "--env", "1"]
    assert cli.main(words) == 0, capfd.readouterr()
    printed = capfd.readouterr().out
    assert printed.count(f"sees 3 lib 0.5 ranks {shell} ['--env', '1'] 2.0") == 2, printed
    assert printed.count("spawn ('horovod.mxnet', False)") == 2
    assert printed.count("has no MPI.COMM_WORLD.Split") == 2

    (tmp_path / "hosts").write_text("# All of them.\nelsewhere slots=2\n")
    assert cli.main(["launch", "-n", "2", "-H", "hosts", "--launcher", "ssh", "python", "tool/train.py"]) == 1
    assert "the hosts 'elsewhere' are not nodes of this Ray" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-np 2 --fusion-threshold-mb 32 python train.py", "has no option --fusion-threshold-mb"),
        ("-n 2 --sync-dst-dir=/tmp/x python train.py", "has no option --sync-dst-dir"),
        ("-n 2 --launcher yarn python train.py", "invalid choice: 'yarn'"),
        ("-np 4 -H one:1,two:2 python train.py", "has 3 slot(s)"),
        ("-np 2 python -O train.py", "cannot pass -O to Python"),
        ("-np 2 bash run.sh", "not bash"),
        ("-np 2 -m absent.train", "there is no module absent.train"),
        ("-np 2 --env ABSENT train.py", "is not set"),
        ("-np 1:2 --gpus-per-rank 2 train.py", "is for ranks"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(words, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    try:
        code = cli.main(["launch", *words.split()])
    except SystemExit as ending:
        code = ending.code
    assert code == 2 and message in capfd.readouterr().err


def test_a_rank_that_doubles_up_keeps_its_local_rank_and_takes_its_nodes_own_gpu(cluster, tmp_path, monkeypatch):
    def script():
        import horovod.mxnet as hvd

        hvd.init()
        ctx = mx.cpu(hvd.local_rank())
        weight = mx.gluon.Parameter("weight", shape=(2,), init="zeros")
        weight.initialize(ctx=ctx)
        trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1.0})
        for step in raymx.resumable(range(20)):
            with mx.autograd.record():
                total = weight.data(ctx).sum()
            total.backward()
            trainer.step(1)
            if os.environ["DMLC_NUM_ATTEMPT"] == "0":
                (tmp_path / f"at-{step}").touch()
                threading.Event().wait(0.15 if step < 15 else 60)
        return weight.data(ctx).asnumpy()[0], hvd.local_rank(), os.environ["CUDA_VISIBLE_DEVICES"]

    nodes = []
    for visible in "67":
        with monkeypatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
            patch.setenv("PYTHONPATH", os.path.join(os.path.dirname(__file__), "../support/strict_gpu"), os.pathsep)
            nodes.append(cluster.add_node(num_cpus=1, num_gpus=1, **SMALL))
    eventually(lambda: ray.available_resources().get("GPU") == 2)
    losing = threading.Thread(
        target=lambda: eventually((tmp_path / "at-15").exists, 90) and cluster.remove_node(nodes[1])
    )
    losing.start()
    results = raymx.run(script, workers=raymx.Workers(2, device="gpu"))
    losing.join()
    np.testing.assert_equal(results, [(-20, 0, "6")] * 2)


def test_a_missing_cuda_build_is_named(cluster):
    cluster.add_node(num_cpus=1, num_gpus=1, **SMALL)
    with pytest.raises(raymx.WorkerError, match="needs a CUDA build.*mxnet-cu117"):
        raymx.run(lambda: None, workers=raymx.Workers(1, device="gpu"))
