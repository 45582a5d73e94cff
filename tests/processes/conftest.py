import pytest
import ray
from ray.cluster_utils import Cluster

from tests.support.on_ray import SMALL


@pytest.fixture
def cluster():
    started = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **SMALL})
    ray.init(started.address, log_to_driver=False)
    yield started
    ray.shutdown()
    started.shutdown()
