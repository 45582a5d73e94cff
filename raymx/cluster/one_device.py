"""Makes this process the script of a one-device run, with members of its own."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Iterator

from raymx import events, loops, seeding
from raymx import protocol as m
from raymx.kvstore.client import Client
from raymx.one_device.run import OneDeviceRun
from raymx.report import progress
from raymx.runtime import submitted
from raymx.runtime.members import Fleet
from raymx.runtime.membership import Membership
from raymx.script.resumable import wrappers
from raymx.settings import Store, Workers
from raymx.wire.packet import to_frames

_STEPS_S = 0.25  # The launcher hears of steps so often.


@contextlib.contextmanager
def one_device_run(
    open_fleet: Callable[[], Fleet],
    workers: Workers,
    emit: Callable[[events.Event], None],
    *,
    verbose: bool,
    is_restart: bool = False,
) -> Iterator[OneDeviceRun]:
    """After a restart, it goes on with the workers that there are."""
    with contextlib.ExitStack() as stack:
        listeners = [emit]
        if verbose and progress.is_terminal():
            listeners.append(stack.enter_context(contextlib.closing(progress.ProgressBar(dict))))

        def tell_all(event: events.Event) -> None:
            for listener in listeners:
                listener(event)

        with seeding.preserved():  # Ray draws from Python's generator.
            fleet = stack.enter_context(contextlib.closing(open_fleet()))
            workers = submitted.resized(workers)
            fleet.check_room(1 if is_restart else workers.least)
            membership = Membership(fleet, workers, Store(), has_started=is_restart)
            run = OneDeviceRun(membership, tell_all)
        stack.enter_context(submitted.following(membership, lambda: run.step, run.note_resize))
        stack.enter_context(loops.sharding_with(lambda iterable: wrappers.shard(iterable, run.load)))
        with run.active():
            yield run


@contextlib.contextmanager
def launched_run(client: Client) -> Iterator[OneDeviceRun]:
    """In the process that `raymx launch` has started for the script. The launcher logs its events."""
    begin = client.begun.result()
    settings = pickle.loads(begin.options.one_device)
    unsent: list[events.Event] = []

    def send() -> None:
        client.tell(m.COORDINATOR, m.Happened(), to_frames(list(unsent)))
        unsent.clear()

    def emit(event: events.Event) -> None:
        unsent.append(event)
        if not isinstance(event, events.StepDone) or time.time() > unsent[0].time + _STEPS_S:
            send()

    def open_fleet() -> Fleet:
        on_error = sys.excepthook
        from raymx.cluster.ray_fleet import RayFleet

        fleet = RayFleet(settings.workers, settings.store, verbose=False, setup=settings.setup, overlaps=False)
        sys.excepthook = on_error  # Ray has put in its own.
        return fleet

    if settings.submitted:
        submitted.begin(*settings.submitted)
    is_restart = settings.is_resumed or begin.environment["DMLC_NUM_ATTEMPT"] != "0"
    with one_device_run(open_fleet, settings.workers, emit, verbose=True, is_restart=is_restart) as run:
        yield run
