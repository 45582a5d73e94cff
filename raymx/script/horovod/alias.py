"""Makes `import horovod.mxnet` and `import mpi4py` give raymx's own, in this process and in those that it starts."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from raymx.errors import InputError
from raymx.kvstore.client import Client
from raymx.mxnet_private import learners
from raymx.script import horovod
from raymx.script.horovod import mpi, training, world

VERSION = "0.28.1"  # Of the interface.
_IMPORTABLE = os.path.join(os.path.dirname(__file__), "importable")


class HorovodInternalError(RuntimeError):
    """Elastic scripts catch it. raymx never raises it, since it starts the ranks again instead."""


class HostsUpdatedInterrupt(RuntimeError):
    """Elastic scripts catch it. raymx never raises it."""


def install(client: Client) -> None:
    world.begin(client)
    learners.around_updates(training.around_update)
    sys.path.insert(0, _IMPORTABLE)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_IMPORTABLE, os.environ.get("PYTHONPATH")]))
    add_horovod()


def add_mpi4py() -> None:
    _add_module("mpi4py", {"__version__": "3.1.4", "rc": mpi.rc, "MPI": mpi})
    sys.modules["mpi4py.MPI"] = mpi


def add_horovod() -> None:
    public = {name: each for name, each in vars(horovod).items() if name[0] != "_" and not isinstance(each, ModuleType)}
    compressors = {name: getattr(training, name) for name in ("Compressor", "NoneCompressor", "FP16Compressor")}
    _add_module("horovod", {"__version__": VERSION, "run": _run})
    _add_module("horovod.mxnet", public)
    _add_module("horovod.mxnet.mpi_ops", public)
    _add_module("horovod.mxnet.functions", public)
    _add_module("horovod.mxnet.compression", compressors | {"Compression": horovod.Compression})
    _add_common(public)
    _add_runner()
    # Pickles and snapshots name a class by its module.
    for module, members in (("horovod.mxnet", public), ("horovod.mxnet.compression", compressors)):
        for each in members.values():
            if isinstance(each, type):
                each.__module__ = module


def _add_common(public: dict[str, Any]) -> None:
    def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
        return ext_base_name == "mxnet"

    def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
        return extension_available(ext_base_name) and horovod.cuda_built()

    def taking_verbose(query: Callable[[], Any]) -> Callable[..., Any]:
        return lambda verbose=False: query()

    queries = {name: taking_verbose(each) for name, each in public.items() if name.endswith("_built")}
    queries |= {"extension_available": extension_available, "gpu_available": gpu_available}
    sets = ("ProcessSet", "add_process_set", "global_process_set", "remove_process_set")
    errors = (HorovodInternalError, HostsUpdatedInterrupt)
    _add_module("horovod.common", {})
    _add_module("horovod.common.util", queries)
    _add_module("horovod.common.process_sets", {name: public[name] for name in sets})
    _add_module("horovod.common.exceptions", {each.__name__: each for each in errors})


def _add_runner() -> None:
    _add_module("horovod.runner", {"run": _run})
    for package in ("util", "common", "common.util"):
        _add_module(f"horovod.runner.{package}", {})
    _add_module("horovod.runner.util.threads", {"in_thread": _in_thread})
    _add_module("horovod.runner.common.util.env", {"get_env_rank_and_size": _rank_and_size})


def _in_thread(
    target: Callable[..., Any], args: Sequence[Any] = (), name: str | None = None, daemon: bool = True
) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=name, daemon=daemon)
    thread.start()
    return thread


def _rank_and_size() -> tuple[int, int]:
    return int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])


def _add_module(name: str, members: dict[str, Any]) -> None:
    module: ModuleType = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    sys.modules[name] = module
    package, _, last = name.rpartition(".")
    if package:
        setattr(sys.modules[package], last, module)


def _run(*arguments: Any, **options: Any) -> None:
    raise InputError("raymx has started the ranks already. Call the function itself, in place of horovod.run.")
