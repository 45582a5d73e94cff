"""raymx export"""

import argparse
import os

import numpy as np

from raymx.cli.reading import load_best_or_newest
from raymx.errors import InputError
from raymx.model import Model, is_run_folder


def run(options: argparse.Namespace) -> None:
    source = options.source.removesuffix("-symbol.json")
    if os.path.realpath(source) == os.path.realpath(options.out) and not is_run_folder(source):
        raise InputError(f"--out {options.out} would overwrite the saved model. Choose another prefix.")
    model = load_best_or_newest(source) if is_run_folder(source) else Model.load(source)
    generator = np.random.default_rng(0)
    example = [generator.random((2, *shape), np.float32) for shape in options.shape]
    model.export(options.out, example[0] if len(example) == 1 else example or None)
    print(options.out if options.out.lower().endswith(".onnx") else f"{options.out}-symbol.json")
