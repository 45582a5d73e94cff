"""Beginning and ending, and what a rank may ask of its place and of the build."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import mxnet as mx

from raymx.errors import InputError
from raymx.mxnet_private import gpus, learners
from raymx.optim.operators import adam_update, multi_sgd_mom_update
from raymx.script.horovod import mpi
from raymx.script.horovod.world import ProcessSet, add_process_set, any_world, global_process_set, world


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Process sets may always be added later, so "dynamic" changes nothing."""
    this = any_world()
    if (
        comm is not None
        and comm is not mpi.COMM_WORLD
        and not (isinstance(comm, Iterable) and tuple(comm) in ((), this.everyone))
    ):
        raise InputError(
            "raymx uses no MPI, so hvd.init takes no comm but COMM_WORLD. For some of the ranks, use a ProcessSet."
        )
    if not this.is_initialized:
        this.is_initialized = True
        this.process_sets = {0: this.everyone}
        global_process_set.ranks = list(this.everyone)
        learners.replace_update_operators(adam_update, multi_sgd_mom_update)
        if local_rank() and this.gpus:  # Ray shows each rank only its own, from number 0.
            gpus.number_from(local_rank() * this.gpus, this.gpus)
    for each in () if isinstance(process_sets, str) else process_sets or ():
        if this.process_sets.get(each.process_set_id or -1) != tuple(each.ranks):
            add_process_set(each)


def shutdown() -> None:
    if is_initialized():
        mx.nd.waitall()
        world().is_initialized = False


def is_initialized() -> bool:
    return any_world().is_initialized


def rank() -> int:
    return world().rank


def size() -> int:
    return len(world().everyone)


def local_rank() -> int:
    nodes = world().nodes
    return nodes[: rank()].count(nodes[rank()])


def local_size() -> int:
    nodes = world().nodes
    return nodes.count(nodes[rank()])


def _nodes_across() -> list[int]:
    """Those that have a rank with this one's local rank."""
    return [node for node, count in Counter(world().nodes).items() if count > local_rank()]


def cross_rank() -> int:
    return _nodes_across().index(world().nodes[rank()])


def cross_size() -> int:
    return len(_nodes_across())


def is_homogeneous() -> bool:
    return len(set(Counter(world().nodes).values())) == 1


def cuda_built() -> bool:
    return mx.runtime.Features().is_enabled("CUDA")


def nccl_built() -> int:
    """NCCL's version, or 0."""
    return 0


def mpi_threads_supported() -> bool:
    """Scripts assert this before they use mpi4py beside Horovod."""
    return True


def _is_not_used() -> bool:
    return False


mpi_built = _is_not_used
mpi_enabled = _is_not_used
gloo_built = _is_not_used
gloo_enabled = _is_not_used
ddl_built = _is_not_used
ccl_built = _is_not_used
rocm_built = _is_not_used


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    raise InputError("raymx does not write Horovod's timeline. Use mx.profiler.")


def stop_timeline() -> None:
    """None can have been started."""
