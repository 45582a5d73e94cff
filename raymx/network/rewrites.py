"""Changes to single operators, which apply alike to a Symbol's nodes and to a Block's calls.

A rewrite takes an operator's name and its attributes. It changes the attributes in place, and returns the name to run.
"""

from collections.abc import Callable, Collection
from typing import Any

from raymx.network.operators import BATCH_NORMS

Rewrite = Callable[[str, dict[str, Any]], str]
SYNC_BATCH_NORM = "_contrib_SyncBatchNorm"


def synchronised_ops(used: Collection[str], sync_batch_norm: bool | None) -> frozenset[str]:
    """The operators to synchronise, in a network that is known to call those that are `used`."""
    ops = frozenset([SYNC_BATCH_NORM] if sync_batch_norm is False else BATCH_NORMS)
    return frozenset() if ops.isdisjoint(used) else ops


def without_barrier(op: str, attrs: dict[str, Any]) -> str:
    """SyncBatchNorm becomes BatchNorm. It would wait for `ndev` callers within one process, and there is only one."""
    if op != SYNC_BATCH_NORM:
        return op
    attrs.pop("ndev", None)
    attrs.pop("key", None)
    return "BatchNorm"


def as_in_inference(op: str, attrs: dict[str, Any]) -> str:
    """Turns off batch statistics and dropout, though the pass is a training one."""
    op = without_barrier(op, attrs)
    if "BatchNorm" in op:
        attrs["use_global_stats"] = "True"
    elif op in ("Dropout", "RNN"):
        attrs["p"] = "0"
    return op
