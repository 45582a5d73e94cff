"""How a command reaches the runs: those of the cluster that a Trainer would find, or else those of this machine."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import ray

from raymx.cluster import internals
from raymx.cluster.connection import Connection
from raymx.detached import private, registry
from raymx.detached.record import UNFINISHED, Records, Status
from raymx.errors import ClusterError, RaymxError, gist

_LOOK_S = 0.1


class Runs:
    """The registry's methods, as plain calls."""

    def __init__(self) -> None:
        self._registry = registry.of_this_cluster()
        self.start()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return ray.get(getattr(self._registry, name).remote(*arguments))
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), RaymxError):
                    raise cause from None
                raise ClusterError(f"the cluster's head does not answer: {gist(cause or error)}") from error

        return call

    @staticmethod
    def own_address() -> str:
        return ray.util.get_node_ip_address()

    def await_status(self, name: str, is_reached: Callable[[Status], bool]) -> Status:
        """Also returns if the run has ended."""
        while not is_reached(status := self.status(name)) and status.state in UNFINISHED:
            time.sleep(_LOOK_S)
        return status


class _OfThisMachine(Records):
    """This machine's run records, read without Ray."""

    def status(self, name: str) -> Status:
        status = super().status(name)
        if status.state not in UNFINISHED or private.running():
            return status
        detail = f"a Ray, since the one that it ran on has gone. `raymx resume {name}` starts one"
        return msgspec.structs.replace(status, state="waiting", detail=detail, workers=[], driver=None)


@contextlib.contextmanager
def connected() -> Iterator[Runs]:
    with contextlib.ExitStack() as stack:
        own = None if internals.running_cluster() else stack.enter_context(private.in_use())
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Under TLS, it reports its own slow shutdown as an error.
        stack.enter_context(contextlib.closing(Connection(verbose=False, private=own)))
        yield Runs()


def for_reading() -> contextlib.AbstractContextManager[Any]:
    """It has the methods of `Records`, and starts no Ray."""
    return connected() if internals.running_cluster() else contextlib.nullcontext(_OfThisMachine())
