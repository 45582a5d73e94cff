"""raymx launch"""

import argparse

from raymx.launch import run_script
from raymx.settings import Checkpoints, Workers


def run(options: argparse.Namespace) -> int:
    return run_script(
        options.script,
        options.arguments,
        workers=Workers(options.num_workers, cpus=options.cpus, device=options.device, timeout_s=options.timeout_s),
        servers=options.num_servers,
        max_restarts=options.max_restarts,
        ports=options.ports,
        encrypt=options.encrypt,
        checkpoint=options.checkpoint and Checkpoints(options.checkpoint, allow_changes=options.allow_changes),
        resumable=options.resumable,
        data_parallel=options.data_parallel,
        independent=options.independent,
    )
