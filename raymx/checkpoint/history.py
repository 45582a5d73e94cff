"""A run's history, stored so that a checkpoint costs the same however many epochs came before it.

A manifest holds the last few epochs. Earlier ones are in pages, which all of a run's checkpoints share. A page is
written once, and names the page before it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raymx.checkpoint import format
from raymx.checkpoint.folder import Folder

PAGES = "history"
PAGE_EPOCHS = 32


class HistoryPages:
    """The files that hold the figures of a run's earlier epochs."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._newest: dict[str, Any] | None = None  # A page's file, size and hash, and the epochs up to its end.

    def store(self, history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Writes the pages that have filled up, and returns what the manifest's `run` is to hold."""
        stored = self._newest["epochs"] if self._newest else 0
        while len(history) - stored > PAGE_EPOCHS:
            page = json.dumps({"history": history[stored : stored + PAGE_EPOCHS], "earlier_history": self._newest})
            stored += PAGE_EPOCHS
            file = f"{stored:06d}-{hashlib.sha256(page.encode()).hexdigest()[:12]}.json"
            self._newest = {"file": file, "epochs": stored, **self._folder.write([page.encode()], PAGES, file)}
        return {"history": history[stored:], "earlier_history": self._newest}

    def load(self, run: Mapping[str, Any], warn: Callable[[str], None]) -> list[dict[str, Any]]:
        """The whole history. Training does not depend on it, so a damaged page is no reason to refuse a checkpoint."""
        self._newest = run.get("earlier_history")
        pages = [run]
        while earlier := pages[-1].get("earlier_history"):
            try:
                pages.append(json.loads(bytes(format.read_checked(self._folder, PAGES, earlier["file"], earlier))))
            except format.Damaged as damage:
                warn(
                    f"in {self._folder.show(PAGES)}, {damage}. The run goes on, but its history lacks the first "
                    f"{earlier['epochs']} epochs."
                )
                self._newest = None
                break
        return [epoch for page in reversed(pages) for epoch in page["history"]]
