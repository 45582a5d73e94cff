"""What a run finds out about its network once, before its first step."""

from typing import NamedTuple

from raymx import seeding
from raymx.errors import InputError, listing
from raymx.network.program import Program
from raymx.splitting.passes import Passes, descendants
from raymx.splitting.reductions import find_reductions
from raymx.splitting.tracer import ASSIGN, CONSTANT, DATA, LABEL, WEIGHT, Tracer


class PythonState(NamedTuple):
    """Whether a network keeps Python state, and the attributes that its passes write."""

    is_kept: bool = False  # Whether a pass may depend on what an earlier one has left in Python.
    written: frozenset[str] = frozenset()  # The attributes that passes write.
    reason: str = ""


def find_state(passes: Passes) -> PythonState:
    """Traces three passes in a row. What the first makes and the others only read is a cache, and no state."""
    program = passes.program
    if not program.runs_own_code:
        return PythonState()
    tracer = Tracer(lambda nodes, place: 1.0)
    traces = []
    ends = []
    with passes.tracing(tracer):
        saved = [passes.attributes.save(tracer.lacks_values)]
        for _ in range(3):
            with seeding.preserved():  # Other draws are no sign of state.
                traces.append(passes.run(program.batch_shape))
            ends.append(len(tracer.nodes))
            saved.append(passes.attributes.save(tracer.lacks_values))
    written = program.written_by_trial.union(*(each.differences(saved[0]) for each in saved[1:]))
    reason = "it keeps Python state from one pass to the next" + (
        f" ({listing(sorted(written), 3)})" if written else ""
    )
    statistics = {each.name for each in program.layout.tensors if each.kind == "aux"}
    if assigned := {each.attrs["name"] for each in tracer.nodes if each.op == ASSIGN} - statistics:
        return PythonState(True, written, f"its pass assigns to parameters ({listing(sorted(assigned), 3)})")
    if not all(each.is_complete for each in traces) or tracer.numbers_read:  # A real pass may do more.
        trace = passes.trace(program.batch_shape)
        if trace.is_networks_problem:  # It runs whole anyway.
            return PythonState(True, written, f"the network {trace.problem}")
        return PythonState(not all(map(passes.attributes.is_log, written)), written, reason)
    nodes = tracer.nodes
    varying = descendants(nodes, lambda place: nodes[place].op in (DATA, LABEL, WEIGHT))
    calls = [
        [(nodes[at].op, nodes[at].attrs, nodes[at].shape) for at in range(trace.start, end) if at in varying]
        for trace, end in zip(traces, ends)
    ]
    last = traces[-1]
    carried = {each for node in nodes[last.start :] for each in node.inputs if each < last.start}
    carries_arrays = any(place in varying or (place >= ends[0] and nodes[place].op != CONSTANT) for place in carried)
    counts = any(not passes.attributes.is_log(name) for name in saved[3].differences(saved[2]))
    return PythonState(counts or carries_arrays or calls[0] != calls[1] or calls[1] != calls[2], written, reason)


def is_mean(program: Program) -> bool:
    """Whether the loss function has divided by the rows already. Loss layers follow Module, which does not ask."""
    if not program.has_loss_function:
        return False
    if (reductions := find_reductions(program, is_training=True)).parts:
        verdicts = {reductions.parts[place].is_mean for place in program.parts.trained} - {None}
        return verdicts == {True}
    if program.parts.ends_in_mean is None:
        raise InputError(
            "the loss is a single number, and raymx cannot tell whether it is a sum or a mean over the rows. Pass "
            "Trainer(normalize_by=1) for a mean, or the batch size for a sum: what gluon.Trainer.step would be given."
        )
    return program.parts.ends_in_mean


def check_last_batch(passes: Passes, rows: int) -> None:
    """For data that end in a batch of so many rows."""
    shape = passes.program.batch_shape
    last = passes.trace(shape._replace(rows=rows))
    if last.has_raised and passes.trace(shape).is_complete:
        raise InputError(
            f"the last batch of each epoch is short, and {'the network' if last.is_networks_problem else 'the loss'} "
            f"{last.problem}. If the batch size is written into it, write 0 or -1 for the batch axis, as in "
            f"Reshape((0, -1)). Otherwise pass a number of rows that {shape.rows} divides."
        )
