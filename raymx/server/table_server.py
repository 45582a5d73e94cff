"""A server's large tables: it gives out rows, sums and applies their gradients, and takes up stripes."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from raymx import protocol as m
from raymx.optim.spec import OptimizerSpec
from raymx.plan.gradients import Rows, Span, add_sparse, programs, run_program, sparse_from_arrays
from raymx.plan.layout import Layout
from raymx.server.table_part import TablePart
from raymx.wire.packet import Network, Packet

_STRIPES_UNDER_WAY = 4
Inspection = tuple[bool, np.ndarray]  # Whether a sum is finite, and terms of its squared norm.


class TableServer:
    """A server's share of a Trainer's tables.

    It outlasts generations, so the stripes that stay with this server never travel.
    """

    def __init__(self, net: Network, layout: Layout, spec: OptimizerSpec, *, clips: bool) -> None:
        self._net = net
        self._clips = clips
        self._is_lazy = spec.lazy
        self._trained = sorted(spec.row_states)
        self._parts = {
            key: TablePart(layout.tensors[key], spec.row_states[key].arrays if key in spec.row_states else ())
            for key in layout.tables
        }
        self._updater = None
        if self._trained:
            from raymx.optim.mx_updater import RowUpdater  # It imports MXNet.

            self._updater = RowUpdater(spec)
        # The rest begins anew with each generation.
        self.workers: set[str] = set()  # Those that have fetched rows.
        self._generation = 0
        self._step = 0
        self._owners: dict[int, np.ndarray] = {}  # By key, then stripe.
        self._place = -1
        self._held: dict[int, list[int]] = {}  # By key, the stripes that are ours to keep current.
        self._wanted: deque[tuple[int, int, str]] = deque()  # Key, stripe and whom to ask.
        self._asked: dict[tuple[int, int], str] = {}
        self._pushed: dict[int, list[tuple[Span, Mapping[int, Rows]]]] = defaultdict(list)  # By ticket.
        self._sums: dict[int, dict[int, Rows]] = {}
        self._early_fetches: list[Packet] = []

    # Taking up stripes.

    def begin(self, serve: m.Serve) -> None:
        """A server that is leaving is not among the generation's, and only gives its stripes away."""
        assert serve.tables
        names = [peer.name for peer in serve.servers]
        self._generation = serve.generation
        self._step = serve.step
        self._place = names.index(self._net.peer.name) if self._net.peer.name in names else -1
        self._owners = {key: np.array(plan.owners) for key, plan in serve.tables.items()}
        places = [place for place, holders in enumerate(serve.holders) if self._place in holders]
        self._held = {key: self._stripes_of(key, places) for key in self._parts}
        self.workers.clear()
        self._wanted.clear()
        self._asked.clear()
        self._pushed.clear()
        self._sums.clear()
        self._early_fetches.clear()
        for key, part in self._parts.items():
            if serve.restore:
                part.go_back_to(serve.step)
            self._find_stripes(key, serve.tables[key], serve.previous_servers)
        self._ask_for_more()

    def _stripes_of(self, key: int, places: Collection[int]) -> list[int]:
        return np.flatnonzero(np.isin(self._owners[key], list(places))).tolist()

    def _find_stripes(self, key: int, plan: m.TablePlan, previous_servers: Sequence[m.Peer]) -> None:
        part = self._parts[key]
        missing = [stripe for stripe in self._held[key] if not part.has(stripe)]
        part.make_room(len(missing))
        for stripe in missing:
            source = plan.sources[stripe]
            if source == m.FROM_DRAW and plan.draw:
                part.initialise(stripe, plan.draw)
            else:
                is_from_server = source >= 0 and previous_servers[source].name != self._net.peer.name
                self._wanted.append((key, stripe, previous_servers[source].name if is_from_server else m.COORDINATOR))

    def _ask_for_more(self) -> None:
        while self._wanted and len(self._asked) < _STRIPES_UNDER_WAY:
            self._ask(*self._wanted.popleft())
        if not self._asked and self._place >= 0:
            self._net.send(m.COORDINATOR, m.StripesHeld(self._generation))

    def _ask(self, key: int, stripe: int, source: str) -> None:
        self._asked[key, stripe] = source
        self._net.send(source, m.WantStripe(self._generation, key, stripe))

    def on_want_stripe(self, message: m.WantStripe, packet: Packet) -> None:
        part = self._parts[message.key]
        arrays = part.copy_of(message.stripe) if part.has(message.stripe) else []
        self._net.send(packet.sender, m.Stripe(message.generation, message.key, message.stripe), arrays)

    def on_stripe(self, message: m.Stripe, packet: Packet) -> None:
        if self._asked.get((message.key, message.stripe)) != packet.sender:
            return
        if not packet.arrays:
            self._ask(message.key, message.stripe, m.COORDINATOR)
            return
        del self._asked[message.key, message.stripe]
        self._parts[message.key].put(message.stripe, packet.arrays)
        self._ask_for_more()

    def on_closed(self, name: str) -> None:
        """The driver has every stripe that this server was to give."""
        self._wanted = deque((key, at, m.COORDINATOR if source == name else source) for key, at, source in self._wanted)
        for key, stripe in [wanted for wanted, source in self._asked.items() if source == name]:
            self._ask(key, stripe, m.COORDINATOR)

    # Steps.

    def on_fetch_rows(self, message: m.FetchRows, packet: Packet) -> None:
        self.workers.add(packet.sender)
        if message.step > self._step:  # Its Commit is on its way to us.
            self._early_fetches.append(packet)
            return
        rows = [self._parts[key].values(ids) for key, ids in zip(message.keys, packet.arrays)]
        self._net.send(packet.sender, m.FetchedRows(message.generation, message.ticket), rows)

    @property
    def is_trained(self) -> bool:
        return bool(self._trained)

    def add(self, message: m.PushRows, packet: Packet) -> Inspection | None:
        """Takes one worker's sums. Returns None until every slice is in."""
        pushed = self._pushed[message.ticket]
        for place, span in enumerate(message.spans):
            pushed.append((span, sparse_from_arrays(packet.arrays[2 * len(self._trained) * place :], self._trained)))
        spans = tuple(span for span, _ in pushed)
        if sum(stop - start for start, stop in spans) < message.total:
            return None
        del self._pushed[message.ticket]
        ((_, program),) = programs(spans, message.total)
        with np.errstate(over="ignore", invalid="ignore"):
            self._sums[message.ticket] = dict(run_program(program, [rows for _, rows in pushed], add_sparse))
            inspections = [self._inspect(key, rows) for key, rows in self._sums[message.ticket].items()]
        return all(finite for finite, _ in inspections), np.concatenate([terms for _, terms in inspections])

    def _inspect(self, key: int, rows: Rows) -> Inspection:
        """The norm has a term for each stripe, so it does not depend on which are here. A replica's do not count."""
        if not self._clips:
            return bool(np.isfinite(rows.values).all()), np.zeros(0)
        stripes = self._parts[key].stripes
        squares = np.square(rows.values, dtype=np.float64).sum(1)
        terms = np.bincount(rows.ids // stripes.length, squares, stripes.total)
        return bool(np.isfinite(terms).all()), terms[(self._owners[key] == self._place) & (terms != 0)]

    def apply(self, commit: m.Commit, counts: Sequence[int]) -> None:
        """`counts` has each key's updates, with this one."""
        for key, rows in self._sums.pop(commit.ticket, {}).items():
            part = self._parts[key]
            if len(part.held) > len(self._held[key]):  # A commit shows that the new owners have them.
                part.keep_only(self._held[key])
            if not commit.skip and key not in commit.idle:
                self._update(key, rows, commit, int(counts[key]))
        self._step = commit.step
        fetches = self._early_fetches
        self._early_fetches = []
        for packet in fetches:
            self.on_fetch_rows(packet.message, packet)

    def _update(self, key: int, rows: Rows, commit: m.Commit, number: int) -> None:
        assert self._updater
        part = self._parts[key]
        update = partial(
            self._updater.update_rows, key, number=number, learning_rate=commit.learning_rate, scale=commit.scale
        )
        if self._is_lazy and len(rows.ids):
            part.update(rows.ids, commit.step, partial(update, gradient=Rows(np.arange(len(rows.ids)), rows.values)))
        for stripe in () if self._is_lazy else self._held[key]:
            span = part.stripes.span(stripe)
            within = slice(*np.searchsorted(rows.ids, [span.start, span.stop]))
            gradient = Rows(rows.ids[within] - span.start, rows.values[within])
            part.update(np.arange(span.start, span.stop), commit.step, partial(update, gradient=gradient))

    def send_changes(self, snap: m.Snap, place: int) -> None:
        """Of the stripes that the server at `place` owns."""
        for key in self._trained:
            for arrays in self._parts[key].changes(self._stripes_of(key, [place]), snap.since):
                self._net.send_snapshot(m.SnappedRows(snap.ticket, place, key), arrays)

    def note_snapshot(self, snap: m.Snap) -> None:
        for part in self._parts.values():
            part.note_snapshot(self._step, snap.since)
