"""MXNet's KVStore interface, as a rank of a script with its own loop sees it."""

import os

__all__ = ["is_server_node", "is_worker_node"]
ROLE_VARIABLE = "RAYMX_ROLE"  # DMLC_ROLE cannot serve: on "server", importing MXNet would start MXNet's own.


def is_worker_node() -> bool:
    """Whether this process is a rank."""
    return os.environ.get(ROLE_VARIABLE) == "worker"


def is_server_node() -> bool:
    """Whether this process is a server, as it is for an updater or a controller."""
    return os.environ.get(ROLE_VARIABLE) == "server"
