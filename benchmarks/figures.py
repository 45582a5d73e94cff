"""The last figures of each benchmark, kept in runs/benchmarks for the cost model and the chart."""

import json
import sys
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parents[1] / "runs/benchmarks"


def save(name: str, figures: Any) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(figures))


def load(name: str) -> Any:
    if not (path := FOLDER / f"{name}.json").exists():
        sys.exit(f"there are no figures for {name!r} yet. `make bench` measures them.")
    return json.loads(path.read_text())
