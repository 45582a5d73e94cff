"""Whether a checkpoint may be resumed with the settings at hand."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from raymx.errors import CheckpointError
from raymx.plan.layout import Tensor
from raymx.shipping import digests

_ROWS = "so rows would be skipped or repeated"
_START_OVER = "Checkpoints(..., resume=False) to start over"
_TAKEN = ("num_epoch", "clip_global_norm", "normalize_by", "sync_batch_norm")  # With the optimizer's settings.
_FIRST_BATCH = "first batch"  # An iterator that shuffles gives another, so only a finished run is refused for it.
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
    path: str,
    manifest: Mapping[str, Any],
    settings: Mapping[str, Any],
    tensors: Sequence[Tensor],
    *,
    allows_changes: bool,
    is_own: bool,
) -> list[str]:
    """Raises if it may not. Otherwise, says what has changed. It `is_own` if this very Trainer has written it."""
    run = manifest["run"]
    saved = run["settings"]
    unknown = run.get("unknown_settings", ())  # Not stored, so not compared.
    if difference := _other_parameters(manifest["tensors"], tensors):
        raise CheckpointError(
            f"cannot resume from {path}: it was saved with another network: {difference}. "
            f"Use the same network, another folder, or {_START_OVER}."
        )
    is_finished = run["epoch"] >= settings["num_epoch"]
    if is_finished and _digest(settings) in saved.get("earlier_fits", ()):  # A script that trains in stages.
        return []
    fixed = _other_fixed(saved, settings)
    if refused := [name for name in fixed if name == "optimizer" or not allows_changes]:
        name = refused[0]
        way_out = "Use the same data" if name in ("rows", "classes", "features") else f"Pass {name}={saved[name]!r}"
        raise CheckpointError(
            f"cannot resume from {path}: it was saved with {name}={saved[name]!r}, but this run has "
            f"{settings[name]!r}, {_FIXED[name]}. {way_out}, or {_START_OVER}."
        )
    others = _other_code_and_data(saved, settings, run["changes"])
    if others and not allows_changes and (is_finished or not is_own):
        raise CheckpointError(
            f"cannot resume from {path}: {'; '.join(others[:5])}. Pass Checkpoints(..., allow_changes=True) or "
            f"--allow-changes to go on from its weights, or use another folder or {_START_OVER}."
        )
    taken = _other_takeable(saved, settings, unknown)
    unused = [each for each in taken if run["epoch"] > settings["num_epoch"] or not each.startswith("num_epoch")]
    is_unknown_stage = "earlier_fits" in unknown and run["epoch"] > settings["num_epoch"]
    if is_finished and unused and not (allows_changes or is_unknown_stage):
        raise CheckpointError(
            f"the run in {path} is finished, after {run['epoch']} epoch(s), but it is not the one that is asked for: "
            f"{'; '.join(unused)}. Raise num_epoch to go on from it, or use another folder or {_START_OVER}."
        )
    return [f"{name} was {saved[name]!r} and is now {settings[name]!r}" for name in fixed] + others + taken


def earlier_fits(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """Digests of the settings that a run has had before these."""
    return sorted({*saved.get("earlier_fits", ()), _digest(saved)} - {_digest(settings)})


def moves_rows(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Whether a place in the saved epoch stands for other rows under these settings."""
    return any(_FIXED[name] == _ROWS for name in _other_fixed(saved, settings))


def _digest(settings: Mapping[str, Any]) -> str:
    own = {name: each for name, each in settings.items() if name not in ("earlier_fits", "values", "network")}
    return digests.of_bytes([json.dumps(own, sort_keys=True).encode()])


def _other_fixed(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    names = [name for name in _FIXED if saved.get(name, settings[name]) != settings[name]]
    has_varying_batches = None in (saved["batch_size"], settings["batch_size"])
    return [name for name in names if not (name == "batch_size" and has_varying_batches)]


def _other_code_and_data(saved: Mapping[str, Any], settings: Mapping[str, Any], changed: Collection[str]) -> list[str]:
    """Only what both describe is compared, and no value that the run itself has `changed`."""
    was = saved["network"][:12]
    now = settings["network"][:12]
    found = []
    if was != now:
        found.append(f"it was saved with another network: the layers differ (fingerprint {was} there, {now} here)")
    titles = {"data": "the fingerprint of its {}", "code": "the fingerprint of the code of {}", "values": "{}"}
    for part, title in titles.items():
        before = saved.get(part, {})
        names = sorted((before.keys() & settings[part].keys()) - {_FIRST_BATCH, *changed})
        found += _differences(
            *({title.format(name): each[name] for name in names} for each in (before, settings[part]))
        )
    return found


def _other_takeable(saved: Mapping[str, Any], settings: Mapping[str, Any], unknown: Collection[str]) -> list[str]:
    def takeable(each: Mapping[str, Any]) -> dict[str, Any]:
        found = each["optimizer_params"] | {name: each.get(name) for name in _TAKEN}
        found["sync_batch_norm"] = bool(found["sync_batch_norm"])
        if "data" not in unknown:
            found["the fingerprint of the first batch"] = each["data"].get(_FIRST_BATCH)
            found["the fingerprint of eval_data"] = each["eval_data"]
        return {name: value for name, value in found.items() if name not in unknown}

    return _differences(takeable(saved), takeable(settings))


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [f"{name} was {before.get(name)!r} and is now {now.get(name)!r}" for name in changed]


def other_order(path: str, why_not_again: str) -> CheckpointError:
    return CheckpointError(
        f"cannot resume from {path}: the first batches of this epoch are not the ones that were trained on, so some "
        f"rows would come twice and some not at all, and {why_not_again}. Give the batches in the same order as then, "
        "or pass Checkpoints(..., resume=False) to start over."
    )


def _other_parameters(saved: Sequence[Mapping[str, Any]], tensors: Sequence[Tensor]) -> str | None:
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
    return None
