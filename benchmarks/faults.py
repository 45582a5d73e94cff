"""What failures cost, on steps of about 50 ms: each kind's pause, the snapshots, and the throughput that is left.

Calm runs take turns with the others.
"""

import argparse
import signal
from unittest import mock

import raymx
from benchmarks.kills import Run, train_through
from benchmarks.nets import NETS
from benchmarks.timing import judged, judged_ratio, print_table, time_fit, trainer_for
from raymx.coordinator.recovery_log import RecoveryLog

NET = NETS["lenet"]
TIMEOUT_S = 3


def main(rounds: int) -> None:
    with trainer_for(NET, workers=raymx.Workers(2, timeout_s=TIMEOUT_S)) as trainer:
        rows = 2 * round(NET.batch_size / 2 * 50 / time_fit(trainer, NET).mean_ms)

        def run(seconds: float, faults: dict[float, str], number: int = signal.SIGKILL) -> Run:
            return train_through(trainer, NET.rows(64 * rows), rows, seconds, faults, number)

        def without_snapshots() -> Run:
            with mock.patch.object(RecoveryLog, "is_due", lambda log: False):
                return run(3, {})

        snapshots = [(run(3, {}).step_s, without_snapshots().step_s) for _ in range(3 * rounds)]
        calm, struck = zip(*((run(10, {}), run(30, {5: "workers", 20: "servers"})) for _ in range(rounds)))
        frozen = run(2 + TIMEOUT_S + 2, {2: "workers"}, signal.SIGSTOP)
    steps_s = [[each.step_s for each in runs] for runs in (calm, struck)]
    print_table(
        [f"Calm steps of {1000 * sum(steps_s[0]) / rounds:.0f} ms", "Measured (target)"],
        [
            ["Seconds of pause after a worker is killed", judged(max(each.pauses_s[0] for each in struck), most=0.5)],
            ["After a server is killed", judged(max(each.pauses_s[1] for each in struck), most=5)],
            [f"After a freeze, with timeout_s={TIMEOUT_S}", judged(frozen.pauses_s[0], most=TIMEOUT_S + 1)],
            ["A calm step, over one with no snapshots", judged_ratio(*zip(*snapshots), most=1.03)],
            ["Share of calm throughput, with a kill every 15 s", judged_ratio(*steps_s, least=0.85)],
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args().rounds)
