"""Iterables of batches, which the driver reads."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx

from raymx import seeding
from raymx.batch import Batch, Sample, Signature
from raymx.data.arrays import common_rows, is_array, name_inputs, numeric
from raymx.data.source import Schema
from raymx.errors import InputError, listing
from raymx.mxnet_private import iterators

MOST_HELD_BYTES = 256 << 20
_MOST_REMEMBERED = 4
_usages: "weakref.WeakKeyDictionary[Any, Usage]" = weakref.WeakKeyDictionary()
_END = object()


class Pass:
    """One pass over an iterator. Before another reader resets the iterator, it reads what is left into memory."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._held: deque[Batch] = deque()

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Batch:
        return self._held.popleft() if self._held else next(self._batches)

    def hold_the_rest(self) -> None:
        nbytes = 0
        for batch in self._batches:
            self._held.append(batch)
            if (nbytes := nbytes + batch.nbytes) > MOST_HELD_BYTES:
                raise InputError(
                    "this iterator is in the middle of a training pass, and more than "
                    f"{MOST_HELD_BYTES >> 20} MiB of that pass are left. Score or predict with an iterator of its own."
                )


@dataclass
class Usage:
    """How far one iterator has been read, and which of its batches have been trained on."""

    training_pass: "weakref.ref[Pass] | None" = None
    # The rest is for a generator. What was read from it and not trained on waits here for the next `fit`.
    unused: list[Batch] = field(default_factory=list)
    used: int = 0
    names: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())

    def set_training_pass(self, batches: "Pass | None") -> None:
        self.training_pass = None if batches is None else weakref.ref(batches)

    def note_read(self, batch: Batch, names: tuple[tuple[str, ...], tuple[str, ...]]) -> None:
        self.unused.append(batch)
        self.names = names

    def note_used(self, batch: Batch) -> None:
        self.unused[:] = [each for each in self.unused if each is not batch]
        self.used += 1


_recent: deque[tuple[Any, Usage]] = deque(maxlen=_MOST_REMEMBERED)


def usage_of(iterator: Any) -> Usage:
    try:
        return _usages.setdefault(iterator, Usage())
    except TypeError:  # Built-in iterators, such as `map` and `zip`, cannot be referred to weakly.
        if not any(known is iterator for known, _ in _recent):
            _recent.append((iterator, Usage()))
        return next(usage for known, usage in _recent if known is iterator)


