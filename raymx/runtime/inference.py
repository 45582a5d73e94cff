"""Work that changes no weight: evaluations and the probe. Both use the weights after the last commit."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator

from raymx import messages as m
from raymx.plan.rows import derive_seed
from raymx.runtime.coordinator import Coordinator
from raymx.runtime.dispatcher import OrderHeader
from raymx.runtime.work import Attempt, Work
from raymx.wire.packet import from_frames

_BATCHES_AHEAD = 2  # For each worker.


def probe(coordinator: Coordinator, work: Work, scoring: int) -> list[m.RowRule]:
    """Where the outputs have their rows, as one worker finds on this batch."""
    work = dataclasses.replace(work)  # The original may have an attempt of its own under way.
    whole = m.Slice(0, work.start, work.stop, 0, 1.0)

    def once() -> list[m.RowRule]:
        worker = coordinator.membership.generation.workers[0]
        coordinator.dispatcher.send_to_one(
            worker, work, coordinator.step, whole, lambda header: m.Probe(*header, None, scoring)
        )
        try:
            (rules,) = coordinator.await_attempt(work, "the measurement of the outputs").attached.values()
        finally:
            coordinator.dispatcher.forget(work)
        return from_frames(rules)

    return coordinator.despite_losses(once, f"the evaluation after step {coordinator.step}")


def evaluate(coordinator: Coordinator, batches: Iterator[Work], scoring: int) -> Iterator[Attempt]:
    """Yields each batch's complete attempt, in order."""
    dispatcher = coordinator.dispatcher
    evaluation = next(coordinator.membership.numbers)
    window: deque[Work] = deque()

    def order(header: OrderHeader) -> m.Order:
        return m.Evaluate(*header, None, evaluation, scoring)

    def next_complete() -> Attempt | None:
        workers = coordinator.membership.generation.workers
        window.extend(itertools.islice(batches, max(0, _BATCHES_AHEAD * len(workers) - len(window))))
        for work in window:
            if work not in dispatcher.attempts:
                whole = m.Slice(0, work.start, work.stop, derive_seed(0, "evaluation", work.number), 1.0)
                dispatcher.send_to_one(workers[work.number % len(workers)], work, coordinator.step, whole, order)
        return coordinator.await_attempt(window[0], "an evaluation") if window else None

    try:
        while attempt := coordinator.despite_losses(next_complete, f"the evaluation after step {coordinator.step}"):
            dispatcher.forget(window.popleft())
            coordinator.membership.note_progress()
            yield attempt
    finally:
        for work in window:
            dispatcher.forget(work)
