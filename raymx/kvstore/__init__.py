"""MXNet's KVStore interface, for scripts with their own loop. A round for each key takes the place of the commit."""

from raymx.kvstore.role import is_server_node, is_worker_node

__all__ = ["is_server_node", "is_worker_node"]
