import contextlib

import pytest

from benchmarks.lab import Lab, lacking
from tests.support import require


@pytest.fixture
def lab():
    require(not lacking(), lacking())
    with contextlib.closing(Lab()) as lab:
        yield lab
