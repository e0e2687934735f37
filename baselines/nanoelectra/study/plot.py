"""Draws a panel for each task, with the scores against pre-training's tokens or FLOPs. It needs matplotlib."""

import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedFormatter, FixedLocator

import model as m
from nanoelectra.study.models import Phase
from nanoelectra.study.results import Row
from nanoelectra.study.tables import Report, heading_of, marked_name

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]  # Okabe and Ito's
_MARKERS = "osD^vP*"  # one fewer than the colours, so that a pair comes again only after 56 models
_AXIS_NAMES = {"tokens": "Tokens of pre-training", "flops": "FLOPs of pre-training"}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with dollar signs is text
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # so that the same scores give the same file
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "errorbar.capsize": 2,
    "lines.markersize": 5,
}


def save(report: Report, axis: str, paths: list[Path]) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = draw(report, axis)
        for path in paths:
            undated = {"Date": None} if path.suffix == ".svg" else {"CreationDate": None}
            with m.atomic_write(path) as file:
                figure.savefig(file, format=path.suffix[1:], metadata=undated, bbox_inches="tight")


def draw(report: Report, axis: str) -> Figure:
    """Draw curves, or bars if no model's amount of pre-training is known."""
    methods: dict[str, list[Row]] = defaultdict(list)
    for row in report.rows:
        methods[row.name].append(row)
    amounts = [row.amount(axis) for row in report.rows]
    has_axis = any(amount.is_whole and amount.known for amount in amounts)
    count = len(report.tasks)
    across = 2 if count == 4 else min(3, count)
    down = math.ceil(count / across)
    if has_axis:
        figure = Figure(figsize=(3.4 * across, 2.7 * down), layout="constrained")
    else:  # the names stand outside the figure, so that long ones don't squeeze the bars
        height = 1 + 0.3 * len(report.rows)
        figure = Figure(figsize=(3.4 * across, height * down))
        figure.subplots_adjust(hspace=0.5)
    for place, task in enumerate(report.tasks, 1):
        panel: Any = figure.add_subplot(down, across, place)
        panel.set_title(m.printable(heading_of(task)))
        if has_axis:
            _draw_curves(panel, methods, task.name, axis)
        else:
            _draw_bars(panel, methods, task.name)
            panel.tick_params(labelleft=panel.get_subplotspec().is_first_col())
    if has_axis:
        _add_legend(figure, methods, axis, columns=across + 1)
    return figure


def _look(place: int) -> dict[str, Any]:
    colour = _COLOURS[place % len(_COLOURS)]
    return {"color": colour, "marker": _MARKERS[place % len(_MARKERS)]}


def _is_unfinished(row: Row) -> bool:
    return row.stage.phase in (Phase.FULL_RATE, Phase.UNFINISHED)


def _draw_curves(panel: Any, methods: dict[str, list[Row]], task: str, axis: str) -> None:
    """A method whose amount of pre-training is not known is a dashed level, at the score of its last row."""
    amounts = [row.amount(axis) for rows in methods.values() for row in rows]
    _scale_x(panel, [amount.known for amount in amounts if amount.is_whole and amount.known], _AXIS_NAMES[axis])
    for place, rows in enumerate(methods.values()):
        look = _look(place)
        scored = [row for row in rows if row.cells[task].mean is not None]
        last = rows[-1]
        if last.amount(axis).is_whole:
            placed = [row for row in scored if row.amount(axis).is_whole]
            _draw_curve(panel, placed, task, axis, look)
        elif last.cells[task].mean is not None:
            panel.axhline(last.cells[task].mean, color=look["color"], linestyle="dashed")
    panel.ticklabel_format(axis="y", useOffset=False)
    panel.grid(axis="y")


def _scale_x(panel: Any, amounts: list[float], name: str) -> None:
    """Take a log scale if a linear one would crowd half of the points into its first third."""
    if statistics.median_low(amounts) >= max(amounts) / 3:
        panel.set_xlabel(name)
        panel.locator_params(axis="x", nbins=5)
        panel.ticklabel_format(axis="x", scilimits=(0, 3))
        return
    least, most = min(amounts), max(amounts)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    digits = (1, 3) if most < 300 * least else (1,)
    ticks = {digit * 10.0**power: f"{digit}e{power}" for power in powers for digit in digits}
    # The slack keeps the tick at 1e14 for a budget of 9.97e13.
    ticks = {tick: label for tick, label in ticks.items() if 0.8 * least < tick < 1.2 * most}
    panel.set_xlabel(f"{name}, log scale")
    panel.set_xscale("symlog", linthresh=least, linscale=0.5)  # linear up to the first point, for the controls at 0
    panel.minorticks_off()
    panel.xaxis.set_major_locator(FixedLocator([0, *ticks]))
    panel.xaxis.set_major_formatter(FixedFormatter(["0", *ticks.values()]))


def _draw_curve(panel: Any, rows: list[Row], task: str, axis: str, look: dict[str, Any]) -> None:
    """A run that can grow has two lines, since its decayed ends branch off from its steps at the full rate."""
    lines = {"solid": rows}
    if any(row.stage.phase == Phase.FULL_RATE for row in rows):
        lines["solid"] = [row for row in rows if row.stage.phase == Phase.END]
        lines["dotted"] = [row for row in rows if row.stage.phase <= Phase.FULL_RATE]
    for style, joined in lines.items():
        amounts = [row.amount(axis).known for row in joined]
        means = [row.cells[task].mean for row in joined]
        panel.plot(amounts, means, color=look["color"], linestyle=style)
    for row in rows:
        cell = row.cells[task]
        filling = "white" if _is_unfinished(row) else look["color"]
        amount = row.amount(axis).known
        panel.errorbar(amount, cell.mean, cell.spread, markerfacecolor=filling, zorder=3, **look)


def _add_legend(figure: Figure, methods: dict[str, list[Row]], axis: str, columns: int) -> None:
    samples = []
    names = []
    for place, rows in enumerate(methods.values()):
        look = _look(place)
        if not rows[-1].amount(axis).is_whole:
            look |= {"marker": "", "linestyle": "dashed"}
        samples.append(Line2D([], [], **look))
        names.append(m.printable(marked_name(rows[-1])))
    if any(_is_unfinished(row) for rows in methods.values() for row in rows):
        samples.append(Line2D([], [], color="gray", marker="o", markerfacecolor="white", linestyle=""))
        names.append("rate not yet decayed")
    figure.legend(samples, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, frameon=False)


def _draw_bars(panel: Any, methods: dict[str, list[Row]], task: str) -> None:
    names: list[str] = []
    for place, rows in enumerate(methods.values()):
        colour = _look(place)["color"]
        for row in rows:
            cell = row.cells[task]
            bar = panel.barh(len(names), cell.mean or 0, xerr=cell.spread, color=colour)
            label = ", ".join(cell.troubles) if cell.mean is None else f"{cell.mean:.1f}"
            panel.bar_label(bar, [label], padding=3)
            names.append(m.printable(row.with_stage(marked_name(row))))
    panel.set_yticks(range(len(names)), names)
    panel.invert_yaxis()
    panel.margins(x=0.15)
    panel.grid(axis="x")
