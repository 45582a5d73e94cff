"""One group as a server holds it: a copy of all its weights, and the optimizer's state for the shards that it holds."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from raymx import protocol as m
from raymx.optim.spec import OptimizerSpec
from raymx.optim.updater import ShardUpdater
from raymx.plan.overlap import frames_the_pass
from raymx.state.snapshot import Snapshot
from raymx.wire.codec import WireCodec
from raymx.wire.segment import Segment


class Group:
    """One group's weights and optimizer state. It outlasts generations, so a server that stays keeps its state."""

    def __init__(self, codec: WireCodec, optimizer_spec: OptimizerSpec) -> None:
        self.codec = codec
        self.layout = codec.layout
        self.optimizer_spec = optimizer_spec
        self.weights = Segment.create(self.layout.nbytes)
        self.updaters: dict[int, ShardUpdater] = {}  # By shard, in the order in which a pass needs them.
        self._shards = codec.shards(1)
        self._threads = 1
        codec.use(self.weights.bytes)

    def restore(self, owned: Sequence[int], shards: int, snapshot: Snapshot) -> None:
        self._shards = self.codec.shards(shards)
        self._make_updaters(sorted(owned, key=lambda at: not frames_the_pass(self.layout, self._shards[at])))
        for at, updater in self.updaters.items():
            updater.restore(*snapshot.share_of([self._shards[at]]))

    def use_optimizer(self, optimizer_spec: OptimizerSpec) -> None:
        """A script may set another at any time. Its state starts afresh."""
        if optimizer_spec is not self.optimizer_spec:
            self.optimizer_spec = optimizer_spec
            self._make_updaters(list(self.updaters))

    def use_threads(self, threads: int) -> None:
        self._threads = threads
        for updater in self.updaters.values():
            updater.reducer.use_threads(threads)

    def _make_updaters(self, owned: Sequence[int]) -> None:
        self.updaters = {}  # Frees the old state first.
        for at in owned:
            shard = self._shards[at]
            self.updaters[at] = ShardUpdater(self.layout, shard, self.optimizer_spec, self.weights.bytes, self._threads)

    @property
    def counts(self) -> list[int]:
        return next(iter(self.updaters.values())).counts

    def export(self, shards: Collection[int]) -> tuple[m.Holdings, list[np.ndarray]]:
        """Their share of a snapshot. The arrays are live: copy them before the next round."""
        shares = [self.updaters[at].export() for at in shards]
        chunks = [chunk for holdings, _ in shares for chunk in holdings.chunks]
        forms: dict[int, Any] = {key: form for holdings, _ in shares for key, form in holdings.forms.items()}
        return m.Holdings(chunks, forms, self.counts), [array for _, arrays in shares for array in arrays]
