"""The settings of a Trainer. They are frozen, and checked when built."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from raymx.errors import InputError, suggest

MOST_SLICES = 1 << 20
MOST_SERVERS = 1 << 12
STORE_MODES = {
    "local": "sync",
    "device": "sync",
    "dist": "sync",
    "dist_sync": "sync",
    "dist_device_sync": "sync",
    "dist_sync_device": "sync",
    "dist_async": "async",
}


def python_number(value: Any) -> Any:
    """A NumPy scalar as Python's own, which JSON and the wire take. It looks into tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)(map(python_number, value))
    if type(value) is dict:
        return {key: python_number(each) for key, each in value.items()}
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else value


def use_python_numbers(settings: Any, *skipped: str) -> None:
    """`python_number` for the fields of a frozen dataclass."""
    for name, value in list(vars(settings).items()):
        if name not in skipped:
            object.__setattr__(settings, name, python_number(value))


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) > most:
        raise InputError(f"{name} may be {most:,} at most, not {int(value):,}")


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {name} {value!r}. {suggest(value, choices)}")


def check_ports(ports: Any) -> None:
    pair = isinstance(ports, tuple | list) and len(ports) == 2 and all(isinstance(port, int) for port in ports)
    if not pair or not 1 <= ports[0] <= ports[1] <= 65535:
        raise InputError(f"ports must be (first, last) within 1 to 65535, not {ports!r}")


