"""What the launcher and a rank's host say to each other about files. Paths are those of the launcher's node."""

import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

CHUNK_BYTES = 32 << 20
CODE = "/code"  # In place of a pattern for a folder's files: those that an import may need.
_KEY_NAME = re.compile(r"(?i)\..*|id_\w+(\.pub)?|.*\.(pem|key|p12|pfx|jks|ppk|env|kdbx)|.*(secret|credential|passw).*")
_DATA_NAME = re.compile(
    r"(?i).*\.(params|states|np[yz]|rec|idx|lst|[ct]sv|parquet|h5|pkl|gz|jpe?g|png|wav|bin)|.*-symbol\.json"
)


def _umask() -> int:
    with open("/proc/self/status") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith("Umask:")), 0)


class Places(NamedTuple):
    """Where a script runs."""

    directory: str  # The launcher's working folder.
    script_folder: str  # Empty for a function.
    named: tuple[str, ...] = ()  # The files that its code and its arguments name.
    import_folders: tuple[str, ...] = ()  # The launcher's PYTHONPATH.
    is_far: bool = False  # The rest is for a rank on another node.
    copy: str = ""  # What the paths of the launcher's files begin with there.
    is_directory_copied: bool = False  # If not, that node has a folder of the same path, and the rank works in it.
    copied_imports: tuple[str, ...] = ()  # The import folders that that node lacks.
    host: str = ""  # The socket of the rank's host.

    def to_launcher(self, text: str) -> str:
        return text.replace(self.copy, "") if self.copy else text

    def to_here(self, text: str) -> str:
        folders = [self.script_folder, self.directory if self.is_directory_copied else "", *self.copied_imports]
        return self.copy + text if any(each and is_within(text, each) for each in folders) else text

    def short_name(self, path: str) -> str:
        """It stays the same if the whole project moves."""
        base = self.script_folder or self.directory
        return os.path.relpath(path, base) if is_within(path, base) else path

    def path_of(self, short_name: str) -> str:
        return os.path.join(self.script_folder or self.directory, short_name)


class Entry(NamedTuple):
    """A file or a folder, as a listing gives it."""

    path: str
    mode: int
    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, path: str) -> "Entry | None":
        """None unless it is a folder or a plain file."""
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return None
        entry = cls(path, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
        return entry if entry.is_folder or stat.S_ISREG(entry.mode) else None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_private(self) -> bool:
        """Whether it looks like a key or a password. Such a file travels only if the script opens it by name."""
        name = os.path.basename(self.path)
        others = stat.S_IRGRP | stat.S_IROTH
        is_shut = not self.is_folder and not self.mode & others and _umask() & others != others
        return bool(_KEY_NAME.fullmatch(name) or is_shut) and not _DATA_NAME.fullmatch(name)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def walk(root: str) -> Iterator[Entry]:
    """The files, but for those in hidden folders, caches and virtual environments."""
    for folder, inner, names in os.walk(root):
        is_environment = "pyvenv.cfg" in names
        inner[:] = [name for name in inner if name[0] != "." and name != "__pycache__" and not is_environment]
        yield from filter(None, (Entry.of(os.path.join(folder, name)) for name in names))
