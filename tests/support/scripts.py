"""Scripts in the simulated cluster: the real launcher, servers and stores, with a thread for each rank."""

import threading
import time
import traceback
from functools import partial

import mxnet as mx

import raymx
from raymx import protocol as m
from raymx import shipping
from raymx.kvstore.client import Client
from raymx.kvstore.store import RayStore
from raymx.runtime.membership import Membership
from raymx.script.launcher.restarts import Launch, ScriptRun
from raymx.wire.packet import Packet, to_frames
from tests.support.simulation import Cluster


class ScriptCluster(Cluster):
    """A rank runs `function(create)`, where `create(name)` stands for `mx.kv.create`."""

    def __init__(self, slots, seed=0):
        super().__init__(slots, seed)
        self.raised = {}  # By rank.
        self.sent = []  # Every message that was delivered.
        self.board.watch = lambda to, packet: self.sent.append(packet.message)
        self._clients = {}
        self._threads = []

    def run(self, function, workers=2, servers=None, max_restarts=0):
        """Returns the results by rank, and the first failure's text if there is one."""
        self._function = function
        ended = ScriptRun(Membership(self, raymx.Workers(workers), raymx.Store(servers=servers)), Launch(max_restarts))
        try:
            ended.run()
        finally:
            for client in self._clients.values():  # A real rank's process would be killed.
                client.handle(Packet(m.COORDINATOR, m.Closed("the run is over")))
            while any(thread.is_alive() for thread in self._threads):
                self.net.poll(0)
        return [ended.results[rank] for rank in sorted(ended.results)], ended.failure and ended.failure.text

    def now(self):
        """The ranks compute in real time, so time passes only a little faster than that."""
        if not self.board.errands:
            time.sleep(0.0005)
        return super().now()

    def spawn(self, name, role, node_id):
        if role == "server":
            super().spawn(name, role, node_id)
            return
        host = self.board.connect(m.Peer(name, node_id))

        def handle(packet):
            if isinstance(packet.message, m.Load):
                host.send(m.COORDINATOR, m.JobLoaded(packet.message.job))

        self.board.add_handler(name, handle)
        host.send(m.COORDINATOR, m.Hello(host.peer, 0))
        net = self.board.connect(m.Peer(name + m.RANK_SUFFIX, node_id))
        client = Client(net)
        self._clients[net.peer.name] = client
        self.board.add_handler(net.peer.name, client.handle)
        net.send(m.COORDINATOR, m.Hello(net.peer, 0))
        # Ranks that were never told to begin have no thread.
        client.begun.add_done_callback(lambda _: self._start_rank(host, client))

    def _start_rank(self, host, client):
        self._threads.append(threading.Thread(target=self._be_rank, args=(host, client), daemon=True))
        self._threads[-1].start()

    def _be_rank(self, host, client):
        result = None
        ending = {"code": 0, "error": "", "text": ""}
        try:
            result = shipping.pack(self._function(partial(RayStore, client)), "the result")
            for group in client.groups.values():
                group.wait()
        except Exception as error:
            self.raised[client.begun.result().rank] = error
            ending = {"code": 1, "error": type(error).__name__, "text": traceback.format_exc()}
        done = partial(m.Done, **ending, lingers=True, rounds=client.rounds())
        client.call(m.COORDINATOR, done, to_frames(result)).result()
        host.wake(lambda: host.send(m.COORDINATOR, m.Exited(ending["code"])))

    def kill(self, name):
        self.crash(name)

    def crash(self, name):
        """A rank ends with its worker."""
        self.board.crash(name)
        if client := self._clients.get(name + m.RANK_SUFFIX):
            self.board.crash(name + m.RANK_SUFFIX)
            client.handle(Packet(m.COORDINATOR, m.Closed("this rank is dead")))


def forget_engine_errors():
    """The ranks share this process's engine, which would raise their errors again in the next test."""
    for _ in range(100):
        try:
            return mx.nd.waitall()
        except (mx.MXNetError, raymx.RaymxError):
            pass
