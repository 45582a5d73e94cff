"""The environment variables by which MXNet's, Horovod's and Open MPI's launchers tell a rank its place."""

from collections import Counter
from collections.abc import Sequence

from raymx.protocol import Peer


def variables_of(rank: int, nodes: Sequence[int], servers: int, attempt: int, launcher: Peer) -> dict[str, str]:
    """`nodes` has a number for each rank's node."""
    local_rank = nodes[:rank].count(nodes[rank])
    across = [node for node, count in Counter(nodes).items() if count > local_rank]
    place = {"RANK": rank, "SIZE": len(nodes), "LOCAL_RANK": local_rank, "LOCAL_SIZE": nodes.count(nodes[rank])}
    variables = {
        "DMLC_ROLE": "worker",
        "DMLC_NUM_WORKER": len(nodes),
        "DMLC_NUM_SERVER": servers,
        "DMLC_WORKER_ID": rank,
        "DMLC_TASK_ID": rank,
        "DMLC_LOCAL_RANK": local_rank,
        "DMLC_NUM_ATTEMPT": attempt,
        "DMLC_PS_ROOT_URI": launcher.host,
        "DMLC_PS_ROOT_PORT": launcher.port,
        "HOROVOD_CROSS_RANK": across.index(nodes[rank]),
        "HOROVOD_CROSS_SIZE": len(across),
        "OMPI_COMM_WORLD_NODE_RANK": local_rank,
    }
    variables |= {f"{prefix}_{name}": each for prefix in ("HOROVOD", "OMPI_COMM_WORLD") for name, each in place.items()}
    return {name: str(value) for name, value in variables.items()}
