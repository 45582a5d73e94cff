"""Opens the pickled Models of earlier releases, which name modules and classes that have since changed."""

import sys
from collections.abc import Callable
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


State = dict[str, Any]


def _upgrading(kind: type, upgrade: Callable[[State], State]) -> type:
    """A class whose instances become those of `kind` as they are unpickled."""

    def set_state(self: Any, state: State) -> None:
        object.__setattr__(self, "__class__", kind)
        getattr(self, "__setstate__", vars(self).update)(upgrade(state))

    return type(kind.__name__, (kind,), {"__setstate__": set_state})


def _restore_classes(module: ModuleType) -> None:
    """Every such pickle names an old module before it names these classes."""
    from raymx import shipping
    from raymx.mxnet_private.numpy_mode import NumpyMode
    from raymx.network import net

    def with_new_fields(state: State) -> State:
        return {"mode": NumpyMode(), "_training": None} | state

    def with_default_batch_norm(state: State) -> State:
        """It was False where nothing was said."""
        return state | {"sync_batch_norm": state.get("sync_batch_norm") or None}

    vars(shipping)["Parcel"] = shipping.Pickled
    for home in (net, module):
        vars(home)["Options"] = _upgrading(net.ModelOptions, with_default_batch_norm)
    for name in vars(module).keys() & {"BlockNet", "SymbolNet"}:
        setattr(module, name, _upgrading(getattr(module, name), with_new_fields))


class _StoredNames(MetaPathFinder, Loader):
    """An import hook that makes each old module from the modules that have its contents now."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        for home in map(import_module, _HOMES[module.__name__]):
            vars(module).update({name: each for name, each in vars(home).items() if not name.startswith("__")})
        _restore_classes(module)


sys.meta_path.append(_StoredNames())
