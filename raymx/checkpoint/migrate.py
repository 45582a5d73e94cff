"""Reads a Trainer's checkpoint of any release in today's form. tests/fixtures has one of each."""

from typing import Any

from raymx.checkpoint import format
from raymx.checkpoint.folder import Folder
from raymx.state import nesting
from raymx.state.snapshot import Snapshot


def read(folder: Folder, name: str, *, maps: bool) -> tuple[dict[str, Any], Snapshot]:
    """Like `format.read`. The run's `settings` stay as they are, since what they lack cannot be compared."""
    manifest, snapshot = format.read(folder, name, maps=maps)
    run = manifest["run"]
    if manifest["format"] == 1:
        run["callback_states"] = {key: _from_plain_json(state) for key, state in run.pop("callbacks").items()}
    # Release 0.1.0 divided a mean by the rows too, and a run that it began goes on that way.
    run["splitting"] = {"whole_batches": False, "kept_because": "", "is_mean": False} | run.get("splitting", {})
    run.setdefault("changes", {})
    run.setdefault("changed_network", None)
    return manifest, snapshot


def _from_plain_json(state: Any) -> dict[str, Any]:
    form, _ = nesting.flatten(state)
    return {"form": form, "arrays": []}
