"""Separate hosts on this machine, each with its own network, processes and sshd. They reach nothing else."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHELL = [ROOT / "lab/seal", "unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", ROOT / "lab/hosts.sh"]


def lacking() -> str:
    tools = [tool for tool in ("ip", "tc", "rsync", "/usr/sbin/sshd", "pgrep") if not shutil.which(tool)]
    needs = ["root"] * (os.geteuid() != 0) + [str(tool) for tool in tools]
    return f"the test hosts need {', '.join(needs)} (Debian: iproute2, openssh-server, procps and rsync)" * bool(needs)


class Lab:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "errors": "replace"}
        self._shell = subprocess.Popen(SHELL, env=environment, **pipes)

    def run(self, command: str, code: int | None = 0) -> str:
        lines = []
        with self._lock:
            print(command, file=self._shell.stdin, flush=True)
            while not (line := self._shell.stdout.readline()).startswith("@@"):
                assert line, f"the hosts have ended: {''.join(lines)}"
                lines.append(line)
        assert code in (None, int(line[2:])), f"{command} exited with {line[2:]}{''.join(lines)[-4000:]}"
        return "".join(lines)

    def in_background(self, commands: Sequence[str]) -> None:
        """Runs them together, and waits until they end. Other threads may use the hosts meanwhile."""
        with tempfile.TemporaryDirectory() as folder:
            os.mkfifo(ended := f"{folder}/ended")
            each = " ".join(f"({command} || touch {folder}/failed) &" for command in commands)
            self.run(f"( ({each} wait; : >{ended}) >{folder}/log 2>&1 & )")
            Path(ended).read_text()
            assert not Path(folder, "failed").exists(), Path(folder, "log").read_text()[-4000:]

    def on(self, host: int, command: str, code: int | None = 0) -> str:
        return self.run(f"on {host} bash -c {shlex.quote(command)}", code)

    def figures_of(self, module: str, *arguments: str) -> dict[str, float]:
        """Runs a benchmark on the first host. It prints them as a line of JSON."""
        command = shlex.join(["python", "-m", module, *arguments])
        printed = self.on(1, f"PYTHONPATH=$PYTHONPATH:{shlex.quote(str(ROOT))} {command}")
        return json.loads(next(line for line in printed.splitlines() if line.startswith('{"')))

    def start_ray(self, hosts: Sequence[int], cpus: int = 1, head_cpus: int | None = None) -> None:
        """A plain cluster, with the first host as its head."""
        common = "--object-store-memory=300000000 --node-ip-address=$HOST_IP"
        for host in hosts:
            self.run(f"host_up {host}")
            self.on(host, "mkdir -p ~/.ray && echo token-of-the-test-hosts > ~/.ray/auth_token")
            role = "--head --include-dashboard=false" if host == hosts[0] else f"--address=10.77.0.{hosts[0]}:6379"
            count = head_cpus if host == hosts[0] and head_cpus is not None else cpus
            self.on(host, f"ray start {role} --num-cpus={count} {common} > ~/start.log 2>&1")

    def delay_links(self, hosts: Sequence[int], ms: float) -> None:
        """From now on, a packet between any two of them takes so much longer."""
        for host in hosts:
            self.run(f"ip link set dev v{host} nomaster")
        self.run(f"(python {ROOT}/benchmarks/switch.py {ms} {' '.join(map(str, hosts))} >/dev/null 2>&1 &)")

    def close(self) -> None:
        self._shell.stdin.close()
        self._shell.wait(60)
