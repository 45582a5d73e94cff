"""The arguments of `fit` checked when built."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mxnet as mx

from raymx.errors import InputError
from raymx.settings import check_count, check_positive, use_python_numbers


def offered(callback: Any, name: str) -> Any:
    """A callback's optional member, such as `begin`, or None. A Mock has every name, and so means none of them."""
    has_any_name = hasattr(callback, "no_callback_has_this_name")
    return (
        None if has_any_name and inspect.getattr_static(callback, name, None) is None else getattr(callback, name, None)
    )


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The arguments of one call of `fit`."""

    train_data: Any
    y: Any
    batch_size: int
    layout: str
    batchify_fn: Callable[[list[Any]], Any] | None
    eval_data: Any
    eval_every: int
    eval_metric: Any
    validation_metric: Any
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
        use_python_numbers(self, "train_data", "y", "eval_data")
        check_count("begin_epoch", self.begin_epoch, 0)
        check_count("num_epoch", self.num_epoch, 0)
        if self.num_epoch < self.begin_epoch:
            raise InputError(
                f"num_epoch={self.num_epoch} is the epoch to end at, so it cannot be before "
                f"begin_epoch={self.begin_epoch}"
            )
        if self.epoch_size is not None:
            check_count("epoch_size", self.epoch_size)
        check_count("eval_every", self.eval_every)
        if self.batchify_fn is not None and not callable(self.batchify_fn):
            raise InputError(f"batchify_fn must be a function of a list of rows, not {self.batchify_fn!r}")
        if self.eval_data is self.train_data and self.epoch_size and hasattr(self.train_data, "reset"):
            raise InputError("with epoch_size, validation would reset the training iterator. Give eval_data its own.")
        if (
            self.eval_data is self.train_data
            and isinstance(self.train_data, Iterator)
            and not hasattr(self.train_data, "reset")
        ):
            raise InputError("a generator can be read only once, so it cannot be eval_data too. Pass a list.")
        if self.clip_global_norm is not None:
            check_positive("clip_global_norm", self.clip_global_norm)
        if self.monitor is not None and not isinstance(self.monitor, mx.monitor.Monitor):
            raise InputError(f"monitor must be an mx.monitor.Monitor, not {self.monitor!r}")

    @property
    def has_callbacks(self) -> bool:
        return bool(self.callbacks or self.batch_end_callbacks or self.epoch_end_callbacks)

    @property
    def monitor_options(self) -> dict[str, Any] | None:
        monitor = self.monitor
        return monitor and {
            "stat_func": monitor.stat_func,
            "pattern": monitor.re_prog.pattern,
            "sort": monitor.sort,
            "monitor_all": monitor.monitor_all,
        }
