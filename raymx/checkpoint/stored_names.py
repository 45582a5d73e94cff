"""The modules that the pickled Models of earlier releases name, and where their contents are now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOMES = {
    "raymx.engine": [],
    "raymx.engine.block_net": ["raymx.network.block.net"],
    "raymx.engine.net": ["raymx.network.net"],
    "raymx.engine.probe": ["raymx.network.program"],
    "raymx.engine.symbol_net": ["raymx.network.symbol.net"],
    "raymx.mxnet_private.internals": ["raymx.mxnet_private.gluon_parameters", "raymx.mxnet_private.pickling"],
    "raymx.network.block_net": ["raymx.network.block.net"],
    "raymx.network.probe": ["raymx.network.program"],
    "raymx.network.symbol_net": ["raymx.network.symbol.net"],
}


class _StoredNames(MetaPathFinder, Loader):
    """An import hook that makes each old module from the modules that have its contents now."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        for home in map(import_module, _HOMES[module.__name__]):
            vars(module).update({name: each for name, each in vars(home).items() if not name.startswith("__")})


sys.meta_path.append(_StoredNames())
