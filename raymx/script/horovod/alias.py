"""Makes `import horovod.mxnet` give raymx's own in this process."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from raymx.errors import InputError
from raymx.kvstore.client import Client
from raymx.mxnet_private import learners
from raymx.script import horovod
from raymx.script.horovod import training, world

VERSION = "0.28.1"  # Of the interface.


def install(client: Client) -> None:
    world.begin(client)
    learners.around_updates(training.around_update)
    public = {name: getattr(horovod, name) for name in horovod.__all__}
    compressors = {name: getattr(training, name) for name in ("Compressor", "NoneCompressor", "FP16Compressor")}
    _add_module("horovod", {"__version__": VERSION, "run": _run})
    _add_module("horovod.mxnet", public)
    _add_module("horovod.mxnet.mpi_ops", public)
    _add_module("horovod.mxnet.functions", public)
    _add_module("horovod.mxnet.compression", compressors | {"Compression": horovod.Compression})
    # Pickles and snapshots name a class by its module.
    for module, members in (("horovod.mxnet", public), ("horovod.mxnet.compression", compressors)):
        for each in members.values():
            if isinstance(each, type):
                each.__module__ = module


def _add_module(name: str, members: dict[str, Any]) -> None:
    module: ModuleType = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    sys.modules[name] = module
    package, _, last = name.rpartition(".")
    if package:
        setattr(sys.modules[package], last, module)


def _run(*arguments: Any, **options: Any) -> None:
    raise InputError("raymx has started the ranks already. Call the function itself, in place of horovod.run.")
