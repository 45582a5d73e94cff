"""A rank's process: its listening thread, its task, and telling the launcher how that ended."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import Any

from raymx import protocol as m
from raymx import shipping
from raymx.kvstore.client import Client
from raymx.script.resumable.snapshots import SnapshotSender
from raymx.shipping.files import Places
from raymx.shipping.tasks import Call, Script
from raymx.wire.packet import to_frames


def _at_own_exit(function: Callable[[], None]) -> None:
    """A forked child inherits exit handlers."""
    pid = os.getpid()
    atexit.register(lambda: function() if os.getpid() == pid else None)


def listen(client: Client) -> None:
    """For a thread of its own."""
    while True:
        try:
            for packet in client.net.poll(60):
                client.handle(packet)
        except Exception:  # The script may be waiting for what has just been lost, so the launcher ends the run.
            client.net.send(m.COORDINATOR, m.Failed(0, 0, False, traceback.format_exc()))
            client.fail("StoreError: this rank's listening thread has raised")


class _Ending:
    """Tells the launcher how the rank has ended, once."""

    def __init__(self, client: Client) -> None:
        self._result: shipping.Pickled | None = None
        self._client = client
        self._pid = os.getpid()
        self._is_told = False

    def keep_result(self, result: Any) -> None:
        self._result = shipping.pack(result, "the function's result")

    def tell(self, code: int = 0, error: str = "", text: str = "") -> None:
        if not self._is_told and os.getpid() == self._pid:
            self._is_told = True
            client = self._client
            done = partial(m.Done, code=code, error=error, text=text, lingers=client.lingers, rounds=client.rounds())
            client.call(m.COORDINATOR, done, to_frames(self._result)).result()

    def tell_of(self, raised: BaseException) -> None:
        if not isinstance(raised, SystemExit):
            self.tell(1, type(raised).__name__, "".join(traceback.format_exception(raised)))
        elif raised.code not in (0, None):
            code = raised.code if isinstance(raised.code, int) else 1
            self.tell(code, "SystemExit", f"it exited with {raised.code!r}")

    def at_exit(self) -> None:
        """The script's threads and exit handlers may use the store, so success is told only after them."""
        try:
            if not self._is_told:
                import_module("mxnet").nd.waitall()  # Our last pushes are owed to the others.
        except Exception as raised:
            self.tell_of(raised)
        self.tell()


def _run_task(
    client: Client,
    snapshot_sender: SnapshotSender,
    open_task: Callable[[], Call | Script],
    places: Places,
    one_device: Any,
) -> Any:
    from raymx.script.horovod import alias
    from raymx.script.rank.this_rank import ThisRank

    this_rank = ThisRank(client, snapshot_sender, places, one_device)
    this_rank.install()
    alias.install(client)
    task = open_task()
    this_rank.begin(task.words())
    try:
        result = task(places)
        this_rank.check_resumed()
        return result
    finally:
        this_rank.close()


def run_rank(
    client: Client,
    snapshot_sender: SnapshotSender,
    open_task: Callable[[], Call | Script],
    places: Places,
    one_device_run: Callable[[Client], AbstractContextManager[Any]],
) -> None:
    """For the main thread of a process that ends when this returns."""
    from raymx.kvstore import store  # MXNet is imported only once the rank is listening.

    store.install(client)
    ending = _Ending(client)
    _at_own_exit(ending.at_exit)  # After MXNet's own handler, and so run before it.
    try:
        begin = client.begun.result()
        os.environ.update(begin.environment)
        with one_device_run(client) if begin.options.one_device else contextlib.nullcontext() as one_device:
            result = _run_task(client, snapshot_sender, open_task, places, one_device)
        if result is not None:
            ending.keep_result(result)
    except SystemExit as raised:
        ending.tell_of(raised)
        raise
    except BaseException as raised:
        ending.tell_of(raised)
        if sys.excepthook is not sys.__excepthook__:  # Otherwise the launcher prints the traceback.
            raise
        sys.exit(1)
