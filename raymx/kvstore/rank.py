"""Running a user's script or function as one rank."""

import contextlib
import io
import os
import runpy
import sys
import tempfile
import threading
import traceback
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from raymx import shipping
from raymx.errors import InputError
from raymx.kvstore import messages as k
from raymx.kvstore.client import Client
from raymx.messages import COORDINATOR
from raymx.wire.packet import enclose

MOST_FOLDER_BYTES = 256 << 20


@dataclass(frozen=True)
class Call:
    function: Any
    arguments: Sequence[Any]

    def __call__(self) -> Any:
        return self.function(*self.arguments)


@dataclass(frozen=True)
class Script:
    """On the launcher's node it runs where it lies. Elsewhere it runs in a copy of its folder."""

    path: Path
    arguments: Sequence[str]
    directory: Path
    folder: bytes | None = None

    def packed(self) -> "Script":
        archive, root, size = io.BytesIO(), self.path.parent, 0
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as files:
            for folder, inner, names in os.walk(root):
                inner[:] = [
                    name
                    for name in inner
                    if name[0] != "." and name != "__pycache__" and not Path(folder, name, "pyvenv.cfg").exists()
                ]
                for path in (path for name in names if (path := Path(folder, name)).is_file()):
                    if (size := size + path.stat().st_size) > MOST_FOLDER_BYTES:
                        raise InputError(
                            f"{root} is shipped to the other nodes, but holds over {MOST_FOLDER_BYTES >> 20} MiB. "
                            "Move the script to a folder without the data."
                        )
                    files.write(path, path.relative_to(root))
        return Script(self.path, self.arguments, self.directory, archive.getvalue())

    def __call__(self) -> None:
        with tempfile.TemporaryDirectory(prefix="raymx-") as copy:
            path, directory = self.path, self.directory
            if self.folder is not None:
                zipfile.ZipFile(io.BytesIO(self.folder)).extractall(copy)
                path = Path(copy, path.name)
                inside = (
                    Path(copy, directory.relative_to(self.path.parent))
                    if directory.is_relative_to(self.path.parent)
                    else directory
                )
                directory = inside if inside.is_dir() else Path(copy)
            os.chdir(directory)
            sys.argv = [str(path), *self.arguments]
            sys.path.insert(0, str(path.parent))
            runpy.run_path(str(path), run_name="__main__")


def run_rank(client: Client, task: shipping.Parcel) -> None:
    """Returns once the launcher has no more need of this process."""
    mx = import_module("mxnet")
    import_module("raymx.kvstore.store").install(client)
    client.begun.result()
    code, error, text, result = 0, "", "", None
    with _forwarded_output(client):
        try:
            with contextlib.suppress(_CleanExit):
                result = shipping.pack(_call(task.open()), "the function's result")
            mx.nd.waitall()  # Our last pushes are owed to the others.
        except SystemExit as exit_:
            code = exit_.code if isinstance(exit_.code, int) else 1
            error, text = "SystemExit", f"it exited with {exit_.code!r}"
            print(exit_.code, file=sys.stderr) if isinstance(exit_.code, str) else None
        except BaseException as raised:
            code, error, text = 1, type(raised).__name__, traceback.format_exc()
    client.tell(COORDINATOR, k.Done(code, error, text, client.barrier_before_exit), enclose(result))
    client.is_finished.wait()


class _CleanExit(Exception):
    pass


def _call(task: Any) -> Any:
    try:
        return task()
    except SystemExit as exit_:
        if exit_.code in (0, None):
            raise _CleanExit from None
        raise


@contextlib.contextmanager
def _forwarded_output(client: Client) -> Iterator[None]:
    """By descriptor, so that what C++ and child processes print is caught too."""

    def forward(fd: int, source: int) -> None:
        with open(source, errors="replace") as lines:
            for line in lines:
                client.tell(COORDINATOR, k.Output(fd, line.rstrip("\n")))

    saved, threads = {fd: os.dup(fd) for fd in (1, 2)}, []
    for fd in saved:
        source, sink = os.pipe()
        os.dup2(sink, fd)
        os.close(sink)
        threads.append(threading.Thread(target=forward, args=(fd, source), daemon=True))
        threads[-1].start()
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, errors="replace", closefd=False) for fd in saved)  # noqa: SIM115
    try:
        yield
    finally:
        for stream, (fd, original) in zip((sys.stdout, sys.stderr), saved.items()):
            stream.flush()
            os.dup2(original, fd)
        for thread in threads:
            thread.join(2)
