"""Makes each step of a gluon.Trainer or a Module use the gradients of all ranks.

The gradients are added up on the servers, and each rank runs its own optimizer on the sum. So whatever else the script
does to its weights or its optimizer works as on one device.
"""

import functools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
import xxhash

from raymx.kvstore.client import Client
from raymx.kvstore.store import RayStore
from raymx.mxnet_private import internals, learners
from raymx.mxnet_private.learners import Learner, Weight, learner_of
from raymx.plan.rows import derive_seed
from raymx.script.loop import draws, settings
from raymx.script.loop.meeting import Meeting, Note
from raymx.script.loop.registry import Name, Registry
from raymx.seeding import numpy_state_hash, reseed

_ROWS_AT_STEP = "_raymx_rows"  # On a Trainer or a Module, so that it is in snapshots: the rows dealt by its last step.


class Step(NamedTuple):
    """What a rank says of the step that it is about to take."""

    learner: Name
    keys: list[Any]  # Of the weights that it trains.
    stale: list[Any]  # Those of them that have no gradient this time.
    scale: float  # What the script would multiply its gradient by.
    rows: int  # Those that `shard` has dealt for this gradient. 0 if that is not known.
    batch_size: float
    options: dict[str, Any]
    settings: Any  # Only rank 0 sends them.
    has_changed: bool  # Its weights have been set since the ranks last agreed on them.


class Begun(NamedTuple):
    """How things stood when a pass began."""

    rows_dealt: int
    batch_rows: int  # Like the next, of a pass that this one is within.
    busy_ranks: int


