"""Chooses how a batch is computed: on slices, in two halves, or whole on one worker.

A batch is cut only as far as the traces of its pass show that this gives what the whole batch gives.
"""

import dataclasses
from collections.abc import Collection, Sequence

from raymx.batch import BatchShape
from raymx.network import operators as ops
from raymx.network.graph import may_draw
from raymx.network.program import Program
from raymx.plan.split import Split, Weighting
from raymx.protocol import Halves, RowRule
from raymx.splitting.passes import Passes, Trace, ancestors, descendants
from raymx.splitting.rows import SAME, Flow, RowFollower
from raymx.splitting.tracer import ASSIGN, CONSTANT, FUNCTION, LABEL, OVERWRITE, WEIGHT, Node


def choose_split(passes: Passes, shape: BatchShape, slice_rows: Collection[int]) -> Split:
    """`slice_rows` are the sizes that its slices have."""
    whole = passes.trace(shape)
    if whole.is_networks_problem:
        return Split.whole(f"the network {whole.problem}")
    splits = [_Choice(passes.program, whole, passes.trace(shape._replace(rows=rows))).split() for rows in slice_rows]
    most_careful = max(splits, key=lambda each: (each.is_whole, each.halves is not None))
    if most_careful.halves and any(each.halves and each != most_careful for each in splits):
        return Split.whole("the network calls other operators for each size of slice")
    return most_careful


