"""One group of a store's keys on a rank: its flat buffers, and its rounds."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec
import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.errors import listing
from raymx.kvstore.client import Client
from raymx.kvstore.errors import answers, error_of
from raymx.mxnet_private import gate
from raymx.mxnet_private.arrays import rows_of, view
from raymx.plan.gradients import Part, Rows, no_rows
from raymx.wire.codec import codec_of
from raymx.wire.packet import Packet
from raymx.worker.home import GradientBuffers, Home

_LEAST_SHARED_BYTES = 1 << 15  # Anything smaller is quicker through the socket.


def gradient_rows(gradient: Any) -> Rows:
    if gradient.stype == "row_sparse":
        return Rows(*rows_of(gradient))
    return Rows(np.arange(len(gradient)), gradient.asnumpy())


class RankGroup:
    """A rank's view of one group of keys.

    Keys are given by their place in the group.

    A push copies into the gradient buffer. MXNet's engine then holds that and `sources` until the round's result is
    there, so a pull is just a copy from `sources`, and neither call waits.
    """

    def __init__(self, client: Client, spec: m.GroupSpec, residuals: dict[m.Key, np.ndarray]) -> None:
        self.spec = spec
        self.codec = codec_of(spec)
        self.queued_rounds = 0  # Those that the script has asked for.
        self.rounds = 0  # Those whose Push has been sent.
        self.is_mirrored = spec.keys[0].is_mirrored
        self.sources: list[Any] = []  # By key, the NDArray that a pull copies from.
        self._client = client
        self._begin = client.begun.result()
        layout = self.codec.layout
        self._layout = layout
        home = spec.homes[self._begin.rank]
        is_near = client.net.is_near(home) and layout.nbytes >= _LEAST_SHARED_BYTES
        self._home = Home(client.net, self.codec, home, is_near=is_near, group=spec.number)
        self._buffers = GradientBuffers(layout)
        self._flat = self._buffers[0] if is_near else np.zeros(layout.gradient_size, layout.gradient_dtype)
        self._outboxes = {key: view(layout.gradient(self._flat, key)) for key in layout.keys("dense")}
        self._values: list[np.ndarray] = []  # The memory of `sources`.
        self._residuals = residuals
        self._pushed: Sequence[int] = ()  # The keys of the last round.
        self._release: gate.Release | None = None  # Ends the wait for the open round.

    def subscribe(self) -> None:
        """Returns when the group's first values are here."""
        error: Future[str] = Future()
        self._client.add_group(self)
        self._client.net.wake(
            lambda: self._open(error.set_result, partial(self._home.subscribe, self._begin.generation))
        )
        if error.result():
            raise error_of(error.result())
        weights = self._home.weights if self.is_mirrored else np.zeros(self._layout.nbytes, np.uint8)
        assert weights is not None
        self._values = self._layout.values(weights)
        self.sources = [view(value) for value in self._values]

    @property
    def is_outdated(self) -> bool:
        """Whether its tensors are cut, and the optimizer of its next round needs them whole."""
        return self.spec.is_cut and self.is_past(self._client.whole_stores.get(self.spec.store))

    def is_past(self, change: m.KeepWhole | None) -> bool:
        return change is not None and self.queued_rounds >= change.rounds.get(self.spec.number, 0)

    def push(self, gradients: Mapping[int, Any], terms: Callable[..., m.UpdateSettings], priority: int) -> None:
        """Queues one round. `terms` is given the fields that follow from the gradients."""
        self.queued_rounds += 1
        if not self.spec.is_async:
            self._client.tick()
        sparse = {key: self._rows_of(key, gradients.get(key)) for key in self._layout.keys("sparse")}
        touched = {}
        for key, gradient in gradients.items():
            if key in self._outboxes:
                if (stype := gradient.stype) == "row_sparse":
                    touched[key] = gradient.indices.asnumpy().tolist()
                (gradient if stype == "default" else gradient.tostype("default")).copyto(self._outboxes[key])
        idle = [key for key in range(len(self.sources)) if key not in gradients]
        send = partial(self._send, list(gradients), sparse, terms(idle=idle, touched=touched))
        held = [*self.sources, *self._outboxes.values()]
        gate.hold(held, priority, lambda release: self._client.net.wake(lambda: self._open(release, send)))

    def _rows_of(self, key: int, gradient: Any) -> Rows:
        dtype = self._layout.gradient_dtype
        if gradient is None:
            return no_rows(self._layout.tensors[key].shape, dtype)
        ids, values = gradient if isinstance(gradient, Rows) else gradient_rows(gradient)
        return Rows(ids, values.astype(dtype, copy=False))

    def pull(self, targets: Mapping[int, Sequence[Any]], priority: int) -> None:
        if not self.is_mirrored:
            self._refresh(list(targets), priority)
        for place, arrays in targets.items():
            for array in arrays:
                self.sources[place].copyto(array)

    def _refresh(self, keys: list[int], priority: int) -> None:
        """Queues a fetch of these keys into `sources`, for a group that is not mirrored."""

        def receive(release: gate.Release, packet: Packet) -> None:
            for key, value in zip(keys, packet.arrays):
                np.copyto(self._values[key], value)
            release(packet.message.error)

        fetch = partial(m.Fetch, group=self.spec.number, keys=keys)
        held = [self.sources[key] for key in keys]
        gate.hold(held, priority, lambda release: self._client.ask(self._home.name, fetch, partial(receive, release)))

    def rows(self, key: int, ids: np.ndarray | None = None) -> np.ndarray:
        """A copy of these rows of a key, or of all of it, after this rank's own pushes."""
        return self.ask_for_rows(key, ids)()

    def ask_for_rows(self, key: int, ids: np.ndarray | None) -> Callable[[], np.ndarray]:
        """Returns a function that waits for the answer, so that several servers can be asked at once."""
        self.wait()
        if self.is_mirrored or (ids is not None and not len(ids)):
            return lambda: self._values[key].copy() if ids is None else self._values[key][ids]
        fetch = partial(m.Fetch, group=self.spec.number, keys=[key])
        call = self._client.call(self._home.name, fetch, [] if ids is None else [ids])
        return lambda: answers([call])[0].arrays[0]

    def wait(self) -> None:
        self.sources[0].wait_to_read()

    # The rest runs on the client's listening thread.

    @property
    def is_waiting(self) -> bool:
        return self._release is not None

    def _open(self, release: gate.Release, send: Callable[[], None]) -> None:
        self._release = release
        if not self._client.failure:
            send()
        self.check_round()

    def _send(self, keys: list[int], sparse: Mapping[int, Rows], terms: m.UpdateSettings) -> None:
        self.rounds += 1
        self._pushed = keys
        self.codec.compress_gradients(terms.compression)
        if self.codec.compressor:
            for key in self._outboxes.keys() & keys:
                self._compress(key)
        rank = self._begin.rank
        if self.spec.is_async:  # Each push is a round of its own.
            push = partial(self._home.push, ticket=rank, total=1, at_home=1)
            part = Part((0, 1), self._flat, sparse)
        else:
            at_home = self.spec.homes.count(self._home.name)
            push = partial(self._home.push, ticket=self.rounds, total=self._begin.size, at_home=at_home)
            part = Part((rank, rank + 1), self._flat, sparse)
        push([(0, part)], self._buffers.segments, terms=[terms])

    def _compress(self, key: int) -> None:
        """Rounds a gradient as the wire would, so that the result does not depend on where its server is."""
        compressor = self.codec.compressor
        gradient = self._layout.gradient(self._flat, key).reshape(-1)
        if compressor.quantizes:
            name = self.spec.keys[key].key
            if name not in self._residuals:
                self._residuals[name] = np.zeros_like(gradient)
            compressor.quantize(gradient, self._residuals[name])
        else:
            compressor.decode(compressor.encode(gradient), gradient)

    def take(self, packet: Packet) -> None:
        self._home.take(packet)
        if isinstance(packet.message, m.Weights) and packet.message.step >= self.rounds:
            self._close("")

    def check_round(self) -> None:
        """Fails the open round if it can never be complete."""
        if self._client.failure:
            self._close(self._client.failure)
        stopped = self._client.stopped.values() if self._release and not self.spec.is_async else ()
        if behind := [each for each in stopped if each.rounds.get(self.spec.number, 0) < self.rounds]:
            exited = [each for each in behind if each.has_exited]
            self._client.fail(
                f"{'DeadNodeError' if exited else 'StoreError'}: the ranks push different numbers of times: rank "
                f"{self._begin.rank} pushed key {listing((self.spec.keys[key].key for key in self._pushed), 3)} once "
                f"more than rank {listing(each.rank for each in exited or behind)}, which "
                f"{'has exited' if exited else 'waits for something else'}. Give every rank the same number of batches."
            )

    def _close(self, error: str) -> None:
        if release := self._release:
            self._release = None
            release(error)


