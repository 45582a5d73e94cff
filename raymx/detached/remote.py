"""Commands from another machine. They go through Ray's own launcher, and so need the cluster's ssh key."""

import io
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from raymx.errors import ClusterError, InputError

_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_KEPT_LINES = 8


def _check_file(cluster: str) -> None:
    if not os.path.isfile(cluster):
        raise InputError(f"there is no cluster file {cluster}")


def _unreachable(cluster: str, said: Sequence[str]) -> ClusterError:
    last = " ".join(" ".join(said[-_KEPT_LINES:]).split())
    return ClusterError(f"cannot reach the head of {cluster}. Is it up? Ray says: {last}")


def run_on_head(cluster: str, words: Sequence[str]) -> int:
    """Prints what the command prints, without the launcher's own lines. Returns its exit code."""
    _check_file(cluster)
    mark = secrets.token_hex(8)
    quoted = f"{mark[:8]}''{mark[8:]}"  # The shell joins the halves, so an echo of the command itself has no mark.
    plain = f"env -u PYTHONWARNINGS -u OMP_NUM_THREADS {shlex.join(words)}"  # `ray exec` sets those.
    # ssh's terminal joins the two streams, so the errors follow the output. It would also bring colour codes.
    command = (
        f"echo {quoted}; {{ errors=$(set -o pipefail; {{ {plain} | cat >&3; }} 2>&1); }} 3>&1; code=$?; "
        f'echo {quoted}; printf "%s\\n" "$errors" | grep .; echo {quoted} $code'
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    others = io.StringIO()
    targets = [others, sys.stdout, sys.stderr, others]  # Each mark leads to the next.
    code = None
    with subprocess.Popen([*_RAY, "exec", cluster, command], errors="replace", **pipes) as launcher:  # type: ignore[call-overload]
        for line in launcher.stdout:
            before, found, after = line.partition(mark)
            print(before, end="", file=targets[0], flush=True)
            if found:
                del targets[0]
                code = int(after) if len(targets) == 1 else None
    if code is None:
        raise _unreachable(cluster, others.getvalue().splitlines())
    return code


def upload(cluster: str, data: bytes) -> str:
    """Returns the name of a file in the login's folder on the head, which only that login can read."""
    _check_file(cluster)
    name = f"raymx-upload-{secrets.token_hex(8)}"
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        command = [*_RAY, "rsync-up", cluster, file.name, f"~/{name}"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise _unreachable(cluster, (done.stdout + done.stderr).splitlines())
    return name