class _Choice:
    """Works out the Split for one shape of batch."""

    def __init__(self, program: Program, whole: Trace, part: Trace) -> None:
        self._program = program
        self._whole = whole
        self._part = part
        self._nodes = whole.nodes
        follower = RowFollower(whole.nodes, whole.rows, part.nodes, part.rows)
        self._alike = follower.alike
        self._flows = follower.flows

    def split(self) -> Split:
        if self._part.is_networks_problem:
            return Split.whole(f"the network {self._part.problem}")
        split = self._for_loss_function() if self._program.has_loss_function else self._for_loss_layers()
        if split.is_whole:
            return split
        synchronised = [
            each for each in self._nodes if each.op in self._program.synchronised_ops and _has_statistics(each)
        ]
        if any(ops.setting(each.attrs, "output_mean_var") for each in synchronised):
            return Split.whole("the network has a BatchNorm with output_mean_var")
        return dataclasses.replace(split, has_batch_norm=bool(synchronised))

    def _flow(self, place: int | str) -> Flow:
        return SAME if isinstance(place, str) else self._flows[place]

    def _rules(self, places: Sequence[int | str]) -> tuple[RowRule, ...]:
        shapes = [None if isinstance(place, str) else self._nodes[place].shape for place in places]
        return tuple(self._flow(place).as_rule(shape, self._whole.rows) for place, shape in zip(places, shapes))

    def _first_mixed(self, places: Sequence[int | str]) -> str | None:
        return next((flow.reason for flow in map(self._flow, places) if flow.kind == "mixed"), None)

    def _with_effects(self, places: range) -> list[int]:
        """Those that matter although no output may follow from them."""
        return [at for at in places if self._nodes[at].op in (ASSIGN, OVERWRITE) or _has_statistics(self._nodes[at])]

    def _weighting(self, place: int) -> Weighting | None:
        """What makes the slices' gradients of this loss layer add up. None if nothing does."""
        node = self._nodes[place]
        flow = self._flows[place]
        normalization = node.attrs.get("normalization", "null") if node.op != "make_loss" else "null"
        if flow.kind == "mixed" or ops.setting(node.attrs, "out_grad"):
            return None
        if flow.kind == "same":
            return "rows"
        if flow.kind != "rows":
            return None if normalization == "valid" else "sum" if flow.kind == "sum" else "rows"
        if node.op in ops.REGRESSION_LOSSES:  # It divides by all the labels' axes but the first.
            return None if self._flows[node.inputs[1]].axis else "sum"
        if node.op in ops.SOFTMAX_LOSSES and self._nodes[node.inputs[1]].shape == node.shape:
            return "sum"  # With probabilities for labels, it ignores `normalization`.
        if normalization == "batch":
            return "rows" if node.op in ops.SOFTMAX_LOSSES or flow.axis == 0 else "sum"
        return "valid" if normalization == "valid" else "sum"

    # A Symbol that ends in loss layers.

    def _for_loss_layers(self) -> Split:
        whole = self._whole
        nodes = self._nodes
        weightings = [self._weighting(place) for place in whole.heads]
        reason = self._first_mixed([*whole.heads, *whole.outputs])
        if not reason and all(weightings):
            return Split(weightings=tuple(filter(None, weightings)), outputs=self._rules(whole.outputs))
        reason = reason or "has a loss layer that divides by something of the whole batch"
        second_half = descendants(nodes, lambda place: place in whole.heads or self._flows[place].kind == "mixed")
        read = {*whole.outputs, *(each for place in second_half for each in nodes[place].inputs)}
        joined = sorted(place for place in read if isinstance(place, int) and place not in second_half)
        has_layers = any(nodes[place].op == WEIGHT and len(nodes[place].shape or ()) > 1 for place in joined)
        aux = {each.name for each in self._program.layout.tensors if each.saved_as == "aux"}
        has_aux = any(nodes[place].op == WEIGHT and nodes[place].attrs["name"] in aux for place in joined)
        if has_layers or has_aux:
            return Split.whole(f"the network {reason}")
        entries = tuple(nodes[place].entry or nodes[place].attrs["name"] for place in joined)
        return Split(halves=Halves(self._rules(joined), entries), reason=f"the loss {reason}")

    # A Block, or a Symbol with a loss function.

    def _for_loss_function(self) -> Split:
        whole = self._whole
        if reason := self._networks_problem():
            return Split.whole(f"the network {reason}")
        if not (reason := self._losses_problem()):
            kinds = [self._flows[whole.parts[place]].kind for place in self._program.parts.trained]
            weightings: tuple[Weighting, ...] = tuple("sum" if kind in ("rows", "sum") else "rows" for kind in kinds)
            if "rows" not in weightings or not any(each.op in ops.LOSSES for each in self._nodes):
                return Split(weightings=weightings, outputs=self._rules(whole.outputs), losses=self._rules(whole.parts))
            reason = "is a mean, and a loss layer before it ignores that"
        trained = getattr(self._program, "as_graph", None) or self._program
        if trained.loss is None or not self._can_run_loss_apart():
            return Split.whole(f"the loss {reason}, and cannot be run apart from the network")
        return Split(halves=self._halves_of_loss_function(), reason=f"the loss {reason}")

    def _halves_of_loss_function(self) -> Halves:
        whole = self._whole
        network = self._nodes[: whole.loss_start]
        loss = self._nodes[whole.loss_start :]
        is_unseen = bool(whole.problem) or any(each.op in ("Custom", FUNCTION) for each in loss)
        return Halves(
            self._rules(whole.outputs),
            network_may_draw=any(may_draw(each.op, each.attrs) for each in network),
            loss_may_draw=is_unseen or any(may_draw(each.op, each.attrs) for each in loss),
            loss_may_read_weights=is_unseen or any(self._nodes[place].op == WEIGHT for place in self._read_by_loss()),
        )

    def _read_by_loss(self) -> set[int]:
        """Its own nodes, and those that it reads other than through the network's outputs."""
        places = [*range(self._whole.loss_start or 0, len(self._nodes)), *self._whole.parts]
        return ancestors(self._nodes, places, lambda node: node.op == ops.OUTPUT)

    def _networks_problem(self) -> str | None:
        whole = self._whole
        end = whole.loss_start or 0
        if self._alike < end or (self._part.loss_start, self._part.outputs) != (end, whole.outputs):
            return f"does not do the same on {self._part.rows} row(s) as on {whole.rows}"
        return self._first_mixed([*whole.outputs, *self._with_effects(range(end))]) or self._loss_layer_in(range(end))

    def _losses_problem(self) -> str | None:
        whole = self._whole
        places = range(whole.loss_start or 0, len(self._nodes))
        if problem := whole.problem or self._part.problem:
            return problem
        if self._part.parts != whole.parts or len(self._part.nodes) != len(self._nodes):
            return f"does not do the same on {self._part.rows} row(s) as on {whole.rows}"
        return self._first_mixed([*whole.parts, *self._with_effects(places)]) or self._loss_layer_in(places)

    def _loss_layer_in(self, places: range) -> str | None:
        """Such a layer ignores the gradient that it is handed, so nothing can weight it."""
        layers = (place for place in places if self._nodes[place].op in ops.LOSSES and self._weighting(place) != "sum")
        return next((f"has a {self._nodes[place].op} that is not a sum over rows" for place in layers), None)

    def _can_run_loss_apart(self) -> bool:
        """Not if it changes parameters, or reads more of the network than its outputs and weights."""
        start = self._whole.loss_start or 0
        places = range(start, len(self._nodes))
        if any(self._nodes[place].op != OVERWRITE for place in self._with_effects(places)):
            return False
        return all(self._nodes[at].op in (WEIGHT, CONSTANT, LABEL) for at in self._read_by_loss() if at < start)


def _has_statistics(node: Node) -> bool:
    return ops.has_statistics(node.op, node.attrs)
