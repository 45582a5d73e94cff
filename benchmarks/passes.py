"""One slice's passes in this process: what cropping the kernels gains, and what smaller slices cost."""

import time
from typing import Any

import mxnet as mx

from benchmarks import figures
from benchmarks.nets import NETS, Net
from benchmarks.timing import judged_ratio, paired_ratio, print_table
from raymx.network.graph import Graph
from raymx.network.taps import crop_kernels

ROUNDS = 20


def bound(net: Net, rows: int, *, crops: bool = True) -> Any:
    symbol = net.symbol()
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(data=(rows, *net.shape))[0]))
    graph = Graph(symbol)
    if crops:
        crop_kernels(graph, shapes)
    values = {name: mx.nd.random.uniform(-0.05, 0.05, shape) for name, shape in shapes.items()}
    gradients = {name: each.copy() for name, each in values.items() if name not in ("data", "softmax_label")}
    aux = [mx.nd.ones(shape) for shape in symbol.infer_shape(**shapes)[2]]
    return graph.symbol().bind(mx.cpu(), values, gradients, aux_states=aux)


def seconds(executor: Any, slices: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(slices):
        executor.forward(is_train=True)
        executor.backward()
    mx.nd.waitall()
    return time.perf_counter() - began


def measure(net: Net) -> list[tuple[float, ...]]:
    """The seconds of each round: with whole kernels, with cropped ones, and as four slices."""
    half = net.batch_size // 2
    plain = bound(net, half, crops=False)
    cropped = bound(net, half)
    small = bound(net, half // 4)
    rounds = [(seconds(plain), seconds(cropped), seconds(small, 4)) for _ in range(ROUNDS + 1)]
    return list(zip(*rounds[1:]))


def main() -> None:
    times = {name: measure(net) for name, net in NETS.items()}
    figures.save("cropping", {name: paired_ratio(plain, cropped)[0] for name, (plain, cropped, _) in times.items()})
    titles = ["Times as fast with cropped kernels", "The passes of four slices, over one with as many rows"]
    columns = [(judged_ratio(plain, cropped), judged_ratio(small, cropped)) for plain, cropped, small in times.values()]
    print_table(["Ratio, 95% interval", *NETS], list(zip(titles, *columns)))


if __name__ == "__main__":
    main()
