"""MXNet's C library: its engine, its notices on stderr, and hooks on the seeds and paths that it is given."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mxnet as mx

from raymx.mxnet_private import patches

LIBRARY = mx.base._LIB
IS_THREADED = os.environ.get("MXNET_ENGINE_TYPE") != "NaiveEngine"
_redirecting = threading.RLock()  # Two threads that overlapped would leave stderr pointing at a closed file.


@contextlib.contextmanager
def filtered_stderr() -> Iterator[None]:
    """Drops the notices of MXNet's C++, which no setting turns off. The rest is passed on, and errors still raise."""
    sys.stderr.flush()
    with _redirecting, tempfile.TemporaryFile() as caught:
        saved = os.dup(2)
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            caught.seek(0)
            os.write(2, b"".join(line for line in caught if b"] ../src/" not in line))


if "MXNET_ENGINE_TYPE" in os.environ:  # As in our actors. The engine then announces itself when it starts.
    with filtered_stderr():
        mx.nd.waitall()


def before_seeding(note: Callable[[int], None]) -> None:
    for name in ("MXRandomSeed", "MXRandomSeedContext"):
        patches.before(LIBRARY, name, lambda seed, *rest: note(seed.value % (1 << 32)))


def before_backward_passes(note: Callable[[], None]) -> None:
    for name in ("MXAutogradBackwardEx", "MXExecutorBackwardEx"):
        patches.before(LIBRARY, name, lambda *arguments: note())


def before_file_access(note: Callable[[str, bool], None]) -> None:
    """`note(path, is_written)` hears of each file that MXNet is about to open in C++."""

    def note_path(place: int, is_written: bool, *arguments: Any) -> None:
        note(os.fsdecode(arguments[place].value), is_written)

    places = {"MXNDArrayLoad": 0, "MXSymbolCreateFromFile": 0, "MXRecordIOReaderCreate": 0, "MXLoadLib": 0}
    written = {"MXNDArraySave": 0, "MXSymbolSaveToFile": 1, "MXRecordIOWriterCreate": 0}
    for name, place in (places | written).items():
        patches.before(LIBRARY, name, partial(note_path, place, name in written))

    def note_iterator(kind: Any, count: Any, keys: Any, values: Any, made: Any) -> None:
        for key, value in zip(keys, values):
            is_path = (
                key.startswith(b"path_")
                or key.endswith((b"_csv", b"_libsvm"))
                or key in (b"image", b"label", b"mean_img")
            )
            for path in value.split(b";") if is_path and value else ():
                note(os.fsdecode(path), False)

    patches.before(LIBRARY, "MXDataIterCreateIter", note_iterator)
    read_image = mx.nd._internal._cvimread

    def noting_read_image(filename: Any, *arguments: Any, **options: Any) -> Any:
        note(os.fspath(filename), False)
        return read_image(filename, *arguments, **options)

    patches.replace(mx.nd._internal, "_cvimread", noting_read_image)
