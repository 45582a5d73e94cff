"""A forward pass that begins while its weights are still on the wire."""

import contextlib
from collections.abc import Callable, Collection, Sequence

import mxnet as mx

from raymx.network.program import PendingKeys
from raymx.plan.layout import Layout, Shard
from raymx.plan.overlap import frames_the_pass, weight_needs


class ForwardOverlap:
    """Starts a forward pass while the weights are still arriving.

    The whole pass is queued in MXNet's engine, and each layer waits there for its own tensors.
    """

    def __init__(self, layout: Layout, shards: Sequence[Shard]) -> None:
        self.is_running = False
        self._needs = weight_needs(shards)
        self._needed_first = {at for at, shard in enumerate(shards) if frames_the_pass(layout, shard)}
        self._gates: dict[frozenset[int], Callable[[], None]] = {}

    def advance(self, arrived: Collection[int], begin: Callable[[PendingKeys], list[Callable[[], None]]]) -> None:
        """Starts the pass if it can, and lets in the weights of the shards that have `arrived`.

        `begin` takes the groups of keys that are still to come, and returns a callback for each, to call on arrival.
        """
        if not self.is_running and self._needed_first.issubset(arrived):
            late = [places for places in self._needs if not places.issubset(arrived)]
            self._gates = dict(zip(late, begin([self._needs[places] for places in late]) if late else ()))
            self.is_running = bool(self._gates)
        for places in [places for places in self._gates if places.issubset(arrived)]:
            self._gates.pop(places)()

    def finish(self) -> bool:
        """Let in whatever is left. Returns whether a pass is under way."""
        while self._gates:
            self._gates.popitem()[1]()
        was_running = self.is_running
        self.is_running = False
        return was_running

    def abandon(self) -> None:
        """The weights will never come. The pass runs out on whatever is there, and nobody reads its result."""
        if self.finish():
            with contextlib.suppress(mx.MXNetError):
                mx.nd.waitall()
