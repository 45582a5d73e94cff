"""Elastic, fault-tolerant training of Apache MXNet models on Ray.

Names load on first use: a server that needs no MXNet, and `raymx --help`, do not pay for importing it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raymx import _repair  # noqa: F401
from raymx.checkpoint import stored_names  # noqa: F401
from raymx.errors import (
    CheckpointError,
    CheckpointWarning,
    ClusterError,
    DeadNodeError,
    InexactResumeWarning,
    InputError,
    RaymxError,
    RaymxWarning,
    WorkerError,
)
from raymx.loops import rank, resumable, shard, size
from raymx.settings import Checkpoints, Store, Workers

if TYPE_CHECKING:
    from raymx import callbacks, data, events, kvstore
    from raymx.in_process import parallel
    from raymx.launch import run
    from raymx.model import Model
    from raymx.trainer import Result, Status, Trainer

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "CheckpointWarning",
    "Checkpoints",
    "ClusterError",
    "DeadNodeError",
    "InexactResumeWarning",
    "InputError",
    "Model",
    "RaymxError",
    "RaymxWarning",
    "Result",
    "Status",
    "Store",
    "Trainer",
    "WorkerError",
    "Workers",
    "callbacks",
    "data",
    "events",
    "kvstore",
    "parallel",
    "rank",
    "resumable",
    "run",
    "shard",
    "size",
]
_HOMES = {
    "Model": "model",
    "Result": "trainer",
    "Status": "trainer",
    "Trainer": "trainer",
    "run": "launch",
    "parallel": "in_process",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"raymx.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"raymx.{name}")
    raise AttributeError(f"module 'raymx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
