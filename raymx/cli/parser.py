"""The commands and their options. It imports nothing slow."""

import argparse
import itertools
import os
import re
from collections.abc import Sequence
from typing import NoReturn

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


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,6}(,[1-9]\d{0,6})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 3,224,224")
    return tuple(map(int, text.split(",")))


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


def _add_launch_options(command: argparse.ArgumentParser, *, needs_workers: bool) -> None:
    add = command.add_argument
    add(
        *("-n", "-np", "--num-workers", "--num-proc"),
        type=_workers,
        required=needs_workers,
        metavar="N|MIN:MAX",
        help="the workers; a range says that the script is written for one device",
    )
    add("-s", "--num-servers", type=int, metavar="N", help="default: one on each node that has workers")
    add(
        "--max-restarts",
        type=int,
        default=0,
        metavar="N",
        help="restart up to N times after the script's own error, or a death that no resumable loop covers",
    )
    add("--cpus", type=float, default=1, metavar="N", help="for each worker (default: %(default)s)")
    add("--device", choices=["cpu", "gpu"], help="with gpu, each worker has one; a rank sees it as mx.gpu(0)")
    add("--gpus-per-rank", type=int, metavar="N", help="give each rank several GPUs; implies --device gpu")
    add(
        "--timeout-s",
        type=float,
        default=10,
        metavar="S",
        help="the silence after which a worker counts as dead (default: %(default)s)",
    )
    add("--start-timeout", type=float, default=600, metavar="S", help="the longest wait for workers (default: 600)")
    add("--checkpoint", metavar="DIR", help="write snapshots here, so that the command resumes; implies --resumable")
    add("--resumable", action="store_true", help="make the loops of Module.fit and Estimator.fit survive failures")
    add(
        "--data-parallel",
        action="store_true",
        help="the script is written for one device: run it once, and cut its networks' passes over the workers",
    )
    add("--independent", action="store_true", help="let each rank train a model of its own")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set or pass on an environment variable")
    add("--env-worker", action="append", default=[], metavar="NAME:VALUE", help="set one for the ranks only")
    add("--env-server", action="append", default=[], metavar="NAME:VALUE", help="set one for the servers only")
    add(
        *("-H", "--hosts", "-hostfile", "--hostfile"),
        metavar="HOSTS",
        help="put the workers on these nodes only: host:slots,... or a file with a host on each line",
    )
    add("--launcher", choices=["local", "ssh", "mpi"], help="with local, all workers are on this node")
    add("--verbose", action="store_true", help="log every event")
    add("-m", dest="as_module", nargs=argparse.REMAINDER, default=[], help="MODULE ...: run a module, as python does")
    add(
        "script",
        nargs="?",
        metavar="SCRIPT",
        help="or `python SCRIPT`; other nodes get its code and the files it opens",
    )
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's own")


def parse(words: Sequence[str]) -> argparse.Namespace:
    top = parser()
    options, unknown = top.parse_known_args(words)
    if unknown and hasattr(options, "script"):
        top.error(
            f"raymx {options.command} has no option {unknown[0].partition('=')[0]}. If it is horovodrun's or "
            "launch.py's, it has no meaning under raymx: leave it out. The script's own options go after its name"
        )
    if unknown:
        top.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.words = list(words)
    if hasattr(options, "script"):
        options.is_module, options.script_words = _script_words(options)
    return options


def _script_words(options: argparse.Namespace) -> tuple[bool, list[str]]:
    """Whether a module is to run, and its name or the script's, with the arguments."""
    words = ["-m", *options.as_module] if options.as_module else [*filter(None, [options.script]), *options.arguments]
    if words and re.fullmatch(r"python[\d.]*", os.path.basename(words[0])):
        words = list(itertools.dropwhile(("-u", "-B").__contains__, words[1:]))  # Neither would change anything.
    is_module = words[:1] == ["-m"]
    return is_module, words[is_module:]


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="raymx", description=raymx.__doc__.splitlines()[0])
    top.add_argument("--version", action="version", version=f"raymx {raymx.__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, module: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        added.set_defaults(module=module or name)
        return added

    train = command("train", "train a saved symbol on a file; the same command again resumes", "models")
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

    predict = command("predict", "write a trained run's predictions for a file as CSV", "models")
    predict.add_argument("run", metavar="DIR", help="a run's folder; its best checkpoint is used, or its newest")
    predict.add_argument("data", metavar="DATA", help=f"{_DATA}; a label column is ignored")
    predict.add_argument(
        "--out", required=True, metavar="FILE.csv", help="gets a column prediction, or prediction_0, ..."
    )
    _add_table_options(predict)

    export = command("export", "write a trained network for inference, as ONNX or as MXNet's two files", "models")
    export.add_argument("source", metavar="SOURCE", help="a run's folder, for its best or newest; or a saved prefix")
    export.add_argument("--out", required=True, metavar="PATH", help="a .onnx file, or else a prefix")
    export.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="N,N,...",
        help="one row's, such as 3,224,224; once for each input (default: as trained, or inferred from the weights)",
    )

    report = command("report", "write DIR/report.html from a run's events")
    report.add_argument("run", metavar="DIR", help="a checkpoint folder")

    launch = command("launch", "run a script on Ray: one for a single device, for MXNet's dist_sync or for Horovod")
    _add_launch_options(launch, needs_workers=True)

    check = command("check", "find out on this machine whether a script is safe to restart")
    _add_launch_options(check, needs_workers=False)

    submit = command("submit", "start a run that belongs to the cluster; with -n, as raymx launch would", "runs")
    submit.add_argument("--name", metavar="NAME", help="default: the script's, with a number if that is taken")
    _add_launch_options(submit, needs_workers=False)
    listed = command("list", "list the submitted runs", "runs")
    status = command("status", "say how a submitted run stands", "runs")
    logs = command("logs", "print a submitted run's output", "runs")
    resize = command("resize", "change a submitted run's number of workers", "runs")
    stop = command("stop", "end a submitted run with a checkpoint", "runs")
    resume = command("resume", "go on with a submitted run that is stopped or has failed", "runs")
    for each in (status, logs, resize, stop, resume):
        each.add_argument("name", metavar="NAME", help="the run's")
    for each in (listed, status):
        each.add_argument("--json", action="store_true", help="print it as JSON")
    logs.add_argument("-f", "--follow", action="store_true", help="go on printing until the run ends")
    resize.add_argument("count", type=_workers, metavar="N|MIN:MAX", help="the workers that it is to have")
    for each in (submit, listed, status, logs, resize, stop, resume):
        each.add_argument("--cluster", metavar="cluster.yaml", help="act on that cluster's head, through ssh")

    certify = command("certify", "write this node's certificate for Ray's TLS, which follows from the cluster's token")
    certify.add_argument("folder", metavar="DIR", help="gets ca.pem, node.pem and node.key")

    doctor = command("doctor", "check the versions, devices and links of every node")
    doctor.add_argument(
        "cluster", nargs="?", metavar="cluster.yaml", help="also say which of its hosts have not joined"
    )
    doctor.add_argument(
        "--wait-s", type=float, default=120, metavar="S", help="for hosts that are still joining (default: %(default)s)"
    )
    for each in (train, launch, submit, check):
        each.add_argument(
            "--allow-changes", action="store_true", help="resume although the code, the arguments or the data differ"
        )
        each.add_argument(
            "--no-encrypt", action="store_false", dest="encrypt", help="use no TLS on the links between nodes"
        )
    for each in (train, launch, submit, check, doctor):
        each.add_argument("--ports", type=_pair, metavar="FIRST:LAST", help="the TCP ports to listen on (default: any)")
    return top
