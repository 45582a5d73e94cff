"""Under Ray's own launchers and autoscalers: demand, room to grow, threads, and the CUDA build."""

import json
import os
import subprocess
import sys
import time

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster

import raymx
from raymx.cluster.environment import threads_for
from raymx.network import cuda
from tests.support import ROOT, eventually, nets
from tests.support.nets import blobs

X, y = blobs(24)
KILLED_DRIVER = """
import os, raymx
from tests.support import nets
raymx.Trainer(nets.mlp(), workers=(1, 32)).fit(*nets.blobs(), batch_end_callback=lambda param: os.kill(os.getpid(), 9))
"""


@pytest.mark.slow
class TestOnAHeadAsKubeRayStartsIt:
    @pytest.fixture(scope="class")
    def cluster(self):
        """The autoscaler is a sidecar, which is not there."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_enable_autoscaler_v2", "1")
            patch.setenv("RAY_CLOUD_INSTANCE_ID", "head")
            patch.setenv("RAY_NODE_TYPE_NAME", "headgroup")
            head = {"num_cpus": 1, "include_dashboard": False, "no_monitor": True, "object_store_memory": 100 << 20}
            started = Cluster(initialize_head=True, head_node_args=head)
        ray.init(started.address, log_to_driver=False)
        yield started
        ray.shutdown()
        started.shutdown()

    @pytest.fixture
    def demand(self, cluster):
        """A function that returns the number of bundles that the autoscaler is asked for."""
        gcs = ray._raylet.GcsClient(address=cluster.address)
        return lambda: sum(
            request.count
            for constraint in get_cluster_resource_state(gcs).cluster_resource_constraints
            for request in constraint.resource_requests
        )

    def test_more_workers_than_there_is_room_for_are_asked_for_and_awaited(self, demand):
        asked = []
        workers = raymx.Workers(5, start_timeout_s=11)
        with pytest.raises(raymx.ClusterError, match="gave up after start_timeout_s=11"):
            raymx.Trainer(nets.mlp(), workers=workers).fit(X, y, callbacks=lambda event: asked.append(demand()))
        assert asked[0] == 5 and demand() == 0

    def test_the_demand_of_a_killed_driver_ends(self, cluster, demand):
        environment = os.environ | {"RAY_ADDRESS": cluster.address}
        assert subprocess.run([sys.executable, "-c", KILLED_DRIVER], cwd=ROOT, env=environment).returncode == -9
        assert demand() == 32
        eventually(lambda: demand() == 0)

    def test_the_demand_stands_while_ray_data_makes_its_own(self, demand):
        dataset = ray.data.from_items([{"data": row, "label": label} for row, label in zip(X, y)])
        asked = []

        def watch(param):
            time.sleep(0.2)
            asked.append(demand())

        with raymx.Trainer(nets.mlp(), workers=(1, 8), verbose=False) as trainer:
            trainer.fit(dataset, num_epoch=4, batch_size=6, batch_end_callback=watch)
        assert len(asked) == 16 and min(asked) >= 8

    def test_gpu_workers_check_their_own_build_and_the_driver_needs_none(self, cluster):
        cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=100 << 20)
        with raymx.Trainer(nets.mlp(), workers=raymx.Workers(1, device="gpu")) as trainer:
            with pytest.raises(raymx.InputError, match="needs a CUDA build of MXNet on .*for CPUs only"):
                trainer.fit(X, y)
            assert eventually(lambda: not ray.available_resources().get("GPU"))


def job(**variables):
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": variables}})}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "2"),
        ({"OMP_NUM_THREADS": "1"}, "1"),
        ({"OMP_NUM_THREADS": "1", **job()}, "2"),
        ({"OMP_NUM_THREADS": "1", **job(OMP_NUM_THREADS="1")}, "1"),
        ({"OMP_NUM_THREADS": "3", **job()}, "3"),
    ],
    ids=["unset", "the user's", "ray job submit", "the job's own", "the entry point's own"],
)
def test_a_workers_threads_follow_its_cpus_unless_the_user_has_chosen(environment, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert threads_for(2) == expected


def test_the_variable_that_ray_submit_sets_is_not_taken_for_the_users():
    from ray.autoscaler._private.command_runner import _with_interactive

    code = f"{sys.executable} -c 'from raymx.cluster import environment; print(environment.threads_for(2))'"
    done = subprocess.run(
        " ".join(_with_interactive(code)),
        shell=True,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
    )
    assert done.stdout.split()[-1] == b"2"


def test_a_cuda_build_that_the_cpu_build_has_overwritten_is_named(tmp_path, monkeypatch):
    assert "for CPUs only" in cuda.missing_build()
    (tmp_path / "mxnet_cu117-1.9.1.dist-info").mkdir()
    (tmp_path / "mxnet_cu117-1.9.1.dist-info/METADATA").write_text("Name: mxnet-cu117\nVersion: 1.9.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(raymx.InputError, match="CPU build has overwritten.*--no-deps mxnet-cu117==1.9.1"):
        raymx.Trainer(nets.mlp(), workers=raymx.Workers(1, device="gpu")).fit(X, y)
