"""What this process is. DMLC_ROLE cannot say: on "server", importing MXNet would start MXNet's own."""

import os

VARIABLE = "RAYMX_ROLE"


def is_worker_node() -> bool:
    """Whether this process is a rank."""
    return os.environ.get(VARIABLE) == "worker"


def is_server_node() -> bool:
    """Whether this process is a server, as it is for an updater or a controller."""
    return os.environ.get(VARIABLE) == "server"
