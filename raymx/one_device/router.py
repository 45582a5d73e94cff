"""Decides for each call of a network whether it is cut, and has it run on the workers if so."""

import contextlib
import inspect
import itertools
import sys
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import mxnet as mx

from raymx.errors import InputError, WorkerError, cause_in
from raymx.mxnet_private import tape
from raymx.one_device import plans
from raymx.one_device.buffers import Form
from raymx.one_device.call import Call
from raymx.one_device.members import Members
from raymx.one_device.plans import Plan, Planning, Shared, Stay, Weight
from raymx.one_device.program import PassProgram
from raymx.one_device.recording import Recorder
from raymx.one_device.weights import SharedWeights, addresses_of
from raymx.shipping import sources

_MOST_PLANS = 1024
_MOST_SHAPES = 4096
_KEYWORD = "create_graph"
_known: weakref.WeakKeyDictionary[CodeType, bool] = weakref.WeakKeyDictionary()


@dataclass
class Known:
    """What is kept for one Block or executor, for as long as that lives."""

    weights: deque[SharedWeights] = field(default_factory=lambda: deque(maxlen=2))  # For training and for inference.
    small: dict[Hashable, Stay] = field(default_factory=dict)  # These are found without a look at its attributes.
    last_small: dict[Hashable, tuple[Sequence[Form], plans.TooSmall]] = field(default_factory=dict)  # By mode.
    calls_with_state: int = 0  # In a row.
    lasting: Stay | None = None
    details: Any = None

    def note_small(self, key: Hashable, verdict: object) -> None:
        if (isinstance(verdict, plans.TooSmall) or verdict is plans.NO_WEIGHTS) and len(self.small) < _MOST_SHAPES:
            self.small[key] = verdict


class CutCall(NamedTuple):
    """A call that has run on the workers, with its outputs."""

    plan: Any
    outputs: list[Any]


class Router:
    """Remembers the plan for each kind of call, and runs the calls that are cut."""

    def __init__(self, members: Members) -> None:
        self.members = members
        self.seconds = 0.0  # In the forward passes that were cut.
        self.starting_s = 0.0  # Spent waiting for the first workers.
        self.planning = Planning(self._sizes, self._share)
        self._plans: OrderedDict[Hashable, Plan | Stay] = OrderedDict()
        self._known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()
        self._programs: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()
        self._weights: weakref.WeakValueDictionary[Hashable, SharedWeights] = weakref.WeakValueDictionary()
        # Numbers of calls, programs and weights that the members are to forget. Python frees them on any thread.
        self._freed: tuple[deque[int], ...] = (deque(), deque(), deque())
        self.recorder = Recorder(members, self._freed[0].append)

    def known(self, owner: Any) -> Known:
        if (known := self._known.get(owner)) is None:
            known = self._known.setdefault(owner, Known())
        return known

    def _sizes(self) -> plans.Sizes:
        began = time.perf_counter()
        is_first = not self.members.workers
        self.members.take_in_changes()
        self.starting_s += (time.perf_counter() - began) * is_first
        self.members.assigner.cut(1, alone=False)  # They grow with the workers.
        return tuple(self.members.assigner.sizes)

    def _share(self, key: Hashable, make: Callable[[], PassProgram]) -> Shared:
        if (shared := self._programs.get(key)) is None:
            shared = Shared(make(), next(self.members.membership.numbers))
            self.members.membership.fleet.share(shared.key, shared.program, "worker")
            weakref.finalize(shared, self._freed[1].append, shared.key)
            self._programs[key] = shared
        return shared

    def plan(self, key: Hashable, make: Callable[[], Plan | Stay]) -> Plan | Stay:
        """`key` stands for all that the plan follows from, but for the slices."""
        plan = self._plans.get(key)
        if plan is None or (plan.sizes and plan.sizes != self._sizes()):
            with mx.name.NameManager():  # The script's own automatic names stay as they would be.
                plan = make()
        self.remember(key, plan)
        if isinstance(plan, Stay):
            return plan
        if len(plan.row_ranges) == 1 and self.members.membership.settings.device == "cpu":
            return Stay("has only one slice to run in", may_cut_layers=False)
        if mx.autograd.is_recording() and may_create_graph(sys._getframe()):
            return Stay("may need a second derivative: the code that calls it names create_graph", may_cut_layers=False)
        return plan

    def remember(self, key: Hashable, plan: Plan | Stay) -> None:
        self._plans[key] = plan
        self._plans.move_to_end(key)
        if len(self._plans) > _MOST_PLANS:
            self._plans.popitem(last=False)

    def run(
        self, key: Hashable, plan: Plan, known: Known, inputs: Sequence[Any], by_name: Mapping[str, Weight]
    ) -> CutCall | Stay:
        """What fails on a worker is left to the script's process, where it fails as it would without raymx, or not."""
        weights = [by_name[name] for name in plan.shared.program.names]
        try:
            with self._timed():
                self._tell_of_freed()
                return CutCall(plan, self._forward(plan, self._shared(weights, known), inputs, weights))
        except (InputError, WorkerError) as error:
            stay = Stay(f"does not run on a worker ({cause_in(error)})")
            self.remember(key, stay)
            return stay

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began

    def _tell_of_freed(self) -> None:
        if any(self._freed):
            self.members.forget(*([each.popleft() for _ in range(len(each))] for each in self._freed))

    def _shared(self, weights: Sequence[Weight], known: Known) -> SharedWeights:
        arrays = [each.array for each in weights]
        addresses = addresses_of(arrays)
        forms = tuple(each.form for each in weights)
        key = (forms, tuple(addresses) if all(addresses) else id(known))
        if (shared := self._weights.get(key)) is None:
            shared = SharedWeights(next(self.members.membership.numbers), forms)
            weakref.finalize(shared, self._freed[2].append, shared.number)
            self._weights[key] = shared
        if shared not in known.weights:
            known.weights.append(shared)
        shared.follow(arrays, addresses)
        return shared

    def _forward(self, plan: Plan, shared: SharedWeights, inputs: Sequence[Any], weights: Sequence[Weight]) -> Any:
        call = Call(self.members, plan, shared, [each.asnumpy() for each in inputs], _draw_seed(plan))
        marked = [place for place in sorted(plan.marked) if tape.may_need_gradient(inputs[place])]
        return self.recorder.outputs_of(call, weights, inputs, call.forward(marked))


