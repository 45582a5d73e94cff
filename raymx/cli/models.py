"""raymx train, predict and export"""

import argparse
import csv
import os
import sys
import warnings
from typing import Any

import mxnet as mx
import numpy as np

import raymx
from raymx.checkpoint import models
from raymx.checkpoint.folder import Folder
from raymx.cli.reading import read
from raymx.data.source import Schema
from raymx.errors import InputError
from raymx.model import Model, is_run_folder, load_symbol, saved_epochs
from raymx.report.page import write_report
from raymx.settings import Checkpoints, Store


def run(options: argparse.Namespace) -> None:
    commands = {"train": _train, "predict": _predict, "export": _export}
    commands[options.command](options)


def _train(options: argparse.Namespace) -> None:
    prefix = options.model.removesuffix("-symbol.json")
    if prefix == options.model and not options.model.endswith(".json"):
        raise InputError(f"MODEL must be a -symbol.json file, as Symbol.save writes, not {options.model}")
    symbol = load_symbol(options.model)
    initializer = mx.init.Xavier()
    trainer = raymx.Trainer(
        Model.load(prefix) if saved_epochs(prefix) else Model(symbol, initializer=initializer),
        optimizer=options.optimizer,
        optimizer_params=None if options.lr is None else {"learning_rate": options.lr},
        workers=options.workers,
        kvstore=Store(ports=options.ports, encrypt=options.encrypt),
        checkpoint=Checkpoints(options.out, allow_changes=options.allow_changes),
        seed=options.seed,
        local_mode=options.local,
    )
    rows = read(options.data, options)
    held_out = options.eval and read(options.eval, options, like=getattr(rows, "schema", Schema()))
    try:
        with trainer:
            trainer.fit(rows, num_epoch=options.num_epoch, batch_size=options.batch_size, eval_data=held_out)
    except (KeyboardInterrupt, SystemExit):
        if trainer.status().step:
            write_report(options.out)
        raise
    print(write_report(options.out))


def _predict(options: argparse.Namespace) -> None:
    if os.path.exists(options.out) and os.path.exists(options.data) and os.path.samefile(options.out, options.data):
        raise InputError(f"--out {options.out} would overwrite the data. Choose another file.")
    model = _load_best_or_newest(options.run)
    rows = read(options.data, options, like=model.schema or Schema(), labelled=False)
    outputs = model.predict(rows, batch_size=options.batch_size)
    columns = [
        column
        for each in (outputs if isinstance(outputs, list) else [outputs])
        for column in np.reshape(each, (len(each), -1)).T
    ]
    try:
        with open(options.out, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["prediction"] if len(columns) == 1 else [f"prediction_{at}" for at in range(len(columns))])
            writer.writerows(map(_cell, row) for row in zip(*columns))
    except OSError as error:
        raise InputError(f"cannot write {options.out}: {error.strerror}") from error


def _cell(value: Any) -> str:
    """A spreadsheet would run a label such as "=cmd()" as a formula; the apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else str(value)


def _export(options: argparse.Namespace) -> None:
    source = options.source.removesuffix("-symbol.json")
    if os.path.realpath(source) == os.path.realpath(options.out) and not is_run_folder(source):
        raise InputError(f"--out {options.out} would overwrite the saved model. Choose another prefix.")
    model = _load_best_or_newest(source) if is_run_folder(source) else Model.load(source)
    generator = np.random.default_rng(0)
    example = [generator.random((2, *shape), np.float32) for shape in options.shape]
    model.export(options.out, example[0] if len(example) == 1 else example or None)
    print(options.out if options.out.lower().endswith(".onnx") else f"{options.out}-symbol.json")


def _load_best_or_newest(run: str) -> Model:
    """A run's best checkpoint if it names one, else its newest."""
    folder = Folder(run)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *rest, **more: print(f"raymx: warning: {message}", file=sys.stderr)
        return Model._load_checkpoint(folder, "best" if models.ranked(folder) else None, {})