class Stream:
    """Batches in the order that their iterable gives them, less any padding."""

    _last_reset: object = None  # Stands for the latest pass over any iterator that has to be reset.

    def __init__(self, iterable: Any, signature: Signature, schema: Schema) -> None:
        self.iterable = iterable
        self.schema = schema
        self.default_bucket = getattr(iterable, "default_bucket_key", None)
        self.once_only = isinstance(iterable, Iterator) and not hasattr(iterable, "reset")
        sampler = getattr(iterable, "_batch_sampler", None)
        self.has_fixed_batch_size = bool(getattr(iterable, "batch_size", 0) or hasattr(sampler, "_batch_size"))
        self._usage = usage_of(iterable) if self.once_only or hasattr(iterable, "reset") else Usage()
        self.data_names, self.label_names = self._usage.names if self._usage.unused else ((), ())
        self._signature = signature
        self._is_training = False
        self._begun: Iterator[Batch] | None = None
        self._begun_at: tuple[object, str] = (None, "")  # The reset and the random state.
        self._first: Batch | None = None
        self._random_states: dict[int, str] = {}

    def sample(self) -> Sample:
        if self._first is None:
            random_state = self.save_state()
            batches = self._begin(0)
            if (first := next(batches, None)) is None:
                raise InputError("the data are empty: the iterator yields no batch")
            self._first = self._as_sample(first)
            self._begun = itertools.chain([first], batches)
            self._begun_at = (Stream._last_reset, random_state)
        shapes = None
        if self.default_bucket is not None:
            descs = [*self.iterable.provide_data, *(self.iterable.provide_label or ())]
            shapes = tuple(tuple(desc[1]) for desc in descs)
        return Sample(self.data_names, self.label_names, self._first, self._first.rows, shapes)

    def _as_sample(self, first: Any) -> Batch:
        return first

    def forget_sample(self) -> None:
        """The next pass starts afresh."""
        self._begun = None

    def save_state(self) -> str:
        """What the next pass's order follows from: NumPy's and Python's generators, and the iterator's last order."""
        return f"{seeding.save_state()}\n{iterators.save_order(self.iterable)}"

    def restore_state(self, saved: str | None, data_pass: int, *, is_under_way: bool, is_wound: bool) -> None:
        """Makes the next pass the one that began in that state. `is_wound`: the passes before it have been read."""
        generators, _, order = (saved or "").partition("\n")
        if iterators.shuffles_its_last_order(self.iterable) and not order:  # A seeded script comes to it again.
            if data_pass == 0:
                return
            for _ in range(0 if is_wound else data_pass - 1):
                self.iterable.reset()
        if generators:
            self.forget_sample()
            seeding.restore_state(generators)
            iterators.restore_order(self.iterable, order)

    def begin_training(self) -> None:
        """From now on a generator's batches count as used only when `mark_used` says so."""
        self._is_training = True

    def batches(self, data_pass: int = 0) -> Iterator[Batch]:
        """One pass. The first goes on from the sample, unless another reader may have moved the iterator since."""
        reset, random_state = self._begun_at
        begun = None if hasattr(self.iterable, "reset") and reset is not Stream._last_reset else self._begun
        self._begun = None
        self._random_states = {
            number: state for number, state in self._random_states.items() if number == data_pass - 1
        }
        self._random_states[data_pass] = random_state if begun else self.save_state()
        batches = Pass(begun or self._begin(data_pass))
        if self._is_training:
            self._usage.set_training_pass(batches)
            return batches
        return (self.mark_used(batch) for batch in batches)

    def random_state_at(self, data_pass: int) -> str | None:
        return self._random_states.get(data_pass)

    @property
    def used(self) -> int:
        """The batches of a generator that have been used, by any `fit`."""
        return self._usage.used

    def mark_used(self, batch: Batch) -> Batch:
        if self.once_only:
            self._usage.note_used(batch)
        return batch

    def end_training(self) -> None:
        self._usage.set_training_pass(None)

    def _begin(self, data_pass: int) -> Iterator[Batch]:
        under_way = None if self._is_training or not self._usage.training_pass else self._usage.training_pass()
        if under_way and self.once_only:
            raise InputError("this generator is being trained on, and can be read only once. Pass other data.")
        if under_way:
            under_way.hold_the_rest()
        if hasattr(self.iterable, "reset"):
            Stream._last_reset = object()
        return self._read_once() if self.once_only else self._read(data_pass)

    def _read_once(self) -> Iterator[Batch]:
        yield from [] if self._first and self._is_training else list(self._usage.unused)
        for batch in self._read(0):
            self._usage.note_read(batch, (self.data_names, self.label_names))
            yield batch

    def _items(self) -> Iterator[Any]:
        if isinstance(self.iterable, mx.io.MXDataIter):
            return _from_the_first_row(self.iterable)
        if hasattr(self.iterable, "reset"):
            self.iterable.reset()
        return iter(self.iterable)

    def _read(self, data_pass: int) -> Iterator[Batch]:
        rolls_over = getattr(self.iterable, "last_batch_handle", "") == "roll_over"  # Its `pad` counts real rows.
        with seeding.generators:
            items = self._items()
        while True:
            with seeding.generators:
                if (item := next(items, _END)) is _END:
                    return
            batch = self._convert(item)
            pad = item.pad or 0 if isinstance(item, mx.io.DataBatch) and not rolls_over else 0
            if batch.rows > pad:
                yield batch.pick(slice(0, batch.rows - pad)) if pad else batch

    def _convert(self, item: Any) -> Batch:
        data: Any
        labels: Any
        signature = self._signature
        layouts = {}
        bucket = None
        if isinstance(item, mx.io.DataBatch):
            data, data_axes = self._by_description(item, "data", signature.data)
            labels, label_axes = self._by_description(item, "label", signature.labels)
            layouts = {"data": data_axes, "label": label_axes}
            bucket = item.bucket_key
        elif isinstance(item, tuple | list):
            if len(item) == 2 and not all(map(is_array, item)):
                data, labels = item
            else:
                count = signature.count_data(len(item))
                data = list(item[:count])
                labels = list(item[count:])
        elif isinstance(item, Mapping) or is_array(item):
            data = item
            labels = None
        else:
            raise InputError(f"a batch must be a DataBatch, a tuple, a dict or an array, not a {type(item).__name__}")
        data, labels = name_inputs(data, labels, signature)
        if self.data_names and (tuple(data), tuple(labels)) != (self.data_names, self.label_names):
            raise InputError(f"a batch has the inputs {listing(data | labels)}, unlike the first batch")
        self.data_names = tuple(data)
        self.label_names = tuple(labels)
        arrays = {name: numeric(name, array).copy() for name, array in (data | labels).items()}  # It may reuse them.
        axes = [*(layouts.get("data") or [0] * len(data)), *(layouts.get("label") or [0] * len(labels))][: len(arrays)]
        common_rows(arrays, axes)
        return Batch(list(arrays.values()), axes, bucket)

    def _by_description(self, item: Any, kind: str, wanted: tuple[str, ...] | None) -> tuple[list[Any], list[int]]:
        """The arrays of a DataBatch and their batch axes: by name where the names are the network's, else in order."""
        arrays = list(getattr(item, kind) or ())
        descs = getattr(item, f"provide_{kind}", None) or getattr(self.iterable, f"provide_{kind}", None) or []
        if len(descs) != len(arrays):
            return arrays, []
        names = [desc[0] for desc in descs]
        order = [names.index(name) for name in wanted] if wanted and set(wanted) <= set(names) else range(len(arrays))
        axes = [max(0, mx.io.DataDesc.get_batch_axis(getattr(desc, "layout", None))) for desc in descs]
        return [arrays[at] for at in order], [axes[at] for at in order]


def _from_the_first_row(iterator: Any) -> Iterator[Any]:
    """With round_batch, a C++ iterator pads its last batch with the first rows, and starts the next pass after them.

    A second reset rewinds it, unless the file is so short that its prefetching thread has come round again meanwhile.
    """
    for _ in range(iterator.batch_size + 1):
        iterator.reset()
        iterator.reset()
        first = next(iterator, None)
        if first is None or first.index is None or not 0 < first.index[0] < iterator.batch_size:
            break
    return _padded_at_the_end_only(itertools.chain([first] if first else [], iterator))


def _padded_at_the_end_only(batches: Iterator[Any]) -> Iterator[Any]:
    """ImageRecordIter recycles its batches, and one that was once the last of a pass keeps that `pad` for good."""
    copies = (
        mx.io.DataBatch([each.copy() for each in batch.data], [each.copy() for each in batch.label], batch.pad)
        for batch in batches
    )
    for batch, following in itertools.pairwise(itertools.chain(copies, [None])):
        assert batch
        batch.pad = 0 if following else batch.pad
        yield batch
