"""MXNet's profiler, for the length of a `with` block."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mxnet as mx


@contextlib.contextmanager
def profiled(is_on: bool) -> Iterator[list[dict[str, Any]]]:
    """Yields a list that holds the operators' trace events afterwards."""
    trace: list[dict[str, Any]] = []
    if not is_on:
        yield trace
        return
    with tempfile.TemporaryDirectory(prefix="raymx-") as folder:
        path = Path(folder, "profile.json")
        mx.profiler.set_config(
            filename=str(path),
            profile_symbolic=True,
            profile_imperative=True,
            profile_api=False,
            profile_memory=False,
            continuous_dump=False,
        )
        mx.profiler.set_state("run")
        try:
            yield trace
        finally:
            mx.profiler.set_state("stop")
            mx.profiler.dump(finished=False)
        # Only a process's first dump is valid JSON as a whole.
        trace += map(json.loads, re.findall(r'\{[^{}]*"ph": "[BE]"[^{}]*\}', path.read_text()))
