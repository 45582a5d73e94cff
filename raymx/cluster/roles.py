"""The handler that a member runs for a job. A server imports no MXNet for it."""

from importlib import import_module

from raymx.one_device.protocol import PassJob
from raymx.one_device.relay import Relay
from raymx.runtime.job import Broadcasts, worker_key
from raymx.runtime.message_loop import Handler
from raymx.wire.packet import Network


def worker(net: Network, broadcasts: Broadcasts, job: int, *, shares_engine: bool = False) -> Handler:
    if isinstance(found := broadcasts.get(worker_key(job)), PassJob):
        return import_module("raymx.one_device.worker").PassWorker(net, broadcasts, found)
    return import_module("raymx.runtime.worker").Worker(net, broadcasts, job, shares_engine=shares_engine)


def server(net: Network, broadcasts: Broadcasts, job: int) -> Handler:
    if isinstance(broadcasts.get(job), PassJob):
        return Relay(net)
    return import_module("raymx.runtime.server").Server(net, broadcasts, job)
