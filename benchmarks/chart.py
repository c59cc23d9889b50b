"""The chart that compares each measured speed ratio with its target."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.markdown_report import is_met
from benchmarks.rows import Row

_MET, _MISSED = "#2b7bba", "#e08a2e"
_TICKS = [0.5, 1, 2, 5, 10, 20, 50]


def draw_chart(rows: list[Row], path: Path) -> None:
    """Save the chart of `rows` to `path`. The background is white, so that it is readable in a dark theme."""
    rows = [row for row in reversed(rows) if row.at_least]
    figure = Figure(figsize=(9, 4.6), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
    axes = figure.subplots()
    for position, row in enumerate(rows):
        axes.vlines(row.at_least, position - 0.4, position + 0.4, color="black", linewidth=2, zorder=3)
        if row.ratios:
            ratio = statistics.median(row.ratios)
            axes.barh(position, ratio - 1, left=1, height=0.6, color=_MET if is_met(row) else _MISSED, zorder=2)
            axes.text(max(ratio, row.at_least, 1) * 1.07, position, f"{ratio:.1f}x {row.best_peer}", va="center")
    ratios = [statistics.median(row.ratios) for row in rows if row.ratios]
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_xlim(min([1, *ratios]) * 0.9, max([20, *ratios]) * 5)
    axes.set_yticks(range(len(rows)), [row.name.replace("`", "") for row in rows])
    axes.set_xlabel("How many times as fast skillq is (logarithmic)")
    axes.tick_params(which="both", length=0)
    axes.grid(axis="x", color="#e2e2e2")
    axes.spines[:].set_visible(False)
    target = Line2D([], [], color="black", marker="|", markersize=12, markeredgewidth=2, linestyle="", label="Target")
    keys = [Patch(color=_MET, label="Met"), Patch(color=_MISSED, label="Missed"), target]
    figure.legend(handles=keys, loc="outside upper right", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "skillq"}):  # Make the SVG deterministic.
        figure.savefig(path, metadata={"Date": None})