@dataclass(frozen=True)
class Workers:
    """How many workers to run, on what, and how long to wait for them.

    Args:
        count: `4` waits for four, and goes on with fewer after a failure. `(2, 8)` starts at two, grows to eight, and
            pauses below two. None is one for each device.
        device: `"cpu"` or `"gpu"`.
        cpus: Each worker's CPUs, and its threads unless you have set `OMP_NUM_THREADS`.
        resources: Further Ray resources that each needs.
        slices: Into how many parts each batch is cut, up to 2^20. By default one for each worker.
        work_load_list: A weight for each worker's share of a batch, or `"auto"` to follow their speed.
        timeout_s: The silence after which a worker or server counts as dead.
        step_timeout_s: The same for one that is alive but stuck in a step.
        start_timeout_s: The longest wait for workers.
        group2ctx: As in `Symbol.bind`, on each worker.
    """

    count: int | tuple[int, int] | None
    _: KW_ONLY
    device: str = "cpu"
    cpus: float = 1
    resources: Mapping[str, float] | None = None
    slices: int | None = None
    work_load_list: Sequence[float] | str | None = None
    timeout_s: float = 10
    step_timeout_s: float | None = None
    start_timeout_s: float = 600
    group2ctx: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        use_python_numbers(self)
        self._check_count()
        check_choice("device", self.device, ["cpu", "gpu"])
        if self.cpus != 0:
            check_positive("cpus", self.cpus)
        for name in ("resources", "group2ctx"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise InputError(f"{name} must be a dict, not {getattr(self, name)!r}")
        for name, amount in (self.resources or {}).items():
            check_positive(f"resources[{name!r}]", amount)
        if self.slices is not None:
            check_count("slices", self.slices, most=MOST_SLICES)
        check_positive("timeout_s", self.timeout_s)
        check_positive("start_timeout_s", self.start_timeout_s)
        if self.step_timeout_s is not None:
            check_positive("step_timeout_s", self.step_timeout_s)
        self._check_loads()

    def _check_count(self) -> None:
        if isinstance(self.count, tuple | list):
            if len(self.count) != 2:
                raise InputError(f"a range of workers is (min, max), not {self.count!r}")
            check_count("the minimum of workers", self.count[0], most=MOST_SLICES)
            check_count("the maximum of workers", self.count[1], self.count[0])
            object.__setattr__(self, "count", (int(self.count[0]), int(self.count[1])))
        elif self.count is not None:
            check_count("workers", self.count, most=MOST_SLICES)
            object.__setattr__(self, "count", int(self.count))

    def _check_loads(self) -> None:
        loads = self.work_load_list
        if loads is None or isinstance(loads, str):
            if loads is not None:
                check_choice("work_load_list", loads, ["auto"])
            return
        if not hasattr(loads, "__len__"):
            raise InputError(f'work_load_list must be a list of weights or "auto", not {loads!r}')
        if len(loads) != self.most:
            raise InputError(
                f"work_load_list has {len(loads)} weights, but workers is {self.count}. "
                'Give one weight for each worker, or "auto".'
            )
        for load in loads:
            check_positive("each weight of work_load_list", load)
        object.__setattr__(self, "work_load_list", tuple(map(float, loads)))

    @property
    def least(self) -> int:
        """The workers that training waits for before its first step."""
        return self.count[0] if isinstance(self.count, tuple) else self.count or 1

    @property
    def most(self) -> int | None:
        return self.count[1] if isinstance(self.count, tuple) else self.count

    @property
    def demand(self) -> dict[str, float]:
        """The Ray resources of one worker."""
        wanted = {"CPU": self.cpus, "GPU": float(self.device == "gpu"), **(self.resources or {})}
        return {name: amount for name, amount in wanted.items() if amount}


def with_count(workers: Workers, count: int | tuple[int, int] | None) -> Workers:
    """A list of loads stays only if it still has one for each worker."""
    keeps_loads = workers.work_load_list == "auto" or workers.most == Workers(count).most
    return replace(workers, count=count, work_load_list=workers.work_load_list if keeps_loads else None)


def two_bit_threshold(compression: Any) -> float | None:
    """Check a `compression` setting, and give its threshold if it is MXNet's two-bit scheme."""
    if compression is None or compression in ("fp16", {"type": "fp16"}):
        return None
    if not isinstance(compression, Mapping) or compression.get("type") != "2bit":
        raise InputError(f'compression must be "fp16" or {{"type": "2bit", "threshold": 0.5}}, not {compression!r}')
    for key in compression:
        check_choice("compression option", key, ["type", "threshold"])
    check_positive("the compression threshold", compression.get("threshold", 0.5))
    return float(compression.get("threshold", 0.5))


@dataclass(frozen=True)
class Store:
    """The parameter servers, and their links.

    Args:
        mode: With `"async"`, each worker takes whole batches, and their gradients are applied as they arrive.
        servers: How many, up to 4,096. By default one on each node that has workers.
        compression: `"fp16"` sends gradients and weights in half precision. Or MXNet's `{"type": "2bit", "threshold":
            0.5}`.
        ports: `(first, last)`, the TCP ports to listen on. By default any.
        replicas: With 2, every update is made on two servers, so a server's failure repeats no step.
        encrypt: Use TLS between nodes.
    """

    mode: str = "sync"
    _: KW_ONLY
    servers: int | None = None
    compression: str | Mapping[str, Any] | None = None
    ports: tuple[int, int] | None = None
    replicas: int = 1
    encrypt: bool = True

    def __post_init__(self) -> None:
        use_python_numbers(self)
        check_choice("mode", self.mode, ["sync", "async"])
        if self.servers is not None:
            check_count("servers", self.servers, most=MOST_SERVERS)
        check_count("replicas", self.replicas, most=2)
        if self.servers is not None and self.servers < self.replicas:
            raise InputError(
                f"replicas={self.replicas} needs as many servers, not {self.servers}. Raise servers, or leave it out."
            )
        two_bit_threshold(self.compression)
        if self.ports is not None:
            check_ports(self.ports)


@dataclass(frozen=True)
class Checkpoints:
    """Where checkpoints go, when they are written, and which stay.

    One is always written after each epoch, at a stop, and at Ctrl-C, SIGTERM or SIGHUP.

    Args:
        path: A folder or an fsspec URI. Only the driver needs to reach it. `s3://` needs the `s3` extra.
        every_steps: Also write one after every so many steps.
        every_s: Or seconds. `"auto"` is 30 s, or more if writing would take over 2% of the time.
        keep: How many of the newest stay. With an iterator, so does the one from the current epoch's start.
        best: A figure such as `"val-accuracy"`. The epoch with its best value stays too.
        resume: `False` starts over, and moves the earlier run into `earlier-1/`.
        allow_changes: Resume although the code, the arguments or the data differ.
        mode: Whether `best` is the `"min"` or the `"max"`. By default its metric or its name says.
        storage_options: Passed to fsspec.
        timeout_s: The longest wait for storage that makes no progress.
    """

    path: str | os.PathLike[str] = field(repr=False)  # A URI may hold a password.
    _: KW_ONLY
    every_steps: int | None = None
    every_s: float | str | None = "auto"
    keep: int = 3
    best: str | None = None
    resume: bool = True
    allow_changes: bool = False
    mode: str = "auto"
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    timeout_s: float = 600

    def __post_init__(self) -> None:
        use_python_numbers(self, "storage_options")
        check_positive("timeout_s", self.timeout_s)
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise InputError(f"a checkpoint path must be a folder or a URI, not {self.path!r}")
        if self.every_steps is not None:
            check_count("every_steps", self.every_steps)
        if self.every_s not in (None, "auto"):
            check_positive("every_s", self.every_s)
        check_count("keep", self.keep)
        check_choice("mode", self.mode, ["auto", "min", "max"])
        if self.best is not None and not str(self.best).startswith(("train-", "val-")):
            raise InputError(f'best must name a figure of the history, such as "val-accuracy", not {self.best!r}')


def callback_list(name: str, given: Any) -> list[Callable[..., Any]]:
    listed = [] if given is None else list(given) if isinstance(given, Iterable) and not callable(given) else [given]
    for each in listed:
        if not callable(each):
            raise InputError(f"{name} takes a function or a list of functions, not {each!r}")
    return listed
