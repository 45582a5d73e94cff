"""Readers for files of training data. Each gives a source that `fit`, `score` and `predict` take."""

from raymx.data.delimited import read_csv
from raymx.data.idx import read_idx
from raymx.data.libsvm import read_libsvm
from raymx.data.recordio import read_recordio

__all__ = ["read_csv", "read_idx", "read_libsvm", "read_recordio"]
