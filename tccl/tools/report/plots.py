"""Draw a grid of line plots that share one legend."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tccl.tools.harness.results import printable, size_text

_PANEL_INCHES = (4.4, 3.1)
_LEAST_WIDTH_INCHES = 8.5
_MARKERS = "osD^v<>PX*"
_MOST_SIZE_TICKS, _MOST_TICKS, _MOST_LABEL = 6, 16, 120
SIZE = "message size"


@dataclass(frozen=True)
class Line:
    """`upper` shades the area from the line up to it."""

    label: str
    points: Sequence[tuple[float, float]]
    upper: Sequence[float] = ()


@dataclass(frozen=True)
class Panel:
    """`scale` is "log", "linear" from zero, or "ratio", which marks 1."""

    title: str
    x_label: str
    y_label: str
    scale: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class Plot:
    title: str
    panels: Sequence[Panel]
    columns: int
    same_y: bool = False


class Plotter:
    """Saves numbered plots. A label keeps its colour and marker in all of them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.count = folder, 0
        self._styles: dict[str, int] = {}

    @rc_context({"text.parse_math": False, "text.usetex": False})
    def draw(self, hardware: str, plot: Plot) -> Path:
        panels, columns = plot.panels, plot.columns
        rows = -(-len(panels) // columns)
        width = max(columns * _PANEL_INCHES[0], _LEAST_WIDTH_INCHES)
        figure = Figure((width, rows * _PANEL_INCHES[1] + 1), layout="constrained")
        figure.suptitle(f"{_label(hardware)}\n{_label(plot.title)}", fontsize=11)
        handles: dict[str, Line2D] = {}
        for index, panel in enumerate(panels, 1):
            first = figure.axes[0] if plot.same_y and figure.axes else None
            axes = figure.add_subplot(rows, columns, index, sharey=first)
            self._draw_panel(axes, panel)
            handles |= zip((_label(line.label) for line in panel.lines), axes.lines, strict=True)
        for axes, panel in zip(figure.axes, panels, strict=True):
            _scale_x(axes, panel)
            _scale_y(axes, panel.scale)
        across = max(int(width // (0.7 + 0.085 * max(map(len, handles)))), 1)
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": across, "frameon": False}
        legend = figure.legend(handles.values(), ["-"] * len(handles), **place)
        for text, label in zip(legend.get_texts(), handles, strict=True):
            text.set_text(label)  # Given at once, a label that begins with _ would be left out.
        self.count += 1
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{self.count:02}.png"
        figure.savefig(path, dpi=100)
        return path

    def _draw_panel(self, axes: Axes, panel: Panel) -> None:
        for line in panel.lines:
            style = self._styles.setdefault(line.label, len(self._styles))
            colour, marker = colormaps["tab10"](style % 10), _MARKERS[(style + style // 10) % 10]
            x, y = zip(*line.points, strict=True)
            depth = 2 + 1 / (1 + style)  # Where lines coincide, the first backend's shows.
            axes.plot(x, y, color=colour, marker=marker, ms=4, zorder=depth)
            if line.upper:
                axes.fill_between(x, y, line.upper, color=colour, alpha=0.2, linewidth=0)
        axes.set(title=_label(panel.title), xlabel=panel.x_label, ylabel=panel.y_label)
        axes.grid(alpha=0.3)


def _label(text: str) -> str:
    return printable(text[:_MOST_LABEL]) + "..." * (len(text) > _MOST_LABEL)


def _scale_x(axes: Axes, panel: Panel) -> None:
    points = itertools.chain.from_iterable(line.points for line in panel.lines)
    ticks = sorted({int(x) for x, _ in points})
    if not ticks:
        return
    axes.set_xscale("log", base=2)
    ticks = ticks[:: -(-len(ticks) // (_MOST_SIZE_TICKS if panel.x_label == SIZE else _MOST_TICKS))]
    axes.set_xticks(ticks, map(size_text if panel.x_label == SIZE else str, ticks), fontsize=9)
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _scale_y(axes: Axes, scale: str) -> None:
    if scale == "ratio":
        axes.axhline(1, color="black", linewidth=0.8)
    if scale != "log":
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        return
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = (1,) if high > 1e4 * low else (1, 2, 5)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=20))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.9g}"))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
