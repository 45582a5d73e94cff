"""raymx submit, list, status, logs, resize, stop and resume"""

import argparse
import codecs
import datetime
import json
import os
import re
import secrets
import shlex
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from raymx.checkpoint import redaction
from raymx.cli import exit_code_of, launch
from raymx.cli.parser import parse
from raymx.cluster import environment, internals
from raymx.detached import client, files, remote
from raymx.detached.record import UNFINISHED, Records, RunFolder, Spec, Status
from raymx.errors import InputError
from raymx.settings import check_count
from raymx.shipping.files import is_within

_FOLLOW_S = 0.2
# These mean something without -n too.
_OF_ANY_PROGRAM = {"name", "cluster", "max_restarts", "env", "as_module", "script", "arguments", "words"}
_OF_ANY_PROGRAM |= {"is_module", "script_words"}


class Submission(NamedTuple):
    """The arguments of the registry's `submit`."""

    name: str
    is_name_chosen: bool
    command: str
    spec: Spec
    archive: bytes


def run(options: argparse.Namespace) -> int | None:
    if options.command == "submit":
        return _submit(options)
    if options.cluster:
        return remote.run_on_head(options.cluster, ["raymx", *_without_cluster(options.words)])
    commands = {"list": _list, "status": _status, "logs": _logs, "resize": _resize, "stop": _stop, "resume": _resume}
    is_reading = options.command in ("list", "status", "logs")
    if not is_reading and not internals.running_cluster():  # Before a private Ray is started for nothing.
        has_ended = Records().status(options.name).state not in UNFINISHED
        is_reading = has_ended and options.command == "stop"
    with client.for_reading() if is_reading else client.connected() as runs:
        return commands[options.command](runs, options)


def _without_cluster(words: list[str]) -> list[str]:
    at = next(at for at, word in enumerate(words) if word.partition("=")[0] == "--cluster")
    return words[:at] + words[at + (1 if "=" in words[at] else 2) :]


# Submitting.


def spec_of(options: argparse.Namespace) -> Spec:
    """For a run on this machine. It checks all that can be checked before the run starts."""
    script = launch.script_of(options)
    check_count("--max-restarts", options.max_restarts, 0)
    if options.num_workers is None:
        _refuse_launch_options(options)
    else:
        launch.request_of(options).store  # noqa: B018
    return Spec(
        words=options.words,
        host="",
        directory=os.getcwd(),
        script_folder=str(script.folder),
        script_name=script.name,
        module=script.module,
        code=dict(script.code),
        environment=environment.portable() | launch.variables_of(options.env),
        seed=secrets.randbits(31),
        max_restarts=0 if options.num_workers else options.max_restarts,  # A launcher counts them itself.
    )


def _refuse_launch_options(options: argparse.Namespace) -> None:
    defaults = vars(parse([options.command]))
    if given := [
        name for name, value in vars(options).items() if name not in _OF_ANY_PROGRAM and value != defaults[name]
    ]:
        flag = "--no-encrypt" if given[0] == "encrypt" else "--" + given[0].replace("_", "-")
        raise InputError(
            f"{flag} is an option of raymx launch, so it needs -n. A Trainer takes its settings in the script."
        )


def _submit(options: argparse.Namespace) -> int:
    spec = spec_of(options)
    is_module = options.is_module
    words = options.script_words
    name = options.name or re.sub(r"^[\W_]+|[^\w.-]", "", words[0] if is_module else Path(words[0]).stem, flags=re.A)
    name = name if options.name else name[:56] or "run"
    RunFolder(name)  # It checks the name.
    command = redaction.redacted(shlex.join(["-m"] * is_module + words), words[1:])
    submission = Submission(name, bool(options.name), command, spec, b"")
    if options.cluster:
        return _submit_from_afar(submission, options)
    with client.connected() as runs:
        spec.host = runs.own_address()
        if not internals.is_on_head():
            submission = submission._replace(archive=_copy_for_the_head(spec.directory))
        return _start(runs, submission)


def _copy_for_the_head(directory: str) -> bytes:
    try:
        return files.pack(directory)
    except InputError as error:
        print(f"raymx: if this node is lost, the run moves to the head with only its code: {error}", file=sys.stderr)
        return b""


