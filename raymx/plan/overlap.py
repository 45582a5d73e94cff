"""The order in which shards travel, so that the wire is busy while the passes run.

Tensors lie in the order of the forward pass. So weights go first to last, and gradients last to first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from raymx.plan.layout import Layout, Shard, Sharding

LEAST_SHARD_VALUES = 1 << 18  # Below this, a further message costs more than it hides.
_MOST_SHARDS = 32


class EarlyShards(NamedTuple):
    """Shards that can leave as soon as the gradients of `keys` are there."""

    shards: list[int]
    keys: list[int]


def pays(layout: Layout, servers: int) -> bool:
    return servers > 1 and layout.gradient_size >= 2 * LEAST_SHARD_VALUES


def count_shards(layout: Layout, servers: int, sharding: Sharding) -> int:
    """Server i owns shards i, i + servers and so on, so that every link has work from each part of a pass."""
    is_uniform = all(layout.tensors[key].dtype == layout.gradient_dtype for key in layout.keys("dense"))
    if servers == 1 or sharding != "anywhere" or not is_uniform:
        return servers
    return servers * max(1, min(_MOST_SHARDS, layout.gradient_size // LEAST_SHARD_VALUES) // servers)


def frames_the_pass(layout: Layout, shard: Shard) -> bool:
    """Aux states and sparse rows are needed before a pass begins, and their change is known only when it is over."""
    return any(layout.tensors[piece.key].kind in ("aux", "sparse") for piece in shard.pieces)


def gradient_stages(layout: Layout, shards: Sequence[Shard]) -> list[EarlyShards]:
    """The shards that may leave during the backward pass. The first shard waits for the end of it anyway."""
    early = [at for at in range(len(shards) - 1, 0, -1) if not frames_the_pass(layout, shards[at])]
    size = len(early) // _MOST_SHARDS + 1
    runs = [early[at : at + size] for at in range(0, len(early), size)]
    return [EarlyShards(run, sorted({piece.key for at in run for piece in shards[at].moving})) for run in runs]


def weight_needs(shards: Sequence[Shard]) -> dict[frozenset[int], list[int]]:
    """The tensors that a step changes, by the shards that they lie in."""
    shards_of_key: dict[int, set[int]] = {}
    for at, shard in enumerate(shards):
        for piece in shard.moving:
            shards_of_key.setdefault(piece.key, set()).add(at)
    needs: dict[frozenset[int], list[int]] = {}
    for key, places in shards_of_key.items():
        needs.setdefault(frozenset(places), []).append(key)
    return needs