class Averaging:
    def __init__(self, client: Client, meeting: Meeting, registry: Registry) -> None:
        self.is_on = False
        self.rows_dealt = 0
        self.has_idle_ranks = False  # Some have had no batch for a step of this pass.
        self.busy_ranks = meeting.size  # The first so many have a batch in this round.
        self._client = client
        self._meeting = meeting
        self._registry = registry
        self._is_per_step = client.begun.result().options.is_data_parallel  # No loop's end is known to us.
        self._batch_rows = 0
        self._open_passes = 0
        self._stores: dict[Name, RayStore] = {}
        self._agreed: set[Name] = set()
        self._agreed_parameters: set[Name] = set()
        self._is_stepping = False
        self._has_recorded = False
        self._has_warned = False
        self._has_shared_statistics = False  # Since the last step.
        self._fewest_sharing = meeting.size  # Of the ranks that a SyncBatchNorm has spanned in this pass.

    @property
    def is_between_passes(self) -> bool:
        return not self._open_passes and not self._is_per_step

    def turn_on(self) -> None:
        if not self.is_on and self._meeting.size > 1:
            self.is_on = True
            learners.around_new_values(self._load, self._note_change)
            learners.on_recording(self._note_recording)
            learners.on_zero_grad(self._note_zeroed)
            learners.keep_buckets_dirty()

    def _note_zeroed(self, trainer: Any) -> None:
        """Its gradient has no earlier batch in it any more."""
        setattr(trainer, _ROWS_AT_STEP, max(getattr(trainer, _ROWS_AT_STEP, 0), self.rows_dealt - self._batch_rows))

    def _note_recording(self) -> None:
        self._has_recorded = True

    def resume(self, is_on: bool, rows_dealt: int) -> None:
        if is_on:
            self.turn_on()
        self.rows_dealt = rows_dealt
        self._agreed.clear()
        self._agreed_parameters.update(self._registry.parameters if is_on else ())

    def note_learner(self, owner: Any) -> None:
        setattr(owner, _ROWS_AT_STEP, self.rows_dealt)

    def seed_apart(self) -> None:
        """Rank 0 keeps the stream that the script gave it."""
        if self._meeting.rank:
            reseed(derive_seed(numpy_state_hash(), "rank", self._meeting.rank))

    def note_local_update(self) -> None:
        is_shared = self._client.store_count or self._client.is_sharing
        if self._meeting.size == 1 or self._is_stepping or is_shared or self._has_warned:
            return
        self._has_warned = True
        if self.is_on:
            way_out = "raymx.shard averages only the steps of a gluon.Trainer or a Module, so update through one."
        else:
            way_out = (
                "To train one model, wrap the batches in raymx.shard(...), pass --data-parallel "
                '(data_parallel=True), or use kvstore="dist_sync".'
            )
        text = f"the {self._meeting.size} ranks share nothing, so each trains a model of its own. {way_out}"
        self._meeting.warn("UnsharedRanksWarning", text)

    # Weights.

    def _load(self, call: learners.Call, parameters: list[Any]) -> None:
        if self._meeting.is_closed:
            call()
        elif not self._meeting.load(call, parameters):
            self._agreed.clear()

    def _note_change(self, owner: Any) -> None:
        if owner is not None and learners.has_optimizer(owner):
            self._agreed.discard(self._registry.name_of_learner(owner))

    def _agree(self, names: Sequence[Name], parameters: Sequence[Name] = ()) -> list[Name]:
        """Gives every rank rank 0's weights of these learners and loose parameters. Returns those that differed."""
        known = self._registry
        held = {name: learner_of(known.learners[name]) for name in names if name in known.learners}
        values: dict[Name, Any] = {name: each.read(statistics=False) for name, each in held.items()}
        for name in parameters:
            if (parameter := known.parameters.get(name)) and learners.has_value(parameter):
                values[name] = {None: learners.read_parameter(parameter)}
        hashes = self._meeting.gather({name: _hash(each) for name, each in values.items()})
        differing = [name for name in hashes[0] if any(each.get(name) != hashes[0][name] for each in hashes)]
        if differing:
            sent = self._meeting.from_first(lambda: pickle.dumps({name: values[name] for name in differing}))
            for name, arrays in pickle.loads(sent).items() if self._meeting.rank else ():
                if name in held:
                    held[name].write(arrays)
                elif parameter := known.parameters.get(name):
                    learners.write_parameter(parameter, arrays[None])
        self._agreed.update(names)
        return differing

    def _agree_after_pass(self, names: Sequence[Name], *, is_even: bool) -> None:
        """A rank that had no batch has missed what the script does after a step. Any other difference is a fault."""
        known = self._registry.learners
        averaged = {name for name in self._agreed if name in known and "dist" not in learner_of(known[name]).store_type}
        if averaged.intersection(self._agree(names)) and is_even and self._meeting.rank == 0:
            text = (
                "the ranks' weights have drifted apart during a pass, so their gradients were of different models. "
                "They have rank 0's again. Let every rank change its weights alike, with no random optimizer."
            )
            self._meeting.warn("UnsharedRanksWarning", text)

    # A pass over a shard.

    def begin_pass(self, body: Any) -> tuple[Any, Begun]:
        """Returns rank 0's `body`, and what `end_pass` needs."""
        self._has_recorded = False
        known = self._registry
        loose = [name for name, each in known.parameters.items() if _is_loose(each)]
        own = (list(known.learners), [name for name in loose if name not in self._agreed_parameters], body)
        notes = self._meeting.require(self._meeting.meet(Note("begin", own)), "begin")
        names, parameters, first_body = notes[0].body
        self._agree(names, parameters)
        self._agreed_parameters.update(parameters)
        self._open_passes += 1
        draws.set_apart(self._meeting.rank)
        return first_body, Begun(self.rows_dealt, self._batch_rows, self.busy_ranks)

    def note_shared_statistics(self) -> None:
        self._has_shared_statistics = True
        self._fewest_sharing = min(self._fewest_sharing, self.busy_ranks)

    def note_batch(self, rows: int, busy_ranks: int) -> None:
        self.busy_ranks = busy_ranks
        self._batch_rows = rows
        self.rows_dealt += rows

    def end_pass(self, begun: Begun, *, is_exhausted: bool) -> None:
        """A rank whose batches are used up first takes part in the others' last steps."""
        self._batch_rows = 0
        self.busy_ranks = begun.busy_ranks
        self._open_passes -= 1
        if self._meeting.is_closed:
            return
        note = Note("idle" if is_exhausted else "leave", list(self._registry.learners))
        while True:
            notes = self._meeting.meet(note)
            if not is_exhausted or not any(each and each.kind == "step" for each in notes):
                break
            self._step_together(notes, None)
        if is_exhausted:
            self._meeting.require(notes, "idle", "leave")
        self._batch_rows = begun.batch_rows
        for owner in self._registry.learners.values():
            if (rows := getattr(owner, _ROWS_AT_STEP, 0)) <= begun.rows_dealt:  # The pass was not for its gradient.
                setattr(owner, _ROWS_AT_STEP, rows + self.rows_dealt - begun.rows_dealt)
        is_even = not self.has_idle_ranks
        self.has_idle_ranks = False
        if not is_exhausted and not all(each and each.kind in ("idle", "leave") for each in notes):
            return
        assert notes[0]
        self._agree_after_pass(notes[0].body, is_even=is_even)
        if self.is_between_passes:
            draws.make_alike(self._meeting)
        self._average_statistics(notes[0].body)
        if not notes[0].body and self._has_recorded:
            self.note_local_update()

    def _average_statistics(self, names: Sequence[Name]) -> None:
        held = {name: learner_of(self._registry.learners[name]) for name in names if name in self._registry.learners}
        own = {name: each.read(statistics=True) for name, each in held.items()}
        arrays = {name: {key: each.asnumpy() for key, each in own[name].items()} for name in own}
        told: list[Any] = [
            each or (self._meeting.size, {}) for each in self._meeting.gather((self._fewest_sharing, arrays))
        ]
        every = [each for _, each in told]
        sharing = told[0][0]
        self._fewest_sharing = self._meeting.size
        for name, learner in held.items():
            means = {}
            for key, array in own[name].items():
                values = [each[name][key] for each in every if key in each.get(name, ())]
                if any(not np.array_equal(each, values[0]) for each in values):
                    if sharing < len(values) and all(np.array_equal(each, values[0]) for each in values[:sharing]):
                        values = values[:1]  # A SyncBatchNorm's, and the other ranks have missed the last round.
                    means[key] = mx.nd.array(np.mean(values, 0, np.float64), dtype=array.dtype)
            if means:
                learner.write(means)

    # A step.

    def step(self, call: learners.Call, owner: Any, batch_size: float, options: dict[str, Any]) -> None:
        if not self.is_on or self._meeting.is_closed or "async" in (learner := learner_of(owner)).store_type:
            call()
            return
        name = self._registry.name_of_learner(owner)
        weights = learner.weights()
        accumulates = any(each.accumulates for each in weights.values())
        rows = self.rows_dealt - getattr(owner, _ROWS_AT_STEP, 0) if accumulates else self._batch_rows
        step = Step(
            learner=name,
            keys=list(weights),
            stale=learner.stale(),
            scale=learner.scale_for(batch_size),
            rows=rows,
            batch_size=batch_size,
            options=options,
            settings=None if self._meeting.rank else settings.of(learner),
            has_changed=name not in self._agreed,
        )
        self._step_together(self._meeting.meet(Note("step", step)), learner)

    def _step_together(self, notes: Sequence[Note | None], learner: Learner | None) -> None:
        """`learner` is None on a rank that has no batch."""
        steps = [each.body if each.kind == "step" else None for each in self._meeting.require(notes, "step", "idle")]
        first = self._check_alike(steps, notes)
        own = steps[self._meeting.rank]
        learner = learner or learner_of(self._registry.learners[first.learner])
        if any(each and each.has_changed for each in steps):
            self._agree([first.learner])
        if self._meeting.rank:
            settings.use(learner, first.settings)
        weights = learner.weights()
        if list(weights) != first.keys:  # The script has frozen or thawed some in a step that we had no batch for.
            raise self._meeting.disagreement(["trains other parameters"] * self._meeting.rank + ["steps"] * len(steps))
        stale = set(first.keys).intersection(*(each.stale for each in steps if each))
        for key in self._keys_without_gradient(learner, own, first):
            for gradient in weights[key].gradients:
                _zero(gradient)
        if not own or own.options.get("ignore_stale_grad"):
            learner.mark_fresh([key for key in weights if key not in stale])
        scale = first.scale
        if "dist" not in learner.store_type:
            scale = self._add_up(first.learner, learner, weights, steps)
        elif not own and first.options.get("method") == "update":  # The others have called this already.
            learner.owner.allreduce_grads()
        self._is_stepping = True
        try:
            learner.step(scale, first.batch_size, first.options)
        finally:
            self._is_stepping = False
        for weight in () if own else weights.values():  # As the script does for gradients that it accumulates.
            for gradient in weight.gradients:
                _zero(gradient)
        setattr(learner.owner, _ROWS_AT_STEP, self.rows_dealt)
        self.has_idle_ranks |= None in steps
        self._has_shared_statistics = False

    def _keys_without_gradient(self, learner: Learner, own: Step | None, first: Step) -> list[Any]:
        """Their buffers still hold an earlier step's. A rank with no batch may have accumulated some since then."""
        if own:
            return own.stale if own.options.get("ignore_stale_grad") else []
        has_no_rows = first.rows and self.rows_dealt == getattr(learner.owner, _ROWS_AT_STEP, 0)
        stale = learner.stale()
        return [key for key, each in learner.weights().items() if not each.accumulates or has_no_rows or key in stale]

    def _check_alike(self, steps: Sequence[Step | None], notes: Sequence[Note | None]) -> Step:
        """Returns rank 0's step. That rank has a batch in every round."""
        first = steps[0]
        if first is None:
            self._meeting.require(notes, "step" if steps[self._meeting.rank] else "idle")
        assert first
        if any(each and (each.learner, each.keys) != (first.learner, first.keys) for each in steps):
            doings = [
                f"steps {each.learner[0]} (number {each.learner[1]}), {len(each.keys)} of them trained"
                if each
                else "waits"
                for each in steps
            ]
            raise self._meeting.disagreement(doings)
        return first

    def _add_up(self, name: Name, learner: Learner, weights: dict[Any, Weight], steps: Sequence[Step | None]) -> float:
        """Replaces the gradients by a weighted sum over the ranks. Returns the factor that makes that their mean."""
        first = steps[0]
        assert first
        knows_rows = all(each.rows for each in steps if each)
        rows = [(each.rows if knows_rows else learner.rows or each.batch_size) if each else 0 for each in steps]
        own = steps[self._meeting.rank]
        if any(each.accumulates for each in weights.values()) and knows_rows and None in steps:
            owed = 0 if own else self.rows_dealt - getattr(learner.owner, _ROWS_AT_STEP, 0)
            rows = [each + more for each, more in zip(rows, self._meeting.gather(owed))]
        factor = own.scale * rows[self._meeting.rank] / (first.scale * rows[0]) if own and first.scale else 1.0
        if self._has_shared_statistics and not _is_one(factor):
            self._meeting.warn(
                "RaymxWarning",
                "the ranks' batches differ in size, and the script does not divide by a batch's own rows in step, so "
                "SyncBatchNorm's backward pass weighs them otherwise than one device. Sum the loss and call "
                'step(len(batch)), or drop the short batch, as with last_batch="discard".',
            )
        is_reduced = first.options.get("method") == "update"  # Every device has the sum, and MXNet adds up no more.
        devices = slice(1 if is_reduced else None)
        sums = {key: _sum_over_devices(weight.gradients[devices], factor) for key, weight in weights.items()}
        dense = {str(key): each for key, each in sums.items() if each.stype == "default"}
        if self._is_per_step:
            statistics = {f"aux {key}": each.as_nd_ndarray() for key, each in learner.read(statistics=True).items()}
            dense |= {key: _sum_over_devices([each], 1 / len(steps)) for key, each in statistics.items()}
        if name not in self._stores:
            self._stores[name] = RayStore(self._client, "dist_sync", self._client.new_own_store_number())
        self._stores[name].add_up(dense)
        self._add_up_sparse([each for each in sums.values() if each.stype != "default"])
        for key, weight in weights.items() if is_reduced else ():
            for gradient in weight.gradients[1:]:
                internals.overwrite(gradient, sums[key])
        return first.scale * rows[0] / sum(rows)

    def _add_up_sparse(self, gradients: Sequence[Any]) -> None:
        """The sum must have just the rows that some rank has touched: a lazy optimizer leaves the others alone."""
        if gradients:
            every = self._meeting.gather([internals.rows_of(each) for each in gradients])
            for place, gradient in enumerate(gradients):
                ids = functools.reduce(np.union1d, [each[place][0] for each in every])
                values = np.zeros((len(ids), *gradient.shape[1:]), gradient.dtype)
                for own_ids, own_values in (each[place] for each in every):
                    values[np.searchsorted(ids, own_ids)] += own_values
                internals.row_sparse(ids, values, gradient.shape).copyto(gradient)


def _is_loose(parameter: Any) -> bool:
    return learners.has_value(parameter) and not learners.trainer_of(parameter)


def _hash(arrays: dict[Any, Any]) -> int:
    digest = xxhash.xxh3_64()
    for array in arrays.values():
        digest.update(array.asnumpy().tobytes())
    return digest.intdigest()


def _zero(gradient: Any) -> None:
    with mx.autograd.pause():
        mx.nd.zeros_like(gradient.as_nd_ndarray(), out=gradient.as_nd_ndarray())


def _is_one(factor: float) -> bool:
    return abs(factor - 1) < 1e-12


def _sum_over_devices(gradients: Sequence[Any], factor: float) -> Any:
    """Moves it all into the first device's array, which it returns. MXNet then adds the others' zeros to that."""
    total, *others = [each.as_nd_ndarray() for each in gradients]
    is_one = _is_one(factor)
    if others or not is_one:
        with mx.autograd.pause():
            for other in others:
                mx.nd.elemwise_add(total, other.as_in_context(total.context)).copyto(total)
                _zero(other)
            if not is_one:
                (total * factor).copyto(total)
    return total
