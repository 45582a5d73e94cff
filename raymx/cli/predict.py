"""raymx predict"""

import argparse
import csv
import os
from typing import Any

import numpy as np

from raymx.cli.reading import load_best_or_newest, read
from raymx.data.source import Schema
from raymx.errors import InputError


def run(options: argparse.Namespace) -> None:
    if os.path.exists(options.out) and os.path.exists(options.data) and os.path.samefile(options.out, options.data):
        raise InputError(f"--out {options.out} would overwrite the data. Choose another file.")
    model = load_best_or_newest(options.run)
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
