"""A model of a step's time, checked against the measured runs, and projected to 256 devices.

Its inputs are measured apart from the runs that it is checked on: the floor, what cropped kernels gain on it, the
driver's time for each member, the step of a network too small to count, and the speed of the server's kernels.
"""

import statistics
import timeit
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import figures, scale, sleeper
from benchmarks.hosts import HALVED
from benchmarks.nets import MOMENTUM, NETS, Net, dense
from benchmarks.timing import judged, print_table, rounded, time_fit, trainer_for
from raymx.optim.reducer import subtree_sums
from raymx.optim.schedule import Schedule, fused_optimizer
from raymx.optim.spec import OptimizerSpec
from raymx.optim.updater import ShardUpdater
from raymx.plan.gradients import Part
from raymx.plan.layout import Layout, Tensor, cut_shards

PAYLOAD = 1448 / 1514  # Of an Ethernet frame.
FORWARD = 1 / 3  # Of a pass.
DEVICES_A_HOST = 8
HOPS = 4  # Of a step between hosts, one after another: Relay, Ready, Commit and Update.
UNSHAPED_GBITS = 100
GBITS = (1, 10, 100)


@dataclass(frozen=True)
class Costs:
    """Of one network, in ms."""

    floor: float
    protocol: float
    per_member: float
    add: float  # One further gradient in the server's sum.
    update: float  # The check and the update of all the weights, from two gradients.
    nbytes: int
    largest: float  # The largest tensor's share of the weights.

    def overheads(self, hosts: int, workers: int, gbits: float = 1, *, halved: bool = False) -> dict[str, float]:
        """What a step takes beyond the floor, with `workers` on each host."""
        one_way = (hosts - 1) / hosts * self.nbytes / (1 + halved) * 8 / (gbits * PAYLOAD * 1e6)
        # Weights come in during the forward pass, and gradients leave during the backward one. Neither can while the
        # largest layer computes, since it needs all of its weights and gives all of its gradient at once.
        cover = self.floor * (1 - self.largest)
        wire = max(0, one_way - FORWARD * cover) + max(0, one_way - (1 - FORWARD) * cover)
        return {
            "link": wire,
            "driver": self.protocol + self.per_member * max(0, hosts * (workers + 1) - 3),
            "server": self.update / hosts + self.add * (workers - 2 if hosts == 1 else workers - 1),
        }

    def step(self, hosts: int, workers: int, gbits: float = 1, *, halved: bool = False) -> float:
        return self.floor + sum(self.overheads(hosts, workers, gbits, halved=halved).values())


def kernel_ms(net: Net, gradients: int) -> float:
    size = net.nbytes() // 4
    fused = fused_optimizer(Schedule(*net.optimizer).optimizer)
    layout = Layout([Tensor("all", (size,), "float32", "dense")])
    optimizer_spec = OptimizerSpec(fused, None, "anywhere", False, (1.0,), (0.0,), 0)
    updater = ShardUpdater(
        layout, cut_shards(layout, 1, "anywhere")[0], optimizer_spec, np.zeros(layout.nbytes, np.uint8), 2
    )
    (total,) = subtree_sums([Part((at, at + 1), np.ones(size, np.float32), {}) for at in range(gradients)], gradients)

    def once() -> None:
        updater.reducer.inspect(total, False)
        updater.apply(total, 0.01, 1.0)

    return 1000 * statistics.median(timeit.repeat(once, number=1, repeat=15))


def cropped_floor(name: str, floors: list[float]) -> float:
    return statistics.median(floors) / figures.load("cropping")[name]


def measure_costs() -> dict[str, Costs]:
    tiny = Net(dense, (4,), 2, MOMENTUM, 2000, 0)
    driver = figures.load("coordinator")
    with trainer_for(tiny) as trainer:
        protocol = time_fit(trainer, tiny).mean_ms
    costs = {}
    for name, floors in figures.load("one host")["Floor"].items():
        net = NETS[name]
        update = kernel_ms(NETS[name], 2)
        add = max(0.0, kernel_ms(net, 8) - update) / 6
        sizes = net.sizes()
        floor = cropped_floor(name, floors)
        per_member = driver["256"] / 256
        costs[name] = Costs(floor, protocol, per_member, add, update, net.nbytes(), max(sizes) / sum(sizes))
    return costs


def check(costs: dict[str, Costs]) -> None:
    one = figures.load("one host")
    two = figures.load("two hosts")
    runs = [(f"{name}, one host", costs[name].step(1, 2), ms) for name, ms in one["raymx"].items()]
    for name, floors in two["Floor"].items():  # A machine's speed drifts, so each run has a floor of its own.
        then = replace(costs[name], floor=cropped_floor(name, floors))
        runs.append((f"{name}, two hosts", then.step(2, 1), two["raymx"][name]))
        runs.append((f"{name}, two hosts, float16", then.step(2, 1, halved=True), two[HALVED][name]))
    for spread, ms in figures.load("more hosts").items():
        hosts, workers = map(int, spread.split())
        runs += [(f"wide, {hosts} hosts", costs["wide"].step(hosts, workers), [ms])] * (hosts > 2)
    rows = [
        [name, rounded(said), rounded(ms := statistics.median(times)), judged(100 * abs(said / ms - 1), most=20)]
        for name, said, times in runs
    ]
    print_table(["ms a step", "Model", "Measured", "Percent off (target)"], rows)


def check_scale(wide: Costs) -> None:
    """Against Trainer on up to eight hosts. The floor is the step on one, less the overheads there."""
    net = Net(sleeper.network, (sleeper.WIDTH,), sleeper.ROWS, sleeper.OPTIMIZER, 0, 0)
    measured = {int(hosts): each["step_ms"] for hosts, each in figures.load("scale").items()}
    update = kernel_ms(net, 2)
    costs = replace(wide, add=0.0, update=update, nbytes=net.nbytes(), largest=1 / sleeper.LAYERS)
    costs = replace(costs, floor=measured.pop(1) - sum(costs.overheads(1, 1).values()))
    said = {hosts: costs.step(hosts, 1, UNSHAPED_GBITS) + HOPS * scale.DELAY_MS for hosts in measured}
    rows = [
        [hosts, rounded(said[hosts]), rounded(ms), judged(100 * abs(said[hosts] / ms - 1), most=20)]
        for hosts, ms in measured.items()
    ]
    print_table(["Hosts that sleep, ms a step", "Model", "Measured", "Percent off (target)"], rows)


def project(costs: dict[str, Costs]) -> None:
    def cell(each: Costs, gbits: float) -> str:
        overheads = each.overheads(256 // DEVICES_A_HOST, DEVICES_A_HOST, gbits)
        return f"{each.floor / (each.floor + sum(overheads.values())):.0%}, {max(overheads, key=overheads.__getitem__)}"

    rows = [[f"{gbits} Gbit/s", *(cell(each, gbits) for each in costs.values())] for gbits in GBITS]
    print_table(["Projected efficiency, first bottleneck", *costs], rows)


if __name__ == "__main__":
    check(costs := measure_costs())
    check_scale(costs["wide"])
    project(costs)
