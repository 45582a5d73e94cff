"""A submitted run's working folder, as it travels to the head."""

import io
import os
import tarfile
from pathlib import Path

from raymx.errors import InputError
from raymx.shipping.files import Entry, walk

MOST_BYTES = 500 << 20
_MOST_FILES = 100_000


def listed(folder: str) -> list[Entry]:
    """Its files, but for those in hidden folders, caches and virtual environments."""
    entries = []
    for entry in walk(folder):
        entries.append(entry)
        if len(entries) > _MOST_FILES:
            raise InputError(f"{folder} has over {_MOST_FILES:,} files. Run this from a folder with just the project.")
    return entries


def pack(folder: str) -> bytes:
    """Files that look like keys or passwords stay behind."""
    entries = [each for each in listed(folder) if not each.is_private]
    if (size := sum(each.size for each in entries)) > MOST_BYTES:
        largest = max(entries, key=lambda each: each.size).path
        raise InputError(
            f"{folder} has {size >> 20:,} MiB, and {MOST_BYTES >> 20} may travel with a run. The largest file is "
            f"{largest}. Put large data where the cluster can read them, and name them by their path there."
        )
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        for entry in entries:
            archive.add(entry.path, os.path.relpath(entry.path, folder))
    return packed.getvalue()


def unpack(archive_path: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if archive_path.exists():
        with tarfile.open(archive_path) as archive:
            archive.extractall(folder, filter="data")
        archive_path.unlink()
