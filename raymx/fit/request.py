"""The arguments of `fit` that steer the loop, checked when built."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import mxnet as mx

from raymx.errors import InputError
from raymx.settings import check_count, check_positive


def functions(name: str, given: Any) -> list[Callable[..., Any]]:
    listed = [] if given is None else list(given) if isinstance(given, Iterable) and not callable(given) else [given]
    for each in listed:
        if not callable(each):
            raise InputError(f"{name} takes a function or a list of functions, not {each!r}")
    return listed


@dataclass(frozen=True, kw_only=True)
class Request:
    num_epoch: int
    begin_epoch: int
    epoch_size: int | None
    shuffle: bool
    clip_global_norm: float | None
    monitor: Any
    batch_end_callbacks: list[Callable[..., Any]]
    epoch_end_callbacks: list[Callable[..., Any]]
    callbacks: list[Callable[..., Any]]

    def __post_init__(self) -> None:
        check_count("begin_epoch", self.begin_epoch, 0)
        check_count("num_epoch", self.num_epoch, 0)
        if self.num_epoch < self.begin_epoch:
            raise InputError(
                f"num_epoch={self.num_epoch} is the epoch to end at, so it cannot be before "
                f"begin_epoch={self.begin_epoch}"
            )
        if self.epoch_size is not None:
            check_count("epoch_size", self.epoch_size)
            object.__setattr__(self, "epoch_size", int(self.epoch_size))
        object.__setattr__(self, "num_epoch", int(self.num_epoch))  # A NumPy integer is no JSON.
        if self.clip_global_norm is not None:
            check_positive("clip_global_norm", self.clip_global_norm)
        if self.monitor is not None and not isinstance(self.monitor, mx.monitor.Monitor):
            raise InputError(f"monitor must be an mx.monitor.Monitor, not {self.monitor!r}")

    @property
    def monitor_options(self) -> dict[str, Any] | None:
        monitor = self.monitor
        return monitor and {
            "stat_func": monitor.stat_func,
            "pattern": monitor.re_prog.pattern,
            "sort": monitor.sort,
            "monitor_all": monitor.monitor_all,
        }
