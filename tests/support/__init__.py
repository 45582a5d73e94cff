import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def require(condition, lacking):
    """Skip for want of something, but never in CI where other people's data are at hand."""
    if not condition:
        (pytest.fail if os.environ.get("CI") and SHARED.is_dir() else pytest.skip)(lacking)


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (answer := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return answer
