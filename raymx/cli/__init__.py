"""The raymx command. A command's own module is imported only when it runs, so that --help answers at once."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import raymx

_DATA = "a CSV, LibSVM, idx or RecordIO file"


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _pair(text: str) -> tuple[int, int]:
    first, colon, last = text.partition(":")
    if not (colon and first.isdigit() and last.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form FIRST:LAST")
    return int(first), int(last)


def _workers(text: str) -> int | tuple[int, int]:
    return int(text) if text.isdigit() else _pair(text)


def _add_table_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--fill", type=float, metavar="X", help="the number that stands in for a table's blank cells")
    command.add_argument(
        "--decimal", choices=[".", ","], metavar="CHAR", help="a table's decimal point, if the file leaves it open"
    )
    command.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table's first line names its columns, if the file leaves it open",
    )
    command.add_argument(
        "--batch-size", type=int, default=128, metavar="N", help="rows in a batch (default: %(default)s)"
    )


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="raymx", description=raymx.__doc__.splitlines()[0])
    top.add_argument("--version", action="version", version=f"raymx {raymx.__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )

    train = command("train", "train a saved symbol on a file; the same command again resumes")
    train.add_argument("model", metavar="MODEL", help="a -symbol.json file; the newest .params beside it are the start")
    train.add_argument("data", metavar="DATA", help=_DATA)
    train.add_argument("--out", required=True, metavar="DIR", help="for checkpoints, events and report.html")
    train.add_argument(
        "--label",
        metavar="NAME",
        help="a table's label column (default: 'label', else the last); for idx, the labels' file",
    )
    train.add_argument(
        "--features", nargs="+", metavar="NAME", help="a table's feature columns (default: all the others)"
    )
    train.add_argument("--eval", metavar="DATA", help="a file to score after each epoch")
    train.add_argument("--workers", type=_workers, metavar="N|MIN:MAX", help="default: one for each CPU of the cluster")
    train.add_argument(
        "--num-epoch", type=int, default=10, metavar="N", help="the epoch to end at (default: %(default)s)"
    )
    train.add_argument("--optimizer", default="adam", metavar="NAME", help="any of MXNet's (default: %(default)s)")
    train.add_argument("--lr", type=float, metavar="X", help="the learning rate (default: the optimizer's)")
    train.add_argument("--seed", type=int, default=0, metavar="N", help="for the initial weights and the order of rows")
    train.add_argument("--local", action="store_true", help="run in this process, without Ray")
    _add_table_options(train)

    predict = command("predict", "write a trained run's predictions for a file as CSV")
    predict.add_argument("run", metavar="DIR", help="the --out of raymx train, or any checkpoint folder")
    predict.add_argument("data", metavar="DATA", help=f"{_DATA}; a label column is ignored")
    predict.add_argument(
        "--out", required=True, metavar="FILE.csv", help="gets a column prediction, or prediction_0, ..."
    )
    _add_table_options(predict)

    report = command("report", "write DIR/report.html from a run's events")
    report.add_argument("run", metavar="DIR", help="a checkpoint folder")

    launch = command("launch", "run a script on Ray: one for a single device, for MXNet's dist_sync or for Horovod")
    launch.add_argument(
        "-n",
        "--num-workers",
        type=_workers,
        required=True,
        metavar="N|MIN:MAX",
        help="a range says that the script is written for one device",
    )
    launch.add_argument("-s", "--num-servers", type=int, metavar="N", help="default: one on each node that has workers")
    launch.add_argument(
        "--max-restarts", type=int, default=0, metavar="N", help="start all ranks again after a failure, so many times"
    )
    launch.add_argument("--cpus", type=float, default=1, metavar="N", help="for each worker (default: %(default)s)")
    launch.add_argument(
        "--device",
        choices=["cpu", "gpu"],
        default="cpu",
        help="with gpu, each worker has one; a rank sees it as mx.gpu(0)",
    )
    launch.add_argument(
        "--timeout-s",
        type=float,
        default=10,
        metavar="S",
        help="the silence after which a worker counts as dead (default: %(default)s)",
    )
    launch.add_argument(
        "--checkpoint",
        metavar="DIR",
        help="write snapshots here, so that the same command resumes; implies --resumable",
    )
    launch.add_argument(
        "--resumable", action="store_true", help="make the loops of Module.fit and Estimator.fit survive failures"
    )
    launch.add_argument(
        "--data-parallel",
        action="store_true",
        help="the script is written for one device: run it once, and cut its networks' passes over the workers",
    )
    launch.add_argument("--independent", action="store_true", help="let each rank train a model of its own")
    launch.add_argument("script", metavar="SCRIPT", help="other nodes get its code, and the files that it opens")
    launch.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's own")

    certify = command("certify", "write this node's certificate for Ray's TLS, which follows from the cluster's token")
    certify.add_argument("folder", metavar="DIR", help="gets ca.pem, node.pem and node.key")

    doctor = command("doctor", "check the versions, devices and links of every node")
    doctor.add_argument(
        "cluster", nargs="?", metavar="cluster.yaml", help="also say which of its hosts have not joined"
    )
    for each in (train, launch):
        each.add_argument(
            "--allow-changes", action="store_true", help="resume although the code, the arguments or the data differ"
        )
        each.add_argument(
            "--no-encrypt", action="store_false", dest="encrypt", help="use no TLS on the links between nodes"
        )
    for each in (train, launch, doctor):
        each.add_argument("--ports", type=_pair, metavar="FIRST:LAST", help="the TCP ports to listen on (default: any)")
    return top


def _show_warning(message: Any, category: type, *rest: Any, **more: Any) -> None:
    if not issubclass(category, raymx.RaymxWarning):  # Those are in the log already.
        print(f"raymx: warning: {message} [{category.__name__}]", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return import_module(f"raymx.cli.{options.command}").run(options) or 0
    except raymx.RaymxError as error:
        print(f"raymx: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, raymx.InputError) else 1
    except MemoryError as error:
        print(f"raymx: error: the data or the model do not fit in memory. {error}".strip(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resumes = options.command == "train" or getattr(options, "checkpoint", None) is not None
        print("raymx: interrupted" + ". The same command resumes." * resumes, file=sys.stderr)
        return 130
