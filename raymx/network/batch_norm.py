"""The CustomOp that stands in for a BatchNorm. Each of its passes adds up one vector over all parts of the batch."""

import contextlib
import itertools
import json
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import mxnet as mx
import numpy as np

from raymx.errors import InputError
from raymx.mxnet_private import arrays, pickling
from raymx.mxnet_private.library import IS_THREADED
from raymx.network.operators import setting

if TYPE_CHECKING:
    from raymx.network.channels import Channels

OP_TYPE = f"{pickling.OWN_CUSTOM_OPS}sync_batch_norm"
# Returns the sum of a float64 vector over all parts of the batch. It waits for them.
AddUp = Callable[[Literal["forward", "backward"], np.ndarray], np.ndarray]
_expected: dict[str, deque[AddUp | None]] = {}  # By token.
_expecting = threading.Lock()
_forward_passes = itertools.count()
# By the address of a running mean: who is told of each batch, while the running statistics stay as they are.
listeners: "weakref.WeakValueDictionary[int, StatisticsListener]" = weakref.WeakValueDictionary()


class Settings(NamedTuple):
    """The attributes of one BatchNorm layer."""

    axis: int
    eps: float
    momentum: float
    fix_gamma: bool
    has_relu: bool


def attributes_for(op: str, attrs: Mapping[str, Any], token: str) -> dict[str, str]:
    """Those of the CustomOp that replaces this operator. `token` is what `expect` knows it by."""
    if setting(attrs, "output_mean_var"):
        raise InputError("a BatchNorm with output_mean_var=True cannot be synchronised. Leave that option out.")
    _register()
    settings = Settings(
        axis=int(attrs.get("axis", 1)),
        eps=float(attrs.get("eps", 1e-3)),
        momentum=float(attrs.get("momentum", 0.9)),
        fix_gamma=bool(setting(attrs, "fix_gamma", True)),
        has_relu=op.endswith("WithReLU"),
    )
    return {"op_type": OP_TYPE, "settings": json.dumps(settings), "token": token}


def alone(way: str, vector: np.ndarray) -> np.ndarray:
    """The AddUp of a batch that has no other parts."""
    return vector


def expect(token: str, add_up: AddUp | None) -> None:
    """Call it before each forward pass is queued: MXNet's engine runs that later, on another thread.

    None is for a pass that uses the running statistics.
    """
    with _expecting:
        _expected.setdefault(token, deque()).append(add_up)


def _take_expected(token: str) -> AddUp | None:
    with _expecting:
        if token not in _expected:
            raise InputError("a synchronised BatchNorm cannot be computed twice, as MXNET_BACKWARD_DO_MIRROR would")
        add_up = _expected[token].popleft()
        if not _expected[token]:
            del _expected[token]
    return add_up


def _read(vector: Any) -> np.ndarray:
    return arrays.memory_of(vector).astype(np.float64)


def is_on_host(ctx: Any) -> bool:
    return ctx.device_type == "cpu"


def with_batch(running: np.ndarray, statistics: np.ndarray, momentum: float) -> np.ndarray:
    return momentum * running + (1 - momentum) * statistics


class StatisticsListener(Protocol):
    """Whoever takes a batch's statistics, in place of the layer's running ones."""

    def note_statistics(self, aux: Any, forward_pass: int, statistics: np.ndarray, momentum: float) -> None:
        """`aux` has the layer's running mean and variance, and `statistics` those of its batch."""


