"""The handler that a member runs for a job. A server imports no MXNet for it."""

from raymx.one_device.relay import Relay
from raymx.protocol.one_device import PassJob
from raymx.runtime.jobs import Broadcasts, Handler, worker_key
from raymx.wire.packet import Network


def worker(net: Network, broadcasts: Broadcasts, job: int, *, shares_engine: bool = False) -> Handler:
    if isinstance(found := broadcasts.get(worker_key(job)), PassJob):
        from raymx.one_device.worker import PassWorker

        return PassWorker(net, broadcasts, found)
    from raymx.worker.worker import Worker

    return Worker(net, broadcasts, job, shares_engine=shares_engine)


def server(net: Network, broadcasts: Broadcasts, job: int) -> Handler:
    if isinstance(broadcasts.get(job), PassJob):
        return Relay(net)
    from raymx.server.server import Server

    return Server(net, broadcasts, job)
