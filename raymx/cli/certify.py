"""raymx certify"""

import argparse
import os
import socket
from pathlib import Path

import psutil

from raymx.errors import InputError
from raymx.wire import tls

_TOKEN = "~/.ray/auth_token"


def run(options: argparse.Namespace) -> None:
    try:
        token = Path(_TOKEN).expanduser().read_bytes().strip()
    except OSError as error:
        raise InputError(
            f"cannot read {_TOKEN}: {error.strerror}. The certificate follows from the cluster's token, which `ray up` "
            "puts there under `auth_mode: token`."
        ) from error
    found = [each for interface in psutil.net_if_addrs().values() for each in interface]
    addresses = [each.address.partition("%")[0] for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
    folder = Path(options.folder).expanduser()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, text in zip(("ca.pem", "node.pem", "node.key"), tls.issue(token, addresses)):
        with open(folder / name, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(text)
