"""Predictions as a step of a Ray Dataset. Its tasks run the network, so it needs no Trainer."""

import dataclasses
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import ray

from raymx import shipping
from raymx.batch import Batch
from raymx.cluster.connection import Connection
from raymx.data.ray_data import ColumnReader, Columns, RayDataStream
from raymx.errors import InputError, listing
from raymx.network import cuda
from raymx.network.outputs import runs_of
from raymx.network.program import Device, Predictor, Program, measure_outputs
from raymx.plan.rows import derive_seed
from raymx.protocol import RowRule
from raymx.settings import Workers


@dataclasses.dataclass(frozen=True)
class PredictionJob:
    """All that a Ray Data task needs in order to predict."""

    program: Program
    values: Sequence[np.ndarray]
    device: Device
    reader: ColumnReader
    batch_size: int
    classes: tuple[str, ...] | None  # The text that takes the place of the first output.


def with_predictions(feed: RayDataStream, job: PredictionJob, workers: Workers) -> Any:
    if taken := [name for name in job.program.output_names if name in feed.reader.columns]:
        raise InputError(f"the outputs would replace the dataset's {listing(taken)}. Rename or drop those columns.")
    connection = Connection(verbose=False)
    add_outputs = _AddOutputs(ray.put(shipping.pack(job, "the model")))
    weakref.finalize(add_outputs, connection.close)  # A Ray that the Trainer has started must outlive it too.
    # Ray Data gives a task with a GPU no whole blocks.
    how = {"num_gpus": 1, "batch_size": 16 * job.batch_size} if workers.device == "gpu" else {"batch_size": None}
    return feed.iterable.map_batches(add_outputs, batch_format="numpy", **how)


class _AddOutputs:
    """The function that Ray Data maps over the blocks."""

    __name__ = "predict"

    def __init__(self, job: Any) -> None:
        self._job = job

    def __call__(self, columns: Columns) -> Columns:
        loaded = _load(self._job)
        size = loaded.job.batch_size
        rows = len(next(iter(columns.values())))
        pieces = [
            loaded.predict(loaded.job.reader.read({name: each[start : start + size] for name, each in columns.items()}))
            for start in range(0, rows, size)
        ]
        return columns | dict(zip(loaded.job.program.output_names, map(np.concatenate, zip(*pieces))))


class _Loaded:
    """A PredictionJob with its network bound, kept from one block to the next."""

    def __init__(self, job: PredictionJob) -> None:
        self.job = job
        if job.device.ctx.device_type == "gpu":
            cuda.prepare()
        self._predictor: Predictor = job.program.predictor(job.values, job.device)
        self._rules: list[RowRule] = []

    def predict(self, batch: Batch) -> list[np.ndarray]:
        """Each output, with its rows first."""
        program = self.job.program
        self._rules = self._rules or measure_outputs(program, self._predictor, batch)
        outputs = self._predictor.run(batch, derive_seed(0, "evaluation", 0)).outputs
        for place, name in enumerate(program.output_names):
            outputs[place] = _rows_first(name, outputs[place], self._rules[place], batch.rows)
        outputs[0] = program.as_classes(outputs[0], self.job.classes)
        return outputs


def _rows_first(name: str, output: np.ndarray, rule: RowRule, rows: int) -> np.ndarray:
    """An axis that holds the rows flattened with something else, such as time, becomes two."""
    if rule.kind != "rows" or output.shape[rule.axis] % rows:
        raise InputError(f"the output {name!r} has no value for each row, so it cannot be a column. Use predict.")
    runs = runs_of(rule, output, rows)
    output = np.moveaxis(output, rule.axis, 0)
    if (per_row := len(output) // rows) == 1:
        return output
    by_run = output.reshape(runs, rows, -1, *output.shape[1:])
    return by_run.swapaxes(0, 1).reshape(rows, per_row, *output.shape[1:])


@lru_cache(maxsize=1)
def _load(job: Any) -> _Loaded:
    return _Loaded(ray.get(job).open(as_shipped=True))
