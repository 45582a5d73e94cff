"""What a Symbol's loss layers say of themselves: what each is after."""

from collections.abc import Sequence
from dataclasses import replace

from raymx.batch import Input
from raymx.network import operators as ops
from raymx.network.graph import Graph, Node, attribute, flag
from raymx.network.program import Target

_ERRORS = {
    "LinearRegressionOutput": "mse",
    "MAERegressionOutput": "mae",
    "LogisticRegressionOutput": "binary_cross_entropy",
}
_ERRORS |= dict.fromkeys(ops.SOFTMAX_LOSSES, "cross_entropy")


def layer_targets(graph: Graph, inputs: Sequence[Input]) -> tuple[list[Target], tuple[int, ...]]:
    """The targets, and the heads whose labels they need the graph to put out.

    Where no layer reads a label as it is given, as in an autoencoder, each layer's error is reported as its loss.
    """
    labels = [each.name for each in inputs if each.is_label]
    ends = [entry[0] for entry in graph.outputs]
    layers = {head: (graph.nodes[at], ends.index(at)) for head, at in enumerate(graph.heads) if at in ends}
    targets = []
    for layer, output in layers.values():
        if layer["op"] in ops.OWN_LOSSES:
            targets.append(Target(layer["name"], "loss", output))
        elif layer["op"] != "Custom" and (label := graph.label_of(layer)) in labels:
            targets.append(_target(layer, output, labels.index(label)))
    if targets:
        return targets, ()
    computed = tuple(head for head, (layer, _) in layers.items() if layer["op"] in _ERRORS)
    for place, (layer, output) in enumerate((layers[head] for head in computed), len(labels)):
        targets.append(replace(_target(layer, output, place), error=_ERRORS[layer["op"]]))
    return targets or [Target("loss", "loss", 0)], computed


def _target(layer: Node, output: int, label: int) -> Target:
    name = layer["name"]
    if layer["op"] in ops.REGRESSION_LOSSES:
        return Target(name, "binary" if "Logistic" in layer["op"] else "regression", output, label)
    ignored = float(attribute(layer, "ignore_label", "-1")) if flag(layer, "use_ignore") else None
    axis = 1 if flag(layer, "multi_output") else -1 if flag(layer, "preserve_shape") else None
    return Target(
        name, "classes" if layer["op"] in ops.SOFTMAX_LOSSES else "margins", output, label, axis, ignored=ignored
    )
