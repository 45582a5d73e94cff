"""What failures cost, on steps of about 50 ms: the pause after each kind, the snapshots, and the throughput that is
left.
"""

import itertools
import os
import signal
import statistics

import raymx
from benchmarks.nets import NETS, WARM_UP
from benchmarks.timing import StepClock, judged, print_table, trainer_for
from raymx.roles.keeper import Keeper

NET, TIMEOUT_S = NETS["lenet"]._replace(batch_size=224), 3
ROWS = NET.rows(64 * NET.batch_size)


def run(trainer: raymx.Trainer, seconds: float, faults: dict[float, tuple[str, int]]) -> tuple[StepClock, list[int]]:
    """`faults` has the role and the signal, by the second. Gives the steps' times, and the step before each fault."""
    clock, struck, due = StepClock(), [], sorted(faults)

    def strike(param: object) -> bool:
        elapsed = clock.times[-1] - clock.times[0]
        if due and elapsed >= due[0]:
            role, number = faults[due.pop(0)]
            os.kill(getattr(trainer.status(), role)[0].pid, number)
            struck.append(len(clock.times) - 1)
        return elapsed < seconds

    result = trainer.fit(*ROWS, num_epoch=10**6, batch_size=NET.batch_size, callbacks=clock, batch_end_callback=strike)
    assert sum(isinstance(event, raymx.events.MemberLost) for event in result.events) == len(faults)
    return clock, struck


def pause_s(clock: StepClock, step: int) -> float:
    """The longest of the three steps after a fault, less a usual one."""
    gaps = [after - before for before, after in itertools.pairwise(clock.times)]
    return max(gaps[step : step + 3]) - statistics.median(gaps)


def snapshot_share(trainer: raymx.Trainer) -> float:
    """A difference of 3% is lost in the noise between two runs, so the steps that carry a snapshot are set against
    the rest.
    """
    taken, real = set(), Keeper.on_snapped
    Keeper.on_snapped = lambda self, message, packet: (taken.add(trainer.status().step), real(self, message, packet))
    clock, _ = run(trainer, 20, {})
    Keeper.on_snapped = real
    steps = clock.steps[WARM_UP:]
    touched = [step.seconds for step in steps if {step.step - 1, step.step - 2} & taken]
    usual = statistics.fmean(step.seconds for step in steps if not {step.step - 1, step.step - 2} & taken)
    return max(0.0, sum(touched) - usual * len(touched)) / sum(step.seconds for step in steps)


def main() -> None:
    with trainer_for(NET, workers=raymx.Workers(2, timeout_s=TIMEOUT_S)) as trainer:
        share = snapshot_share(trainer)
        calm = [run(trainer, 15, {})[0].mean_ms]
        kills = itertools.cycle([("workers", signal.SIGKILL), ("servers", signal.SIGKILL)])
        often, struck = run(trainer, 60, {5 + 15 * at: next(kills) for at in range(4)})
        seldom, _ = run(trainer, 120, {30 + 60 * at: next(kills) for at in range(2)})
        calm.append(run(trainer, 15, {})[0].mean_ms)
        frozen, (froze,) = run(trainer, 2 + TIMEOUT_S + 2, {2: ("workers", signal.SIGSTOP)})
    calm_ms = statistics.fmean(calm)
    print_table(
        [f"Calm steps of {calm[0]:.0f} and {calm[1]:.0f} ms", "Measured (target)"],
        [
            [
                "Seconds of pause after a worker is killed",
                judged(max(pause_s(often, step) for step in struck[::2]), most=0.5),
            ],
            ["After a server is killed", judged(max(pause_s(often, step) for step in struck[1::2]), most=5)],
            [f"After a freeze, with timeout_s={TIMEOUT_S}", judged(pause_s(frozen, froze), most=TIMEOUT_S + 1)],
            ["Percent of a calm run spent on snapshots", judged(100 * share, most=3)],
            ["Percent of calm throughput, one kill every 60 s", judged(100 * calm_ms / seldom.mean_ms, least=85)],
            ["The same, every 15 s", f"{100 * calm_ms / often.mean_ms:.3g}"],
        ],
    )


if __name__ == "__main__":
    main()
