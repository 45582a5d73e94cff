"""The object that `mx.kv.create("dist_sync")` gives a script under `raymx launch` or `raymx.run`."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, wraps
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx import shipping
from raymx.errors import InputError
from raymx.kvstore.client import Client, Request
from raymx.kvstore.errors import StoreError, answers, error_of
from raymx.kvstore.keys import Keys
from raymx.kvstore.rank_group import CutTable, RankGroup
from raymx.kvstore.states import SavedKey, State, fetch_keys, for_updater, send_states
from raymx.mxnet_private import learners, patches
from raymx.mxnet_private.arrays import row_sparse, view
from raymx.optim.schedule import fused_optimizer, is_row_wise
from raymx.settings import two_bit_threshold
from raymx.wire.packet import to_frames

Arrays = dict[m.Key, list[Any]]  # By key, an array for each device.
_RENEWAL = 1 << 20  # The servers know a restored store by its number plus this.


def install(client: Client) -> None:
    """From now on, a store whose name has "dist" in it is ours. Module and gluon.Trainer ask the same function."""
    plain = mx.kv.create

    def create(name: str = "local") -> Any:
        return RayStore(client, name) if isinstance(name, str) and "dist" in name.lower() else plain(name)

    patches.replace(mx.kvstore, "create", create)
    patches.replace(mx.kvstore.base, "create", create)
    for name in ("set_config", "set_state", "dump", "pause", "resume"):
        patches.wrap(mx.profiler, name, _refuse_for_servers)


def _refuse_for_servers(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """MXNet would pass the call to a C++ store, and there is none."""
    if "server" in (*arguments, options.get("profile_process")):
        raise StoreError(
            f"mx.profiler.{function.__name__} with profile_process='server' is not supported, since raymx's "
            "servers do not run MXNet's store. Use profile_process='worker'."
        )
    return function(*arguments, **options)


def _by_key(keys: Any, values: Any) -> Arrays:
    """The keys and values of a call, which may each be one or a list."""
    if isinstance(keys, list | tuple):
        if not isinstance(values, list | tuple) or len(keys) != len(values):
            raise StoreError(f"{len(keys)} keys need a list of {len(keys)} values")
        merged: Arrays = {}
        for key, arrays in itertools.chain.from_iterable(each.items() for each in map(_by_key, keys, values)):
            merged.setdefault(key, []).extend(arrays)
        return merged
    arrays = list(values) if isinstance(values, list | tuple) else [values]
    if (
        not isinstance(keys, str | Integral)
        or not arrays
        or not all(isinstance(each, mx.nd.NDArray) for each in arrays)
    ):
        raise StoreError(
            f"a key is an int or a str and its values are NDArrays, not {keys!r} and {type(values).__name__}"
        )
    return {keys if isinstance(keys, str) else int(keys): [array.as_nd_ndarray() for array in arrays]}


def _unrecorded(method: Callable[..., None]) -> Callable[..., None]:
    """A store's copies are no part of a pass. A row-sparse Parameter pulls its rows under `autograd.record()`."""

    @wraps(method)
    def unrecorded(*arguments: Any, **options: Any) -> None:
        was_recording = mx.autograd.set_recording(False)
        try:
            method(*arguments, **options)
        finally:
            if was_recording:
                mx.autograd.set_recording(True)

    return unrecorded


def _multiplier(optimizer: Any, key: m.Key, kind: str) -> float:
    if key in optimizer.param_dict:
        return getattr(optimizer.param_dict[key], kind)
    table = getattr(optimizer, kind)
    return table.get(key, table.get(optimizer.idx2name.get(key), 1.0))


class _Function(NamedTuple):
    """What `set_updater` was given."""

    function: Callable[[m.Key, Any, Any], None]


