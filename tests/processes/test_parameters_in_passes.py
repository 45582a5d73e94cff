"""The tests of simulated/test_parameters_in_passes.py that need real processes."""

import pytest

import raymx
from tests.support.assigning_blocks import Assigning, critic_run, normalise
from tests.support.changes import CROSS_ENTROPY, FIT, X, plain, sgd, y
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error::raymx.RaymxWarning")


@pytest.mark.usefixtures("private_ray")
def test_they_reach_real_workers():
    critic_run(hybridizes=True)
    with raymx.Trainer(raymx.Model(Assigning(normalise), loss=CROSS_ENTROPY), optimizer=sgd(), workers=2) as trainer:
        assert_close(trainer.fit(X, y, **FIT).model, plain(Assigning(normalise)))
