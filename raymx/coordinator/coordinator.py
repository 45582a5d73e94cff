"""A Trainer's steps, and their recovery.

`submit` sends a batch to the workers. `gather` waits until they have all reported, and the servers have every slice's
gradient. `commit` logs the step, which makes it final. Anything before that may be cut short by a member's failure,
and is then done again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from raymx import events
from raymx import protocol as m
from raymx.coordinator.assigner import SliceAssigner
from raymx.coordinator.dispatcher import Dispatcher
from raymx.coordinator.holders import Holders
from raymx.coordinator.recovery_log import LoggedStep, RecoveryLog
from raymx.coordinator.work import Attempt, Job, Work
from raymx.errors import RaymxError
from raymx.plan import overlap
from raymx.plan.layout import cut_shards
from raymx.runtime.members import Generation, Member
from raymx.runtime.membership import Membership
from raymx.runtime.recovery import Facts, State, next_state
from raymx.runtime.waiter import Abandoned, Disrupted, Waiter
from raymx.state.snapshot import Snapshot
from raymx.wire.packet import Packet

T = TypeVar("T")


def _peers(members: Iterable[Member]) -> list[m.Peer]:
    return [member.peer for member in members if member.peer]


class Coordinator:
    """The driver's end of every step. It lasts for one job: a `fit`, or a `score` or `predict` outside one."""

    def __init__(
        self,
        membership: Membership,
        assigner: SliceAssigner,
        emit: Callable[[events.Event], None],
        job: Job,
        first: Snapshot,
        gives_up: Callable[[], bool],
    ) -> None:
        """A wait for members ends in Abandoned once `gives_up()`."""
        self.membership = membership
        self.assigner = assigner
        self.step = first.step  # Steps committed.
        self.pending: list[Work] = []  # Submitted, and not yet committed.
        self.state = job.python_state  # The Python state that the last committed pass has left. See Train.
        self.dispatcher = Dispatcher(membership, assigner, job)
        self.recovery_log = RecoveryLog(membership, first)
        handlers: dict[type, Callable[[Any, Packet], None]] = self.recovery_log.handlers | {
            m.Report: self.dispatcher.on_answer,
            m.Ready: self.dispatcher.on_answer,
            m.Unreachable: membership.on_unreachable,
            m.Serving: self._on_serving,
            m.StripesHeld: self._on_serving,
        }
        self.waiter = Waiter(membership, handlers, self._report_wait, self.dispatcher.back_up_late_workers)
        self._emit = emit
        self._gives_up = gives_up
        self._holders = Holders()  # The servers that hold the state, or are taking it up.
        self._previous_holders = Holders()  # The last that are known to have taken up all their stripes.
        self._held_step = 0  # The step that they are at. During a replay it is behind `step`.
        self._is_fetching = False  # They may have yet to get their shards from the snapshot's keepers.
        self._answers = 0  # To this generation's Serve.
        self._replayed = 0
        membership.load(job.server, job.worker)

    @property
    def _job(self) -> Job:
        return self.dispatcher.job

    def change_job(self, job: Job, snapshot: Snapshot) -> None:
        """Goes on from `snapshot`, which is of the last commit, with another job. Pending work is kept."""
        self.dispatcher.job = job
        self.dispatcher.forget_all()
        self.recovery_log.start_from(snapshot)
        self.state = job.python_state
        self._holders = Holders()
        self._previous_holders = Holders()
        self.membership.load(job.server, job.worker)

    def close(self) -> None:
        self.recovery_log.blobs.keep_only(())
        self.membership.unload()
        self.membership.fleet.withdraw()

    @contextlib.contextmanager
    def sharing(self, value: Any) -> Iterator[int]:
        """Broadcasts a value to the workers for a while. Yields the key that they find it under."""
        key = next(self.membership.numbers)
        self.membership.fleet.share(key, value, "worker")
        try:
            yield key
        finally:
            self.membership.fleet.unshare(key)

    def _report_wait(self, what: str, seconds: float) -> None:
        self._emit(events.Waiting(step=self.step, what=what, seconds=seconds))

    # A step.

    def submit(self, work: Work) -> None:
        self.pending.append(work)
        self._dispatch_pending()

    def _dispatch_pending(self) -> None:
        if self._is_steady and not all(work in self.dispatcher.attempts for work in self.pending):
            self.dispatcher.train_all(self.pending, self.step, self.state)

    def gather(self, gives_up: Callable[[], bool]) -> Attempt:
        """Returns whichever attempt at pending work is complete first. Commit it before anything else."""
        doing = f"step {self.step + 1}"

        def once() -> Attempt:
            self._dispatch_pending()
            self.waiter.until(lambda: self.dispatcher.first_complete(self.pending) or gives_up(), doing)
            if (attempt := self.dispatcher.first_complete(self.pending)) is None:
                raise Abandoned
            return attempt

        return self.despite_failures(once, doing)

    def revise(self, attempt: Attempt, work: Work) -> bool:
        """If `work` needs another split than the attempt had, discards that, queues `work`, and returns True."""
        assert attempt.recipe
        slice_ranges, split, _ = attempt.recipe
        is_same = work.whole_batch == attempt.work.whole_batch and self._job.split_for(work, slice_ranges) == split
        if len(slice_ranges) == 1 or is_same:
            return False
        self.pending[self.pending.index(attempt.work)] = work
        self.membership.end_generation()  # A new one clears what the servers hold of the attempt.
        return True

    def commit(self, attempt: Attempt, learning_rate: float, rescale: float) -> None:
        assert attempt.recipe
        self.pending.remove(attempt.work)
        self.recovery_log.record(LoggedStep(attempt.work, attempt.recipe, learning_rate, rescale))
        self.step += 1
        self.state = attempt.state
        self._apply(attempt, learning_rate, rescale)
        self.membership.note_progress()
        self.assigner.observe(attempt)

    def _apply(self, attempt: Attempt, learning_rate: float, rescale: float) -> None:
        self.dispatcher.forget(attempt.work)
        skip = not attempt.is_finite
        limit = self._job.clip_global_norm
        if limit is not None and not skip and (norm := attempt.norm * abs(rescale)) > limit:
            rescale *= limit / norm
        self._held_step += 1
        generation = self.membership.generation.number
        commit = m.Commit(
            generation, attempt.ticket, self._held_step, skip, learning_rate, rescale, attempt.idle, attempt.written
        )
        net = self.membership.net
        send = net.send_with_next if self.dispatcher.delegates(attempt) else net.send  # The next is a Delegate.
        for server in self._holders.servers:
            send(server.name, commit)
        self.recovery_log.request_if_due(self._held_step, self._holders)

    def abandon(self) -> None:
        """Forgets the work that is not committed."""
        self.pending.clear()
        self.membership.end_generation()

    # Recovery.

    @property
    def _is_steady(self) -> bool:
        return self.membership.is_intact and not self.membership.has_changed

    def despite_failures(self, action: Callable[[], T], doing: str) -> T:
        """Calls `action` on a working generation, and again on a new one whenever a failure cuts it short."""
        while True:
            while not self._is_steady and self._recover(doing):
                # Callbacks run here, outside the recovery. They may start work, or resize the run.
                replayed = self._replayed
                self._replayed = 0
                for event in self.membership.take_events(self.step, replayed):
                    self._emit(event)
            with contextlib.suppress(Disrupted):
                return action()

    def _recover(self, doing: str) -> bool:
        """Goes from state to state until the run is RUNNING again. Returns False if it never left that state."""
        if self.waiter.is_reporting:
            raise RaymxError("the run is waiting for its members, so a callback cannot use them just now")
        state = State.RUNNING
        has_acted = False
        while (state := next_state(state, self._facts())) is not State.RUNNING:
            has_acted = True
            try:
                self._act(state, doing)
            except Disrupted:
                pass
            except BaseException:
                self.membership.end_generation()  # It may be half formed.
                raise
        return has_acted

    def _facts(self) -> Facts:
        log = self.recovery_log
        log.forget_lost()
        is_short = self.waiter.is_short()
        # While the run waits, its servers may go, so a snapshot counts only on the driver.
        saved = log.on_driver if is_short else log.latest
        return Facts(
            is_intact=self.membership.is_intact,
            members_changed=self.membership.has_changed,
            servers_changed=self.membership.servers != self._holders.servers or self._is_fetching,
            has_work_under_way=self.dispatcher.is_busy,
            is_behind=self._held_step < self.step,
            can_snapshot=saved.step < (self.step if self._holds_last_commit else log.latest.step),
            is_short=is_short,
            is_hopeless=self.membership.is_hopeless,
        )

    def _act(self, state: State, doing: str) -> None:
        match state:
            case State.SNAPSHOTTING if self._holds_last_commit and not self.waiter.is_short():
                self.recovery_log.request_for_move(self.step, self._holders)
                self.waiter.until(lambda: self.recovery_log.latest.step == self.step, "a snapshot")
            case State.SNAPSHOTTING:
                self._bring_snapshot()
            case State.WAITING:
                self.membership.dismiss_leavers(staying=self._holders.servers)
                self.waiter.for_members(self._gives_up)
            case State.REGROUPING:
                self._form_generation(None)
            case State.RESTORING:
                self._restore(self.recovery_log.latest)
            case State.REPLAYING:
                self._replay(self.recovery_log.step_after(self._held_step))
            case State.GIVING_UP:
                raise self.membership.hopeless_error(doing, "trainer.model holds the last good weights.")

    def _restore(self, snapshot: Snapshot) -> None:
        self.recovery_log.abandon_requests()
        if snapshot.step < self._held_step:
            self.recovery_log.note_failure()
        self._holders = self._previous_holders.moved_to(
            self.membership.servers, self.membership.store.replicas, snapshot
        )
        self._held_step = snapshot.step
        self._is_fetching = bool(snapshot.peer_blobs)
        self._form_generation(snapshot)
        self._is_fetching = False
        if self.recovery_log.is_wanted:  # Perhaps of the restored step itself, and the replay starts after that.
            self.recovery_log.request_if_due(self._held_step, self._holders)

    def _form_generation(self, snapshot: Snapshot | None) -> None:
        """Tells the servers of a new generation, with their shares of the `snapshot`, and then the workers."""
        membership = self.membership
        generation = membership.form_generation(keeps_order=membership.settings.work_load_list not in (None, "auto"))
        self.dispatcher.forget_all()
        self.recovery_log.abandon_peer_requests()
        self._answers = 0
        layout = self._job.server.layout
        count = len(generation.servers)
        shards = overlap.count_shards(layout, count, self._job.server.optimizer_spec.sharding)
        if layout.tables:
            previous_servers = list(filter(membership.is_alive, self._previous_holders.servers))
        else:
            previous_servers = list(self.recovery_log.blobs.by_keeper(snapshot.peer_blobs if snapshot else ()))
        self._send_serves(generation, shards, snapshot, previous_servers)
        membership.dismiss_leavers(staying=[*generation.servers, *previous_servers])
        # A server reads its workers' gradient buffers as it applies a commit, so they must wait until all have.
        answers = 2 * count if layout.tables else count
        self.waiter.until(lambda: self._answers == answers, "the servers to take up their shards")
        self._previous_holders = self._holders
        membership.dismiss_leavers(staying=generation.servers + generation.workers)
        travelling = shards if overlap.pays(layout, count) and not self._job.worker.is_async else 1
        peers = _peers(generation.servers)
        tables = (peers, self._holders.places, self._holders.owners) if layout.tables else ([], [], {})
        for worker in generation.workers:
            (home,) = _peers([generation.homes[worker.name]])
            membership.net.send(worker.name, m.Attach(generation.number, home, travelling, peers[0], *tables))
        self.assigner.use_workers(generation.workers)

    def _send_serves(
        self, generation: Generation, count: int, snapshot: Snapshot | None, previous_servers: list[Member]
    ) -> None:
        """A previous server that is leaving gets one too, with no share."""
        servers = generation.servers
        holders = self._holders.places
        shards = cut_shards(self._job.server.layout, count, self._job.server.optimizer_spec.sharding)
        tables = self._previous_holders.plans_for(self._holders, previous_servers, self.recovery_log.on_driver)
        for place, server in enumerate(dict.fromkeys([*servers, *previous_servers])):
            held = [shard for at, shard in enumerate(shards) if place in holders[at % len(servers)]]
            holdings, arrays = snapshot.share_of(held) if snapshot else (None, [])
            threads = generation.threads_of(server, self.membership.settings.cpus)
            header = (generation.number, self._held_step, _peers(servers), count, threads, holdings)
            blobs = []
            if snapshot and snapshot.peer_blobs:
                blobs = [(self._source_for(server, extent).name, extent) for extent in arrays]
                arrays = []
            previous = _peers(previous_servers)
            serve = m.Serve(*header, holders=holders, tables=tables, previous_servers=previous, blobs=blobs)
            self.membership.net.send(server.name, serve, arrays)

    def _source_for(self, server: Member, extent: m.Extent) -> Member:
        keepers = self.recovery_log.blobs.keepers_of(extent.name)
        return max(keepers, key=lambda each: (each is server, each.node_id == server.node_id))

    def _on_serving(self, message: m.Serving | m.StripesHeld, packet: Packet) -> None:
        self._answers += message.generation == self.membership.generation.number

    def _replay(self, logged: LoggedStep) -> None:
        self.dispatcher.train(logged.work, self._held_step, logged.recipe)
        attempt = self.await_attempt(logged.work, f"the replay of step {self._held_step + 1}")
        self._apply(attempt, logged.learning_rate, logged.rescale)
        self._replayed += 1

    def await_attempt(self, work: Work, what: str) -> Attempt:
        self.waiter.until(lambda: self.dispatcher.attempts[work].is_complete, what)
        return self.dispatcher.attempts[work]

    # Snapshots.

    @property
    def _holds_last_commit(self) -> bool:
        """Whether living servers have all the state after it."""
        is_current = self._held_step == self.step and not self._is_fetching
        return is_current and bool(self._holders.servers) and all(self._holders.living(self.membership.is_alive))

    def _bring_snapshot(self) -> None:
        """Gets the driver the newest state that there is: the servers' own, or else the snapshot that they keep."""
        log = self.recovery_log
        log.forget_lost()
        step = self.step if self._holds_last_commit else log.latest.step
        if log.on_driver.step == step:
            return
        if self._holds_last_commit:
            log.request_for_driver(step, self._holders)
            self.waiter.until(lambda: log.on_driver.step == step, "a snapshot")
        else:
            log.fetch_latest()
            self.waiter.until(lambda: not log.blobs.is_fetching, "a snapshot")

    def request_snapshot(self, receiver: Callable[[Snapshot], None]) -> None:
        """Has the state after this step given to `receiver`, in the course of some later wait."""
        self.recovery_log.want(self.step, receiver)
        if self._holds_last_commit and self.recovery_log.is_wanted:
            self.recovery_log.request_if_due(self.step, self._holders)

    def await_snapshots(self) -> None:
        log = self.recovery_log
        if log.is_wanted:
            self.despite_failures(lambda: self.waiter.until(lambda: not log.is_wanted, "a snapshot"), "a snapshot")

    def snapshot(self) -> Snapshot:
        """The state after the last commit. For a callback of a Waiting event, the newest that the driver has."""
        while self.recovery_log.on_driver.step < self.step and not self.waiter.is_reporting:
            if self._holds_last_commit:
                with contextlib.suppress(Disrupted):
                    self._bring_snapshot()
            else:
                self.despite_failures(lambda: None, f"step {self.step}")
        return self.recovery_log.on_driver

    def state_after(self, step: int) -> bytes:
        """The Python state that goes with a snapshot."""
        return self.state if step == self.step else self.recovery_log.step_after(step).recipe.state

    def salvage(self) -> Snapshot:
        """The newest state that can be had without replaying or waiting for members."""
        for _ in range(3):
            with contextlib.suppress(Exception):
                self._bring_snapshot()
        return self.recovery_log.on_driver
