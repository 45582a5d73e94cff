"""Telling what kind of data a file holds, and reading it."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from raymx import data
from raymx.data.cells import read_grid
from raymx.data.delimited import table_of
from raymx.data.files import opened
from raymx.data.source import Schema
from raymx.errors import InputError

_LIBSVM_ROW = re.compile(
    rb"^(\xef\xbb\xbf)?[-+\d.e]+([ \t]+(\d+|qid):[-+\d.e]+)+[ \t]*(#.*)?\r?$", re.MULTILINE | re.IGNORECASE
)


def read(path: str, options: argparse.Namespace, *, like: Schema | None = None, labelled: bool = True) -> Any:
    """A file that is read `like` the training file has its features picked by name."""
    with opened(path) as file:
        head = file.read(1 << 16)
    label = getattr(options, "label", None)
    if head.startswith(b"\x0a\x23\xd7\xce"):
        return data.read_recordio(path)
    if head[:2] == b"\0\0" and head[2:3] >= b"\x08" and head[2:3] <= b"\x0e":
        return data.read_idx(path, _labels_beside(path, None if like else label) if labelled else None)
    if _LIBSVM_ROW.search(head) or re.search(r"\.(lib)?svm(\.gz)?$", path):
        return data.read_libsvm(path)
    with _in_terms_of_flags():
        grid = read_grid(path, options.header)
        features: Any = getattr(options, "features", None)
        if like and like.features and grid.names:
            features = like.features
            label = like.label
        elif like and not labelled and like.width and len(grid.cells.columns) > like.width:
            features = features or [at for at in grid.cells.columns if at != like.label_place][: like.width]
        fill = like.fill if like and options.fill is None else options.fill
        return table_of(grid, (label or ...) if labelled else None, features, fill, options.decimal)


def _labels_beside(images: str, given: str | None) -> str:
    folder, name = os.path.split(images)
    guess = given or os.path.join(folder, name.replace("images", "labels").replace("idx3", "idx1"))
    if guess == images or not os.path.exists(guess):
        raise InputError(f"{images} holds images, but no file of labels is beside it. Name it with --label.")
    return guess


@contextlib.contextmanager
def _in_terms_of_flags() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        text = str(error).replace("header=True", "--header").replace("header=False", "--no-header")
        raise InputError(
            re.sub(r"\b(fill|features|decimal)=", r"--\1 ", text).replace("  ", " ").replace(" .", ".")
        ) from None
