"""raymx launch, and the options that `submit` and `check` share with it."""

import argparse
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raymx.cluster.member_process import MemberSetup
from raymx.errors import InputError
from raymx.launch import Request, run_script
from raymx.settings import Checkpoints, Workers, check_count
from raymx.shipping.tasks import Script


def run(options: argparse.Namespace, script: Script | None = None) -> int:
    if options.verbose:
        logging.getLogger("raymx").setLevel(logging.DEBUG)
    return run_script(script or script_of(options), **vars(request_of(options)))


def script_of(options: argparse.Namespace) -> Script:
    if not options.script_words:
        raise InputError("name a script, or a module after -m")
    name, *arguments = options.script_words
    if name.startswith("-"):
        raise InputError(f"raymx cannot pass {name} to Python. Set its environment variable, such as PYTHONWARNINGS.")
    if options.is_module:
        return Script.of_module(name, arguments)
    if name.endswith(".sh") or (name in ("bash", "sh", "env") and not os.path.isfile(name)):
        raise InputError(f"raymx runs Python scripts and modules, not {name}. Set variables with --env.")
    return Script.read(Path(name), arguments)


def request_of(options: argparse.Namespace) -> Request:
    shared = variables_of(options.env)
    hosts = _hosts(options)
    return Request(
        workers=_workers(options),
        servers=options.num_servers or None,
        max_restarts=options.max_restarts,
        ports=options.ports,
        encrypt=options.encrypt,
        checkpoint=options.checkpoint and Checkpoints(options.checkpoint, allow_changes=options.allow_changes),
        resumable=options.resumable,
        data_parallel=options.data_parallel,
        independent=options.independent,
        setup=MemberSetup(shared | variables_of(options.env_worker), shared | variables_of(options.env_server), hosts),
    )


def _workers(options: argparse.Namespace) -> Workers:
    gpus: dict[str, Any] = {"device": options.device or "cpu"}
    if options.gpus_per_rank is not None:
        check_count("--gpus-per-rank", options.gpus_per_rank)
        if options.device == "cpu" or options.data_parallel or isinstance(options.num_workers, tuple):
            raise InputError("--gpus-per-rank is for ranks on GPUs. A one-device script's workers have one each.")
        gpus = {"device": "gpu", "resources": {"GPU": options.gpus_per_rank}}
    timeouts = {"timeout_s": options.timeout_s, "start_timeout_s": options.start_timeout}
    return Workers(options.num_workers, cpus=options.cpus, **gpus, **timeouts)


def variables_of(settings: Sequence[str]) -> dict[str, str]:
    """Each is NAME=VALUE, launch.py's NAME:VALUE, or the NAME of one of this process's variables."""
    variables = {}
    for setting in settings:
        if not (found := re.fullmatch(r"([A-Za-z_]\w*)(?:[=:](.*))?", setting, re.DOTALL)):
            raise InputError("--env takes NAME or NAME=VALUE, and a name has only letters, digits and underscores")
        name, value = found.groups()
        if value is None and name not in os.environ:
            raise InputError(f"--env {name} passes on a variable that is not set. Set it, or give {name}=VALUE.")
        variables[name] = os.environ[name] if value is None else value
    return variables


def _hosts(options: argparse.Namespace) -> dict[str, int]:
    """With the workers that each may have. Those that give no number share them evenly."""
    most = Workers(options.num_workers).most or 1
    if options.launcher == "local":
        return {"localhost": most}
    if not options.hosts:
        return {}
    entries = _lines_of(options.hosts) if os.path.isfile(options.hosts) else options.hosts.split(",")
    hosts: dict[str, int] = {}
    for entry in entries:
        if not (found := re.fullmatch(r"([\w.-]+)(?:(?::|\s+slots=)(\d+))?(?:\s+max.slots=\d+)?", entry.strip())):
            raise InputError(f"{entry.strip()[:80]!r} of {options.hosts} is no host, host:slots or `host slots=N`")
        hosts[found[1]] = hosts.get(found[1], 0) + int(found[2] or -(-most // len(entries)))
    if sum(hosts.values()) < Workers(options.num_workers).least:
        raise InputError(f"{options.hosts} has {sum(hosts.values())} slot(s), which is too few for the workers")
    return hosts


def _lines_of(path: str) -> list[str]:
    from raymx.data.files import read_text

    return list(filter(None, (line.partition("#")[0].strip() for line in read_text(path).splitlines())))
