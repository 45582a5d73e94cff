"""What is stored of a submitted run, in its folder on the head."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from raymx.checkpoint.folder import Folder
from raymx.errors import InputError, suggest

HOME_VARIABLE = "RAYMX_HOME"
UNFINISHED = ("waiting", "running", "recovering")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_RECORD = "record.json"
_SPEC = "spec.json"
_LOG = "log.txt"
_MOST_LOG_BYTES = 4 << 20  # At one reading.


def home() -> Path:
    """Only its owner can read it: a run's folder has the environment that it was submitted with."""
    path = Path(os.environ.get(HOME_VARIABLE) or "~/.raymx").expanduser().absolute()
    path.mkdir(0o700, parents=True, exist_ok=True)
    return path


class Spec(msgspec.Struct, kw_only=True):
    """What was submitted. It is deleted once the run has finished."""

    words: list[str]  # Of `raymx submit`.
    host: str  # The address of the node that has its files. Empty if they came from another machine.
    directory: str
    script_folder: str
    script_name: str
    module: str
    code: dict[str, bytes]
    environment: dict[str, str]
    seed: int
    max_restarts: int  # After the driver's own errors.
    kills: list[tuple[int, int]] = []  # For `raymx check`, like the next: by attempt, a stage and a step.
    results: str = ""

    def moved_to(self, root: Path) -> "Spec":
        """For a copy of its working folder."""
        inside = os.path.relpath(self.script_folder, self.directory)
        script_folder = root if inside.startswith("..") else root / inside
        return msgspec.structs.replace(self, directory=str(root), script_folder=os.path.normpath(script_folder))


class Status(msgspec.Struct, kw_only=True):
    """What `raymx status --json` prints."""

    name: str
    command: str
    state: str = "waiting"
    detail: str = ""  # What it waits for, or why it has ended.
    step: int = 0
    restarts: int = 0
    workers: list[dict[str, Any]] = []
    driver: dict[str, Any] | None = None
    directory: str = ""
    exit_code: int | None = None
    submitted_at: float = 0.0
    ended_at: float | None = None


class Record(msgspec.Struct, kw_only=True):
    """A run's status, with what its next driver must be told. A field may be added, with a default."""

    status: Status
    attempts: int = 0
    errors: int = 0  # The script's own, since it was last submitted or resumed.
    is_on_head: bool = False  # It has left the node that it was submitted on.
    is_stopping: bool = False
    stages: dict[int, int | None] = {}
    count: int | tuple[int, int] | None = None
    drivers: list[tuple[str, int]] = []
    demand: dict[str, float] | None = None  # Of one worker. None until the driver has said.
    is_resizable: bool = False


class RunFolder:
    """One run's files."""

    def __init__(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise InputError(f"a run's name has up to 64 letters, digits, dots, dashes and underscores, not {name!r}")
        self.path = home() / "runs" / name
        self.files = self.path / "files"
        self.archive = self.path / "files.tar"
        self.snapshots = self.path / "snapshots"

    @staticmethod
    def names() -> list[str]:
        return sorted(path.parent.name for path in home().glob(f"runs/*/{_RECORD}"))

    @property
    def exists(self) -> bool:
        return (self.path / _RECORD).exists()

    def _read(self, file: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode((self.path / file).read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError) as error:
            if not self.exists:
                raise InputError(
                    f"there is no run {self.path.name!r}. {suggest(self.path.name, self.names())}"
                ) from None
            raise InputError(
                f"cannot read {self.path / file}: {error}. Delete that folder to forget the run."
            ) from error

    def record(self) -> Record:
        record = self._read(_RECORD, Record)
        record.status.name = self.path.name
        return record

    def spec(self) -> Spec:
        return self._read(_SPEC, Spec)

    def save(self, stored: Record | Spec) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        Folder(self.path).write([msgspec.json.encode(stored)], _RECORD if isinstance(stored, Record) else _SPEC)

    def forget_spec(self) -> None:
        (self.path / _SPEC).unlink(missing_ok=True)
        self.archive.unlink(missing_ok=True)

    def add_to_log(self, text: bytes) -> None:
        with open(self.path / _LOG, "ab") as file:
            file.write(text)

    def read_log(self, offset: int) -> bytes:
        with open(self.path / _LOG, "rb") as file:
            file.seek(offset)
            return file.read(_MOST_LOG_BYTES)


class Records:
    """What the commands read. It needs no Ray."""

    def status(self, name: str) -> Status:
        return RunFolder(name).record().status

    def statuses(self) -> list[Status]:
        return sorted(map(self._status_or_damage, RunFolder.names()), key=lambda each: each.submitted_at)

    def _status_or_damage(self, name: str) -> Status:
        try:
            return self.status(name)
        except InputError as error:
            return Status(name=name, command="", state="failed", detail=str(error))

    def log(self, name: str, offset: int) -> tuple[bytes, bool]:
        """Some of it from this offset on, and whether the run had ended before that was read."""
        has_ended = self.status(name).state not in UNFINISHED
        return RunFolder(name).read_log(offset), has_ended
