"""The raymx command. A command's own module is imported only when it runs, so that --help answers at once."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import raymx
from raymx.cli.parser import parse


def _show_warning(message: Any, category: type, *rest: Any, **more: Any) -> None:
    if not issubclass(category, raymx.RaymxWarning):  # Those are in the log already.
        print(f"raymx: warning: {message} [{category.__name__}]", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    resumes = options.command == "train" or (options.command == "launch" and options.checkpoint is not None)
    return exit_code_of(lambda: import_module(f"raymx.cli.{options.module}").run(options), resumes=resumes)


def exit_code_of(command: Callable[[], int | None], *, resumes: bool = False) -> int:
    """Its errors become one line each."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return command() or 0
    except raymx.RaymxError as error:
        print(f"raymx: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, raymx.InputError) else 1
    except MemoryError as error:
        print(f"raymx: error: the data or the model do not fit in memory. {error}".strip(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("raymx: interrupted" + ". The same command resumes." * resumes, file=sys.stderr)
        return 130
