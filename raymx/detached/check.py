"""Whether a script is safe to restart: it runs calmly, and then with its driver killed at random steps."""

import json
import os
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from raymx.detached import files
from raymx.detached.client import Runs
from raymx.detached.record import RunFolder, Spec, Status
from raymx.shipping.files import is_within
from raymx.variables import results

_KILLS = 3
_MOST_COPIED_BYTES = 16 << 20  # A larger file is linked.
_MOST_NAMED = 12
_LAST_LINES = 20


class Check:
    """One `raymx check`: a calm run, a killed one, and their comparison.

    Each run has a copy of the working folder, so that it finds nothing that another has written.
    """

    def __init__(self, runs: Runs, spec: Spec, scratch: Path, say: Callable[[str], None]) -> None:
        self._runs = runs
        self._spec = spec
        self._scratch = scratch
        self._say = say

    def is_safe(self) -> bool:
        self._say("running it without failures")
        if self._run("calm", []).state != "finished":
            return False
        calm = results.read(self._scratch / "calm/results")
        if not (kills := self._choose_kills()):
            self._say(
                "it takes no snapshot, so a restart begins at its start. Running it again, to see if that repeats"
            )
        else:
            self._say(f"running it with its driver killed after step(s) {', '.join(str(step) for _, step in kills)}")
        status = self._run("killed", kills)
        if status.state != "finished":
            return False
        if kills and not status.restarts:
            self._say("NOT CHECKED: it ended before a snapshot could be taken. Let it run for longer.")
            return False
        return self._compare(calm, results.read(self._scratch / "killed/results"), status.restarts)

    def _choose_kills(self) -> list[tuple[int, int]]:
        """Each is a stage and a step. A snapshot needs some steps after the one that it is asked for at."""
        spans = {int(path.stem): json.loads(path.read_text()) for path in self._scratch.glob("calm/results/*.steps")}
        stages = [stage for stage, (first, last) in spans.items() if last > first]
        chosen = random.choices(stages, k=_KILLS) if stages else []
        ends = {stage: (first + 1, first + max(1, (last - first) * 3 // 4)) for stage, (first, last) in spans.items()}
        return sorted({(stage, random.randint(*ends[stage])) for stage in chosen})

    def _compare(self, calm: dict[str, str], killed: dict[str, str], restarts: int) -> bool:
        if not calm.keys() & killed.keys():
            self._say(
                "NOT CHECKED: the script leaves no array or number in a variable, so there is nothing to compare."
            )
            return False
        differing = _differing(calm, killed)
        unsteady: list[str] = []
        if differing:
            self._say("running it without failures again, to see what differs in any case")
            if self._run("again", []).state != "finished":
                return False
            unsteady = _differing(calm, results.read(self._scratch / "again/results"))
        # A number that differs between two calm runs is taken for a time.
        unrepeated = [name for name in unsteady if not calm[name].startswith(results.NUMBER)]
        spoiled = [name for name in differing if name not in unsteady]
        if unrepeated:
            self._say(f"NOT SAFE: even two runs without failures differ, in {_named(unrepeated)}")
        elif spoiled:
            self._say(f"NOT SAFE: after {restarts} restart(s), these variables differ: {_named(spoiled)}")
        else:
            same = len(calm.keys() & killed.keys()) - len(differing)
            self._say(f"SAFE: after {restarts} restart(s), {same} arrays and numbers have the same bits")
        return not unrepeated and not spoiled

    def _run(self, name: str, kills: list[tuple[int, int]]) -> Status:
        folder = self._scratch / name
        (folder / "results").mkdir(parents=True)
        spec = msgspec.structs.replace(self._in_a_copy(folder / "work"), kills=kills, results=str(folder / "results"))
        self._runs.submit(name, True, "", spec, b"")
        status = self._runs.await_status(name, lambda status: False)
        if status.state != "finished":
            lines = (RunFolder(name).path / "log.txt").read_text(errors="replace").splitlines()
            self._say("\n".join([f"NOT SAFE: the {name} run has failed. It ended with:", *lines[-_LAST_LINES:]]))
        shutil.rmtree(self._scratch / "checkpoints", ignore_errors=True)
        return status

    def _in_a_copy(self, root: Path) -> Spec:
        spec = self._spec
        root.mkdir()
        for entry in files.listed(spec.directory):
            target = root / os.path.relpath(entry.path, spec.directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            if entry.size > _MOST_COPIED_BYTES:
                target.symlink_to(entry.path)
            else:
                shutil.copy2(entry.path, target)
        if is_within(spec.script_folder, spec.directory):
            return spec.moved_to(root)
        return msgspec.structs.replace(spec, directory=str(root))


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    """A variable that only one has was not needed after a restart."""
    return [name for name, digest in one.items() if other.get(name, digest) != digest]


def _named(names: list[str]) -> str:
    more = f"\n  and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return "".join(f"\n  {name}" for name in names[:_MOST_NAMED]) + more
