"""Reads the checkpoints of any release in today's form. tests/fixtures has one of each."""

import dataclasses
from typing import Any

import msgspec

from raymx.checkpoint import format, script_format
from raymx.checkpoint.folder import Folder
from raymx.shipping.tasks import Call, Script
from raymx.state.snapshot import ScriptSnapshot, Snapshot


def read(folder: Folder, name: str, *, maps: bool) -> tuple[dict[str, Any], Snapshot]:
    """Like `format.read`. The run's `settings` stay as they are, and `unknown_settings` names what they lack."""
    manifest, snapshot = format.read(folder, name, maps=maps)
    run = manifest["run"]
    if manifest["format"] == 1:
        run["callback_states"] = {key: _from_plain_json(state) for key, state in run.pop("callbacks").items()}
    # Release 0.1.0 divided a mean by the rows too, and a run that it began goes on that way.
    run["splitting"] = {"whole_batches": False, "kept_because": "", "is_mean": False} | run.get("splitting", {})
    run["unknown_settings"] = [name for name in ("data", "earlier_fits") if name not in run["settings"]]
    if " at 0x" in run["settings"]["optimizer_params"].get("lr_scheduler", ""):  # The address of a part of it.
        run["unknown_settings"].append("lr_scheduler")
    run.setdefault("changes", {})
    run.setdefault("changed_network", None)
    return manifest, snapshot


def _from_plain_json(state: Any) -> dict[str, Any]:
    from raymx.state import nesting  # It imports MXNet, which a script's launcher does without.

    form, _ = nesting.flatten(state)
    return {"form": form, "arrays": []}


def read_script(
    folder: Folder, name: str, *, task: Call | Script, is_one_device: bool, has_called_shard: bool
) -> tuple[dict[str, Any], ScriptSnapshot]:
    """Like `script_format.read`, for a run of this task.

    Release 0.1.0 ran a one-device script on ranks, and so does a launcher until the script has called `shard`.
    """
    manifest, snapshot = script_format.read(folder, name)
    run = manifest["run"]
    seeds = (snapshot.loop_seed, snapshot.loop_seed)  # In format 3, `random` and MXNet have NumPy's.
    marks = [[msgspec.structs.replace(each, seeds=each.seeds or seeds) for each in own] for own in snapshot.marks]
    snapshot = dataclasses.replace(snapshot, marks=marks)
    if is_one_device and not run.get("is_one_device") and (has_called_shard or "is_one_device" not in run):
        run |= {"ranks": 1, "is_one_device": True}
        snapshot = _for_one_device(snapshot)
    run.setdefault("is_one_device", False)
    if (words := run["script"].pop("arguments", None)) is not None:
        is_same = script_format.shown_words(words, 0) == script_format.shown_words(_format_3_words(task), 0)
        run["arguments"] = script_format.shown_words(task.words() if is_same else words, run["seed"])
    return manifest, snapshot


def _format_3_words(task: Call | Script) -> list[str]:
    return [str(each) if isinstance(each, int | float | str) else type(each).__name__ for each in task.arguments]


def _for_one_device(snapshot: ScriptSnapshot) -> ScriptSnapshot:
    """Rank 0's part of what several ranks have stored, for the same script to go on from while it runs once."""
    marks = [msgspec.structs.replace(each, on_ranks=(len(snapshot.marks), each.index)) for each in snapshot.marks[0]]
    blobs = {name: snapshot.blobs[name] for each in marks for name in each.blobs}
    return ScriptSnapshot(snapshot.loop_seed, [marks], blobs, [None])
