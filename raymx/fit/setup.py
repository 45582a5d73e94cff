"""Everything that can be checked and worked out before an actor starts."""

import dataclasses
from typing import Any

import mxnet as mx

from raymx.checkpoint.format import PREFIX, Contents
from raymx.coordinator.work import Job
from raymx.data import identity
from raymx.data.feeds import Feed, RowFeed
from raymx.data.source import Schema
from raymx.data.streams import Stream
from raymx.errors import InputError, listing, suggest
from raymx.fit.request import FitRequest
from raymx.metrics.measures import Meter
from raymx.model import Model
from raymx.network import cuda
from raymx.network.program import Device, Program
from raymx.optim.schedule import Schedule
from raymx.optim.spec import OptimizerSpec
from raymx.plan.layout import Layout
from raymx.plan.split import Split
from raymx.runtime.jobs import ServerJob, WorkerJob
from raymx.settings import Store, Workers

_LOSSES = mx.gluon.loss


def device_of(workers: Workers) -> Device:
    """Ray shows each actor its own GPU as number 0."""
    if workers.device == "gpu":
        from raymx.cluster.connection import Connection

        if Connection.would_be_private():
            cuda.require_build()  # On a cluster only the workers need it, and they check for themselves.
    return Device(mx.gpu(0) if workers.device == "gpu" else mx.cpu(), workers.group2ctx and dict(workers.group2ctx))


def make_job(
    program: Program,
    workers: Workers,
    store: Store,
    seed: int,
    training: tuple[OptimizerSpec, Meter, FitRequest] | None,
) -> Job:
    """Without `training`, the job only evaluates."""
    untrained = (0.0,) * len(program.layout.tensors)
    optimizer_spec, meter, request = training or (
        OptimizerSpec(None, None, "tensors", True, untrained, untrained, 0),
        None,
        None,
    )
    if training is None:
        fixed = Layout([dataclasses.replace(tensor, kind="fixed") for tensor in program.layout.tensors])
        program = dataclasses.replace(program, layout=fixed)
    clip, monitor = (request.clip_global_norm, request.monitor_options) if request else (None, None)
    server = ServerJob(program.layout, optimizer_spec, store.compression, clip is not None)
    worker = WorkerJob(
        program, device_of(workers), optimizer_spec.sharding, store.compression, store.mode == "async", meter, monitor
    )
    return Job(server, worker, seed, clip, lambda work, row_ranges: Split.whole())


def check_trainable(program: Program) -> None:
    if not any(tensor.kind in ("dense", "sparse") and not tensor.is_frozen for tensor in program.layout.tensors):
        raise InputError("the network has no parameter to train: every one is fixed")


def check_fit(program: Program, feed: Feed, eval_feed: Feed | None, request: FitRequest, workers: Workers) -> None:
    check_trainable(program)
    if program.is_gluon and (request.monitor or workers.group2ctx):
        raise InputError("monitor and group2ctx work on a Symbol's executor. For a Block, use its hooks and contexts.")
    if (
        isinstance(feed, Stream)
        and feed.once_only
        and request.epoch_size is None
        and request.num_epoch > request.begin_epoch + 1
    ):
        raise InputError(
            "a generator can be read only once, so it cannot fill several epochs. Pass epoch_size to make an epoch "
            "that many of its batches, or pass a list or another iterable that starts again."
        )
    if request.batchify_fn and not any(isinstance(each, RowFeed) and each.batchifies for each in (feed, eval_feed)):
        raise InputError("batchify_fn is for a Dataset. Arrays need none, and a DataLoader takes its own.")
    task = program.targets[0].task
    classes = feed.schema.classes or ()
    is_signed = isinstance(program.loss, _LOSSES.LogisticLoss | _LOSSES.HingeLoss | _LOSSES.SquaredHingeLoss)
    if classes and (task == "regression" or is_signed or (task == "binary" and len(classes) > 2)):
        raise InputError(
            f"the labels are text, {listing(classes)}, which become classes 0, 1 and so on, but this loss does not "
            "take those. Use a softmax loss, or encode the labels as numbers."
        )


def check_figure(name: str | None, known: list[str], what: str) -> None:
    if name is not None and name not in known:
        hint = " Figures that start with val- need eval_data." * name.startswith("val-")
        raise InputError(f"{what} names {name!r}, which this run does not measure. {suggest(name, known)}{hint}")


def describe(program: Program, feed: Feed, schedule: Schedule, request: FitRequest, seed: int) -> dict[str, Any]:
    """The settings that a resume compares."""
    rows = feed.rows if isinstance(feed, RowFeed) else None
    return {
        "network": program.fingerprint(),
        "optimizer": type(schedule.optimizer).__name__.lower(),
        "optimizer_params": schedule.settings,
        "batch_size": int(feed.sample().batch_size) if isinstance(feed, RowFeed) or feed.has_fixed_batch_size else None,
        "rows": rows,
        "classes": list(feed.schema.classes or ()),
        "features": list(feed.schema.features or ()),
        "seed": seed,
        "shuffle": bool(request.shuffle) if rows else None,
        "epoch_size": request.epoch_size and int(request.epoch_size),
        "num_epoch": int(request.num_epoch),
        "clip_global_norm": request.clip_global_norm and float(request.clip_global_norm),
        "normalize_by": schedule.normalize_by,
        "sync_batch_norm": bool(program.synchronised_ops),
        "data": identity.describe(feed) | {"label column": feed.schema.label or "", "fill": str(feed.schema.fill)},
        "earlier_fits": [],
    }


def contents_of(model: Model, program: Program, schema: Schema) -> Contents:
    tensors = program.layout.tensors
    symbol = model.symbol if program.keeps_state else program.symbol
    with program.mode.active():
        texts = {f"{PREFIX}-symbol.json": symbol.tojson(remove_amp_cast=False)} if symbol is not None else {}
    if schema != Schema():
        texts[f"{PREFIX}-schema.json"] = schema.to_json()
    return Contents(
        tensors,
        model._saved_names(symbol, [(each.saved_as, each.name) for each in tensors]),
        texts,
        program.mode.shapes,
    )
