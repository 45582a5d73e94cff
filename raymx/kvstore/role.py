"""What this process is. DMLC_ROLE cannot say: on "server", importing MXNet would start MXNet's own."""

import os

VARIABLE = "RAYMX_ROLE"


def is_worker_node() -> bool:
    return os.environ.get(VARIABLE) == "worker"


def is_server_node() -> bool:
    return os.environ.get(VARIABLE) == "server"
