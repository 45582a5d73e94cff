"""Where a submitted run's driver begins. `DriverHost` starts it."""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

from raymx.cli import exit_code_of
from raymx.cli.parser import parse
from raymx.cluster.python_process import name_and_tie_to_parent
from raymx.detached.record import Spec
from raymx.runtime import submitted
from raymx.shipping.tasks import Script
from raymx.variables import results


def main(spec: Spec, link: submitted.Link, orders: submitted.Orders) -> None:
    name_and_tie_to_parent("raymx-driver")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks some in the processes that it starts.
    os.chdir(spec.directory)
    submitted.begin(link, orders, has_stages=True)
    options = parse(spec.words)
    script = Script(Path(spec.script_folder), spec.script_name, options.script_words[1:], spec.code, spec.module)
    if options.num_workers is not None:
        from raymx.cli import launch

        sys.exit(exit_code_of(lambda: launch.run(options, script)))
    _seed(spec.seed)
    try:
        script(script.places())
    finally:
        if orders.results:
            results.write(orders.results, "at the end", vars(sys.modules["__main__"]))


def _seed(seed: int) -> None:
    """So that a restart repeats a set-up that has no seed. MXNet begins alike in every process."""
    random.seed(seed)
    np.random.seed(seed)
    entropy = random.Random(seed)  # For those of NumPy's generators that are made without a seed.
    np.random.bit_generator.randbits = entropy.getrandbits  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=entropy.seed)
