"""report.html: one self-contained page, made from a run's journal. Its charts are inline SVG."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from raymx.checkpoint.archive import JOURNAL, storage_errors
from raymx.checkpoint.folder import Folder
from raymx.checkpoint.journal import read_journal
from raymx.errors import InputError
from raymx.events import higher_is_better

Point = tuple[float, float]
COLOURS = ["#2563eb", "#d97706", "#059669", "#7c3aed", "#64748b", "#db2777"]
_MOST_DOTS = 40
Record = dict[str, Any]
_PHASES = ("compute", "data", "waiting", "wire", "update", "callbacks", "script")
_NOTABLE = {
    "Notice",
    "MemberLost",
    "MemberLeft",
    "Waiting",
    "StepSkipped",
    "CheckpointFailed",
    "Resumed",
    "FitStarted",
    "FitEnded",
}
_MOST_POINTS = 600
_MOST_ROWS = 200


class Frame(NamedTuple):
    """A chart's size, and the edges of its plot."""

    width: int = 480
    height: int = 230
    left: int = 58
    right: int = 464
    top: int = 12
    bottom: int = 192


FRAME = Frame()


class Line(NamedTuple):
    """One line of a chart."""

    name: str
    colour: str
    path: str  # In SVG's notation.
    dots: list[tuple[float, float, str]]


class Chart(NamedTuple):
    """A line chart, in the SVG's coordinates."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]
    lines: list[Line]


def _ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low < 1e-12 * max(1, abs(high)):
        low, high = (low, high + 1) if low == 0 else (low - abs(low) / 10, high + abs(high) / 10)
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = max(next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough), whole)
    return [step * at for at in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Sequence[Point]],
    *,
    counts: bool = False,
    from_zero: bool = False,
    marks: Sequence[tuple[float, str]] = (),
) -> Chart | None:
    """`counts` are whole numbers that hold until the next. `marks` are (x, text), drawn as red lines."""
    series = {name: points for name, points in series.items() if points}
    if not series:
        return None
    xs, ys = zip(*(point for points in series.values() for point in points))
    xs += tuple(x for x, _ in marks)
    x_ticks = _ticks(min(xs), max(xs), whole=x_label == "epoch")
    y_ticks = _ticks(0 if from_zero or counts else min(ys), max(ys), whole=counts)

    def left(x: float) -> float:
        return round(FRAME.left + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (FRAME.right - FRAME.left), 1)

    def top(y: float) -> float:
        return round(FRAME.bottom - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (FRAME.bottom - FRAME.top), 1)

    lines = []
    for colour, (name, points) in zip(COLOURS, series.items()):
        moves = "".join(f"H{left(x)}V{top(y)}" if counts else f"L{left(x)} {top(y)}" for x, y in points)
        dots = [(left(x), top(y), _label(y)) for x, y in points] if len(points) <= _MOST_DOTS and not counts else []
        lines.append(Line(name, colour, f"M{left(points[0][0])} {top(points[0][1])}{moves}", dots))
    return Chart(
        title,
        x_label,
        [(left(x), _label(x)) for x in x_ticks],
        [(top(y), _label(y)) for y in y_ticks],
        [(left(x), text) for x, text in marks],
        lines,
    )


class Phase(NamedTuple):
    """One part of a step's time."""

    name: str
    colour: str
    ms: float  # Of a step.
    share: float


