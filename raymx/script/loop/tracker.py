"""Follows a rank through its resumable loops: seeds each iteration, takes marks, and jumps to them after a restart.

A snapshot is a chain of marks: the ends of earlier loops, the current iteration of each loop around this one, and this
one's. A restarted script jumps from each to the next, so all the code between them runs on the state that it first had.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType
from typing import Any

import mxnet as mx

from raymx import messages as m
from raymx.errors import CheckpointError
from raymx.kvstore.client import Client
from raymx.kvstore.failures import answers
from raymx.one_device.run import OneDeviceRun
from raymx.plan.rows import derive_seed
from raymx.script.loop import consumers, frames, sharding, skipping
from raymx.script.loop.courier import Courier, Saved
from raymx.script.loop.fingerprints import Fingerprints
from raymx.script.loop.marks import Stores, Variables
from raymx.script.loop.registry import Registry
from raymx.script.loop.streams import FetchStreams
from raymx.seeding import numpy_state_hash, reseed, restore_state, save_state
from raymx.variables.arrays import Blobs
from raymx.wire.packet import from_frames

MOST_FINISHED_LOOPS = 32  # In one iteration, or outside all loops. A snapshot has the whole state for each.
_MOST_NAMES = 20
_END = object()


@dataclass
class Iteration:
    """One iteration of a loop, or the script outside all loops."""

    name: str = ""
    place: tuple[int, ...] = ()  # Each loop's ordinal and index. Seeds follow from it, and not from lines of code.
    is_reachable: bool = True  # A restart can get to its beginning.
    start: Saved | None = None  # The mark that leads there. A loop's first iteration needs none.
    step: int = 0  # The steps before it.
    loops: int = 0
    sites: Counter[str] = field(default_factory=Counter)
    finished: list[tuple[str, Saved | None]] = field(default_factory=list)  # Each loop's name, and its end's mark.
    last_site: str = ""
    began: float = field(default_factory=time.monotonic)


@dataclass
class Loop:
    name: str
    site: str
    ordinal: int
    parent: Iteration
    holders: list[FrameType]  # With those of the loops around it.
    kept: list[Any]
    entry_clock: int
    entry_set_clocks: dict[str, int]
    variables: Variables | None  # None if no mark can be taken in it.
    index: int = 0
    current: Iteration = field(default_factory=Iteration)
    streams: FetchStreams | None = None  # Like the next, only in a one-device script. See Mark.
    on_ranks: tuple[int, int] | None = None


def _fetcher(iterable: Iterable[Any]) -> Callable[[], Any]:
    """Its first call begins the pass, which may shuffle. It returns _END after the last item."""
    begin = cache(partial(iter, iterable))
    return lambda: next(begin(), _END)


class Tracker:
    def __init__(self, client: Client, courier: Courier, registry: Registry, one_device: OneDeviceRun | None) -> None:
        self._client = client
        self._courier = courier
        self._registry = registry
        self._one_device = one_device
        self._rank = client.begun.result().rank
        self._fingerprints = Fingerprints(client)
        self._stores = Stores(client)
        self._script = Iteration()
        self._open: list[Loop] = []
        self._seed: int | None = None
        self._step = 0
        self._serial = 0
        self._followed_sites: set[str] = set()  # Of the loops that another has come after, within an iteration.
        self._fixed_consumers: dict[str, str] = {}  # By site.
        self._ahead: list[m.Mark] = []  # Those that a restart has yet to jump to.
        self._firsts: list[m.Mark] = []  # Rank 0's.
        self._blobs: Blobs = {}
        self._checked: m.TakeSnapshot | None = None  # The request whose snapshot the next step follows.
        self._has_resumed = False

    def note_step(self, owner: Any) -> None:
        if self._open:
            self._fingerprints.note_step(owner)

    def iterate(self, iterable: Iterable[Any], keep: Sequence[Any], site: str) -> Iterator[Any]:
        loop = self._enter(frames.asking(sys._getframe()), keep, site)
        end = None
        try:
            fetch = _fetcher(iterable)
            if mark := self._mark_ahead(loop):
                if not mark.is_end and mark.index:
                    self._skip(loop, iterable, fetch, mark)
                    consumers.move_on(frames.asking(sys._getframe()), mark.index)
                saved = self._jump(loop, mark)
                if mark.is_end:
                    end = saved
                    self._reseed(loop, "end")
                    return
            self._begin_iteration(loop, saved if mark else None)
            while True:
                self._reseed(loop, loop.index)
                item = loop.streams.fetch(loop.index, fetch) if loop.streams else fetch()
                if item is _END:
                    break
                yield item
                del item
                if not self._is_open(loop):  # It goes on beside a loop that began before it, as in a zip.
                    while (item := fetch()) is not _END:
                        yield item
                    return
                self._end_iteration(loop)
            self._reseed(loop, "end")
            end = self._take_end(loop)
        finally:
            self._leave(loop, end)

    def finish(self) -> None:
        self._give_up_on_marks_in("")

    # Entering and leaving.

    def _enter(self, asking: list[FrameType], keep: Sequence[Any], site: str) -> Loop:
        if self._seed is None:
            self._ask_launcher()
        outer = self._open[-1] if self._open else None
        parent = outer.current if outer else self._script
        self._followed_sites.add(parent.last_site)
        parent.last_site = site
        parent.sites[site] += 1
        parent.loops += 1
        name = f"{parent.name}{site}#{parent.sites[site]}"
        holders = [each for each in asking if not frames.is_plumbing(each)]
        can_mark = parent.is_reachable and not mx.autograd.is_recording() and self._can_jump(site, asking)
        holders = [*(outer.holders if outer else ()), *reversed(holders)]
        kept = [*(outer.kept if outer else ()), *keep]
        variables = Variables(self._client, self._registry, holders, kept) if can_mark else None
        clocks = (self._client.clock, self._client.set_clocks)
        self._open.append(Loop(name, site, parent.loops - 1, parent, holders, kept, *clocks, variables))
        self._open[-1].streams = FetchStreams({}) if self._one_device else None
        self._courier.set_in_loop(True)
        return self._open[-1]

    def _can_jump(self, site: str, asking: list[FrameType]) -> bool:
        """Whether a restart could enter this loop anywhere but at its beginning."""
        if site not in self._fixed_consumers:
            self._fixed_consumers[site] = consumers.name_of_fixed(asking)
            if name := self._fixed_consumers[site]:
                self._warn(
                    f"the loop at {site} has {name}(...) around resumable(...), so a loss would run it again from its "
                    f"start. Put resumable outermost, as in resumable({name}(...))."
                )
        return not self._fixed_consumers[site] and not any(map(frames.is_comprehension, asking))

    def _ask_launcher(self) -> None:
        (packet,) = answers([self._client.call(m.COORDINATOR, partial(m.EnterLoops, seed=numpy_state_hash()))])
        self._seed, self._ahead, self._firsts, self._blobs = from_frames(packet.arrays)
        self._courier.resume_from(list(self._ahead))

    def _is_open(self, loop: Loop) -> bool:
        return any(each is loop for each in self._open)

    def _leave(self, loop: Loop, end: Saved | None) -> None:
        if not self._is_open(loop):
            return
        while self._open.pop() is not loop:
            pass
        self._courier.set_in_loop(bool(self._open))
        self._give_up_on_marks_in(loop.name + "@")
        finished = loop.parent.finished
        if len(finished) < MOST_FINISHED_LOOPS:
            finished.append((loop.name, end))
        elif loop.parent.is_reachable and loop.parent is self._script:
            self._warn(
                f"more than {MOST_FINISHED_LOOPS} resumable loops have run one after the other, the last at "
                f"{loop.site}, and a loss would run the later ones again from their start. Wrap the loop around them "
                "in resumable too."
            )

    def _warn(self, text: str) -> None:
        self._client.tell(m.COORDINATOR, m.Warn("InexactResumeWarning", text))

    # Iterations.

    def _reseed(self, loop: Loop, index: int | str, *, mxnet: bool = True) -> None:
        assert self._seed is not None
        seed = derive_seed(self._seed, self._rank, *loop.parent.place, loop.ordinal, index)
        if not self._one_device or any(each.streams is None for each in self._ahead):
            reseed(seed, mxnet=mxnet)
        elif (
            mxnet and index != 0
        ):  # MXNet's state cannot be saved. In a first iteration, it follows from what came before.
            mx.random.seed(seed)

    def _end_iteration(self, loop: Loop) -> None:
        while self._open[-1] is not loop:  # A loop within was left unfinished, and its iterator is still held.
            self._leave(self._open[-1], None)
        ended = loop.current
        loop.index += 1
        self._give_up_on_marks_in(ended.name)
        if self._step == ended.step:
            self._end_step(loop)
        # Within quick iterations no snapshot is taken, so they need no mark at their start.
        is_slow = ended.loops and time.monotonic() - ended.began >= self._courier.interval_s / 2
        self._begin_iteration(loop, None, wants_mark=bool(is_slow))

    def _end_step(self, loop: Loop) -> None:
        self._step += 1
        if self._ahead:
            return
        request = self._checked
        is_thorough = bool(request or self._has_resumed)
        self._checked = None
        self._has_resumed = False
        self._fingerprints.end_step(self._step, loop.holders[-1].f_locals, is_thorough=is_thorough)
        if request and request.halts:
            self._courier.halt()

    def _begin_iteration(self, loop: Loop, start: Saved | None, *, wants_mark: bool = False) -> None:
        can_mark = loop.variables is not None and not self._ahead and not mx.autograd.is_recording()
        request = self._courier.due_request() if can_mark else None
        if can_mark and (request or wants_mark):
            mx.nd.waitall()  # That is the step's own time.
            began = time.monotonic()
            start = self._take(loop, is_end=False)
            if request:
                chain = self._chain(start)
                self._courier.offer(request, chain, began)
                self._watch(loop, [each.mark for each in chain])
                self._checked = request
        is_reachable = loop.variables is not None and (start is not None or loop.index == 0)
        place = (*loop.parent.place, loop.ordinal, loop.index)
        loop.current = Iteration(f"{loop.name}@{loop.index}/", place, is_reachable, start, self._step)
        self._fingerprints.begin_iteration(loop.holders[-1].f_locals)

    # Taking marks.

    def _take_end(self, loop: Loop) -> Saved | None:
        """Only a loop that comes after it needs this. Without it, a restart goes on from its last snapshot."""
        self._fingerprints.flush()
        is_needed = loop.parent is self._script or loop.site in self._followed_sites
        is_room = len(loop.parent.finished) < MOST_FINISHED_LOOPS
        return self._take(loop, is_end=True) if is_needed and is_room and loop.variables and not self._ahead else None

    def _take(self, loop: Loop, *, is_end: bool) -> Saved:
        assert loop.variables
        own: dict[str, Any] = {"own": (self._client.store_count,), "shares_steps": self._client.shares_steps}
        if self._one_device:
            own |= {"one_device": self._one_device.state(), "streams": save_state()}
        capture = loop.variables.capture(own)
        stores = "" if self._rank else self._stores.capture(capture.blobs)
        self._serial += 1
        mark = m.Mark(
            loop=loop.name,
            ordinal=loop.ordinal,
            index=loop.index,
            is_end=is_end,
            serial=self._serial,
            step=self._step,
            entry_clock=loop.entry_clock,
            clock=self._client.clock,
            entry_set_clocks=loop.entry_set_clocks,
            set_clocks=self._client.set_clocks,
            variables=capture.description,
            stores=stores,
            blobs=list(capture.blobs),
            watched=capture.changed_in_place,
            left_out=list(dict.fromkeys(name.replace("'", "") for name in capture.left_out))[:_MOST_NAMES],
            streams=dict(loop.streams.states) if loop.streams else None,
            on_ranks=loop.on_ranks,
        )
        return Saved(mark, capture.blobs)

    def _chain(self, last: Saved) -> list[Saved]:
        chain = [last]
        for iteration in (each.parent for each in self._open):
            chain += [iteration.start] if iteration.start else []
            for name, end in iteration.finished:
                earlier = [
                    each for each in self._courier.adopted if each.loop == name or each.loop.startswith(name + "@")
                ]
                chain += [end] if end else [Saved(each, {}) for each in earlier]
        return sorted(chain, key=lambda each: each.mark.serial)

    def _watch(self, loop: Loop, marks: Sequence[m.Mark]) -> None:
        assert loop.variables
        find = loop.variables.baseline.find
        self._fingerprints.watch((path, find(path)) for mark in marks for path in mark.watched)

    # After a restart.

    def _mark_ahead(self, loop: Loop) -> m.Mark | None:
        return next((each for each in self._ahead if each.loop == loop.name and loop.variables), None)

    def _skip(self, loop: Loop, iterable: Iterable[Any], fetch: Callable[[], Any], mark: m.Mark) -> None:
        is_unseen = skipping.prepare(iterable, {sharding.iterate.__code__})
        streams = FetchStreams(mark.streams or {}) if self._one_device else None
        ranks, rounds = mark.on_ranks or (1, 0)
        for index in range(mark.index):
            self._reseed(loop, index, mxnet=not (index and is_unseen))
            with skipping.skipping(is_unseen, ranks if index < rounds else 1):
                item = streams.fetch_again(index, fetch) if streams else fetch()
            if item is _END:
                raise CheckpointError(
                    f"cannot resume the loop at {loop.site}: it had run {mark.index} times, but now ends after "
                    f"{index}. Give it the same data and settings, or start over with another checkpoint folder."
                )
        if streams:
            streams.end_replay()
        loop.streams = streams

    def _jump(self, loop: Loop, mark: m.Mark) -> Saved:
        assert loop.variables
        own = loop.variables.restore(mark, self._blobs)
        self._stores.restore(own["stores"], mark, self._firsts, self._blobs)
        self._client.set_counts(mark.clock, mark.set_clocks, own["own"][0])
        if own.get("shares_steps"):
            self._client.note_sharing(of_steps=True)
        if self._one_device:
            self._one_device.resume(*own.get("one_device", (mark.step, [])))
        if "streams" in own:
            restore_state(own["streams"])
        loop.on_ranks = mark.on_ranks
        self._watch(loop, self._courier.adopted)
        loop.index = mark.index
        loop.ordinal = mark.ordinal
        loop.entry_clock = mark.entry_clock
        loop.entry_set_clocks = mark.entry_set_clocks
        loop.parent.loops = mark.ordinal + 1
        self._step = mark.step
        self._serial = mark.serial
        self._keep_ahead([each for each in self._ahead if each.serial > mark.serial])
        return Saved(mark, {})

    def _give_up_on_marks_in(self, name: str) -> None:
        """The script has left this iteration or loop, so it will not get to the marks within."""
        if missed := [each for each in self._ahead if each.loop.startswith(name)]:
            site = missed[-1].loop.rpartition("/")[2].rpartition("#")[0]
            left_out = ", ".join(dict.fromkeys(name for each in self._courier.adopted for name in each.left_out))
            self._warn(
                f"rank {self._rank} was to resume in the loop at {site}, but the script has not got there this time. "
                "Let it decide from its variables, and not from the time or the files that it has written. Make "
                f"loaders and Modules before the loops or in every iteration. Snapshots leave out: {left_out or '-'}."
            )
            self._keep_ahead([each for each in self._ahead if each not in missed])

    def _keep_ahead(self, marks: list[m.Mark]) -> None:
        self._ahead = marks
        if not marks:
            self._blobs = {}
            self._has_resumed = True
