"""raymx check"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from raymx.cli.runs import spec_of
from raymx.cluster.connection import Connection
from raymx.detached.check import Check
from raymx.detached.client import Runs
from raymx.detached.record import HOME_VARIABLE


def run(options: argparse.Namespace) -> int:
    """On a private Ray of its own, whatever cluster there is."""
    spec = spec_of(options)
    with tempfile.TemporaryDirectory(prefix="raymx-check-") as scratch:
        os.environ.update({HOME_VARIABLE: scratch, "RAY_ADDRESS": "local"})
        with contextlib.closing(Connection(verbose=False)):
            runs = Runs()
            spec.host = runs.own_address()
            return 0 if Check(runs, spec, Path(scratch), lambda text: print(text, flush=True)).is_safe() else 1