class _RunningStatistics:
    """One layer's running statistics, since its last forward pass.

    They move in the backward pass, as MXNet's do on a CPU.

    The threaded engine does not know that, and may run the backward passes of a layer that was used twice in either
    order. So each begins again from the first values, and applies all batches so far, the latest first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._first = np.zeros(0)
        self._written = np.zeros(0)
        self._batches: dict[int, np.ndarray] = {}  # Their mean and variance, by the number of their forward pass.

    def note_statistics(self, aux: Any, forward_pass: int, statistics: np.ndarray, momentum: float) -> None:
        with self._lock:
            current = np.array([_read(each) for each in aux])
            if not IS_THREADED or not np.array_equal(current, self._written):  # Or the script has set them.
                self._first = current
                self._batches = {}
            self._batches[forward_pass] = statistics
            values = self._first
            for number in sorted(self._batches, reverse=True):
                values = with_batch(values, self._batches[number], momentum)
            for running, value in zip(aux, values):
                arrays.write_values(running, value)
            if IS_THREADED:
                self._written = np.array([_read(each) for each in aux])


_running: dict[int, _RunningStatistics] = {}  # By the address of the running mean.


class _BatchNorm(mx.operator.CustomOp):
    """BatchNorm over all parts of a batch."""

    def __init__(self, settings: Settings, token: str, channels: "Channels") -> None:
        self._settings = settings
        self._token = token
        self._channels = channels
        # The rest is of the last forward pass.
        self._add_up: AddUp | None = None
        self._forward_pass = 0
        self._count = 0.0
        self._mean = np.zeros(0)
        self._variance = np.zeros(0)

    def _scale(self, gamma: Any) -> tuple[np.ndarray, np.ndarray]:
        """What the centred data are multiplied by: without gamma, and with it."""
        inverse = 1 / np.sqrt(self._variance + self._settings.eps)
        return inverse, inverse if self._settings.fix_gamma else inverse * self._channels.read(gamma)

    def forward(self, is_train: bool, req: Sequence[str], in_data: Any, out_data: Any, aux: Any) -> None:
        channels = self._channels
        self._add_up = _take_expected(self._token)
        self._forward_pass = next(_forward_passes)
        _running[arrays.address_of(aux[0])] = _RunningStatistics()
        with np.errstate(all="ignore"):  # The servers notice, and the step is skipped.
            data = channels.matrix(in_data[0])
            if self._add_up:
                total = self._add_up("forward", np.append(channels.moments(data), channels.count))
                self._count = total[-1]
                self._mean, mean_square = total[:-1].reshape(2, -1) / self._count
                self._variance = np.maximum(mean_square - self._mean**2, 0)
            else:
                self._mean, self._variance = map(channels.read, aux)
            factors = np.array([self._mean, self._scale(in_data[1])[1], channels.read(in_data[2])])
            channels.combine(out_data[0], req[0], data, data, factors, relu=self._settings.has_relu)

    def backward(self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any) -> None:
        channels = self._channels
        with np.errstate(all="ignore"):
            data = channels.matrix(in_data[0])
            gradient = channels.matrix(out_grad[0])
            if self._settings.has_relu:
                gradient = gradient * (channels.matrix(out_data[0]) > 0)
            inverse, scale = self._scale(in_data[1])
            own = channels.sums(gradient, data, self._mean)
            own[1] *= inverse
            of_beta, of_gamma = np.zeros_like(own)
            if self._add_up:  # Each row has moved the mean and the variance, and so every other row.
                of_beta, of_gamma = self._add_up("backward", own.ravel()).reshape(2, -1) / -self._count
                self._update_running_statistics(aux)
            factors = np.array([self._mean, scale * inverse * of_gamma, scale * of_beta, scale])
            channels.combine(in_grad[0], req[0], data, gradient, factors)
            channels.write(in_grad[1], np.zeros_like(own[1]) if self._settings.fix_gamma else own[1], req[1])
            channels.write(in_grad[2], own[0], req[2])

    def _update_running_statistics(self, aux: Any) -> None:
        """With the biased variance, as MXNet does on a CPU."""
        statistics = np.array([self._mean, self._variance])
        address = arrays.address_of(aux[0])
        listener = listeners.get(address) or _running[address]
        listener.note_statistics(aux, self._forward_pass, statistics, self._settings.momentum)


class _Prop(mx.operator.CustomOpProp):
    """Describes _BatchNorm to MXNet."""

    def __init__(self, settings: str, token: str, **attributes: str) -> None:
        super().__init__(need_top_grad=True)
        self._settings = Settings(*json.loads(settings))
        self._token = token

    def list_arguments(self) -> list[str]:
        return ["data", "gamma", "beta"]

    def list_auxiliary_states(self) -> list[str]:
        return ["moving_mean", "moving_var"]

    def infer_shape(self, in_shape: Any) -> tuple[list[Any], ...]:
        data = in_shape[0]
        vector = [data[self._settings.axis]] if data else []
        return [data, vector, vector], [data], [vector, vector]

    def infer_type(self, in_type: Any) -> tuple[list[Any], ...]:
        data = in_type[0]
        vector = np.float32 if data == np.float16 else data
        return [data, vector, vector], [data], [vector, vector]

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> list[Any]:
        return [*out_grad, *in_data[:2], *(out_data if self._settings.has_relu else ())]

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> _BatchNorm:
        from raymx.network.channels import Channels, HostChannels  # Only now, since Numba is slow to import.

        kind = HostChannels if is_on_host(ctx) else Channels
        dtype = arrays.dtype_of_code(in_dtypes[0])
        return _BatchNorm(self._settings, self._token, kind(in_shapes[0], dtype, self._settings.axis))


@cache
def _register() -> None:
    mx.operator.register(OP_TYPE)(_Prop)


class Participant(Protocol):
    """Whoever runs a part of the batch on this thread: one of a worker's slices, or a script's rank."""

    @property
    def ops(self) -> Collection[str]:
        """The operators that it synchronises."""

    def is_synchronising(self) -> bool:
        """If not, the layers stay as they are for now."""

    def note_several_devices(self) -> None:
        """A layer is left as it is, since this thread runs it on several devices."""

    def forward(self, layers: Sequence[str]) -> AbstractContextManager[list[AddUp]]:
        """For the time in which these layers are queued. It yields the sums of each."""

    def backward(self, weight: float) -> AbstractContextManager[None]:
        """For the time of a backward pass, whose gradient is multiplied by `weight` afterwards."""


class _ThreadState(threading.local):
    """This thread's Participant."""

    participant: Participant | None = None


this_thread = _ThreadState()


@contextlib.contextmanager
def backward_pass(weight: float = 1.0) -> Iterator[None]:
    """Wraps the call that queues a slice's backward pass."""
    with this_thread.participant.backward(weight) if this_thread.participant else contextlib.nullcontext():
        yield
