"""In a rank on another node: has its host fetch each of the launcher's files before the script first touches it."""

import functools
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any

from raymx.shipping import sources
from raymx.shipping.files import CODE, Places, is_within

_WRITING = os.O_WRONLY | os.O_RDWR
_LISTERS = ("os", "glob", "pathlib", "shutil")


class Fetcher:
    """Fetches each of the launcher's files before the script touches it.

    A forked child, such as a DataLoader's worker, may use it too.
    """

    def __init__(self, places: Places, *, is_resuming: bool) -> None:
        self._places = places
        self._is_resuming = is_resuming
        self._fetched: set[tuple[str, str]] = set()
        self._reported: set[str] = set()
        self._stat = os.lstat

    def install(self) -> None:
        places = self._places
        for path in filter(None, (places.directory, places.script_folder, *places.named)):
            self.fetch(places.to_here(path))
        for folder in filter(None, (places.directory, places.script_folder)):
            os.makedirs(places.to_here(folder), exist_ok=True)
        sys.addaudithook(self._audit)
        sys.path_hooks.insert(0, self._fetch_code)
        for name in ("stat", "lstat", "access"):
            plain = getattr(os, name)
            setattr(os, name, self._fetching_first(plain))
            for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                abilities.update([getattr(os, name)] if plain in abilities else [])

    def ask_host(self, *request: Any) -> None:
        with Client(self._places.host, "AF_UNIX") as connection:
            connection.send(request)
            if error := connection.recv():
                raise error

    def fetch(self, path: Any, contents: str = "") -> None:
        if not (path := _absolute(path)) or (path, contents) in self._fetched or "__pycache__" in path:
            return
        if is_within(path, self._places.copy) or (self._is_resuming and is_within(path, self._places.directory)):
            self.ask_host("fetch", path, contents)
            if self._exists(path):  # Another rank may yet write one that is missing.
                self._fetched.add((path, contents))

    def _exists(self, path: str) -> bool:
        try:
            return bool(self._stat(path))
        except OSError:
            return False

    def before_writing(self, path: Any, *, keeps_contents: bool = False) -> None:
        if not (path := _absolute(path)):
            return
        self.fetch(path if keeps_contents else os.path.dirname(path))
        self._fetched.add((path, ""))
        folders = filter(None, (self._places.directory, self._places.script_folder))
        is_outside = not is_within(path, self._places.copy) and "__pycache__" not in path
        if is_outside and path not in self._reported and any(is_within(path, each) for each in folders):
            self._reported.add(path)
            self.ask_host("wrote", path)

    def _fetching_first(self, look: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(look)
        def looking(path: Any, *arguments: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self.fetch(path)
            return look(path, *arguments, **options)

        return looking

    def _fetch_code(self, folder: str) -> Any:
        self.fetch(folder or ".", CODE)
        raise ImportError  # Python's own hook goes on from here.

    def _before_listing(self, folder: str, frame: Any) -> None:
        """Libraries look for plug-ins beside the script and above it. There, only the script's own listings count."""
        pattern = "*"
        while (module := str(frame.f_globals.get("__name__"))) in _LISTERS and frame.f_back:
            pattern = frame.f_locals["pattern"] if frame.f_code.co_name == "_glob1" else pattern
            frame = frame.f_back
        if not folder or module.startswith(("raymx", "importlib", "_frozen_importlib")):
            return
        is_searched = any(is_within(_absolute(each or "."), folder) for each in sys.path)
        if not is_searched or module == "__main__" or sources.is_users(module):
            self.fetch(folder, os.fsdecode(pattern))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & _WRITING:
                self.before_writing(path, keeps_contents=not flags & os.O_TRUNC)
            else:
                self.fetch(path)
        elif not event.startswith(("os.", "sqlite3.connect", "ctypes.dlopen")):
            return
        elif event in ("os.listdir", "os.scandir"):
            self._before_listing(_absolute("." if arguments[0] is None else arguments[0]), sys._getframe(1))
        elif event in ("os.chdir", "os.chmod", "os.utime", "sqlite3.connect", "ctypes.dlopen"):
            self.fetch(arguments[0])
        elif event == "os.mkdir":
            self.fetch(os.path.dirname(_absolute(arguments[0])))
        elif event in ("os.remove", "os.rename") and (path := _absolute(arguments[0])):
            self.fetch(path)
            self.ask_host("removed", path)
            if event == "os.rename":
                self.before_writing(arguments[1])


def _absolute(path: Any) -> str:
    """Empty for a descriptor."""
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) and path else ""
