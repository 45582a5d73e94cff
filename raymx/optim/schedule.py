"""The driver's side of the optimizer: the learning rate, and the OptimizerSpec that the servers follow."""

import contextlib
import copy
import inspect
import io
import math
import re
import threading
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import mxnet as mx

from raymx.errors import InputError, gist, suggest
from raymx.mxnet_private import learners
from raymx.network.program import Program
from raymx.optim import spec
from raymx.optim.mx_updater import row_state
from raymx.optim.spec import FusedOptimizer, OptimizerSpec
from raymx.plan.layout import Sharding
from raymx.settings import python_number
from raymx.state import nesting

_opt = mx.optimizer
# These keep no state across tensors, so each tensor may be on any server.
_PER_TENSOR = {"SGD", "ccSGD", "NAG", "Adam", "AdaGrad", "RMSProp", "Signum", "FTML", "LAMB", "DCASGD", "AdaDelta"}
_PER_TENSOR |= {"Ftrl", "Adamax", "GroupAdaGrad", "Test"}
_BY_NORM = {"LAMB"}  # Of those, the ones that scale a step by the whole tensor's norm.
_NOT_SETTINGS = {"idx2name", "sym_info", "param_dict", "num_update", "aggregate_num", "allow_np_array"}
_NOT_CHANGEABLE = _NOT_SETTINGS | {"lr", "rescale_grad", *learners.OPTIMIZER_COUNTS}
_SCHEDULER = "lr_scheduler"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _with_fields(thing: Any, above: tuple[int, ...]) -> str:
    fields = _lasting_repr(vars(thing), (*above, id(thing))) if hasattr(thing, "__dict__") else ""
    return f"{type(thing).__name__}({fields})"


def _lasting_repr(value: Any, above: tuple[int, ...]) -> str:
    """Like `repr`, but the same in every process: an object shows its fields in place of its address."""
    if not _ADDRESS.search(text := repr(value)):
        return text
    if id(value) in above:
        return "..."
    within = (*above, id(value))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_lasting_repr(each, within)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_lasting_repr(each, within) for each in value) + "]"
    return _with_fields(value, above) if getattr(value, "__dict__", None) else _ADDRESS.sub("", text)


