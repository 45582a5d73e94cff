"""raymx predict"""

import argparse
import csv
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from raymx.checkpoint.archive import newest
from raymx.checkpoint.folder import Folder
from raymx.checkpoint.format import PREFIX
from raymx.cli.reading import read
from raymx.data.source import Schema
from raymx.errors import InputError
from raymx.model import Model


def run(options: argparse.Namespace) -> None:
    if os.path.exists(options.out) and os.path.exists(options.data) and os.path.samefile(options.out, options.data):
        raise InputError(f"--out {options.out} would overwrite the data. Choose another file.")
    model = _newest_model(Folder(options.run))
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


def _newest_model(folder: Folder) -> Model:
    if not (found := newest(folder, lambda text: print(f"raymx: warning: {text}", file=sys.stderr))):
        raise InputError(f"{folder.shown} has no checkpoint. Give the --out of raymx train.")
    with tempfile.TemporaryDirectory(prefix="raymx-") as copy:
        for file in found.manifest["files"]:
            if file.startswith(PREFIX) and os.path.basename(file) == file:
                Path(copy, file).write_bytes(folder.read(found.name, file))
        if not Path(copy, f"{PREFIX}-symbol.json").exists():
            raise InputError(
                f"{folder.shown} is the run of a Block that has no symbol. Predict with that Block, in Python."
            )
        return Model.load(Path(copy, PREFIX))
