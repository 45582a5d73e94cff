"""What callbacks change on the driver, besides weights: attributes, the Parameters' settings and the optimizer's.

Workers and servers train on copies, so a run looks for changes after its callbacks, and then hands out new copies.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from raymx.checkpoint.format import array_from_json
from raymx.errors import CheckpointError
from raymx.model import Model
from raymx.network.attributes import Absent, save_values
from raymx.optim.schedule import Schedule
from raymx.state import nesting

_PARAMETER_SETTINGS = ("grad_req", "lr_mult", "wd_mult")
_LAYERS = "layers"
_OPTIMIZER = "optimizer."
_PARAMETER = "parameter "


class Settings:
    """All but the weights, as values by name: "optimizer.wd", "parameter 3.grad_req", "layer 0.temperature"."""

    def __init__(self, model: Model, schedule: Schedule, ignored: Collection[str]) -> None:
        """`ignored` are attributes that passes write for others to see, and never read."""
        self.attributes = model._net.attributes()
        self.parameters = model._net.gluon_parameters()
        self._schedule = schedule
        self._ignored = ignored
        self._saved = save_values(self._read())

    def _read(self) -> dict[str, Any]:
        values = {name: value for name, value in self.attributes.read().items() if name not in self._ignored}
        values[_LAYERS] = self.attributes.present_layers()
        for place, parameter in enumerate(self.parameters):
            values |= {f"{_PARAMETER}{place}.{name}": getattr(parameter, name) for name in _PARAMETER_SETTINGS}
        return values | {_OPTIMIZER + name: value for name, value in self._schedule.changeable_settings().items()}

    def numbers(self, but: Collection[str]) -> dict[str, Any]:
        """The network's and the loss's, such as a margin. A checkpoint knows its run by them."""
        values = {name: each for name, each in self._read().items() if name not in but and not is_of_optimizer(name)}
        return {name: each for name, each in values.items() if type(each) in (int, float) and math.isfinite(each)}

    def take_changes(self) -> set[str]:
        """The names of those that differ from what they were at the last call."""
        before = self._saved
        self._saved = save_values(self._read())
        return self._saved.differences(before)

    def take_state(self, state: bytes) -> set[str]:
        """Gives the user's Block the Python state that a pass has left. Returns its names."""
        names = self.attributes.take(state)
        values = self.attributes.read()
        taken = save_values({name: values.get(name, Absent) for name in names})
        self._saved.values.update(taken.values)
        self._saved.shared.update(taken.shared)
        return names

    def save(self, names: Collection[str]) -> dict[str, Any]:
        """For a checkpoint, which holds no pickle. Of code and other objects it has just the class."""
        values = self._read()
        saved = {}
        for name in sorted(names & values.keys()):
            form, leaves = nesting.flatten(values[name])
            saved[name] = {"form": form, "arrays": leaves, "class": _class_of(values[name])}
        return saved

    def restore(self, saved: Mapping[str, Any], path: str) -> None:
        values = self._read()
        for name, each in saved.items():
            present = values.get(name)
            if not nesting.is_plain(each["form"]) and each["class"] != _class_of(present):
                raise CheckpointError(
                    f"cannot resume from {path}: the run had set {name!r} to a {each['class']}, which a checkpoint "
                    f"cannot hold, and it is now a {_class_of(present)}. Set it to one before calling fit."
                )
            self._write(name, nesting.rebuild(each["form"], list(map(array_from_json, each["arrays"])), present))

    def _write(self, name: str, value: Any) -> None:
        if name.startswith(_OPTIMIZER):
            self._schedule.change_setting(name.removeprefix(_OPTIMIZER), value)
        elif name.startswith(_PARAMETER):
            place, setting = name.removeprefix(_PARAMETER).split(".")
            setattr(self.parameters[int(place)], setting, value)
        elif name != _LAYERS:
            self.attributes.write({name: value})


def _class_of(value: Any) -> str:
    if isinstance(value, list) and value and all(map(callable, value)):
        return f"list of {', '.join(map(_class_of, value))}"
    return getattr(value, "__qualname__", type(value).__qualname__)


def is_of_optimizer(name: str) -> bool:
    return name.startswith(_OPTIMIZER)


def optimizer_settings_among(names: Collection[str]) -> list[str]:
    return [name.removeprefix(_OPTIMIZER) for name in names if is_of_optimizer(name)]