def write_report(path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> str:
    """Write report.html into a run's checkpoint folder, and say where it is."""
    folder = Folder(path, storage_options)
    with storage_errors(f"make a report in {folder.shown}"):
        if JOURNAL not in folder.names():
            raise InputError(f"{folder.shown} has no {JOURNAL}. Give the checkpoint folder of a run.")
        folder.write([render(folder.shown, read_journal(folder)).encode(errors="replace")], "report.html")
    return folder.show("report.html")


def render(name: str, records: list[Record]) -> str:
    records = _on_one_clock(records)
    steps = [record for record in records if record["event"] == "Steps"]
    epochs = {record["epoch"]: record for record in records if record["event"] == "EpochDone"}  # A repeat wins.
    failures = [
        (max(0, record["at"] - record["seconds"]), record["text"])
        for record in records
        if record["event"] == "MemberLost"
    ]
    throughput = [(record["at"], record["rows"] / max(record["seconds"], 1e-9)) for record in steps]
    # A script with its own loop tells no epochs, and one with ranks no rows.
    is_script = any(record["event"] == "FitStarted" and not record["num_epoch"] for record in records)
    progress = [(record["at"], record["step"]) for record in records if is_script and record["during"]]
    charts = [
        line_chart(
            "Rows a second", "seconds of training", {"rows": _thinned(throughput)}, from_zero=True, marks=failures
        ),
        line_chart("Steps", "seconds of training", {"steps": _thinned(progress)}, from_zero=True, marks=failures),
        line_chart("Workers", "seconds of training", {"workers": _membership(records)}, counts=True, marks=failures),
    ]
    last = records[-1] if records else {"step": 0, "at": 0}
    latest = (
        "".join(f", {name} {value:.4g}" for name, value in epochs[max(epochs)]["metrics"].items() if value is not None)
        if epochs
        else ""
    )
    count = "" if is_script else f"{len(epochs)} epoch(s), "
    summary = f"{count}{last['step']:,} steps, {last['at']:,.0f} s, {len(failures)} member(s) lost{latest}."
    phases = _phases(steps)
    settings: Record = next(
        (each.get("settings", {}) for each in reversed(records) if each["event"] == "FitStarted"), {}
    )
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("raymx", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("report.html.jinja").render(
        name=name,
        summary=summary,
        outcome=_outcome(records),
        best=_best_epoch(epochs, settings),
        settings=settings,
        hosts=_hosts(records),
        is_script=is_script,
        frame=FRAME,
        curves=_curves(epochs),
        charts=charts,
        phases=phases,
        advice=phases and advice({phase.name: phase.share for phase in phases}),
        events=[
            each
            for each in records
            if each["event"] in _NOTABLE or (each["event"] == "MemberJoined" and each["during"])
        ],
        most_rows=_MOST_ROWS,
    )


def _outcome(records: list[Record]) -> str:
    last = next((each for each in reversed(records) if each["event"] in ("FitStarted", "FitEnded")), None)
    if last and last["event"] == "FitEnded":
        verb = {"interrupted": "was interrupted", "stopped": "was stopped"}.get(last["reason"], last["reason"])
        return f"The run {verb}" + (f": {last['cause']}." if last.get("cause") else ".")
    epoch = max((each["epoch"] + (each["event"] == "EpochDone") for each in records if "epoch" in each), default=0)
    done = f", after {epoch} of {last['num_epoch']} epoch(s)" if last and last["num_epoch"] else ""
    return f"The run has not finished{done}. It is still going on, or its driver was killed."


def _best_epoch(epochs: dict[int, Record], settings: Mapping[str, Any]) -> str:
    """By the figure that its checkpoints go by, or else by its first on validation data, or else by its first."""
    names = [name for record in epochs.values() for name in record["metrics"]]
    figure = settings.get("best") or min(names, key=lambda name: not name.startswith("val-"), default="")
    values = {at: each["metrics"][figure] for at, each in epochs.items() if each["metrics"].get(figure) is not None}
    if not values:
        return ""
    is_higher = higher_is_better(figure, settings.get("best_mode", "auto"))
    best = (max if is_higher else min)(values, key=values.__getitem__)
    return f"The best epoch was {best}, at step {epochs[best]['step']:,}, with {figure} {values[best]:.4g}."


def _hosts(records: list[Record]) -> list[str]:
    return list(
        dict.fromkeys(filter(None, (host for each in records for host in each.get("hosts", [each.get("host")]))))
    )


def _on_one_clock(records: list[Record]) -> list[Record]:
    """Adds `at`: the seconds since training began, leaving out the time between a run's end and its resume."""
    at = 0.0
    before = 0.0
    is_training = False
    timed = []
    for record in records:
        is_training &= record["event"] not in ("FitStarted", "Resumed")
        at += max(0.0, record["time"] - before) * is_training
        before = record["time"]
        is_training = record["event"] == "FitStarted" or (is_training and record["event"] != "FitEnded")
        timed.append(record | {"at": at, "during": is_training})
    return timed


def _thinned(points: list[Point]) -> list[Point]:
    """The slowest of each stretch, so that a pause still shows."""
    stride = -(-len(points) // _MOST_POINTS) or 1
    return [min(points[at : at + stride], key=lambda point: point[1]) for at in range(0, len(points), stride)]


def _membership(records: list[Record]) -> list[Point]:
    points = [(record["at"], record["workers"]) for record in records if "workers" in record and record["during"]]
    return [point for at, point in enumerate(points) if at in (0, len(points) - 1) or point[1] != points[at - 1][1]]


def _curves(epochs: dict[int, Record]) -> list[Chart | None]:
    curves: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for epoch in sorted(epochs):
        for name, value in epochs[epoch]["metrics"].items():
            side, dash, metric = name.partition("-")
            if value is not None:
                curves[metric if dash else name][side].append((epoch, value))
    return [line_chart(metric, "epoch", sides) for metric, sides in curves.items()]


def _phases(steps: list[Record]) -> list[Phase]:
    totals: Counter[str] = Counter()
    for record in steps:
        totals.update(record["phases"])
    if not (whole := sum(totals.values())):
        return []
    count = sum(record["steps"] for record in steps)
    return [
        Phase(name, colour, 1000 * totals[name] / count, totals[name] / whole)
        for name, colour in zip(filter(totals.__contains__, _PHASES), COLOURS)
    ]


def advice(shares: dict[str, float]) -> str:
    """Twice the workers would at best halve the part of a step that is spent on rows."""
    on_rows = shares["compute"] + shares.get("data", 0)
    gain = f"twice as many, on cores of their own, would be at most {1 / (1 - on_rows / 2):.1f} times as fast"
    if on_rows >= 0.7:
        return f"More workers should help: {on_rows:.0%} of a step is spent on rows, so {gain}."
    if "script" in shares:
        return (
            f"More workers would help little: {shares['script']:.0%} of a step is spent in the script's own process, "
            f"so {gain}. A larger batch would do more, and Trainer also spreads the data and the optimizer."
        )
    if shares.get("callbacks", 0) >= max(shares["waiting"], shares["wire"], shares["update"]):
        return f"More workers would help little, since {shares['callbacks']:.0%} of a step is spent in your callbacks."
    if shares["waiting"] >= max(shares["wire"], shares["update"]):
        return (
            f"More workers would help little, since {shares['waiting']:.0%} of a step is waiting for the slowest: try "
            'work_load_list="auto" first.'
        )
    return (
        f"More workers would help little: only {on_rows:.0%} of a step is spent on rows, so {gain}, and a larger "
        "batch would do more."
    )
