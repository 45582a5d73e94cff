"""What all members say: who they are, that they are alive, and which job they have loaded."""

import msgspec

# The name on the wire of whoever has started a member: a Trainer, the launcher, or a one-device script.
COORDINATOR = "coordinator"
RANK_SUFFIX = ".rank"  # A rank's process is named after the worker that hosts it.


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The base of all that may cross the wire."""


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """Where a member listens."""

    name: str
    node_id: str
    host: str = ""
    port: int = 0
    local: str = ""  # A Unix socket in the abstract namespace, for callers on the same node.


class Hello(Message, frozen=True):
    """Member to coordinator: I have started."""

    peer: Peer
    pid: int


class Heartbeat(Message, frozen=True):
    """Member to coordinator: I live, and have been at `where` in my code for `busy_s`."""

    busy_s: float = 0.0
    where: str = ""
    is_sending: bool = False  # Something of mine waits for room on a link.


class Closed(Message, frozen=True):
    """The wire to its owner: the link to the sender is gone, with whatever was queued on it."""

    reason: str
    is_path_faulty: bool = False  # Some of the traffic got through, so a new link there would likely fail alike.


class Unreachable(Message, frozen=True):
    """Member to coordinator: my link to `peer` broke."""

    generation: int
    peer: str


class Failed(Message, frozen=True):
    """Member to coordinator: something raised."""

    job: int
    generation: int  # 0 while it loads the job.
    bad_input: bool
    text: str


class Load(Message, frozen=True):
    """Coordinator to member: take this job from the broadcasts, and forget the one before."""

    job: int
    gone: list[str] = []  # Members of earlier jobs. What still comes from them, or from their ranks, is ignored.


class JobLoaded(Message, frozen=True):
    """Member to coordinator: I can serve in this job."""

    job: int