class CutTable:
    """A large row-sparse key whose rows lie on several servers.

    It serves as a RankGroup whose only key is the whole table.
    """

    def __init__(self, client: Client, parts: Sequence[RankGroup]) -> None:
        self.parts = parts
        edges = np.cumsum([0, *(part.spec.keys[0].shape[0] for part in parts)]).tolist()
        self.spans = list(map(slice, edges, edges[1:]))
        first = parts[0].spec
        whole = msgspec.structs.replace(first.keys[0], shape=(edges[-1], *first.keys[0].shape[1:]))
        self.spec = msgspec.structs.replace(first, keys=[whole])
        self._client = client

    @property
    def is_outdated(self) -> bool:
        """Whether the optimizer of its next round needs it whole."""
        return self.parts[0].is_past(self._client.whole_tables.get(self.spec.store))

    def push(self, gradients: Mapping[int, Any], terms: Callable[..., m.UpdateSettings], priority: int) -> None:
        ids, values = gradient_rows(gradients[0])
        for part, span in zip(self.parts, self.spans):
            within = slice(*np.searchsorted(ids, [span.start, span.stop]))
            part.push({0: Rows(ids[within] - span.start, values[within])}, terms, priority)

    def pull(self, targets: Mapping[int, Sequence[Any]], priority: int) -> None:
        dense = [
            array if array.stype == "default" else mx.nd.empty(array.shape, dtype=array.dtype) for array in targets[0]
        ]
        for part, span in zip(self.parts, self.spans):
            part.pull({0: [array[span] for array in dense]}, priority)
        for array, target in zip(dense, targets[0]):
            if array is not target:
                array.copyto(target)

    def rows(self, key: int, ids: np.ndarray | None = None) -> np.ndarray:
        """The ids are sorted."""
        asked = []
        for part, span in zip(self.parts, self.spans):
            own = None if ids is None else ids[slice(*np.searchsorted(ids, [span.start, span.stop]))] - span.start
            asked.append(part.ask_for_rows(0, own))
        return np.concatenate([answer() for answer in asked])

    def wait(self) -> None:
        for part in self.parts:
            part.wait()
