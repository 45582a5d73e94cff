"""A cluster in one process, for the real coordinator, servers and workers. A seed decides every race and fault."""

import random
from collections import defaultdict, deque

import pytest

import raymx
from raymx import protocol as m
from raymx.cluster.local import NODE, LocalFleet
from raymx.plan.membership import Node
from raymx.protocol import COORDINATOR, Closed, Heartbeat
from raymx.wire.memory import Switchboard
from raymx.wire.packet import Packet


class Chaos(Switchboard):
    """Keeps the order within each link and no other. `watch(to, packet)` runs before each delivery."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.links = defaultdict(deque)
        self.frozen = set()
        self.hung = {}  # Those that send heartbeats and do nothing else, with the seconds for which they have.
        self.cut = set()
        self.watch = lambda to, packet: None

    def post(self, to, packet):
        nodes = {self.networks[name].peer.node_id for name in (to, packet.sender) if name in self.networks}
        if nodes in self.cut and COORDINATOR not in (to, packet.sender):
            self.links[to, packet.sender].append(Packet(to, Closed("timed out")))
        else:
            self.links[packet.sender, to].append(packet)

    def is_open(self, link):
        return not self.frozen.intersection(link) and link[1] not in self.hung

    def hang(self, name):
        self.hung[name] = 0.0

    def run(self):
        while not self.arrived or self.random.random() < 0.5:
            ready = [link for link, queue in self.links.items() if queue and self.is_open(link)]
            if not ready:
                return
            link = self.random.choice(ready)
            self.watch(link[1], self.links[link][0])
            if self.links[link] and self.is_open(link):
                self.deliver(link[1], self.links[link].popleft())

    def take_first(self, may_go):
        """A server that is frozen cannot thaw within a worker's wait, so to that worker its link times out."""
        while ready := [
            (link, packet)
            for link, queue in self.links.items()
            for packet in list(queue)[: 1 if link[1].startswith("server") else None]
            if not self.frozen.intersection(link) and may_go(link[1], packet)
        ]:
            link, packet = self.random.choice(ready)
            self.watch(link[1], packet)
            places = [place for place, each in enumerate(self.links[link]) if each is packet]
            if places and not self.frozen.intersection(link):
                del self.links[link][places[0]]
                return link[1], packet
        return None

    def wait_for(self, name, is_wanted):
        if packet := super().wait_for(name, is_wanted):
            return packet
        for server in [each for each in self.handlers if each.startswith("server")]:
            if self.frozen.intersection([name, server]):
                self.links[server, name].append(Packet(server, Closed("timed out")))
        return None

    def beats(self):
        self.hung.update({name: seconds + 0.1 for name, seconds in self.hung.items()})
        busy = {name: Heartbeat(seconds, "a dead disk") for name, seconds in self.hung.items()}
        return [Packet(name, busy.get(name, Heartbeat())) for name in self.handlers if name not in self.frozen]

    def crash(self, name):
        """What it had not quite sent is lost with it."""
        for (sender, _), queue in self.links.items():
            for _ in range(self.random.randint(0, len(queue)) if sender == name else 0):
                queue.pop()
        self.disconnect(name)


class Cluster(LocalFleet):
    def __init__(self, slots, seed=0):
        """`slots` has the room for workers of each node. The first node is the driver's."""
        super().__init__(Chaos(seed))
        self.slots = {NODE if place == 0 else f"node-{place}": room for place, room in enumerate(slots)}
        self.draining = set()
        self.requests = []
        self.unstarted = {}

    def now(self):
        self.net.listened_s += 0.003  # Time passes, but the same in every run.
        return self.net.listened_s

    def nodes(self):
        return [Node(node, room, room, node in self.draining) for node, room in self.slots.items()]

    def request(self, least, most):
        self.requests.append(most)

    def withdraw(self):
        self.requests.append(0)

    def kill(self, name):
        if name not in self.board.frozen:  # A frozen member is out of reach, and may wake up.
            super().kill(name)

    def members(self, role="", node=None):
        networks = self.board.networks
        return [
            name
            for name in self.board.handlers
            if name.startswith(role) and node in (None, networks[name].peer.node_id)
        ]

    def add_node(self, room):
        self.slots[f"node-{self.board.random.getrandbits(32):x}"] = room

    def lose_node(self, node):
        for name in self.members(node=node):
            self.board.crash(name)
        del self.slots[node]

    def trainer(self, model, **options):
        return raymx.Trainer(model, local_mode=self, verbose=False, **options)

    def record(self, kind):
        """Returns a list that collects each packet of this kind as it is delivered."""
        packets = []
        self.when(lambda to, packet: isinstance(packet.message, kind) and packets.append(packet), None)
        return packets

    def when(self, condition, action):
        """Act once, just before the first delivery for which `condition(to, packet)` holds. Gives a flag."""
        fired = []
        before = self.board.watch

        def watch(to, packet):
            before(to, packet)
            if not fired and condition(to, packet):
                fired.append(True)
                action()

        self.board.watch = watch
        return fired


class NoCluster(LocalFleet):
    """For a Trainer that must not start its members."""

    def check_room(self, workers):
        pytest.fail("it started the actors")


def strike(cluster, dice, has_begun):
    """One random fault. Before step 1 a run rightly waits for all its workers, so the cluster keeps its room."""
    members = cluster.members()
    board = cluster.board
    others = [node for node in list(cluster.slots)[1:] if cluster.members(node=node)]
    kind = dice.choice(["kill", "kill", "several", "workers", "freeze", "node", "drain", "cut", "join"])
    if kind in ("kill", "several", "workers") and members:
        count = 1 if kind == "kill" else dice.randint(1, len(members))
        for name in cluster.members("worker") if kind == "workers" else dice.sample(members, count):
            board.crash(name)
    elif kind == "freeze" and members:
        victim = dice.choice(members)
        board.frozen.add(victim)
        thaw_at = cluster.now() + dice.choice([1, 10.2, 10.5, 11])
        cluster.when(lambda to, packet: cluster.now() > thaw_at, lambda: board.frozen.discard(victim))
    elif kind == "cut" and others:
        board.cut = [*board.cut, {dice.choice(others), "local"}]
    elif kind in ("node", "drain") and others:
        (cluster.lose_node if kind == "node" else cluster.draining.add)(dice.choice(others))
        cluster.add_node(dice.randint(1, 3) if has_begun() else 3)
    else:
        cluster.add_node(2)
    if kind == "cut":
        cluster.add_node(4)


def is_of_step(cluster, step):
    """A test of a packet that holds once the orders for this step are on their way."""
    seen = cluster.when(
        lambda to, packet: isinstance(packet.message, m.Train) and packet.message.step == step - 1, lambda: None
    )
    return lambda: bool(seen)
