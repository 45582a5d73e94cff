"""What the loss of a server costs resnet18 with Adam, with replicas and without.

Calm runs take turns with the others.
"""

import argparse
import functools

import raymx
from benchmarks.kills import Run, train_through
from benchmarks.nets import NETS
from benchmarks.timing import judged, judged_ratio, print_table, rounded, trainer_for

NET = NETS["resnet18"]
SHORT_S = 5


def run(trainer: raymx.Trainer, seconds: float, every_s: float | None = None) -> Run:
    """A server is killed in the middle of each period."""
    times = [every_s * (at + 0.5) for at in range(int(seconds // every_s))] if every_s else []
    return train_through(
        trainer, NET.rows(16 * NET.batch_size), NET.batch_size, seconds, dict.fromkeys(times, "servers")
    )


def throughput(trainer: raymx.Trainer, every_s: float, kills: int, rounds: int) -> tuple[list[Run], list[float]]:
    """Runs with kills, and for each the mean step of the calm runs before and after it."""
    calm = [run(trainer, 15).step_s]
    struck = []
    for _ in range(rounds):
        struck.append(run(trainer, kills * every_s, every_s))
        calm.append(run(trainer, 15).step_s)
    return struck, [(calm[at] + calm[at + 1]) / 2 for at in range(rounds)]


def main(rounds: int) -> None:
    make = functools.partial(trainer_for, NET, optimizer="adam", optimizer_params={"learning_rate": 1e-4})
    with make() as plain, make(kvstore=raymx.Store(replicas=2)) as replicated:
        pairs = [(run(replicated, SHORT_S).step_s, run(plain, SHORT_S).step_s) for _ in range(3 * rounds)]
        often, calm_replicated = throughput(replicated, 15, 2, rounds)
        seldom, calm_plain = throughput(plain, 60, 2, max(2, rounds // 2))
    losses = [event for each in often for event in each.losses]
    print_table(
        [f"resnet18 with Adam, calm steps of {1000 * sum(calm_plain) / len(calm_plain):.0f} ms", "Measured (target)"],
        [
            ["With replicas: a calm step, over one without", judged_ratio(*zip(*pairs), most=1.15)],
            [
                f"Seconds of pause after a kill, the longest of {len(losses)}",
                judged(max(max(each.pauses_s) for each in often), most=0.5),
            ],
            ["Steps replayed", judged(sum(event.replayed for event in losses), most=0)],
            ["Seconds until the replica is whole again", judged(max(max(each.rejoins_s) for each in often), most=10)],
            [
                "Share of calm throughput, a kill every 15 s",
                judged_ratio(calm_replicated, [each.step_s for each in often], least=0.9),
            ],
            [
                "Without replicas: seconds of pause",
                ", ".join(rounded(pause) for each in seldom for pause in each.pauses_s),
            ],
            [
                "Share of calm throughput, a kill every 60 s",
                judged_ratio(calm_plain, [each.step_s for each in seldom], least=0.8),
            ],
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    main(parser.parse_args().rounds)
