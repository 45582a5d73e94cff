"""Whether a checkpoint may be resumed with the settings at hand."""

from collections.abc import Mapping, Sequence
from typing import Any

from raymx.errors import CheckpointError
from raymx.plan.layout import Tensor

_ROWS = "so rows would be skipped or repeated"
_NOTED = ("num_epoch", "clip_global_norm", "normalize_by", "sync_batch_norm")
_FIXED = {
    "optimizer": "whose state means nothing to another",
    "batch_size": _ROWS,
    "rows": _ROWS,
    "classes": "so the outputs would mean something else",
    "features": "so the inputs would mean something else",
    "seed": _ROWS,
    "shuffle": _ROWS,
    "epoch_size": _ROWS,
}


def check_resumable(
    path: str, manifest: Mapping[str, Any], settings: Mapping[str, Any], tensors: Sequence[Tensor]
) -> list[str]:
    """Raises if it may not. Otherwise, says what has changed."""
    saved = manifest["run"]["settings"]
    start_over = "Checkpoints(..., resume=False) to start over"
    if difference := _other_network(manifest["tensors"], tensors, saved["network"], settings["network"]):
        raise CheckpointError(
            f"cannot resume from {path}: it was saved with another network: {difference}. "
            f"Use the same network, another folder, or {start_over}."
        )
    for name, consequence in _FIXED.items():
        is_open = name == "batch_size" and None in (saved[name], settings[name])  # Such an iterator's batches vary.
        if saved.get(name, settings[name]) != settings[name] and not is_open:
            way_out = "Use the same data" if name in ("rows", "classes", "features") else f"Pass {name}={saved[name]!r}"
            raise CheckpointError(
                f"cannot resume from {path}: it was saved with {name}={saved[name]!r}, but this run has "
                f"{settings[name]!r}, {consequence}. {way_out}, or {start_over}."
            )
    before = saved["optimizer_params"] | {name: saved.get(name) for name in _NOTED}
    before["sync_batch_norm"] = bool(before["sync_batch_norm"])
    now = settings["optimizer_params"] | {name: settings[name] for name in _NOTED}
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [f"{name} was {before.get(name)!r} and is now {now.get(name)!r}" for name in changed]


def other_order(path: str, why_not_again: str) -> CheckpointError:
    return CheckpointError(
        f"cannot resume from {path}: the first batches of this epoch are not the ones that were trained on, so some "
        f"rows would come twice and some not at all, and {why_not_again}. Give the batches in the same order as then, "
        "or pass Checkpoints(..., resume=False) to start over."
    )


def _other_network(saved: Sequence[Mapping[str, Any]], tensors: Sequence[Tensor], was: str, now: str) -> str | None:
    """Tensors are matched by their place, since automatic names depend on what else the process has built."""
    if len(saved) != len(tensors):
        return f"it has {len(saved)} parameters, and this one {len(tensors)}"
    for entry, tensor in zip(saved, tensors):
        shape = tuple(entry["value"]["shape"])
        dtype = entry["value"]["dtype"]
        if (shape, dtype) != (tensor.shape, tensor.dtype):
            return (
                f"its {entry['name']!r} is {dtype} {shape}, but here {tensor.name!r} is {tensor.dtype} {tensor.shape}"
            )
    return None if was == now else f"the layers differ (fingerprint {was[:12]} there, {now[:12]} here)"
