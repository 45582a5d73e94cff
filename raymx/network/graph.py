"""Reading and rewriting a Symbol's graph, through its JSON. A rewrite applies to a Block's calls too."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import mxnet as mx

from raymx.network.operators import BATCH_NORMS, LOSSES, OWN_LOSSES, setting

Rewrite = Callable[[str, dict[str, Any]], str]
SYNC_BATCH_NORM = "_contrib_SyncBatchNorm"
Node = dict[str, Any]
SQUARE_SUM = "_square_sum"
_RESHAPES = {"Reshape", "Flatten", "expand_dims", "squeeze", "_copy", "Cast"}
_PICKS = (_RESHAPES - {"Cast"}) | {"slice", "slice_axis", "SliceChannel", "transpose"}
_ROW_BY_ROW = {"null", "FullyConnected", "Convolution", "Deconvolution", "Activation", "Pooling", "BatchNorm"}
_RANDOM_PREFIXES = ("_random", "_sample", "_shuffle", "_image_random", "random_", "sample_")
_RANDOM_NUMPY = {"uniform", "normal", "choice", "multinomial", "bernoulli", "random", "gamma", "exponential", "pareto"}


def synchronised_ops(used: Collection[str], sync_batch_norm: bool | None) -> frozenset[str]:
    """The operators to synchronise, in a network that is known to call those that are `used`."""
    ops = frozenset([SYNC_BATCH_NORM] if sync_batch_norm is False else BATCH_NORMS)
    return frozenset() if ops.isdisjoint(used) else ops


def without_barrier(op: str, attrs: dict[str, Any]) -> str:
    """SyncBatchNorm becomes BatchNorm. It would wait for `ndev` callers within one process, and there is only one."""
    if op != SYNC_BATCH_NORM:
        return op
    attrs.pop("ndev", None)
    attrs.pop("key", None)
    return "BatchNorm"


def as_in_inference(op: str, attrs: dict[str, Any]) -> str:
    """Turns off batch statistics and dropout, though the pass is a training one."""
    op = without_barrier(op, attrs)
    if "BatchNorm" in op:
        attrs["use_global_stats"] = "True"
    elif op in ("Dropout", "RNN"):
        attrs["p"] = "0"
    return op


_ROW_BY_ROW |= {"Dropout", "Flatten", "elemwise_add", "Embedding", "LeakyReLU", "LRN", "relu", "tanh", "sigmoid"}
_ROW_BY_ROW |= {"_copy", "Cast", "clip", "_mul_scalar", "_div_scalar", "_plus_scalar", "_minus_scalar"}
_RANDOM_NUMPY |= {"powerd", "weibull", "rayleigh", "logistic", "gumbel", "laplace", "shuffle"}


def is_random(op: str) -> bool:
    """Whether an operator may draw random numbers, with some attributes."""
    is_numpys = op.startswith("_np") and any(word in op for word in _RANDOM_NUMPY)
    return is_numpys or op.startswith(_RANDOM_PREFIXES) or op in ("Dropout", "RNN")


def may_draw(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether an operator may draw random numbers, with these attributes."""
    rate = float(attrs.get("p", 0 if op == "RNN" else 1)) if op in ("Dropout", "RNN") else 1
    return bool(is_random(op) and rate) or attrs.get("act_type") == "rrelu"


def attribute(node: Node, name: str, default: str = "") -> str:
    return str(node.get("attrs", {}).get(name, default))


def flag(node: Node, name: str) -> bool:
    return bool(setting(node.get("attrs", {}), name))


def scale_name(head: int) -> str:
    return f"raymx_scale{head}"


