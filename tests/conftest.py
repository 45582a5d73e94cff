import atexit
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before Ray is imported: no Ray that a test starts may contact another host.
_home = tempfile.mkdtemp(prefix="raymx-home-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
Path(_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # Ray skips its metadata probe.
os.environ.setdefault("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
os.environ.update(
    HOME=_home,
    RAY_ADDRESS="local",  # Never a cluster that happens to run on this machine.
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
    MXNET_SUBGRAPH_VERBOSE="0",
)

# A shell has its background jobs ignore Ctrl-C, and the scripts that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "raymx", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("raymx")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def shared():
    """Real data and other people's models, which are kept beside the checkout."""
    from tests.support import SHARED, require

    require(
        SHARED.is_dir(), f"it needs other people's data and models, and {SHARED} is not there. See CONTRIBUTING.md."
    )
    return SHARED


@pytest.fixture
def numpy_mode():
    import mxnet as mx

    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.fixture(scope="class")
def private_ray():
    """One private Ray for all of a class's tests."""
    from raymx.cluster.connection import Connection

    connection = Connection(verbose=False)
    yield
    connection.close()