class RayStore(mx.kv.KVStore):
    """MXNet's KVStore, served by raymx's parameter servers."""

    is_worker_node = True
    is_server_node = False
    is_scheduler_node = False
    _is_p3 = False  # Module and gluon.Trainer ask.

    def __init__(self, client: Client, name: str, number: int | None = None) -> None:
        """A negative `number` is for raymx's own stores, which are in no snapshot."""
        self.number = number if number and number < 0 else client.add_store(self, number)
        _batch_optimizer_steps()
        self._client = client
        self._name = name
        self._number = self.number  # On the servers.
        self._begin = client.begun.result()
        self._keys = Keys(client, self._number, is_async="async" in name)
        self._updater: Any = None  # gluon.Trainer reads its optimizer back from here.
        self._version = 0  # Counts the optimizers and updaters that this rank has set.
        self._compression: Any = None
        self._controller: Any = None
        self._loaded_states: dict[m.Key, State] = {}  # Of keys that are in no group yet.
        self._step: tuple[dict[m.Key, Any], Arrays] | None = None  # The pushes and pulls of an optimizer's step.

    def __del__(self) -> None:
        """There is no C++ store to free."""

    @property
    def type(self) -> str:
        return self._name

    @property
    def rank(self) -> int:
        return self._begin.rank

    @property
    def num_workers(self) -> int:
        return self._begin.size

    def _checked(self, keys: Any, values: Any, *, dtypes: bool = False) -> Arrays:
        """The whole call is checked before any of it is done."""
        if self._client.failure:
            raise error_of(self._client.failure)
        checked = _by_key(keys, values)
        for key, arrays in checked.items():
            form = self._keys.form_of(key)
            for array in arrays:
                if array.shape != form.shape or (dtypes and array.dtype != form.dtype):
                    raise StoreError(
                        f"key {key!r} is {form.dtype} {form.shape}, not {np.dtype(array.dtype)} {array.shape}"
                    )
        return checked

    def init(self, key: Any, value: Any) -> None:
        """Rank 0's value wins."""
        given = _by_key(key, value)
        for name, arrays in given.items():
            if name in self._keys.forms or len(arrays) > 1:
                raise StoreError(
                    f"key {name!r} is initialised twice. Each mx.kv.create gives a store with keys of its own."
                )
        self._keys.init({name: arrays[0] for name, arrays in given.items()})

    def has_keys(self, keys: Iterable[m.Key]) -> bool:
        return all(key in self._keys.forms for key in keys)

    def add_up(self, arrays: Mapping[Any, Any]) -> None:
        """For a store with no optimizer: replaces each array by its sum over the ranks. The keys need no `init`."""
        if self._client.failure:
            raise error_of(self._client.failure)
        for key in arrays.keys() - self._keys.forms.keys():
            self._keys.adopt(key, np.zeros(arrays[key].shape, arrays[key].dtype))
        self._place(arrays)
        self._push(arrays, 0)
        self._pull({key: [array] for key, array in arrays.items()}, 0)

    @contextlib.contextmanager
    def one_step(self) -> Iterator[None]:
        """Holds back the pushes and pulls within, and makes them one round for each group of their keys."""
        gradients: dict[m.Key, Any] = {}
        targets: Arrays = {}
        self._step = (gradients, targets)
        try:
            yield
        finally:
            self._step = None
        self._place(gradients)
        self._push(gradients, 0)
        self._pull(targets, 0)

    @_unrecorded
    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        gradients = {}
        for name, (total, *others) in self._checked(key, value, dtypes=True).items():
            for array in others:
                total = mx.nd.elemwise_add(total, array.as_in_context(total.context))
            gradients[name] = total
        if self._step:
            self._step[0].update(gradients)
            return
        for name, gradient in gradients.items():  # Apart, since other ranks may push them in any order.
            self._place({name: gradient})
        self._push(gradients, priority)

    def _place(self, gradients: Mapping[m.Key, Any]) -> None:
        self._keys.place(gradients, [key for key, each in gradients.items() if each.stype == "row_sparse"])
        if self._loaded_states:
            self._send_loaded_states()

    @_unrecorded
    def _push(self, gradients: Mapping[m.Key, Any], priority: int) -> None:
        for group, by_place in self._keys.by_group(gradients).items():
            group.push(by_place, self._terms(group, by_place), priority)

    def _terms(self, group: RankGroup | CutTable, places: Mapping[int, Any]) -> Callable[..., m.UpdateSettings]:
        """This rank's optimizer as it stands now. That is how a changed learning rate reaches the servers."""
        dtype = group.spec.keys[0].dtype
        is_compressed = dtype == "float32" or (dtype == "float16" and self.number < 0)  # Its sums are float32.
        compression = self._compression if is_compressed else None
        terms = partial(m.UpdateSettings, self.rank, self._version, compression=compression)
        if (optimizer := getattr(self._updater, "optimizer", None)) is None:
            return partial(terms, 0.0, 1.0, [])
        rates = [(1, 1.0, 0.0)] * len(group.spec.keys)
        for place in places:
            key = group.spec.keys[place].key
            wd = optimizer.wd * _multiplier(optimizer, key, "wd_mult")
            rates[place] = (
                learners.count_update(optimizer, key),
                float(_multiplier(optimizer, key, "lr_mult")),
                float(wd),
            )
        return partial(terms, float(optimizer.learning_rate), float(optimizer.rescale_grad), rates)

    def pull(self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        targets = {}
        for name, arrays in self._checked(key, out).items():
            if wanted := [each for each in arrays if each.stype == "default" or not ignore_sparse]:
                targets[name] = wanted
        if self._step:
            self._step[1].update(targets)
        else:
            self._pull(targets, priority)

    @_unrecorded
    def _pull(self, targets: Arrays, priority: int) -> None:
        if "async" in self._name:  # Another rank may have pushed these already.
            self._keys.place(targets, creates=False)
        for group, by_place in self._keys.by_group(targets).items():
            group.pull(by_place, priority)
        for key in targets.keys() & self._keys.unplaced.keys():
            for array in targets[key]:
                view(self._keys.unplaced[key]).copyto(array)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        out = value if out is None else out
        if not self._step:  # A step that raises is dropped whole.
            self._checked(key, out)
        self.push(key, value, priority)
        self.pull(key, out, priority)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        given = _by_key(key, value)
        self.init(list(given), [arrays[0] for arrays in given.values()])
        self.pull(key, out, priority)

    @_unrecorded
    def row_sparse_pull(self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None) -> None:
        """Rows that are not asked for read zero."""
        targets = [(name, array) for name, arrays in self._checked(key, out).items() for array in arrays]
        listed = row_ids if isinstance(row_ids, list | tuple) else [row_ids]
        given = [ids for each in listed for ids in (each if isinstance(each, list | tuple) else [each])]
        if len(given) not in (1, len(targets)) or not all(isinstance(ids, mx.nd.NDArray) for ids in given):
            raise StoreError(f"row_ids must be one NDArray, or one for each of the {len(targets)} arrays in out")
        wanted = []
        for (name, array), ids in zip(targets, given * len(targets)):
            rows = np.unique(ids.asnumpy().astype(np.int64)) if ids.size and ids.shape else np.zeros(0, np.int64)
            if array.stype != "row_sparse" or (len(rows) and not 0 <= rows[0] <= rows[-1] < len(array)):
                raise StoreError(f"key {name!r} needs a row_sparse out, and row ids from 0 to {len(array) - 1}")
            wanted.append(rows)
        if "async" in self._name:
            self._keys.place(dict(targets), creates=False)
        for (name, array), rows in zip(targets, wanted):
            if name in self._keys.places:
                group, place = self._keys.places[name]
                values = group.rows(place, rows)
            else:
                values = self._keys.unplaced[name][rows]
            row_sparse(rows, values, array.shape).copyto(array)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | str) -> None:
        """MXNet's {"type": "2bit", "threshold": 0.5}, or {"type": "fp16"}."""
        try:
            threshold = two_bit_threshold(compression_params)
        except InputError as error:
            raise StoreError(str(error)) from None
        self._compression = {"type": "2bit", "threshold": threshold} if threshold else compression_params

    def set_optimizer(self, optimizer: Any) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise StoreError(f"set_optimizer takes an mx.optimizer.Optimizer, not {optimizer!r}")
        self._replace_updater(mx.optimizer.get_updater(optimizer), self._version + 1)

    def set_updater(self, updater: Callable[[m.Key, Any, Any], None]) -> None:
        """Have the servers call `updater(key, summed, stored)`, which changes `stored` in place."""
        self._replace_updater(_Function(updater), self._version + 1)

    def _replace_updater(self, updater: Any, version: int) -> None:
        if isinstance(updater, _Function):
            for_servers = updater.function
        else:
            for_servers = copy.copy(updater.optimizer)
            for_servers.lr_scheduler = None
            for_servers.sym_info = ()
        self._install(version, for_servers)
        self._version = version
        self._updater = updater
        self._loaded_states = {}
        if isinstance(updater, _Function) or fused_optimizer(updater.optimizer) is None:
            needs_tables = isinstance(updater, _Function) or not is_row_wise(updater.optimizer)
            self._client.keep_whole(self._number, tables_too=needs_tables)

    def set_controller(self, controller: Callable[[int, str], None]) -> None:
        """Have each server call `controller(head, body)` for `send_command_to_servers`."""
        self._install(0, controller)
        self._controller = controller

    def _install(self, version: int, value: Any) -> None:
        frames = to_frames((shipping.pack(value, repr(value)), self.rank))
        self._ask_servers(partial(m.Install, store=self._number, version=version), frames)

    def _ask_servers(self, request: Request, frames: Any = ()) -> None:
        answers(self._client.call(server.name, request, frames) for server in self._begin.servers)

    def send_command_to_servers(self, head: int, body: str) -> None:
        self._ask_servers(partial(m.Command, store=self._number, head=int(head), body=str(body)))

    def _new_updater(self, action: str) -> Any:
        if not hasattr(self._updater, "optimizer"):
            raise StoreError(f"there are no optimizer states to {action}: call set_optimizer first")
        return mx.optimizer.get_updater(self._updater.optimizer)

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """In MXNet's own format, so that a local store can load them."""
        updater = self._new_updater("save")
        updater.states = for_updater(self.saved_keys(), updater.optimizer)
        Path(fname).write_bytes(updater.get_states(dump_optimizer))

    def load_optimizer_states(self, fname: str) -> None:
        updater = self._new_updater("load")
        updater.set_states(Path(fname).read_bytes())
        if unknown := [key for key in updater.states if key not in self._keys.forms]:
            raise StoreError(f"{fname} has a state for key {unknown[0]!r}, which this store lacks")
        if updater.optimizer is not self._updater.optimizer:
            self.set_optimizer(updater.optimizer)
        self._load_states({key: State.of(each) for key, each in updater.states.items()})

    def _load_states(self, states: dict[m.Key, State]) -> None:
        self._loaded_states = states
        if "async" in self._name:  # Another rank may push before this one does.
            self._keys.place(states)
        else:
            self._keys.place([key for key in states if key in self._keys.places])
        self._send_loaded_states()

    def _send_loaded_states(self) -> None:
        for group, states in self._keys.by_group(self._loaded_states).items():
            send_states(self._client, group, self._version, states)
        self._loaded_states = {key: each for key, each in self._loaded_states.items() if key not in self._keys.places}

    # For a script's snapshots.

    def settings(self) -> dict[str, Any]:
        """What this rank has set. A restart brings it back with the script's variables."""
        is_function = isinstance(self._updater, _Function)
        return {
            "updater": self._updater.function if is_function else self._updater,
            "is_function": is_function,
            "version": self._version,
            "compression": self._compression,
            "residuals": self._keys.residuals,
            "controller": self._controller,
        }

    def saved_keys(self) -> dict[m.Key, SavedKey]:
        """What the servers hold, after this rank's pushes so far."""
        keys = self._keys
        keys.place(list(keys.unplaced), creates=False)
        saved = {key: SavedKey(value, False, None, None) for key, value in keys.unplaced.items()}
        for group in keys.groups:
            saved |= {
                key: each for key, each in fetch_keys(self._client, group).items() if keys.places[key][0] is group
            }
        return {
            key: each._replace(is_table=keys.forms[key].is_table, state=self._loaded_states.get(key, each.state))
            for key, each in saved.items()
        }

    def restore(self, settings: Mapping[str, Any], saved: Mapping[m.Key, SavedKey]) -> None:
        """Every rank calls it, with the same keys. To the servers this is a new store, so no rank need wait."""
        self._number += _RENEWAL
        self._keys = Keys(self._client, self._number, is_async="async" in self._name)
        for key, each in saved.items():
            self._keys.adopt(key, each.value, is_table=each.is_table, is_sparse=each.is_sparse)
        self._compression = settings["compression"]
        self._keys.residuals.update(settings.get("residuals", {}))
        if controller := settings["controller"]:
            self.set_controller(controller)
        if (updater := settings["updater"]) is not None:
            self._replace_updater(_Function(updater) if settings["is_function"] else updater, settings["version"])
            if self.rank == 0:
                self._load_states({key: each.state for key, each in saved.items() if each.state})

    def barrier(self) -> None:
        for group in self._keys.groups if "async" in self._name else ():
            group.wait()
        answers([self._client.barrier()])

    def set_barrier_before_exit(self, barrier_before_exit: bool) -> None:
        """With False, this rank's actor ends as soon as its script does."""
        self._client.set_barrier_before_exit(bool(barrier_before_exit))

    def get_num_dead_node(self, node_id: int, timeout: float = 60) -> int:
        """`node_id` is as in ps-lite: 2 for servers, 4 for workers, their sum, 8 + 2 * server, or 9 + 2 * rank."""
        count = partial(m.CountDead, node_id=node_id, silent_s=float(timeout))
        return int(answers([self._client.call(m.COORDINATOR, count)])[0].arrays[0][0])

    # MXNet's own names, which some scripts call.
    _barrier = barrier
    _set_updater = set_updater
    _send_command_to_servers = send_command_to_servers


@patches.once
def _batch_optimizer_steps() -> None:
    learners.around_optimizer_steps(
        lambda store: store.one_step() if isinstance(store, RayStore) else contextlib.nullcontext()
    )