class Graph:
    """A Symbol's nodes, in a form that can be read and changed."""

    def __init__(self, symbol: Any) -> None:
        self._json = json.loads(symbol.tojson(remove_amp_cast=False), strict=False)
        self.nodes: list[Node] = self._json["nodes"]
        self.outputs: list[list[int]] = self._json["heads"]
        ends = {entry[0] for entry in self.outputs}
        self.heads = [
            at for at, node in enumerate(self.nodes) if node["op"] in LOSSES or (node["op"] == "Custom" and at in ends)
        ]

    def symbol(self) -> Any:
        self._json.pop("node_row_ptr", None)
        self._json["arg_nodes"] = [at for at, node in enumerate(self.nodes) if node["op"] == "null"]
        return mx.sym.load_json(json.dumps(self._json, ensure_ascii=False))  # MXNet reads no \u escapes.

    def variables(self) -> list[Node]:
        return [node for node in self.nodes if node["op"] == "null"]

    def readers(self, name: str) -> set[str]:
        """The operators that read a variable."""
        places = {at for at, node in enumerate(self.nodes) if node["op"] == "null" and node["name"] == name}
        return {node["op"] for node in self.nodes if any(entry[0] in places for entry in node["inputs"])}

    def final_readers(self, name: str) -> set[str]:
        """Likewise, looking past the operators that only pick or rearrange its values."""
        places = {at for at, node in enumerate(self.nodes) if node["op"] == "null" and node["name"] == name}
        readers = set()
        for at, node in enumerate(self.nodes):
            if any(entry[0] in places for entry in node["inputs"]):
                if node["op"] in _PICKS:
                    places.add(at)
                else:
                    readers.add(node["op"])
        return readers | {"output" for entry in self.outputs if entry[0] in places}

    def ancestors(self, at: int) -> set[int]:
        """A node, and all that it is computed from."""
        seen = {at}
        waiting = [at]
        while waiting:
            earlier = {entry[0] for entry in self.nodes[waiting.pop()]["inputs"]} - seen
            seen |= earlier
            waiting += earlier
        return seen

    def part(self, *entries: list[int]) -> Any:
        """The Symbol that computes just these outputs of nodes."""
        outputs = list(self.outputs)
        self.outputs[:] = entries
        try:
            return self.symbol()
        finally:
            self.outputs[:] = outputs

    def label_of(self, head: Node) -> str | None:
        """The variable whose values, in their order, are this loss layer's labels."""
        if len(head["inputs"]) < 2:
            return None
        node = self.nodes[head["inputs"][1][0]]
        while node["op"] in _RESHAPES:
            node = self.nodes[node["inputs"][0][0]]
        return node["name"] if node["op"] == "null" else None

    def runs_python(self) -> bool:
        return any(node["op"] == "Custom" or "subgraphs" in node for node in self.nodes)

    def may_draw(self) -> bool:
        """Whether a pass may use random numbers."""
        return self.runs_python() or any(may_draw(node["op"], node.get("attrs", {})) for node in self.nodes)

    def ops(self) -> set[str]:
        """With those in the bodies of its loops."""
        return set(_ops_of(self.nodes))

    def uses_bfloat16(self) -> bool:
        return any(
            "bfloat16" in attribute(node, "dtype") or attribute(node, "__dtype__") == "12" for node in self.nodes
        )

    def may_be_sparse(self) -> bool:
        return any(
            node["op"] in ("dot", "_contrib_SparseEmbedding") or flag(node, "sparse_grad") for node in self.nodes
        )

    def is_row_by_row(self) -> bool:
        """Whether every operator is a common layer, whose shapes are known before it runs."""
        return all(
            node["op"] in _ROW_BY_ROW | LOSSES - OWN_LOSSES
            or (node["op"] == "Concat" and attribute(node, "dim", "1") == "1")
            for node in self.nodes
        )

    def fingerprint(self) -> str:
        def settings(node: Node) -> list[Any]:
            return sorted(item for item in node.get("attrs", {}).items() if not item[0].startswith("__"))

        shape = [(node["op"], settings(node) * (node["op"] != "null"), node["inputs"]) for node in self.nodes]
        return hashlib.sha256(json.dumps([shape, self.outputs]).encode()).hexdigest()

    def add(self, op: str, *inputs: list[int], name: str = "", **attrs: object) -> list[int]:
        at = len(self.nodes)
        strings = {key: str(value) for key, value in attrs.items()}
        self.nodes.append({"op": op, "name": name or f"raymx{at}", "attrs": strings, "inputs": list(inputs)})
        return [at, 0, 0]

    def add_variable(self, name: str, **attrs: object) -> list[int]:
        return self.add("null", name=name, **attrs)

    def surround(self, at: int, op: str) -> None:
        """Applies an operator to a node's first input, and to its output. The output keeps its name."""
        inner = self.nodes[at]
        inner["inputs"][0] = self.add(op, inner["inputs"][0])
        outer = self.add(op, [len(self.nodes), 0, 0], name=inner["name"])[0]
        inner["name"] += "_within"
        self.nodes[at] = self.nodes[outer]
        self.nodes[outer] = inner

    def store_densely(self, names: Collection[str]) -> None:
        """Row-sparse weights are bound to dense memory; their gradients stay sparse."""
        for node in self.variables():
            if node["name"] in names:
                node.get("attrs", {}).pop("__storage_type__", None)

    def square_densely(self) -> None:
        """MXNet's sum of squares takes only row-sparse weights, and ours are bound to dense memory."""
        for node in list(self.nodes):
            if node["op"] == SQUARE_SUM and self.nodes[node["inputs"][0][0]]["op"] == "null":
                node["op"] = "sum"
                node["inputs"][0] = self.add("square", node["inputs"][0])

    def scale_gradient(self, head: int) -> None:
        """Multiply a loss layer's gradient by the variable `scale_name(head)`, and leave its output as it is.

        Only the backward pass needs that variable's value.
        """
        inputs = self.nodes[self.heads[head]]["inputs"]
        scale = self.add("null", name=scale_name(head), __shape__=(1,))
        still = self.add("BlockGrad", inputs[0])
        moving = self.add("broadcast_mul", self.add("elemwise_sub", inputs[0], still), scale)
        inputs[0] = self.add("elemwise_add", still, moving)

    def depends_on(self, at: int, variables: Collection[str]) -> bool:
        nodes = (self.nodes[each] for each in self.ancestors(at))
        return any(node["op"] == "null" and node["name"] in variables for node in nodes)

    def output_labels(self, heads: Collection[int]) -> None:
        """Append the labels of these loss layers to the outputs."""
        self.outputs += [self.add("BlockGrad", self.nodes[self.heads[head]]["inputs"][1]) for head in heads]

    def block_other_outputs(self) -> None:
        """Outputs that are no loss send no gradient back."""
        self.outputs[:] = [entry if entry[0] in self.heads else self.add("BlockGrad", entry) for entry in self.outputs]

    def output_valid_counts(self, heads: Collection[int]) -> None:
        """Append the counts that these loss layers divide by to the outputs."""
        for node in (self.nodes[self.heads[head]] for head in heads):
            if node["op"] in OWN_LOSSES:
                valid = self.add("_greater_scalar", node["inputs"][0], scalar=attribute(node, "valid_thresh", "0"))
            else:
                valid = self.add("_not_equal_scalar", node["inputs"][1], scalar=attribute(node, "ignore_label", "-1"))
            self.outputs.append(self.add("sum", self.add("Cast", self.add("BlockGrad", valid), dtype="float64")))

    def rewrite(self, rewrite: Rewrite) -> None:
        _rewrite_nodes(self.nodes, rewrite)


def _ops_of(nodes: list[Node]) -> Iterator[str]:
    for node in nodes:
        yield node["op"]
        for subgraph in node.get("subgraphs", ()):
            yield from _ops_of(subgraph["nodes"])


def _rewrite_nodes(nodes: list[Node], rewrite: Rewrite) -> None:
    for node in nodes:
        if node["op"] != "null":
            node["op"] = rewrite(node["op"], node.setdefault("attrs", {}))
        for subgraph in node.get("subgraphs", ()):
            _rewrite_nodes(subgraph["nodes"], rewrite)
