"""The way in for one-device code that runs in the caller's own process, such as a notebook."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raymx import events
from raymx.cluster.local import LocalFleet
from raymx.cluster.one_device import one_device_run
from raymx.report.event_bus import EventBus
from raymx.runtime import submitted
from raymx.runtime.members import Fleet
from raymx.settings import Store, Workers, callback_list

Callback = Callable[[events.Event], Any]


@contextlib.contextmanager
def parallel(
    workers: int | tuple[int, int] | Workers | None = None,
    *,
    local_mode: bool | LocalFleet = False,
    ports: tuple[int, int] | None = None,
    encrypt: bool = True,
    callbacks: Callback | Sequence[Callback] = (),
    verbose: bool = True,
) -> Iterator[None]:
    """A `with` block within which the passes of Blocks and Modules run on workers.

    Args:
        workers, local_mode, verbose: As in `Trainer`.
        ports, encrypt: As in `Store`.
        callbacks: Functions that get every event. A step is one backward pass.
    """
    settings = workers if isinstance(workers, Workers) else Workers(workers)
    store = Store(ports=ports, encrypt=encrypt)

    def open_fleet() -> Fleet:
        if local_mode:
            return local_mode if isinstance(local_mode, LocalFleet) else LocalFleet()
        from raymx.cluster.ray_fleet import RayFleet

        return RayFleet(settings, store, verbose=verbose, overlaps=False)

    bus = EventBus(verbose=verbose, around_callbacks=contextlib.nullcontext)
    run = None
    reason = "failed"
    with bus.listening(callback_list("callbacks", callbacks)):
        try:
            is_restart = submitted.is_restart() and isinstance(settings.count, int)
            with one_device_run(open_fleet, settings, bus.emit, verbose=verbose, is_restart=is_restart) as run:
                yield
            reason = "finished"
        except KeyboardInterrupt:
            reason = "interrupted"
            raise
        finally:
            if run:
                bus.emit(events.FitEnded(step=run.step, reason=reason))
