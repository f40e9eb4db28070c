"""The style and the axes that all plots share."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from cache.common.units import format_size
from server.tools.reporting.files import translate_write_errors

BLUE = "#2f6fed"
ORANGE = "#e8830c"
GREEN = "#14a38b"
PURPLE = "#9b5de5"
RED = "#e0475b"
OLIVE = "#8a9418"
PINK = "#d957b5"
BROWN = "#8c5a3c"
TEXT = "#171c26"
MUTED = "#5f6b7e"
GRID = "#e6e9ef"

PANEL_WIDTH_INCHES = 5.6
PANEL_HEIGHT_INCHES = 3.9

_STRATEGY_COLORS = {
    "mha": RED,
    "gqa": BLUE,
    "latent": BLUE,
    "auto": GREEN,
    "int8": PURPLE,
    "k8v4": PINK,
    "int4": BROWN,
    "window": ORANGE,
    "mixed": ORANGE,
    "mixed-k8v4": PINK,
    "mixed-int4": BROWN,
    "ssm": GREEN,
    "ssm16": BLUE,
    "hybrid": MUTED,
}

matplotlib.rcParams.update(
    {
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.labelcolor": MUTED,
        "axes.spines.bottom": False,
        "axes.spines.left": False,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "axes.titleweight": "bold",
        "axes.titlepad": 10,
        "figure.constrained_layout.use": True,
        "figure.constrained_layout.w_pad": 0.15,
        "figure.constrained_layout.h_pad": 0.1,
        "font.size": 10,
        "grid.color": GRID,
        "legend.frameon": False,
        "legend.fontsize": 9,
        "lines.linewidth": 1.8,
        "lines.markersize": 5,
        "svg.fonttype": "none",
        "text.color": TEXT,
        "text.parse_math": False,  # names and tokens may contain dollar signs
        "xtick.color": MUTED,
        "xtick.major.pad": 6,
        "xtick.major.size": 0,
        "ytick.color": MUTED,
        "ytick.major.size": 0,
    }
)


def get_strategy_color(name: str) -> str:
    """A plot has at most one plug-in, so all plug-ins share a color."""
    return _STRATEGY_COLORS.get(name, OLIVE)


def create_panels(num_columns: int = 1, num_rows: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes, in row-major order."""
    figure = Figure(figsize=(PANEL_WIDTH_INCHES * num_columns, PANEL_HEIGHT_INCHES * num_rows))
    if title:
        figure.suptitle(title, x=0.15 / figure.get_figwidth(), ha="left", color=MUTED, fontsize=10, wrap=True)
    return figure, list(figure.subplots(num_rows, num_columns, squeeze=False).flat)


def add_legend(figure: Figure, axes: Axes, num_columns: int = 3) -> None:
    """Put the legend of `axes` below the figure's panels, where no line can cross it."""
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=num_columns)


def format_tick(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"


def format_short_size(num_bytes: float) -> str:
    """Like `format_size`, but without a trailing ".0"."""
    return format_size(num_bytes).replace(".0 ", " ")


def set_tick_format(axis: Axis, format_value: Callable[[float], str] = format_tick) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_value(value)))
    axis.set_minor_locator(NullLocator())


def set_log2_x_axis(axes: Axes, ticks: Sequence[int], label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(FixedLocator(ticks, nbins=7))
    set_tick_format(axes.xaxis)
    axes.set_xlabel(label)


def set_log_y_axis(axes: Axes, label: str) -> None:
    axes.set_yscale("log")
    bottom, top = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top < 200 * bottom else (1,)))
    if top < 10 * bottom:
        axes.yaxis.set_major_locator(MaxNLocator(5))
    set_tick_format(axes.yaxis)
    axes.set_ylabel(label)


def set_bytes_y_axis(axes: Axes, logarithmic: bool) -> None:
    """Put the ticks at integer multiples of KiB, MiB or GiB."""
    if logarithmic:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_locator(LogLocator(base=4, numticks=12))
    else:
        top = axes.set_ylim(bottom=0)[1]
        unit_bytes = 1024 ** max(0, (int(top / 4).bit_length() - 1) // 10)
        ticks = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, top / unit_bytes)
        axes.yaxis.set_major_locator(FixedLocator([tick * unit_bytes for tick in ticks]))
    set_tick_format(axes.yaxis, format_short_size)


def save_png(figure: Figure, path: Path) -> None:
    with translate_write_errors(path.parent):
        figure.savefig(path, dpi=130)


def render_inline_svg(figure: Figure) -> str:
    """Return an <svg> element whose neutral colors are the page's CSS variables, so that it follows dark mode."""
    stream = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(stream, format="svg", transparent=True, metadata=metadata)
    svg = stream.getvalue()
    for variable, color in (("text", TEXT), ("muted", MUTED), ("grid", GRID)):
        svg = re.sub(f"(fill|stroke): {color}", rf"\1: var(--{variable})", svg)
    return svg[svg.index("<svg") :]
