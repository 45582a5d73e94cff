"""A sparse embedding's step time and traffic, as its table grows tenfold. Two servers, so that rows cross a socket."""

import contextlib
from typing import Any
from unittest import mock

import mxnet as mx
import numpy as np

import raymx
from benchmarks import contenders
from benchmarks.nets import Net
from benchmarks.race import race
from benchmarks.timing import judged, judged_ratio, print_table, spread, trainer_for
from benchmarks.traffic import bytes_of
from raymx import protocol as m
from raymx.cluster.connection import Connection
from raymx.coordinator.recovery_log import RecoveryLog
from raymx.wire.packet import Packet

SIZES = (100_000, 1_000_000)  # Of the table, in rows.
BATCH = 256
IDS = 20
STORE = raymx.Store(servers=2)
ROUND_STEPS = 50
COUNTED_STEPS = 20
MOST_S = 80  # For each race.


def embedding(table_rows: int) -> Net:
    def block() -> Any:
        nn = mx.gluon.nn
        layers = nn.HybridSequential()
        layers.add(nn.Embedding(table_rows, 32, sparse_grad=True), nn.Dense(128, "relu"), nn.Dense(2))
        return layers

    return Net(block, (IDS,), BATCH, ("adam", {}), COUNTED_STEPS, ROUND_STEPS)


def even_ids(table_rows: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(table_rows, size=(steps * BATCH, IDS), dtype=np.int32)
    return ids, ids[:, 0] % 2


def times(title: str, **target: float) -> list[str]:
    entered = {str(size): contenders.fit(embedding(size), data=even_ids(size, 1000), kvstore=STORE) for size in SIZES}
    small, large = race(entered, [tuple(entered)], ROUND_STEPS, MOST_S).values()
    return [title, spread(small), spread(large), judged_ratio(large, small, **target)]


def kb_a_step(table_rows: int) -> float:
    """All the gradients, weights and rows, but those of start-up and snapshots."""

    def is_of_a_step(to: str, packet: Packet) -> bool:
        kinds = m.Push | m.Relay | m.Update | m.FetchRows | m.FetchedRows | m.PushRows
        return isinstance(packet.message, kinds) and not getattr(packet.message, "whole", False)

    with bytes_of(is_of_a_step) as sizes, trainer_for(embedding(table_rows), kvstore=STORE, local_mode=True) as trainer:
        trainer.fit(*even_ids(table_rows, COUNTED_STEPS), num_epoch=1, batch_size=BATCH)
    return sum(sizes) / COUNTED_STEPS / 1e3


def main() -> None:
    with contextlib.closing(Connection(verbose=False)):
        rows = [times("ms a step", most=1.2)]
        with mock.patch.object(RecoveryLog, "is_due", lambda log: False):
            rows.append(times("With no snapshots"))
    small, large = map(kb_a_step, SIZES)
    rows.append(["kB a step", f"{small:.0f}", f"{large:.0f}", judged(large / small, most=1.2)])
    print_table(["Rows in the table", *(f"{size:,}" for size in SIZES), "Growth (target), 95% interval"], rows)


if __name__ == "__main__":
    main()
