"""Draws docs/performance.svg from the tables of docs/performance.md: the ratios, with their 95% intervals."""

import re

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.lab import ROOT

PEERS = {
    "`dist_sync`": ("MXNet dist_sync", "#1f77b4"),
    "Horovod": ("Horovod", "#ff7f0e"),
    "one process": ("One MXNet process", "#8c8c8c"),
}
SECTIONS = {"One host": "One host", "Several hosts": "Two hosts, 1 Gbit/s"}


def ratio_table(section: str) -> dict[str, list[str]]:
    """The cells of the section's first table of ratios, by the first of their row."""
    text = (ROOT / "docs/performance.md").read_text().split(f"\n## {section}\n")[1]
    table = text[text.index("| Ratio") :].split("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return {first: rest for first, *rest in rows}


def ratio_and_interval(cell: str) -> list[float]:
    ratio, *_, low, high = map(float, re.findall(r"[\d.]+", cell))
    return [ratio, low, high]


plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "raymx", "font.family": "sans-serif"}
figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, width_ratios=(3, 1.3), layout="constrained")
for panel, (section, title) in zip(panels, SECTIONS.items()):
    table = ratio_table(section)
    nets = table["Ratio (target), interval"]
    peers = [who for who in PEERS if f"Times as fast as {who}" in table]
    for turn, who in enumerate(peers):
        label, colour = PEERS[who]
        places = np.arange(len(nets)) + 0.27 * (turn - (len(peers) - 1) / 2)
        ratios, lows, highs = np.transpose(list(map(ratio_and_interval, table[f"Times as fast as {who}"])))
        bars = panel.bar(places, ratios, 0.25, yerr=[ratios - lows, highs - ratios], color=colour, label=label)
        panel.bar_label(bars, fmt="%.2f", size=9)
    panel.axhline(1, color="black", linewidth=0.8, zorder=0)
    panel.set(title=title, xticks=range(len(nets)), xticklabels=nets, ymargin=0.15)
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("raymx, times as fast as the peer")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.savefig(ROOT / "docs/performance.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
