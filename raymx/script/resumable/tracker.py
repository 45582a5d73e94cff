"""Follows a rank through its resumable loops: seeds each iteration, takes marks, and jumps to them after a restart.

A snapshot is a chain of marks: the ends of earlier loops, the current iteration of each loop around this one, and this
one's. A restarted script jumps from each to the next, so all the code between them runs on the state that it first had.
An outer loop's mark may be of an earlier iteration, if no snapshot came since. The quick ones between are run again.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType
from typing import Any, NoReturn

import mxnet as mx
import numpy as np

from raymx import protocol as m
from raymx.errors import CheckpointError
from raymx.kvstore.client import Client
from raymx.kvstore.errors import answers
from raymx.one_device.run import OneDeviceRun
from raymx.script.files.use import FileUse
from raymx.script.resumable import consumers, frames, wrappers
from raymx.script.resumable.fingerprints import Fingerprints
from raymx.script.resumable.marks import NotRestored, Registry, Stores, Variables
from raymx.script.resumable.seeds import FetchStreams, Seeds
from raymx.script.resumable.snapshots import Saved, SnapshotSender
from raymx.seeding import restore_state, save_state
from raymx.variables import results
from raymx.variables.arrays import Blobs
from raymx.variables.values import Texts
from raymx.wire.packet import from_frames

MOST_FINISHED_LOOPS = 32  # In one iteration, or outside all loops. A snapshot has the whole state for each.
_MOST_NAMES = 20
_TIMES_FROM = 1 << 30  # A larger number may be the time of day.
_END = object()


@dataclass
class Iteration:
    """One iteration of a loop, or the script outside all loops."""

    name: str = ""
    place: tuple[int, ...] = ()  # Each loop's ordinal and index. Seeds follow from it, and not from lines of code.
    is_reachable: bool = True  # A restart can get to its beginning.
    start: Saved | None = None  # The last mark of its loop, which leads there. Without one, the loop's beginning does.
    step: int = 0  # The steps before it.
    loops: int = 0
    sites: Counter[str] = field(default_factory=Counter)
    finished: list[tuple[str, Saved | None]] = field(default_factory=list)  # Each loop's name, and its end's mark.
    last_site: str = ""


@dataclass
class Loop:
    """A resumable loop that is open."""

    name: str
    site: str
    ordinal: int
    parent: Iteration
    holders: list[FrameType]  # With those of the loops around it.
    kept: list[Any]
    entry_clock: int
    entry_set_clocks: dict[str, int]
    variables: Variables | None  # None if no mark can be taken in it.
    iterable: Any = None
    beginning: list[int] | None = None  # See Mark.
    offers: int = 0  # The rank's, at this loop's last mark.
    index: int = 0
    current: Iteration = field(default_factory=Iteration)
    streams: FetchStreams | None = None  # Like the next, only in a one-device script. See Mark.
    on_ranks: tuple[int, int] | None = None


def _fetcher(iterable: Iterable[Any]) -> Callable[[], Any]:
    """Its first call begins the pass, which may shuffle. It returns _END after the last item."""
    begin = cache(partial(iter, iterable))
    return lambda: next(begin(), _END)


class Tracker:
    """Runs a rank's resumable loops."""

    def __init__(
        self,
        client: Client,
        snapshot_sender: SnapshotSender,
        registry: Registry,
        seeds: Seeds,
        files: FileUse,
        one_device: OneDeviceRun | None,
    ) -> None:
        self.texts = Texts()
        self._seeds = seeds
        self._files = files
        self._options = client.begun.result().options
        self._client = client
        self._snapshot_sender = snapshot_sender
        self._registry = registry
        self._one_device = one_device
        self._rank = client.begun.result().rank
        self._fingerprints = Fingerprints(client)
        self._stores = Stores(client)
        self._script = Iteration()
        self._open: list[Loop] = []
        self._offers = 0  # Counts the snapshots that it has taken part in, and its jumps.
        self._is_stored = False  # The snapshot that it goes on from is a checkpoint.
        self._has_told_of_no_loop = False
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
        elif self._options.has_checkpoint and not self._seeds.first and not self._has_told_of_no_loop:
            self._has_told_of_no_loop = True
            text = (
                "the script trains outside any resumable loop, so there is nothing for a checkpoint to hold. Wrap its "
                "loops in raymx.resumable(...)."
            )
            self._client.tell(m.COORDINATOR, m.Warn("CheckpointWarning", text))

    def iterate(self, iterable: Iterable[Any], keep: Sequence[Any], site: str) -> Iterator[Any]:
        loop = self._enter(frames.asking(sys._getframe()), keep, site)
        end = None
        try:
            loop.iterable = iterable
            iterable = self._as_it_first_was(loop, iterable)
            fetch = partial(self._fetch, loop, _fetcher(iterable))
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
        except NotRestored as error:
            self._start_over(loop, str(error))
        finally:
            self._leave(loop, end)

    def finish(self) -> None:
        self._give_up_on_marks_in("")

    # Entering and leaving.

    def _enter(self, asking: list[FrameType], keep: Sequence[Any], site: str) -> Loop:
        if self._seeds.first is None:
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
        around = outer.variables if outer else None
        variables = Variables(self._client, self._registry, self.texts, holders, kept, around) if can_mark else None
        clocks = (self._client.clock, self._client.set_clocks)
        self._open.append(Loop(name, site, parent.loops - 1, parent, holders, kept, *clocks, variables))
        self._open[-1].offers = self._offers
        self._open[-1].streams = FetchStreams({}) if self._one_device else None
        self._snapshot_sender.set_in_loop(True)
        return self._open[-1]

    def _can_jump(self, site: str, asking: list[FrameType]) -> bool:
        """Whether a restart could enter this loop anywhere but at its beginning."""
        if site not in self._fixed_consumers:
            self._fixed_consumers[site] = consumers.name_of_fixed(asking)
            if name := self._fixed_consumers[site]:
                self._warn(
                    f"the loop at {site} has {name}(...) around resumable(...), so a failure would run it again from "
                    f"its start. Put resumable outermost, as in resumable({name}(...))."
                )
        return not self._fixed_consumers[site] and not any(map(frames.is_comprehension, asking))

    def _ask_launcher(self) -> None:
        own_seed, *others = self._seeds.present()
        (packet,) = answers([self._client.call(m.COORDINATOR, partial(m.EnterLoops, seed=own_seed))])
        seed, self._ahead, self._firsts, self._blobs, self._is_stored = from_frames(packet.arrays)
        of_python, of_mxnet = (self._ahead and self._ahead[-1].seeds) or others
        self._seeds.first = (seed, of_python, of_mxnet)
        if self._options.has_checkpoint:
            is_known = self._ahead and not self._options.allows_changes
            self._files.inputs.end_set_up(self._ahead[-1].inputs if is_known else None)
        self._snapshot_sender.resume_from(list(self._ahead))

    def _is_open(self, loop: Loop) -> bool:
        return any(each is loop for each in self._open)

    def _leave(self, loop: Loop, end: Saved | None) -> None:
        if not self._is_open(loop):
            return
        while self._open.pop() is not loop:
            pass
        self._snapshot_sender.set_in_loop(bool(self._open))
        self._give_up_on_marks_in(loop.name + "@")
        finished = loop.parent.finished
        if len(finished) < MOST_FINISHED_LOOPS:
            finished.append((loop.name, end))
        elif loop.parent.is_reachable and loop.parent is self._script:
            self._warn(
                f"more than {MOST_FINISHED_LOOPS} resumable loops have run one after the other, the last at "
                f"{loop.site}, and a failure would run the later ones again from their start. Wrap the loop around "
                "them in resumable too."
            )

    def _warn(self, text: str) -> None:
        self._client.tell(m.COORDINATOR, m.Warn("InexactResumeWarning", text))

    # Iterations.

    def _reseed(self, loop: Loop, index: int | str, *, mxnet: bool = True) -> None:
        """A one-device script's own streams are saved. MXNet's cannot be, but in a first iteration it repeats."""
        is_saved = self._one_device is not None and not any(each.streams is None for each in self._ahead)
        place = (*loop.parent.place, loop.ordinal, index)
        self._seeds.move_to(place, mxnet=mxnet and not (is_saved and index == 0), others=not is_saved)

    def _end_iteration(self, loop: Loop) -> None:
        while self._open[-1] is not loop:  # A loop within was left unfinished, and its iterator is still held.
            self._leave(self._open[-1], None)
        ended = loop.current
        loop.index += 1
        self._give_up_on_marks_in(ended.name)
        if self._step == ended.step:
            self._end_step(loop)
        self._begin_iteration(loop, ended.start, wants_mark=self._offers > loop.offers)

    def _end_step(self, loop: Loop) -> None:
        self._step += 1
        if self._ahead:
            return
        request = self._checked
        is_awaited = bool(request or self._has_resumed)
        self._checked = None
        self._has_resumed = False
        self._fingerprints.end_step(self._step, loop.holders[-1].f_locals, is_awaited=is_awaited)
        if request and request.halts:
            self._snapshot_sender.halt()

    def _begin_iteration(self, loop: Loop, start: Saved | None, *, wants_mark: bool = False) -> None:
        can_mark = loop.variables is not None and not self._ahead and not mx.autograd.is_recording()
        request = self._snapshot_sender.due_request(loop.site) if can_mark else None
        if can_mark and (request or wants_mark):
            mx.nd.waitall()  # That is the step's own time.
            began = time.monotonic()
            taken = self._take(loop, is_end=False)
            start = taken or start
            if request and taken:
                self._snapshot_sender.offer(request, self._chain(taken), began)
                self._checked = request
                self._offers += 1
            elif request:
                self._snapshot_sender.decline(request, loop.site)
            loop.offers = self._offers
        is_reachable = loop.variables is not None
        place = (*loop.parent.place, loop.ordinal, loop.index)
        loop.current = Iteration(f"{loop.name}@{loop.index}/", place, is_reachable, start, self._step)
        self._fingerprints.begin_iteration(loop.holders[-1].f_locals)

    # Taking marks.

    def _take_end(self, loop: Loop) -> Saved | None:
        """Only a loop that comes after it needs this. Without it, a restart goes on from its last snapshot."""
        self._fingerprints.flush()
        if self._options.results and loop.parent is self._script:
            variables = frames.Scopes(loop.holders, {}).read()
            results.write(self._options.results, f"rank {self._rank}, after the loop at {loop.site}", variables)
        is_needed = loop.parent is self._script or loop.site in self._followed_sites
        is_room = len(loop.parent.finished) < MOST_FINISHED_LOOPS
        return self._take(loop, is_end=True) if is_needed and is_room and loop.variables and not self._ahead else None

    def _take(self, loop: Loop, *, is_end: bool) -> Saved | None:
        """None if some of the state cannot be saved."""
        assert loop.variables
        own: dict[str, Any] = {"own": (self._client.store_count,), "shares_steps": self._client.shares_steps}
        if self._one_device:
            own |= {"one_device": self._one_device.state(), "streams": save_state()}
        capture = loop.variables.capture(own, [each.iterable for each in self._open])
        logs, unsaved_files = self._files.logs.sizes()
        if unsaved := list(dict.fromkeys(capture.unsaved + unsaved_files)):
            self._warn(
                f"the loop at {loop.site} carries {', '.join(unsaved[:_MOST_NAMES])} from one iteration to the next, "
                "which a snapshot cannot hold. So none is taken there for now, and a failure goes back to an earlier "
                "one, or to the start. Make such an object before the loop or in every iteration, or give it "
                "state_dict and load_state_dict and pass it as keep."
            )
            return None
        assert self._seeds.first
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
            left_out=list(dict.fromkeys(capture.left_out))[:_MOST_NAMES],
            seeds=self._seeds.first[1:],
            beginnings={each.name: each.beginning for each in self._open if each.beginning},
            logs=logs,
            inputs=self._files.inputs.digests() if self._options.has_checkpoint else {},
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
                    each
                    for each in self._snapshot_sender.adopted
                    if each.loop == name or each.loop.startswith(name + "@")
                ]
                chain += [end] if end else [Saved(each, {}) for each in earlier]
        return sorted(chain, key=lambda each: each.mark.serial)

    # After a restart.

    def _beginning_ahead(self, loop: Loop) -> list[int] | None:
        return next((each.beginnings[loop.name] for each in self._ahead if loop.name in each.beginnings), None)

    def _as_it_first_was(self, loop: Loop, iterable: Any) -> Any:
        """A script that resumes by itself now has a range that begins later."""
        is_bar = type(iterable).__module__.startswith("tqdm")
        if type(numbers := iterable.iterable if is_bar else iterable) is not range:
            return iterable
        start, stop, step = self._beginning_ahead(loop) or (numbers.start, numbers.stop, numbers.step)
        loop.beginning = [start, numbers.stop if self._options.allows_changes else stop, step]
        if is_bar:
            iterable.iterable = range(*loop.beginning)
        return iterable if is_bar else range(*loop.beginning)

    def _fetch(self, loop: Loop, fetch: Callable[[], Any]) -> Any:
        item = fetch()
        if loop.beginning is None:
            fields = item if type(item) is tuple else [item]
            now = [int(each) for each in fields if isinstance(each, int | np.integer) and abs(int(each)) < _TIMES_FROM]
            loop.beginning = self._beginning_ahead(loop) or now
            if now and now != loop.beginning and not self._options.allows_changes:
                raise NotRestored(f"it began with {loop.beginning}, and now begins with {now}")
        return item

    def _start_over(self, loop: Loop, reason: str) -> NoReturn:
        if self._is_stored:
            raise CheckpointError(
                f"cannot resume the loop at {loop.site}: {reason}. Give it the same data and settings, or start over "
                "with another checkpoint folder."
            ) from None
        self._files.logs.end_restart()
        self._client.tell(m.COORDINATOR, m.StartOver(f"in the loop at {loop.site}, {reason}"))
        while True:  # The launcher ends this process.
            time.sleep(1)

    def _mark_ahead(self, loop: Loop) -> m.Mark | None:
        return next((each for each in self._ahead if each.loop == loop.name and loop.variables), None)

    def _skip(self, loop: Loop, iterable: Iterable[Any], fetch: Callable[[], Any], mark: m.Mark) -> None:
        is_unseen = wrappers.prepare(iterable, {wrappers.iterate.__code__})
        streams = FetchStreams(mark.streams or {}) if self._one_device else None
        ranks, rounds = mark.on_ranks or (1, 0)
        for index in range(mark.index):
            self._reseed(loop, index, mxnet=not (index and is_unseen))
            with wrappers.skipping(is_unseen, ranks if index < rounds else 1):
                item = streams.fetch_again(index, fetch) if streams else fetch()
            if item is _END:
                raise NotRestored(f"it had run {mark.index} times, but now ends after {index}")
        if streams:
            streams.end_replay()
        loop.streams = streams

    def _jump(self, loop: Loop, mark: m.Mark) -> Saved:
        assert loop.variables
        own = loop.variables.restore(mark, self._blobs, takes_new=self._options.allows_changes)
        self._files.logs.restore(mark.logs)
        self._stores.restore(own["stores"], mark, self._firsts, self._blobs)
        self._client.set_counts(mark.clock, mark.set_clocks, own["own"][0])
        if own.get("shares_steps"):
            self._client.note_sharing(of_steps=True)
        if self._one_device:
            self._one_device.resume(*own.get("one_device", (mark.step, [])))
        if "streams" in own:
            restore_state(own["streams"])
        loop.on_ranks = mark.on_ranks
        self._offers += 1
        loop.offers = self._offers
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
            self._warn(
                f"rank {self._rank} was to resume in the loop at {site}, but the script has not got there this time. "
                "It goes on from where it is. Let it decide from its variables, and not from the time or the files "
                "that it has written."
            )
            self._keep_ahead([each for each in self._ahead if each not in missed])

    def _keep_ahead(self, marks: list[m.Mark]) -> None:
        self._ahead = marks
        if not marks:
            self._blobs = {}
            self._files.logs.end_restart()
            self._has_resumed = True
