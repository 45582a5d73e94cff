"""raymx train"""

import argparse

import mxnet as mx

from raymx.cli.reading import read
from raymx.data.source import Schema
from raymx.errors import InputError
from raymx.model import Model, load_symbol, saved_epochs
from raymx.report.page import write_report
from raymx.settings import Checkpoints, Store
from raymx.trainer import Trainer


def run(options: argparse.Namespace) -> None:
    prefix = options.model.removesuffix("-symbol.json")
    if prefix == options.model and not options.model.endswith(".json"):
        raise InputError(f"MODEL must be a -symbol.json file, as Symbol.save writes, not {options.model}")
    symbol = load_symbol(options.model)
    initializer = mx.init.Xavier()
    trainer = Trainer(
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
