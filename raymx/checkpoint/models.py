"""Finding the newest or the best model among a run's checkpoints."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raymx.checkpoint import format
from raymx.checkpoint.archive import Found, figure_of, first_whole, newest, storage_errors
from raymx.checkpoint.folder import Folder
from raymx.errors import InputError, listing


def _runs(folder: Folder) -> dict[str, dict[str, Any]]:
    """What each readable manifest says of the run, oldest first."""
    runs = {}
    with storage_errors(f"read {folder.shown}"):
        for name in folder.checkpoints():
            with contextlib.suppress(format.Damaged):
                runs[name] = format.read_manifest(folder, name)["run"]
    return runs


def ranked(folder: Folder) -> list[str]:
    """The checkpoints that have the figure of `Checkpoints(best=)`, best first. The newest names that figure."""
    runs = _runs(folder)
    rule = next((run.get("best") for run in reversed(runs.values())), None)
    return _best_first(runs, rule["figure"], rule["is_higher_better"]) if rule else []


def ranked_by(folder: Folder, figure: str, *, is_higher_better: bool) -> list[str]:
    return _best_first(_runs(folder), figure, is_higher_better)


def _best_first(runs: dict[str, dict[str, Any]], figure: str, is_higher_better: bool) -> list[str]:
    figures = {name: figure_of(run, figure) for name, run in runs.items()}
    scored = [name for name, value in figures.items() if not math.isnan(value)]
    return sorted(scored, key=figures.__getitem__, reverse=is_higher_better)


def find(folder: Folder, which: int | str | None, warn: Callable[[str], None]) -> Found:
    """`which` is "best", an epoch whose end has been kept, or None for the newest."""
    if which is None or not folder.checkpoints():
        found = newest(folder, warn)
        missing = "has no checkpoint. Give a Trainer's checkpoint folder, or the --out of raymx train."
    elif which == "best":
        found = first_whole(folder, ranked(folder), warn, format.read)
        missing = "names no best checkpoint. Train with Checkpoints(best=...), or load an epoch by its number."
    else:
        epochs = {name: run.get("epoch", 0) for name, run in _runs(folder).items() if not run.get("nbatch")}
        found = first_whole(folder, [name for name in reversed(epochs) if epochs[name] == which], warn, format.read)
        missing = (
            f"has no checkpoint of epoch {which}. It has those of: {listing(sorted({*epochs.values()})) or 'none'}."
        )
    if not found:
        raise InputError(f"{folder.shown} {missing}")
    return found


def copy_model_files(folder: Folder, found: Found, into: str) -> Path:
    """Returns their prefix."""
    if f"{format.PREFIX}-symbol.json" not in found.manifest["files"]:
        raise InputError(
            f"{folder.shown} is the run of a Block that has no symbol. Give that Block its values with "
            f"load_parameters, from the .params file in {folder.show(found.name)}."
        )
    for file in found.manifest["files"]:
        if file.startswith(format.PREFIX) and Path(file).name == file:
            with storage_errors(f"read {folder.shown}"):
                Path(into, file).write_bytes(folder.read(found.name, file))
    return Path(into, format.PREFIX)