def _draw_seed(plan: Plan) -> int | None:
    """From MXNet's generator, which the call would have drawn from. So the script's seed decides the slices' too."""
    if not plan.may_draw:
        return None
    with mx.autograd.pause():
        return int(mx.nd.random.randint(0, 1 << 30, shape=1, ctx=mx.cpu()).asnumpy()[0])


def problem_of_arrays(inputs: Sequence[Any], weights: Mapping[str, Weight]) -> Stay | None:
    arrays = list(itertools.chain(inputs, (each.array for each in weights.values())))
    if any(isinstance(each, mx.nd.sparse.BaseSparseNDArray) for each in arrays):
        return Stay("has sparse inputs or weights")
    if len({each.ctx for each in [*inputs, arrays[-1]]}) > 1:
        return Stay("has arrays on several devices")
    return None


def may_create_graph(frame: FrameType | None) -> bool:
    """Whether the callers' code names `create_graph`, and so may ask for second derivatives."""
    while frame:
        code = frame.f_code
        if code not in _known:
            is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("mxnet", "raymx")
            own = list(frame.f_locals.values()) if code.co_flags & inspect.CO_NEWLOCALS else []
            _known[code] = not is_ours and _is_named(code, frame.f_globals, own)
        if _known[code]:
            return True
        frame = frame.f_back
    return False


def _is_named(first: CodeType, variables: Mapping[str, Any], own: list[Any]) -> bool:
    """In this code, or in any of the user's that it leads to."""
    seen: set[CodeType] = set()
    waiting = [(first, variables), *((each.__code__, each.__globals__) for it in own for each in _functions_of(it, ()))]
    while waiting:
        code, variables = waiting.pop()
        if code in seen:
            continue
        seen.add(code)
        for constant in code.co_consts:
            if constant == _KEYWORD or (isinstance(constant, tuple) and _KEYWORD in constant):
                return True
            if isinstance(constant, CodeType):
                waiting.append((constant, variables))
        named = [each for name in code.co_names for each in _functions_of(variables.get(name), code.co_names)]
        waiting += [(each.__code__, each.__globals__) for each in named]
    return False


def _functions_of(thing: Any, names: tuple[str, ...]) -> Iterator[FunctionType]:
    """The user's: itself, its methods, or those of these names in a module."""
    if isinstance(thing, FunctionType):
        if sources.is_users_file(thing.__code__.co_filename):
            yield thing
    elif isinstance(thing, ModuleType):
        for each in [vars(thing).get(name) for name in names] if sources.is_users(thing.__name__) else ():
            yield from _functions_of(each, tuple(name for name in names if vars(thing).get(name) is not each))
    else:
        for kind in (thing if isinstance(thing, type) else type(thing)).__mro__:
            for each in (
                vars(kind).values() if sources.is_users(kind.__module__) or kind.__module__ == "__main__" else ()
            ):
                if isinstance(function := getattr(each, "__func__", each), FunctionType):
                    yield from _functions_of(function, ())