def _submit_from_afar(submission: Submission, options: argparse.Namespace) -> int:
    """Of this machine's environment, only what --env names goes along."""
    spec = submission.spec
    if not is_within(spec.script_folder, spec.directory):
        raise InputError(f"only the working folder travels to the cluster, so run this from {spec.script_folder}")
    spec.environment = launch.variables_of(options.env)
    name = remote.upload(
        options.cluster, msgspec.msgpack.encode(submission._replace(archive=files.pack(spec.directory)))
    )
    return remote.run_on_head(options.cluster, ["python", "-m", __name__, name])


def _receive(name: str) -> int:
    """On the head, for `_submit_from_afar`."""
    upload = Path.home() / name
    submission = msgspec.msgpack.decode(upload.read_bytes(), type=Submission)
    upload.unlink()
    with client.connected() as runs:
        return _start(runs, submission)


def _start(runs: client.Runs, submission: Submission) -> int:
    return _await_start(runs, runs.submit(*submission))


def _await_start(runs: client.Runs, name: str, verb: str = "started") -> int:
    """A script that has run has started, even if it has already exited with an error."""
    status = runs.await_status(name, lambda status: status.driver is not None or bool(status.detail))
    if status.state == "failed" and status.exit_code is None:
        print(f"raymx: {name} has failed: {status.detail}. See `raymx logs {name}`.", file=sys.stderr)
        return 1
    print(f"{name} has {verb}. `raymx logs {name} --follow` prints its output.")
    return 0


# The other commands.


def _as_json(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2)


def _when(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M")


def _list(runs: Any, options: argparse.Namespace) -> None:
    statuses: list[Status] = runs.statuses()
    if options.json:
        print(_as_json(statuses))
        return
    rows = [("NAME", "STATE", "STEP", "WORKERS", "RESTARTS", "SUBMITTED", "COMMAND")]
    for each in statuses:
        counts = map(str, (each.step, len(each.workers), each.restarts))
        rows.append((each.name, each.state, *counts, _when(each.submitted_at), each.command))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _described(process: dict[str, Any]) -> str:
    return f"pid {process['pid']} on {process.get('host') or 'node ' + process['node_id'][:8]}"


def _status(runs: Any, options: argparse.Namespace) -> None:
    status: Status = runs.status(options.name)
    if options.json:
        print(_as_json(status))
        return
    joint = " for " if status.state == "waiting" else ": "
    lines = {
        "state": status.state + (joint + status.detail if status.detail else ""),
        "step": f"{status.step:,}",
        "restarts": str(status.restarts),
        "command": status.command,
        "folder": status.directory,
        "submitted": _when(status.submitted_at),
        "ended": _when(status.ended_at) if status.ended_at else "",
        "driver": _described(status.driver) if status.driver else "",
    }
    lines |= {worker["name"]: _described(worker) for worker in status.workers}
    print(status.name, *(f"  {name:<10} {text}" for name, text in lines.items() if text), sep="\n")


def _logs(runs: Any, options: argparse.Namespace) -> None:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    offset = 0
    while True:
        data, has_ended = runs.log(options.name, offset)
        print(decode(data), end="", flush=True)
        offset += len(data)
        if not data and (has_ended or not options.follow):
            return
        time.sleep(0 if data else _FOLLOW_S)


def _resize(runs: client.Runs, options: argparse.Namespace) -> None:
    runs.resize(options.name, options.count)
    print(f"{options.name} takes that number of workers from its next step on.")


def _stop(runs: Any, options: argparse.Namespace) -> None:
    was_under_way = runs.status(options.name).state in UNFINISHED
    if was_under_way:
        runs.stop(options.name)
        runs.await_status(options.name, lambda status: False)
    status = runs.status(options.name)
    going_on = f" `raymx resume {status.name}` goes on from there." if status.state == "stopped" else ""
    print(f"{status.name} {'has' if was_under_way else 'had'} {status.state} at step {status.step:,}.{going_on}")


def _resume(runs: client.Runs, options: argparse.Namespace) -> int:
    runs.resume(options.name)
    return _await_start(runs, options.name, "resumed")


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: _receive(sys.argv[1])))