def _is_mxnets(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("mxnet.")


def _limit(clip: float | None) -> float:
    """MXNet's operators do not clip at None, at 0 or below it."""
    return clip if clip and clip > 0 else math.inf


def fused_optimizer(optimizer: Any) -> FusedOptimizer | None:
    """Subclasses get no kernel: they may have changed anything."""
    kind = type(optimizer)
    clip = _limit(optimizer.clip_gradient)
    if kind in (_opt.SGD, _opt.NAG) and optimizer.momentum == 0:
        return FusedOptimizer(spec.SGD, clip)
    if kind in (_opt.SGD, _opt.NAG) and optimizer.momentum > 0:
        return FusedOptimizer(spec.SGD_MOMENTUM if kind is _opt.SGD else spec.NAG, clip, optimizer.momentum)
    if kind is _opt.Adam:
        return FusedOptimizer(spec.ADAM, clip, optimizer.beta1, optimizer.beta2, optimizer.epsilon)
    if kind is _opt.AdaGrad and (optimizer.clip_gradient is None or optimizer.clip_gradient > 0):
        return FusedOptimizer(spec.ADAGRAD, clip, epsilon=optimizer.float_stable_eps)
    if kind is _opt.RMSProp and not optimizer.centered:
        return FusedOptimizer(
            spec.RMSPROP, clip, optimizer.gamma1, 0, optimizer.epsilon, _limit(optimizer.clip_weights)
        )
    return None


def sharding_of(optimizer: Any) -> Sharding:
    if fused_optimizer(optimizer):
        return "anywhere"
    if _is_mxnets(optimizer) and type(optimizer).__name__ in _PER_TENSOR:
        return "tensors"
    # LARS corrects its momentum for a new rate only in the first tensors that it is given.
    return "tensors" if type(optimizer) is _opt.LARS and not optimizer.momentum_correction else "never"


def is_row_wise(optimizer: Any) -> bool:
    """Whether a row's update depends on that row alone."""
    return _is_mxnets(optimizer) and type(optimizer).__name__ in _PER_TENSOR - _BY_NORM


def is_lazy(optimizer: Any) -> bool:
    kind = type(optimizer)
    if kind in (_opt.SGD, _opt.Adam):
        return bool(optimizer.lazy_update)
    return kind in (_opt.AdaGrad, _opt.contrib.GroupAdaGrad)


def _create(name: str, params: Mapping[str, Any], **more: Any) -> Any:
    registry = _opt.Optimizer.opt_registry
    if name.lower() not in registry:
        raise InputError(f"unknown optimizer {name!r}. {suggest(name.lower(), registry)}")
    kinds = [kind for kind in registry[name.lower()].__mro__ if kind is not object]
    known = {option for kind in kinds for option in inspect.signature(kind.__init__).parameters} - {"self", "kwargs"}
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # MXNet prints when a rate overrides the scheduler's.
            return _opt.create(name, **(more | copy.deepcopy(dict(params))))
    except (TypeError, ValueError, AssertionError) as error:
        for option in sorted(set(params) - known):
            hint = "Did you mean 'learning_rate'?" if option == "lr" else suggest(option, sorted(known))
            raise InputError(f"optimizer {name!r} has no option {option!r}. {hint}") from error
        raise InputError(f"optimizer {name!r} refuses {dict(params)}: {gist(error)}") from error


def _checked_rate(rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
        raise InputError(f"a learning rate must be a finite number of at least 0, not {rate!r}")
    return float(rate)


class Schedule:
    """An optimizer given by name or as an instance, and where its learning rate stands.

    The scheduler runs here alone, on a copy, so a replay never has to rewind it.
    """

    def __init__(self, optimizer: Any, params: Mapping[str, Any] | None, normalize_by: float | None = None) -> None:
        if params is not None and not isinstance(params, Mapping | tuple | list):
            raise InputError(f"optimizer_params must be a dict, not {params!r}")
        self.normalize_by = normalize_by
        self._params = python_number(dict(params or {}))
        self._name = optimizer if isinstance(optimizer, str) else None
        if self._name is None and not isinstance(optimizer, _opt.Optimizer):
            raise InputError(f"optimizer must be a name or an mx.optimizer.Optimizer, not {optimizer!r}")
        if self._name is None and self._params:
            raise InputError("optimizer_params go with an optimizer's name. Set them on the instance instead.")
        self.optimizer = _create(optimizer, self._params) if self._name is not None else optimizer
        if self.optimizer.lr is not None:
            _checked_rate(self.optimizer.lr)
        self.settings = self._describe()
        self._given_lr = self.optimizer.lr
        self._seen_lr = self._given_lr
        self._pristine = copy.deepcopy(self.optimizer.lr_scheduler)
        self._chosen: float | None = None
        self._scheduler = copy.deepcopy(self._pristine)
        self._next_rate: float | None = None  # The scheduler's, once it has been asked.
        self._lock = threading.RLock()  # Any thread may ask for the rate.
        self.updates = 0
        self.is_loss_a_mean: bool | None = None  # None until a run has found out.

    def count_update(self) -> None:
        with self._lock:
            self.updates += 1
            self._next_rate = None

    def move_to(self, updates: int, chosen: float | None) -> None:
        """Stand where a run stood after `updates` updates. A scheduler may keep state, so it is walked there."""
        with self._lock:
            self.updates = updates
            self._chosen = None
            self._next_rate = None
            self._scheduler = copy.deepcopy(self._pristine)
            for update in range(1, updates + 1) if self._scheduler else ():
                self._scheduler(self.optimizer.begin_num_update + update)
            if chosen is not None:
                self.learning_rate = chosen

    def changeable_settings(self) -> dict[str, Any]:
        """Those of the user's optimizer that do not hold at once when they are changed, as its rate does."""
        scheduler = self.optimizer.lr_scheduler
        settings = {name: value for name, value in vars(self.optimizer).items() if name not in _NOT_CHANGEABLE}
        fields = {f"{_SCHEDULER}.{name}": value for name, value in getattr(scheduler, "__dict__", {}).items()}
        return settings | fields | {_SCHEDULER: type(scheduler) if fields else scheduler}

    def change_setting(self, name: str, value: Any) -> None:
        if name.startswith(f"{_SCHEDULER}."):
            setattr(self.optimizer.lr_scheduler, name.partition(".")[2], value)
        elif name != _SCHEDULER or value is None:
            setattr(self.optimizer, name, value)

    def follow_scheduler(self, changed: Collection[str]) -> None:
        """If these settings are its scheduler's, the rates from now on are what it would have given all along."""
        if any(name.startswith(_SCHEDULER) for name in changed):
            with self._lock:
                self._pristine = copy.deepcopy(self.optimizer.lr_scheduler)
                self.move_to(self.updates, None if _SCHEDULER in changed else self.chosen)

    @property
    def chosen(self) -> float | None:
        """The rate that the user has set since the start, if any. It replaces the scheduler."""
        with self._lock:
            if self.optimizer.lr != self._seen_lr:
                self.learning_rate = self.optimizer.lr
            return self._chosen

    @property
    def learning_rate(self) -> float:
        """The rate of the next update. A scheduler may keep state, so it is asked for each update once."""
        with self._lock:
            if (chosen := self.chosen) is not None:
                return chosen
            if not self._scheduler:
                return float(self._given_lr)
            if self._next_rate is None:
                self._next_rate = float(self._scheduler(self.optimizer.begin_num_update + self.updates + 1))
            return self._next_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        with self._lock:
            self.optimizer.lr = _checked_rate(rate)
            self._seen_lr = self.optimizer.lr
            self._chosen = self.optimizer.lr

    def rescale(self, rows: int, *, gluon: bool) -> float:
        divides = self.divides_by_rows(gluon=gluon) and not self.is_loss_a_mean
        return float(self.optimizer.rescale_grad) / (rows if divides else self.normalize_by or 1)

    def divides_by_rows(self, *, gluon: bool) -> bool:
        """Unless the loss is a mean."""
        is_usual = gluon or (self._name is not None and "rescale_grad" not in self._params)
        return is_usual and self.normalize_by is None

    def _describe(self) -> dict[str, Any]:
        """The optimizer's settings as JSON, for a resume to compare."""
        fields = {name: value for name, value in vars(self.optimizer).items() if name[0] != "_"}
        if scheduler := fields.pop("lr_scheduler", None):
            fields["lr_scheduler"] = _with_fields(scheduler, ())
        fields["learning_rate"] = fields.pop("lr")
        forms = {
            name: nesting.flatten(python_number(value))[0]
            for name, value in fields.items()
            if name not in _NOT_SETTINGS
        }
        return {name: form for name, form in forms.items() if not isinstance(form, dict)}

    def optimizer_spec(self, program: Program, seed: int) -> OptimizerSpec:
        tensors = program.layout.tensors
        optimizer = self._for(program)
        lr_mults = self._multipliers("lr_mult", optimizer, program)
        wd_mults = self._multipliers("wd_mult", optimizer, program)
        optimizer.lr_mult = dict(enumerate(lr_mults))
        optimizer.wd_mult = dict(enumerate(wd_mults))
        optimizer.lr_scheduler = None
        optimizer.sym_info = ()
        optimizer.param_dict = {}
        fused = fused_optimizer(optimizer)
        is_all_fused = fused is not None and all(
            tensor.kind != "sparse" and (tensor.kind != "dense" or tensor.dtype == program.layout.gradient_dtype)
            for tensor in tensors
        )
        wds = tuple(optimizer.wd * mult for mult in wd_mults)
        sharding = sharding_of(optimizer)
        lazy = is_lazy(optimizer)
        with program.mode.active():
            rows = {
                key: row_state(optimizer, key, tensors[key])
                for key in program.layout.tables
                if tensors[key].kind == "sparse"
            }
        unfused = None if is_all_fused else optimizer
        return OptimizerSpec(fused, unfused, sharding, lazy, lr_mults, wds, optimizer.begin_num_update, seed, rows)

    def _for(self, program: Program) -> Any:
        """A copy of the optimizer, set up as Module or gluon.Trainer would."""
        names = {key: tensor.name for key, tensor in enumerate(program.layout.tensors) if tensor.saved_as == "arg"}
        if self._name is not None and not program.is_gluon:
            return _create(self._name, self._params, sym=program.symbol, param_idx2name=names)
        optimizer = copy.copy(self.optimizer)
        optimizer.idx2name = {} if program.is_gluon else names
        return optimizer

    def _multipliers(self, kind: str, optimizer: Any, program: Program) -> tuple[float, ...]:
        table = getattr(optimizer, kind)
        tensors = program.layout.tensors
        known = {tensor.name for tensor in tensors} | {each.name for each in program.inputs}
        for name in table:
            if isinstance(name, str) and name not in known:
                raise InputError(
                    f"the optimizer's {kind} names {name!r}, which is no parameter. {suggest(name, known)}"
                )
        own = program.multipliers(kind)
        return tuple(
            own.get(each.name, 1) * table.get(key, table.get(each.name, 1)) for key, each in enumerate(tensors)
        )
