"""Making a process ready to compute on a GPU."""

import os
import re
import socket
from importlib import metadata

import mxnet as mx

from raymx.errors import InputError
from raymx.mxnet_private import gpus


def missing_build() -> str | None:
    """What is wrong and how to mend it, or None if this MXNet can use a GPU."""
    if mx.runtime.Features().is_enabled("CUDA"):
        return None
    for distribution in metadata.distributions():
        if re.fullmatch(r"mxnet[-_]cu\d+", name := distribution.metadata["Name"] or ""):
            return (
                f"{name} is installed, but the CPU build has overwritten its files, as installing mxnet or raymx "
                f"does. Run pip install --force-reinstall --no-deps {name}=={distribution.version}"
            )
    return (
        "its MXNet is for CPUs only. After installing raymx, run pip install --force-reinstall --no-deps "
        "mxnet-cu117==1.9.1 (or mxnet-cu112, to match your CUDA)"
    )


def require_build() -> None:
    if problem := missing_build():
        raise InputError(f'device="gpu" needs a CUDA build of MXNet on {socket.gethostname()}: {problem}.')


def prepare() -> None:
    """For a member. A user who has turned MXNet's own determinism off gets cuDNN's faster dropout too."""
    require_build()
    if os.environ.get("MXNET_ENFORCE_DETERMINISM") == "1":
        gpus.keep_dropout_from_cudnn()
