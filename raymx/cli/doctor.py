"""raymx doctor"""

import argparse
import contextlib
import secrets
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path

import yaml

from raymx.cluster import internals
from raymx.cluster.connection import Connection
from raymx.cluster.examiner import Finding, await_hosts, examine
from raymx.errors import ClusterError, InputError, gist
from raymx.settings import check_ports


def run(options: argparse.Namespace) -> int:
    if options.ports:
        check_ports(options.ports)
    expected = _hosts_of(options.cluster) if options.cluster else []
    if options.cluster and not internals.running_cluster():
        there = shlex.quote("raymx doctor ~/ray_bootstrap_config.yaml")
        raise ClusterError(
            f"no cluster runs on this machine. Ask its head: ray exec {shlex.quote(options.cluster)} {there}"
        )
    with contextlib.closing(Connection(verbose=False)):
        await_hosts({_address_of(host) for host in expected}, options.wait_s)
        findings = examine(secrets.token_bytes(32), options.ports)
    for finding in findings:
        print(*_describe(finding), sep="\n")
    problems = list(_problems(findings, expected))
    print(*(f"PROBLEM: {problem}" for problem in problems) if problems else ["No problems found."], sep="\n")
    return int(bool(problems))


def _hosts_of(path: str) -> list[str]:
    """A cloud's provider names no hosts."""
    try:
        provider = yaml.safe_load(Path(path).read_bytes())["provider"]
        return [str(host) for host in (provider.get("head_ip"), *(provider.get("worker_ips") or ())) if host]
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read a provider from the cluster file {path}: {gist(error)}") from error


def _describe(finding: Finding) -> Iterator[str]:
    yield f"node {finding.address}: {finding.resources.get('CPU', 0):g} CPU, {finding.resources.get('GPU', 0):g} GPU"
    if isinstance(finding.facts, dict):
        yield "  " + ", ".join(f"{name} {version}" for name, version in finding.facts["versions"].items())
        yield f"  MXNet has {', '.join(finding.facts['features']) or 'no optional features'}"
    for address, speed in finding.links.items():
        yield f"  to {address}: " + ("unreachable" if isinstance(speed, str) else f"{speed:,.0f} Mbit/s")


def _problems(findings: list[Finding], expected: list[str]) -> Iterator[str]:
    versions: dict[str, dict[str, str]] = {}
    for address, resources, facts, links in findings:
        if isinstance(facts, str):
            yield f"raymx does not start on {address}: {facts}"
            continue
        for name, version in facts["versions"].items():
            versions.setdefault(name, {}).setdefault(version, address)
        if resources.get("GPU") and facts["missing_cuda_build"]:
            yield f"{address} has a GPU that it cannot use: {facts['missing_cuda_build']}."
        for other, speed in links.items():
            if isinstance(speed, str):
                yield f"{address} cannot reach {other}, {speed}. Open a range in the firewall, and pass it as ports."
    for name, found in versions.items():
        if len(found) > 1:
            yield f"{name} differs: " + ", ".join(f"{version} on {address}" for version, address in found.items())
    for host in expected:
        if not {host, _address_of(host)} & {finding.address for finding in findings}:
            yield (
                f"{host} has not joined. On the head, read /tmp/ray/session_latest/logs/monitor.log and monitor.out "
                "for its ssh and set-up; on that host, raylet.err in the same folder."
            )


def _address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return host
