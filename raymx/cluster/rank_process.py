"""Where a rank's own process begins. `RankHost` starts it."""

import signal
import sys
import threading
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from raymx import protocol as m
from raymx.cluster.member_process import ActorConfig, RankTask, import_mxnet_alone, join_run, open_network
from raymx.cluster.python_process import name_and_tie_to_parent
from raymx.kvstore.client import Client
from raymx.script.rank.main import listen, run_rank
from raymx.script.resumable.snapshots import SnapshotSender


def warm_up() -> None:
    """In a spare process, before it knows whether it will be needed."""
    name_and_tie_to_parent("raymx-spare")
    import_mxnet_alone()
    from raymx.kvstore import store  # noqa: F401
    from raymx.script.rank import this_rank  # noqa: F401


def main(config: ActorConfig, peer: m.Peer, task: RankTask) -> None:
    name_and_tie_to_parent("raymx-rank")
    sys.stdout.reconfigure(line_buffering=True, errors="replace")  # type: ignore[union-attr]
    net = open_network(config, peer)
    client = Client(net)
    snapshot_sender = SnapshotSender(client)
    _handle_interrupts(client)
    join_run(config, net, client.status)
    threading.Thread(target=listen, args=(client,), name="raymx-client", daemon=True).start()
    if task.imports_mxnet_alone:
        import_mxnet_alone()
    run_rank(
        client,
        snapshot_sender,
        lambda: task.pickled.open(as_shipped=True, before_import=_connect_for_ray),
        task.places,
        _one_device_run,
    )


def _one_device_run(client: Client) -> AbstractContextManager[Any]:
    from raymx.cluster.one_device import launched_run

    return launched_run(client)


def _handle_interrupts(client: Client) -> None:
    """Ctrl-C may come from the terminal and from the launcher, and the second must not cut the clean-up short.

    With a checkpoint, only the launcher's counts, which comes after a last snapshot.
    """
    main_thread = threading.get_ident()
    is_told = threading.Event()

    def on_signal(number: int, frame: Any) -> None:
        if is_told.is_set() or not (client.begun.done() and client.begun.result().options.has_checkpoint):
            signal.signal(signal.SIGINT, lambda number, frame: None)
            raise KeyboardInterrupt

    def on_message(message: m.Interrupt) -> None:
        is_told.set()
        signal.pthread_kill(main_thread, signal.SIGINT)

    signal.signal(signal.SIGINT, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # Ray blocks it in the processes that it starts.
    client.on(m.Interrupt, on_message)


def _connect_for_ray(module: str) -> None:
    """An actor handle or an ObjectRef among a function's arguments unpickles only in a connected process."""
    if module.partition(".")[0] == "ray" and not (ray := import_module("ray")).is_initialized():
        ray.init(logging_level="ERROR", log_to_driver=False)
